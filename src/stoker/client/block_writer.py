"""Writes one block: encode it, and have every chunk acknowledged by a node in its own failure domain.

A node that fails is replaced by a spare. With no spare, k is narrowed and m is kept.
With fewer than m + 1 nodes the write is refused.
"""

from stoker.client.lease import Lease
from stoker.client.process import this_process
from stoker.client.retry import Deadline
from stoker.errors import AccessDenied, NoSpace, StokerError, Unavailable
from stoker.format import erasure
from stoker.format.checksum import crc32c, page_table
from stoker.format.chunk import ChunkHeader, is_parity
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
            if layout := _spread(lease, block, data, k, code.m, nodes, failures):
                session.counters.add("bytes_written", len(data))
                return layout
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


def _spread(
    lease: Lease,
    block: bytes,
    data: memoryview,
    k: int,
    m: int,
    nodes: list[bytes],
    failures: dict[bytes, StokerError],
) -> Layout | None:
    """Store the block as k + m chunks on the first of `nodes` that take them, or return None if too few do."""
    access = lease.access
    table = page_table(data)
    stride = stride_of(len(data), k)
    with this_process().buffers.borrow(m * stride if k > 1 else 0) as scratch:
        contents = {}
        for index in range(k + m):
            start, length = chunk_range(len(data), k, index)
            contents[index] = scratch[(index - k) * stride :][:length] if is_parity(k, index) else data[start:][:length]
        parity = {index: content for index, content in contents.items() if is_parity(k, index)}
        if parity:
            erasure.solve({index: contents[index] for index in range(k)}, parity)

        placed: dict[int, tuple[bytes, bytes]] = {}
        while unplaced := [index for index in contents if index not in placed]:
            if len(nodes) < len(unplaced):
                return None
            token, calls, attempts = lease.grant().token, {}, []
            for index, node in zip(unplaced, nodes, strict=False):
                chunk = lease.new_id()
                own = page_table(parity[index]) if index in parity else b""
                header = ChunkHeader(
                    index, k, m, access.session.store, lease.bucket, block, chunk, len(data), table, own
                )
                calls[node] = Call("", token, WriteChunk(node), send=(header.encode(), contents[index]))
                attempts.append((index, chunk, node))
            nodes = nodes[len(unplaced) :]
            access.nodes.run(calls, access.session.timeout_seconds / 2)
            for index, chunk, node in attempts:
                error = calls[node].error
                if error is None:
                    placed[index] = chunk, node
                else:
                    failures[node] = error
                    if not isinstance(error, Unavailable):
                        lease.refusing.add(node)

    chunks, holders = zip(*(placed[index] for index in contents), strict=True)
    return Layout(block, len(data), crc32c(table), k, chunks, holders)
