"""What the hosts' caches spare the nodes, and how fast a hit is. Each "host" is a cache with its own socket."""

import argparse
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

import stoker
from benchmarks.report import number, print_table, verdict
from benchmarks.samples import SERIAL_BYTES, Samples
from benchmarks.servers import BUCKET, Server, running, served_stoker
from stoker.torch import Checkpointer, Dataset, Loader

MiB = 2**20
HOSTS = 4
EPOCHS = 3
BATCH = 128
STEP_SECONDS = 0.04
TENSOR_BYTES = 8 * MiB

_FORK = multiprocessing.get_context("fork")


def sent_by_nodes(server: Server) -> int:
    """By the kernel's count of what their processes have read from files, which `sendfile` adds to."""
    nodes = [child for child in server.process.children() if "node" in child.cmdline()[-2:]]
    assert len(nodes) == 6
    return sum(psutil.Process(node.pid).io_counters().read_chars for node in nodes)


@contextmanager
def caches(server: Server, folder: Path, count: int, *options: str) -> Iterator[list[str]]:
    """Empty, and known to each other. Gives their names."""
    store = stoker.connect(server.location)
    key, names = store.create_key(), [f"@bench-{os.urandom(4).hex()}" for _ in range(count)]
    access = {"STOKER_STORE": f"tcp://{store._connection.session().line.endpoint.address}"}
    access |= {"STOKER_ACCESS_KEY": key.access_key, "STOKER_SECRET_KEY": key.secret_key}
    group = stoker.connect(access["STOKER_STORE"], access_key=key.access_key, secret_key=key.secret_key)
    with ExitStack() as stack:
        for name in names:
            command = [sys.executable, "-m", "stoker", "cache", *options]
            stack.enter_context(running(command, folder / name, STOKER_HOST_CACHE=name, **access))
        while [cache.peers for cache in group.caches()] != [count - 1] * count:
            time.sleep(0.2)
        yield names


def gang(ranks: int, names: list[str], folder: Path, work: Callable[[], Any]) -> Any:
    """Run `work` in a process group that is spread over the hosts. Returns rank 0's result."""
    results, rendezvous = _FORK.SimpleQueue(), f"file://{folder}/{os.urandom(4).hex()}"

    def run(rank: int) -> None:
        os.environ["STOKER_HOST_CACHE"] = names[rank * len(names) // ranks]
        dist.init_process_group("gloo", rendezvous, rank=rank, world_size=ranks)
        result = work()
        dist.barrier()
        if not rank:
            results.put(result)

    processes = [_FORK.Process(target=run, args=(rank,)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert not any(process.exitcode for process in processes)
    return results.get()


def weights(size: int, fill: float) -> dict[str, torch.Tensor]:
    return {f"w{n}": torch.arange(TENSOR_BYTES // 4) * (n + 1.0) * fill for n in range(size // TENSOR_BYTES)}


def save(name: str, size: int) -> None:
    with Checkpointer(f"stoker://{BUCKET}/{name}") as checkpointer:
        checkpointer.save(1, weights(size, 1))


def restore(name: str, state: dict[str, torch.Tensor]) -> None:
    with Checkpointer(f"stoker://{BUCKET}/{name}") as checkpointer:
        assert checkpointer.restore(state) == 1
    assert all(tensor[5] == 5 * (n + 1) for n, tensor in enumerate(state.values()))


def timed_restore(server: Server, size: int) -> tuple[float, float]:
    state = weights(size, 0)
    dist.barrier()
    before, started = sent_by_nodes(server), time.perf_counter()
    dist.barrier()
    restore("large", state)
    dist.barrier()
    return (sent_by_nodes(server) - before) / size, time.perf_counter() - started


def restores(server: Server, folder: Path, size: int) -> None:
    gang(1, ["off"], folder, partial(save, "large", size))
    sent, seconds = gang(16, ["off"], folder, partial(timed_restore, server, size))
    rows = [["None", f"{sent:.2f}x", number(seconds), ""]]
    for label, memory in (("Four, each of its size", size), ("Four, together half its size", size // 8)):
        with caches(server, folder, HOSTS, f"--memory={memory}") as names:
            sent, seconds = gang(16, names, folder, partial(timed_restore, server, size))
        rows.append([label, f"{sent:.2f}x", number(seconds), verdict("1.2x", sent <= 1.2) if memory == size else ""])
    print_table([f"16 ranks restore {size // MiB} MiB; caches", "Nodes sent", "Seconds", "Target"], rows)


def train(server: Server, samples: Samples, size: int, prefetch_seconds: float) -> tuple[float, float]:
    """The share of bytes after the first epoch that the nodes did not send: of the samples, and with the restores."""
    dataset = Dataset(f"stoker://{BUCKET}/files")
    loader = Loader(dataset, BATCH, drop_last=False, prefetch_seconds=prefetch_seconds)
    state, marks = weights(size, 0), []

    def mark() -> None:
        dist.barrier()
        marks.append(sent_by_nodes(server))
        dist.barrier()

    for _ in range(EPOCHS):
        for batch in loader:
            assert [int.from_bytes(data[-SERIAL_BYTES:]) for data in batch["data"]] == [
                int(key[:8]) for key in batch["__key__"]
            ]
            time.sleep(STEP_SECONDS)
            dist.barrier()
        mark()
        restore("small", state)
        mark()
    data_bytes = (EPOCHS - 1) * samples.count * samples.sample_bytes
    for_data = sum(end - start for start, end in zip(marks[1::2], marks[2::2], strict=False))
    return 1 - for_data / data_bytes, 1 - (marks[-1] - marks[0]) / (data_bytes + EPOCHS * HOSTS * size)


def epochs(server: Server, folder: Path, samples: Samples, size: int) -> None:
    stoker.connect().bucket(BUCKET).put_many(samples.files())
    gang(1, ["off"], folder, partial(save, "small", size))
    data_bytes, rows = samples.count * samples.sample_bytes + size, []
    for label, share, eviction, ahead, target in (
        ("1.25x the data", 1.25, "scan-resistant", 180, 0.95),
        ("Half the data", 0.5, "scan-resistant", 180, 0.45),
        ("Half, order not announced", 0.5, "scan-resistant", 0, None),
        ("Half, LRU", 0.5, "lru", 0, None),
    ):
        options = f"--memory={int(data_bytes * share / HOSTS)}", f"--eviction={eviction}"
        with caches(server, folder, HOSTS, *options) as names:
            hits = gang(HOSTS, names, folder, partial(train, server, samples, size, ahead))
        rows.append(
            [label, *(f"{hit:.1%}" for hit in hits), verdict(f"{target:.0%}", hits[1] >= target) if target else ""]
        )
    print_table([f"Caches, for {data_bytes / 1e6:,.0f} MB", "Hits, samples", "With restores", "Target"], rows)


def large_reads(keys: list[str], size: int) -> list[float]:
    """MB/s in a new process, and then again."""
    bucket, buffer, rates = stoker.connect().bucket(BUCKET), bytearray(b"\1") * size, []
    for _ in range(2):
        started = time.perf_counter()
        for key in keys:
            bucket.get_into(key, buffer)
        rates.append(len(keys) * size / (time.perf_counter() - started) / 1e6)
    return rates


def small_reads(keys: list[str]) -> list[float]:
    view, times = stoker.connect().bucket(BUCKET).at("hits"), []
    view.get_many(keys)
    for key in random.Random(0).sample(keys, len(keys)):
        started = time.perf_counter()
        view.get(key)
        times.append(1e6 * (time.perf_counter() - started))
    return [statistics.median(times), statistics.quantiles(times, n=100)[-1]]


def hits(server: Server, folder: Path, objects: int, rounds: int) -> None:
    bucket, size = stoker.connect().bucket(BUCKET), 64 * MiB
    large, small = [f"large-{n}" for n in range(objects)], [f"tiny/{n}" for n in range(10_000)]
    bucket.put_many((key, os.urandom(size)) for key in large)
    bucket.put_many((key, os.urandom(4096)) for key in small)
    bucket.snapshot("hits")
    with caches(server, folder, 1, f"--memory={(objects + 2) * size}") as names:
        sides: list[list[list[float]]] = [[], []]
        for _ in range(rounds + 1):
            for side, hosts in zip(sides, (["off"], names), strict=True):
                side.append(gang(1, hosts, folder, lambda: large_reads(large, size) + small_reads(small)))
    nodes, memory = ([statistics.median(column) for column in zip(*side[1:], strict=True)] for side in sides)
    rows = [
        [label, number(ours), number(theirs), f"{ours / theirs:.2f}x", target]
        for label, ours, theirs, target in zip(
            ("64 MiB, first in a process, MB/s", "64 MiB, again, MB/s", "4 KiB, median, µs", "4 KiB, p99, µs"),
            memory,
            nodes,
            (*(verdict("2x", memory[n] >= 2 * nodes[n]) for n in (0, 1)), verdict("150 µs", memory[2] < 150), ""),
            strict=True,
        )
    ]
    print_table(["Read", "Host memory", "Nodes, warm", "Ratio", "Target"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["restores", "epochs", "hits"])
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to measure; the default is the temporary folder")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="stoker-bench-", dir=options.folder) as name:
        folder, scale = Path(name), options.scale
        with served_stoker(folder / "store") as server:
            os.environ |= {"STOKER_STORE": server.location, "STOKER_CACHE": f"{folder}/indexes"}
            if options.only in (None, "hits"):
                hits(server, folder, max(1, int(8 * scale)), options.rounds)
            if options.only in (None, "restores"):
                restores(server, folder, max(1, int(32 * scale)) * TENSOR_BYTES)
            if options.only in (None, "epochs"):
                epochs(server, folder, Samples(int(10_240 * scale), 110_000), max(1, int(8 * scale)) * TENSOR_BYTES)


if __name__ == "__main__":
    main()
