"""The requests by which a bucket's writes are copied to its origin."""

from typing import Annotated

from msgspec import Meta, Struct, field

from stoker.catalog.messages import MAX_BATCH_KEYS
from stoker.format.extents import Offset
from stoker.format.ids import Id
from stoker.transport.service import Request

TURN_SECONDS = 10.0  # the longest that a mirror which died holds up the next

_Text = Annotated[str, Meta(max_length=4096)]
_Batch = Meta(max_length=MAX_BATCH_KEYS)


class Item(Struct, array_like=True, frozen=True):
    key: str
    version: Id
    size: int | None  # None for a delete
    replaced: bool = False  # by a later write or delete
    validator: str | None = None  # of one that is watched: what the origin should have...
    doubted_until: float = 0.0  # ...unless somebody has written there since, too late for it to be a request of ours


class Outcome(Struct, array_like=True, frozen=True):
    version: Id
    validator: _Text | None = None  # of what was written
    passed_over: bool = False  # it has been replaced, and could never be copied


class Work(Struct, frozen=True):
    """At most one of the lists has anything. With none, the sender has no turn."""

    through: int
    busy: bool = False  # there is work, but another mirror has the turn
    watch: list[Item] = []  # ask the origin whether it still has these
    rescue: list[Item] = []  # fetch these, whose bytes the next to be sent would destroy
    send: list[Item] = []  # in any order


class AdvanceMirror(Request[Work]):
    """Take or keep the turn, report on the last work, and get the next."""

    turn: Id
    through: Offset | None = None  # the last sequence number to copy; None is the latest
    watch_all: bool = False  # however lately they were asked about
    sent: Annotated[list[Outcome], _Batch] = field(default_factory=list)
    watched: Annotated[dict[Id, bool], _Batch] = field(default_factory=dict)  # whether each may be left as it is
    lost: list[Id] = field(default_factory=list)  # to be rescued, but somebody else has changed them at the origin


class RenewMirror(Request[bool]):
    """The reply is whether the turn is still the sender's."""

    turn: Id


class LeaveMirror(Request[None]):
    turn: Id
    sent: Annotated[list[Outcome], _Batch]
    failure: _Text | None


class Rescue(Request[None]):
    """Give a version the extents of an upload's part that has the same bytes."""

    version: Id
    part: Id


class ListMirrorsDue(Request[list[str]]):
    """The names of the buckets that have work for a mirror."""
