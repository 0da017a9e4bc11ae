import collections
import itertools
import pickle
import random

import numpy as np
import pytest
import torch

from stoker import Conflict, InvalidInput
from stoker.torch import Dataset, Loader, Mixture
from tests.support.datasets import parquet, write_files

Pair = collections.namedtuple("Pair", "pixels name")
ROWS = {f"{n:02}": bytes([n]) * (n * 10) for n in range(24)}


@pytest.fixture
def rows(tmp_path):
    return write_files(tmp_path / "rows", ROWS)


def decoded(sample):
    n = int(sample["__key__"])
    return {
        "key": sample["__key__"],
        "odd": torch.tensor([n % 2 == 1] * 3),
        "pair": Pair(torch.full((10, 10), len(sample["data"]) / 7, dtype=torch.bfloat16), f"ü{n}"),
        "rest": [n, n / 3, np.arange(3, dtype=np.int16) + n],
    }


def augmented(sample):
    return torch.tensor([sum(sample["data"]), random.random(), np.random.rand(), torch.rand(()).item()])


def of_two_kinds(sample):
    """Stacked, whole numbers become floats of a width that depends on which comes first."""
    return n if (n := int(sample["__key__"])) % 12 else n + 0.1


def described(value):
    if isinstance(value, torch.Tensor):
        about = value.dtype, value.stride(), value.tolist()
        value.zero_()
        return about
    if isinstance(value, dict):
        return [(name, described(field)) for name, field in value.items()]
    return (type(value), [described(field) for field in value]) if isinstance(value, list | tuple) else value


def run(loader, epochs=3):
    """Each batch is spoilt once it has been looked at."""
    return [(described(batch), loader.state_dict()) for _ in range(epochs) for batch in loader]


def pair(dataset, budget=2**20, repeatable=False, **options):
    options = {"global_batch_size": 4, "device": "cpu"} | options
    return Loader(dataset, **options), Loader(
        dataset, device_cache_bytes=budget, repeatable_transform=repeatable, **options
    )


@pytest.mark.parametrize(("budget", "workers"), [(1, 0), (5000, 0), (5000, 2), (2**20, 0)])
@pytest.mark.parametrize(("transform", "repeatable"), [(decoded, True), (augmented, False), (None, False)])
def test_batches_and_states_are_the_same_within_the_budget(rows, transform, repeatable, budget, workers):
    plain, cached = pair(Dataset(rows, transform=transform), budget, repeatable, num_workers=workers)
    assert run(cached) == run(plain)
    cache = cached.device_cache
    assert sum(slab.nbytes for slab in cache._slabs) <= cache.used_bytes <= budget
    assert len(cache) in {1: [0], 5000: range(6, 20), 2**20: [24]}[budget]
    assert cache.hits == 2 * len(cache)  # so shuffling has pushed none out


@pytest.mark.parametrize(
    "options", [{"transform": decoded}, {"transform": augmented}, {"seq_len": 4, "dtype": "uint8"}]
)
def test_kept_samples_are_not_read_again(rows, tmp_path, options):
    if "seq_len" in options:
        rows = write_files(tmp_path / "tokens", {"t.bin": bytes(range(96))})
    plain, cached = pair(Dataset(rows, **options), repeatable=options.get("transform") is decoded)
    expected, first = run(plain), run(cached, 1)
    for path in rows.iterdir():
        path.write_bytes(b"?")
    assert first + run(cached, 2) == expected
    with pytest.raises(Conflict):
        run(plain)


def test_a_repeatable_transform_runs_once_until_it_is_replaced(rows):
    calls = []
    dataset = Dataset(rows, transform=lambda sample: calls.append(1) or len(sample["data"]))
    plain, cached = pair(dataset, repeatable=True)
    first = run(cached)
    assert len(calls) == 24 and first == run(plain)
    dataset.transform = decoded
    assert run(cached) == run(plain)


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (of_two_kinds, {}),
        (lambda sample: torch.ones(len(sample["data"]) % 3), {"micro_batch_size": 1}),
        (lambda sample: torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last), {}),
        (decoded, {"collate_fn": lambda samples: (samples, random.random())}),
        (decoded, {"global_batch_size": 22, "drop_last": False, "dp_rank": 10, "dp_size": 11}),
    ],
)
@pytest.mark.parametrize("repeatable", [True, False])
def test_odd_samples_and_batches(rows, transform, options, repeatable):
    plain, cached = pair(Dataset(rows, transform=transform), repeatable=repeatable, **options)
    assert repr(run(cached, 5)) == repr(run(plain, 5))


@pytest.mark.parametrize("repeatable", [True, False])
def test_a_mixture_with_parquet_that_repeats_samples_within_a_batch(tmp_path, repeatable):
    table = write_files(tmp_path / "table", {"t.parquet": parquet([{"n": n} for n in range(20)], row_group_size=5)})
    lines = write_files(tmp_path / "lines", {"l.jsonl": b'{"n": -1}\n{"n": -2}\n'})
    plain, cached = pair(
        Mixture([Dataset(path, transform=dict) for path in (table, lines)], [1, 1]),
        2**20,
        repeatable,
        global_batch_size=8,
    )
    assert run(cached, 6) == run(plain, 6) and len(cached.device_cache) == (22 if repeatable else 2)


def test_a_restore_to_other_data_empties_it_and_so_does_pickling(local):
    (bucket := local.create_bucket("data")).put_many(ROWS)
    plain, _ = pair(Dataset("stoker://data/"))
    state, expected = plain.state_dict(), run(plain)
    bucket.put("05", b"changed")
    _, cached = pair(Dataset("stoker://data/"))
    assert run(cached) != expected
    cached.load_state_dict(state)
    assert run(cached) == expected
    assert len((copy := pickle.loads(pickle.dumps(cached))).device_cache) == 0 and run(copy) == run(plain)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("repeatable", [True, False])
def test_it_may_be_released_inside_a_loop(rows, repeatable, workers):
    plain, cached = pair(Dataset(rows, transform=decoded), repeatable=repeatable, num_workers=workers)
    seen = run(cached, 1)
    for batch in cached:
        cached.device_cache.release()
        seen.append((described(batch), cached.state_dict()))
    assert seen == run(plain, 2) and cached.device_cache.used_bytes == 0


@pytest.mark.parametrize("failing", [0, 3, 8])
@pytest.mark.parametrize(("name", "repeatable"), [("cat", False), ("cat", True), ("empty", True)])
def test_running_out_of_memory_costs_only_time(rows, monkeypatch, name, repeatable, failing):
    plain, cached = pair(Dataset(rows, transform=decoded), repeatable=repeatable)
    expected, real, calls = run(plain), getattr(torch, name), itertools.count()

    def scarce(*arguments, **options):
        if next(calls) == failing:
            raise torch.OutOfMemoryError
        return real(*arguments, **options)

    monkeypatch.setattr(torch, name, scarce)
    assert run(cached) == expected and next(calls) > failing and len(cached.device_cache) == 0


@pytest.mark.parametrize("options", [{"device_cache_bytes": 1}, {"device": "cpu", "device_cache_bytes": "1G"}])
def test_a_budget_needs_a_device_and_a_number(rows, options):
    with pytest.raises(InvalidInput, match="device_cache_bytes"):
        Loader(Dataset(rows), 4, **options)
