"""Which dataset of a mixture each draw comes from: a pure function of the weights and of the draw's number."""

import itertools
import math
from collections.abc import Iterator, Sequence
from numbers import Real

from stoker.datasets.order import Order, Pick
from stoker.errors import InvalidInput

_WHOLE = 2**40  # saved runs depend on this


def shares_of(weights: Sequence[float], count: int) -> list[int]:
    if len(weights) != count or not all(isinstance(weight, Real) and 0 < weight < math.inf for weight in weights):
        raise InvalidInput(f"a mixture of {count} datasets needs {count} weights above zero, not {weights!r:.80}")
    total = math.fsum(weights)
    return [max(1, round(float(weight) / total * _WHOLE)) for weight in weights]


class Blend:
    def __init__(self, shares: list[int]) -> None:
        self.shares = shares
        self._before = [0, *itertools.accumulate(shares)]

    def _draw(self, number: int) -> tuple[int, int]:
        """Its dataset, and how many draws that has had before. Each halving keeps within half a draw of its share."""
        before, low, high = self._before, 0, len(self.shares)
        while high - low > 1:
            middle = (low + high) // 2
            share, total = before[middle] - before[low], before[high] - before[low]
            earlier, rest = divmod(number * share + total // 2, total)
            low, high, number = (low, middle, earlier) if rest + share >= total else (middle, high, number - earlier)
        return low, number

    def picks(self, orders: Sequence[tuple[Order, int]], first: int, count: int) -> list[Pick]:
        """`orders` has each dataset's order and size."""
        draws = list(map(self._draw, range(first, first + count)))
        starts, stops = dict(reversed(draws)), dict(draws)
        samples = {part: _across_epochs(*orders[part], start, stops[part] + 1) for part, start in starts.items()}
        return [(part, next(samples[part])) for part, _ in draws]


def _across_epochs(order: Order, size: int, start: int, stop: int) -> Iterator[int]:
    for epoch in range(start // size, -(-stop // size)):
        yield from order(epoch, range(max(start - epoch * size, 0), min(stop - epoch * size, size)))
