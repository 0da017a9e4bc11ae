"""How many blocks a process may be sending to a bucket at once.

The window grows while chunks get their turn at once, and shrinks when a node says that it is busy or is slow to say
anything, which is time spent in some queue. So many writers settle on what the nodes and links can take, and the rest
of their work waits here, where nothing times out.
"""

import math
import statistics
import threading
import time
from collections.abc import Sequence

from stoker.client.session import CatalogLine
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
    """Has threads wait for room in a window, but never for ever."""

    def __init__(self, line: CatalogLine) -> None:
        self.window = Window()
        self._line = line
        self._held: dict[Turn, int] = {}  # oldest first, with its thread
        self._changed = threading.Condition()

    def take(self) -> "Turn":
        """A turn lapses, since Ctrl-C may lose one. A thread that has one is in a signal handler, and cannot wait."""
        seconds, thread = self._line.timeout_seconds / 3, threading.get_ident()
        with self._changed:
            while not (self.window.admits() or thread in self._held.values()):
                oldest = next(iter(self._held))
                if (remaining := oldest.began + seconds - time.monotonic()) > 0:
                    self._changed.wait(remaining)
                else:
                    self.give(oldest, ())
            turn = Turn(self)
            self._held[turn] = thread
            self.window.begin(turn.began)
            self.window.in_flight = len(self._held)
        return turn

    def give(self, turn: "Turn", calls: Sequence[Call[None]]) -> None:
        with self._changed:
            if delays := [call.delay_seconds for call in calls if call.delay_seconds]:
                delay, busy = statistics.median_low(delays), any(call.queued for call in calls)
                self.window.observe(turn.began, delay, self._line.round_trip_seconds, busy, time.monotonic())
            self.window.in_flight = len(self._held) - (turn in self._held)
            self._held.pop(turn, None)
            self._changed.notify_all()


class Turn:
    """It ends once k nodes have taken their chunks, so the next block waits neither for syncs nor for a laggard."""

    def __init__(self, turns: Turns) -> None:
        self.began = time.monotonic()
        self._turns: Turns | None = turns
        self._calls: list[Call[None]] = []
        self._wanted = self._taken = 0

    def watch(self, call: Call[None], k: int) -> None:
        if self._turns:
            self._calls.append(call)
            self._wanted, call.on_taken = k, self._take

    def close(self) -> None:
        calls, self._calls = self._calls, []  # or a cycle would keep their buffers exported
        if turns := self._turns:
            turns.give(self, calls)
            self._turns = None

    def _take(self) -> None:
        self._taken += 1
        if self._taken == self._wanted:
            self.close()
