"""How long a new process waits for its first batch of a very large dataset that has been indexed."""

import argparse
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import stoker
from benchmarks.report import print_table, verdict
from benchmarks.servers import BUCKET, served_stoker
from stoker.torch import Dataset, Loader

URL = f"stoker://{BUCKET}/train"
BATCH = 256


def first_batch(location: str, state: dict[str, Any]) -> float:
    started = time.perf_counter()
    with Dataset(URL, labels=True, store=stoker.connect(location)) as dataset:
        loader = Loader(dataset, BATCH)
        loader.load_state_dict(state)
        batch = next(iter(loader))
        seconds = time.perf_counter() - started
    assert [data[:8].decode() for data in batch["data"]] == [key[-12:-4] for key in batch["__key__"]]
    return seconds


def in_a_new_process(location: str, state: dict[str, Any]) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(first_batch, location, state).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; the default is the temporary folder")
    options = parser.parse_args()
    count = options.samples
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, served_stoker(Path(folder, "store")) as server:
        os.environ["STOKER_CACHE"] = cache = f"{folder}/cache"
        store = stoker.connect(server.location)
        bucket = store.bucket(BUCKET)
        bucket.put_many((f"train/{n * 1000 // count:03}/{n:08}.jpg", b"%08d" % n * 16) for n in range(count))
        started = time.perf_counter()
        with Dataset(URL, labels=True, store=store) as dataset:
            rows = [["Indexing, once", f"{time.perf_counter() - started:.0f} s", ""]]
            state = Loader(dataset, BATCH).state_dict()
        size = sum(file.stat().st_size for file in Path(cache).rglob("*.index")) / count - len("000/00000000.jpg")
        rows.append(["Index bytes a sample, beside its key", f"{size:.0f}", verdict("at most 64", size <= 64)])

        places = [(0, 0), (0, count // 2 // BATCH * BATCH), (1000, (count // BATCH - 1) * BATCH)]
        for host, fresh in (("a host that has the index", False), ("a new host, which fetches it", True)):
            medians = []
            for epoch, position in places:
                times = []
                for _ in range(options.rounds):
                    bucket.put("elsewhere", b"the bucket is not idle")
                    if fresh:
                        shutil.rmtree(cache)
                    times.append(in_a_new_process(server.location, state | {"epoch": epoch, "position": position}))
                medians.append(statistics.median(times))
            figures = ", ".join(f"{seconds:.2f}" for seconds in medians)
            rows.append([f"First batch on {host}", f"{figures} s", verdict("2 s", max(medians) <= 2)])
    print_table([f"{count:,} objects; at the start, the middle, and the end of epoch 1,000", "Figure", "Target"], rows)


if __name__ == "__main__":
    main()
