"""Writing a block to simulated nodes."""

import pytest

from tests.support.world import FAST, NEVER, NODES, World


@pytest.mark.parametrize(
    ("code", "queues"), [("4+2", [7, 1, 1, 1, 1, 1]), ("4+2", [7, 7, 7, 1, 1, 1]), ("1+1", [8] * 6)]
)
def test_a_burst_neither_narrows_a_block_nor_sends_it_twice(monkeypatch, code, queues):
    world = World(monkeypatch)
    world.busy, world.latency = set(range(6)), queues.__getitem__
    layout = world.write(code)
    assert f"{layout.k}+{len(layout.chunks) - layout.k}" == code and world.sent == len(layout.chunks)


@pytest.mark.parametrize(
    ("code", "busy", "k", "seconds"),
    [("2+1", False, 2, 2), ("2+1", True, 2, 2), ("4+2", False, 3, 7), ("4+2", True, 3, 32)],
)
def test_a_node_that_hangs_is_left_even_if_it_says_that_it_is_busy(monkeypatch, code, busy, k, seconds):
    world = World(monkeypatch)
    world.busy, world.latency = {0} if busy else set(), lambda number: FAST if number else NEVER
    layout = world.write(code)
    assert layout.k == k and NODES[0] not in layout.nodes and world.seconds < seconds


def test_a_node_that_keeps_being_slow_comes_to_be_the_spare(monkeypatch):
    world = World(monkeypatch)
    world.latency = lambda number: FAST if number else 0.1
    used = [NODES[0] in world.write("2+1").nodes for _ in range(10)]
    assert used[0] and not any(used[5:])
