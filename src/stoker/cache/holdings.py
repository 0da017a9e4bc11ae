"""Which pages a cache has, and what each kind of request does to that. No I/O, and one caller at a time.

A page is fetched only by whoever was given slots for it, and nobody is given any while it is being fetched.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from stoker.cache.blocks import ABSENT, Block, Job, Name
from stoker.cache.eviction import Arrival, Policy, Tier
from stoker.client.cache import messages
from stoker.client.cache.messages import FLASH, MEMORY, Keeping, Pace, Run
from stoker.format.checksum import PAGE_BYTES

_HOT_SECONDS = 1.0  # a page that is read again this soon has many readers
_ONWARD_SECONDS = 0.1  # and if another part of it is, one who is going through it
_GUESS_SECONDS = 600  # for which a page is kept that nobody has read yet
_SAVE_SECONDS = 600  # how stale the record of when a page expires may be
_BLOCK_PAGES = 32  # what a block's own record weighs
_LEAST_KNOWN_PAGES = 2**22
_KNOWN_PER_SLOT = 4
_KNOWN_PREFETCHES = 1024


class Part(NamedTuple):
    """Of the range with this number in a request."""

    number: int
    block: Block
    offset: int
    length: int

    @property
    def pages(self) -> range:
        return range(self.offset // PAGE_BYTES, -(-(self.offset + self.length) // PAGE_BYTES))

    def within(self, page: int) -> int:
        """How many of its bytes."""
        return min(self.offset + self.length, (page + 1) * PAGE_BYTES) - max(self.offset, page * PAGE_BYTES)


class Claim(NamedTuple):
    """A page that has been given slots, and must now be fetched."""

    block: Block
    page: int
    tiers: list[Tier]
    wanted_bytes: int  # that someone is waiting for, if it is to come from the nodes
    is_cached: bool  # here in another tier, or by a peer


def _arrival(part: Part, page: int, now: float) -> Arrival:
    idle_seconds = now - part.block.used[page]
    if part.within(page) == min(PAGE_BYTES, part.block.name[2] - page * PAGE_BYTES):
        return Arrival.SHARED if 0 < idle_seconds < _HOT_SECONDS else Arrival.READ
    return Arrival.READ if idle_seconds < _ONWARD_SECONDS else Arrival.SPARE


class Holdings:
    def __init__(self, slots: Mapping[messages.Tier, int], policy: Policy, ttl_seconds: float) -> None:
        self.tiers = {number: Tier(number, count, policy) for number, count in sorted(slots.items())}
        self._ttl_seconds = ttl_seconds
        self._blocks: OrderedDict[Name, Block] = OrderedDict()  # the least recently used first
        self._room = max(_LEAST_KNOWN_PAGES, _KNOWN_PER_SLOT * sum(slots.values()))
        self._jobs: dict[tuple[bytes, bytes], Job] = {}
        self._prefetches: dict[bytes, float] = {}  # when each was first heard of, the latest to be heard last

    def block(self, name: Name) -> Block:
        if block := self._blocks.get(name):
            self._blocks.move_to_end(name)
            return block
        self._blocks[name] = block = Block(name)
        self._room -= len(block.used) + _BLOCK_PAGES
        return block

    def job(self, bucket: bytes, pace: Pace, now: float) -> Job:
        if not ((job := self._jobs.get((bucket, pace.job))) and job.is_running(now)):
            self._end_jobs(now)
            job = self._jobs[bucket, pace.job] = Job(pace, now)
        job.hear(pace, now)
        return job

    def read(self, part: Part, now: float, claims: list[Claim]) -> None:
        block = part.block
        nearest = next(iter(self.tiers.values()))
        slots, expires = block.slots[nearest.number], now + self._ttl_seconds
        for page in part.pages:
            if block.steps:
                block.note_read(page)
            if (slot := slots[page]) == ABSENT:
                self._claim(block, page, _arrival(part, page, now), part.within(page), now, claims)
            if slot in nearest.window:  # a burst of reads, as from many ranks, counts as one
                nearest.window.move_to_end(slot)
            elif block.used[page] != now:
                block.before[page] = block.used[page]
            block.used[page] = now
            if block.expires[page] < expires:
                block.expires[page] = expires
        if now > block.saved + _SAVE_SECONDS:
            self._changed(block)

    def has(self, part: Part) -> bool:
        """All of it, or soon will."""
        return all(self._has(part.block, page) for page in part.pages)

    def read_copy(self, part: Part, now: float, claims: list[Claim]) -> None:
        """Like `read`, for a part that is a peer's to keep."""
        block = part.block
        for page in part.pages:
            if not self._has(block, page) and now < block.used[page] + _HOT_SECONDS and block.used[page] != now:
                self._claim(block, page, Arrival.COPY, 0, now, claims)
            for tier in self.tiers.values():
                if (slot := block.slots[tier.number][page]) in tier.window:
                    tier.window.move_to_end(slot)
            block.used[page], block.expires[page] = now, max(block.expires[page], now + self._ttl_seconds)

    def announce(self, part: Part, job: Job, step: int, now: float, claims: list[Claim]) -> None:
        for page in part.pages:
            part.block.announce(job, page, step)
        self.expect(part, Arrival.AHEAD, now, claims)

    def expect(self, part: Part, arrival: Arrival, now: float, claims: list[Claim]) -> None:
        block = part.block
        for page in part.pages:
            self._claim(block, page, arrival, part.within(page), now, claims)
            seconds = _GUESS_SECONDS + (block.seconds_until_needed(page, now) or 0)
            block.expires[page] = max(block.expires[page], now + seconds)

    def keep(self, part: Part, how: Keeping, now: float, claims: list[Claim]) -> bool:
        """Returns False once there is no more room."""
        block, tier, until = part.block, self.tiers.get(how.tier), now + how.ttl_seconds
        if tier is None:
            return False
        began = self._prefetches[how.prefetch] = self._prefetches.pop(how.prefetch, now)
        if len(self._prefetches) > _KNOWN_PREFETCHES:
            del self._prefetches[next(iter(self._prefetches))]
        self._changed(block)
        for page in part.pages:
            if block.slots[tier.number][page] == ABSENT and not self._is_coming(block, page):
                is_cached = self._has(block, page)
                if not tier.force(block, page, began, now):
                    return False
                claims.append(Claim(block, page, [tier], 0 if is_cached else part.within(page), is_cached))
            tier.window.pop(block.slots[tier.number][page], None)
            block.used[page], block.expires[page] = now, max(block.expires[page], until)
            block.pin(tier.number, page, until if how.pin else 0)
        return True

    def unpin(self, bucket: bytes) -> None:
        for name, block in self._blocks.items():
            if block.pinned and name[0] == bucket:
                block.pinned = {}
                self._changed(block)

    def drop(self, part: Part) -> None:
        for tier in self.tiers.values():
            for page in part.pages:
                if (slot := part.block.slots[tier.number][page]) != ABSENT and slot not in tier.filling:
                    tier.release(slot)

    def find(self, part: Part, runs: list[Run], only: messages.Tier | None = None) -> bool:
        """Add where the part lies. Returns whether more of it is coming."""
        number, block, offset, length = part
        columns = [(n, block.slots[n], tier.filling) for n, tier in self.tiers.items() if only in (None, n)]
        coming, stop = False, offset + length
        first, place = offset, None  # of the run that is growing: its tier, and its position less its offset
        for page in part.pages:
            for tier, slots, filling in columns:
                if (slot := slots[page]) != ABSENT and slot not in filling:
                    found = tier, (slot - page) * PAGE_BYTES
                    break
            else:
                found, coming = None, coming or self._is_coming(block, page)
            if found != place:
                at = max(offset, page * PAGE_BYTES)
                if place:
                    runs.append(Run(number, first, at - first, "", place[0], place[1] + first))
                first, place = at, found
        if place:
            runs.append(Run(number, first, stop - first, "", place[0], place[1] + first))
        return coming

    def expire(self, tier: Tier, slots: range, now: float) -> Iterator[int]:
        """Free those of some slots whose time is up."""
        for slot in slots:
            block, page = tier.owners[slot], tier.pages[slot]
            is_over = block and block.expires[page] <= now and not block.is_pinned(tier.number, page, now)
            if is_over and slot not in tier.filling:
                tier.release(slot)
                yield slot

    def forget_some(self, now: float) -> None:
        """Keep what is known of blocks within bounds, by dropping the least recently used, pages and all."""
        self._end_jobs(now)
        for _ in range(len(self._blocks)):
            if self._room >= 0:
                return
            name, block = self._blocks.popitem(last=False)
            pages = range(len(block.used))
            if any(max(until) > now for until in block.pinned.values()) or any(
                self._is_coming(block, page) for page in pages
            ):
                self._blocks[name] = block
            else:
                self.drop(Part(0, block, 0, name[2]))
                block.forget_job()
                self._room += len(pages) + _BLOCK_PAGES

    def _end_jobs(self, now: float) -> None:
        for name in [name for name, job in self._jobs.items() if not job.is_running(now)]:
            self._jobs.pop(name).end()

    def _has(self, block: Block, page: int) -> bool:
        return block.slots[MEMORY][page] != ABSENT or block.slots[FLASH][page] != ABSENT

    def _is_coming(self, block: Block, page: int) -> bool:
        return any(block.slots[number][page] in tier.filling for number, tier in self.tiers.items())

    def _changed(self, block: Block) -> None:
        if FLASH in self.tiers:
            self.tiers[FLASH].changed.add(block)

    def _claim(self, block: Block, page: int, arrival: Arrival, wanted: int, now: float, claims: list[Claim]) -> None:
        """What is on flash is brought into memory, but not the other way round. A copy goes into one tier."""
        if block.slots[MEMORY][page] != ABSENT or self._is_coming(block, page):
            return
        tiers = [tier for number, tier in self.tiers.items() if block.slots[number][page] == ABSENT]
        if is_cached := len(tiers) < len(self.tiers):
            arrival = Arrival.SPARE if arrival in (Arrival.READ, Arrival.SHARED) else arrival
        elif is_cached := arrival is Arrival.COPY:
            del tiers[1:]
        if tiers := [tier for tier in tiers if tier.admit(block, page, arrival, now)]:
            claims.append(Claim(block, page, tiers, 0 if is_cached else wanted, is_cached))
