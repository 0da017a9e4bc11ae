"""The examples and other readers, none of which the prefetcher was tuned on. Do not tune it on them.

The examples use Stoker's `Loader`, which announces its order. Here they get a plain `DataLoader` in its place.
"""

import contextlib
import importlib
import io
import itertools
import json
import random
import struct
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fsspec
import numpy as np
import pandas as pd
import safetensors.numpy
import torch

import stoker
from benchmarks.prefetcher.traces import Case, record
from benchmarks.prefetcher.tuning import tar_of
from stoker.torch import Dataset

EXAMPLES = Path(__file__).parents[2] / "examples"
FASHION = Path("/usr/share/datasets/fashion-mnist")
BUCKET = "held-out"
STEPS = 150


class PlainLoader:
    """As much of `Loader` as the examples use, with an epoch cut short at STEPS."""

    wait_seconds = 0.0

    def __init__(self, dataset: Dataset, global_batch_size: int, shuffle: bool = True, **options: Any) -> None:
        generator = torch.Generator().manual_seed(self.seed)
        self._batches = torch.utils.data.DataLoader(
            dataset, global_batch_size, shuffle, generator=generator, num_workers=self.workers, **options
        )

    def __len__(self) -> int:
        return min(STEPS, len(self._batches))

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._batches, STEPS)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def _example(module: Any, function: str, *arguments: object, seed: int = 0, workers: int = 0):
    def program() -> None:
        loader = type("Loader", (PlainLoader,), {"seed": seed, "workers": workers})
        with patch.object(module, "Loader", loader, create=True), contextlib.redirect_stdout(io.StringIO()):
            getattr(module, function)(*arguments)

    return program


def _examples(store: stoker.Store) -> Iterator[Case]:
    if not FASHION.is_dir():
        sys.exit(f"{FASHION} is missing; run `apt-get install dataset-fashion-mnist`")
    sys.path.insert(0, str(EXAMPLES))
    demo, fashion, gpt = map(importlib.import_module, ("demo", "fashion_mnist", "train_gpt"))
    yield Case("`demo.py` loading its text", True, "data", record("data", _example(demo, "load", store, None)))

    first, again, other = (
        record("data", _example(gpt, "train", "stoker://data/tokens.bin", f"stoker://runs/{run}", STEPS, 50, seed=seed))
        for run, seed in enumerate((0, 0, 1))
    )
    yield Case("`train_gpt.py`, first run", False, "data", first)
    yield Case("`train_gpt.py`, again with the same seed", True, "data", again, first)
    yield Case("`train_gpt.py`, again with another seed", False, "data", other, first)

    with contextlib.redirect_stdout(io.StringIO()):
        fashion.store_once(FASHION)
    name = fashion.BUCKET
    first, again, other = (record(name, _example(fashion, "train", 1, seed=seed, workers=2)) for seed in (0, 0, 1))
    yield Case("`fashion_mnist.py` training, 2 workers, first run", False, name, first)
    yield Case("`fashion_mnist.py` training, again with the same seed", True, name, again, first)
    yield Case("`fashion_mnist.py` training, again with another seed", False, name, other, first)
    evaluation = record(name, _example(fashion, "evaluate", fashion.network(10)))
    yield Case("`fashion_mnist.py` evaluation, first run", True, name, evaluation)


def _objects(texts: list[bytes]) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for number, text in enumerate(texts):
            archive.writestr(f"{number}.py", text)
    yield "text.zip", file.getvalue()
    for at in range(0, len(texts), 200):
        yield f"tars/{at}.tar", tar_of((f"{n}.py", text) for n, text in enumerate(texts[at : at + 200], at))
    lines = pd.DataFrame({"line": b"".join(texts).decode(errors="replace").splitlines()})
    lines = lines.assign(length=lines.line.str.len(), upper=lines.line.str.upper())
    yield "lines.parquet", lines.to_parquet(row_group_size=20_000)
    for part, at in enumerate(range(0, len(lines), 50_000)):
        yield f"csv/part-{part:03}-of-many.csv", lines[at : at + 50_000].to_csv(escapechar="\\").encode()
    yield "model.safetensors", safetensors.numpy.save({f"{n:02}.w": np.zeros((1024, 512), "f4") for n in range(48)})


def _others(store: stoker.Store) -> Iterator[Case]:
    data, bucket, rng = store.bucket("data"), store.create_bucket(BUCKET), random.Random(1)
    keys = [info.key for info in data.list("text/")]
    bucket.put_many(_objects(data.get_many(keys)))
    url = f"stoker://{BUCKET}"

    def unzip(choose) -> None:
        with fsspec.open(f"{url}/text.zip") as file, zipfile.ZipFile(file) as archive:
            for name in choose(archive.namelist()):
                archive.read(name)

    def read_csv() -> None:
        for info in bucket.list("csv/"):
            pd.read_csv(f"{url}/{info.key}", escapechar="\\")

    def read_column() -> None:
        with fsspec.open(f"{url}/lines.parquet") as file:
            pd.read_parquet(file, columns=["line"])

    def read_quarters() -> None:
        (length,) = struct.unpack("<Q", bucket.get("model.safetensors", 0, 8))
        for tensor in json.loads(bucket.get("model.safetensors", 8, 8 + length)).values():
            start, stop = (8 + length + offset for offset in tensor["data_offsets"])
            bucket.get("model.safetensors", start, start + (stop - start) // 4)

    tars = Dataset(f"{url}/tars")
    for name, pattern, program in [
        ("`zipfile`, every member", True, lambda: unzip(list)),
        ("`zipfile`, random members", False, lambda: unzip(lambda names: rng.sample(names, 200))),
        ("`pandas.read_csv` over parts", True, read_csv),
        ("`pandas.read_parquet`, one column of text", True, read_column),
        ("One rank's quarter of each tensor of a safetensors file", True, read_quarters),
        ("`DataLoader`, tars in order, 2 workers", True, lambda: load(tars, False)),
        ("`DataLoader`, tars shuffled, 2 workers", False, lambda: load(tars, True)),
    ]:
        yield Case(name, pattern, BUCKET, record(BUCKET, program))
    popular = rng.choices(rng.sample(keys, len(keys)), [1 / rank for rank in range(1, len(keys) + 1)], k=3000)
    yield Case(
        "Random keys, some far more popular", False, "data", record("data", lambda: list(map(data.get, popular)))
    )


def load(dataset: Dataset, shuffle: bool) -> None:
    generator = torch.Generator().manual_seed(0)
    list(torch.utils.data.DataLoader(dataset, 16, shuffle, num_workers=2, collate_fn=len, generator=generator))


def cases(store: stoker.Store) -> Iterator[Case]:
    yield from _examples(store)
    yield from _others(store)
