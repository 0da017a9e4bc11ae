"""A node's turns, on a simulated clock, before a simulated disk that serves all that is under way alike."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker.format.tokens import Claims, Right
from stoker.format.traffic import Rule
from stoker.node.gate import SharesGate
from stoker.node.shares import ROOM_BYTES, Shares
from tests.support.stores import eventually

MB, CHUNK = 1e6, 4 * 2**20
DISK_RATE = 400 * MB


def rates(callers, rules=None, seconds=30, step=0.004):
    """MB/s by bucket. Each caller is (class, bucket, requests that it keeps going)."""
    shares, served = Shares({"training": 12, "checkpoint": 3, "background": 1}), Counter()
    shares.configure(rules or {})
    classes = {bucket: traffic for traffic, bucket, _ in callers}
    for traffic, bucket, count in callers:
        for _ in range(count):
            shares.arrive(traffic, (b"key", bucket), CHUNK)
    left = {}
    for tick in range(int(seconds / step)):
        left |= dict.fromkeys(shares.admit(tick * step), CHUNK)
        each = DISK_RATE * step / max(1, len(left))
        for ticket in list(left):
            served[ticket.owners[1]] += min(each, left[ticket])
            left[ticket] -= each
            if left[ticket] <= 0:
                del left[ticket]
                shares.leave(ticket, tick * step)
                shares.arrive(classes[ticket.owners[1]], ticket.owners, CHUNK)
    return {bucket: size / seconds / MB for bucket, size in served.items()}


def about(value):
    return pytest.approx(value, rel=0.12)


def test_busy_classes_share_by_weight():
    got = rates([("training", b"t", 20), ("checkpoint", b"c", 100), ("background", b"b", 100)], seconds=10)
    assert got == {b"t": about(300), b"c": about(75), b"b": about(25)}


def test_a_class_that_is_alone_has_it_all():
    assert rates([("background", b"b", 100)], seconds=10) == {b"b": about(400)}


def test_buckets_of_one_class_get_the_same_however_much_they_ask():
    assert rates([("checkpoint", b"a", 200), ("checkpoint", b"b", 12)], seconds=10) == {
        b"a": about(200),
        b"b": about(200),
    }


def test_a_rule_moves_a_bucket_to_another_class():
    got = rates([("training", b"a", 20), ("training", b"b", 20)], {b"b": Rule("background")}, seconds=10)
    assert got[b"a"] > 6 * got[b"b"]


def test_a_maximum_holds_and_leaves_the_rest_to_others():
    got = rates([("training", b"a", 20), ("checkpoint", b"b", 20)], {b"a": Rule(maximum=40 * MB)})
    assert got == {b"a": about(40), b"b": about(360)}


def test_a_maximum_for_a_key_covers_all_its_buckets():
    got = rates([("training", b"a", 4), ("checkpoint", b"b", 4)], {b"key": Rule(maximum=50 * MB)})
    assert sum(got.values()) == about(50)


@pytest.mark.parametrize("requests", [2, 30])
def test_a_guarantee_holds_against_a_heavier_class(requests):
    callers = [("training", b"a", 40), ("background", b"b", requests)]
    assert rates(callers, seconds=10)[b"b"] < 70
    assert rates(callers, {b"b": Rule(guaranteed=200 * MB)}) == {b"a": about(200), b"b": about(200)}


def test_small_reads_never_wait_and_still_make_writes_give_way():
    shares = Shares()
    for _ in range(100):
        shares.arrive("checkpoint", (b"key", b"b"), CHUNK)
    first = shares.admit(0)
    assert len(first) == ROOM_BYTES // CHUNK
    assert shares.passes("training", (b"key", b"a"), 4096, 0.1)
    for ticket in first:
        shares.leave(ticket, 0.2)
    second = shares.admit(0.2)
    assert len(second) == 2
    assert len(second + shares.admit(2)) == ROOM_BYTES // CHUNK  # the reader has gone


def test_small_reads_count_towards_a_maximum():
    shares = Shares()
    shares.configure({b"a": Rule(maximum=MB)})
    assert not shares.passes("training", (b"key", b"a"), 1000, 0)
    for _ in range(40):
        shares.arrive("training", (b"key", b"a"), 100_000)
    assert len(shares.admit(0)) == about(10) and 0 < shares.due(0) <= 0.1
    assert len(shares.admit(1)) == about(10)


def test_callers_that_stop_or_give_up_hold_nobody_up_for_long():
    shares = Shares(room_bytes=CHUNK)
    stopped, impatient, last = (shares.arrive("training", (b"key", b"a"), CHUNK) for _ in range(3))
    assert shares.admit(0) == [stopped] and shares.admit(0.1) == []
    shares.leave(impatient, 0.1)
    assert shares.admit(1) == [last]


def test_classes_take_turns_under_one_maximum_whatever_they_had_before():
    shares, got = Shares(), Counter()
    for _ in range(1000):
        shares.arrive("training", (b"key", b"other"), CHUNK)
        shares.leave(*shares.admit(0), 0)
    shares.configure({b"a": Rule(maximum=40 * MB)})
    for traffic in ("training", "checkpoint") * 4:
        shares.arrive(traffic, (b"key", b"a"), CHUNK)
    for tick in range(1000):
        for ticket in shares.admit(tick / 100):
            got[ticket.traffic] += 1
            shares.leave(ticket, tick / 100)
            shares.arrive(ticket.traffic, ticket.owners, CHUNK)
    assert got == {"training": about(50), "checkpoint": about(50)}


def test_the_gate_holds_a_thread_to_a_maximum_until_that_is_lifted_and_spares_the_keeper():
    gate, told = SharesGate(Shares()), []
    gate.configure({b"a": Rule(maximum=1)})

    def enter(right):
        gate.enter(Claims(b"", right, 0, "key", b"a"), CHUNK, False, told.append)()

    enter(Right.READ)  # on credit
    with ThreadPoolExecutor(1) as thread:
        held = thread.submit(enter, Right.READ)
        eventually(lambda: told)
        enter(Right.KEEP)
        assert set(told) == {True} and not held.done()
        gate.configure({})
        held.result()


def test_a_wait_for_room_is_not_put_down_to_a_maximum():
    shares = Shares(room_bytes=CHUNK)
    shares.configure({b"a": Rule(maximum=1e12)})
    first, second = (shares.arrive("training", (b"key", b"a"), CHUNK) for _ in range(2))
    assert shares.admit(0) == [first] and not second.limited
