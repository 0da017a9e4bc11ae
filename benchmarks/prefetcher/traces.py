"""Records the reads that the learned prefetcher would be shown, in this process and in those it forks."""

import json
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from stoker.client.learning import learner

Call = list[tuple[str, int, int, int]]  # key, start, stop and the object's size, for each read of one call
Trace = list[list[Call]]  # by process


class Case(NamedTuple):
    name: str
    pattern: bool  # decided from what the program does, before anything is replayed
    bucket: str
    trace: Trace
    earlier: Trace = []  # noqa: RUF012 (never changed)


def record(bucket: str, program: Callable[[], object]) -> Trace:
    with tempfile.TemporaryDirectory() as folder:

        def watch(view: object, reads: Iterable[tuple[str, int, int, int]]) -> None:
            if view.name == bucket:
                with open(f"{folder}/{os.getpid()}", "a") as file:
                    file.write(json.dumps(list(reads)) + "\n")

        with patch.object(learner, "watch", watch):
            program()
        paths = sorted(Path(folder).iterdir(), key=lambda path: int(path.name))
        return [[json.loads(line) for line in path.read_text().splitlines()] for path in paths]
