"""What the catalog knows about a version: its description, and the plan for reading it."""

from typing import Annotated, Self

from msgspec import Meta, Struct

from stoker.format.extents import Extent, Length, Offset
from stoker.format.ids import Id
from stoker.format.layout import Crc

PLAN_PAGE_BYTES = 2**30  # one plan covers at most this much of an object
# A whole object up to this size is checked against its own CRC, which spares reading whole pages around it.
SMALL_BYTES = 2**20


class Attributes(Struct, frozen=True, omit_defaults=True):
    """The optional parts of a version."""

    metadata: dict[str, str] = {}
    blake3: Annotated[bytes, Meta(min_length=32, max_length=32)] | None = None
    etag: Annotated[str, Meta(max_length=128)] | None = None
    part_sizes: Annotated[tuple[Offset, ...], Meta(max_length=50_000)] = ()


class ObjectInfo(Struct, array_like=True, frozen=True, gc=False):
    """One version of an object."""

    key: str
    size: int
    version: str  # opaque, and never used again
    modified: float  # seconds since 1970, by the catalog's clock
    crc32c: int
    metadata: dict[str, str] = {}


class VersionInfo(ObjectInfo, frozen=True):
    """A version in a bucket's history."""

    ended: float | None = None  # when it was replaced or deleted; None for the current one


class Source(Struct, array_like=True, frozen=True, gc=False, tag=4):
    """A range of an existing version, which a commit resolves into extents."""

    length: Length
    version: Id
    offset: Offset

    def cut(self, skip: int, length: int) -> Self:
        return type(self)(length, self.version, self.offset + skip)


class Plan(Struct, array_like=True, frozen=True, gc=False):
    """A version and those of its extents that cover the range asked for.

    The extents are hints, which the keeper may change. The version's bytes never change.
    """

    version: Id
    size: Offset
    crc32c: Crc
    position: Offset  # where in the object the first extent starts
    extents: list[Extent]
