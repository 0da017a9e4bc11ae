"""Checkpoints that stall training only for a copy in memory, and are whole or absent."""

import operator
import time
from collections.abc import Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any, Self

import torch
import torch.distributed as dist

from stoker.checkpoints.retention import Retention
from stoker.checkpoints.run import Run
from stoker.checkpoints.save import Save
from stoker.checkpoints.timing import Interval, stop_signals
from stoker.client.store import Store, connect
from stoker.client.urls import Url
from stoker.datasets.holding import Holding
from stoker.datasets.loader import Loader
from stoker.errors import InvalidInput, NotFound
from stoker.torch import randomness
from stoker.torch.restore import Fit, restored
from stoker.torch.state import Capture, loading

_LISTED_MISMATCHES = 20


class Checkpointer:
    """The checkpoints of one run, under `url`. Its bucket is made if it does not exist.

    `keep_last`, `keep_every` and `keep_best` (a metric's name for its lowest value, or (name, "max")) say which
    checkpoints outlive a save; by default all do. `every` is a number of steps or a time such as "10m", for `due`.
    A save that fails in the background raises from the next call. `store` defaults to `stoker.connect()`.
    """

    def __init__(
        self,
        url: str,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: str | tuple[str, str] | None = None,
        every: int | str | None = None,
        compression: str | None = None,
        *,
        store: Store | None = None,
    ) -> None:
        if compression is not None:
            raise InvalidInput(f"this release does not compress checkpoints; leave out compression={compression!r}")
        self._retention = Retention(keep_last, keep_every, keep_best)
        self._interval = Interval(every)
        parsed = Url.parse(url)
        store = store or connect()
        self._run = Run(store, parsed)
        self._holding = Holding(store)
        self._staging: torch.Tensor | None = None
        self._pending: Save | None = None
        stop_signals.listen(self)

    def save(self, step: int, state: Mapping[str, object], metrics: Mapping[str, Any] | None = None) -> Save:
        """Copy `state` and the random generators, after any earlier save has landed, and upload in the background.

        On return everything in `state` may be changed again. `wait()` on the result returns once it is durable.
        """
        started = time.perf_counter()
        _require_one_rank("save")
        _check_state(state, Mapping)
        try:
            step, numbers = operator.index(step), {str(k): _as_float(v) for k, v in (metrics or {}).items()}
        except (TypeError, ValueError, RuntimeError) as error:
            raise InvalidInput(f"step must be an integer, and each metric one number: {error}") from error
        if step < 0:
            raise InvalidInput(f"step must be 0 or more, not {step}")
        self._settle()
        capture = Capture(state)
        if self._staging is None or len(self._staging) < capture.size:
            self._staging = None  # freed first
            self._staging = torch.zeros(capture.size, dtype=torch.uint8, device="cpu")
        capture.copy_into(self._staging)
        manifest, tensors = capture.manifest, self._staging.numpy().data[: capture.size]
        self._interval.restart()
        self._holding.prepare(capture.sources)
        hold = partial(self._holding.until_gone, capture.sources)
        self._pending = Save(
            step,
            capture.size,
            time.perf_counter() - started,
            lambda: self._run.commit(step, numbers, manifest, tensors, self._retention, hold),
        )
        return self._pending

    def restore(
        self, state: MutableMapping[str, Any], step: int | None = None, only: Iterable[str] | None = None
    ) -> int | None:
        """Load a checkpoint, by default the latest, into `state` in place, and return its step.

        Returns None only if the run has no checkpoint; an outage raises. Names, shapes and types are compared
        before anything changes. With `only`, just those entries are restored, and not the random generators.
        """
        _check_state(state, MutableMapping)
        names = list(state) if only is None else [only] if isinstance(only, str) else list(only)
        if unknown := [name for name in names if name not in state]:
            raise InvalidInput(f"only names {unknown}, which the state does not have; it has {list(state)}")
        if only is None:
            _require_one_rank("restore the random generators of")
        self._settle()
        with self._run.open(step) as checkpoint:
            if checkpoint is None:
                return None
            load, trees = loading(checkpoint), checkpoint.manifest.state
            saved = {name: load(tree) for name, tree in trees.items() if only is None or name in names}
            generators = load(checkpoint.manifest.random)

        fit = Fit(checkpoint.manifest.optimizers)
        problems = list(fit.of_items({name: state[name] for name in names}, saved, "state"))
        if problems:
            more = f"; and {len(problems) - _LISTED_MISMATCHES} more" if len(problems) > _LISTED_MISMATCHES else ""
            raise InvalidInput(
                f"step {checkpoint.step} of {self._run.url} does not fit, so nothing was changed: "
                f"{'; '.join(problems[:_LISTED_MISMATCHES])}{more}. To restore a part, pass only=[...]"
            )
        for name in sorted(names, key=lambda name: not isinstance(state[name], Loader)):  # which may yet refuse
            state[name] = restored(state[name], saved[name])
        if only is None:
            randomness.set_state(generators)
        self._interval.restart()
        return checkpoint.step

    def load(self, step: int | None = None) -> dict[str, Any]:
        """A checkpoint, by default the latest, as plain values and CPU tensors."""
        self._settle()
        with self._run.open(step) as checkpoint:
            if checkpoint is None:
                raise NotFound(f"{self._run.url} has no checkpoint; check the URL")
            load = loading(checkpoint)
            return {name: load(tree) for name, tree in checkpoint.manifest.state.items()}

    def steps(self) -> list[int]:
        """The steps that can be restored, in the order they were saved."""
        self._settle()
        return self._run.steps()

    def due(self, step: int) -> bool:
        self._settle(block=False)
        return self._interval.due(step)

    def stop_requested(self) -> bool:
        """Whether SIGTERM or SIGUSR1 has arrived, so that the loop should save and leave."""
        self._settle(block=False)
        return stop_signals.requested(self)

    def close(self) -> None:
        """Wait for the last save, and raise if it failed."""
        try:
            self._settle()
        finally:
            stop_signals.forget(self)
            self._holding.close()
            self._staging = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_staging": None, "_pending": None}

    def _settle(self, *, block: bool = True) -> None:
        if self._pending:
            self._pending.settle(block=block)


def _as_float(value: Any) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


def _check_state(state: object, kind: type) -> None:
    if not (isinstance(state, Mapping) and isinstance(state, kind) and all(isinstance(name, str) for name in state)):
        raise InvalidInput("state must be a dict with str keys, such as {'model': model, 'optimizer': optimizer}")


def _require_one_rank(doing: str) -> None:
    if dist.is_available() and dist.is_initialized() and (ranks := dist.get_world_size()) > 1:
        raise InvalidInput(f"this release cannot {doing} a job of {ranks} ranks; it checkpoints a single process")
