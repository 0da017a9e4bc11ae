"""Samples in spare device memory, as records of bytes.

What is kept stays. A shuffled epoch is as likely to want any sample as any other, so replacing one gains nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from stoker.datasets.order import Pick

_SLAB_BYTES = 32 * 2**20
_RECORD_BYTES = 256  # on the host, to find one
_TEXT_BYTES = 64  # on the host, beside a text's characters
_FREE_SHARE = 0.05  # of a GPU's memory, which is left whatever the budget

Texts = tuple[str | bytes, ...]


class Record(NamedTuple):
    slab: int
    start: int
    stop: int
    texts: Texts  # which stay on the host


class DeviceCache:
    """`used_bytes` counts what it takes on the device and on the host, and `hits` the samples that it has served."""

    def __init__(self, device: torch.device, budget_bytes: int) -> None:
        self.hits = 0
        self._device, self._budget_bytes = device, budget_bytes
        self._stream: torch.cuda.Stream | None = None  # that last used the slabs
        self._subject: object = None
        self._empty()

    def __reduce__(self) -> tuple[object, ...]:
        return DeviceCache, (self._device, self._budget_bytes)

    def __len__(self) -> int:
        return len(self._records)

    def release(self) -> bool:
        """Give the memory back and keep no more, also in the middle of a loop. Returns whether there was any."""
        held, self._budget_bytes = bool(self._slabs), 0
        self._empty()
        return held

    def _empty(self) -> None:
        self.used_bytes = self._end = 0
        self._records: dict[Pick, Record] = {}
        self._slabs: list[torch.Tensor] = []
        self._full = not self._budget_bytes
        self._kind: str | None = None  # of finished samples, with
        self._layout: Any = None  # how their records make a batch

    def _turn_to(self, subject: object) -> None:
        """Forget the records if they were made of anything else."""
        if subject != self._subject:
            self._subject = subject
            self._empty()

    def _find(self, picks: Sequence[Pick]) -> dict[int, Record]:
        return {at: record for at, pick in enumerate(picks) if (record := self._records.get(pick))}

    def _bytes_of(self, record: Record) -> torch.Tensor:
        return self._slabs[record.slab][record.start : record.stop]

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """Around any use of the slabs, on whichever stream. If memory runs out, they go and the block ends early."""
        if self._device.type == "cuda" and (stream := torch.cuda.current_stream(self._device)) != self._stream:
            if self._stream:
                stream.wait_stream(self._stream)
            for slab in self._slabs:
                slab.record_stream(stream)
            self._stream = stream
        try:
            yield
        except torch.OutOfMemoryError:
            self.release()

    def _keep(self, samples: Sequence[tuple[Pick, torch.Tensor, Texts]]) -> None:
        """Copy in as many as there is room for."""
        added: dict[Pick, tuple[Record, torch.Tensor]] = {}
        for pick, data, texts in samples:
            if pick not in self._records and pick not in added and (record := self._room_for(len(data), texts)):
                added[pick] = record, data
        for slab in {record.slab for record, _ in added.values()}:
            records, parts = zip(*(pair for pair in added.values() if pair[0].slab == slab), strict=True)
            self._slabs[slab][records[0].start : records[-1].stop].copy_(torch.cat(parts))
        self._records.update((pick, record) for pick, (record, _) in added.items())

    def _room_for(self, size: int, texts: Texts) -> Record | None:
        on_host = _RECORD_BYTES + sum(_TEXT_BYTES + len(text) * (1 if text.isascii() else 4) for text in texts)
        if self._full or size + on_host > self._budget_bytes:
            return None
        left = self._budget_bytes - self.used_bytes
        if not self._slabs or self._end + size > len(self._slabs[-1]):
            self._full = not self._grow(min(left * size // (size + on_host), max(size, _SLAB_BYTES)), size)
        if self._full or self.used_bytes + on_host > self._budget_bytes:
            self._full = True
            return None
        self.used_bytes, self._end = self.used_bytes + on_host, self._end + size
        return Record(len(self._slabs) - 1, self._end - size, self._end, texts)

    def _grow(self, size: int, least: int) -> bool:
        if size < least:
            return False
        if self._device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self._device)
            if free - size < _FREE_SHARE * total:
                return False
        try:
            self._slabs.append(torch.empty(size, dtype=torch.uint8, device=self._device))
        except RuntimeError:  # on the CPU it is no OutOfMemoryError
            return False
        self.used_bytes, self._end = self.used_bytes + size, 0
        return True
