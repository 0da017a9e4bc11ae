"""Reading stored pieces: straight into the caller's memory where they lie as they are, and always verified."""

from collections.abc import Iterator, Sequence
from functools import partial

from stoker.checkpoints.codec import decompress
from stoker.checkpoints.manifest import PIECE_BYTES, Stored
from stoker.checkpoints.places.base import Place, Range
from stoker.client.process import this_process
from stoker.errors import Corrupt
from stoker.format.checksum import crc32c

_BATCH_BYTES = 32 * 2**20

Piece = tuple[Stored, int]  # and its size when decoded
Use = tuple[int, memoryview]  # where to start in a piece, and what to fill


class PieceReader:
    def __init__(self, place: Place, parts: Sequence[str]) -> None:
        self._place = place
        self._parts = parts

    def read(self, runs: Sequence[tuple[Sequence[Piece], int, memoryview]]) -> None:
        """Fill each target from a run of pieces, starting so far into the first."""
        direct: list[Range] = []
        unchecked: list[tuple[Stored, memoryview]] = []
        through_scratch: dict[Piece, list[Use]] = {}
        for pieces, skip, target in runs:
            at = first = 0
            follows = None  # where a piece must lie to extend the last range
            for stored, size in pieces:
                part = target[at : at + size - skip]
                if stored.planes or not (self._place.is_bucket or len(part) == size):
                    through_scratch.setdefault((stored, size), []).append((skip, part))
                    follows = None
                else:
                    if follows == (stored.part, stored.offset):
                        direct[-1] = *direct[-1][:2], target[first : at + len(part)]
                    else:
                        first = at
                        direct.append((self._parts[stored.part], stored.offset + skip, part))
                    follows = stored.part, stored.offset + size
                    if not self._place.is_bucket:
                        unchecked.append((stored, part))
                at, skip = at + len(part), 0
        if direct:
            self._place.read_into(direct)
            this_process().workers.share([partial(self._check, *each) for each in unchecked])
        for batch in _batches(list(through_scratch)):
            self._decode_batch({piece: through_scratch[piece] for piece in batch})

    def _decode_batch(self, batch: dict[Piece, list[Use]]) -> None:
        wanted = {each for stored, _ in batch for each in (stored, stored.base) if each}
        with this_process().buffers.borrow(_BATCH_BYTES) as scratch:
            ranges: list[Range] = []
            fetched, at, first, follows = {}, 0, 0, None
            for stored in sorted(wanted, key=lambda stored: (stored.part, stored.offset)):
                if follows != (stored.part, stored.offset):
                    first = at
                    ranges.append((self._parts[stored.part], stored.offset, scratch))
                fetched[stored] = scratch[at : (at := at + stored.length)]
                ranges[-1] = *ranges[-1][:2], scratch[first:at]
                follows = stored.part, stored.offset + stored.length
            self._place.read_into(ranges)
            this_process().workers.share([partial(self._use, *piece, uses, fetched) for piece, uses in batch.items()])

    def _use(self, stored: Stored, size: int, uses: list[Use], fetched: dict[Stored, memoryview]) -> None:
        whole = next((target for _, target in uses if len(target) == size), None) or memoryview(bytearray(size))
        for each in filter(None, (stored.base, stored)):
            self._check(each, fetched[each])
            if each.planes:
                decompress(fetched[each], each.planes, whole, onto_base=each.base is not None)
            else:
                whole[:] = fetched[each]
        for skip, target in uses:
            if target is not whole:
                target[:] = whole[skip : skip + len(target)]

    def _check(self, stored: Stored, data: memoryview) -> None:
        if crc32c(data) != stored.crc32c:
            raise Corrupt(
                f"{self._place.url_of(self._parts[stored.part])} is damaged in the {stored.length:,} bytes "
                f"from {stored.offset:,}; put back a good copy, or restore another step"
            )


def _batches(pieces: list[Piece]) -> Iterator[list[Piece]]:
    first = size = 0
    for count, (stored, _) in enumerate(pieces, 1):
        size += stored.length + (stored.base.length if stored.base else 0)
        if size > _BATCH_BYTES - 2 * PIECE_BYTES or count == len(pieces):
            yield pieces[first:count]
            first, size = count, 0
