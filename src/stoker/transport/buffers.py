"""Page-aligned buffers that are used again, because touching fresh memory costs more than filling it."""

import itertools
import mmap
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
        self._idle: dict[int, memoryview] = {}  # oldest first; whoever pops a buffer owns it, so there is no lock
        self._tickets = itertools.count()

    def take(self, size: int) -> memoryview:
        """A buffer of at least `size` bytes, with anything in it."""
        capacity = _capacity(size)
        for ticket, buffer in reversed(self._idle.copy().items()):
            if capacity <= len(buffer) <= 2 * capacity and self._idle.pop(ticket, None) is buffer:
                return buffer
        memory = mmap.mmap(-1, capacity, flags=mmap.MAP_PRIVATE)  # a shared one would be shared across fork
        with suppress(OSError, AttributeError):  # not every kernel has huge pages
            # Not for the tail, where a chunk's few kilobytes of header would cost a whole huge page.
            memory.madvise(mmap.MADV_HUGEPAGE, 0, size // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES)
        return memoryview(memory)

    def give(self, buffer: memoryview) -> None:
        """Hand back what `take` returned, or a slice of it, once nothing else will touch it."""
        self._idle[next(self._tickets)] = memoryview(buffer.obj)
        idle = self._idle.copy()
        excess = sum(map(len, idle.values())) - self._idle_bytes
        for ticket, oldest in idle.items():
            if excess <= 0:
                break
            self._idle.pop(ticket, None)
            excess -= len(oldest)

    @contextmanager
    def borrow(self, size: int) -> Iterator[memoryview]:
        buffer = self.take(size)
        try:
            yield buffer[:size]
        finally:
            self.give(buffer)
