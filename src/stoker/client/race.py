"""Calls to nodes that are under way together, watched for those that are late."""

import math
import time
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from stoker.client.hedging import Hedging
from stoker.client.nodes import Nodes
from stoker.transport.service import Call


class Heat(Struct, eq=False):
    """Calls that were started together, and are judged alike."""

    calls: Mapping[bytes, Call[Any]]
    size: int
    late_seconds: float
    overdue_seconds: float
    late: set[bytes] = set()  # the nodes that were seen to be, while there was still no answer

    def has_few_late(self) -> bool:
        """If most are late, the cause is this host or its link, and no node is to blame."""
        return len(self.late) <= max(1, len(self.calls) // 2)


class Race:
    """Without `hedging`, no call is ever late."""

    def __init__(self, nodes: Nodes, hedging: Hedging | None, patience_seconds: float) -> None:
        self.running: dict[Call[Any], tuple[bytes, Heat]] = {}
        self._nodes = nodes
        self._hedging = hedging
        self._flight = nodes.flight(patience_seconds)
        self._heats: list[Heat] = []
        self._unsendable: list[Call[Any]] = []

    def close(self) -> None:
        """Abandon the calls that have not ended, and learn from them all."""
        self._flight.abandon()
        if hedging := self._hedging:
            now = time.monotonic()
            for heat in self._heats:
                for node, call in heat.calls.items():
                    self._learn(hedging, heat, node, call, now)

    def start(self, calls: Mapping[bytes, Call[Any]], size: int) -> None:
        self._nodes.address(calls)
        for call in calls.values():
            if call.error:
                self._unsendable.append(call)
            else:
                self._flight.start(call)
        # Only now, while the nodes are at work.
        delays = self._hedging.delays(size) if self._hedging else (math.inf, math.inf)
        self._heats.append(heat := Heat(calls, size, *delays))
        for node, call in calls.items():
            self.running[call] = node, heat

    def wait(self) -> tuple[list[Call[Any]], float]:
        """Until some calls have ended, or one may have become late or overdue. Returns the former, and the time.

        That time is from before the last look at the sockets, so a pause of our own makes no node late.
        """
        now = time.monotonic()
        until = self._next_limit(now) if self._hedging else math.inf
        ended, self._unsendable = self._unsendable or self._flight.wait(until), []
        for call in ended:
            node, _ = self.running.pop(call)
            if call.error:
                self._nodes.note(node, call)
        if not ended:
            now = until
            for call, (node, heat) in self.running.items():
                if self.has_taken(call, heat.late_seconds, now):
                    heat.late.add(node)
        return ended, now

    def has_taken(self, call: Call[Any], seconds: float, now: float) -> bool:
        """Time spent waiting for a turn does not count: hedging would get round a rate, and add to a queue."""
        return not call.busy and now >= call.started + seconds

    def _next_limit(self, now: float) -> float:
        until = math.inf
        for call, (node, heat) in self.running.items():
            if call.busy:
                limit = now + max(heat.late_seconds, 0.02)
            elif node not in heat.late:
                limit = call.started + heat.late_seconds
            else:  # then once it is overdue, and each time that long again has passed
                limit = now + heat.overdue_seconds - (now - call.started) % heat.overdue_seconds + 1e-6
            until = min(until, limit)
        return until

    def _learn(self, hedging: Hedging, heat: Heat, node: bytes, call: Call[Any], now: float) -> None:
        if call.error:
            return
        if call not in self.running:
            hedging.record(node, heat.size, call.seconds)
            if node not in heat.late:
                hedging.on_time(node)
        if node in heat.late and heat.has_few_late():
            hedging.late(node, self._nodes.count, now)
