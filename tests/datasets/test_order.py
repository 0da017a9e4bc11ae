import itertools
from collections import Counter
from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from stoker.datasets.blend import Blend, shares_of
from stoker.datasets.order import _BlockOrder, _in_runs, shuffled
from stoker.datasets.schedule import Era, Schedule, resumed


@given(st.integers(1, 3000), st.integers(), st.integers(0, 5))
def test_a_shuffle_is_a_permutation(count, seed, epoch):
    assert sorted(shuffled(range(count), count, seed, epoch)) == list(range(count))


@given(st.integers(0, 5000), st.integers(0, 5000))
def test_runs_give_what_was_asked_for(start, stop):
    assert _in_runs(lambda epoch, positions: list(positions), 5000)(0, range(start, stop)) == list(range(start, stop))


def test_the_order_never_changes_because_saved_runs_depend_on_it():
    assert shuffled(range(10), 10, 0, 0) == [5, 9, 8, 6, 7, 0, 4, 1, 2, 3]
    assert shuffled(range(10**12 - 2, 10**12), 10**12, 7, 3) == [779819593049, 81211764344]


def test_every_sample_is_as_likely_in_every_place():
    counts = Counter(pair for epoch in range(2000) for pair in enumerate(shuffled(range(5), 5, 0, epoch)))
    assert len(counts) == 25 and all(330 < count < 470 for count in counts.values())


@given(st.integers(1, 100), st.integers(1, 4), st.integers(1, 3), st.integers(1, 3))
def test_ranks_get_as_many_batches_and_each_sample_once(count, ranks, micro, turns):
    schedules = [Schedule(count, (Era(ranks * micro * turns, False),), (), micro, rank, ranks) for rank in range(ranks)]
    slots = [list(schedule.slots(0, 0)) for schedule in schedules]
    assert {len(own) for own in slots} == {len(schedules[0])}
    assert len({tuple((slot.step, slot.ends_step) for slot in own) for own in slots}) == 1
    assert sorted(n for own in slots for slot in own for n in slot.place.positions) == list(range(count))


@given(st.integers(7, 30), st.lists(st.tuples(st.integers(1, 7), st.booleans(), st.integers(0, 12)), min_size=1))
def test_steps_are_where_they_were_whatever_the_batch_size_has_been(count, attempts):
    expected, eras = [], (Era(*attempts[0][:2]),)
    epoch = position = earlier = 0
    for size, drop_last, steps in attempts:
        eras, step = resumed(count, eras, epoch, position, Era(size, drop_last))
        assert step == len(expected)
        for turn in range(steps + 1):
            if count - position < (size if drop_last else 1):
                epoch, position, earlier = epoch + 1, 0, earlier + position
            if turn < steps:
                expected.append((epoch, range(position, position := min(position + size, count)), earlier))
    assert list(map(Schedule(count, eras).place, range(len(expected)))) == expected


def test_nor_do_the_block_order_and_the_blend():
    assert _BlockOrder([0, 3, 4, 8], 2, 10, 0)(1, range(10)) == [3, 0, 2, 1, 6, 4, 8, 7, 9, 5]
    assert [Blend(shares_of([5, 3, 2], 3))._draw(number)[0] for number in range(10)] == [0, 1, 0, 2, 0, 1, 0, 2, 0, 1]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.integers(1, 4), st.integers(1, 7))
def test_a_block_order_is_a_permutation_however_it_is_asked_for(sizes, window, step):
    *starts, count = itertools.accumulate(sizes, initial=0)
    order = _BlockOrder(starts, window, count, 0)
    pieces = [n for at in range(0, count, step) for n in order(2, range(at, min(at + step, count)))]
    assert pieces == order(2, range(count)) and sorted(pieces) == list(range(count))


@given(st.lists(st.floats(0.001, 1000), min_size=1, max_size=8), st.integers(0, 10**15))
def test_a_blend_numbers_each_datasets_draws_in_turn_and_keeps_to_its_share(weights, first):
    blend = Blend(shares_of(weights, len(weights)))
    latest = {}
    for number in range(first, first + 50):
        part, earlier = blend._draw(number)
        assert latest.get(part, earlier - 1) == earlier - 1
        assert abs(earlier - Fraction(number * blend.shares[part], sum(blend.shares))) <= 2
        latest[part] = earlier
