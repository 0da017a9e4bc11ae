"""Page-aligned buffers that are used again, because touching fresh memory costs more than filling it."""

import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_SMALLEST_BYTES = 256 * 1024
_HUGE_PAGE_BYTES = 2 * 2**20


def _capacity(size: int) -> int:
    return _SMALLEST_BYTES if size <= _SMALLEST_BYTES else -(-size // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES


class BufferPool:
    """Never blocks: callers bound what is in use, and the pool bounds what lies idle."""

    def __init__(self, idle_bytes: int) -> None:
        self._idle_bytes = idle_bytes
        self._idle: list[memoryview] = []  # oldest first
        self._lock = threading.Lock()

    def take(self, size: int) -> memoryview:
        """A buffer of at least `size` bytes, with anything in it."""
        capacity = _capacity(size)
        with self._lock:
            for at in reversed(range(len(self._idle))):
                if capacity <= len(self._idle[at]) <= 2 * capacity:
                    return self._idle.pop(at)
        memory = mmap.mmap(-1, capacity, flags=mmap.MAP_PRIVATE)  # a shared one would be shared across fork
        with suppress(OSError, AttributeError):  # not every kernel has huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memoryview(memory)

    def give(self, buffer: memoryview) -> None:
        """Hand back what `take` returned, or a slice of it, once nothing else will touch it."""
        with self._lock:
            self._idle.append(memoryview(buffer.obj))
            while sum(map(len, self._idle)) > self._idle_bytes:
                del self._idle[0]

    @contextmanager
    def borrow(self, size: int) -> Iterator[memoryview]:
        buffer = self.take(size)
        try:
            yield buffer[:size]
        finally:
            self.give(buffer)
