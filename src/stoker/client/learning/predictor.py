"""Guesses what a process will read from a bucket next. It has no I/O and no clock, and is not thread-safe."""

from collections.abc import Sequence

from stoker.client.learning.history import History
from stoker.client.learning.keys import Listed, Numbered
from stoker.client.learning.offsets import Offsets
from stoker.client.learning.streams import Ledger, Range, Stream

BUDGET_BYTES = 256 * 2**20

_SWEEP_READS = 32


class Predictor:
    def __init__(self, budget_bytes: int = BUDGET_BYTES) -> None:
        self._ledger = ledger = Ledger(budget_bytes)
        self.history = History(ledger)
        self._offsets = Offsets(ledger)
        self._numbered = Numbered(ledger)
        self._listed = Listed(ledger)
        self._moved: dict[Stream, None] = {}

    @property
    def outstanding_bytes(self) -> int:
        return self._ledger.outstanding_bytes

    def observe(self, key: str, start: int, stop: int, size: int) -> None:
        """Learn from a read, which lies within its object of `size` bytes."""
        if start >= stop:
            return
        ledger = self._ledger
        ledger.clock += 1
        if not ledger.clock % _SWEEP_READS:
            ledger.end_idle()
            self._moved = {stream: None for stream in self._moved if not stream.ended}
        within, visit = self._offsets.follow(key, start, stop, size)
        across = None
        if visit:
            numbered = self._numbered.follow(key, visit)
            across = self._listed.follow(key, visit, explained=numbered is not None)
            if numbered and not (across and across.account.credit >= numbered.account.credit):
                across = numbered
        recalled = self.history.follow((key, start, stop))
        for stream in (within, across):
            # An earlier run foretells what the other patterns do, so only the more trusted of the two is acted on.
            if stream and not (recalled and recalled.account.credit >= stream.account.credit):
                self._moved[stream] = None
                recalled = None
        if recalled:
            self._moved[recalled] = None

    def take(self) -> list[Range]:
        """What to prefetch now. A caller that has no use for guesses for a while need not ask."""
        moved, self._moved = self._moved, {}
        return _joined([found for stream in moved for found in stream.issue()]) if moved else []

    def take_listing(self) -> str | None:
        """The key after which a listing would help, if one would. Give it to `listed`."""
        after, self._listed.wanted = self._listed.wanted, None
        return after

    def listed(self, after: str, entries: Sequence[tuple[str, int]], more: bool) -> None:
        """The keys that follow `after`, in order and with their sizes, and whether `more` follow those."""
        self._listed.add(after, entries, more)


def _joined(ranges: list[Range]) -> list[Range]:
    joined: list[Range] = []
    for key, start, stop in ranges:
        if joined and joined[-1][0] == key and joined[-1][1] <= start <= joined[-1][2]:
            joined[-1] = key, joined[-1][1], max(stop, joined[-1][2])
        elif start < stop:
            joined.append((key, start, stop))
    return joined
