"""A run that was saved at an origin, seen through a caching bucket."""

import shutil

import torch

from tests.support.checkpoints import Command, load, save


def test_it_is_restored_continued_and_forked(caching, far, monkeypatch, capsys):
    state, command = {"w": torch.arange(300_000.0), "n": 1}, Command(monkeypatch, capsys)
    save(str(far.path / "run"), 1, state)
    assert torch.equal(load("stoker://c/run")["w"], state["w"]) and far.taken() > 1_200_000
    command("verify", "stoker://c/run")
    command("fork", "stoker://c/run", "stoker://c/fork")
    save("stoker://c/run", 2, state | {"n": 2})
    assert not far.taken() and load("stoker://c/run")["n"] == 2
    shutil.rmtree(far.path / "run")
    caching._access().session.line.endpoint._catalog.transact(lambda c: c.run("DELETE FROM fills"), writes=True)
    assert torch.equal(load("stoker://c/fork")["w"], state["w"])
    assert torch.equal(load("stoker://c/run", 2)["w"], state["w"])
