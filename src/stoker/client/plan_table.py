"""The plans of all of a dataset's objects as columns of a table, so that reading them takes no call to the catalog.

Like any plan they are only hints. What they lead to is checked, and what fails is left for the ordinary way.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from stoker.client.access import Access
from stoker.client.fills import OriginChanged, OriginRange, read_origin
from stoker.client.planner import Planned, Planner
from stoker.client.rebuild import Span
from stoker.client.stored import Framed, read_stored
from stoker.errors import Corrupt
from stoker.format.checksum import crc32c
from stoker.format.extents import BlockExtent, Extent, FrameExtent, OriginExtent
from stoker.format.layout import Layout
from stoker.format.plan import PLAN_PAGE_BYTES, SMALL_BYTES
from stoker.format.table import Table, TableWriter

Piece = tuple[int, int, int, int | None]  # an object's number, a start and a stop, and their CRC32C if it is known

_encode = msgspec.msgpack.Encoder().encode
_decode_layout = msgspec.msgpack.Decoder(Layout).decode
_decode_extent = msgspec.msgpack.Decoder(Extent).decode


def _all_extents(planner: Planner, key: str, planned: Planned) -> Iterator[tuple[int, Extent, Layout | None]]:
    """Each with where it ends in the object, and its block's layout."""
    plan, layouts = planned
    reached = 0
    while True:
        end, before = plan.position, reached
        for extent in plan.extents:
            if (end := end + extent.length) > reached:  # one that crosses into the next page is in both
                reached = end
                yield end, extent, layouts.get(getattr(extent, "block", b""))
        if reached >= plan.size:
            return
        if reached == before:
            raise Corrupt(f"the catalog's plan for {key!r} has a gap; run `stoker fsck`")
        plan, layouts = planner.page(key, plan.version, reached // PLAN_PAGE_BYTES, fresh=True)


class PlanTableWriter:
    def __init__(self, table: TableWriter) -> None:
        self._firsts = table.numbers("first extents")  # by object; the others but the last are by extent
        self._ends = table.numbers("extent ends")
        self._blocks = table.numbers("extent layouts", "I")
        self._offsets = table.numbers("extent offsets", "I")
        self._others = table.blobs("other extents")  # empty for plain bytes of a block
        self._layouts = table.blobs("layouts")
        self._numbers: dict[bytes, int] = {}
        self._firsts.append(0)

    def add(self, planner: Planner, keys: Sequence[str]) -> None:
        for key, planned in zip(keys, planner.fetch(keys), strict=True):
            for end, extent, layout in _all_extents(planner, key, planned):
                if layout and layout.block not in self._numbers:
                    self._numbers[layout.block] = len(self._layouts)
                    self._layouts.append(_encode(layout))
                self._ends.append(end)
                self._blocks.append(self._numbers[layout.block] if layout else 0)
                self._offsets.append(extent.offset if type(extent) is BlockExtent else 0)
                if type(extent) is OriginExtent and extent.key == key:  # which the table has already
                    extent = replace(extent, key="")
                self._others.append(b"" if type(extent) is BlockExtent else _encode(extent))
            self._firsts.append(len(self._ends))


class PlanTable:
    def __init__(self, table: Table, key_of: Callable[[int], str]) -> None:
        self._key_of = key_of
        self._firsts = table.numbers("first extents")
        self._ends = table.numbers("extent ends")
        self._blocks = table.numbers("extent layouts")
        self._offsets = table.numbers("extent offsets")
        self._others = table.blobs("other extents")
        self._layouts = table.blobs("layouts")
        self._gone: set[bytes] = set()  # blocks that have been compacted or moved since

    def has_moved(self, number: int, planned: Planned) -> bool:
        """Whether an object's first block is no longer where the table says."""
        plan, layouts = planned
        layout = layouts.get(getattr(plan.extents[0], "block", b"")) if plan.extents else None
        if plan.extents and type(plan.extents[0]) is OriginExtent:  # it may have been mirrored and evicted
            return self._other(number, self._firsts[number]) != plan.extents[0]
        return bool(layout and layout != _decode_layout(self._layouts[self._blocks[self._firsts[number]]]))

    def _other(self, number: int, at: int) -> Extent | None:
        extent: Extent | None = _decode_extent(other) if (other := self._others[at]) else None
        return replace(extent, key=self._key_of(number)) if type(extent) is OriginExtent and not extent.key else extent

    def extents(self, piece: Piece) -> Iterator[tuple[Extent, Layout | None]]:
        number, start, stop, _ = piece
        ends, first = self._ends, self._firsts[number]
        at = bisect.bisect_right(ends, start, first, self._firsts[number + 1])
        while start < stop:
            begin, extent = ends[at - 1] if at > first else 0, self._other(number, at)
            in_block = extent is None or type(extent) is FrameExtent
            layout = _decode_layout(self._layouts[self._blocks[at]]) if in_block else None
            if layout and not extent:
                extent = BlockExtent(ends[at] - begin, layout.block, self._offsets[at])
            assert extent
            yield extent.cut(start - begin, min(stop, ends[at]) - start), layout
            start, at = ends[at], at + 1

    def read(self, access: Access, pieces: Sequence[Piece], targets: Sequence[memoryview]) -> list[int]:
        """Fill the targets. Returns the places among them of those that it could not."""
        # A small piece whose checksum is known is checked whole, which spares reading whole pages around it.
        groups: dict[bool, tuple[list[Span], list[Framed], list[OriginRange]]] = {
            False: ([], [], []),
            True: ([], [], []),
        }
        layouts: dict[int, Layout] = {}
        used = []
        for (number, start, _, crc), target in zip(pieces, targets, strict=True):
            by_pages = crc is None or len(target) > SMALL_BYTES
            used.append(self._follow(number, start, target, layouts, *groups[by_pages]))
        failed: set[bytes] = set()
        for by_pages, (spans, framed, far) in groups.items():
            if far:
                try:
                    read_origin(access, far, verify=by_pages)
                except OriginChanged:  # a mirror may have moved the bytes into blocks
                    return list(range(len(pieces)))
            for block, error in read_stored(access, spans, framed, verify=by_pages).items():
                failed.add(block)
                if isinstance(error, Corrupt):
                    self._gone.add(block)
        return [
            at
            for at, ((_, _, _, crc), target, blocks) in enumerate(zip(pieces, targets, used, strict=True))
            if blocks is None
            or not failed.isdisjoint(blocks)
            or (crc is not None and len(target) <= SMALL_BYTES and crc32c(target) != crc)
        ]

    def _follow(
        self,
        number: int,
        start: int,
        target: memoryview,
        layouts: dict[int, Layout],
        spans: list[Span],
        framed: list[Framed],
        far: list[OriginRange],
    ) -> list[bytes] | None:
        """Add what fills one target, and return the blocks that it is in; or None if the table cannot say."""
        ends, first = self._ends, self._firsts[number]
        at = bisect.bisect_right(ends, start, first, self._firsts[number + 1])
        blocks = []
        while target:
            skip, length = start - (ends[at - 1] if at > first else 0), ends[at] - start
            part, target = target[:length], target[length:]
            extent = self._other(number, at) if self._others[at] else None
            if type(extent) is OriginExtent:
                far.append((extent.cut(skip, len(part)), part))
                start, at = start + length, at + 1
                continue
            if not (extent is None or type(extent) is FrameExtent):
                return None
            if (layout := layouts.get(block := self._blocks[at])) is None:
                layout = layouts[block] = _decode_layout(self._layouts[block])
            if layout.block in self._gone:
                return None
            if extent:
                framed.append((extent.cut(skip, len(part)), layout, part))
            else:
                spans.append((layout, self._offsets[at] + skip, part))
            blocks.append(layout.block)
            start, at = start + length, at + 1
        return blocks
