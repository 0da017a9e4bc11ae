"""Calls to nodes that are under way together, watched for those that are late."""

import math
import time
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from stoker.client.hedging import Hedging
from stoker.client.nodes import Nodes
from stoker.transport.service import Call

_QUEUE_SECONDS = 0.25  # that a node may keep a call waiting for room after its peers have ended
_LONE_QUEUE_SECONDS = 2.0  # or if it has no peers
_BUSY_SECONDS = 0.02  # between looks at whether a call's turn has come


class Heat(Struct, eq=False):
    """Calls that were started together, and are judged alike."""

    calls: Mapping[bytes, Call[Any]]
    size: int
    late_seconds: float
    overdue_seconds: float
    late: set[bytes] = set()  # the nodes that were seen to be, while there was still no answer
    latest_end: float = 0.0


class Race:
    """Without `hedging`, no call is ever late."""

    def __init__(self, nodes: Nodes, hedging: Hedging | None, patience_seconds: float, suspects: int = 1) -> None:
        """So many `suspects` can be blamed for being late, however few calls were started with theirs."""
        self._suspects = suspects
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
            node, heat = self.running.pop(call)
            if call.error:
                self._nodes.note(node, call)
            else:
                heat.latest_end = call.started + call.seconds
        if not ended:
            now = until
            for call, (node, heat) in self.running.items():
                if self.has_taken(call, heat.late_seconds, now):
                    heat.late.add(node)
                else:
                    heat.late.discard(node)  # it has since said that it is busy
        return ended, now

    def has_taken(self, call: Call[Any], seconds: float, now: float) -> bool:
        return now >= self._since(call) + seconds

    def has_few_late(self, heat: Heat) -> bool:
        """Of those still running. If most are, the cause is this host or its link, and no node is to blame."""
        late = sum(heat.calls[node] in self.running for node in heat.late)
        return late <= max(len(heat.calls) // 2, self._suspects)

    def _since(self, call: Call[Any]) -> float:
        """When a call's clock starts. A hedge must not get round a rate, nor add to queues that all nodes have.

        But a node whose disk hangs has a queue too, which goes on after the others have answered.
        """
        if not call.busy:
            return call.started
        if call.limited:
            return math.inf
        _, heat = self.running[call]
        if heat.latest_end:
            return heat.latest_end + _QUEUE_SECONDS
        return call.started + _LONE_QUEUE_SECONDS if len(heat.calls) == 1 else math.inf

    def _next_limit(self, now: float) -> float:
        until = math.inf
        for call, (node, heat) in self.running.items():
            since = self._since(call)
            if node not in heat.late or since > now:
                limit = since + heat.late_seconds
            else:  # then once it is overdue, and each time that long again has passed
                limit = now + heat.overdue_seconds - (now - since) % heat.overdue_seconds + 1e-6
            until = min(until, limit, now + max(heat.late_seconds, _BUSY_SECONDS) if call.busy else limit)
        return until

    def _learn(self, hedging: Hedging, heat: Heat, node: bytes, call: Call[Any], now: float) -> None:
        if call.error:
            return
        if call not in self.running:
            hedging.record(node, heat.size, call.seconds)
        if node not in heat.late:
            if call not in self.running:
                hedging.on_time(node)
        elif self.has_few_late(heat) if call in self.running else len(heat.late) <= max(1, len(heat.calls) // 2):
            hedging.late(node, self._nodes.count, now)
