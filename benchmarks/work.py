"""What clients do to Stoker in the benchmarks of hedging, multipath and congestion."""

import itertools
import os
import random
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import stoker
from benchmarks.clients import Work
from benchmarks.samples import Samples
from benchmarks.servers import BUCKET
from stoker.bench.workloads import LARGE_BYTES, LARGE_IN_FLIGHT
from stoker.datasets import Dataset, Loader, Mixture
from stoker.keeper.gc import collect
from stoker.keeper.site import Site

MiB = 2**20
SMALL_BYTES, SAMPLE_BYTES, BATCH_SIZE = 4096, 110_000, 128
SMALL_COUNT = 24_576  # six full blocks, so that every node holds its share of their data


def noise(size: int) -> bytes:
    return (os.urandom(MiB) * -(-size // MiB))[:size]


@dataclass(frozen=True)
class Contents:
    """What is in the bucket."""

    small: int = 0
    samples: int = 0
    large: int = 0

    def small_keys(self) -> list[str]:
        return [f"small/{number:08d}" for number in range(self.small)]

    def large_keys(self) -> list[str]:
        return [f"large/{number}" for number in range(self.large)]

    def dataset(self) -> Samples:
        return Samples(self.samples, SAMPLE_BYTES)

    def small_objects(self) -> Iterator[tuple[str, bytes]]:
        return zip(self.small_keys(), itertools.repeat(noise(SMALL_BYTES)))

    def write(self, location: str) -> None:
        with stoker.connect(location) as store:
            bucket = store.create_bucket(BUCKET)
            bucket.put_many(self.small_objects())
            bucket.put_many(self.dataset().files())
            for key in self.large_keys():
                bucket.put(key, noise(LARGE_BYTES))
        self.warm(location)

    def warm(self, location: str) -> None:
        with stoker.connect(location) as store:
            bucket, keys = store.bucket(BUCKET), self.small_keys() + self.dataset().file_keys()
            for at in range(0, len(keys), 256):
                bucket.get_many(keys[at : at + 256])
            for key in self.large_keys():
                bucket.get(key)


def empty(location: str, name: str) -> None:
    """Delete a bucket's objects, and free their space now."""
    with stoker.connect(location) as store:
        bucket = store.bucket(name)
        for info in list(bucket.list()):
            bucket.delete(info.key)
        collect(Site(store), 0)


def shuffled(keys: Sequence[str]) -> Iterator[str]:
    return itertools.cycle(random.sample(keys, len(keys)))


def _connect(location: str, hedging: bool) -> stoker.Store:
    os.environ["STOKER_HEDGING"] = "on" if hedging else "off"
    return stoker.connect(location)


def small_reads(location: str, contents: Contents, hedging: bool = True, pause_seconds: float = 0) -> Work:
    store, keys = _connect(location, hedging), shuffled(contents.small_keys())
    bucket = store.bucket(BUCKET)
    return Work(lambda: len(bucket.get(next(keys))), store.stats, pause_seconds=pause_seconds)


def large_reads(location: str, contents: Contents, hedging: bool = True) -> Work:
    store, keys, mine = _connect(location, hedging), shuffled(contents.large_keys()), threading.local()
    bucket = store.bucket(BUCKET)

    def read() -> int:
        if not hasattr(mine, "buffer"):
            mine.buffer = bytearray(LARGE_BYTES)
        return bucket.get_into(next(keys), mine.buffer)

    return Work(read, store.stats, LARGE_IN_FLIGHT)


def loading(location: str, contents: Contents, hedging: bool = True, step_seconds: float = 0) -> Work:
    """A step waits for a batch and then computes, by sleeping. Lost time is never made up, and the epoch never ends."""
    store = _connect(location, hedging)
    endless = Mixture([Dataset(f"stoker://{BUCKET}/files", store=store)], [1], size=10**8)
    loader = Loader(endless, BATCH_SIZE)
    batches = iter(loader)

    def step() -> int:
        nonlocal batches
        try:
            batch = next(batches)["data"]
        except stoker.StokerError:
            batches = iter(loader)
            raise
        done = time.monotonic() + step_seconds
        count = len(contents.dataset().check(batch))
        del batch
        time.sleep(max(0, done - time.monotonic()))
        return count * SAMPLE_BYTES

    return Work(step, store.stats)


def putting(location: str, name: str, size: int, pause_seconds: float = 0) -> Work:
    store, data = stoker.connect(location), noise(size)
    bucket, key = store.bucket(name), f"written/{os.getpid()}"
    bucket.put(key, data[:SMALL_BYTES])  # so that it has a lease
    return Work(lambda: bucket.put(key, data).size, store.stats, pause_seconds=pause_seconds)
