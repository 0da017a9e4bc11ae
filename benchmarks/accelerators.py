"""One run of simulated accelerators: each is a process with its own loader, and computes by sleeping."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from threading import Barrier, BrokenBarrierError

from benchmarks.feeds import CONTEXT, Feed, Job, trainers
from benchmarks.samples import Batch

AHEAD_BYTES = 128 * 2**20  # the most that Stoker's loader reads ahead
WARM_UP_SECONDS = 1.0  # a step, in which either side's processes finish starting
AHEAD_PER_WORKER = 2  # batches, in a DataLoader


@dataclass(frozen=True)
class Steps:
    warm_up: int
    drained: int  # taken at once after the barrier, so that nothing fetched before it is timed
    timed: int

    @classmethod
    def of(cls, job: Job) -> "Steps":
        def whole_turns(steps: float) -> int:
            """Workers deliver in bursts, and a part that began inside one would get the rest of it for nothing."""
            turn = max(1, job.workers)
            return math.ceil(steps / turn) * turn

        ahead = AHEAD_BYTES / (job.batch_size * job.samples.sample_bytes)
        return cls(whole_turns(2), whole_turns(max(ahead, AHEAD_PER_WORKER * job.workers)), whole_turns(4 * ahead))


@dataclass(frozen=True)
class Outcome:
    utilisation: float
    samples_a_second: float


def fits(job: Job) -> bool:
    """Whether the job can be run without reading any sample twice."""
    steps = Steps.of(job)
    return (steps.warm_up + steps.drained + steps.timed) * job.batch_size * job.ranks <= job.samples.count


def _accelerator(feed: Feed, job: Job, step_seconds: float, barrier: Barrier) -> tuple[float, float, list[int]]:
    """Returns when its timed part began and ended, and the samples that it was given."""
    steps, serials = Steps.of(job), []

    def compute(batches: Iterator[Batch], count: int, seconds: float) -> None:
        for batch in islice(batches, count):
            done = time.monotonic() + seconds
            serials.extend(job.samples.check(batch))
            del batch
            time.sleep(max(0, done - time.monotonic()))

    try:
        with feed(job) as epoch:
            batches = epoch()
            compute(batches, steps.warm_up, WARM_UP_SECONDS)
            barrier.wait()
            compute(batches, steps.drained - 1, 0)
            compute(batches, 1, step_seconds)  # the first timed batch, like the others, has a step to arrive in
            started = time.monotonic()
            compute(batches, steps.timed, step_seconds)
            ended = time.monotonic()
            barrier.wait()
    except BaseException:
        barrier.abort()
        raise
    assert len(serials) == (steps.warm_up + steps.drained + steps.timed) * job.batch_size
    return started, ended, serials


def run(feed: Feed, job: Job, step_seconds: float) -> Outcome:
    with CONTEXT.Manager() as manager, trainers(job.ranks) as processes:
        barrier = manager.Barrier(job.ranks)
        running = [
            processes.submit(_accelerator, feed, replace(job, rank=rank), step_seconds, barrier)
            for rank in range(job.ranks)
        ]
        running.sort(key=lambda future: isinstance(future.exception(), BrokenBarrierError))  # the cause first
        starts, ends, shares = zip(*(future.result() for future in running), strict=True)
    assert len(set().union(*shares)) == sum(map(len, shares)), "a sample was read twice"
    steps = Steps.of(job).timed * job.ranks
    return Outcome(steps * step_seconds / (sum(ends) - sum(starts)), steps * job.batch_size / (max(ends) - min(starts)))
