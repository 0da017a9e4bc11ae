"""The decisions about late nodes and about the window, on a simulated clock."""

import heapq
import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from stoker.client.hedging import Hedging
from stoker.client.window import Turns, Window

NODES = [bytes([number]) for number in range(6)]
SIZE = 4096


def reads(latency, count=20_000, hedging=None):
    """Each read's time, and the extra load. `latency(node, now)` is a node's, and a rebuild asks four others."""
    hedging, rng = hedging or Hedging(0.002, 0.05), random.Random(0)
    now, times, extra, asked = 0.0, [], 0, []
    for _ in range(count):
        node = rng.choice(NODES)
        rebuild = max(latency(other, now) for other in [other for other in NODES if other != node][:4])
        hedging.earn(SIZE)
        if node in hedging.laggards(now):
            seconds, extra = rebuild, extra + 3
        else:
            asked.append((now, node))
            seconds, (late, overdue) = latency(node, now), hedging.delays(SIZE)
            hedge_at = late if hedging.affords(node, len(NODES)) else overdue
            if seconds > hedge_at:
                hedging.spend(4 * SIZE)
                extra += 4
            if seconds <= hedge_at + rebuild:
                hedging.record(node, SIZE, seconds)
            hedging.late(node, len(NODES), now) if seconds > late else hedging.on_time(node)
            seconds = min(seconds, hedge_at + rebuild)
        now += seconds
        times.append(seconds)
    return sorted(times), extra / count, asked


def healthy(node, now, rng=random.Random(1)):  # noqa: B008
    return rng.lognormvariate(-8, 0.5)


@pytest.mark.parametrize("scale", [1, 100])
def test_healthy_nodes_are_hardly_ever_hedged_however_slow_they_all_are(scale):
    assert reads(lambda node, now: scale * healthy(node, now))[1] < 0.03


@pytest.mark.parametrize("slowness", [0.1, 1e9])
def test_a_laggard_is_not_felt_and_is_probed_back(slowness):
    times, extra, asked = reads(lambda node, now: healthy(node, now) + slowness * (node == NODES[5] and 1 < now < 5))
    assert times[-1] < 0.005 and 0.1 < extra < 0.5
    probes = [now for now, node in asked if node == NODES[5] and now > 1]
    assert sum(now < 5 for now in probes) < 12 and sum(now < 6.5 for now in probes) > 100


def test_hedges_keep_to_their_budget():
    rng = random.Random(2)
    times, extra, _ = reads(lambda node, now: 0.01 if rng.random() < 0.04 else 0.0003)
    assert 0.05 < extra < 0.15 and times[len(times) * 97 // 100] < 0.01


def test_the_delay_follows_a_store_that_becomes_slow_as_a_whole():
    hedging = Hedging(0.002, 0.05)
    reads(healthy, 2000, hedging)
    assert hedging.delays(SIZE)[0] == 0.002
    _, extra, _ = reads(lambda node, now: 200 * healthy(node, now), 5000, hedging)
    assert extra < 0.1 and hedging.delays(SIZE)[0] > 0.1


def test_sizes_are_judged_apart():
    hedging = Hedging(0.002, 0.05)
    for node in NODES:
        hedging.record(node, SIZE, 0.0001)
        hedging.record(node, 2**24, 0.02)
    assert [hedging.delays(size)[0] for size in (SIZE, 2**24, 2**25)] == [0.002, 0.04, 0.08]


def test_at_most_a_third_of_the_nodes_are_laggards():
    hedging = Hedging(0.002, 0.05)
    for node in NODES * 3:
        hedging.late(node, len(NODES), 0)
    assert len(hedging.laggards(0)) == 2


def burst(writers, round_trip=0.0002, block_seconds=0.01, seconds=60):
    """Writers into one queue. Returns the blocks of each, the share of time that it served, and the last delays."""
    windows, written, order = [Window() for _ in range(writers)], [0] * writers, itertools.count()
    now, free, flying, delays = 0.0, 0.0, [], []
    while now < seconds:
        for number, window in enumerate(windows):
            while window.admits():
                window.begin(now)
                delay = max(free - now, 0)
                free = max(free, now) + block_seconds
                heapq.heappush(flying, (free + round_trip, next(order), number, now, delay))
        now, _, number, began, delay = heapq.heappop(flying)
        windows[number].observe(began, delay + round_trip, round_trip, False, now)
        windows[number].in_flight -= 1
        written[number] += 1
        delays.append(delay)
    return written, sum(written) * block_seconds / seconds, delays[-500:]


@pytest.mark.parametrize("writers", [1, 4, 32])
def test_windows_fill_a_link_fairly_and_keep_its_queue_short(writers):
    written, used, delays = burst(writers)
    assert used > 0.95 and sum(written) ** 2 / (writers * sum(count**2 for count in written)) > 0.9
    assert max(delays) < 0.1 + 0.011 * writers


def test_the_window_grows_to_cover_a_distance():
    assert burst(1, round_trip=0.1)[1] > 0.8


def test_busy_replies_shrink_the_window_once_a_round():
    window = Window()
    window.blocks = 10
    for _ in range(10):
        window.observe(0, 0, 0, True, 1)
    assert window.blocks == 7
    for now in range(2, 20):
        window.observe(now, 0, 0, True, now + 0.5)
    assert window.blocks == 1 and window.admits()


def test_the_window_starts_again_after_a_pause():
    window = Window()
    for now in (0, 0.1, 0.2, 5):
        window.begin(now)
        widest = window.blocks
        window.observe(now, 0, 0, False, now)
        window.in_flight -= 1
    assert widest == 1 < window.blocks


def test_a_turn_is_not_waited_for_by_its_own_thread_nor_for_ever():
    turns = Turns(SimpleNamespace(timeout_seconds=86400, round_trip_seconds=0))
    interrupted = turns.take()
    assert not turns.window.admits()
    turns.take().close()  # as from a signal handler
    interrupted.began -= 86400
    with ThreadPoolExecutor(1) as thread:
        thread.submit(turns.take).result().close()
    interrupted.close()
    assert turns.window.in_flight == 0
