"""Sample order: a pure function of the number of samples, the seed, the epoch and the global position.

Saved runs depend on every constant here, so a change needs a new ORDER_VERSION beside this one.
"""

import bisect
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from stoker.datasets.formats.base import Format

ORDER_VERSION = 1

Shuffle = bool | Literal["global", "block"]
Order = Callable[[int, range], list[int]]  # the samples at an epoch's positions
Pick = tuple[int, int]  # a dataset's place in a mixture, and a sample's number in it

_ROUNDS = 8
_RUN_POSITIONS = 2048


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
    return values.tolist()


class _BlockOrder:
    """Shuffles the blocks, and then the samples within each window of a few blocks. Its memory is by block."""

    def __init__(self, starts: Sequence[int], window: int, count: int, seed: int) -> None:
        self._starts = np.array([*starts, count], np.int64)
        self._window = window
        self._seed = seed
        self._epoch: tuple[int, NDArray[np.int64], NDArray[np.int64], list[int]] | None = None

    def __call__(self, epoch: int, positions: range) -> list[int]:
        if not (self._epoch and self._epoch[0] == epoch):
            blocks = len(self._starts) - 1
            chosen = np.array(shuffled(range(blocks), blocks, derive_seed("blocks", self._seed), epoch))
            places = np.concatenate([[0], np.cumsum(np.diff(self._starts)[chosen])])
            self._epoch = epoch, self._starts[chosen], places, [*places[: -1 : self._window].tolist(), int(places[-1])]
        _, starts, places, windows = self._epoch
        samples: list[int] = []
        while rest := positions[len(samples) :]:
            window = bisect.bisect_right(windows, rest.start) - 1
            low, high = windows[window : window + 2]
            within = range(rest.start - low, min(rest.stop, high) - low)
            mixed = low + np.array(shuffled(within, high - low, derive_seed("window", self._seed, window), epoch))
            block = np.searchsorted(places, mixed, "right") - 1
            samples += (starts[block] + mixed - places[block]).tolist()
        return samples


def _in_runs(order: Order, count: int) -> Order:
    """The same order, for less: a few positions cost nearly as much to work out as thousands."""

    @functools.lru_cache(1)
    def run(epoch: int, start: int) -> list[int]:
        return order(epoch, range(start, min(start + _RUN_POSITIONS, count)))

    def from_runs(epoch: int, positions: range) -> list[int]:
        start, stop = positions.start, positions.stop
        firsts = range(start - start % _RUN_POSITIONS, stop, _RUN_POSITIONS)
        return [sample for first in firsts for sample in run(epoch, first)[max(start - first, 0) : stop - first]]

    return from_runs


def order_of(format: Format, shuffle: Shuffle, seed: int, part: int | None = None) -> Order:
    """`part` is the dataset's place in a mixture, where each has an order of its own."""
    count, seed = format.summary.samples, seed if part is None else derive_seed("part", seed, part)
    if not shuffle:
        return lambda epoch, positions: list(positions)
    if shuffle == "block" or (shuffle is True and not format.random_access):
        return _in_runs(_BlockOrder(*format.blocks(), count, seed), count)
    return _in_runs(lambda epoch, positions: shuffled(positions, count, seed, epoch), count)
