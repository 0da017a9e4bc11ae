"""What every format offers, and how one picks its files."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from stoker.datasets.storage.base import Piece, Storage
from stoker.datasets.storage.objects import Objects
from stoker.errors import InvalidInput
from stoker.format.table import Table, TableWriter

Sample = dict[str, Any]

COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz")

_MAGICS = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh91AY&SY": "bzip2", b"\xfd7zXZ\0": "xz"}
_BLOCK_BYTES, _WINDOW_BLOCKS, _MAX_BLOCKS = 2**20, 256, 2**20  # saved runs depend on these


class Options(Struct, frozen=True, omit_defaults=True):
    format: str | None = None
    seq_len: int | None = None
    dtype: str | None = None
    labels: bool = False
    columns: tuple[str, ...] | None = None
    lenient: bool = False  # for `check`: a line that is no object is a sample that fails when it is read


class Summary(Struct, frozen=True):
    identity: str  # the format and its options
    samples: int
    bytes: int  # that reading them all takes
    unused: int = 0  # how many objects, and members of them, are no part of any sample
    classes: list[str] = []


class Fetch(NamedTuple):
    """Some samples, as what to read and then what to make of it. The two may be far apart in time."""

    pieces: list[Piece]
    finish: Callable[[list[bytes]], list[Sample]]


class Format(ABC):
    random_access = True  # whether a true shuffle costs no more than reading in order

    def __init__(self, storage: Storage, table: Table) -> None:
        self._storage = storage
        self._objects = storage.objects
        self.summary = table.fact("summary", Summary)

    @staticmethod
    @abstractmethod
    def scan(storage: Storage, options: Options, table: TableWriter) -> Summary:
        """Go through the data once, checking it and filling the table."""

    @abstractmethod
    def fetch(self, numbers: Sequence[int]) -> Fetch: ...

    @abstractmethod
    def place(self, number: int) -> tuple[int, str]:
        """The object that a sample is in, and where in it, in words."""

    def blocks(self) -> tuple[Sequence[int], int]:
        """For a block shuffle: the first sample of each block, and how many blocks are mixed at a time."""
        count = self.summary.samples
        step = max(_BLOCK_BYTES * count // max(self.summary.bytes, 1), -(-count // _MAX_BLOCKS))
        return range(0, count, step), _WINDOW_BLOCKS


class RunsWriter:
    """Which samples each object holds, for formats in which it is many."""

    def __init__(self, table: TableWriter) -> None:
        self._objects = table.numbers("run objects")
        self._starts = table.numbers("run starts")

    def start(self, object: int, first_sample: int) -> None:
        self._objects.append(object)
        self._starts.append(first_sample)


class Runs:
    def __init__(self, table: Table) -> None:
        self.objects = table.numbers("run objects")
        self.starts = table.numbers("run starts")

    def find(self, sample: int) -> int:
        return bisect.bisect_right(self.starts, sample) - 1

    def object_of(self, sample: int) -> int:
        return self.objects[self.find(sample)]


def files_named(objects: Objects, suffixes: tuple[str, ...], what: str) -> list[int]:
    """Those with one of the suffixes, compressed or not, leaving out the notes beside them; or else the only file."""
    endings = tuple(suffix + packing for suffix in suffixes for packing in ("", *COMPRESSED))
    files = [file for file in range(len(objects)) if objects.name(file).lower().endswith(endings)]
    if not files and len(objects) > 1:
        raise InvalidInput(
            f"cannot tell which of {len(objects):,} objects hold {what}; name them *{suffixes[0]}, or give one"
        )
    return files or [0]


def compression_of(start: bytes) -> str | None:
    return next((name for magic, name in _MAGICS.items() if start.startswith(magic)), None)


def refuse_compressed(key: str, start: bytes) -> None:
    if name := compression_of(start):
        raise InvalidInput(
            f"{key!r} is compressed with {name}, so no sample can be read without all before it; "
            "make a plain copy with `stoker dataset index URL --repack NEW_URL`"
        )
