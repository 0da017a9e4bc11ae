"""What differs between two checkpoints. Only tensors whose hashes do not show them equal are read."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from stoker.checkpoints.boxes import Box
from stoker.checkpoints.checkpoint import Checkpoint
from stoker.checkpoints.manifest import Tensor
from stoker.checkpoints.tools import Progress, unwatched
from stoker.checkpoints.tools.leaves import is_under, leaves_of_all_ranks, name_of
from stoker.checkpoints.tools.numbers import NUMERIC, numbers

_SLAB_ELEMENTS = 2**20


class Distance(Struct):
    max_abs: float
    relative_l2: float  # the norm of the change over the norm of what was there before


class Difference(Struct):
    name: str
    kind: Literal["added", "removed", "changed", "same"]
    before: str | None = None  # a tensor's type and shape, or a value's repr
    after: str | None = None
    distance: Distance | None = None


def compare(
    before: Checkpoint,
    after: Checkpoint,
    only: str | None = None,
    *,
    measure: bool = True,
    progress: Progress = unwatched,
) -> Iterator[Difference]:
    """One for each name in either. Without `measure`, a tensor is read only if it is sharded differently."""
    olds, news = leaves_of_all_ranks(before.manifest), leaves_of_all_ranks(after.manifest)
    for keys in olds | news:
        if not is_under(keys, only):
            continue
        name, old, new = name_of(keys), olds.get(keys), news.get(keys)
        if keys not in news:
            yield Difference(name, "removed", before=_words(old))
        elif keys not in olds:
            yield Difference(name, "added", after=_words(new))
        else:
            was, now, distance = _words(old), _words(new), None
            same = was == now
            if isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape:
                same, distance = _compare_tensors((before, old), (after, new), measure, progress)
            yield Difference(name, "same" if same else "changed", was, now, distance)


def _words(value: object) -> str:
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(repr, value)))}}}"
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else repr(value)


def _compare_tensors(
    before: tuple[Checkpoint, Tensor], after: tuple[Checkpoint, Tensor], measure: bool, progress: Progress
) -> tuple[bool, Distance | None]:
    old, new = before[1], after[1]
    old_hashes, new_hashes = ({shard.box: shard.pieces for shard in each.shards} for each in (old, new))
    same = old.dtype == new.dtype
    if same and old_hashes == new_hashes:
        return True, None
    if not measure and (not same or old_hashes.keys() == new_hashes.keys()):
        return False, None
    meter = _Meter()
    measure = measure and {old.dtype, new.dtype} <= NUMERIC
    for box in Box.whole(old.shape).slabs(_SLAB_ELEMENTS):
        was, now = _read(*before, box), _read(*after, box)
        progress(len(was) + len(now))
        same = same and was == now
        if measure:
            meter.add(numbers(memoryview(was), old.dtype), numbers(memoryview(now), new.dtype))
        elif not same:
            break
    return same, meter.distance() if measure and not same else None


def _read(checkpoint: Checkpoint, tensor: Tensor, box: Box) -> bytearray:
    data = bytearray(box.elements * tensor.item_bytes)
    checkpoint.read([(tensor, box, memoryview(data))])
    return data


class _Meter:
    def __init__(self) -> None:
        self._max_abs = self._change_squared = self._before_squared = 0.0

    def add(self, before: NDArray[Any], after: NDArray[Any]) -> None:
        with np.errstate(all="ignore"):
            before = before.astype(np.result_type(before, after, np.float64))
            change = np.abs(after - before)
            change[(before == after) | (np.isnan(before) & np.isnan(after))] = 0  # such as a mask's infinities
            self._max_abs = float(np.maximum(self._max_abs, change.max()))  # which, unlike max, keeps a NaN
            self._change_squared += float(np.square(change).sum())
            self._before_squared += float(np.square(np.abs(before)).sum(where=np.isfinite(before)))

    def distance(self) -> Distance:
        if not self._before_squared:
            return Distance(self._max_abs, self._max_abs and self._max_abs * math.inf)
        return Distance(self._max_abs, math.sqrt(self._change_squared / self._before_squared))
