"""The requests that hosts' caches send to the catalog, and what it tells of them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from stoker.format.extents import Offset
from stoker.format.ids import Id
from stoker.transport.service import Request

BEAT_SECONDS = 2

_Name = Annotated[str, Meta(max_length=512)]


class TierUse(Struct, frozen=True):
    used_bytes: Offset
    total_bytes: Offset
    evicted_bytes: Offset


class CacheBeat(Request[dict[Id, str]]):
    """The reply is the address of each cache in the sender's group, by id."""

    id: Id
    address: _Name
    host: _Name
    peers: Offset  # that it is using
    tiers: Annotated[dict[_Name, TierUse], Meta(max_length=8)]
    counts: Annotated[dict[_Name, Offset], Meta(max_length=64)]


class CacheInfo(Struct, frozen=True):
    """As of its last beat."""

    id: str
    state: Literal["up", "down"]
    address: str
    host: str
    peers: int
    tiers: dict[str, TierUse]
    counts: dict[str, int]


class ListCaches(Request[list[CacheInfo]]):
    pass


class GetPublicKey(Request[bytes]):
    """The one that tokens are checked with."""
