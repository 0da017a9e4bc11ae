"""When a node is late, whether that is worth a hedge, and which nodes are laggards. No I/O.

A call is late when it has taken twice as long as all but the slowest few recent calls of its size, on the median node.
A node that is late twice running is a laggard, and is not asked for a while. The first read after that is its probe.
Threads share this without a lock, since a lost update costs no more than a hedge.
"""

import statistics
from collections import deque

_SAMPLES = 32  # for each node and size
_UNKNOWN_SECONDS, _UNKNOWN_RATE = 0.1, 20e6  # what is allowed before anything has been learnt
_OVERDUE = 8  # times the delay, after which a node has failed
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 0.05, 1.0
_BUDGET = 0.1
_FIRST_EARNED_BYTES = 2.0**22  # so that a new client can afford a few small hedges
_MEMORY = 0.995  # so that the budget is a share of the last few hundred reads

NO_NODES: frozenset[bytes] = frozenset()


def few(nodes: int) -> int:
    """If more of a store's nodes than this are slow, it is overloaded, and going around them only adds load."""
    return max(1, nodes // 3)


class _Recent:
    """The latencies of calls of about one size."""

    def __init__(self) -> None:
        self.tail_seconds = 0.0
        self._by_node: dict[bytes, deque[float]] = {}
        self._count = 0

    def add(self, node: bytes, seconds: float) -> None:
        if node not in self._by_node:
            self._by_node[node] = deque(maxlen=_SAMPLES)
        self._by_node[node].append(seconds)
        self._count += 1
        if self._count <= _SAMPLES or self._count % max(_SAMPLES, 4 * len(self._by_node)) == 0:
            samples = [sorted(each.copy()) for each in self._by_node.copy().values() if each]
            self.tail_seconds = statistics.median_low(each[len(each) * 15 // 16 - (len(each) > 16)] for each in samples)


class Hedging:
    def __init__(self, least_delay_seconds: float, least_overdue_seconds: float) -> None:
        self._least_delay, self._least_overdue = least_delay_seconds, least_overdue_seconds
        self._recent: dict[int, _Recent] = {}  # by the bits in the size
        self._strikes: dict[bytes, int] = {}
        self._resting: dict[bytes, float] = {}  # until when
        self._earned, self._spent = _FIRST_EARNED_BYTES, 0.0

    def delays(self, size: int) -> tuple[float, float]:
        """After how long one of the calls that move `size` bytes together is late, and is overdue."""
        bits = size.bit_length()
        if recent := self._recent.get(bits):
            delay = 2 * recent.tail_seconds
        elif known := self._recent.copy():
            nearest = min(known, key=lambda other: abs(other - bits))
            delay = 2 * known[nearest].tail_seconds * 2 ** max(0, bits - nearest)
            delay = min(delay, max(2 * known[nearest].tail_seconds, _UNKNOWN_SECONDS + size / _UNKNOWN_RATE))
        else:
            delay = _UNKNOWN_SECONDS + size / _UNKNOWN_RATE
        delay = max(delay, self._least_delay)
        return delay, max(_OVERDUE * delay, self._least_overdue)

    def record(self, node: bytes, size: int, seconds: float) -> None:
        if recent := self._recent.get(bits := size.bit_length()):
            recent.add(node, seconds)
        else:
            (recent := _Recent()).add(node, seconds)
            self._recent[bits] = recent

    def on_time(self, node: bytes) -> None:
        if self._strikes:
            self._strikes.pop(node, None)
            self._resting.pop(node, None)

    def late(self, node: bytes, nodes: int, now: float) -> None:
        resting = self.laggards(now)
        if node not in resting:
            strikes = self._strikes[node] = min(self._strikes.get(node, 0) + 1, 16)
            if strikes >= 2 and len(resting) < few(nodes):
                self._resting[node] = now + min(_FIRST_REST_SECONDS * 2 ** (strikes - 2), _LONGEST_REST_SECONDS)

    def laggards(self, now: float) -> frozenset[bytes]:
        if not self._resting:
            return NO_NODES
        return frozenset(node for node, until in self._resting.copy().items() if until > now)

    def earn(self, size: int) -> None:
        self._earned, self._spent = self._earned * _MEMORY + size, self._spent * _MEMORY

    def spend(self, size: int) -> None:
        self._spent += size

    def affords(self, node: bytes, nodes: int) -> bool:
        """One of the few that were late last time may always be hedged, or no laggard could be found or probed."""
        return self._spent <= _BUDGET * self._earned or (node in self._strikes and len(self._strikes) <= few(nodes) + 1)
