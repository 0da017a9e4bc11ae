"""Putting saved values back into a live state: first whether they fit, and then in place."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from stoker.torch import randomness
from stoker.torch.state import is_stateful


def _is_live(value: object) -> bool:
    """Whether a value holds something that the script has other references to, and must be restored in place."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(_is_live, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, (torch.Tensor, *randomness.GENERATORS)) or is_stateful(value)


def _describe(value: object) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__


class Fit:
    """Finds why saved values cannot be restored into live ones, without changing anything."""

    def __init__(self, optimizers: Mapping[str, str]) -> None:
        self._optimizers = optimizers
        self._tensors: dict[object, tuple[str, torch.Tensor]] = {}  # by memory: the first path to it, and its value

    def problems(self, current: Any, saved: Any, path: str) -> Iterator[str]:
        if isinstance(current, torch.optim.Optimizer):
            yield from self._of_optimizer(current, saved, path)
        elif isinstance(current, torch.nn.Module):
            yield from self._of_container(current.state_dict(), saved, path)
        elif isinstance(current, torch.Tensor):
            yield from self._of_tensor(current, saved, path)
        elif isinstance(current, Mapping | list | tuple) and not is_stateful(current) and _is_live(current):
            yield from self._of_container(current, saved, path)

    def of_items(self, ours: Mapping[Any, Any], theirs: Mapping[Any, Any], path: str) -> Iterator[str]:
        yield from (f"{path}[{key!r}] is only in the checkpoint" for key in theirs if key not in ours)
        for key, value in ours.items():
            if key in theirs:
                yield from self.problems(value, theirs[key], f"{path}[{key!r}]")
            else:
                yield f"{path}[{key!r}] is not in the checkpoint"

    def _of_container(self, current: Any, saved: Any, path: str) -> Iterator[str]:
        if isinstance(current, Mapping) and isinstance(saved, Mapping):
            yield from self.of_items(current, saved, path)
        elif isinstance(current, list | tuple) and isinstance(saved, list | tuple):
            yield from self.of_items(dict(enumerate(current)), dict(enumerate(saved)), path)
        else:
            yield f"{path} is {_describe(current)}, saved as {_describe(saved)}"

    def _of_optimizer(self, current: torch.optim.Optimizer, saved: Any, path: str) -> Iterator[str]:
        kind = type(current).__name__
        if not (isinstance(saved, dict) and "param_groups" in saved) or self._optimizers.get(path, kind) != kind:
            yield f"{path} is {kind}, saved as {self._optimizers.get(path, _describe(saved))}"
            return
        ours, theirs = ([len(g["params"]) for g in groups] for groups in (current.param_groups, saved["param_groups"]))
        if ours != theirs:
            yield f"{path} has groups of {ours} parameters, saved with {theirs}"

    def _of_tensor(self, current: torch.Tensor, saved: Any, path: str) -> Iterator[str]:
        if isinstance(current, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer):
            return
        if _describe(current) != _describe(saved):
            yield f"{path} is {_describe(current)}, saved as {_describe(saved)}"
        elif current.is_meta or current.layout is not torch.strided:
            yield f"{path} has no dense memory to load into"
        elif any(size > 1 and not stride for size, stride in zip(current.shape, current.stride(), strict=True)):
            yield f"{path} is an expanded view, which cannot be loaded into"
        elif current.numel():
            memory = current.device, current.data_ptr(), current.shape, current.stride(), current.dtype
            other, value = self._tensors.setdefault(memory, (path, saved))
            if value is not saved and not torch.equal(value, saved):
                yield f"{path} is tied to {other}, but they were saved with different values"


def restored(current: Any, saved: Any) -> Any:
    """Put `saved` into `current` where that can be done in place. Returns what is to stand in its position."""
    if is_stateful(current):
        current.load_state_dict(saved)
    elif isinstance(current, torch.Tensor):
        with torch.no_grad():
            current.copy_(saved)
    elif isinstance(current, randomness.GENERATORS):
        randomness.set_state_of(current, saved)
    elif isinstance(current, np.ndarray) and isinstance(saved, np.ndarray):
        if (current.shape, current.dtype, current.flags.writeable) != (saved.shape, saved.dtype, True):
            return saved
        current[...] = saved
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
