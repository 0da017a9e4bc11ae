"""The loader without a framework: its orders, mixtures and skips, and reading ahead."""

import dataclasses
import itertools
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
from collections import Counter

import numpy as np
import psutil
import pytest

from stoker import Conflict, InvalidInput
from stoker.datasets import Dataset, Loader, Mixture, read_ahead
from stoker.datasets.formats import base
from tests.support.datasets import parquet, write_files
from tests.support.stores import KiB, eventually, is_running, noise


@pytest.fixture
def rows(tmp_path):
    def rows(count, first=0, **options):
        lines = "".join(json.dumps({"n": n}) + "\n" for n in range(first, first + count))
        return Dataset(write_files(tmp_path / f"{first}-{count}", {"a.jsonl": lines.encode()}), **options)

    return rows


def steps(loader, count):
    forever = itertools.chain.from_iterable(itertools.repeat(loader))
    return [batch["n"].tolist() for batch in itertools.islice(forever, count)]


def flat(batches):
    return [n for batch in batches for n in batch]


def augmented(sample):
    return {"n": sample["n"] + random.random() / 2 + np.random.rand() / 2}


def test_it_needs_no_torch(tmp_path):
    script = f"""
import sys
sys.modules["torch"] = None
from stoker.datasets import Dataset, Loader
dataset = Dataset({str(tmp_path / "t.bin")!r}, seq_len=2, dtype="uint8")
print([batch["tokens"].tolist() for batch in Loader(dataset, 2, shuffle=False)])
"""
    (tmp_path / "t.bin").write_bytes(bytes(range(5)))
    assert subprocess.check_output([sys.executable, "-c", script]) == b"[[[0, 1], [2, 3]]]\n"


def test_batches_are_arrays_where_samples_allow(rows):
    def varied(sample):
        return (np.full(3, sample["n"]), {"n": sample["n"], "name": "x", "ids": [0] * sample["n"]})

    images, rest = next(iter(Loader(rows(2, transform=varied), 2, shuffle=False)))
    assert (
        images.shape == (2, 3) and rest.pop("n").tolist() == [0, 1] and rest == {"name": ["x", "x"], "ids": [[], [0]]}
    )
    for unlike in (lambda sample: np.zeros(sample["n"]), lambda sample: dict.fromkeys(range(sample["n"]), 0)):
        with pytest.raises(InvalidInput, match="collate_fn"):
            list(Loader(rows(2, transform=unlike), 2, shuffle=False))


def test_a_block_shuffle_mixes_a_few_blocks_at_a_time(rows, monkeypatch):
    monkeypatch.setattr(base, "_BLOCK_BYTES", 10 * len('{"n": 1000}\n'))
    monkeypatch.setattr(base, "_WINDOW_BLOCKS", 4)
    first, second = np.reshape(flat(steps(Loader(rows(200, 1000), 25, shuffle="block"), 16)), (2, 200))
    assert sorted(first) == sorted(second) == list(range(1000, 1200))
    windows = [set(window // 10) for window in first.reshape(5, 40)]
    assert [len(window) for window in windows] == [4] * 5 and windows[0] != set(second[:40] // 10)
    assert len(set(first[:10] // 10)) > 1


@pytest.mark.parametrize("shuffle", [True, False, "block"])
@pytest.mark.parametrize("mixed", [False, True])
def test_any_order_resumes_on_other_ranks(rows, shuffle, mixed, monkeypatch):
    monkeypatch.setattr(base, "_BLOCK_BYTES", 70)
    monkeypatch.setattr(base, "_WINDOW_BLOCKS", 2)

    def loader(**options):
        parts = rows(50, transform=augmented), rows(7, 100, transform=augmented)
        return Loader(Mixture(parts, [2, 1]) if mixed else parts[0], 12, seed=3, shuffle=shuffle, **options)

    expected = steps(loader(), 14)
    steps(before := loader(dp_rank=2, dp_size=4), 5)
    after = [loader(dp_rank=rank, dp_size=3, micro_batch_size=2) for rank in range(3)]
    for own in after:
        own.load_state_dict(json.loads(json.dumps(before.state_dict())))
    shares = np.array([steps(own, 18) for own in after]).reshape(3, 9, 4)
    assert shares.transpose(1, 0, 2).reshape(9, 12).tolist() == expected[5:]


def test_a_mixture_keeps_its_proportions_and_repeats_nothing_early(rows):
    mixture = Mixture([rows(100), rows(9, 100), rows(50, 200)], [0.7, 0.2, 0.1], size=40)
    drawn = flat(steps(loader := Loader(mixture, 10), 100))
    assert (len(loader), loader.epoch) == (4, 25) and Counter(n // 100 for n in drawn) == {0: 700, 1: 200, 2: 100}
    for part, size in enumerate([100, 9, 50]):
        own = [n for n in drawn if n // 100 == part]
        assert len(set(own[:size])) == len(set(own[size : 2 * size])) == size and own[:size] != own[size : 2 * size]
    assert Counter(mixture[at]["n"] // 100 for at in range(40)) == {0: 28, 1: 8, 2: 4}
    with pytest.raises(InvalidInput, match="start the data over"):
        Loader(Mixture(mixture.datasets, [1, 1, 1], size=40), 10).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("weights", [[1], [1, 0], [1, -1], [1, float("nan")], [1, "2"]])
def test_bad_weights(rows, weights):
    with pytest.raises(InvalidInput, match="2 weights above zero"):
        Mixture([rows(1), rows(2)], weights)


@pytest.mark.parametrize(("start", "stop"), [(0, 2), (3, 5), (4, 13), (5, 5)])
def test_skipped_steps_are_left_out_and_the_rest_are_as_they_were(rows, start, stop):
    expected = steps(Loader(rows(22, transform=augmented), 4), 20)
    del expected[start:stop]
    (loader := Loader(rows(22, transform=augmented), 4)).skip(start, stop)
    taken = steps(loader, 1)
    (resumed := Loader(rows(22, transform=augmented), 4)).load_state_dict(loader.state_dict())
    assert taken + steps(resumed, len(expected) - 1) == expected and resumed.step == 19
    loader.skip(start, stop)
    assert steps(loader, len(expected) - 1) == expected[1:]


def test_a_skip_inside_the_loop_starts_with_the_next_step(rows):
    loader, seen = Loader(rows(24), 4, micro_batch_size=2, shuffle=False), []
    for batch in loader:
        seen.append((loader.step, int(batch["n"][0])))
        if len(seen) == 3:
            loader.skip(2, 5)
    assert seen == [(0, 0), (0, 2), (1, 4), (1, 6), (5, 20), (5, 22)] and loader.epoch == 1


def test_it_says_which_samples_a_step_has(rows):
    batches = steps(loader := Loader(rows(10), 4, drop_last=False, seed=5), 7)
    assert [[int(name.split("#line ")[1]) - 1 for name in loader.samples_of(step)] for step in range(7)] == batches


def test_set_epoch_starts_over_except_just_after_a_restore(rows):
    expected = steps(Loader(rows(6), 2), 9)
    steps(loader := Loader(rows(6), 2), 4)
    (resumed := Loader(rows(6), 2)).load_state_dict(loader.state_dict())
    for own, first in ((loader, expected[3:6]), (resumed, expected[4:6])):
        for epoch, batches in ((1, first), (2, expected[6:]), (0, expected[:3]), (0, expected[:3])):
            own.set_epoch(epoch)
            assert [batch["n"].tolist() for batch in own] == batches


def test_a_restored_evaluation_is_whole_and_has_todays_batch_size(rows):
    list(before := Loader(rows(12), 3, shuffle=False))
    (loader := Loader(rows(12), 4, shuffle=False)).load_state_dict(before.state_dict())
    loader.set_epoch(0)
    assert [batch["n"].tolist() for batch in loader] == np.arange(12).reshape(3, 4).tolist()


@pytest.mark.parametrize(("size", "left"), [(2, [4, 5, 6, 7, *range(16, 24)]), (5, [19, 20, 21, 22, 23])])
def test_a_skip_covers_its_samples_under_another_batch_size(rows, size, left):
    (before := Loader(rows(24), 4, shuffle=False)).skip(2, 4)
    steps(before, 1)
    (loader := Loader(rows(24), size, shuffle=False)).load_state_dict(before.state_dict())
    assert flat(batch["n"].tolist() for batch in loader) == left


def test_a_skip_to_the_end_of_an_epoch_ends_it(rows):
    (loader := Loader(rows(6), 2)).skip(0, 3)
    assert loader.epoch == 1


def test_steps_keep_their_numbers_under_another_batch_size(rows):
    steps(before := Loader(rows(40), 4, shuffle=False), 1)
    (loader := Loader(rows(40), 8, shuffle=False)).load_state_dict(before.state_dict())
    loader.skip(2, 3)
    assert [(loader.step, batch["n"][0]) for batch in loader] == [(1, 4), (3, 20), (4, 28)]
    assert loader.samples_of(0) == before.samples_of(0) and loader.samples_of(3)[0].endswith("#line 21")


def test_a_mixture_loses_no_sample_to_the_end_of_an_epoch(rows):
    drawn = flat(steps(Loader(Mixture([rows(30), rows(30, 100)], [1, 1], size=20), 8), 7))
    assert len(set(drawn)) == 56 and drawn == flat(steps(Loader(Mixture([rows(30), rows(30, 100)], [1, 1]), 4), 14))


@dataclasses.dataclass
class Fields:
    n: np.ndarray


def test_a_rank_with_no_sample_left_gets_no_other(rows):
    def last(collate):
        return list(Loader(rows(3), 2, drop_last=False, dp_rank=1, dp_size=2, collate_fn=collate))[-1]

    assert last(lambda samples: Fields(np.ones((len(samples), 5)))).n.shape == (0, 5)
    assert last(lambda samples: (np.ones(len(samples)), len(samples)))[1] == 0
    with pytest.raises(InvalidInput, match="accept an empty list"):
        last(lambda samples: samples[0]["n"])


def test_a_transforms_error_names_its_sample(rows):
    with pytest.raises(ZeroDivisionError, match=r"a\.jsonl#line 3"):
        list(Loader(rows(4, transform=lambda sample: 1 / (sample["n"] - 2)), 2))


FILES = {f"d/{n:03}": noise(n % 7 * 5 * KiB, n) for n in range(200)} | {"d/100": noise(300 * KiB)}
BUDGET = 256 * KiB


@pytest.fixture
def ahead(monkeypatch):
    """Has the reading process ready from the third batch on, and notes what it delivers and how much it is sent."""

    class Watched(read_ahead.ReadAhead):
        def _get_ahead(self):
            if self._process and not self._ready:
                self._ready = bool(self._process.receive(120))
            super()._get_ahead()
            Watched.pid = self._process._helper.pid if self._process else Watched.pid
            Watched.held.append(sum(job.size for job in self._sent))

        def _collect(self, job):
            Watched.delivered += len((contents := super()._collect(job)) or ())
            return contents

    Watched.pid, Watched.held, Watched.delivered = None, [], 0
    monkeypatch.setattr(read_ahead, "_WORTH_SECONDS", 0)
    monkeypatch.setattr("stoker.datasets.loader.ReadAhead", Watched)
    return Watched


@pytest.mark.parametrize("batch_size", [2, 50])
@pytest.mark.usefixtures("unhedged")
def test_reading_ahead_stays_in_its_budget_and_changes_nothing(bucket, store, ahead, batch_size):
    bucket.put_many(FILES)
    dataset = Dataset(f"stoker://{bucket.name}/d", store=store)
    expected = list(Loader(dataset, batch_size, read_ahead_bytes=0))
    before = store.stats()["bytes_from_nodes"]
    assert list(Loader(dataset, batch_size, read_ahead_bytes=BUDGET)) == expected
    assert ahead.delivered >= 99 and BUDGET / 2 < max(ahead.held) <= BUDGET and not is_running(ahead.pid)
    assert store.stats()["bytes_from_nodes"] - before == sum(map(len, FILES.values()))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_an_epoch_outlives_the_reading_process(tmp_path, ahead, fault, monkeypatch):
    monkeypatch.setattr(read_ahead, "_SILENT_SECONDS", 5)
    seen = []
    with pytest.warns(match="reads ahead has failed"):
        for batch in Loader(Dataset(write_files(tmp_path, FILES) / "d"), 2, shuffle=False, read_ahead_bytes=BUDGET):
            seen += batch["data"]
            if len(seen) == 20:
                os.kill(ahead.pid, fault)
    assert seen == list(FILES.values()) and ahead.delivered and not is_running(ahead.pid)


def test_a_forked_child_cannot_take_its_parents_batches(tmp_path, ahead):
    def go_on():
        with pytest.raises(InvalidInput, match="forked child"):
            next(batches)

    batches = iter(Loader(Dataset(write_files(tmp_path, FILES) / "d"), 2, shuffle=False))
    seen = next(batches)["data"]
    (child := multiprocessing.get_context("fork").Process(target=go_on)).start()
    child.join()
    assert child.exitcode == 0 and seen + flat(batch["data"] for batch in batches) == list(FILES.values())


def test_leaving_the_loop_does_not_wait_for_a_stalled_process(tmp_path, ahead, monkeypatch):
    receive, waiting = read_ahead.ReaderProcess.receive, threading.Event()

    def never(process, seconds):
        waiting.set()
        while receive(process, 10_000):
            pass

    def stalls_in_the_thread(process, seconds):
        return (receive if threading.current_thread() is threading.main_thread() else never)(process, seconds)

    monkeypatch.setattr(read_ahead.ReaderProcess, "receive", stalls_in_the_thread)
    batches = iter(Loader(Dataset(write_files(tmp_path, FILES) / "d"), 2))
    list(itertools.islice(batches, 2))
    assert waiting.wait(60)
    batches.close()
    assert not is_running(ahead.pid)


def test_row_groups_are_read_ahead(tmp_path, ahead, monkeypatch):
    monkeypatch.setattr("stoker.datasets.formats.parquet._WINDOW_GROUPS", (2, 2))
    write_files(tmp_path / "d", {"a.parquet": parquet([{"n": n} for n in range(600)], row_group_size=100)})
    assert sorted(flat(steps(Loader(Dataset(tmp_path / "d"), 10), 60))) == list(range(600)) and ahead.delivered == 4


def test_an_error_comes_at_its_own_batch(tmp_path, ahead):
    loader, seen = Loader(Dataset(write_files(tmp_path, FILES) / "d"), 2, shuffle=False), []
    (tmp_path / "d/051").write_bytes(b"changed")
    with pytest.raises(Conflict, match="051"):
        for batch in loader:
            seen += batch["data"]
    assert len(seen) == 50 == loader.state_dict()["position"] and ahead.delivered and not is_running(ahead.pid)


def test_the_reading_process_runs_no_script_and_ends_with_a_killed_parent(tmp_path):
    (script := tmp_path / "train.py").write_text(f"""
import itertools, psutil, sys
from stoker.datasets import Dataset, Loader, read_ahead
read_ahead._WORTH_SECONDS = 0
print("once", flush=True)
for batch in Loader(Dataset({str(write_files(tmp_path, FILES) / "d")!r}, transform=lambda sample: 0), 2):
    print(psutil.Process().children()[0].pid, flush=True)
    sys.stdin.read()
""")
    parent = subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert parent.stdout.readline() == b"once\n"
    child = psutil.Process(int(parent.stdout.readline()))
    eventually(lambda: any("read-ahead" in region.path for region in child.memory_maps()))
    assert not any(region.path.startswith("/dev/shm") for region in child.memory_maps())
    parent.kill()
    assert parent.communicate()[0] == b"" and eventually(lambda: not is_running(child.pid))
