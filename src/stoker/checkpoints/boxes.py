"""Boxes: the rectangular parts of a tensor that ranks hold and want. All bytes are in C order."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self


class Box(NamedTuple):
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Self:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Box") -> "Box | None":
        starts = tuple(map(max, self.offset, other.offset))
        shape = tuple(min(a, b) - start for a, b, start in zip(self._ends(), other._ends(), starts, strict=True))
        return Box(starts, shape) if all(size > 0 for size in shape) else None

    def strides(self) -> list[int]:
        return [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]

    def span(self, inner: "Box") -> tuple[int, int]:
        """The number here of the first element of a box within this one, and how many it takes to pass its last."""
        strides = self.strides()
        first = sum((at - start) * n for at, start, n in zip(inner.offset, self.offset, strides, strict=True))
        return first, 1 + sum((size - 1) * n for size, n in zip(inner.shape, strides, strict=True))

    def slices(self, inner: "Box") -> tuple[slice, ...]:
        """The index that takes a box within this one out of an array."""
        return tuple(slice(at - start, at - start + size) for start, at, size in zip(self.offset, *inner, strict=True))

    def along(self, axis: int, step: int) -> Iterator["Box"]:
        for at in range(0, self.shape[axis], step):
            offset, shape = list(self.offset), list(self.shape)
            offset[axis], shape[axis] = offset[axis] + at, min(step, shape[axis] - at)
            yield Box(tuple(offset), tuple(shape))

    def slabs(self, elements: int) -> Iterator["Box"]:
        """This box, in order, as boxes of at most so many elements."""
        if self.elements <= elements:
            yield from [self] if self.elements else []
            return
        axis = self.first_long_axis()
        for part in self.along(axis, max(1, elements // self.strides()[axis])):
            yield from part.slabs(elements)

    def first_long_axis(self) -> int:
        return next(axis for axis, size in enumerate(self.shape) if size > 1)

    def is_tiled_by(self, boxes: Sequence["Box"]) -> bool:
        """Whether each element is in exactly one of the boxes. If so, their signed corners cancel against ours."""
        boxes = [box for box in boxes if box.elements]
        if not boxes or any(len(box.shape) != len(self.shape) for box in boxes):
            return not (boxes or self.elements)
        cut = [
            axis
            for axis, extent in enumerate(zip(*self, strict=True))
            if any((box.offset[axis], box.shape[axis]) != extent for box in boxes)
        ]
        corners: Counter[tuple[int, ...]] = Counter()
        for sign, box in [(-1, self), *((1, box) for box in boxes)]:
            for far in itertools.product((0, 1), repeat=len(cut)):
                corner = tuple(box.offset[axis] + end * box.shape[axis] for axis, end in zip(cut, far, strict=True))
                corners[corner] += sign * (-1) ** sum(far)
        return not any(corners.values())

    def _ends(self) -> tuple[int, ...]:
        return tuple(start + size for start, size in zip(*self, strict=True))
