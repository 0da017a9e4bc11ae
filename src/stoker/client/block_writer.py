"""Writes one block: encode it, and have every chunk acknowledged by a node in its own failure domain.

A node that fails is replaced by a spare. With no spare, k is narrowed and m is kept.
With fewer than m + 1 nodes the write is refused.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stoker.client.lease import Lease
from stoker.client.process import this_process
from stoker.client.retry import Deadline
from stoker.errors import AccessDenied, DiskFailed, NoSpace, StokerError, Unavailable
from stoker.format import erasure
from stoker.format.checksum import crc32c, page_table
from stoker.format.chunk import HEADER_BYTES, ChunkHeader, is_parity
from stoker.format.layout import Layout, chunk_range, fitting_k, stride_of
from stoker.node.messages import WriteChunk
from stoker.transport.service import Call


def write_block(lease: Lease, block: bytes, data: memoryview) -> Layout:
    """On return the block is durable, but it is part of no object until a commit names it."""
    session = lease.access.session
    deadline = Deadline(session.timeout_seconds)
    while True:
        code, placement = lease.grant().code, lease.next_placement()
        failures: dict[bytes, StokerError] = {}
        while len(willing := [node for node in placement if node not in failures]) > code.m:
            avoided = lease.access.nodes.avoided() | lease.refusing
            preferred = [node for node in willing if node not in avoided]
            nodes = preferred if len(preferred) > code.m else willing
            k = fitting_k(len(data), min(code.k, len(nodes) - code.m))
            spread = Spread(lease, block, data, k, code.m)
            layout = spread.over(nodes)
            spread.give_up(but=layout)
            if layout:
                session.counters.add("bytes_written", len(data))
                return layout
            failures |= spread.failures
            session.counters.add("retries")

        lasting = [error for error in failures.values() if type(error) in (NoSpace, AccessDenied)]
        if lasting and len(placement) - len(lasting) <= code.m:  # waiting for the others would not help
            raise lasting[0]
        if not deadline.pause():
            causes = "".join(f"; node {node.hex()[:8]}: {error}" for node, error in list(failures.items())[:2])
            raise Unavailable(
                f"too few nodes took the write, {len(willing)} of the {code.m + 1} needed{causes}; see `stoker status`"
            )
        lease.renew()


@dataclass
class Spread:
    """One try at storing a block as k + m chunks. Those that are `kept`, as (node, chunk) by index, exist already."""

    lease: Lease
    block: bytes
    data: memoryview
    k: int
    m: int
    kept: Mapping[int, tuple[bytes, bytes]] = field(default_factory=dict)
    sent: list[tuple[bytes, bytes, int]] = field(default_factory=list)  # node, chunk and size, taken or not
    failures: dict[bytes, StokerError] = field(default_factory=dict)  # by node

    def over(self, nodes: list[bytes]) -> Layout | None:
        """Use the first of `nodes` that take a chunk, or return None if too few do."""
        data, k, count = self.data, self.k, self.k + self.m
        table, stride = page_table(data), stride_of(len(data), k)
        placed = dict(self.kept)
        with this_process().buffers.borrow(self.m * stride if k > 1 else 0) as scratch:
            contents = {}
            for index in range(count):
                start, length = chunk_range(len(data), k, index)
                contents[index] = (scratch[(index - k) * stride :] if is_parity(k, index) else data[start:])[:length]
            if parity := {i: content for i, content in contents.items() if is_parity(k, i) and i not in placed}:
                erasure.solve({index: contents[index] for index in range(k)}, parity)
            while unplaced := {index: content for index, content in contents.items() if index not in placed}:
                if len(nodes) < len(unplaced):
                    return None
                placed |= self._send(unplaced, nodes, table)
                nodes = nodes[len(unplaced) :]
        holders, chunks = zip(*(placed[index] for index in range(count)), strict=True)
        return Layout(self.block, len(data), crc32c(table), k, chunks, holders)

    def give_up(self, but: Layout | None = None) -> None:
        self.lease.give_up([sent for sent in self.sent if not (but and sent[1] in but.chunks)])

    def _send(
        self, contents: dict[int, memoryview], nodes: list[bytes], table: bytes
    ) -> dict[int, tuple[bytes, bytes]]:
        lease, session = self.lease, self.lease.access.session
        token, calls, attempts = lease.grant().token, {}, {}
        for (index, content), node in zip(contents.items(), nodes, strict=False):
            chunk, own = lease.new_id(), page_table(content) if is_parity(self.k, index) else b""
            ids = session.store, lease.bucket, self.block, chunk
            header = ChunkHeader(index, self.k, self.m, *ids, len(self.data), table, own)
            calls[node] = Call("", token, WriteChunk(node), send=(header.encode(), content))
            attempts[index] = node, chunk
            self.sent.append((node, chunk, HEADER_BYTES + len(content)))
        lease.access.nodes.run(calls, session.timeout_seconds / 2)
        for node, call in calls.items():
            if call.error:
                self.failures[node] = call.error
                if isinstance(call.error, DiskFailed) or not isinstance(call.error, Unavailable):
                    lease.refusing.add(node)
        return {index: place for index, place in attempts.items() if place[0] not in self.failures}
