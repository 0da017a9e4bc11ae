"""Reads ranges of blocks into the caller's buffers, rebuilding what a node cannot give.

All ranges for one node travel in one request. With `verify`, every page is checked against the writer's
table of CRCs, which the layout vouches for. Without it the caller must check the bytes itself.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from stoker.client.access import Access
from stoker.client.process import this_process
from stoker.client.rebuild import AVOIDED, BadPage, Piece, Rebuild, Span, check_header, split_spans
from stoker.errors import Corrupt, StaleToken, StokerError
from stoker.format.checksum import PAGE_BYTES, page_table, table_slice
from stoker.format.chunk import HEADER_BYTES, header_length
from stoker.node.messages import ReadChunks
from stoker.transport.service import Call

_BATCH_BYTES = 16 * 2**20  # bounds a message, and the scratch memory for partial pages and rebuilding
_BATCH_BLOCKS = 256  # bounds the files that a node holds open for one request
_SCRATCH_BYTES = 4 * 2**20
_NO_BYTES = memoryview(b"")


def read_spans(access: Access, spans: Sequence[Span], *, verify: bool, fresh: bool = False) -> dict[bytes, StokerError]:
    """Fill the spans. Returns, by block, why any could not be: Unavailable may pass, and Corrupt will not.

    `fresh` reads around the nodes' caches, and takes nothing from a chunk that has the wrong length.
    """
    if moved := access.misses.moved:
        spans = [(moved.get(layout, layout), offset, target) for layout, offset, target in spans]
    batches = []
    overhead = 2 * PAGE_BYTES if verify else 1024
    first = size = 0
    blocks = set()
    for at, (layout, _, target) in enumerate(spans, 1):
        size += len(target) + overhead
        blocks.add(layout.block)
        if size >= _BATCH_BYTES or len(blocks) == _BATCH_BLOCKS or at == len(spans):
            batches.append(partial(_Batch(access, verify, fresh).read, spans[first:at]))
            first, size, blocks = at, 0, set()
    if len(batches) == 1:
        return batches[0]()
    return {block: error for failures in this_process().workers.share(batches) for block, error in failures.items()}


class _Batch:
    def __init__(self, access: Access, verify: bool, fresh: bool = False) -> None:
        self._access = access
        self._verify = verify
        self._fresh = fresh
        self._tables: dict[bytes, bytes] = {}
        self._borrowed: list[memoryview] = []
        self._spare = _NO_BYTES

    def read(self, spans: Sequence[Span]) -> dict[bytes, StokerError]:
        edges: list[tuple[memoryview, memoryview]] = []
        failures = self._read(split_spans(list(self._whole_pages(spans, edges)) if self._verify else spans))
        for target, source in edges:
            target[:] = source
        for buffer in self._borrowed:
            this_process().buffers.give(buffer)
        return failures

    def _scratch(self, size: int) -> memoryview:
        if size > len(self._spare):
            self._spare = this_process().buffers.take(max(size, _SCRATCH_BYTES))
            self._borrowed.append(self._spare)
        scratch, self._spare = self._spare[:size], self._spare[size:]
        return scratch

    def _whole_pages(self, spans: Sequence[Span], edges: list[tuple[memoryview, memoryview]]) -> Iterator[Span]:
        """Widen spans to whole pages. A partial page goes to scratch, and `edges` says what to copy from it."""
        pages: dict[tuple[bytes, int], memoryview] = {}
        for layout, start, target in spans:
            at, stop = start, start + len(target)
            while at < stop:
                page = at - at % PAGE_BYTES
                end = stop if stop == layout.length else stop - stop % PAGE_BYTES
                if at == page and end > at:
                    yield layout, at, target[at - start : end - start]
                else:
                    end = min(stop, page + PAGE_BYTES)
                    if (layout.block, page) not in pages:
                        pages[layout.block, page] = self._scratch(min(PAGE_BYTES, layout.length - page))
                        yield layout, page, pages[layout.block, page]
                    edges.append((target[at - start : end - start], pages[layout.block, page][at - page : end - page]))
                at = end

    def _read(self, pieces: list[Piece]) -> dict[bytes, StokerError]:
        if avoided := self._access.nodes.avoided():
            for piece in pieces:
                if piece.layout.nodes[piece.index] in avoided:
                    piece.error = AVOIDED
        whole = self._fetch([piece for piece in pieces if not piece.error] if avoided else pieces)
        if whole and not avoided:
            return {}
        ranges = defaultdict(list)
        for piece in pieces:
            ranges[piece.layout.block, piece.offset].append(piece)
        avoided = self._access.nodes.avoided()
        return self._rebuild(
            [Rebuild(same, avoided, self._verify) for same in ranges.values() if any(p.error for p in same)]
        )

    def _rebuild(self, rebuilds: list[Rebuild]) -> dict[bytes, StokerError]:
        self._gather(rebuilds)
        failures: dict[bytes, StokerError] = {}
        for rebuild in rebuilds:
            block = rebuild.layout.block
            self._access.misses.note(rebuild.layout, rebuild.bad_chunks())
            if any(rebuild.solutions()):
                self._access.session.counters.add("rebuilds", len(rebuild.lost))
                if self._verify and not (self._matches_block(rebuild) or self._outvote(rebuild)):
                    failures[block] = Corrupt(f"the parity of block {block.hex()} does not match its data")
            elif pages := rebuild.single_pages():
                failures |= _Batch(self._access, verify=True).read(pages)
            else:
                failures[block] = rebuild.failure()
        return failures

    def _gather(self, rebuilds: list[Rebuild]) -> None:
        while wanted := [
            (rebuild, Piece(rebuild.layout, index, rebuild.offset, self._scratch(rebuild.length_in(index))))
            for rebuild in rebuilds
            for index in rebuild.next_to_try()
        ]:
            self._fetch([piece for _, piece in wanted])
            for rebuild, piece in wanted:
                if piece.error:
                    rebuild.errors[piece.index] = piece.error
                else:
                    rebuild.sources[piece.index] = piece.target

    def _outvote(self, rebuild: Rebuild) -> bool:
        """Parity that was computed wrongly passes its own checksums. Look for k chunks without it."""
        rebuild.wanted = len(rebuild.layout.chunks)
        self._gather([rebuild])
        return any(self._matches_block(rebuild) for _ in rebuild.solutions())

    def _matches_block(self, rebuild: Rebuild) -> bool:
        table = self._tables[rebuild.layout.block]
        return all(page_table(p.target) == table_slice(table, p.start, len(p.target)) for p in rebuild.lost)

    def _fetch(self, pieces: list[Piece]) -> bool:
        """Fill each piece or give it an error. Returns whether all were filled."""
        ranges: dict[bytes, list[tuple[bytes, int, int]]] = defaultdict(list)
        targets: dict[bytes, list[memoryview]] = defaultdict(list)
        headers: dict[bytes, memoryview] = {}
        for piece in pieces:
            layout = piece.layout
            node, chunk = layout.nodes[piece.index], layout.chunks[piece.index]
            if self._verify and chunk not in headers:
                headers[chunk] = self._scratch(header_length(layout.length, layout.k, piece.index))
                ranges[node].append((chunk, 0, len(headers[chunk])))
                targets[node].append(headers[chunk])
            ranges[node].append((chunk, HEADER_BYTES + piece.offset, len(piece.target)))
            targets[node].append(piece.target)

        calls = self._call(ranges, targets)
        if not self._verify and not any(call.error or call.reply for call in calls.values()):
            return True
        tables: dict[bytes, bytes] = {}
        for piece in pieces:
            call, chunk = calls[piece.layout.nodes[piece.index]], piece.layout.chunks[piece.index]
            if call.error:
                piece.error = call.error
            elif call.reply and chunk in call.reply:
                piece.error = Corrupt(call.reply[chunk])
            elif self._verify:
                try:
                    table = tables[chunk] = tables.get(chunk) or self._own_table(piece, headers[chunk])
                    if page_table(piece.target) != table_slice(table, piece.offset, len(piece.target)):
                        raise BadPage("a page of the chunk fails its checksum")
                except Corrupt as error:
                    piece.error = error.with_traceback(None)
        return not any(piece.error for piece in pieces)

    def _call(
        self, ranges: dict[bytes, list[tuple[bytes, int, int]]], targets: dict[bytes, list[memoryview]]
    ) -> dict[bytes, Call[dict[bytes, str]]]:
        access = self._access
        token = access.token.get()
        calls = {
            node: Call("", token, ReadChunks(node, ranges[node], self._fresh), (), targets[node]) for node in ranges
        }
        access.nodes.run(calls, access.session.timeout_seconds / 6)
        received = 0
        for call in calls.values():
            if call.error is None:
                received += sum(map(len, call.receive))
            elif isinstance(call.error, StaleToken) and access.token.get() == token:
                access.token.refresh()
        access.session.counters.add("bytes_from_nodes", received)
        return calls

    def _own_table(self, piece: Piece, stored_header: memoryview) -> bytes:
        header = check_header(stored_header, piece.layout, piece.index)
        self._tables[header.block] = header.block_table
        return header.own_table
