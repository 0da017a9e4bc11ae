"""What faults and upkeep cost: reads with nodes gone, repair, scrub, collection and compression."""

import argparse
import itertools
import statistics
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from benchmarks.report import number, print_table, verdict
from stoker.bench.workloads import LARGE_BYTES, BucketTarget, Suite
from stoker.keeper.fsck import fsck
from stoker.keeper.gc import collect
from stoker.keeper.repair import repair
from stoker.keeper.site import Site
from stoker.keeper.throttle import Throttle
from tests.support.stores import Cluster, eventually, noise

Rows = list[list[str]]


@contextmanager
def served(parent: str | None) -> Iterator[Cluster]:
    """With no keeper of its own, so that nothing is repaired before it is measured."""
    with (
        tempfile.TemporaryDirectory(dir=parent) as folder,
        Cluster(Path(folder, "store"), options=["--no-keeper"], log=subprocess.DEVNULL) as cluster,
    ):
        yield cluster


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def all_up(cluster: Cluster) -> None:
    site = Site(cluster.connect())
    eventually(lambda: not site.probe() and len(site.in_state("up")) == cluster.nodes)


def reading(cluster: Cluster, scale: float) -> float:
    """The large read benchmark, from a new client."""
    with cluster.connect() as store:
        return Suite(BucketTarget(store.bucket("b")), "", scale).read_large()[0].value


def degraded_reads(parent: str | None) -> Rows:
    with served(parent) as cluster:
        Suite(BucketTarget(cluster.connect().create_bucket("b")), "", 0.5).write_large()
        runs = []
        for pair in itertools.combinations(range(6), 2):
            whole = reading(cluster, 0.5)
            cluster.take_down(*pair)
            runs.append((reading(cluster, 0.5), whole))
            cluster.bring_back()
            all_up(cluster)
    ratios = [degraded / whole for degraded, whole in runs]
    degraded, whole = map(statistics.median, zip(*runs, strict=True))
    figure = f"{number(degraded)} against {number(whole)} MB/s: {statistics.median(ratios):.2f}x"
    return [
        ["Large reads with two nodes gone, median of the 15 pairs", figure, ""],
        ["The same, the worst pair", f"{min(ratios):.2f}x", verdict("0.5x", min(ratios) >= 0.5)],
    ]


def repair_round(parent: str | None, lost: int) -> tuple[float, ...]:
    """In MB/s: the write benchmark, and the data and the new chunks of a repair."""
    with served(parent) as cluster:
        store = cluster.connect()
        write = Suite(BucketTarget(store.create_bucket("b")), "").write_large()[0].value
        cluster.wipe(*range(lost))
        all_up(cluster)
        done = []
        elapsed = seconds(lambda: done.append(repair(Site(store), scrubbing=False)))
        status = store.status()
        assert done[0].repaired == status.blocks.total and not status.blocks.degraded
        return write, status.bytes.logical / elapsed / 1e6, done[0].bytes / elapsed / 1e6


def repairs(parent: str | None, rounds: int) -> Rows:
    rows = []
    for lost, name in ((1, "one node"), (2, "two nodes")):
        runs = [repair_round(parent, lost) for _ in range(rounds)]
        write, data, chunks = map(statistics.median, zip(*runs, strict=True))
        figure = f"{number(data)} against {number(write)} MB/s: {data / write:.2f}x"
        rows.append(
            [f"Repair of {name} against writing, in objects' bytes", figure, verdict("0.5x", data >= write / 2)]
        )
        rows.append(["The same, counting only the new chunks", f"{number(chunks)} MB/s: {chunks / write:.2f}x", ""])
    return rows


def upkeep(parent: str | None) -> Rows:
    with served(parent) as cluster, ThreadPoolExecutor(1) as background:
        store = cluster.connect()
        bucket = store.create_bucket("b")
        Suite(BucketTarget(bucket), "").write_large()
        scrub = store.status().bytes.stored / seconds(lambda: fsck(Site(store))) / 1e6
        cluster.wipe(0)
        all_up(cluster)
        before = reading(cluster, 1)
        repairing = background.submit(repair, Site(cluster.connect(), Throttle(100e6)), scrubbing=False)
        during = reading(cluster, 1)
        assert not repairing.done() and repairing.result().repaired

        Suite(BucketTarget(bucket), "", 5).write_small()
        for key in range(200):
            bucket.put(f"lone/{key}", noise(1000))
        stored = sum(file.stat().st_size for file in cluster.path.glob("nodes/*/chunks/*/*"))
        with bucket.transaction() as transaction:
            for info in bucket.list():
                transaction.delete(info.key)
        elapsed = seconds(lambda: collect(Site(store), 0))
        left = sum(file.stat().st_size for file in cluster.path.glob("nodes/*/chunks/*/*"))
    return [
        ["Large reads beside a repair at 100 MB/s", f"{number(during)} against {number(before)} MB/s", ""],
        ["Scrub, from the disk", f"{number(scrub)} MB/s of chunks", ""],
        [
            "Chunk bytes left after deleting everything and `gc`",
            f"{left:,} of {stored:,}, in {elapsed:.1f} s",
            verdict("under 1%", left < stored / 100),
        ],
    ]


def compression(parent: str | None, rounds: int) -> Rows:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b"".join(itertools.islice(itertools.cycle(map(Path.read_bytes, sources)), 10_000))[:LARGE_BYTES]
    keys, rows = list(map(str, range(8))), []
    with served(parent) as cluster:
        store = cluster.connect()
        targets = [BucketTarget(store.create_bucket(codec, compression=codec)) for codec in ("zstd", "none")]

        def measure(target: BucketTarget, data: bytes) -> tuple[float, float, float]:
            before = store.stats()["bytes_written"]
            writing = seconds(lambda: target.put_large(keys, data))
            target.get_large(keys)
            return 1 / writing, 1 / seconds(lambda: target.get_large(keys)), store.stats()["bytes_written"] - before

        for name, data in (("Python source", text), ("random bytes", noise(LARGE_BYTES))):
            runs = [[measure(target, data) for target in targets] for _ in range(rounds)]
            write, read, size = (statistics.median(on[at] / off[at] for on, off in runs) for at in range(3))
            rows.append([f"zstd against none, {name}", f"size {size:.2f}x, write {write:.2f}x, read {read:.2f}x", ""])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; the default is the temporary folder")
    parser.add_argument("--only", choices=["reads", "repair", "upkeep", "compression"])
    options = parser.parse_args()
    parts = {
        "reads": lambda: degraded_reads(options.folder),
        "repair": lambda: repairs(options.folder, options.rounds),
        "upkeep": lambda: upkeep(options.folder),
        "compression": lambda: compression(options.folder, options.rounds),
    }
    rows = [row for name, part in parts.items() if options.only in (None, name) for row in part()]
    print_table(["Six nodes, 4+2", "Figure", "Target"], rows)


if __name__ == "__main__":
    main()
