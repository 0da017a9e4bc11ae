"""Which ranges of which chunks a read needs, and which others can stand in for them. No I/O."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from msgspec import Struct

from stoker.errors import Corrupt, NotFound, StokerError, Unavailable
from stoker.format import erasure
from stoker.format.checksum import PAGE_BYTES, crc32c, page_count
from stoker.format.chunk import ChunkHeader
from stoker.format.layout import Layout, chunk_range, stride_of

Span = tuple[Layout, int, memoryview]  # a block, an offset in it, and where the bytes from there go

AVOIDED = Unavailable("it was not asked")
# With these two a piece's call is still running, and may yet fill it.
COMING = Unavailable("it has not answered yet")
LATE = Unavailable("it is late")

_MOST_SOLUTIONS = 1024


class BadPage(Corrupt):
    """Some of a chunk is damaged, and the rest may be good."""


class Piece(Struct):
    """A range of one chunk."""

    layout: Layout
    index: int
    offset: int
    target: memoryview
    error: StokerError | None = None

    @property
    def start(self) -> int:
        """Where a piece of a data chunk starts in its block."""
        return chunk_range(self.layout.length, self.layout.k, self.index)[0] + self.offset


def check_header(stored: memoryview, layout: Layout, index: int) -> ChunkHeader:
    """The header of a layout's chunk, whose table of page CRCs the layout vouches for."""
    header = ChunkHeader.decode(stored)
    found = header.block, header.k, header.index, crc32c(header.block_table)
    if found != (layout.block, layout.k, index, layout.table_crc):
        raise Corrupt("the chunk is not the one that was written")
    return header


def split_spans(spans: Sequence[Span]) -> list[Piece]:
    pieces = []
    for layout, offset, target in spans:
        stride = stride_of(layout.length, layout.k)
        index, at = divmod(offset, stride)
        rest = target
        while at + len(rest) > stride:
            pieces.append(Piece(layout, index, at, rest[: stride - at]))
            index, at, rest = index + 1, 0, rest[stride - at :]
        pieces.append(Piece(layout, index, at, rest))
    return pieces


class Rebuild:
    """One range of a block's chunks: the pieces that are wanted, and the k that are gathered to make them."""

    def __init__(
        self, pieces: list[Piece], avoided: frozenset[bytes], whole_pages: bool, earlier: Self | None = None
    ) -> None:
        """`earlier` is one for the same range, from before more of its pieces were lost."""
        self.lost = [piece for piece in pieces if piece.error]
        self.layout = layout = pieces[0].layout
        self.offset = pieces[0].offset
        self.wanted = layout.k  # how many sources to gather
        self.errors: dict[int, StokerError] = {}
        self.sources: dict[int, memoryview] = {}
        self._avoided = avoided
        length = max(len(piece.target) for piece in self.lost)
        length = page_count(length) * PAGE_BYTES if whole_pages else length
        stride = stride_of(layout.length, layout.k)
        # Only the last data chunk can be shorter than the others. Past its end there are only zeros.
        self._length = min(length, stride - self.offset, layout.length - self.offset)
        self._last_length = max(0, min(length, layout.length - stride * (layout.k - 1) - self.offset))
        if not self._last_length:
            self.sources[layout.k - 1] = memoryview(b"")
        self._asked: list[Piece] = list(earlier._asked if earlier else pieces)

    def length_in(self, index: int) -> int:
        return self._last_length if index == self.layout.k - 1 else self._length

    def take_stock(self) -> bool:
        """Look at what has come of the pieces that were asked for. Returns whether nothing more is needed."""
        asked, self._asked = self._asked, []
        for piece in asked:
            if piece.error is LATE or piece.error is COMING:
                self._asked.append(piece)
            elif not piece.error:
                if len(piece.target) >= (length := self.length_in(piece.index)):
                    self.sources[piece.index] = piece.target[:length]
            elif piece.error is not AVOIDED:
                self.errors[piece.index] = piece.error
        self.lost = [piece for piece in self.lost if piece.error]
        return not self.lost or len(self.sources) >= self.wanted

    def next_to_try(self, scratch: Callable[[int], memoryview]) -> list[Piece]:
        """Pieces to fetch, such that there will be enough even if those that are late never come."""
        if all(piece.error is COMING for piece in self.lost):
            return []
        layout = self.layout
        promising = {
            piece.index
            for piece in self._asked
            if piece.error in (None, COMING) and len(piece.target) >= self.length_in(piece.index)
        }.union(self.sources)
        tried = promising.union(self.errors, (piece.index for piece in self._asked if piece.error is LATE))
        untried = [index for index in range(len(layout.chunks)) if index not in tried]
        if self._avoided:
            untried.sort(key=lambda index: layout.nodes[index] in self._avoided)
        count = max(0, self.wanted - len(promising))
        chosen = [Piece(layout, index, self.offset, scratch(self.length_in(index))) for index in untried[:count]]
        self._asked += chosen
        return chosen

    def close(self) -> None:
        """The calls have been abandoned. What came meanwhile is not lost, and the rest may be asked for again."""
        self.take_stock()
        self._asked = []
        for piece in self.lost:
            if piece.error is COMING:
                piece.error = LATE

    def solutions(self) -> Iterator[bool]:
        """Fill the lost pieces from one choice of k sources after another."""
        targets = {piece.index: piece.target for piece in self.lost}
        for chosen in itertools.islice(itertools.combinations(self.sources.items(), self.layout.k), _MOST_SOLUTIONS):
            sources = dict(chosen)
            erasure.solve(sources, targets)
            for piece in self.lost:
                if piece.target is not targets[piece.index]:  # the same range was asked for twice
                    erasure.solve(sources, {piece.index: piece.target})
            yield True

    def bad_chunks(self) -> list[bytes]:
        return [self.layout.chunks[index] for index, error in self.errors.items() if isinstance(error, Corrupt)]

    def failure(self) -> StokerError:
        layout = self.layout
        causes = "; ".join(f"node {layout.nodes[index].hex()[:8]}: {error}" for index, error in self.errors.items())
        unreachable = sum(not isinstance(error, Corrupt | NotFound) for error in self.errors.values())
        kind = Unavailable if len(self.sources) + unreachable >= layout.k else Corrupt
        return kind(
            f"block {layout.block.hex()} has {len(self.sources)} good chunks of the {layout.k} it needs ({causes})"
        )

    def single_pages(self) -> list[Span]:
        """What was lost, page by page, where that may succeed: damaged chunks need not overlap in their damage."""
        damaged = any(isinstance(error, BadPage) for error in self.errors.values())
        if not damaged or self._length <= PAGE_BYTES:
            return []
        return [
            (self.layout, piece.start + at, piece.target[at : at + PAGE_BYTES])
            for piece in self.lost
            for at in range(0, len(piece.target), PAGE_BYTES)
        ]
