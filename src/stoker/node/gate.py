"""Has the threads of a node's server wait for the turns that `Shares` gives out."""

import math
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
        self._lock = threading.Condition()
        self._due = math.inf
        self._waiting: dict[Ticket, threading.Event] = {}
        threading.Thread(target=self._keep_time, name="stoker-gate", daemon=True).start()

    def configure(self, rules: Mapping[bytes, Rule]) -> None:
        with self._lock:
            self._shares.configure(rules)
            self._admit()

    def enter(self, claims: Claims, size: int, writing: bool, on_busy: Callable[[bool], None]) -> Leave | None:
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
                on_busy(ticket.limited)
                admitted.wait(NOTICE_SECONDS)
        except BaseException:
            self._leave(ticket)
            raise
        return partial(self._leave, ticket)

    def _leave(self, ticket: Ticket) -> None:
        with self._lock:
            self._waiting.pop(ticket, None)
            self._shares.leave(ticket, time.monotonic())
            self._admit()

    def _admit(self) -> None:
        now = time.monotonic()
        for ticket in self._shares.admit(now):
            self._waiting.pop(ticket).set()
        if (due := self._shares.due(now)) < self._due:
            self._due = due
            self._lock.notify()

    def _keep_time(self) -> None:
        with self._lock:
            while True:
                self._due = math.inf
                self._admit()
                self._lock.wait(None if self._due == math.inf else self._due - time.monotonic())
