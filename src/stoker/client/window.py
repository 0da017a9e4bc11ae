"""How many blocks a process may be sending to a bucket at once.

The window grows while chunks get their turn at once, and shrinks when a node says that it is busy or is slow to say
anything, which is time spent in some queue. So many writers settle on what the nodes and links can take, and the rest
of their work waits here, where nothing times out.
"""

import math
import statistics
import threading
import time
from collections.abc import Callable, Sequence

from stoker.transport.service import Call

_MOST_BLOCKS = 4  # more would only share the wire, finish together, and leave it idle while they are all synced
_BLOCK_SECONDS = 0.01  # but for each of these in a round trip, one more is allowed
_IDLE_SECONDS = 1.0
_TARGET_SECONDS = 0.015  # of queueing
_BACK_OFF = 0.7


class Window:
    """Decides, with no I/O."""

    def __init__(self) -> None:
        self.blocks = 1.0
        self.in_flight = 0
        self._shrunk = self._observed = -math.inf

    def begin(self, now: float) -> None:
        """A block is sent. After a pause the window starts again, since all ranks may be beginning to save at once."""
        if not self.in_flight and now - self._observed > _IDLE_SECONDS:
            self.blocks, self._shrunk = 1, -math.inf
        self.in_flight += 1

    def admits(self) -> bool:
        return self.in_flight < int(self.blocks)

    def observe(self, began: float, delay_seconds: float, round_trip_seconds: float, busy: bool, now: float) -> None:
        """Learn from a block that is in flight. Its chunks' turns came `delay_seconds` after it `began`."""
        self._observed = now
        if busy or delay_seconds - round_trip_seconds > _TARGET_SECONDS:
            if began > self._shrunk:  # the blocks that were out by then tell of the same queue
                self.blocks, self._shrunk = max(1, self.blocks * _BACK_OFF), now
        elif self.in_flight >= self.blocks / 2:  # a window that is not used has not been tested
            step = 1 if self._shrunk == -math.inf else 1 / self.blocks
            self.blocks = min(_MOST_BLOCKS + round_trip_seconds / _BLOCK_SECONDS, self.blocks + step)


class Turns:
    """Has threads wait for room in a window."""

    def __init__(self, round_trip_seconds: Callable[[], float]) -> None:
        self.window = Window()
        self._round_trip_seconds = round_trip_seconds
        self._changed = threading.Condition()

    def take(self) -> "Turn":
        with self._changed:
            self._changed.wait_for(self.window.admits)  # not for ever: whatever is in flight has a deadline
            self.window.begin(time.monotonic())
        return Turn(self)

    def give(self, began: float, calls: Sequence[Call[None]]) -> None:
        with self._changed:
            if delays := [call.delay_seconds for call in calls if call.delay_seconds]:
                delay, busy = statistics.median_low(delays), any(call.queued for call in calls)
                self.window.observe(began, delay, self._round_trip_seconds(), busy, time.monotonic())
            self.window.in_flight -= 1
            self._changed.notify_all()


class Turn:
    """It ends once the nodes have taken a block's chunks, so that the next block travels while they sync."""

    def __init__(self, turns: Turns) -> None:
        self._turns: Turns | None = turns
        self._began = time.monotonic()
        self._calls: list[Call[None]] = []

    def watch(self, call: Call[None]) -> None:
        if self._turns:
            self._calls.append(call)
            call.on_taken = self._taken

    def close(self) -> None:
        if turns := self._turns:
            self._turns = None
            turns.give(self._began, self._calls)
        for call in self._calls:
            call.on_taken = None  # or a cycle would keep their buffers exported

    def _taken(self) -> None:
        if not any(call.on_taken and not call.error for call in self._calls):
            self.close()
