"""What must not grow: a client's memory with an object's size, cost with the number of objects, and overhead."""

import argparse
import multiprocessing
import os
import re
import statistics
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import stoker
from benchmarks.report import number, print_table, verdict
from benchmarks.servers import BUCKET, served_stoker

PIECE_BYTES = 8 * 2**20


def stream(location: str, size: int) -> float:
    """Write an object and read it back. Returns the peak memory of this whole process, in MB."""
    bucket = stoker.connect(location).bucket(BUCKET)
    piece = bytearray(os.urandom(PIECE_BYTES))
    written = read = 0
    with bucket.open("huge", "wb") as file:
        for serial in range(size // PIECE_BYTES):
            piece[:8] = serial.to_bytes(8)
            written = zlib.crc32(piece, written)
            file.write(piece)
    with bucket.open("huge") as file:
        while count := file.readinto(piece):
            read = zlib.crc32(memoryview(piece)[:count], read)
    assert read == written
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def on_disk(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_blocks * 512 for path in folder.glob(pattern))


def huge_object(parent: str | None, size: int) -> list[list[str]]:
    with tempfile.TemporaryDirectory(dir=parent) as folder, served_stoker(Path(folder, "store")) as server:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
            peak = client.submit(stream, server.location, size).result()
        overhead = on_disk(Path(server.location), "nodes/**/*") / size
    name = f"a {size / 2**30:g} GiB object"
    return [
        [f"Peak client memory, {name} in and out", f"{peak:.0f} MB", verdict("under 400 MB", peak < 400)],
        [f"Nodes' disk use to logical bytes, {name}", f"{overhead:.3f}x", verdict("at most 1.55x", overhead <= 1.55)],
    ]


def small_objects(parent: str | None, count: int) -> tuple[float, float, float, float]:
    """In a new store: objects loaded and listed a second, nodes' overhead, and the catalog's bytes per object."""
    noise = os.urandom(2**20 + 4096)
    with tempfile.TemporaryDirectory(dir=parent) as folder, served_stoker(Path(folder, "store")) as server:
        bucket = stoker.connect(server.location).bucket(BUCKET)
        os.sync()
        started = time.perf_counter()
        bucket.put_many((f"samples/{n:08d}.bin", noise[n % 2**20 : n % 2**20 + 4096]) for n in range(count))
        loaded = time.perf_counter()
        assert sum(1 for _ in bucket.list("samples/")) == count
        listed = time.perf_counter()
        nodes, catalog = (on_disk(Path(server.location), pattern) for pattern in ("nodes/**/*", "catalog.db"))
    return count / (loaded - started), count / (listed - loaded), nodes / (count * 4096), catalog / count


def many_objects(parent: str | None, count: int, rounds: int) -> list[list[str]]:
    runs = [[small_objects(parent, n) for n in (count // 10, count)] for _ in range(rounds)]
    few, many = ([statistics.median(run[size][figure] for run in runs) for figure in range(4)] for size in (0, 1))
    rows = []
    for at, work in enumerate(("Load", "List")):
        ratio = many[at] / few[at]
        figures = f"{number(many[at])} against {number(few[at])} a second: {ratio:.2f}x"
        rows.append(
            [f"{work} {count:,} objects of 4 KiB, against {count // 10:,}", figures, verdict("0.7x", ratio >= 0.7)]
        )
    return [
        *rows,
        [
            "Nodes' disk use to logical bytes, 4 KiB objects",
            f"{many[2]:.3f}x",
            verdict("at most 1.55x", many[2] <= 1.55),
        ],
        ["Catalog bytes per object", number(many[3]), ""],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gibibytes", type=float, default=10)
    parser.add_argument("--objects", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; the default is the temporary folder")
    options = parser.parse_args()
    rows = huge_object(options.folder, int(options.gibibytes * 2**30))
    print_table(
        ["Six nodes, 4+2", "Figure", "Target"], rows + many_objects(options.folder, options.objects, options.rounds)
    )


if __name__ == "__main__":
    main()
