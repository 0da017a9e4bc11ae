"""The choice of a path for each slice, on a simulated clock and simulated links."""

import heapq
import itertools

import pytest

from stoker.transport.routes import (
    SILENCE_SECONDS,
    SLICE_BYTES,
    Distance,
    Route,
    for_message,
    for_slice,
    soonest,
    usable,
)

GBIT = 125e6


class Network:
    def __init__(self, rates, round_trip=0.0002):
        self.routes = [Route(("", str(number)), Distance()) for number in range(len(rates))]
        self.rates = dict(zip(self.routes, rates, strict=True))
        self.now, self.round_trip = 0.0, round_trip
        self._free = dict.fromkeys(self.routes, 0.0)

    def transfer(self, size):
        """Returns the share of the links' summed rate that it reached."""
        began, remaining, flying, order = self.now, size, [], itertools.count()
        self.slowest, self.carried = 0, dict.fromkeys(self.routes, 0)
        while remaining or flying:
            while remaining and (
                route := for_slice(self.routes, remaining, self.now) or (None if flying else soonest(self.routes))
            ):
                length = min(route.slice_bytes, remaining)
                remaining, route.load = remaining - length, route.load + length
                self._free[route] = max(self._free[route], self.now) + length / self.rates[route]
                heapq.heappush(
                    flying, (self._free[route] + self.round_trip, next(order), route, length, route.load, self.now)
                )
            self.now, _, route, length, load, sent = heapq.heappop(flying)
            route.load -= length
            route.delivered(load, sent, self.now)
            self.carried[route] += length
            self.slowest = max(self.slowest, self.now - sent)
        return size / (self.now - began) / sum(self.rates.values())


@pytest.mark.parametrize("gbits", [(1, 1, 1, 1), (1, 1, 0.5, 0.25), (1, 0.1, 0.1, 0.1), (100, 100, 25, 25)])
def test_a_transfer_fills_every_path_and_queues_little(gbits):
    network = Network([rate * GBIT for rate in gbits])
    network.transfer(2**26)
    assert network.transfer(2**28) > 0.95 and network.slowest < 2 * SILENCE_SECONDS


def test_the_window_covers_a_long_round_trip():
    network = Network([GBIT] * 4, round_trip=0.05)
    network.transfer(2**28)
    assert network.transfer(2**30) > 0.9
    assert all(route.silence_seconds > network.slowest for route in network.routes)


def test_a_short_transfer_does_not_wait_for_a_slow_path():
    network = Network([GBIT, GBIT, GBIT / 100])
    network.transfer(2**26)
    assert network.transfer(2**20) > 0.85 and not network.carried[network.routes[2]]


def test_a_path_that_has_become_fast_is_found_to_be():
    network = Network([GBIT, GBIT / 50])
    network.transfer(2**26)
    network.rates[network.routes[1]] = GBIT
    shares = [network.transfer(2**20) for _ in range(400)]
    assert shares[0] < 0.6 and shares[-1] > 0.85


def test_slices_grow_on_a_fast_path():
    network = Network([GBIT, 100 * GBIT])
    network.transfer(2**28)
    assert [route.slice_bytes for route in network.routes] == [SLICE_BYTES, 2**20]


def test_messages_take_turns_on_the_good_paths():
    network = Network([GBIT, GBIT, GBIT / 10])
    network.transfer(2**26)
    assert {for_message(network.routes, 4096, turn) for turn in range(6)} == set(network.routes[:2])


def test_retired_paths_are_used_when_there_is_no_other():
    first, second = routes = Network([GBIT] * 2).routes
    first.retired = True
    assert usable(routes) == [second]
    second.retired = True
    assert usable(routes) == routes
