"""When to save: on a schedule, or because the job has been asked to stop."""

import os
import signal
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from stoker.errors import InvalidInput
from stoker.format.durations import parse_duration

_UNHEEDED_SECONDS = 30


class Interval:
    def __init__(self, every: int | str | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._steps = self._seconds = 0.0
        if isinstance(every, str):
            with suppress(InvalidInput):
                self._seconds = parse_duration(every, "every")
        elif isinstance(every, int):
            self._steps = every
        if every is not None and max(self._steps, self._seconds) <= 0:
            raise InvalidInput(
                f"every must be a number of steps, or a time such as '90s', '10m' or '2h'; not {every!r}"
            )
        self._clock = clock
        self.restart()

    @property
    def by_time(self) -> bool:
        return self._seconds > 0

    def restart(self) -> None:
        self._since = self._clock()

    def due(self, step: int) -> bool:
        if self._steps:
            return step > 0 and step % self._steps == 0
        return 0 < self._seconds <= self._clock() - self._since


class _StopSignals:
    """Turns SIGTERM and SIGUSR1 into a request that a training loop can act on between steps.

    A program that never asks is not made unkillable: the signal takes its usual effect a little later.
    """

    def __init__(self) -> None:
        self._listeners: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()  # asked to stop?
        self._earlier: dict[int, Any] = {}
        self._heeded = False
        os.register_at_fork(after_in_child=self._listeners.clear)

    def listen(self, listener: object) -> None:
        self._listeners[listener] = False
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in (signal.SIGTERM, signal.SIGUSR1):
                if (earlier := signal.signal(number, self._handle)) != self._handle:
                    self._earlier[number] = earlier

    def forget(self, listener: object) -> None:
        self._listeners.pop(listener, None)
        self._heeded &= bool(self._listeners)

    def requested(self, listener: object) -> bool:
        if listener not in self._listeners:  # it is a copy, or in use again
            self.listen(listener)
        self._heeded = True
        return self._listeners[listener]

    def _handle(self, number: int, frame: FrameType | None) -> None:
        repeated = any(self._listeners.values())
        self._listeners.update(dict.fromkeys(self._listeners, True))
        earlier = self._earlier.pop(number, signal.SIG_IGN)  # taken out, in case it chains back to us
        try:
            if callable(earlier):
                earlier(number, frame)
            elif earlier is not signal.SIG_IGN and not (self._listeners and self._heeded):
                self._default_action(number, now=repeated or not self._listeners)
        finally:
            self._earlier[number] = earlier

    def _default_action(self, number: int, *, now: bool) -> None:
        if now:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        else:
            reminder = threading.Timer(_UNHEEDED_SECONDS, self._remind, (number,))
            reminder.daemon = True
            reminder.start()

    def _remind(self, number: int) -> None:
        if any(self._listeners.values()) and not self._heeded:
            os.kill(os.getpid(), number)


stop_signals = _StopSignals()
