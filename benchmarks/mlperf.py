"""MLPerf-shaped training from cold caches: how many simulated accelerators Stoker and s3torchconnector keep busy."""

import argparse
import statistics
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import stoker
from benchmarks import accelerators, feeds, peer_feeds, servers
from benchmarks.accelerators import Outcome
from benchmarks.feeds import Feed, Job
from benchmarks.report import number, print_table, verdict
from benchmarks.s3_target import S3Target
from benchmarks.samples import Samples

HELD = 0.9
PEER_WORKERS = (2, 4, 8)  # with none, a DataLoader cannot fetch during a step
PEER_SHARE = 0.34  # of Stoker's dataset: it feeds fewer accelerators, and MinIO is slow to fill


@dataclass(frozen=True)
class Workload:
    name: str
    sample_bytes: int
    batch_size: int
    step_seconds: float


WORKLOADS = {
    "retinanet": Workload("RetinaNet", 323_000, 24, 0.04755),
    "resnet50": Workload("ResNet-50", 115_000, 400, 0.224),
}


@dataclass
class Side:
    """The search for what a loader can hold. It adds accelerators, then repeats the runs that decide its figures."""

    name: str
    feed: Feed
    folder: Path
    smallest: list[Job]  # one accelerator, with each number of workers
    runs: dict[Job, list[Outcome]] = field(default_factory=dict)

    def utilisation(self, job: Job) -> float:
        return statistics.median(outcome.utilisation for outcome in self.runs[job])

    def rate(self, job: Job) -> float:
        return statistics.median(outcome.samples_a_second for outcome in self.runs[job])

    def fastest(self) -> Job:
        return max(self.runs, key=self.rate)

    def held(self) -> Job | None:
        held = [job for job in self.runs if self.utilisation(job) >= HELD]
        return max(held, key=lambda job: job.ranks, default=None)

    def jobs(self, ranks: int) -> list[Job]:
        return list(filter(accelerators.fits, (replace(job, ranks=ranks) for job in self.smallest)))

    def next_job(self, rounds: int) -> Job | None:
        held = self.held()
        beyond = self.jobs(held.ranks + 1 if held else 1)
        if untried := [job for job in beyond if job not in self.runs]:
            return untried[0]
        fastest = self.fastest()
        more = replace(fastest, ranks=fastest.ranks + 1)
        if more not in self.runs and accelerators.fits(more):
            return more
        deciding = [held, max(beyond, key=self.utilisation, default=None), fastest]
        return next((job for job in deciding if job and len(self.runs[job]) < rounds), None)


def fetched_and_used(job: Job) -> tuple[int, int]:
    """The bytes of one rank's whole epoch."""
    store = stoker.connect(job.location)
    with feeds.stoker_files(job) as epoch:
        used = sum(len(job.samples.check(batch)) for batch in epoch()) * job.samples.sample_bytes
        return store.stats()["bytes_from_nodes"], used


def fetched_per_used(job: Job) -> float:
    with feeds.trainers(2) as trainers:
        shares = trainers.map(fetched_and_used, [replace(job, rank=rank, ranks=2) for rank in range(2)])
        fetched, used = map(sum, zip(*shares, strict=True))
    return fetched / used


def fill(stack: ExitStack, folder: Path, workload: Workload, options: argparse.Namespace) -> list[Side]:
    def smallest(location: str, share: float, workers: tuple[int, ...]) -> list[Job]:
        samples = Samples(int(options.gigabytes * 1e9 * share / workload.sample_bytes), workload.sample_bytes)
        jobs = [Job(location, samples, workload.batch_size, count) for count in workers]
        if not any(map(accelerators.fits, jobs)):
            sys.exit(f"--gigabytes {options.gigabytes:g} is too little for one accelerator")
        return jobs

    ours = smallest(stack.enter_context(servers.served_stoker(folder / "stoker")).location, 1, (0,))
    sides = [Side("Stoker", feeds.stoker_files, folder / "stoker", ours)]
    if not options.alone:
        theirs = smallest(stack.enter_context(servers.minio(folder / "minio")).location, PEER_SHARE, PEER_WORKERS)
        S3Target(theirs[0].location).put_small(theirs[0].samples.files())
        sides.append(Side("s3torchconnector", peer_feeds.s3_connector, folder / "minio", theirs))
    stoker.connect(ours[0].location).bucket(servers.BUCKET).put_many(ours[0].samples.files())
    return sides


def measure(workload: Workload, options: argparse.Namespace) -> tuple[list[Side], float]:
    with tempfile.TemporaryDirectory(prefix="stoker-bench-", dir=options.folder) as folder, ExitStack() as stack:
        sides = fill(stack, Path(folder), workload, options)
        while turns := [(side, job) for side in sides if (job := side.next_job(options.rounds))]:
            for side, job in turns:
                servers.evict(side.folder)
                outcome = accelerators.run(side.feed, job, workload.step_seconds)
                side.runs.setdefault(job, []).append(outcome)
                print(
                    f"{workload.name}: {side.name}, {job.ranks} accelerators, {job.workers} workers: "
                    f"{outcome.utilisation:.0%}, {number(outcome.samples_a_second)} samples/s",
                    file=sys.stderr,
                )
        return sides, fetched_per_used(sides[0].smallest[0])


def describe(side: Side) -> list[str]:
    held, fastest = side.held(), side.fastest()
    highest = f"{number(side.rate(fastest))} ({fastest.ranks} accelerators, {fastest.workers} workers each)"
    if not held:
        best = max(map(side.utilisation, side.jobs(1)))
        return [side.name, f"0 (one is at {best:.0%})", "", highest]
    limit = "" if side.jobs(held.ranks + 1) else ", all that the dataset allows"
    return [side.name, f"{held.ranks} (at {side.utilisation(held):.0%}{limit})", number(side.rate(held)), highest]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=5.5, help="Stoker's dataset; an accelerator needs 0.8")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=list(WORKLOADS))
    parser.add_argument("--alone", action="store_true", help="measure only Stoker")
    parser.add_argument("--folder", help="on the disk to measure; the default is the temporary folder")
    options = parser.parse_args()
    rows, targets = [], []
    for workload in [WORKLOADS[options.only]] if options.only else WORKLOADS.values():
        sides, fetched = measure(workload, options)
        rows += [[workload.name, *describe(side)] for side in sides]
        targets.append([f"{workload.name}, bytes fetched per byte used", f"{fetched:.3f}", ""])
        if not options.alone:
            ours, theirs = (side.rate(side.fastest()) for side in sides)
            work = f"{workload.name}, highest samples/s against s3torchconnector's"
            targets.append([work, f"{number(ours / theirs)}x", verdict("4x", ours >= 4 * theirs)])
    print_table(["MLPerf-shaped", "Loader", f"Accelerators held at {HELD:.0%}", "Samples/s there", "Highest"], rows)
    print_table(["Stoker", "Figure", "Target"], targets)


if __name__ == "__main__":
    main()
