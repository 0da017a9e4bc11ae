"""Guesses, and the accounts that decide which of them are acted on.

A stream is one pattern's guesses, in order. It always holds the next few, whether or not they are prefetched, so a
pattern is scored just the same while it is off. Each kind of pattern earns one credit for a right guess, pays several
for a prefetch that was wasted, and may have only as many prefetches outstanding as it has credit.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

Range = tuple[str, int, int]  # a key, a start and a stop, which may lie past the object's end

MAX_AHEAD = 2048  # guesses that one stream has outstanding
_MAX_CREDIT = 4 * MAX_AHEAD
_WASTE_CREDITS = 8  # so in the long run there are at least this many right guesses to a wasted one
_WRONG_CREDITS = 2  # for a wrong guess that was not acted on
_MAX_IDLE_DEBT = 4  # from those, so that a new pattern soon pays it off
# Guesses ahead: twice as many as have been right, and later 16 times their root, so that a reader who stops early
# leaves an ever smaller share unread.
_RAMP, _ROOT_RAMP = 2, 16
_WATCHED = 8  # guesses ahead that are scored even if none is prefetched
_LATE = 256  # how far a guess may be overtaken, as by a pool of threads, before it is wrong
_REPEATS = 32  # guesses in a row that a stream holds already, before it stops looking for a new one
_GOOD_STREAK = 8
_IDLE_READS = 128
_MAX_STREAMS = 64
_SHARES = 4  # a stream leaves room in the budget for at least this many like it


class Account:
    """Of one kind of pattern."""

    __slots__ = ("broke_at", "credit", "outstanding", "pardon")

    def __init__(self) -> None:
        self.credit = 0
        self.outstanding = 0
        # Every series ends, and nothing says where. The first overrun is pardoned, and the next stream stops there.
        self.pardon = True
        self.broke_at = -1  # the streak of the last stream that ended in waste


class Ledger:
    """All streams, and their budget of bytes that have been prefetched but neither read nor given up on."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.outstanding_bytes = 0
        self.clock = 0  # in reads
        self.streams: dict[Stream, None] = {}

    def add(self, stream: "Stream") -> None:
        if len(self.streams) >= _MAX_STREAMS:
            min(self.streams, key=lambda other: other.due).end()
        self.streams[stream] = None

    def end_idle(self) -> None:
        for stream in [stream for stream in self.streams if stream.due < self.clock]:
            stream.end()


class Stream:
    def __init__(
        self,
        ledger: Ledger,
        account: Account,
        names: Iterator[Hashable],
        locate: Callable[[Any], Range | None],
        streak: int = 0,
    ) -> None:
        """`names` are the guesses; a None among them means that no more are known yet. `locate` gives their bytes."""
        self.account = account
        self.streak = streak
        self.ended = False
        self.due = ledger.clock + _IDLE_READS
        self._ledger, self._names, self._locate = ledger, names, locate
        self._seen = ledger.clock
        self._made = 0
        self._guesses: OrderedDict[Hashable, int] = OrderedDict()  # with their numbers
        self._waiting: deque[Hashable] = deque()  # the guesses that lie beyond all that were prefetched or read
        self._issued: dict[Hashable, int] = {}  # with their bytes
        self._issued_bytes = 0
        ledger.add(self)
        self._guess()

    def confirm(self, name: Hashable) -> bool:
        """Whether this was guessed. If so the stream moves on."""
        guesses = self._guesses
        if (number := guesses.pop(name, None)) is None:
            return False
        account, clock, waiting = self.account, self._ledger.clock, self._waiting
        self.streak += 1
        if account.credit < _MAX_CREDIT:
            account.credit += 1
        self.due, self._seen = clock + _IDLE_READS + 4 * (clock - self._seen), clock
        if name in self._issued:
            self._settle(name)
        while len(waiting) >= self._made - number:
            waiting.popleft()
        while guesses and next(iter(guesses.values())) < number - _LATE:
            self._give_up(guesses.popitem(last=False)[0])
        while self._made - number <= _WATCHED and self._guess():
            pass
        return True

    def keep(self) -> None:
        """The reader is still with this stream, though it has not come to the next guess."""
        self.due = max(self.due, self._ledger.clock + _IDLE_READS)

    def issue(self) -> list[Range]:
        """What to prefetch now."""
        ledger, account, issued = self._ledger, self.account, self._issued
        if (to_break := account.broke_at - self.streak) < 0:
            to_break = -_RAMP * to_break if account.broke_at >= 0 else MAX_AHEAD
        earned = min(to_break, _RAMP * self.streak, _ROOT_RAMP * math.isqrt(self.streak), MAX_AHEAD)
        ahead = min(earned, len(issued) + account.credit - account.outstanding)
        if self.ended or 4 * len(issued) > 3 * ahead:  # in batches, since each costs a call
            return []
        share = ledger.budget_bytes // _SHARES
        if 4 * self._issued_bytes > 3 * share:
            return []
        share = min(share, ledger.budget_bytes // (1 + sum(1 for stream in ledger.streams if stream._issued)))
        ranges = []
        while len(issued) < ahead and self._issued_bytes < share and (self._waiting or self._guess()):
            if (found := self._locate(self._waiting[0])) is None:
                break
            key, start, stop = found
            size = min(stop - start, ledger.budget_bytes // 2)
            if ledger.outstanding_bytes + size > ledger.budget_bytes:
                break
            issued[self._waiting.popleft()] = size
            self._issued_bytes += size
            ledger.outstanding_bytes += size
            account.outstanding += 1
            ranges.append((key, start, start + size))
        return ranges

    def end(self) -> None:
        if self.ended:
            return
        self.ended = True
        del self._ledger.streams[self]
        account, credit, wasted = self.account, self.account.credit, len(self._issued)
        for name in list(self._issued) or list(self._guesses)[:1]:
            self._give_up(name)
        if wasted:
            account.broke_at = self.streak
        if self.streak >= _GOOD_STREAK:
            if account.pardon:
                account.credit = max(account.credit, min(credit, 0))
            account.pardon = not wasted
        self._guesses.clear()
        self._waiting.clear()

    def _guess(self) -> bool:
        for _ in range(_REPEATS):
            if (name := next(self._names, None)) is None:
                break
            if name not in self._guesses:
                self._guesses[name] = self._made
                self._made += 1
                self._waiting.append(name)
                return True
        return False

    def _settle(self, name: Hashable) -> None:
        size = self._issued.pop(name)
        self._issued_bytes -= size
        self._ledger.outstanding_bytes -= size
        self.account.outstanding -= 1

    def _give_up(self, name: Hashable) -> None:
        if name in self._issued:
            self._settle(name)
            self.account.credit -= _WASTE_CREDITS
        elif self.account.credit > -_MAX_IDLE_DEBT:
            self.account.credit -= _WRONG_CREDITS
