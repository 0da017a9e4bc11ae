"""What a cache knows of a block's pages, whether it has them or not; and when a job will next want one."""

import bisect
from array import array

from stoker.client.cache.messages import TIERS, Pace
from stoker.format.checksum import page_count

ABSENT = -1

_SILENT_SECONDS = 30  # after which a job has ended. Its loaders report even while they stand still.
_MOST_STEPS = 32  # that are remembered for one page

Name = tuple[bytes, bytes, int, int]  # a bucket, and a block's id, length and CRC of its table


class Job:
    """A training job whose loaders announce their order."""

    def __init__(self, pace: Pace, now: float) -> None:
        self.pace = pace
        self.heard = self.epoch_began = now
        self.shared = 0.0  # when all the caches were last told of it
        self.blocks: set[Block] = set()  # that it was the last to announce

    def hear(self, pace: Pace, now: float) -> None:
        if pace.epoch_start > self.pace.epoch_start:
            self.epoch_began = now
        self.pace, self.heard = pace, now

    def is_running(self, now: float) -> bool:
        return now < self.heard + _SILENT_SECONDS

    def end(self) -> None:
        for block in list(self.blocks):
            block.forget_job()


class Block:
    """Columns by page rather than an object for each, since a terabyte of flash has sixteen million."""

    __slots__ = ("before", "expires", "job", "name", "pinned", "saved", "slots", "steps", "table", "used")

    def __init__(self, name: Name) -> None:
        self.name = name
        self.table = b""  # of the pages' CRCs, once one has been fetched
        count = page_count(name[2])
        self.slots = [array("i", [ABSENT]) * count for _ in TIERS]
        self.used, self.before = array("d", [0]) * count, array("d", [0]) * count  # the last two times
        self.expires = array("d", [0]) * count
        self.pinned: dict[int, array[float]] = {}  # by tier, until when
        self.job: Job | None = None  # the last to announce one of its pages
        self.steps: dict[int, list[int]] = {}  # by page, when that job will read it
        self.saved = 0.0

    def is_pinned(self, tier: int, page: int, now: float) -> bool:
        return tier in self.pinned and self.pinned[tier][page] > now

    def pin(self, tier: int, page: int, until: float) -> None:
        if until and tier not in self.pinned:
            self.pinned[tier] = array("d", [0]) * len(self.used)
        if tier in self.pinned:
            self.pinned[tier][page] = until

    def is_needed(self, now: float) -> bool:
        return bool(self.job and self.job.is_running(now))

    def forget_job(self) -> None:
        if self.job:
            self.job.blocks.remove(self)
        self.job, self.steps = None, {}

    def announce(self, job: Job, page: int, step: int) -> None:
        if job is not self.job:
            self.forget_job()
            self.job = job
            job.blocks.add(self)
        steps = self.steps.setdefault(page, [])
        del steps[: bisect.bisect_left(steps, job.pace.step)]
        if step not in steps:
            bisect.insort(steps, step)
            del steps[_MOST_STEPS:]

    def note_read(self, page: int) -> None:
        """Loaders read ahead of their step, so what is announced cannot wait for the step to pass."""
        if steps := self.steps.get(page):
            del steps[: bisect.bisect_left(steps, self.job.pace.step if self.job else 0) + 1]
            if not steps:
                del self.steps[page]

    def seconds_until_needed(self, page: int, now: float, *, read_now: bool = False) -> float | None:
        """None if no running job will read it. Past what has been announced, it goes by reading once an epoch."""
        if not ((job := self.job) and job.is_running(now)):
            return None
        pace = job.pace
        if (steps := self.steps.get(page)) and steps[-1] >= pace.step:
            step: float = steps[bisect.bisect_left(steps, pace.step)]
        elif read_now or self.used[page] >= job.epoch_began:
            step = pace.epoch_stop + (pace.epoch_stop - pace.epoch_start) / 2
        else:
            step = (pace.step + pace.epoch_stop) / 2
        return (step - pace.step) * pace.step_seconds
