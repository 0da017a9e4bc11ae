"""Shuffled 110 KB samples a second: Stoker's loader, and s3torchconnector, WebDataset and LitData on MinIO."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import stoker
from benchmarks import feeds, peer_feeds, servers
from benchmarks.feeds import Feed, Job
from benchmarks.report import number, print_table, verdict
from benchmarks.s3_target import S3Target
from benchmarks.samples import SHARD_SAMPLES, Samples

SAMPLE_BYTES = 110_000
BATCH_SIZE = 256


@dataclass(frozen=True)
class Side:
    name: str
    store: str
    feed: Feed
    workers: tuple[int, ...]


OURS = [
    Side("Stoker, objects", "Stoker", feeds.stoker_files, (0, 2)),
    Side("Stoker, tars in place", "Stoker", feeds.stoker_tars, (0, 2)),
]
CONNECTOR = Side("s3torchconnector", "MinIO", peer_feeds.s3_connector, (0, 2, 4, 8, 16))
SHARDED = [
    Side("WebDataset", "MinIO", peer_feeds.web_dataset, (0, 2, 4, 8)),
    Side("LitData", "MinIO", peer_feeds.lit_data, (0, 2, 4, 8)),
]


def samples_a_second(feed: Feed, job: Job, seconds: float) -> float:
    """Of whole epochs, after an unmeasured one that starts the workers, warms the server and compares every byte."""
    with feed(job) as epoch:

        def timed_epoch(every_byte: bool = False) -> float:
            batches, started = epoch(), time.perf_counter()
            serials = [serial for batch in batches for serial in job.samples.check(batch, every_byte)]
            elapsed = time.perf_counter() - started
            assert sorted(serials) == list(range(job.samples.count)) != serials
            return elapsed

        timed_epoch(every_byte=True)
        times = [timed_epoch()]
        while sum(times) < seconds:
            times.append(timed_epoch())
    return len(times) * job.samples.count / sum(times)


def fill(stack: ExitStack, folder: Path, samples: Samples, alone: bool) -> dict[str, str]:
    """Starts the stores and writes the samples in each side's form. Returns their locations."""
    locations = {"Stoker": stack.enter_context(servers.served_stoker(folder / "stoker")).location}
    stoker.connect(locations["Stoker"]).bucket(servers.BUCKET).put_many(chain(samples.files(), samples.tars()))
    if not alone:
        locations["MinIO"] = stack.enter_context(servers.minio(folder / "minio")).location
        target = S3Target(locations["MinIO"])
        target.put_small(samples.files())
        for key, data in chain(samples.tars(), peer_feeds.litdata_chunks(samples, folder)):
            target.put_large([key], data)
    return locations


def measure(options: argparse.Namespace, folder: Path) -> dict[Side, tuple[int, list[float]]]:
    """Each side's best worker count, and its rate with that many in each round."""
    samples = Samples(options.shards * SHARD_SAMPLES, SAMPLE_BYTES)
    sides = OURS if options.alone else [*OURS, CONNECTOR, *SHARDED]
    with ExitStack() as stack:
        locations = fill(stack, folder, samples, options.alone)

        def run(stage: str, side: Side, workers: int) -> float:
            os.sync()
            brief = stage == "trial" and side is CONNECTOR  # its epochs are by far the longest
            data = Samples(samples.count // 2, SAMPLE_BYTES) if brief else samples
            job = Job(locations[side.store], data, BATCH_SIZE, workers)
            with feeds.trainers(1) as trainer:
                rate = trainer.submit(samples_a_second, side.feed, job, options.seconds).result()
            print(f"{stage}: {side.name}, {workers} workers: {number(rate)}", file=sys.stderr)
            return rate

        def best_workers(side: Side) -> int:
            counts = [count for count in side.workers if side not in SHARDED or count <= options.shards]
            return max(counts, key=lambda count: run("trial", side, count))

        best = {side: best_workers(side) for side in sides}
        rates: dict[Side, list[float]] = {side: [] for side in sides}
        for turn in range(options.rounds):
            for side in sides[turn % len(sides) :] + sides[: turn % len(sides)]:
                rates[side].append(run(f"round {turn + 1}", side, best[side]))
    return {side: (best[side], rates[side]) for side in sides}


def report(results: dict[Side, tuple[int, list[float]]]) -> None:
    medians = {side: statistics.median(rates) for side, (_, rates) in results.items()}
    rows = [
        [side.name, str(workers), number(medians[side]), f"{number(min(rates))} to {number(max(rates))}"]
        for side, (workers, rates) in results.items()
    ]
    print_table(["Shuffled 110 KB samples", "Workers", "Samples/s", "Range"], rows)
    if CONNECTOR in results:
        rows = []
        for peer, least in ((CONNECTOR, 6), (max(SHARDED, key=medians.__getitem__), 1)):
            for side in OURS:
                ratio = medians[side] / medians[peer]
                rows.append([side.name, peer.name, f"{number(ratio)}x", verdict(f"{least}x", ratio >= least)])
        print_table(["Loader", "Against", "Ratio", "Target"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=16, help=f"the dataset's size, in {SHARD_SAMPLES} samples")
    parser.add_argument("--seconds", type=float, default=3, help="epochs are repeated until they have taken this long")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="measure only Stoker")
    parser.add_argument("--folder", help="on the disk to measure; the default is the temporary folder")
    options = parser.parse_args()
    if options.shards < 1 or options.shards.bit_count() > 1 or options.rounds < 1:
        parser.error("--shards must be a power of two, so that workers get equal shares, and --rounds at least 1")
    with tempfile.TemporaryDirectory(prefix="stoker-bench-", dir=options.folder) as folder:
        report(measure(options, Path(folder)))


if __name__ == "__main__":
    main()
