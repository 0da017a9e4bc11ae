"""The requests of caching buckets: about what the origin has, and about the bytes that have been filled from it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from stoker.catalog.messages import MAX_BATCH_KEYS, Seconds
from stoker.errors import Failure
from stoker.format.extents import Offset
from stoker.format.ids import Id
from stoker.format.layout import MAX_BLOCK_BYTES, Crc, Layout
from stoker.transport.service import Request

PIECE_BYTES = 128 * 1024
MAX_BATCH_PIECES = 4096
CLAIM_SECONDS = 5.0  # the longest that a reader which died holds up the others
REFRESH_SECONDS = 10.0  # likewise, of one that was listing the origin

_Text = Annotated[str, Meta(max_length=1024)]
_Batch = Meta(max_length=MAX_BATCH_KEYS)
_Pieces = Meta(max_length=MAX_BATCH_PIECES)

# Names

Seen = tuple[_Text, Offset, _Text, float]  # an origin's object: key, size, validator and modified time


class Doubts(Struct, array_like=True, frozen=True):
    now: float
    stale: dict[str, str | None]  # the keys to ask the origin about, each with its recorded validator
    fresh_seconds: float  # how long the others stay fresh, at least
    all_seen: bool  # each stale key is recorded, or was absent from a listing


class GetDoubts(Request[Doubts]):
    keys: Annotated[list[str], _Batch]
    all: bool = False  # doubt them however lately they were checked


class RecordKeys(Request[None]):
    """What the origin said of some keys, when it was asked at or after `asked` by the catalog's clock."""

    asked: float
    found: Annotated[list[Seen], _Batch]
    absent: Annotated[list[_Text], _Batch]


class Turn(Struct, array_like=True, frozen=True):
    state: Literal["fresh", "yours", "taken", "wanted"]  # wanted: it is left to the keeper, which has not begun
    now: float
    known: bool  # the prefix has been listed to its end before
    failure: Failure | None = None  # of a refresh that has failed since `asked`


class BeginRefresh(Request[Turn]):
    """Ask for the turn to list a prefix. With a delimiter, a few keys stand for all under each common prefix."""

    id: Id
    prefix: _Text
    delimiter: _Text
    asked: float | None  # `now` of the first reply, when this is asked again
    looking: bool = False  # only to learn whether it is known: nothing is written


class RecordRange(Request[bool]):
    """Past `after` and up to `through`, the origin has just these. The reply is whether to send it again for more."""

    refresh: Id
    prefix: _Text
    asked: float
    after: _Text
    through: _Text | None  # None is the end of the prefix
    found: Annotated[list[Seen], _Batch]


class EndRefresh(Request[None]):
    id: Id
    asked: float
    failure: Failure | None


class ListWanted(Request[list[tuple[Id, str, str]]]):
    """The bucket, prefix and delimiter of each refresh that a read-only key is waiting for."""


# Fills

PieceId = Annotated[bytes, Meta(min_length=20, max_length=20)]
Spot = tuple[Id, Offset, Crc | None]  # a block, where in it a piece starts, and the piece's CRC32C
Uses = Annotated[dict[Id, Offset], _Pieces]  # how many bytes have been read of each block


class Fills(Struct, array_like=True, frozen=True):
    spots: list[Spot | None]
    layouts: dict[Id, Layout]  # a block that has none is a claim: it is still being fetched
    evicted: bool = False  # chunks have been condemned to make room


class FindFills(Request[Fills]):
    pieces: Annotated[list[PieceId], _Pieces]


class Ahead(Struct, array_like=True, frozen=True):
    """The terms of a prefetch."""

    ttl_seconds: Seconds | None = None
    pin: bool = False


class ClaimFills(Request[Fills]):
    """Find pieces, and pack those that nobody has or is fetching into new blocks, for as long as there is room."""

    # Each with its length, and how many of its bytes the sender wants.
    pieces: Annotated[list[tuple[PieceId, Annotated[int, Meta(ge=1, le=PIECE_BYTES)], Offset]], _Pieces]
    blocks: Annotated[list[Id], _Pieces]  # ids for the new blocks, under the sender's lease
    block_bytes: Annotated[int, Meta(ge=PIECE_BYTES, le=MAX_BLOCK_BYTES)]
    uses: Uses
    ahead: Ahead | None = None


class RenewClaims(Request[None]):
    blocks: Annotated[list[Id], _Pieces]


class AddFills(Request[bool]):
    """A claimed block has been written. The reply is whether it is kept: if the claim has lapsed, it is condemned."""

    layout: Layout
    crcs: Annotated[list[tuple[Offset, Crc]], _Pieces]  # of each piece, by where it starts


class DropFills(Request[None]):
    """Give up claims, or drop blocks of fills that cannot be read."""

    blocks: Annotated[list[Id], _Pieces]


class UseFills(Request[None]):
    uses: Uses
