"""Which path a slice takes, how much may be in flight on it, and when its silence is too long. No I/O."""

import math
from collections.abc import Sequence

SLICE_BYTES = 128 * 1024  # with 64 KiB, two cores could not write at 4 Gbit/s
PROBE_SECONDS = 0.25
SILENCE_SECONDS = 0.02

_LARGEST_SLICE_BYTES = 2**20
_SLICE_SECONDS = 0.001  # on a fast path a slice grows to last this long, or the interpreter could not keep up
_WINDOW_SECONDS = 0.005  # of slices that may queue on a path, beyond two round trips
_FIRST_PACE = 4e-8  # one slice in a window, until more is known
_WEIGHT = 1 / 8  # of the latest slice, in an average
_OUTLIER = 4  # a slice counts as at most this many times slower than expected: the pause may have been ours


class Distance:
    """The least round trip to a host. Its routes share it, since one that starts in a queue never sees it."""

    seconds = math.inf

    def note(self, seconds: float) -> None:
        self.seconds = min(self.seconds, seconds)


class Route:
    """What is known of one path to one service."""

    def __init__(self, path: tuple[str, str], distance: Distance) -> None:
        self.path = path
        self.distance = distance
        self.load = 0  # bytes in flight
        self.pace = _FIRST_PACE  # seconds a byte
        self.denied = False
        self.retired = False
        self.probed = -math.inf
        self._latency = 0.0
        self._delivered = -math.inf  # when the latest slice was

    def finish(self, size: int) -> float:
        """In how many seconds one more slice would be through."""
        return (self.load + size) * self.pace

    def has_room(self) -> bool:
        return self.load * self.pace < _WINDOW_SECONDS + (2 * self.distance.seconds if self._latency else 0)

    def is_stale(self, now: float) -> bool:
        return not self.load and now - self._delivered > PROBE_SECONDS

    @property
    def slice_bytes(self) -> int:
        return max(1, min(int(_SLICE_SECONDS / self.pace), _LARGEST_SLICE_BYTES) // SLICE_BYTES) * SLICE_BYTES

    @property
    def silence_seconds(self) -> float:
        """After which a lane has missed its deadline."""
        return max(SILENCE_SECONDS, 2 * self._latency)

    def delivered(self, load: int, sent: float, now: float) -> None:
        """A slice has come through, that made this much `load` when it was sent.

        Its time is spread over all of that. The gaps between answers would mislead, since they are read in bursts.
        """
        pace = (now - sent) / load
        weight = 1 / 2 if pace < self.pace and sent - self._delivered > PROBE_SECONDS else _WEIGHT  # it was stale
        self.pace += weight * (min(pace, _OUTLIER * self.pace) - self.pace)
        self._latency += _WEIGHT * (min(now - sent, self.silence_seconds) - self._latency)
        self.distance.note(now - sent)
        self._delivered = max(now, self._delivered)


def usable(routes: Sequence[Route]) -> Sequence[Route]:
    """Retiring is only ever a preference."""
    return [route for route in routes if not route.retired] or routes


def soonest(routes: Sequence[Route], size: int = SLICE_BYTES) -> Route:
    return min(routes, key=lambda route: route.finish(size))


def for_slice(routes: Sequence[Route], remaining_bytes: int, now: float) -> Route | None:
    """The route for the next slice of a transfer, or None if that is better kept back for now.

    A slow route takes a slice only if it will be through before the rest of the transfer is, or to be measured again.
    """
    open_routes = [route for route in routes if route.has_room()]
    if not open_routes:
        return None
    if stale := [route for route in open_routes if route.is_stale(now)]:
        return stale[0]
    best = soonest(open_routes)
    rest_seconds = (remaining_bytes + sum(route.load for route in routes)) / sum(1 / route.pace for route in routes)
    return best if best.finish(SLICE_BYTES) <= max(rest_seconds, soonest(routes).finish(SLICE_BYTES)) else None


def for_message(routes: Sequence[Route], size: int, turn: int) -> Route:
    """The route for what is not sliced. Those that are nearly as good as the best take turns."""
    size = max(size, SLICE_BYTES)
    limit = 2 * soonest(routes, size).finish(size)
    good = [route for route in routes if route.finish(size) <= limit] or routes
    return good[turn % len(good)]
