import pickle
import random
import signal
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from stoker import AccessDenied, InvalidInput, NotFound, Unavailable, connect
from stoker.checkpoints.run import Run
from stoker.client.urls import Url
from stoker.keeper.gc import collect
from stoker.keeper.site import Site
from stoker.torch import Checkpointer
from tests.support.stores import Cluster

pytestmark = pytest.mark.usefixtures("local")
URL = "stoker://runs/exp"


def training(seed, width=8):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(16, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 16))
    model[3].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    return {"model": model, "optimizer": optimizer, "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [4])}


def train(state, steps):
    losses = []
    for _ in range(steps):
        loss = state["model"](torch.randint(16, (5,))).square().mean() * (random.random() + np.random.rand())
        state["optimizer"].zero_grad()
        loss.backward()
        state["optimizer"].step()
        state["schedule"].step()
        losses.append(loss.item())
    return losses


def test_a_fresh_model_and_optimizer_go_on_bit_for_bit():
    first, checkpointer = training(0), Checkpointer(URL)
    assert checkpointer.restore(first) is None
    train(first, 3)
    checkpointer.save(3, first).wait()
    expected = train(first, 4)
    second = training(1)
    assert pickle.loads(pickle.dumps(checkpointer)).restore(second) == 3
    assert train(second, 4) == expected
    loaded = checkpointer.load(3)["model"]
    assert second["model"][3].weight is second["model"][0].weight and loaded["3.weight"] is loaded["0.weight"]


def test_values_come_back_as_they_were():
    plain = [
        None,
        True,
        2**100,
        -0.0,
        float("inf"),
        "é",
        b"\0",
        (1, [2]),
        {3: {4}},
        Counter(a=1),
        Path("p"),
        torch.int8,
    ]
    tensors = [
        torch.randn(3, 4).T.bfloat16(),
        torch.tensor(True),
        torch.empty(0, 2),
        torch.randn(2, dtype=torch.cfloat).conj(),
        torch.ones(1).expand(5),
    ]
    checkpointer = Checkpointer(URL)
    checkpointer.save(0, {"plain": plain, "tensors": tensors, "numpy": [np.arange(3), np.float32(0.1), np.float64(2)]})
    loaded = checkpointer.load()
    assert repr(loaded["plain"]) == repr(plain)
    assert repr(loaded["numpy"]) == repr([np.arange(3), np.float32(0.1), np.float64(2)])
    assert all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(loaded["tensors"], tensors, strict=True))


def test_save_owns_a_copy_and_restore_is_in_place(monkeypatch):
    weight, history, release = torch.ones(3), [1], threading.Event()
    state, checkpointer = {"nested": {"weight": weight}, "history": history, "best": 0.5}, Checkpointer(URL)
    commit = checkpointer._run.commit
    monkeypatch.setattr(checkpointer._run, "commit", lambda *arguments: release.wait() and commit(*arguments))
    checkpointer.save(1, state)
    weight.fill_(2)
    history.append(2)
    state["best"] = 0.1
    assert Checkpointer(URL).steps() == []
    release.set()
    assert checkpointer.restore(state) == 1
    assert (weight.tolist(), history, state["best"]) == ([1, 1, 1], [1], 0.5)


def test_a_mismatch_is_listed_before_anything_changes():
    checkpointer = Checkpointer(URL)
    checkpointer.save(1, {"count": 1, "old": 0} | training(0))
    state = {"count": 2, "new": 0} | training(1, width=4)
    with pytest.raises(InvalidInput) as caught:
        checkpointer.restore(state)
    assert all(text in str(caught.value) for text in ("'old'", "'new'", "'0.weight'] is torch.float32 [16, 4]"))
    assert state["count"] == 2
    assert checkpointer.restore(state, only=["count"]) == 1 == state["count"]
    with pytest.raises(NotFound, match=r"step 7.*\[1\]"):
        checkpointer.restore(state, step=7)


@pytest.mark.parametrize("value", [object(), lambda: 0, torch.eye(2).to_sparse()])
def test_what_cannot_be_saved_is_named(value):
    with pytest.raises(InvalidInput, match=r"state\['config'\]\[0\]"):
        Checkpointer(URL).save(1, {"config": [value]})


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"w": [tied := torch.ones(2), tied]}, "tied"),
        ({"w": [torch.ones(2), torch.ones(2, device="meta")]}, "no dense memory"),
        ({"w": [torch.ones(2), torch.ones(1).expand(2)]}, "expanded"),
        ({"optimizer": torch.optim.SGD([torch.ones(1)])}, "is SGD, saved as Adam"),
    ],
)
def test_what_would_load_as_something_else_is_refused(state, cause):
    checkpointer = Checkpointer(URL)
    checkpointer.save(1, {"w": [torch.zeros(2), torch.ones(2)], "optimizer": torch.optim.Adam([torch.ones(1)])})
    with pytest.raises(InvalidInput, match=cause):
        checkpointer.restore(state, only=list(state))


def test_generators_and_arrays_are_restored_in_place():
    array, generators = (
        np.ones(2),
        [torch.Generator(), np.random.default_rng(), np.random.RandomState(), random.Random()],
    )

    def draws():
        return [torch.rand((), generator=generators[0]).item(), *(generator.random() for generator in generators[1:])]

    checkpointer = Checkpointer(URL)
    checkpointer.save(1, state := {"generators": generators, "array": array})
    array[:], expected = 0, draws()
    checkpointer.restore(state)
    assert draws() == expected and array.tolist() == [1, 1]


def test_an_interrupted_wait_is_not_a_finished_one(monkeypatch):
    checkpointer, release = Checkpointer(URL), threading.Event()
    commit = checkpointer._run.commit
    monkeypatch.setattr(checkpointer._run, "commit", lambda *arguments: release.wait() and commit(*arguments))
    save = checkpointer.save(1, {"w": torch.ones(1)})
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with it ignored
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        save.wait()
    threading.Timer(0.1, release.set).start()
    checkpointer.save(2, {"w": torch.zeros(1)})
    assert release.is_set() and checkpointer.load(1)["w"].item() == 1


def test_retention():
    with Checkpointer(URL, keep_last=2, keep_every=4, keep_best=("accuracy", "max")) as checkpointer:
        for step, accuracy in enumerate([0.1, float("nan"), 0.9, 0.2, 0.3, 0.4, 0.5], 1):
            checkpointer.save(step, {"step": step}, {"accuracy": torch.tensor(accuracy)})
        assert checkpointer.steps() == [3, 4, 6, 7]


def test_the_latest_is_the_last_saved_and_runs_do_not_mix():
    checkpointer = Checkpointer(URL)
    for step in (400, 5000, 400):
        checkpointer.save(step, {"step": step})
    Checkpointer(URL + "2").save(9, {}).wait()
    assert checkpointer.steps() == [5000, 400] and checkpointer.load() == {"step": 400}


def test_a_failed_save_surfaces_and_drops_nothing(local):
    Checkpointer(URL).save(1, {"w": torch.ones(1)}).wait()
    key = local.create_key({"runs": "read"})
    denied = Checkpointer(URL, keep_last=1, store=connect(access_key=key.access_key, secret_key=key.secret_key))
    for next_call in (denied.close, denied.steps, lambda: denied.save(3, {})):
        denied.save(2, {"w": torch.ones(1)})
        with pytest.raises(AccessDenied, match="step 2"):
            next_call()
    assert denied.steps() == [1]


def test_retention_does_not_collect_what_an_evaluation_is_reading(local):
    trainer, weights = Checkpointer(URL, keep_last=1), torch.randn(2**20)
    trainer.save(1, {"weights": weights}).wait()
    with Run(local, Url.parse(URL)).open(None) as checkpoint:
        trainer.save(2, {"weights": weights + 1}).wait()
        assert trainer.steps() == [2] and collect(Site(local), 0).kept["pinned"] == 3
        number = [entry.length for entry in checkpoint.manifest.tensors].index(weights.nbytes)
        checkpoint.read_tensor(number, target := memoryview(bytearray(weights.nbytes)))
    assert target == weights.numpy().tobytes() and collect(Site(local), 0).bytes > weights.nbytes


def test_an_outage_is_not_taken_for_a_new_run(tmp_path):
    with Cluster(tmp_path / "served", nodes=1) as cluster:
        checkpointer = Checkpointer(URL, store=cluster.connect(timeout_seconds=3))
    with pytest.raises(Unavailable):
        checkpointer.restore({})


SCRIPT = """
import os, torch
from stoker.client import draft
from stoker.torch import Checkpointer
checkpointer = Checkpointer("stoker://runs/exp")
checkpointer.save(10, {"w": torch.ones(3_000_000)}).wait()
%s
checkpointer.save(20, {"w": torch.zeros(3_000_000)})
"""


@pytest.mark.parametrize(
    ("fault", "status", "latest"),
    [
        ("", 0, 20),
        ("draft.send_commits = lambda *_: os.kill(os.getpid(), 9)", -9, 10),
        ("draft.send_commits = lambda *_: 1 / 0", 1, 10),
    ],
)
def test_a_script_that_ends_during_a_save(fault, status, latest):
    result = subprocess.run([sys.executable, "-c", SCRIPT % fault], capture_output=True, text=True)
    assert result.returncode == status and ("ZeroDivisionError" in result.stderr) == (status == 1)
    state = {"w": torch.empty(3_000_000)}
    assert Checkpointer(URL).restore(state) == latest and state["w"].unique().tolist() == [latest == 10]
