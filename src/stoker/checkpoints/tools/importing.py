"""Saving, as a step of a run, a state whose tensors lie in some other format's files."""

import bisect
import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from stoker.checkpoints import saving
from stoker.checkpoints.boxes import Box
from stoker.checkpoints.manifest import Contents, Shard, Tensor
from stoker.checkpoints.part import Share
from stoker.checkpoints.places import open_place
from stoker.checkpoints.run import Run
from stoker.checkpoints.tools import Progress, unwatched
from stoker.checkpoints.tools.files import CHUNK_BYTES
from stoker.checkpoints.tools.fork import steps_at
from stoker.checkpoints.tree import Node, to_tree
from stoker.errors import Conflict, InvalidInput

Reader = Callable[[int, int], memoryview]  # a shard's bytes in C order, from a start to a stop; thread-safe


@dataclass(eq=False)
class Foreign:
    """A tensor that has not been read. One that is in a state twice is tied."""

    dtype: str
    item_bytes: int
    shape: tuple[int, ...]
    shards: list[tuple[Box, Reader]]


@dataclass
class Encoded:
    """A framework's value, as the node that stands for it."""

    node: Node


class Imported(Struct):
    step: int
    entries: list[str]
    tensors: int
    bytes: int
    warnings: list[str] = []


def arranged(found: object, name: str | None, ties: Mapping[str, str], prefix: str = "") -> Mapping[str, Any]:
    """What a file held, as a state. It goes under `name`, which for a bare dict of tensors is "model" by default."""
    unused = dict(ties)

    def renamed(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        (result := copy.copy(value)).clear()
        for key, item in value.items():
            new = key.removeprefix(prefix) if isinstance(key, str) and isinstance(item, Foreign) else key
            if new in result:
                raise InvalidInput(f"without {prefix!r}, two tensors are named {new!r}; leave the prefix on")
            result[new] = renamed(item)
        for alias, original in ties.items():
            if isinstance(result.get(original), Foreign) and alias not in result:
                result[alias] = result[original]
                unused.pop(alias, None)
        return result

    state = renamed(found)
    for alias, original in unused.items():
        raise InvalidInput(
            f"cannot tie {alias!r} to {original!r}; name a tensor that is missing, and one that is there"
        )
    is_dict = isinstance(state, Mapping) and all(isinstance(key, str) for key in state)
    if name is None and is_dict and (hasattr(state, "_metadata") or all(type(v) is Foreign for v in state.values())):
        name = "model"
    if not (name or is_dict):
        raise InvalidInput("what was found is no dict with str keys; give it a name with --as")
    return {name: state} if name else dict(state)


def import_state(
    state: Mapping[str, object],
    url: str,
    step: int | None,
    origin: str,
    *,
    dry_run: bool = False,
    progress: Progress = unwatched,
) -> Imported:
    """It becomes the run's latest, and fences any job there. Each byte is read twice: to hash it, and to write it."""
    steps = steps_at(url)
    if steps and (step is None or step in steps):
        raise Conflict(f"{url} has the steps {steps[-10:]} already; give --step a new one, or import into a new run")
    layout = _Layout(state, progress)
    tensors = layout.share.contents.tensors
    imported = Imported(step or 0, list(state), len(tensors), sum(tensor.bytes for tensor in tensors))
    if not dry_run:
        job = saving.Job(imported.step, layout.share, origin=origin)
        imported.warnings = saving.save(Run(open_place(url, create=True)), job, layout.memory).warnings
    return imported


class _Layout:
    """Gives the shards addresses, one after another, as if they were in memory."""

    def __init__(self, state: Mapping[str, object], progress: Progress) -> None:
        self.share = Share(Contents(state=None), [])
        self._progress = progress
        self._numbers: dict[Foreign, int] = {}
        self._bounds = [0]
        self._readers: list[Reader] = []
        self.share.contents.state = to_tree(state, "state", self._node)

    def memory(self, start: int, stop: int) -> Iterator[memoryview]:
        while start < stop:
            at = bisect.bisect_right(self._bounds, start) - 1
            first, end = self._bounds[at], min(stop, self._bounds[at + 1], start + CHUNK_BYTES)
            yield self._readers[at](start - first, end - first)
            self._progress(end - start)
            start = end

    def _node(self, value: object, path: str) -> Node | None:
        if not isinstance(value, Foreign):
            return value.node if isinstance(value, Encoded) else None
        if value not in self._numbers:
            self._numbers[value] = len(self._numbers)
            shards = [(box, reader) for box, reader in value.shards if box.elements]
            self.share.contents.tensors.append(
                Tensor(path, value.dtype, value.item_bytes, value.shape, [Shard(box, []) for box, _ in shards])
            )
            self.share.addresses.append([])
            for box, reader in shards:
                self.share.addresses[-1].append(self._bounds[-1])
                self._bounds.append(self._bounds[-1] + box.elements * value.item_bytes)
                self._readers.append(reader)
        return ["tensor", self._numbers[value]]
