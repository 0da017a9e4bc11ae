"""Making checkpoints, and running `stoker checkpoint` on them in this process, which has imported torch already."""

import json
import sys

import pytest

from stoker.checkpoints.boxes import Box
from stoker.cli.main import main
from stoker.torch import Checkpointer
from stoker.torch.shards import Sharded


class Command:
    def __init__(self, monkeypatch, capsys):
        self._monkeypatch, self._capsys = monkeypatch, capsys

    def outcome(self, *arguments):
        self._capsys.readouterr()
        self._monkeypatch.setattr(sys, "argv", ["stoker", "checkpoint", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *self._capsys.readouterr()

    def __call__(self, *arguments):
        status, out, err = self.outcome(*arguments)
        assert (status, err) == (0, "")
        return out

    def data(self, *arguments):
        return json.loads(self(*arguments, "--json"))

    def failure(self, *arguments):
        status, _, err = self.outcome(*arguments)
        assert status and err.count("\n") == 1
        return err


def save(url, step, state, metrics=None, **options):
    with Checkpointer(url, staging_bytes=0, **options) as checkpointer:
        checkpointer.save(step, state, metrics)


def load(url, step=None):
    with Checkpointer(url, staging_bytes=0) as checkpointer:
        return checkpointer.load(step)


def restore(url, state, **options):
    with Checkpointer(url, staging_bytes=0) as checkpointer:
        return checkpointer.restore(state, **options)


def in_shards(tensor, axis, size):
    """As several ranks would have saved it."""
    whole = Box.whole(tensor.shape)
    return Sharded(tensor.dtype, whole.shape, [(box, tensor[whole.slices(box)]) for box in whole.along(axis, size)])
