"""How epochs are cut into steps, and each step among ranks and micro-batches.

Steps count from 0, through all epochs and all changes of the batch size, and skipped ones keep their numbers.
"""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from stoker.errors import InvalidInput

Count = Annotated[int, Meta(ge=0)]


class Era(Struct, frozen=True):
    """From this step and place on, a run has this global batch size."""

    size: Annotated[int, Meta(ge=1)]
    drop_last: bool
    step: Count = 0
    epoch: Count = 0
    position: Count = 0
    earlier: Count = 0


class Place(NamedTuple):
    epoch: int
    positions: range
    earlier: int  # how many samples the epochs before this one had, without those that they dropped


class Slot(NamedTuple):
    """One batch of one rank."""

    place: Place
    step: int
    ends_step: bool


@dataclass(frozen=True)
class Schedule:
    count: int
    eras: tuple[Era, ...]
    skips: tuple[tuple[int, int], ...] = ()  # sorted ranges of steps
    micro_batch_size: int | None = None
    rank: int = 0
    ranks: int = 1

    def __post_init__(self) -> None:
        era = self.eras[-1]
        if not 0 <= self.rank < self.ranks:
            raise InvalidInput(f"dp_rank must be from 0 to {self.ranks - 1}, not {self.rank!r}")
        if era.size % (unit := self.ranks * (self.micro_batch_size or 1)):
            raise InvalidInput(
                f"global_batch_size {era.size} cannot be split evenly; "
                f"make it a multiple of {unit}, the number of ranks times any micro_batch_size"
            )
        if era.drop_last and self.count < era.size:
            raise InvalidInput(
                f"{self.count:,} samples do not fill one batch of {era.size:,}; "
                "lower global_batch_size, or pass drop_last=False"
            )

    def __len__(self) -> int:
        era = self.eras[-1]
        whole, rest = divmod(self.count, era.size)
        return whole * self._turns(era.size) + (0 if era.drop_last else self._turns(rest))

    def place(self, step: int) -> Place:
        """Of a step's global batch."""
        era = next(era for era in reversed(self.eras) if era.step <= step)

        def used(count: int) -> int:
            return count - count % era.size * era.drop_last

        epoch, position, earlier = era.epoch, era.position + (step - era.step) * era.size, era.earlier
        if position >= (end := era.position + used(self.count - era.position)):
            later_steps = step - era.step + (era.position - end) // era.size
            epochs, steps = divmod(later_steps, -(-used(self.count) // era.size))
            epoch, position, earlier = epoch + 1 + epochs, steps * era.size, earlier + end + epochs * used(self.count)
        return Place(epoch, range(position, min(position + era.size, self.count)), earlier)

    def step_from(self, epoch: int, position: int) -> int:
        """The first that does not start before this place."""
        steps = range(self.eras[-1].step + (epoch + 1) * (self.count // self.eras[-1].size + 1))
        return bisect.bisect_left(
            steps, (epoch, position), key=lambda step: ((at := self.place(step)).epoch, at.positions.start)
        )

    def covering(self, before: "Schedule", start: int, stop: int) -> tuple[int, int]:
        """The steps that have the samples which these had under another batch size."""
        if self.eras == before.eras or stop <= max(start, self.eras[-1].step):
            return start, stop
        first, last = before.place(start), before.place(stop - 1)
        start = self.step_from(first.epoch, first.positions.start + 1) - 1
        return start, self.step_from(last.epoch, last.positions.stop)

    def unskipped(self, step: int) -> int:
        for start, stop in self.skips:
            if start <= step < stop:
                step = stop
        return step

    def slots(self, step: int, epoch: int) -> Iterator[Slot]:
        """This rank's batches from a step to the end of an epoch. All ranks get as many, so a last may be empty."""
        while (place := self.place(step := self.unskipped(step))).epoch == epoch:
            size = len(place.positions)
            share = place.positions[-(-size * self.rank // self.ranks) : -(-size * (self.rank + 1) // self.ranks)]
            for turn in range(turns := self._turns(size)):
                positions = share[turn * self._micro : (turn + 1) * self._micro]
                yield Slot(place._replace(positions=positions), step, turn == turns - 1)
            step += 1

    @property
    def _micro(self) -> int:
        return self.micro_batch_size or self.eras[-1].size // self.ranks

    def _turns(self, size: int) -> int:
        return -(-size // (self.ranks * self._micro))


def resumed(count: int, saved: tuple[Era, ...], epoch: int, position: int, now: Era) -> tuple[tuple[Era, ...], int]:
    """The eras of a run that goes on from a place with the batch size of `now`, and its next step."""
    before = Schedule(count, saved)
    place = before.place(step := before.step_from(epoch, position))
    same = (saved[-1].size, saved[-1].drop_last) == (now.size, now.drop_last) and step >= saved[-1].step
    if same and (place.epoch, place.positions.start) == (epoch, position):
        return saved, step
    new = Era(now.size, now.drop_last, step, epoch, position, place.earlier)
    return (*(era for era in saved if era.step < step), new), step
