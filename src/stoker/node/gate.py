"""Has the threads of a node's server wait for the turns that `Shares` gives out."""

import threading
import time
from collections.abc import Callable, Mapping
from functools import partial

from stoker.format.tokens import Claims, Right
from stoker.format.traffic import Rule, TrafficClass
from stoker.node.shares import Shares, Ticket
from stoker.transport.service import NOTICE_SECONDS, Leave


class SharesGate:
    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._lock = threading.Lock()
        self._waiting: dict[Ticket, threading.Event] = {}

    def configure(self, rules: Mapping[bytes, Rule]) -> None:
        with self._lock:
            self._shares.configure(rules)
            self._admit()

    def enter(self, claims: Claims, size: int, writing: bool, on_busy: Callable[[], None]) -> Leave | None:
        traffic: TrafficClass = "checkpoint" if writing else "training"
        owners: tuple[bytes, ...] = claims.access_key.encode(), claims.bucket
        if claims.right is Right.KEEP:  # no rule for a bucket may slow its repair
            traffic, owners = "background", ()
        if self._shares.passes(traffic, owners, size, time.monotonic()):
            return None
        with self._lock:
            ticket = self._shares.arrive(traffic, owners, size)
            self._waiting[ticket] = admitted = threading.Event()
            self._admit()
        try:
            while not admitted.is_set():
                on_busy()
                now = time.monotonic()
                if not admitted.wait(min(self._shares.due(ticket, now) - now, NOTICE_SECONDS)):
                    with self._lock:
                        self._admit()
        except BaseException:
            self._leave(ticket)
            raise
        return partial(self._leave, ticket)

    def _leave(self, ticket: Ticket) -> None:
        with self._lock:
            self._waiting.pop(ticket, None)
            self._shares.leave(ticket)
            self._admit()

    def _admit(self) -> None:
        for ticket in self._shares.admit(time.monotonic()):
            self._waiting.pop(ticket).set()
