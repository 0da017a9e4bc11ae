"""Replays a trace against a model of a cache, in simulated time.

The cache starts empty, never evicts, and holds pieces of 64 KiB. All of a trace's processes share it, and one link to
where the data is, 50 ms away at 10 Gbit/s. A read is a miss unless all its pieces have arrived when it is made, so a
prefetch that is still on its way does not count. A reader waits for its misses, and then spends 100 us on each read
and 5 ns on each byte. A listing takes 50 ms too.
"""

import bisect
import heapq
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.prefetcher.traces import Call, Trace
from stoker.client.learning.history import Run
from stoker.client.learning.keys import LISTING_KEYS
from stoker.client.learning.predictor import Predictor

PIECE_BYTES = 64 * 2**10
LATENCY_SECONDS, LINK_BYTES_PER_SECOND = 0.05, 1.25e9
READ_SECONDS, BYTE_SECONDS = 100e-6, 5e-9

Piece = tuple[str, int]


class Outcome(NamedTuple):
    reads: int
    misses: int
    read_bytes: int
    wasted_bytes: int  # of pieces that were prefetched and that no process ever read
    runs: list[bytes]  # what the next run is told of this one


class Cache:
    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes = sizes
        self.arrivals: dict[Piece, float] = {}
        self.unread: dict[Piece, int] = {}
        self.misses = 0
        self._link_free = 0.0

    def pieces(self, key: str, start: int, stop: int) -> Iterator[tuple[Piece, int]]:
        size = self.sizes.get(key, 0)
        if start < (stop := min(stop, size)):
            for number in range(start // PIECE_BYTES, (stop - 1) // PIECE_BYTES + 1):
                yield (key, number), min(PIECE_BYTES, size - number * PIECE_BYTES)

    def fetch(self, piece: Piece, size: int, now: float) -> float:
        if piece not in self.arrivals:
            self._link_free = max(self._link_free, now) + size / LINK_BYTES_PER_SECOND
            self.arrivals[piece] = self._link_free + LATENCY_SECONDS
        return self.arrivals[piece]

    def read(self, call: Call, now: float) -> float:
        """Returns when the call ends. Of its reads that need one piece, only the first can be a miss."""
        ends, seen = now, set()
        for key, start, stop, _ in call:
            arrives = now
            for piece, size in self.pieces(key, start, stop):
                if piece not in seen:
                    seen.add(piece)
                    self.unread.pop(piece, None)
                    arrives = max(arrives, self.fetch(piece, size, now))
            self.misses += arrives > now
            ends = max(ends, arrives)
        return ends

    def prefetch(self, key: str, start: int, stop: int, now: float) -> None:
        for piece, size in self.pieces(key, start, stop):
            if piece not in self.arrivals:
                self.fetch(piece, size, now)
                self.unread[piece] = size


def _process(calls: list[Call], cache: Cache, predictor: Predictor | None) -> Iterator[float]:
    """Yields the time of each call before making it."""
    now, keys, listings = 0.0, sorted(cache.sizes), []
    for call in calls:
        yield now
        ends = cache.read(call, now)
        if predictor:
            while listings and listings[0][0] <= now:
                at = bisect.bisect_right(keys, after := listings.pop(0)[1])
                page = [(key, cache.sizes[key]) for key in keys[at : at + LISTING_KEYS]]
                predictor.listed(after, page, at + LISTING_KEYS < len(keys))
            for read in call:
                predictor.observe(*read)
            for guess in predictor.take():
                cache.prefetch(*guess, now)
            if (after := predictor.take_listing()) is not None:
                listings.append((now + LATENCY_SECONDS, after))
        now = ends + sum(READ_SECONDS + (stop - start) * BYTE_SECONDS for _, start, stop, _ in call)


def replay(trace: Trace, sizes: dict[str, int], earlier: list[bytes] | None) -> Outcome:
    """With no prefetcher if `earlier` is None."""
    cache, predictors = Cache(sizes), [None if earlier is None else Predictor() for _ in trace]
    for predictor in filter(None, predictors):
        for data in earlier:
            predictor.history.recall(Run.decode(data))
    for _ in heapq.merge(*(_process(calls, cache, one) for calls, one in zip(trace, predictors, strict=True))):
        pass
    lengths = [stop - start for calls in trace for call in calls for _, start, stop, _ in call if stop > start]
    runs = [predictor.history.run.encode() for predictor in filter(None, predictors)]
    return Outcome(len(lengths), cache.misses, sum(lengths), sum(cache.unread.values()), runs)
