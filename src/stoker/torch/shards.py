"""The part of a tensor that this rank holds, and its bytes."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from stoker.checkpoints.boxes import Box
from stoker.errors import InvalidInput

S = TypeVar("S")

_SLAB_BYTES = 64 * 2**20


@dataclass(slots=True)
class Sharded:
    """A tensor of which this rank holds some boxes, or none. A state may have one wherever it may have a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    boxes: list[tuple[Box, torch.Tensor]]


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise InvalidInput(f"the checkpoint holds {name} tensors, which this PyTorch lacks; upgrade it")
    return dtype


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # which is slow to import
    return isinstance(value, getattr(module, "DTensor", ()))


def sharded(tensor: Any, path: str) -> Sharded:
    """Any tensor, as boxes of plain tensors over the same memory."""
    if type(tensor) is torch.Tensor and tensor.layout is torch.strided and not _is_odd(tensor):  # as most are
        whole = _whole(tensor.shape)
        return Sharded(tensor.dtype, whole.shape, [(whole, tensor)] if tensor.numel() else [])
    if isinstance(tensor, Sharded):
        return tensor
    if is_dtensor(tensor):
        box = _box_of(tensor.shape, tensor.device_mesh, tuple(tensor.placements))
        if isinstance(box, str):
            raise InvalidInput(f"{path} is a DTensor that {box}; redistribute it to Shard and Replicate")
        local = tensor._local_tensor
        local = local.wait() if hasattr(local, "trigger_wait") else local  # the result of a collective
        if box.elements and tuple(local.shape) != box.shape:
            raise InvalidInput(f"{path} is a DTensor whose shards are not those of torch.chunk; redistribute it")
    else:
        box, local = Box.whole(tensor.shape), tensor
    subclassed = type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if local.is_meta:
        raise InvalidInput(f"{path} has no dense memory, being on meta; call to_empty on its module")
    if subclassed or local.layout is not torch.strided or local.is_quantized or local.is_nested:
        raise InvalidInput(f"{path} has no dense memory: it is sparse, quantized or nested; convert it")
    return Sharded(tensor.dtype, tuple(tensor.shape), [(box, local.detach())] if box.elements else [])


def loadable(tensor: Any, path: str) -> Sharded:
    """Like `sharded`, for a tensor that is to be written to."""
    held = sharded(tensor, path)
    if any(size > 1 and not step for _, t in held.boxes for size, step in zip(t.shape, t.stride(), strict=True)):
        raise InvalidInput(f"{path} is an expanded view, which cannot be loaded into")
    return held


def _is_odd(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad or tensor.is_meta or tensor.is_quantized or tensor.is_nested


_whole = functools.lru_cache(4096)(Box.whole)


@functools.lru_cache(4096)
def _box_of(shape: torch.Size, mesh: Any, placements: tuple[Any, ...]) -> Box | str:
    """Or why this rank's part is no box."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    for number, placement in enumerate(placements):
        if placement.is_partial():
            return "holds partial sums"
        # FSDP over tensor parallelism is strided by just what the later dimensions of the mesh take out again.
        later = [
            at
            for at in range(number + 1, mesh.ndim)
            if getattr(placements[at], "dim", None) == getattr(placement, "dim", None)
        ]
        if getattr(placement, "split_factor", 1) not in (1, math.prod(map(mesh.size, later))):
            return "is interleaved between ranks"
    if mesh.get_coordinate() is None:
        return Box((0,), (0,))
    size, offset = compute_local_shape_and_global_offset(shape, mesh, placements)
    return Box(tuple(offset), tuple(size))


def identity(tensor: Sharded) -> object:
    """Equal for tied weights, which are one tensor under two names."""
    views = [(box, t.device, t.data_ptr(), t.stride(), t.is_conj(), t.is_neg()) for box, t in tensor.boxes]
    return tensor.dtype, tensor.shape, *views


def memory_of(tensor: torch.Tensor) -> memoryview | None:
    """Its bytes in C order, if that is how they lie in host memory."""
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        return None
    array = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())  # NumPy's view would fix its size for good
    vars(array)["tensor"] = tensor
    return memoryview(array).cast("B")


def bytes_between(tensor: torch.Tensor, start: int, stop: int) -> memoryview:
    """Some of a tensor's bytes in C order, copied if they must be, but never much more than those."""
    if (memory := memory_of(tensor)) is not None:
        return memory[start:stop]
    row = tensor.nbytes // len(tensor) if tensor.ndim else 0
    if row > stop - start:
        parts = [
            bytes_between(tensor[at], max(start - at * row, 0), min(stop - at * row, row))
            for at in range(start // row, -(-stop // row))
        ]
        return memoryview(b"".join(parts))
    rows, skipped = (tensor[start // row : -(-stop // row)], start // row * row) if row else (tensor, 0)
    copy = torch.empty(rows.shape, dtype=rows.dtype, device="cpu").copy_(rows)
    return bytes_between(copy, start - skipped, stop - skipped)


def fill(
    targets: Iterable[tuple[S, Box, torch.Tensor]], read: Callable[[list[tuple[S, Box, memoryview]]], None]
) -> None:
    """Give each tensor a box of its source. One that lies in order in host memory is read straight into."""
    direct, others = [], []
    for source, box, tensor in targets:
        if (memory := memory_of(tensor)) is None:
            others.append((source, box, tensor))
        else:
            direct.append((source, box, memory))
    read(direct)
    if not others:
        return
    pinned = any(tensor.is_cuda for _, _, tensor in others)
    scratch = torch.empty(_SLAB_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    for batch in _batches(others):
        slots = [scratch[at : at + target.nbytes] for at, _, _, target in batch]
        read([(source, box, slot.numpy().data) for (_, source, box, _), slot in zip(batch, slots, strict=True)])
        with torch.inference_mode():  # which may write to any tensor
            for (*_, target), slot in zip(batch, slots, strict=True):
                target.copy_(slot.view(target.dtype).view(target.shape))


def _batches(targets: list[tuple[S, Box, torch.Tensor]]) -> Iterator[list[tuple[int, S, Box, torch.Tensor]]]:
    """Slabs that fit the scratch memory together, each with its offset there."""
    batch: list[tuple[int, S, Box, torch.Tensor]] = []
    at = 0
    for source, box, tensor in targets:
        for slab in box.slabs(_SLAB_BYTES // tensor.itemsize):
            target = tensor[box.slices(slab)]
            if at + target.nbytes > _SLAB_BYTES:
                yield batch
                batch, at = [], 0
            batch.append((at, source, slab, target))
            at += -(-target.nbytes // 64) * 64
    yield batch
