"""Where the nodes are, and which of them to stay away from for now."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from stoker.catalog.messages import ListNodes, NodeInfo
from stoker.client.session import Session
from stoker.errors import DiskFailed, NotFound, Unavailable
from stoker.transport.service import Call
from stoker.transport.tcp import Silent
from stoker.transport.wire import join_address, split_address

_REFRESH_SECONDS = 1.0
_PROBE_SECONDS = 3.0
# How long a node is avoided. Trying one that refuses costs nothing; trying a silent one costs a wait.
_AVOID_REFUSING_SECONDS = 1.0
_AVOID_SILENT_SECONDS = 30.0


class Nodes:
    """Avoiding a node is only ever a preference: readers and writers try it when nothing else will do."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._known: dict[bytes, NodeInfo] = {}
        self._addresses: dict[bytes, str] = {}
        self._not_up: frozenset[bytes] = frozenset()
        self._avoid_until: dict[bytes, float] = {}
        self._refreshed = -_REFRESH_SECONDS

    def avoided(self) -> frozenset[bytes]:
        if not self._known:
            self._refresh(None)
        if not (self._avoid_until or self._not_up):
            return self._not_up
        if self._avoid_until or any(self._known[node].state == "down" for node in self._not_up):
            self._refresh_if_due()
        now = time.monotonic()
        self._avoid_until = {node: until for node, until in self._avoid_until.copy().items() if until > now}
        return self._not_up.union(self._avoid_until)

    def run(self, calls: Mapping[bytes, Call[Any]], patience_seconds: float) -> None:
        """Send each node its call. One that has been replaced is answered with NotFound."""
        if not calls.keys() <= self._known.keys():
            self._refresh(None)
        elif not calls.keys() <= self._addresses.keys():  # a node that was replaced may have been put back
            self._refresh_if_due()
        sendable = []
        for node, call in calls.items():
            if address := self._addresses.get(node):
                call.address = address
                sendable.append(call)
            else:
                call.error = NotFound("it has been replaced by an empty node")
        self._session.counters.add("node_calls", len(sendable))
        self._session.line.endpoint.transport.run(sendable, patience_seconds)
        for node, call in calls.items():
            if isinstance(call.error, Unavailable) and not isinstance(call.error, DiskFailed):
                seconds = _AVOID_SILENT_SECONDS if isinstance(call.error, Silent) else _AVOID_REFUSING_SECONDS
                self._avoid_until[node] = time.monotonic() + seconds

    def probe(self, calls: Mapping[bytes, Call[Any]]) -> dict[bytes, str]:
        """Try nodes afresh, whatever they did before. Returns why each call that failed did."""
        self._refresh(None)
        self._avoid_until = {}
        self.run(calls, _PROBE_SECONDS)
        return {node: str(call.error) for node, call in calls.items() if call.error}

    def _refresh_if_due(self) -> None:
        if time.monotonic() > self._refreshed + _REFRESH_SECONDS:
            self._refreshed = time.monotonic()
            with suppress(Unavailable):
                self._refresh(0)

    def _refresh(self, within_seconds: float | None) -> None:
        try:
            known = {bytes.fromhex(info.id): info for info in self._session.call(ListNodes(), within_seconds)}
        finally:
            self._refreshed = time.monotonic()
        for node, before in self._known.items():
            if known.get(node, before).pid != before.pid:  # restarted, so what it did before is forgiven
                self._avoid_until.pop(node, None)
        self._addresses = {node: self._reachable(info.address) for node, info in known.items() if info.state != "gone"}
        self._known = known
        self._not_up = frozenset(node for node, info in known.items() if info.state != "up")

    def _reachable(self, address: str) -> str:
        """A node that listens on every interface is on the catalog's host."""
        if not address.startswith(("0.0.0.0:", "[::]:")):
            return address
        return join_address(split_address(self._session.line.endpoint.address)[0], split_address(address)[1])
