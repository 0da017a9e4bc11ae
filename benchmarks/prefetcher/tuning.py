"""The readers that the prefetcher's rules and constants were tuned on. Their data is made up."""

import io
import json
import random
import tarfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import stoker
from benchmarks.prefetcher.traces import Case, record
from stoker.torch import Dataset

BUCKET = "tuning"


def tar_of(members: Iterator[tuple[str, bytes]]) -> bytes:
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, data in members:
            (info := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return file.getvalue()


def _objects(rng: random.Random) -> Iterator[tuple[str, bytes]]:
    for shard in range(24):
        yield f"shards/shard-{shard:05}.tar", tar_of((f"{n}.jpg", bytes(rng.randrange(40_000))) for n in range(150))
    for number in range(3000):
        yield f"frames/{number}.jpg", bytes(rng.randrange(2_000, 20_000))
        yield f"hashed/{rng.randbytes(8).hex()}", bytes(rng.randrange(2_000, 20_000))
    for number in rng.sample(range(9000), 3000):
        yield f"sparse/{number:04}.jpg", bytes(3000)
    for part in range(4):
        lines = (json.dumps({"text": "x" * rng.randrange(4000)}) + "\n" for _ in range(4000))
        yield f"lines/part{part}.jsonl", "".join(lines).encode()
    yield "array", bytes(128 * 2**20)
    columns = {f"c{n}": np.random.default_rng(n).random(1_000_000) for n in range(6)}
    pq.write_table(pa.table(columns), file := io.BytesIO(), row_group_size=25_000)
    yield "table.parquet", file.getvalue()


def cases(store: stoker.Store) -> Iterator[Case]:
    bucket, rng = store.create_bucket(BUCKET), random.Random(0)
    bucket.put_many(_objects(rng))
    shards, hashed = ([info.key for info in bucket.list(prefix)] for prefix in ("shards/", "hashed/"))
    frames = [f"frames/{number}.jpg" for number in range(3000)]

    def case(name: str, pattern: bool, program, earlier=None) -> Case:
        return Case(name, pattern, BUCKET, record(BUCKET, program), record(BUCKET, earlier) if earlier else [])

    def untar(keys: list[str]) -> None:
        for key in keys:
            with bucket.open(key) as file, tarfile.open(fileobj=file, mode="r|") as tar:
                for member in tar:
                    tar.extractfile(member).read()

    def get_all(keys: list[str]):
        return lambda: [bucket.get(key) for key in keys]

    def get_at(starts, length: int):
        return lambda: [bucket.get("array", start, start + length) for start in starts]

    def in_threads() -> None:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(bucket.get, frames))

    def load(folder: str, **options):
        return lambda: list(torch.utils.data.DataLoader(Dataset(f"stoker://{BUCKET}/{folder}"), **options))

    def column() -> None:
        with fsspec.open(f"stoker://{BUCKET}/table.parquet") as file:
            for _ in pq.ParquetFile(file, pre_buffer=False).iter_batches(columns=["c2"], use_threads=False):
                pass

    yield case("`tarfile` over numbered shards", True, lambda: untar(shards))
    yield case("`tarfile` over shuffled shards", True, lambda: untar(rng.sample(shards, 12)))
    yield case("Whole numbered shards", True, get_all(shards))
    yield case(
        "Runs of 40 numbered keys", True, get_all([key for at in range(2900, 0, -100) for key in frames[at : at + 40]])
    )
    yield case("Every fourth numbered key", True, get_all(frames[1::4]))
    yield case("Numbered keys, 8 threads", True, in_threads)
    yield case("Numbered keys with gaps", True, get_all([info.key for info in bucket.list("sparse/")]))
    yield case("Two thirds of a listing", True, get_all(hashed[:2000]))
    yield case("`DataLoader`, files in order, 4 workers", True, load("hashed", batch_size=16, num_workers=4))
    yield case("`DataLoader`, JSONL in order", True, load("lines", batch_size=32))
    yield case("`DataLoader`, JSONL in order, 3 workers", True, load("lines", batch_size=64, num_workers=3))
    yield case("Strided rows of an array", True, get_at(range(0, 2**27, 300_000), 4096))
    yield case("One Parquet column", True, column)
    yield case("Random keys, as in the run before", True, *[get_all(rng.sample(hashed, 1000))] * 2)
    yield case("Random keys, unlike the run before", False, *[get_all(rng.sample(frames, 1000)) for _ in range(2)])
    yield case("Random ranges", False, get_at([rng.randrange(2**27) for _ in range(500)], 4096))
    bursts = [
        at + n * 2**16 for at in rng.sample(range(0, 2**27 - 2**20, 2**20), 100) for n in range(rng.randint(1, 5))
    ]
    yield case("Random records, each in 1 to 5 reads", False, get_at(bursts, 2**16))
