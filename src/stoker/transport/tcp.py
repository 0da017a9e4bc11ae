"""Calls across sockets: many at once, non-blocking, polled in the calling thread."""

import math
import select
import time
from collections.abc import Sequence
from typing import Any

from stoker.errors import StokerError, Unavailable
from stoker.metrics import Counters
from stoker.transport.exchange import Direct, Exchange, Ready
from stoker.transport.lane import Lanes
from stoker.transport.paths import Paths
from stoker.transport.service import Call
from stoker.transport.spray import Spray

COUNTERS = ["busy_replies", "lanes_retired", "slices_resent", "slowest_slice_us"]

_PATIENCES_PER_CALL = 20  # a service that trickles, or stays busy, cannot hold a call for ever
_BUSY_SECONDS = 2.0  # the least patience with a service that has said it is busy, and will say so again


class Silent(Unavailable):
    """The service took the connection, or seemed to, and then said nothing."""


class _Flight:
    def __init__(self, pool: Lanes, paths: Paths, patience_seconds: float, counters: Counters) -> None:
        self._pool, self._paths = pool, paths
        self._patience = patience_seconds
        self._counters = counters
        self._exchanges: list[Exchange] = []
        self._ended: list[Call[Any]] = []

    def start(self, call: Call[Any]) -> None:
        now = time.monotonic()
        exchange: Exchange
        if "," in call.address:
            exchange = Spray(call, self._paths, self._counters, now)
        else:
            exchange = Direct(call, self._pool, self._counters, now)
        self._exchanges.append(exchange)
        try:
            exchange.begin(now)
        except (OSError, StokerError) as error:
            self._end(exchange, exchange.error_of(error), now)

    def wait(self, until: float = math.inf) -> list[Call[Any]]:
        while self._exchanges and not self._ended:
            poll, wake = select.poll(), until
            for exchange in self._exchanges:
                wake = min(wake, exchange.wake, exchange.heard + self._patience_with(exchange))
                for lane in exchange.lanes:
                    poll.register(lane.fd, lane.events)
            # Lateness is judged as of before this look, and so never by a pause of our own.
            before = time.monotonic()
            found = dict(poll.poll(max(wake - before, 0) * 1000))
            now = time.monotonic() if found else max(before, wake)
            for exchange in self._exchanges.copy():
                ready = [(lane, found[lane.fd]) for lane in exchange.lanes if lane.fd in found]
                self._advance(exchange, ready, now)
            if (before if found else now) >= until:
                break
        ended, self._ended = self._ended, []
        return ended

    def abandon(self) -> None:
        while self._exchanges:
            self._exchanges.pop().close()
        self._ended = []

    def _patience_with(self, exchange: Exchange) -> float:
        return max(self._patience, _BUSY_SECONDS) if exchange.call.busy else self._patience

    def _advance(self, exchange: Exchange, ready: Ready, now: float) -> None:
        call, error = exchange.call, None
        if ready:
            exchange.heard = now
        if ready or now >= exchange.wake:
            try:
                exchange.advance(ready, now)
            except (OSError, StokerError) as raised:
                error = exchange.error_of(raised)
        if exchange.ended or error:
            self._end(exchange, error, now)
        elif now >= exchange.heard + self._patience_with(exchange):
            self._end(exchange, Silent(f"{call.address} did not answer for {self._patience:.3g} s"), now)
        elif (seconds := now - exchange.began) > self._patience * _PATIENCES_PER_CALL:
            busy = f"{call.address} was busy for {seconds:.3g} s; see `stoker traffic ls`, or raise timeout_seconds"
            self._end(exchange, Unavailable(busy) if call.busy else Silent(f"{call.address} took {seconds:.3g} s"), now)

    def _end(self, exchange: Exchange, error: StokerError | None, now: float) -> None:
        call = exchange.call
        exchange.close()
        self._exchanges.remove(exchange)
        call.error, call.seconds = error or call.error, now - call.started
        self._ended.append(call)


class TcpTransport:
    def __init__(self, sources: Sequence[str] = ()) -> None:
        self._pool = Lanes()
        self._paths = Paths(sources)

    def flight(self, patience_seconds: float, counters: Counters) -> _Flight:
        return _Flight(self._pool, self._paths, patience_seconds, counters)

    def deny(self, networks: Sequence[str]) -> None:
        self._paths.deny(networks)

    def close(self) -> None:
        self._paths.close()
        self._pool.close()

    def __del__(self) -> None:
        self.close()
