"""Batches in an order that a restored run repeats exactly, on any number of ranks and workers."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from numbers import Integral
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, default_collate

from stoker.datasets.order import ORDER_VERSION, Schedule, Slot, derive_seed
from stoker.errors import InvalidInput
from stoker.torch import randomness
from stoker.torch.dataset import Dataset


def _data_parallel(dp_rank: int | None, dp_size: int | None, mesh: Any) -> tuple[int, int]:
    if (dp_rank is None) != (dp_size is None) or (dp_size is not None and mesh is not None):
        raise InvalidInput("pass both dp_rank and dp_size, or mesh, or none of them")
    if dp_rank is not None and dp_size is not None:
        return dp_rank, dp_size
    if mesh is not None:
        if getattr(mesh, "ndim", None) != 1:
            raise InvalidInput("mesh must be the one data-parallel dimension of a DeviceMesh, such as mesh['dp']")
        return mesh.get_local_rank(), mesh.size()
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class _Batches(torch.utils.data.Dataset[Any]):
    """Makes the batch for a slot, the same in whichever process it runs."""

    def __init__(self, dataset: Dataset, schedule: Schedule, collate_fn: Callable[[list[Any]], Any] | None) -> None:
        self._dataset, self._schedule, self._collate_fn = dataset, schedule, collate_fn

    def __getitem__(self, slot: Slot) -> Any:
        if not slot.positions:
            return _emptied(self[slot._replace(positions=range(1))])
        transform, seed = self._dataset.transform, self._schedule.seed
        samples: list[Any] = self._dataset._read(self._schedule.samples(slot))
        with randomness.preserved() if transform or self._collate_fn else nullcontext():
            if transform:
                for at, position in enumerate(slot.positions):
                    randomness.seed(derive_seed("transform", seed, slot.epoch, position))
                    samples[at] = transform(samples[at])
            if self._collate_fn:
                randomness.seed(derive_seed("collate", seed, slot.epoch, slot.positions.start))
                return self._collate_fn(samples)
        return default_collate(samples)


def _emptied(batch: Any) -> Any:
    """A batch of one sample, as a batch of none with the same fields."""
    if isinstance(batch, Mapping):
        return {name: _emptied(value) for name, value in batch.items()}
    if isinstance(batch, list | tuple) and len(batch) > 1:
        return [_emptied(field) for field in batch]
    return batch[:0] if isinstance(batch, list | tuple) or getattr(batch, "ndim", 0) > 0 else batch


def _plain(number: Any) -> Any:
    return int(number) if isinstance(number, Integral) else number


def _as_it_is(batch: Any) -> Any:
    return batch


class Loader:
    """One `for` yields this rank's batches for the rest of an epoch.

    The state counts the samples that have been handed out, not those read ahead, and is the same on every rank.
    With `micro_batch_size` it moves only when a global batch is complete.
    """

    def __init__(
        self,
        dataset: Dataset,
        global_batch_size: int = 512,
        micro_batch_size: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = True,
        num_workers: int = 0,
        dp_rank: int | None = None,
        dp_size: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        *,
        mesh: Any = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise InvalidInput(f"Loader takes a stoker.torch.Dataset, not a {type(dataset).__name__}")
        if not (isinstance(num_workers, int) and num_workers >= 0):
            raise InvalidInput(f"num_workers must be 0 or more, not {num_workers!r}")
        global_batch_size, micro_batch_size, seed, rank, ranks = map(
            _plain, (global_batch_size, micro_batch_size, seed, *_data_parallel(dp_rank, dp_size, mesh))
        )
        self.dataset = dataset
        self.epoch = 0
        self.wait_seconds = 0.0  # how long the training loop has waited for batches
        self._schedule = Schedule(
            len(dataset), global_batch_size, micro_batch_size, seed, shuffle, drop_last, rank, ranks
        )
        self._batches = _Batches(dataset, self._schedule, collate_fn)
        self._num_workers = num_workers
        self._position = 0
        self._moves = 0  # an iterator that sees this change has been overtaken

    def __len__(self) -> int:
        """The batches in a whole epoch."""
        return len(self._schedule)

    def __iter__(self) -> Iterator[Any]:
        self._move_to(*self._next_place())
        moves, place = self._moves, (self.epoch, self._position)
        asked = time.perf_counter()
        try:
            for slot, batch in zip(self._schedule.slots(*place), self._load(self._schedule.slots(*place)), strict=True):
                self._position = slot.consumed
                self.wait_seconds += time.perf_counter() - asked
                yield batch
                if moves != self._moves:
                    raise InvalidInput(
                        "the loader was restored or iterated again inside this loop; leave the loop first"
                    )
                asked = time.perf_counter()
        finally:
            if moves == self._moves:
                self._move_to(*self._next_place())

    def state_dict(self) -> dict[str, Any]:
        epoch, position = self._next_place()
        return {"epoch": epoch, "position": position, "url": self.dataset.url, **self._order()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not (isinstance(state, Mapping) and state.keys() >= self.state_dict().keys()):
            raise InvalidInput("that is not a loader's state; pass what state_dict() returned")
        for name, ours in self._order().items():
            if state.get(name) != ours:
                raise InvalidInput(
                    f"the loader's state is for {name} {state.get(name)} ({state.get('url')}), but this loader has "
                    f"{name} {ours} ({self.dataset.url}); use the same, or start the data over by leaving the loader "
                    "out with restore(state, only=[...])"
                )
        self._move_to(state["epoch"], state["position"])

    def _order(self) -> dict[str, object]:
        """All that the order depends on."""
        schedule = self._schedule
        identity = self.dataset._samples.identity
        return {"order": ORDER_VERSION, "dataset": identity, "seed": schedule.seed, "shuffle": bool(schedule.shuffle)}

    def _next_place(self) -> tuple[int, int]:
        return (self.epoch + 1, 0) if self._schedule.is_over(self._position) else (self.epoch, self._position)

    def _move_to(self, epoch: int, position: int) -> None:
        self.epoch, self._position = epoch, position
        self._moves += 1

    def _load(self, slots: Iterator[Slot]) -> Iterator[Any]:
        if not self._num_workers:
            return map(self._batches.__getitem__, slots)
        # With a generator of its own, or starting the workers would draw from the model's.
        options: dict[str, Any] = {
            "collate_fn": _as_it_is,
            "num_workers": self._num_workers,
            "generator": torch.Generator(),
        }
        return iter(DataLoader(self._batches, batch_size=None, sampler=slots, **options))
