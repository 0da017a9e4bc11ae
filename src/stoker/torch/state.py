"""Between a training script's state and a checkpoint's tree and tensor bytes."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import torch

from stoker.checkpoints.manifest import Manifest, Node, TensorEntry, from_tree, to_tree
from stoker.checkpoints.run import Checkpoint
from stoker.datasets.state import Source, is_state, parse_state
from stoker.errors import Corrupt, InvalidInput
from stoker.torch import randomness

_ALIGNMENT = 64


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise InvalidInput(f"the checkpoint holds {name} tensors, which this PyTorch lacks; upgrade it")
    return dtype


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Capture:
    """A state's plain values, copied; and its tensors, laid out and waiting for `copy_into`."""

    def __init__(self, state: Mapping[str, object]) -> None:
        self.size = 0
        self.sources: list[Source] = []  # the data that its loaders read
        self._tensors: list[torch.Tensor] = []
        self._entries: list[TensorEntry] = []
        self._numbers: dict[object, int] = {}
        self._optimizers: dict[str, str] = {}
        generators = to_tree(randomness.get_state(), "", self._node)
        try:
            trees = {name: to_tree(value, f"state[{name!r}]", self._node) for name, value in state.items()}
            self.manifest = msgspec.msgpack.encode(Manifest(trees, generators, self._entries, self._optimizers))
        except RecursionError:
            raise InvalidInput("the state contains itself; break the cycle") from None
        except UnicodeEncodeError as error:
            raise InvalidInput(
                f"the state holds {error.object!a:.60}, which is not Unicode; save it as bytes"
            ) from None

    def copy_into(self, staging: torch.Tensor) -> None:
        for tensor, entry in zip(self._tensors, self._entries, strict=True):
            staging[entry.offset : entry.offset + entry.length].view(tensor.dtype).view(entry.shape).copy_(tensor)

    def _node(self, value: Any, path: str) -> Node | None:
        if isinstance(value, torch.Tensor):
            return ["tensor", self._add(value, path)]
        if (
            type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic)
        ) and value.dtype.kind in "biufcSUmM":
            kind = "ndarray" if isinstance(value, np.ndarray) else "numpy scalar"
            return [kind, value.dtype.str, list(value.shape), value.tobytes()]
        if isinstance(value, torch.dtype):
            return ["dtype", _dtype_name(value)]
        if isinstance(value, torch.device):
            return ["device", str(value)]
        if isinstance(value, torch.optim.Optimizer):
            self._optimizers[path] = type(value).__name__
        if isinstance(value, randomness.GENERATORS):
            return to_tree(randomness.state_of(value), path, self._node)
        if is_stateful(value):
            return to_tree(value.state_dict(), path, self._node)
        if is_state(value):
            with suppress(InvalidInput):  # a script's own dict, with the same names
                self.sources += parse_state(value).sources
        return None

    def _add(self, tensor: torch.Tensor, path: str) -> int:
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
        if not plain or tensor.is_quantized or tensor.is_meta:
            raise InvalidInput(f"{path} is not a plain dense tensor, which is all that this release saves; convert it")
        tensor = tensor.detach()
        # Tied weights are one tensor under two names, and are stored once.
        view = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
        number = self._numbers.setdefault((tensor.device, tensor.data_ptr(), view), len(self._tensors))
        if number == len(self._tensors):
            offset = -(-self.size // _ALIGNMENT) * _ALIGNMENT
            self._tensors.append(tensor)
            self._entries.append(TensorEntry(_dtype_name(tensor.dtype), tuple(tensor.shape), offset, tensor.nbytes))
            self.size = offset + tensor.nbytes
        return number


def loading(checkpoint: Checkpoint) -> Callable[[Node], Any]:
    """A function that turns the checkpoint's trees into values, reading only the tensors that they name."""
    tensors: dict[int, torch.Tensor] = {}

    def special(node: Node) -> object:
        match node:
            case ["tensor", int(number)]:
                if number not in tensors:
                    entry = checkpoint.manifest.tensors[number]
                    tensors[number] = tensor = torch.empty(entry.shape, dtype=_dtype(entry.dtype), device="cpu")
                    if entry.length:
                        checkpoint.read_tensor(number, tensor.view(-1).view(torch.uint8).numpy().data)
                return tensors[number]
            case [("ndarray" | "numpy scalar") as kind, str(dtype), list(shape), bytes(data)]:
                array = np.frombuffer(data, dtype).reshape(shape).copy()
                return array if kind == "ndarray" else array[()]
            case ["dtype", str(name)]:
                return _dtype(name)
            case ["device", str(name)]:
                return torch.device(name)
        raise Corrupt(f"the manifest of step {checkpoint.step} holds a {node[:1]} that this release does not know")

    return lambda node: from_tree(node, special)
