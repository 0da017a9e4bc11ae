"""Training on data in a distant MinIO, from cold caches: the first batch, the first epoch, and the bytes that cross."""

import argparse
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import stoker
from benchmarks import feeds, peer_feeds, servers
from benchmarks.feeds import Epoch, Feed, Job
from benchmarks.report import number, print_table, verdict
from benchmarks.s3_target import S3Target
from benchmarks.samples import Samples
from benchmarks.servers import ACCESS_KEY, BUCKET, SECRET_KEY
from stoker.torch import Dataset, Loader

NEAR, FAR, PORT = "127.0.0.1", "127.0.0.2", 9000  # MinIO, and the proxy before it
SAMPLE_BYTES, BATCH_SIZE, EPOCHS = 110_000, 64, 3
FIELDS = {"tars": "jpg", "files": "data"}
PEER_WORKERS, PEER_STEPS = 8, 16
FIRST_SECONDS, UTILISATION, CROSSED = 5, 0.9, 1.1


@dataclass(frozen=True)
class Outcome:
    first_seconds: float  # from before the dataset is opened
    utilisation: float  # from the first batch on, as MLPerf counts it


@contextmanager
def stoker_feed(url: str, store: Path | None, options: dict[str, float], job: Job) -> Iterator[Epoch]:
    field = FIELDS[url.rpartition("/")[2]]
    with closing(Dataset(url, store=store and stoker.connect(store))) as dataset:
        loader = Loader(dataset, job.batch_size, drop_last=False, **options)
        yield lambda: (batch[field] for batch in loader)


def train(feed: Feed, job: Job, step_seconds: float, environment: dict[str, str], steps: int | None) -> Outcome:
    """With `steps`, only so many. Epochs after the first are there for their bytes, so they do not compute."""
    os.environ.update(environment)
    opened, arrivals, serials = time.monotonic(), [], []
    with feed(job) as epoch:
        for batch in itertools.islice(epoch(), steps):
            arrivals.append(time.monotonic())
            serials += job.samples.check(batch)
            time.sleep(max(0, arrivals[-1] + step_seconds - time.monotonic()))
        ended = time.monotonic()
        if steps is None:
            for _ in range(EPOCHS - 1):
                serials += [serial for batch in epoch() for serial in job.samples.check(batch)]
            assert sorted(serials) == sorted([*range(job.samples.count)] * EPOCHS)
    return Outcome(arrivals[0] - opened, len(arrivals) * step_seconds / (ended - arrivals[0]))


class Site:
    """Where the accelerator is. Each run is a new process, with nothing in its host's cache folder."""

    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self.folder, self.counter = folder, folder / "crossed"
        self.job = Job(f"http://{FAR}:{PORT}", Samples(options.samples, SAMPLE_BYTES), BATCH_SIZE, 0)
        self._step_seconds = BATCH_SIZE / options.demand
        self.environment = {
            "AWS_ENDPOINT_URL": self.job.location,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_REGION": "us-east-1",
            "STOKER_CACHE": str(folder / "scratch"),
        }

    def index(self, url: str) -> float:
        started = time.monotonic()
        command = [sys.executable, "-m", "stoker", "dataset", "index", url]
        subprocess.run(command, env=os.environ | self.environment, check=True, stdout=subprocess.DEVNULL)
        return time.monotonic() - started

    def run(self, feed: Feed, workers: int = 0, steps: int | None = None) -> tuple[Outcome, float]:
        """Also returns the bytes that crossed, as a multiple of the samples'."""
        shutil.rmtree(self.environment["STOKER_CACHE"], ignore_errors=True)
        os.sync()
        before, job = self.counter.stat().st_size, replace(self.job, workers=workers)
        with feeds.trainers(1) as trainer:
            outcome = trainer.submit(train, feed, job, self._step_seconds, self.environment, steps).result()
        return outcome, (self.counter.stat().st_size - before) / (job.samples.count * SAMPLE_BYTES)


def start_origin(stack: ExitStack, site: Site, latency_seconds: float) -> None:
    """On one drive, since here it shares the cores with what is measured."""
    drive, samples = site.folder / "minio", site.job.samples
    stack.enter_context(servers.minio_process(drive, f"{NEAR}:{PORT}", [str(drive)], parity=False))
    site.counter.touch()
    proxy = ["-m", "benchmarks.delay_proxy", FAR, NEAR, str(PORT), str(site.counter), str(latency_seconds)]
    stack.enter_context(servers.running([sys.executable, *proxy], site.folder / "proxy"))
    servers.create_s3_bucket(f"http://{NEAR}:{PORT}")
    S3Target(f"http://{NEAR}:{PORT}").put_small(itertools.chain(samples.files(), samples.tars()))


def stoker_rows(stack: ExitStack, site: Site, layouts: list[str], rounds: int) -> Iterator[list[str]]:
    served = site.folder / "stoker"
    stack.enter_context(servers.serving_stoker(served, **site.environment))
    store = stack.enter_context(stoker.connect(served))
    ways = {way: [] for way in itertools.product(layouts, (False, True), (True, False))}
    for serial, ((layout, in_store, ahead), figures) in enumerate([*ways.items()] * rounds):
        url = f"s3://{BUCKET}/{layout}"
        if in_store:
            store.create_bucket(bucket := f"cached-{serial}", origin=f"s3://{BUCKET}")
            url = f"stoker://{bucket}/{layout}"
        options = {} if ahead else {"prefetch_seconds": 0}
        outcome, crossed = site.run(partial(stoker_feed, url, served if in_store else None, options))
        if in_store:
            store.delete_bucket(bucket, force=True)
        figures.append((outcome.first_seconds, outcome.utilisation, crossed))
        print(url, options, outcome, file=sys.stderr)
    for (layout, in_store, ahead), figures in ways.items():
        first, busy, crossed = map(statistics.median, zip(*figures, strict=True))
        met = first <= FIRST_SECONDS and busy >= UTILISATION and crossed <= CROSSED
        yield [
            layout,
            ("a caching bucket" if in_store else "s3:// directly") + ("" if ahead else ", not looking ahead"),
            *(f"{first:.1f}", f"{busy:.0%}", f"{crossed:.3f}x"),
            verdict(f"{FIRST_SECONDS} s, {UTILISATION:.0%}, {CROSSED}x", met) if ahead else "",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=5120)
    parser.add_argument("--demand", type=float, default=600, help="the accelerator's, in samples a second")
    parser.add_argument("--latency-ms", type=float, default=50)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=list(FIELDS))
    parser.add_argument("--alone", action="store_true", help="measure only Stoker")
    parser.add_argument("--folder", help="on the disk to measure; the default is the temporary folder")
    options = parser.parse_args()
    layouts = [options.only] if options.only else list(FIELDS)
    with tempfile.TemporaryDirectory(prefix="stoker-bench-", dir=options.folder) as folder, ExitStack() as stack:
        start_origin(stack, site := Site(Path(folder), options), options.latency_ms / 1000)
        indexing = ", ".join(f"{layout} {site.index(f's3://{BUCKET}/{layout}'):.1f} s" for layout in layouts)
        rows = list(stoker_rows(stack, site, layouts, options.rounds))
        if not options.alone:
            outcome, _ = site.run(peer_feeds.s3_connector, PEER_WORKERS, PEER_STEPS)
            name = f"s3torchconnector, {PEER_WORKERS} workers, {PEER_STEPS} steps"
            rows.append(["files", name, f"{outcome.first_seconds:.1f}", f"{outcome.utilisation:.0%}", "", ""])
    print(
        f"\n{options.samples:,} shuffled samples of {SAMPLE_BYTES // 1000} KB, {options.latency_ms:g} ms away. "
        f"The accelerator takes {number(options.demand)} a second "
        f"({number(options.demand * SAMPLE_BYTES / 1e6)} MB/s), "
        f"which is {options.demand * options.latency_ms / 1000:g} in each round trip. Indexing took: {indexing}."
    )
    header = ["Samples in", "Read through", "First batch, s", "Utilisation, first epoch", f"Bytes, {EPOCHS} epochs"]
    print_table([*header, "Target"], rows)


if __name__ == "__main__":
    main()
