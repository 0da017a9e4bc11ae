"""The requests with which a store is kept: collection, repair, compaction and backups.

All take an administrator's token, but for those under "Moving", which take the one that `KeepBucket` gives.
"""

from typing import Annotated

from msgspec import Meta, Struct

from stoker.catalog.messages import Grant, Policy, Seconds
from stoker.format.extents import Length, Offset
from stoker.format.ids import Id, Stem
from stoker.format.layout import Code, Layout
from stoker.transport.service import Request

_Limit = Annotated[int, Meta(ge=1, le=2**20)]

Place = tuple[Id, Id]  # a node, and a chunk on it
Range = tuple[Offset, Length]

# Collection


class Collected(Struct, frozen=True):
    versions: int = 0
    more: bool = False  # the step stopped at its limit


class Collect(Request[Collected]):
    """One step: end what has lapsed, drop dead versions, and condemn the blocks that nothing keeps."""

    grace_seconds: Seconds  # since a version was replaced or deleted
    notice_seconds: Seconds  # since a lease or pin was first seen to have expired
    limit: _Limit


class Garbage(Struct):
    """What collection would take now, and how many dead versions it would leave for each reason."""

    versions: int = 0
    bytes: int = 0
    in_grace: int = 0
    in_history: int = 0
    in_snapshots: int = 0
    pinned: int = 0
    unmirrored: int = 0
    backup_bytes: int = 0  # of chunks that only backups hold
    waiting_bytes: int = 0  # of condemned chunks on nodes that are down
    paused: bool = False  # the catalog has been restored, and that has not been confirmed


class GetGarbage(Request[Garbage]):
    grace_seconds: Seconds


class Warrant(Struct, array_like=True, frozen=True):
    token: bytes
    node: Id
    chunks: list[Id]
    chunk_bytes: int


class GetWarrants(Request[list[Warrant]]):
    """For each node that is up and not skipped, some of its condemned chunks. None is of a block that is lost."""

    skip: list[Id]
    limit: _Limit


class ForgetChunks(Request[None]):
    """These condemned chunks have been deleted."""

    places: list[Place]


class ListEndedLeases(Request[dict[Stem, int]]):
    """Each lease that has ended, and how many shards have been searched for what it abandoned."""


class AdvanceLeases(Request[None]):
    """These nodes have been searched up to this shard. With `done` that was the last, and the leases are forgotten.

    It does nothing if a node that may yet come back is not among them.
    """

    leases: list[Stem]
    nodes: list[Id]
    shards: Offset
    done: bool


class Strays(Struct, array_like=True, frozen=True):
    condemned: list[Id]
    abandoned: list[Id]  # under a lease that has ended
    unknown: list[Id]  # under no lease that the catalog knows


class FindStrays(Request[Strays]):
    """Which of a node's chunks are in no layout, and cannot be committed either."""

    node: Id
    chunks: list[Id]


class CondemnStrays(Request[None]):
    """Condemn those of the chunks that are abandoned or unknown."""

    node: Id
    sizes: dict[Id, Offset]


# Health


class BlockState(Struct, array_like=True, frozen=True):
    bucket: Id
    layout: Layout
    damaged: list[int]  # the chunks that were found missing or wrong
    orphaned: bool  # no version refers to it, so at most a backup needs it
    fills: bool = False  # its bytes are at an origin too, so losing it costs only time


class GetBlocks(Request[list[BlockState]]):
    """Those of the blocks that have not been condemned."""

    blocks: list[Id]


class ListBlocks(Request[list[BlockState]]):
    after: bytes
    limit: _Limit


class ListUnscrubbed(Request[list[BlockState]]):
    """Blocks that a reader has complained of, and then those that were last checked longest ago."""

    age_seconds: Seconds
    limit: _Limit


class Endangered(Struct, array_like=True, frozen=True):
    blocks: list[Id]
    cursor: tuple[int, bytes]


class ListEndangered(Request[Endangered]):
    """Blocks with chunks that are damaged or on absent nodes: those with least to spare first, the lost last."""

    absent: list[Id]
    cursor: tuple[int, bytes]
    limit: _Limit


class RecordScrub(Request[None]):
    damaged: list[Place]
    sound: list[Place]  # among those that had been recorded as damaged
    scrubbed: list[Id]


class Victim(Struct, frozen=True):
    bucket: str
    key: str
    version: str
    current: bool  # or else only a snapshot, the history or an upload has it


class ListVictims(Request[list[Victim]]):
    """The versions that have bytes in these ranges of a block."""

    block: Id
    ranges: Annotated[list[Range], Meta(max_length=1024)]
    limit: _Limit


class CheckCatalog(Request[list[str]]):
    """What is wrong inside the catalog itself."""


class KeeperBeat(Request[None]):
    problems: Annotated[list[Annotated[str, Meta(max_length=4096)]], Meta(max_length=64)]


# Moving


class KeptBucket(Struct, frozen=True):
    id: Id
    name: str | None  # None once deleted, when a backup may still hold its blocks
    code: Code
    policy: Policy
    created: float
    now: float  # by the catalog's clock


class ListKeptBuckets(Request[list[KeptBucket]]):
    pass


class KeepBucket(Request[Grant]):
    id: Id


class SwapLayout(Request[bool]):
    """Compare and set. The chunks of whichever layout loses, and only it has, are condemned."""

    old: Layout
    new: Layout
    found: bool = False  # the new chunks are strays that were found on nodes, and stay so if the swap fails
    gaps: tuple[Place, ...] = ()  # in the new layout: chunks that are known not to be there


class Loose(Struct, array_like=True, frozen=True):
    layout: Layout
    ranges: list[Range]  # what versions refer to: in order, and apart
    extents: int


class ListLoose(Request[list[Loose]]):
    """Blocks that are small or mostly unused, and have been for `age_seconds`."""

    age_seconds: Seconds
    after: bytes


class Repack(Request[None]):
    """The new block is these ranges of old ones, end to end. Point every extent in them at it."""

    layout: Layout
    sources: list[tuple[Id, list[Range]]]


# Backups


class BackupInfo(Struct, frozen=True):
    id: str
    created: float
    path: str
    scheduled: bool
    finished: bool


class ListBackups(Request[list[BackupInfo]]):
    """Oldest first."""


class DeleteBackup(Request[None]):
    """Stop holding its blocks."""

    id: Id


class ConfirmRestore(Request[bool]):
    """Let collection go on. The reply is whether it had been paused."""
