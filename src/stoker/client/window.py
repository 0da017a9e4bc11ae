"""How many blocks a process may be writing to a bucket at once.

The window grows while chunks get their turn at once, and shrinks when a node says that it is busy or is slow to say
anything, which is time spent in some queue. So many writers settle on what the nodes and links can take, and the rest
of their work waits here, where nothing times out.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_FIRST_BLOCKS, _MOST_BLOCKS = 2, 32
_TARGET_SECONDS = 0.04  # of queueing
_BACK_OFF = 0.7


class Window:
    """Decides, with no I/O."""

    def __init__(self) -> None:
        self.blocks: float = _FIRST_BLOCKS
        self.in_flight = 0
        self._shrunk = -math.inf

    def admits(self) -> bool:
        return self.in_flight < int(self.blocks)

    def observe(self, began: float, queue_seconds: float, busy: bool, now: float) -> None:
        """Learn from a block that is in flight. Its chunks' turns took `queue_seconds` more than a round trip."""
        if busy or queue_seconds > _TARGET_SECONDS:
            if began > self._shrunk:  # the blocks that were out by then tell of the same queue
                self.blocks, self._shrunk = max(1, self.blocks * _BACK_OFF), now
        elif self.in_flight >= self.blocks / 2:  # a window that is not used has not been tested
            step = 2 if self._shrunk == -math.inf else 1 / self.blocks
            self.blocks = min(_MOST_BLOCKS, self.blocks + step)


class Turns:
    """Has threads wait for room in a window."""

    def __init__(self) -> None:
        self.window = Window()
        self._changed = threading.Condition()

    @contextmanager
    def one(self) -> Iterator[Window]:
        with self._changed:
            self._changed.wait_for(self.window.admits)  # not for ever: whatever is in flight has a deadline
            self.window.in_flight += 1
        try:
            yield self.window
        finally:
            with self._changed:
                self.window.in_flight -= 1
                self._changed.notify_all()
