"""Going through many objects in order, without waiting for a distant place once for each."""

import io
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

from stoker.datasets.storage.base import ObjectFile, Storage

T = TypeVar("T")
R = TypeVar("R")

_AT_ONCE = 32
_CHUNK_BYTES = 2 * 2**20


def overlapped(storage: Storage, call: Callable[[T], R], items: Iterable[T]) -> Generator[R]:
    """As `map`, with a few calls made ahead if the storage is far. An error is raised in its turn."""
    if not storage.is_far:
        yield from map(call, items)
        return
    threads = ThreadPoolExecutor(_AT_ONCE, "stoker-overlap")
    try:
        started = (threads.submit(call, item) for item in items)
        ahead = deque(itertools.islice(started, _AT_ONCE))
        while ahead:
            result = ahead.popleft().result()
            ahead.extend(itertools.islice(started, 1))
            yield result
    finally:
        threads.shutdown(cancel_futures=True)


def streams(storage: Storage, numbers: Sequence[int]) -> Iterator[tuple[int, io.BufferedReader]]:
    """Each object as a file, to be gone through before the next is asked for."""
    if not storage.is_far:
        yield from ((number, storage.open(number)) for number in numbers)
        return

    def starts(number: int) -> range:
        return range(0, storage.objects.sizes[number], _CHUNK_BYTES)

    wanted = ((number, start, start + _CHUNK_BYTES) for number in numbers for start in starts(number))
    with closing(overlapped(storage, lambda chunk: storage.read_range(*chunk), wanted)) as chunks:
        for number in numbers:
            own = zip(starts(number), chunks, strict=False)
            yield number, io.BufferedReader(_Chunked(storage, number, own))
            deque(own, 0)


class _Chunked(ObjectFile):
    """It keeps two chunks, for short steps back. A longer one costs a read."""

    def __init__(self, storage: Storage, number: int, chunks: Iterator[tuple[int, bytes]]) -> None:
        self._latest: deque[tuple[int, bytes]] = deque(maxlen=2)
        super().__init__(storage, number, self._latest)
        self._chunks, self._end = chunks, 0

    def readinto(self, buffer: Any) -> int:
        while self._end <= self._position and (chunk := next(self._chunks, None)):
            self._latest.append(chunk)
            self._end = chunk[0] + len(chunk[1])
        return super().readinto(memoryview(buffer)[: _CHUNK_BYTES - self._position % _CHUNK_BYTES])
