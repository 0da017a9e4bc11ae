from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from stoker.datasets.order import shuffled
from stoker.datasets.schedule import Schedule


@given(st.integers(1, 3000), st.integers(), st.integers(0, 5))
def test_a_shuffle_is_a_permutation(count, seed, epoch):
    assert sorted(shuffled(range(count), count, seed, epoch)) == list(range(count))


def test_the_order_never_changes_because_saved_runs_depend_on_it():
    assert shuffled(range(10), 10, 0, 0) == [5, 9, 8, 6, 7, 0, 4, 1, 2, 3]
    assert shuffled(range(10**12 - 2, 10**12), 10**12, 7, 3) == [779819593049, 81211764344]


def test_every_sample_is_as_likely_in_every_place():
    counts = Counter(pair for epoch in range(2000) for pair in enumerate(shuffled(range(5), 5, 0, epoch)))
    assert len(counts) == 25 and all(330 < count < 470 for count in counts.values())


@given(st.integers(1, 100), st.integers(1, 4), st.integers(1, 3), st.integers(1, 3))
def test_ranks_get_as_many_batches_and_each_sample_once(count, ranks, micro, turns):
    schedules = [Schedule(count, ranks * micro * turns, micro, False, rank, ranks) for rank in range(ranks)]
    slots = [list(schedule.slots(0, 0)) for schedule in schedules]
    assert {len(own) for own in slots} == {len(schedules[0])}
    assert len({tuple(slot.consumed for slot in own) for own in slots}) == 1
    assert sorted(n for own in slots for slot in own for n in slot.positions) == list(range(count))
