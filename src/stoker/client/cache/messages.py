"""The requests that a cache answers. Each is about the bucket of its token.

A cache does not answer with bytes, but says where they lie. They may be evicted before they are read, or have been
damaged, so a reader checks them as it would a node's.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from stoker.format.extents import Offset
from stoker.format.ids import Id
from stoker.format.layout import MAX_BLOCK_BYTES, Layout
from stoker.format.limits import MAX_MESSAGE_BYTES
from stoker.transport.service import Request

MEMORY: Literal[0] = 0
FLASH: Literal[1] = 1
TIERS = "memory", "flash"
MAX_RANGES = 32_768

Tier = Literal[0, 1]
_Number = Annotated[int, Meta(ge=0, lt=MAX_RANGES)]
_Size = Annotated[int, Meta(ge=0, le=MAX_BLOCK_BYTES)]
_Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Range = tuple[_Number, _Size, _Size]  # a layout's number, an offset in its block, and a length


class Reading(Struct, array_like=True, frozen=True, tag=0):
    """They are about to be read."""

    tables: bool  # whether the blocks' tables of page CRCs are wanted


class Keeping(Struct, array_like=True, frozen=True, tag=1):
    """They are to be in a tier, in place of anything that has not been used since the prefetch began."""

    tier: Tier
    ttl_seconds: _Seconds
    pin: bool
    prefetch: Id


class Guessing(Struct, array_like=True, frozen=True, tag=2):
    """They may be read soon."""


class Pace(Struct, array_like=True, frozen=True):
    """Where a training job is. All its ranks give the same `job`."""

    job: Id
    step: Offset
    step_seconds: Annotated[float, Meta(gt=0, le=1e9)]
    epoch_start: Offset  # as steps
    epoch_stop: Offset


class Announcing(Struct, array_like=True, frozen=True, tag=3):
    """A loader will read each range at a step."""

    pace: Pace
    steps: list[Offset]


class Doubting(Struct, array_like=True, frozen=True, tag=4):
    """They failed their checksums."""


class Unpinning(Struct, array_like=True, frozen=True, tag=5):
    """With no ranges: none of the bucket's pages is to stay pinned, in any cache."""


Purpose = Reading | Keeping | Guessing | Announcing | Doubting | Unpinning


class Run(Struct, array_like=True, frozen=True, gc=False, order=True):
    """Part of a range, and where it lies."""

    range: _Number
    offset: _Size  # in the block
    length: _Size
    peer: str  # an address, or "" for the cache that was asked
    tier: Tier
    position: Offset  # in the bucket's file in that tier


class Located(Struct, array_like=True):
    runs: list[Run]  # in order; what they leave out is to be read from the nodes
    tables: list[bytes]  # by layout
    coming: bool = False  # more is on its way, so ask again
    fetched_bytes: int = 0  # how much of the ranges the nodes are sending because of this request
    full: bool = False  # a tier had no room for some of what it was to keep


class Locate(Request[Located]):
    layouts: Annotated[list[Layout], Meta(max_length=MAX_RANGES)]
    ranges: Annotated[list[Range], Meta(max_length=MAX_RANGES)]
    purpose: Purpose
    again: bool = False  # it only asks how an earlier one is getting on


class OpenTiers(Request[list[Tier]]):
    """On this host only. The reply names the cache's tiers, and the bucket's file in each comes with it."""


class ReadTiers(Request[None]):
    """From another host. Send each (tier, position, length), in order."""

    places: Annotated[list[tuple[Tier, Offset, _Size]], Meta(max_length=MAX_MESSAGE_BYTES // 1024)]

    def reply_bytes(self) -> int:
        return sum(length for _, _, length in self.places)


class Ping(Request[None]):
    pass
