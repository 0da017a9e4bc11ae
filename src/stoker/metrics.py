"""Counters of what this process has done."""

import threading
from collections.abc import Iterable


class Counters:
    """A fixed set of named totals that any thread may add to."""

    def __init__(self, names: Iterable[str]) -> None:
        self._totals = dict.fromkeys(names, 0)
        self._lock = threading.RLock()  # a signal handler may count too

    def add(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._totals[name] += amount

    def raise_to(self, name: str, value: int) -> None:
        """For a name that holds the largest value seen."""
        if value > self._totals[name]:
            with self._lock:
                self._totals[name] = max(value, self._totals[name])

    def total(self, name: str) -> int:
        return self._totals[name]

    def totals(self) -> dict[str, int]:
        with self._lock:
            return dict(self._totals)
