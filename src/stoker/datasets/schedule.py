"""How an epoch's positions are cut into steps, and each step among ranks and micro-batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from stoker.errors import InvalidInput


class Skip(NamedTuple):
    """Steps that are left out. They stay the same samples when a run goes on with another batch size."""

    start: int
    stop: int
    global_batch_size: int


class Slot(NamedTuple):
    """One batch of one rank."""

    epoch: int
    positions: range
    step: int
    consumed: int  # the global position that a run has reached once it has taken this batch
    ends_step: bool


@dataclass(frozen=True)
class Schedule:
    count: int
    global_batch_size: int
    micro_batch_size: int | None
    drop_last: bool
    rank: int = 0
    ranks: int = 1
    skips: tuple[Skip, ...] = ()

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.ranks:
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

    def __len__(self) -> int:
        whole, rest = divmod(self.count, self.global_batch_size)
        return whole * self._turns(self.global_batch_size) + (0 if self.drop_last else self._turns(rest))

    def place_of(self, step: int, global_batch_size: int | None = None) -> tuple[int, int]:
        """The epoch and the position at which a step starts. Steps count from 0, through all epochs."""
        size = global_batch_size or self.global_batch_size
        epoch, rest = divmod(step, self._steps(size))
        return epoch, rest * size

    def next_place(self, epoch: int, position: int) -> tuple[int, int]:
        """Where the first step starts that is neither before this place nor skipped."""
        skipped = [(self.place_of(start, size), self.place_of(stop, size)) for start, stop, size in self.skips]
        while True:
            if self.count - position < (self.global_batch_size if self.drop_last else 1):
                epoch, position = epoch + 1, 0
            if not (ends := [stop for start, stop in skipped if start <= (epoch, position) < stop]):
                return epoch, position
            epoch, position = max(ends)

    def slots(self, epoch: int, position: int) -> Iterator[Slot]:
        """This rank's batches for the rest of an epoch. Every rank gets as many, so a last one may be empty."""
        while (place := self.next_place(epoch, position))[0] == epoch:
            position = place[1]
            step = epoch * self._steps(self.global_batch_size) + position // self.global_batch_size
            size = min(self.global_batch_size, self.count - position)
            share = range(
                position - (-size * self.rank // self.ranks), position - (-size * (self.rank + 1) // self.ranks)
            )
            for turn in range(turns := self._turns(size)):
                positions, last = share[turn * self._micro : (turn + 1) * self._micro], turn == turns - 1
                yield Slot(epoch, positions, step, position + size * last, last)
            position += size

    def _steps(self, size: int) -> int:
        return max(1, self.count // size) if self.drop_last else -(-self.count // size)

    @property
    def _micro(self) -> int:
        return self.micro_batch_size or self.global_batch_size // self.ranks

    def _turns(self, size: int) -> int:
        return -(-size // (self.ranks * self._micro))
