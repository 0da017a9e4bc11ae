"""Whose turn it is on a node: weighted shares between classes of traffic, and rates for keys and buckets. No I/O.

A node does not know how fast its disk and its links are, but both serve whatever is under way alike. So what it shares
out is the bytes that may be under way at once. The classes that have been active lately divide that room by weight, and
each may always have one request. Within a class, each pair of a key and a bucket gets an equal number of bytes.
"""

import itertools
import math
from collections import deque
from collections.abc import Mapping, Sequence

from msgspec import Struct

from stoker.format.traffic import WEIGHTS, Rule, TrafficClass
from stoker.transport.wire import SMALL_BYTES

ROOM_BYTES = 64 * 2**20

_ACTIVE_SECONDS = 1.0
_LOOK_SECONDS = 0.1  # for turns that have lapsed, and classes that have gone quiet
_RETURN_SECONDS = 0.02  # for which room is kept between the requests of one that is short of its guarantee
_BURST_SECONDS = 1.0  # of a rate that can be saved up, since a client's reads come to each node in bursts
# A turn that lasts longer stops counting, so that a caller which has stopped does not hold up the rest.
_LAPSE_SECONDS = {"training": 0.5, "checkpoint": 5.0, "background": 5.0}

Owners = tuple[bytes, ...]  # a key and a bucket


class Ticket(Struct, eq=False):
    traffic: TrafficClass
    owners: Owners
    size: int
    serial: int
    admitted: float | None = None
    limited: bool = False  # its flow has been held to a maximum while it waited


class _Account:
    """Two clocks, which run ahead by the time that each request takes at the guaranteed and at the maximum rate."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.owed_from = -math.inf
        self.allowed_from = -math.inf

    def is_owed(self, now: float) -> bool:
        return bool(self.rule.guaranteed) and self.owed_from <= now

    def charge(self, size: int, now: float) -> None:
        if rate := self.rule.guaranteed:  # what it got beyond its guarantee is not held against it for long
            self.owed_from = min(max(self.owed_from, now - _BURST_SECONDS), now + _BURST_SECONDS) + size / rate
        if rate := self.rule.maximum:
            self.allowed_from = max(self.allowed_from, now - _BURST_SECONDS) + size / rate


class _Flow(Struct):
    traffic: TrafficClass
    owners: Owners
    served: float  # bytes, counted from where the others stood when it came
    waiting: deque[Ticket]


class Shares:
    def __init__(self, weights: Mapping[TrafficClass, float] = WEIGHTS, room_bytes: int = ROOM_BYTES) -> None:
        self._weights = weights
        self._room_bytes = room_bytes
        self._accounts: dict[bytes, _Account] = {}
        self._seen = dict.fromkeys(weights, -math.inf)
        self._flows: dict[tuple[TrafficClass, Owners, bool], _Flow] = {}
        self._served = dict.fromkeys(weights, 0.0)
        self._owed_until = -math.inf
        self._serials = itertools.count()
        self._serving: set[Ticket] = set()

    def configure(self, rules: Mapping[bytes, Rule]) -> None:
        known = self._accounts
        self._accounts = {o: known[o] if o in known and known[o].rule == r else _Account(r) for o, r in rules.items()}

    def passes(self, traffic: TrafficClass, owners: Owners, size: int, now: float) -> bool:
        """Whether a request needs no ticket, as a small one with no rule does not. This needs no lock."""
        if size > SMALL_BYTES or (self._accounts and self._accounts_of(owners)):
            return False
        self._seen[traffic] = now
        return True

    def arrive(self, traffic: TrafficClass, owners: Owners, size: int) -> Ticket:
        """`traffic` is the request's class unless a rule gives another. A key's rule comes before a bucket's."""
        traffic = next(filter(None, (account.rule.traffic_class for account in self._accounts_of(owners))), traffic)
        key = traffic, owners, size > SMALL_BYTES  # a small request never waits behind a large one
        if key not in self._flows:
            self._flows[key] = _Flow(traffic, owners, self._served[traffic], deque())
        self._flows[key].waiting.append(ticket := Ticket(traffic, owners, size, next(self._serials)))
        return ticket

    def leave(self, ticket: Ticket, now: float) -> None:
        """It has been served, or has given up waiting."""
        if ticket in self._serving and self._is_owed(ticket.owners, now):
            self._owed_until = now + _RETURN_SECONDS
        self._serving.discard(ticket)
        if ticket.admitted is None:
            for flow in self._flows.values():
                if ticket in flow.waiting:
                    flow.waiting.remove(ticket)

    def admit(self, now: float) -> list[Ticket]:
        """The tickets whose turn has come."""
        self._serving = {t for t in self._serving if now < (t.admitted or 0) + _LAPSE_SECONDS[t.traffic]}
        for ticket in self._serving:
            self._seen[ticket.traffic] = now
        admitted = []
        while flow := self._next(now):
            admitted.append(ticket := flow.waiting.popleft())
            ticket.admitted = self._seen[flow.traffic] = now
            self._served[flow.traffic] = max(self._served[flow.traffic], flow.served)
            flow.served = self._served[flow.traffic] + ticket.size
            for account in self._accounts_of(flow.owners):
                account.charge(ticket.size, now)
            if ticket.size > SMALL_BYTES:
                self._serving.add(ticket)
        for flow in self._flows.values():
            if flow.waiting and self._is_limited(flow.owners, now):
                for ticket in itertools.takewhile(lambda ticket: not ticket.limited, reversed(flow.waiting)):
                    ticket.limited = True
        busy = {ticket.owners for ticket in self._serving}
        self._flows = {key: flow for key, flow in self._flows.items() if flow.waiting or flow.owners in busy}
        return admitted

    def due(self, now: float) -> float:
        """When `admit` should next be called, if nothing arrives or leaves."""
        waiting = [flow for flow in self._flows.values() if flow.waiting]
        accounts = [account for flow in waiting for account in self._accounts_of(flow.owners)]
        times = [time for account in accounts for time in (account.allowed_from, account.owed_from) if time > now]
        return (
            min([*times, now + (_RETURN_SECONDS if now < self._owed_until else _LOOK_SECONDS)]) if waiting else math.inf
        )

    def _next(self, now: float) -> _Flow | None:
        """The least served of its class. Classes compete only under one maximum, and then the oldest request goes."""
        best: dict[TrafficClass, _Flow] = {}
        for flow in self._flows.values():
            if self._may_go(flow, now) and flow.served < best.setdefault(flow.traffic, flow).served:
                best[flow.traffic] = flow
        return min(best.values(), key=lambda flow: flow.waiting[0].serial, default=None)

    def _accounts_of(self, owners: Owners) -> Sequence[_Account]:
        return [account for owner in owners if (account := self._accounts.get(owner))]

    def _is_owed(self, owners: Owners, now: float) -> bool:
        return any(account.is_owed(now) for account in self._accounts_of(owners))

    def _is_limited(self, owners: Owners, now: float) -> bool:
        return any(account.allowed_from > now for account in self._accounts_of(owners))

    def _may_go(self, flow: _Flow, now: float) -> bool:
        if not flow.waiting or self._is_limited(flow.owners, now):
            return False
        if flow.waiting[0].size <= SMALL_BYTES:
            return True
        owed = [ticket for ticket in self._serving if self._accounts and self._is_owed(ticket.owners, now)]
        if self._is_owed(flow.owners, now):
            return sum(ticket.size for ticket in owed) < self._room_bytes
        used = sum(ticket.size for ticket in self._serving if ticket.traffic == flow.traffic and ticket not in owed)
        if not used or owed or now < self._owed_until:  # to go first is not enough: the rest must leave it the disk
            return not used
        active = sum(weight for name, weight in self._weights.items() if now - self._seen[name] < _ACTIVE_SECONDS)
        return used < self._room_bytes * self._weights[flow.traffic] / active
