"""Boxes and reads of them, against NumPy's own indexing."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.checkpoints import gather
from stoker.checkpoints.boxes import Box

SHAPES = st.lists(st.integers(1, 6), max_size=4).map(tuple)


@st.composite
def boxes(draw, shape):
    ends = [sorted(draw(st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True))) for size in shape]
    return Box(tuple(start for start, _ in ends), tuple(stop - start for start, stop in ends))


@given(SHAPES, st.data(), st.sampled_from([2, 8, 2**16]), st.sampled_from([16, 2**20]))
def test_any_box_is_filled_from_any_other(shape, data, run_bytes, scratch_bytes):
    held, wanted, whole = data.draw(boxes(shape)), data.draw(boxes(shape)), Box.whole(shape)
    array, expected = np.arange(1, whole.elements + 1, dtype="u2").reshape(shape), np.zeros(shape, "u2")
    expected[whole.slices(held)] = array[whole.slices(held)]
    source, target, fetched = array[whole.slices(held)].tobytes(), bytearray(2 * wanted.elements), []

    def read(ranges):
        for _, start, into in ranges:
            into[:] = source[start : start + len(into)]
            fetched.append(len(into))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gather, "_RUN_BYTES", run_bytes)
        patch.setattr(gather, "_SCRATCH_BYTES", scratch_bytes)
        gather.gather([gather.Need(None, held, wanted, 2, memoryview(target))], read)
    assert target == expected[whole.slices(wanted)].tobytes()
    assert run_bytes > 2 or sum(fetched) == 2 * np.count_nonzero(expected[whole.slices(wanted)])


@given(SHAPES, st.data(), st.integers(1, 40))
def test_tiling_is_what_counting_says(shape, data, elements):
    whole = Box.whole(shape)
    slabs = list(whole.slabs(elements))
    assert whole.is_tiled_by(slabs) and max(slab.elements for slab in slabs) <= elements
    others = slabs[data.draw(st.integers(0, 1)) :] + data.draw(st.lists(boxes(shape), max_size=2))
    counts = np.zeros(shape, int)
    for box in others:
        counts[whole.slices(box)] += 1
    assert whole.is_tiled_by(others) == (counts == 1).all()
