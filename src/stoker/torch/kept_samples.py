"""Making batches partly of what a DeviceCache has, so that they are just what they would be without it.

A finished sample is kept only where nothing that follows could differ from one epoch to the next. Otherwise its stored
bytes are, and the transform runs again. Whenever what was counted on cannot be used, the batch is made the plain way.
"""

import copy
from collections.abc import Callable, Generator, Iterator, Mapping, MutableMapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from stoker.datasets.batches import Batches, Pending
from stoker.datasets.dataset import by_part
from stoker.datasets.formats.base import Fetch, Sample
from stoker.datasets.formats.tokens import Tokens
from stoker.datasets.order import Pick
from stoker.datasets.schedule import Slot
from stoker.torch.device_cache import DeviceCache, Record
from stoker.torch.devices import is_dense, map_tensors

Made = Generator[tuple[Slot, Any]]


class Errand(Slot):
    """A slot, with what passes between the cache and whichever process makes the rest of its batch."""

    picks: list[Pick]
    kept: dict[int, Record]  # by place in the batch
    wanted: bool  # whether there is room for more
    stored: dict[int, bytes]  # on the way out those that are kept, and on the way back those to keep
    kind: str | None = None  # on the way out of the kept samples, and on the way back of all, if they have but one


class Tier(Batches):
    """It is copied to the workers, which never touch the cache."""

    def __init__(self, plain: Batches, cache: DeviceCache) -> None:
        self.storages, self._plain, self._cache = plain.storages, plain, cache

    def errands(self, slots: Iterator[Slot], *, in_workers: bool) -> Iterator[Slot]:
        for slot in slots:
            errand = Errand(*slot)
            errand.picks = self._plain._order(slot.place) if slot.place.positions else []
            errand.kept, errand.wanted, errand.stored = self._cache._find(errand.picks), not self._cache._full, {}
            yield errand

    def completed(self, made: Made) -> Made:
        """Takes batches that are on the device, and puts in what they lack."""
        with closing(made):
            for errand, batch in made:
                assert isinstance(errand, Errand)
                yield Slot(*errand), self._complete(errand, batch)

    def _complete(self, errand: Errand, batch: Any) -> Any:
        raise NotImplementedError


def tier_for(plain: Batches, cache: DeviceCache, *, repeatable: bool) -> Tier:
    parts = plain._data._parts
    finished = plain._collate_fn is None and all(
        repeatable if part.transform else isinstance(part._samples.format, Tokens) for part in parts
    )
    cache._turn_to([(part._identity, finished and (part.transform,)) for part in parts])
    return (_Finished if finished else _Stored)(plain, cache)


class _Stored(Tier):
    """Keeps the bytes of samples that are read as one piece each, which Parquet's rows are not."""

    def __init__(self, plain: Batches, cache: DeviceCache) -> None:
        super().__init__(plain, cache)
        self._stream = torch.cuda.Stream(cache._device) if cache._device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_stream": None}

    def errands(self, slots: Iterator[Slot], *, in_workers: bool) -> Iterator[Slot]:
        for errand in super().errands(slots, in_workers=in_workers):
            assert isinstance(errand, Errand)
            if in_workers and not self._bring(errand):  # without, reading ahead would hold too many batches' bytes
                errand.kept = {}
            yield errand

    def prepare(self, slot: Slot) -> Pending:
        assert isinstance(slot, Errand)
        pending, parts = self._plain.prepare(slot), []
        for part, places, fetch in pending.parts:
            if slot.picks and self._plain._samples[part].format.random_access:
                pieces = [piece for at, piece in zip(places, fetch.pieces, strict=True) if at not in slot.kept]
                fetch = Fetch(pieces, partial(_with_kept, slot, places, fetch.finish))
            parts.append((part, places, fetch))
        return pending._replace(parts=parts)

    def finish(self, pending: Pending, contents: list[list[bytes]]) -> Any:
        errand = pending.slot
        assert isinstance(errand, Errand)
        if errand.stored or self._bring(errand):
            return self._plain.finish(pending, contents)
        errand.kept = {}
        return self._plain[errand][1]

    def _bring(self, errand: Errand) -> bool:
        """On a stream of its own, so as not to wait for the steps that the device has yet to do."""
        if errand.kept and len(self._cache):
            with torch.cuda.stream(self._stream), self._cache._in_use():
                joined = torch.cat([self._cache._bytes_of(record) for record in errand.kept.values()])
                data, end = joined.cpu().numpy().data, 0
                for at, record in errand.kept.items():
                    errand.stored[at] = bytes(data[end : (end := end + record.stop - record.start)])
        return len(errand.stored) == len(errand.kept)

    def _complete(self, errand: Errand, batch: Any) -> Any:
        self._cache.hits += len(errand.kept)
        if errand.stored:
            joined = torch.from_numpy(np.frombuffer(bytearray().join(errand.stored.values()), np.uint8))
            parts = torch.split(joined, [len(data) for data in errand.stored.values()])
            with torch.cuda.stream(self._stream), self._cache._in_use():
                self._cache._keep([(errand.picks[at], data, ()) for at, data in zip(errand.stored, parts, strict=True)])
        return batch


def _with_kept(
    errand: Errand, places: list[int], finish: Callable[[list[bytes]], list[Sample]], read: list[bytes]
) -> list[Sample]:
    unread = iter(read)
    contents = [errand.stored.pop(at) if at in errand.kept else next(unread) for at in places]
    if errand.wanted:
        errand.stored |= {at: data for at, data in zip(places, contents, strict=True) if at not in errand.kept}
    return finish(contents)


@dataclass
class _Field:
    """Of a stacked batch. With no dtype it is texts, and `start` counts those; else it counts a record's bytes."""

    start: int
    stop: int
    dtype: torch.dtype | None
    shape: tuple[int, ...]
    container: type


class _Finished(Tier):
    """Keeps rows of stacked batches. How a sample is stacked depends on the others, unless all are of one kind."""

    def __init__(self, plain: Batches, cache: DeviceCache) -> None:
        super().__init__(plain, cache)
        self._unstacked = type(plain)(plain._data, plain._shuffle, plain._seed, list)

    def errands(self, slots: Iterator[Slot], *, in_workers: bool) -> Iterator[Slot]:
        for errand in super().errands(slots, in_workers=in_workers):
            assert isinstance(errand, Errand)
            errand.kind = self._cache._kind
            yield errand

    def prepare(self, slot: Slot) -> Pending:
        assert isinstance(slot, Errand)
        if not slot.kept:
            return self._plain.prepare(slot)
        rest = [at for at in range(len(slot.picks)) if at not in slot.kept]
        parts = [
            (part, [rest[at] for at in places], self._plain._samples[part].format.fetch(numbers))
            for part, (places, numbers) in by_part([slot.picks[at] for at in rest]).items()
        ]
        return Pending(slot, slot.picks, parts)

    def finish(self, pending: Pending, contents: list[list[bytes]]) -> Any:
        errand = pending.slot
        assert isinstance(errand, Errand)
        if not (errand.picks and (errand.kept or errand.wanted)):
            errand.kind = None
            return self._plain.finish(pending, contents)
        if not pending.parts:
            return None
        samples = [s for at, s in enumerate(self._unstacked.finish(pending, contents)) if at not in errand.kept]
        kinds = set(map(_kind_of, samples))
        if errand.kept and kinds != {errand.kind}:
            errand.kept, errand.kind = {}, None
            return self._plain[errand][1]
        errand.kind = kinds.pop() if len(kinds) == 1 else None
        return self._plain._collated(samples)

    def _complete(self, errand: Errand, batch: Any) -> Any:
        cache = self._cache
        if errand.kind and not (cache._full or cache._kind) and (layout := _layout_of(batch)) is not None:
            cache._kind, cache._layout = errand.kind, layout
        is_wanted = cache._kind and errand.kind == cache._kind and (errand.kept or not cache._full)
        if is_wanted and (batch is None or _layout_of(batch) == cache._layout):
            with cache._in_use():
                places = [at for at in range(len(errand.picks)) if at not in errand.kept]
                rows = dict(zip(places, _rows_of(batch), strict=True)) if places else {}
                cache._keep([(errand.picks[at], *row) for at, row in rows.items()])
                if errand.kept:
                    rows |= {at: (cache._bytes_of(record), record.texts) for at, record in errand.kept.items()}
                    batch = _stacked(cache._layout, [rows[at] for at in range(len(rows))])
                    cache.hits, errand.kept = cache.hits + len(errand.kept), {}
        if errand.kept:
            return map_tensors(self._plain[errand][1], lambda value: value.to(cache._device))
        return batch


def _kind_of(sample: Any) -> str:
    """All about a sample that bears on how it is stacked."""
    about: object = None
    if isinstance(sample, Mapping):
        about = [(name, _kind_of(value)) for name, value in sample.items()]
    elif isinstance(sample, list | tuple):
        about = [_kind_of(value) for value in sample]
    elif isinstance(sample, np.ndarray):
        about = sample.dtype, sample.shape, sample.strides
    elif is_dense(sample):
        about = sample.dtype, sample.shape, sample.stride(), sample.requires_grad
    return f"{type(sample).__qualname__}{about}"


def _map_fields(batch: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(batch, MutableMapping):
        (changed := copy.copy(batch)).update({name: _map_fields(value, change) for name, value in batch.items()})
        return changed
    if isinstance(batch, list | tuple) and not (batch and isinstance(batch[0], str | bytes)):
        return getattr(batch, "_make", type(batch))([_map_fields(value, change) for value in batch])
    return change(batch)


def _fields_of(batch: Any) -> list[Any]:
    _map_fields(batch, (fields := []).append)  # type: ignore[var-annotated]
    return fields


def _is_plain(field: Any) -> bool:
    if type(field) in (list, tuple):
        return True
    return (
        type(field) is torch.Tensor
        and is_dense(field)
        and field.is_contiguous()
        and not (field.requires_grad or field.is_quantized or field.numel() == 0)
    )


def _layout_of(batch: Any) -> Any:
    """The batch with a _Field for each field, or None if it is not one that records could make again."""
    if not (all(map(_is_plain, fields := _fields_of(batch))) and any(map(is_dense, fields))):
        return None
    size = texts = 0

    def describe(field: Any) -> _Field:
        nonlocal size, texts
        if is_dense(field):
            return _Field(size, size := size + field[0].nbytes, field.dtype, field.shape[1:], torch.Tensor)
        return _Field(texts, texts := texts + 1, None, (), type(field))

    return _map_fields(batch, describe)


_Row = tuple[torch.Tensor, tuple[Any, ...]]


def _rows_of(batch: Any) -> list[_Row]:
    fields = _fields_of(batch)
    parts = [field.view(-1).view(torch.uint8).view(len(field), -1) for field in fields if is_dense(field)]
    texts = [field for field in fields if not is_dense(field)]
    return [(row, tuple(field[at] for field in texts)) for at, row in enumerate(torch.cat(parts, 1))]


def _stacked(layout: Any, rows: list[_Row]) -> Any:
    """In memory of its own, so the user may change it."""
    joined = torch.stack([data for data, _ in rows])

    def make(field: _Field) -> Any:
        if field.dtype is None:
            return field.container(texts[field.start] for _, texts in rows)
        made = torch.empty((len(rows), *field.shape), dtype=field.dtype, device=joined.device)
        made.view(-1).view(torch.uint8).view(len(rows), -1).copy_(joined[:, field.start : field.stop])
        return made

    return _map_fields(layout, make)
