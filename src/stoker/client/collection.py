"""The collection step. The catalog decides what goes; this carries its warrants to the nodes.

Any step can be killed, repeated or run twice at once: a chunk is forgotten only after its node has deleted it.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from stoker.catalog import keeper_messages as keeping
from stoker.catalog.messages import ListNodes
from stoker.client.nodes import Nodes
from stoker.client.session import Session
from stoker.errors import StokerError
from stoker.format.ids import STEM_BYTES
from stoker.node.messages import MAX_BATCH_CHUNKS, SHARDS, DeleteChunks, ListChunks
from stoker.transport.service import Call

GRACE_SECONDS = 60

_SHARDS_PER_CALL = 16
_VERSION_BYTES = 4096  # what a version costs beyond its size, roughly
_SHARE_BYTES = 2**20  # of garbage that is worth a step
_SHARE_VERSIONS = 4096


@dataclass
class Freed:
    versions: int = 0
    bytes: int = 0
    problems: dict[str, str] = field(default_factory=dict)  # by node; each such node is left alone from then on


class Collector:
    def __init__(self, session: Session, nodes: Nodes) -> None:
        self._session = session
        self._nodes = nodes
        self.freed = Freed()

    def condemn(self, grace_seconds: float, notice_seconds: float, limit: int) -> bool:
        """Have the catalog take one step. Returns whether there is more."""
        collected = self._session.call(keeping.Collect(grace_seconds, notice_seconds, limit))
        self.freed.versions += collected.versions
        return collected.more

    def delete(self) -> bool:
        """Delete a batch of condemned chunks on each node. Returns whether there may be more."""
        skipped = list(map(bytes.fromhex, self.freed.problems))
        warrants = self._session.call(keeping.GetWarrants(skipped, MAX_BATCH_CHUNKS))
        calls = {
            warrant.node: Call("", warrant.token, DeleteChunks(warrant.node, warrant.chunks)) for warrant in warrants
        }
        self._nodes.run(calls, self._session.timeout_seconds)
        deleted = []
        for warrant in warrants:
            if error := calls[warrant.node].error:
                self.freed.problems[warrant.node.hex()] = str(error)
            else:
                deleted += [(warrant.node, chunk) for chunk in warrant.chunks]
                self.freed.bytes += warrant.chunk_bytes
        if deleted:
            self._session.call(keeping.ForgetChunks(deleted))
        return any(len(warrant.chunks) == MAX_BATCH_CHUNKS for warrant in warrants)

    def sweep_leases(self, *, briefly: bool = False) -> None:
        """Condemn what was written under leases that have ended, and never committed. It stops at its first error.

        A lease is forgotten once every node has been searched, so one that is down keeps it on the list for a day.
        """
        if not (progress := self._session.call(keeping.ListEndedLeases())):
            return
        first = max(progress.values()) if briefly else 0
        stop = min(first + _SHARDS_PER_CALL, SHARDS) if briefly else SHARDS
        leases = {lease for lease, shards in progress.items() if shards >= first}
        up = [bytes.fromhex(node.id) for node in self._session.call(ListNodes()) if node.state == "up"]
        for node, sizes in self.list_chunks(up, range(first, stop)):
            if abandoned := {chunk: size for chunk, size in sizes.items() if chunk[:STEM_BYTES] in leases}:
                self._session.call(keeping.CondemnStrays(node, abandoned))
        self._session.call(keeping.AdvanceLeases(list(leases), up, stop, done=stop == SHARDS))

    def list_chunks(
        self, nodes: Collection[bytes], shards: range = range(SHARDS)
    ) -> Iterator[tuple[bytes, dict[bytes, int]]]:
        """What the nodes have, a part at a time: a node, and the sizes of some of its chunks."""
        for first in shards[::_SHARDS_PER_CALL]:
            token, stop = self._session.token.get(), min(first + _SHARDS_PER_CALL, shards.stop)
            calls = {node: Call("", token, ListChunks(node, first, stop)) for node in nodes}
            self._nodes.run(calls, self._session.timeout_seconds)
            for node, call in calls.items():
                if sizes := call.result():
                    yield node, sizes


class Share:
    """With no keeper, whoever makes garbage collects some: a little more than they made, so that it keeps up."""

    def __init__(self, session: Session, nodes: Nodes) -> None:
        self._session = session
        self._nodes = nodes
        self._owed_bytes = _SHARE_BYTES  # a short-lived process must take its turn too

    def pay(self, versions: int = _SHARE_VERSIONS, size: int = 0) -> None:
        """Call once that many versions have ended. It never fails: the change that came before it has landed."""
        if not (versions and self._session.line.endpoint.collects):
            return
        self._owed_bytes += size + versions * _VERSION_BYTES
        if self._owed_bytes < _SHARE_BYTES:
            return
        self._owed_bytes = 0
        limit = min(_SHARE_VERSIONS + 2 * versions + size // 2**20, 2**20)
        collector = Collector(self._session, self._nodes)
        with suppress(StokerError):
            collector.condemn(0, GRACE_SECONDS, limit)
            for _ in range(1 + limit // MAX_BATCH_CHUNKS):
                if not collector.delete():
                    break
            collector.sweep_leases(briefly=True)
