"""Between a training script's state and a checkpoint's tree and tensor bytes."""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from stoker.checkpoints.manifest import Manifest, Node, TensorEntry, from_tree, to_tree
from stoker.checkpoints.run import Checkpoint
from stoker.errors import Corrupt, InvalidInput
from stoker.torch import randomness

_ALIGNMENT = 64


def _is_stateful(value: object) -> bool:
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
        self._tensors: list[torch.Tensor] = []
        self._entries: list[TensorEntry] = []
        self._numbers: dict[object, int] = {}
        trees = {name: to_tree(value, f"state[{name!r}]", self._node) for name, value in state.items()}
        self.manifest = Manifest(trees, to_tree(randomness.get_state(devices=True), "", self._node), self._entries)

    def copy_into(self, staging: torch.Tensor) -> None:
        for tensor, entry in zip(self._tensors, self._entries, strict=True):
            staging[entry.offset : entry.offset + entry.length].view(tensor.dtype).view(entry.shape).copy_(tensor)

    def _node(self, value: Any, path: str) -> Node | None:
        if isinstance(value, torch.Tensor):
            return ["tensor", self._add(value, path)]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUmM":
            kind = "ndarray" if isinstance(value, np.ndarray) else "numpy scalar"
            return [kind, value.dtype.str, list(value.shape), value.tobytes()]
        if isinstance(value, torch.dtype):
            return ["dtype", _dtype_name(value)]
        if isinstance(value, torch.device):
            return ["device", str(value)]
        if isinstance(value, torch.Generator):
            return self._node(value.get_state(), path)
        if _is_stateful(value):
            return to_tree(value.state_dict(), path, self._node)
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


def _is_live(value: object) -> bool:
    """Whether a value holds something that the script has other references to, and must be restored in place."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(_is_live, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, torch.Tensor | torch.Generator) or _is_stateful(value)


def mismatches(current: Any, saved: Any, path: str) -> list[str]:
    """Why `saved` cannot be restored into `current`, found without changing anything."""
    if isinstance(current, torch.optim.Optimizer):
        ours = [len(group["params"]) for group in current.param_groups]
        theirs = [len(group["params"]) for group in saved.get("param_groups", ())] if isinstance(saved, dict) else None
        return [] if ours == theirs else [f"{path} has groups of {ours} parameters, saved with {theirs}"]
    if isinstance(current, torch.nn.Module):
        current = current.state_dict()
    if isinstance(current, torch.Tensor):
        if torch.nn.parameter.is_lazy(current):
            return []
        now, then = (f"{t.dtype} {list(t.shape)}" if torch.is_tensor(t) else type(t).__name__ for t in (current, saved))
        return [] if now == then else [f"{path} is {now}, saved as {then}"]
    if _is_stateful(current) or not isinstance(current, Mapping | list | tuple) or not _is_live(current):
        return []
    if not isinstance(saved, Mapping if isinstance(current, Mapping) else list | tuple):
        return [f"{path} is a {type(current).__name__}, saved as a {type(saved).__name__}"]
    ours_by, theirs_by = (items if isinstance(items, Mapping) else dict(enumerate(items)) for items in (current, saved))
    found = [f"{path}[{key!r}] is only in the checkpoint" for key in theirs_by if key not in ours_by]
    for key, value in ours_by.items():
        inner = f"{path}[{key!r}]"
        found += mismatches(value, theirs_by[key], inner) if key in theirs_by else [f"{inner} is not in the checkpoint"]
    return found


def restored(current: Any, saved: Any) -> Any:
    """Put `saved` into `current` where that can be done in place. Returns what is to stand in its position."""
    if _is_stateful(current):
        current.load_state_dict(saved)
    elif isinstance(current, torch.Tensor):
        with torch.no_grad():
            current.copy_(saved)
    elif isinstance(current, torch.Generator):
        current.set_state(saved)
    elif isinstance(current, MutableMapping) and isinstance(saved, Mapping):
        values = {key: restored(current.get(key), value) for key, value in saved.items()}
        current.clear()
        for key, value in values.items():
            current[key] = value
    elif isinstance(current, list | tuple) and isinstance(saved, list | tuple):
        items = [restored(current[at] if at < len(current) else None, value) for at, value in enumerate(saved)]
        if isinstance(current, tuple):
            return getattr(current, "_make", tuple)(items)
        current[:] = items
    else:
        return saved
    return current
