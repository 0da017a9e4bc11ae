"""Filling a box of a tensor from the bytes of another box, reading little more than what the two share."""

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from stoker.checkpoints.boxes import Box
from stoker.client.process import this_process

S = TypeVar("S")

_RUN_BYTES = 64 * 1024  # a shorter run or gap saves nothing by being read apart: pages are verified whole
_SCRATCH_BYTES = 32 * 2**20


class Need(NamedTuple, Generic[S]):
    source: S
    held: Box  # by the source
    wanted: Box
    item_bytes: int
    target: memoryview  # for all of `wanted`, of which this fills what is held


def gather(needs: Iterable[Need[S]], read: Callable[[list[tuple[S, int, memoryview]]], None]) -> None:
    """`read` fills the target of each (source, start, target). Contiguous runs go straight to their place."""
    direct: list[tuple[S, int, memoryview]] = []
    batches: list[list[tuple[Need[S], Box]]] = []
    room = 0
    for need in needs:
        if shared := need.held.overlap(need.wanted):
            for box in _parts(need, shared):
                (start, length), (at, extent) = need.held.span(box), need.wanted.span(box)
                size = length * need.item_bytes
                if length == extent == box.elements:
                    direct.append((need.source, start * need.item_bytes, need.target[at * need.item_bytes :][:size]))
                    continue
                if size > room:
                    batches.append([])
                    room = _SCRATCH_BYTES
                batches[-1].append((need, box))
                room -= size
    if direct:
        read(direct)
    for batch in batches:
        _read_strided(batch, read)


def _parts(need: Need[S], box: Box) -> Iterator[Box]:
    """Cut a box until each part is one run on both sides, or spans no large gap and fits the scratch memory."""
    length = need.held.span(box)[1]
    if length == need.wanted.span(box)[1] == box.elements:
        yield box
        return
    axis = box.first_long_axis()
    row = next(box.along(axis, 1))
    stride, row_length = need.held.strides()[axis], need.held.span(row)[1]
    gapped = max(stride - row_length, row_length - row.elements) * need.item_bytes >= _RUN_BYTES
    if not gapped and length * need.item_bytes <= _SCRATCH_BYTES:
        yield box
        return
    for part in box.along(axis, 1 if gapped else max(1, _SCRATCH_BYTES // need.item_bytes // stride)):
        yield from _parts(need, part)


def _read_strided(batch: list[tuple[Need[S], Box]], read: Callable[[list[tuple[S, int, memoryview]]], None]) -> None:
    import numpy as np

    with this_process().buffers.borrow(_SCRATCH_BYTES) as scratch:
        ranges, at = [], 0
        for need, box in batch:
            start, length = (count * need.item_bytes for count in need.held.span(box))
            ranges.append((need.source, start, scratch[at : (at := at + length)]))
        read(ranges)
        for (need, box), (_, _, data) in zip(batch, ranges, strict=True):
            item = np.dtype((np.void, need.item_bytes))
            strides = [stride * need.item_bytes for stride in need.held.strides()]
            target = np.ndarray(need.wanted.shape, item, need.target)
            target[need.wanted.slices(box)] = np.ndarray(box.shape, item, data, strides=strides)
