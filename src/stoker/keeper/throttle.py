"""Keeps background work to a rate, so that training keeps its bandwidth."""

import threading
import time
from collections.abc import Callable


class Throttle:
    def __init__(
        self,
        bytes_per_second: float | None = None,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.spent_bytes = 0
        self._rate = bytes_per_second
        self._clock = clock
        self._sleep = sleep
        self._lock = threading.Lock()
        self._free_at = clock()

    def spend(self, size: int) -> None:
        """Wait until what was spent before has been paid for. Idle time earns nothing, so there are no bursts."""
        with self._lock:
            self.spent_bytes += size
            if not self._rate:
                return
            now = self._clock()
            turn = max(now, self._free_at)
            self._free_at = turn + size / self._rate
        self._sleep(turn - now)
