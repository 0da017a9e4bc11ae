"""Which pages one tier keeps, and in which slots. No I/O.

The first to go is what has expired; then what no running job needs, the least recently used first; and then what is
needed latest. A pinned page stays. Victims are the worst of a sample, so that nothing has to be kept in order.

Once the tier is full, a page must earn its place: by being needed sooner than the victim, or by having been read
twice while that lay idle, or twice within moments. A scan, or a shuffle of more than fits, so leaves what is there
alone. Other pages pass through a small window, for the many readers of one checkpoint. "lru" takes in everything.
"""

import random
from array import array
from collections import OrderedDict, deque
from enum import Enum, auto
from typing import Literal

from stoker.cache.blocks import ABSENT, Block

Policy = Literal["scan-resistant", "lru"]
_Rank = tuple[int, float]  # the highest goes first

_PINNED, _NEEDED, _IDLE, _EXPIRED = range(4)
_WINDOW_SHARE = 1 / 16
_RESTING_SHARE = 1 / 64  # of the slots, so that a reader who has just been told of one still finds its page there
_WINDOW_SECONDS = 60  # after which it gives its room back
_READING_SECONDS = 0.5
_SAMPLED, _CANDIDATES = 64, 8
_SAMPLES_FOR_A_PREFETCH = 16


class Arrival(Enum):
    READ = auto()
    SHARED = auto()  # it has only just been read, so many are reading the same
    SPARE = auto()  # it is not worth passing through: only part of it is wanted, or it is at hand in another tier
    COPY = auto()  # of a peer's
    AHEAD = auto()  # of a loader, and not worth what that would only have to fetch again


class Tier:
    def __init__(self, number: int, capacity: int, policy: Policy) -> None:
        self.number, self.capacity = number, capacity
        self.owners: list[Block | None] = []  # by slot, as far as they have been used
        self.pages = array("H")
        self.filling: set[int] = set()  # slots that are taken, but whose bytes have yet to come
        self.window: OrderedDict[int, None] = OrderedDict()  # slots, the least recently used first
        self.changed: set[Block] = set()  # for whoever records where the pages are
        self.evictions = 0
        self._is_lru = policy == "lru"
        self._free: deque[int] = deque()
        self._candidates: list[tuple[_Rank, int, float]] = []  # with their slots and when those were used
        self._looks = 0
        self._random = random.Random(number)

    def __len__(self) -> int:
        return len(self.owners) - len(self._free)

    def restore(self, block: Block, page: int, slot: int) -> None:
        """Put back what an earlier run had. When all is back, call `settle`."""
        missing = slot + 1 - len(self.owners)
        self.owners += [None] * missing
        self.pages.extend([0] * missing)
        if self.owners[slot] is None:
            self.owners[slot], self.pages[slot], block.slots[self.number][page] = block, page, slot

    def settle(self) -> None:
        self._free = deque(slot for slot, owner in enumerate(self.owners) if owner is None)

    def admit(self, block: Block, page: int, arrival: Arrival, now: float) -> bool:
        """Give a page a slot, if it deserves one. Call this before noting the read that brings it."""
        passing = arrival is Arrival.COPY
        window_room = self.capacity * _WINDOW_SHARE - len(self.window)
        if self._is_full() and not ((window_room < 0 or self._is_window_stale(now)) and self._shrink_window()):
            victim = self._victim(now)
            passing = passing or not (victim and self._beats(block, page, arrival, victim[0], now))
            if passing and (arrival in (Arrival.SPARE, Arrival.AHEAD) or block.is_needed(now)):
                return False
            if victim and not (passing and window_room < 1 and self.window):
                self._evict(victim[1])
            elif not self._shrink_window():
                return False
        self._take(block, page, passing)
        return True

    def force(self, block: Block, page: int, since: float, now: float) -> bool:
        """Give a page a slot, at the cost of any that has not been used `since`."""
        for _ in range(_SAMPLES_FOR_A_PREFETCH):
            if not self._is_full():
                self._take(block, page, False)
                return True
            if not self._shrink_window() and (victim := self._victim(now, since)):
                self._evict(victim[1])
        return False

    def release(self, slot: int) -> None:
        block = self.owners[slot]
        assert block
        self.owners[slot], block.slots[self.number][self.pages[slot]] = None, ABSENT
        self.filling.discard(slot)
        self.window.pop(slot, None)
        self.changed.add(block)
        self._free.append(slot)

    def _is_full(self) -> bool:
        return len(self) >= self.capacity - int(self.capacity * _RESTING_SHARE)

    def _take(self, block: Block, page: int, in_window: bool) -> None:
        if self._free and (len(self.owners) == self.capacity or len(self._free) > self.capacity * _RESTING_SHARE):
            slot = self._free.popleft()
            self.owners[slot], self.pages[slot] = block, page
        else:
            slot = len(self.owners)
            self.owners.append(block)
            self.pages.append(page)
        block.slots[self.number][page] = slot
        self.filling.add(slot)
        if in_window:
            self.window[slot] = None

    def _evict(self, slot: int) -> None:
        self.evictions += 1
        self.release(slot)

    def _is_window_stale(self, now: float) -> bool:
        oldest = next(iter(self.window), None)
        block = None if oldest is None else self.owners[oldest]
        return bool(block and now > block.used[self.pages[oldest or 0]] + _WINDOW_SECONDS)

    def _shrink_window(self) -> bool:
        if (oldest := next(iter(self.window), None)) is not None and oldest not in self.filling:
            self._evict(oldest)
            return True
        return False

    def _beats(self, block: Block, page: int, arrival: Arrival, rank: _Rank, now: float) -> bool:
        if rank[0] == _EXPIRED or arrival is Arrival.SHARED:
            return True
        if self._is_lru:
            return arrival is not Arrival.AHEAD
        if arrival is Arrival.AHEAD or (arrival is Arrival.SPARE and block.is_needed(now)):
            return rank[0] == _IDLE
        if (seconds := block.seconds_until_needed(page, now, read_now=True)) is not None:
            return (_NEEDED, seconds) < rank
        return rank[0] == _IDLE and block.before[page] > -rank[1]

    def _rank(self, block: Block, page: int, now: float) -> _Rank:
        if block.is_pinned(self.number, page, now):
            return _PINNED, 0
        if block.expires[page] <= now:
            return _EXPIRED, 0
        if not self._is_lru and (seconds := block.seconds_until_needed(page, now)) is not None:
            return _NEEDED, seconds
        return _IDLE, -block.used[page]

    def _victim(self, now: float, since: float = float("inf")) -> tuple[_Rank, int] | None:
        self._looks += 1
        for fresh in (self._looks > _SAMPLED, True):
            if fresh:
                self._sample(now, since)
            while self._candidates:
                _, slot, used = self._candidates[-1]
                block, page = self.owners[slot], self.pages[slot]
                is_as_it_was = block and block.used[page] == used < since and slot not in self.filling
                rank = self._rank(block, page, now) if block and is_as_it_was else (_PINNED, 0)
                # What has just been asked for is needed latest, but its reader may not have got to it yet.
                if rank[0] > _NEEDED or (rank[0] == _NEEDED and now > used + _READING_SECONDS):
                    return rank, slot
                self._candidates.pop()
        return None

    def _sample(self, now: float, since: float) -> None:
        found = []
        for slot in self._random.sample(range(len(self.owners)), min(_SAMPLED, len(self.owners))):
            block, page = self.owners[slot], self.pages[slot]
            if block and slot not in self.filling and slot not in self.window and block.used[page] < since:
                found.append((self._rank(block, page, now), slot, block.used[page]))
        self._candidates, self._looks = sorted(found)[-_CANDIDATES:], 0
