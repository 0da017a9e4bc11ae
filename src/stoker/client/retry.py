"""The client's one way of waiting between tries."""

import random
import time

_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.5

_jitter = random.SystemRandom()  # never the global generator, whose sequence a training run depends on


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds
        self._pause = _FIRST_PAUSE_SECONDS

    def remains(self) -> bool:
        return time.monotonic() < self._end

    def pause(self, longest_seconds: float = _LONGEST_PAUSE_SECONDS) -> bool:
        """Wait before another try, a little longer each time. False if there is no time for one."""
        remaining = self._end - time.monotonic()
        if remaining <= 0:
            return False
        time.sleep(min(remaining, self._pause * _jitter.uniform(0.5, 1)))
        self._pause = min(2 * self._pause, longest_seconds)
        return True
