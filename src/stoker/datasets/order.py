"""Sample order: a pure function of the number of samples, the seed, the epoch and the global position.

Saved runs depend on every constant here, so a change needs a new ORDER_VERSION beside this one.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import InvalidInput

ORDER_VERSION = 1

_ROUNDS = 8


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest())


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def shuffled(positions: range, count: int, seed: int, epoch: int) -> list[int]:
    """The samples at these positions of a permutation of `count`, in memory that does not depend on `count`.

    A Feistel network permutes the next even power of two; a value that lands past `count` goes through again.
    """
    half = np.uint64(max(2, ((count - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(derive_seed("order", seed, epoch, turn)) for turn in range(_ROUNDS)]
    values = np.arange(positions.start, positions.stop, dtype=np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for key in keys:
            left, right = right, left ^ (_mix(right ^ key) & mask)
        values[pending] = left << half | right
        pending = pending[values[pending] >= count]
    return [int(value) for value in values]


class Slot(NamedTuple):
    """One batch of one rank."""

    epoch: int
    positions: range
    consumed: int  # the global position that a run has reached once it has taken this batch


@dataclass(frozen=True)
class Schedule:
    """Splits an epoch into global batches, and each of those among ranks and then into micro-batches."""

    count: int
    global_batch_size: int
    micro_batch_size: int | None
    seed: int
    shuffle: bool
    drop_last: bool
    rank: int
    ranks: int

    def __post_init__(self) -> None:
        sizes = {"global_batch_size": self.global_batch_size, "dp_size": self.ranks}
        if self.micro_batch_size is not None:
            sizes["micro_batch_size"] = self.micro_batch_size
        for name, size in sizes.items():
            if not (isinstance(size, int) and size > 0):
                raise InvalidInput(f"{name} must be a positive integer, not {size!r}")
        if not isinstance(self.seed, int):
            raise InvalidInput(f"seed must be an integer, the same on every rank, not {self.seed!r}")
        if not (isinstance(self.rank, int) and 0 <= self.rank < self.ranks):
            raise InvalidInput(f"dp_rank must be from 0 to {self.ranks - 1}, not {self.rank!r}")
        if self.global_batch_size % (unit := self.ranks * (self.micro_batch_size or 1)):
            raise InvalidInput(
                f"global_batch_size {self.global_batch_size} cannot be split evenly; "
                f"make it a multiple of {unit}, the number of ranks times any micro_batch_size"
            )
        if self.drop_last and self.count < self.global_batch_size:
            raise InvalidInput(
                f"{self.count:,} samples do not fill one batch of {self.global_batch_size:,}; "
                "lower global_batch_size, or pass drop_last=False"
            )

    def is_over(self, position: int) -> bool:
        return self.count - position < (self.global_batch_size if self.drop_last else 1)

    def __len__(self) -> int:
        whole, rest = divmod(self.count, self.global_batch_size)
        return whole * self._turns(self.global_batch_size) + (0 if self.drop_last else self._turns(rest))

    def slots(self, epoch: int, position: int) -> Iterator[Slot]:
        """This rank's batches for the rest of an epoch. Every rank gets as many, so a last one may be empty."""
        while not self.is_over(position):
            size = min(self.global_batch_size, self.count - position)
            share = range(
                position - (-size * self.rank // self.ranks), position - (-size * (self.rank + 1) // self.ranks)
            )
            for turn in range(turns := self._turns(size)):
                positions = share[turn * self._micro : (turn + 1) * self._micro]
                yield Slot(epoch, positions, position + size if turn == turns - 1 else position)
            position += size

    def samples(self, slot: Slot) -> list[int]:
        return shuffled(slot.positions, self.count, self.seed, slot.epoch) if self.shuffle else list(slot.positions)

    @property
    def _micro(self) -> int:
        return self.micro_batch_size or self.global_batch_size // self.ranks

    def _turns(self, size: int) -> int:
        return -(-size // (self.ranks * self._micro))
