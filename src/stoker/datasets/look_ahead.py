"""Telling storage, minutes ahead, what a loader will read: so that it is fetched in time, and not evicted meanwhile.

A helper process works out the order for itself. All that the loop does is to leave its step in their shared memory,
and nothing but time depends on either.
"""

import mmap
import os
import socket
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from stoker.client.cache.messages import Pace
from stoker.client.helper import Helper
from stoker.client.prefetch import BATCH_BYTES, BATCH_EXTENTS
from stoker.datasets.batches import Batches
from stoker.datasets.dataset import Data
from stoker.datasets.order import Shuffle, derive_seed
from stoker.datasets.schedule import Schedule
from stoker.datasets.storage.base import Piece
from stoker.errors import Conflict, Corrupt, StokerError
from stoker.format.checksum import PAGE_BYTES

_CHECK_SECONDS = 5  # between looks for a cache that was not there
_HEAD_START_SECONDS = 3  # for the loop, which until it has read a little ahead would feel any rival for link or CPU
_IDLE_SECONDS = 0.05
_REPORT_SECONDS = 1.0
_PACE_SECONDS = 60  # over which the time of a step is measured
_FIRST_BYTES = 4 * 2**20  # the loop may be waiting for these
_GROWTH = 1.125  # of each batch over the last; no faster than the lead grows, or the loop would wait for one
_MOST_BYTES = 8 * 2**30  # ahead of one rank, since a cache remembers each page of them


class Course(NamedTuple):
    """All that decides what a rank reads at a step."""

    data: Data
    shuffle: Shuffle
    seed: int
    schedule: Schedule


class LookAhead:
    """It lasts through epochs, and starts a helper only where one can do some good."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._followed: object = None
        self._check_at = 0.0
        self._step: memoryview | None = None
        self._stop: weakref.finalize[[], LookAhead] | None = None

    def follow(self, course: Course) -> None:
        self._course = course
        if (followed := (course[1:], [part._samples for part in course.data._parts])) != self._followed:
            if self._stop:
                self._stop()
            self._followed, self._step, self._check_at = followed, None, 0

    def at(self, step: int) -> None:
        if self._step is not None:
            self._step[0] = step
        elif self._seconds and time.monotonic() >= self._check_at:
            self._check_at = time.monotonic() + _CHECK_SECONDS
            with suppress(OSError, StokerError):
                if any(part._samples.storage.can_prefetch() for part in self._course.data._parts):
                    self._start(step)

    def _start(self, step: int) -> None:
        with open(os.memfd_create("stoker-look-ahead"), "rb+") as file:
            file.truncate(8)
            shared = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
            shared[0] = step
            setup = self._course._replace(data=self._course.data._plain()), self._seconds
            helper = Helper(_serve, setup, file.fileno(), socket.SOCK_STREAM, _HEAD_START_SECONDS)
        self._step, self._stop = shared, weakref.finalize(self, helper.close)


class _Scout:
    """The helper's work."""

    def __init__(self, course: Course, seconds: float, step: int) -> None:
        self._schedule, self._seconds = course.schedule, seconds
        self._batches = Batches(course.data, course.shuffle, course.seed, None)
        self._job = derive_seed("job", course.data._identity, course.shuffle, course.seed).to_bytes(16)
        self._reported = 0.0
        self._restart(step)

    def _restart(self, step: int) -> None:
        self._step, self._times = step, deque([(time.monotonic(), step)])
        self._ahead: deque[tuple[int, int]] = deque()  # steps that have been announced, and their bytes
        self._ahead_bytes, self._batch_bytes = 0, _FIRST_BYTES
        self._go_to(step)

    def _go_to(self, step: int) -> None:
        self._reads = self._reads_from(step)
        self._next = next(self._reads)

    def advance(self, step: int, now: float) -> bool:
        """Announce some more, if that is due. Returns whether it was."""
        if step < self._step:
            self._restart(step)
        self._step, pace = step, self._pace(step, now)
        if step > self._next[0]:  # the loop has overtaken us
            self._go_to(step)
        while self._ahead and self._ahead[0][0] < step:
            self._ahead_bytes -= self._ahead.popleft()[1]
        horizon = step + min(self._seconds / pace.step_seconds, pace.epoch_stop - pace.epoch_start)
        wanted: dict[int, tuple[list[Piece], list[int]]] = {n: ([], []) for n in range(len(self._batches.storages))}
        size = count = 0
        while self._next[0] <= horizon and self._ahead_bytes < _MOST_BYTES:
            (due, reads), self._next = self._next, next(self._reads)
            for number, pieces in reads:
                wanted[number][0].extend(pieces)
                wanted[number][1].extend([due] * len(pieces))
                self._ahead.append((due, own := sum(max(stop - start, PAGE_BYTES) for _, start, stop, _ in pieces)))
                self._ahead_bytes += own
                size, count = size + sum(stop - start for _, start, stop, _ in pieces), count + len(pieces)
            if size >= self._batch_bytes or count >= BATCH_EXTENTS:
                self._batch_bytes = min(int(_GROWTH * self._batch_bytes), BATCH_BYTES)
                break
        if count or now > self._reported + _REPORT_SECONDS:
            self._reported = now
            for number, (pieces, steps) in wanted.items():
                with suppress(Conflict, Corrupt):  # of some samples, so the rest are still worth fetching
                    self._batches.storages[number].prefetch(pieces, steps, pace)
        return bool(count)

    def _reads_from(self, step: int) -> Iterator[tuple[int, list[tuple[int, list[Piece]]]]]:
        while True:
            step = self._schedule.unskipped(step)
            for slot in self._schedule.slots(step, self._schedule.place(step).epoch):
                yield slot.step, self._batches.prepare(slot).reads
            step = slot.step + 1

    def _pace(self, step: int, now: float) -> Pace:
        times = self._times
        if now > times[-1][0] + _REPORT_SECONDS:
            times.append((now, step))
            while now > times[0][0] + _PACE_SECONDS and len(times) > 2:
                times.popleft()
        step_seconds = max(now - times[0][0], 1e-3) / (step - times[0][1] + 1)
        epoch = self._schedule.place(step).epoch
        start, stop = (self._schedule.step_from(number, 0) for number in (epoch, epoch + 1))
        return Pace(self._job, step, step_seconds, start, stop)


def _serve(setup: tuple[Course, float], line: socket.socket, memory_fd: int) -> None:
    step = memoryview(mmap.mmap(memory_fd, 8)).cast("q")
    while True:
        with suppress(StokerError):  # the loop meets it too, if it matters
            scout = _Scout(*setup, step[0])
            while True:
                if not scout.advance(step[0], time.monotonic()):
                    time.sleep(_IDLE_SECONDS)
        time.sleep(_CHECK_SECONDS)
