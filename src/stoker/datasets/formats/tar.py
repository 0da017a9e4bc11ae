"""WebDataset's tars: neighbouring members whose names agree up to the first dot are the fields of one sample."""

import io
import posixpath
import tarfile
import unicodedata
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from stoker.datasets.formats.base import (
    Create,
    Fetch,
    ManyToAnObject,
    Options,
    RunsWriter,
    Sample,
    Summary,
    files_named,
    refuse_compressed,
)
from stoker.datasets.storage.base import Piece, Storage
from stoker.datasets.storage.objects import is_litter
from stoker.datasets.storage.overlap import streams
from stoker.errors import InvalidInput
from stoker.format.checksum import crc32c
from stoker.format.table import Table, TableWriter

_RECORD_BYTES = 512
_MAX_SAMPLE_BYTES = 2**32 - 1
_MAX_FIELDS = 2**16
_READ_BYTES = 2**20


class Tars(ManyToAnObject):
    """A sample is read as one range, from the bytes of its first member to the end of its last."""

    @staticmethod
    def scan(storage: Storage, options: Options, table: TableWriter) -> Summary:
        objects, scan = storage.objects, _Scan(table)
        files = files_named(objects, (".tar", ".tgz"), "tars")
        for file, stream in streams(storage, files):
            scan.runs.start(file, len(scan.keys))
            with stream:
                scan.add_shard(objects.key(file), stream, objects.sizes[file])
        if not len(scan.keys):
            raise InvalidInput(
                f"no tar, {objects.key(files[0])!r} among them, has a sample; name members as in 0001.jpg"
            )
        scan.first_members.append(len(scan.member_sizes))
        table.facts["fields"] = list(scan.fields)
        return Summary("tar", len(scan.keys), sum(scan.member_sizes), len(objects) - len(files) + scan.unused)

    def __init__(self, storage: Storage, table: Table) -> None:
        super().__init__(storage, table)
        self._fields = table.fact("fields", list[str])
        self._keys, self._offsets, self._crcs = table.blobs("keys"), table.numbers("offsets"), table.numbers("crcs")
        self._first_members = table.numbers("first members")
        self._member_fields = table.numbers("member fields")
        self._member_offsets = table.numbers("member offsets")
        self._member_sizes = table.numbers("member sizes")

    def fetch(self, numbers: Sequence[int]) -> Fetch:
        return Fetch(list(map(self._span, numbers)), lambda spans: list(map(self._sample, numbers, spans)))

    def place(self, number: int) -> str:
        return self._keys.text(number)

    def write(self, object: int, kept: NDArray[np.bool_], create: Create) -> None:
        with create(self._objects.name(object)) as file, tarfile.open(fileobj=file, mode="w", encoding="utf-8") as tar:
            for number, span in self._stored(object, kept):
                key = (sample := self._sample(number, span)).pop("__key__")
                for field, data in sample.items():
                    (member := tarfile.TarInfo(f"{key}.{field}")).size = len(data)
                    tar.addfile(member, io.BytesIO(data))

    def _span(self, number: int) -> Piece:
        start, last = self._offsets[number], self._first_members[number + 1] - 1
        stop = start + self._member_offsets[last] + self._member_sizes[last]
        return self.object_of(number), start, stop, self._crcs[number]

    def _sample(self, number: int, span: bytes) -> Sample:
        sample: Sample = {"__key__": self._keys.text(number)}
        for member in range(self._first_members[number], self._first_members[number + 1]):
            start = self._member_offsets[member]
            sample[self._fields[self._member_fields[member]]] = span[start : start + self._member_sizes[member]]
        return sample


class _Scan:
    def __init__(self, table: TableWriter) -> None:
        self.runs = RunsWriter(table)
        self.fields: dict[str, int] = {}
        self.unused = 0
        self._last: tuple[str, set[str]] = "", set()  # the latest sample's key and fields
        # For each sample:
        self.keys = table.blobs("keys")
        self._offsets = table.numbers("offsets")
        self._crcs = table.numbers("crcs", "I")
        self.first_members = table.numbers("first members")
        # For each member:
        self._member_fields = table.numbers("member fields", "H")
        self._member_offsets = table.numbers("member offsets", "I")  # from its sample's
        self.member_sizes = table.numbers("member sizes", "I")

    def add_shard(self, shard: str, stream: BinaryIO, size: int) -> None:
        seen: set[str] = set()
        current, fields, summed = None, set(), 0
        for member in _members(shard, stream, size):
            name = unicodedata.normalize("NFC", posixpath.normpath(member.name)).lstrip("/")
            folder, leaf = posixpath.split(name)
            stem, _, field = leaf.partition(".")
            if not (stem and field) or is_litter(name):
                self.unused += 1
                continue
            key, field = posixpath.join(folder, stem), field.lower()
            if problem := _unreadable(member):
                raise InvalidInput(f"in {shard!r}, {name!a} {problem}")
            if key != current:
                if key in seen:
                    raise InvalidInput(
                        f"in {shard!r}, {name!r} is not next to the other members of its sample; "
                        "make the tar again with --sort=name"
                    )
                if current is None and key == self._last[0] and field not in self._last[1]:
                    raise InvalidInput(f"in {shard!r}, {name!r} belongs to the shard before; cut between samples")
                seen.add(key)
                current, fields, summed = key, {"__key__"}, member.offset_data
                self.keys.append(key.encode())
                self._offsets.append(member.offset_data)
                self._crcs.append(0)
                self.first_members.append(len(self.member_sizes))
            if field in fields:
                raise InvalidInput(f"in {shard!r}, {name!r} gives its sample a second {field!r}; keep one of them")
            fields.add(field)
            self._last = key, fields
            offset, number = member.offset_data - self._offsets[-1], self.fields.setdefault(field, len(self.fields))
            if offset + member.size > _MAX_SAMPLE_BYTES or number == _MAX_FIELDS:
                raise InvalidInput(
                    f"in {shard!r}, {name!r} is past the limit of 4 GiB in a sample or {_MAX_FIELDS:,} field names; "
                    "a field's name is all that follows the first dot"
                )
            self._member_fields.append(number)
            self._member_offsets.append(offset)
            self.member_sizes.append(member.size)
            self._sum(stream, summed, summed := member.offset_data + member.size)

    def _sum(self, stream: BinaryIO, start: int, stop: int) -> None:
        stream.seek(start)
        for at in range(start, stop, _READ_BYTES):
            self._crcs[-1] = crc32c(stream.read(min(_READ_BYTES, stop - at)), self._crcs[-1])


def _unreadable(member: tarfile.TarInfo) -> str | None:
    if any(0xD800 <= ord(character) < 0xE000 for character in member.name):
        return "has a name that is not UTF-8; rename it"
    if member.issparse():
        return "is a sparse file; make the tar again without --sparse"
    if not member.isreg():
        return "is a link or a device; make the tar again with --dereference --hard-dereference"
    return None


def _members(shard: str, stream: BinaryIO, size: int) -> Iterator[tarfile.TarInfo]:
    """All but folders, also of tars that were joined with `cat`.

    At a header that is cut or damaged `tarfile` stops as if that were the end, so where it stops is checked.
    """
    refuse_compressed(shard, stream.read(16))
    position, last = 0, None

    def damaged(cause: str) -> InvalidInput:
        place = f"after the member {last!r}" if last else "before any member"
        return InvalidInput(f"{shard!r} {cause} at byte {position:,}, {place}; copy or make it again")

    while True:
        stream.seek(position)
        try:
            archive = tarfile.TarFile(fileobj=stream, encoding="utf-8")
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                if member.size < 0 or archive.offset <= position:
                    raise damaged("has a damaged header")
                if archive.offset > size:
                    raise InvalidInput(f"{shard!r} is cut short inside {member.name!r}; copy or make it again")
                position, last = archive.offset, member.name
                if not member.isdir():
                    yield member
        except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
            raise damaged(f"is not a whole tar ({error})") from error
        stream.seek(position)
        if (record := stream.read(_RECORD_BYTES)) != bytes(_RECORD_BYTES):
            raise damaged("has a damaged header" if len(record) == _RECORD_BYTES else "is cut short")
        ends = 0
        while record and not record.strip(b"\0"):
            position, record, ends = position + len(record), stream.read(_RECORD_BYTES), ends + 1
        if not record:
            return
        if ends < 2 or position % tarfile.RECORDSIZE:  # not how a tar ends, so members may be missing
            raise damaged("has zeros where a header should be, ending")
