"""WebDataset's tars: neighbouring members whose names agree up to the first dot are the fields of one sample."""

import bisect
import posixpath
import tarfile
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from stoker.datasets.formats.base import Sample, files_named, refuse_compressed
from stoker.datasets.index import Index, Names, Storage, is_litter
from stoker.errors import InvalidInput

_RECORD_BYTES = 512
_MAX_SAMPLE_BYTES = 2**32 - 1
_MAX_FIELDS = 2**16


class Tars:
    identity = "tar"

    def __init__(self, storage: Storage, index: Index) -> None:
        self._storage = storage
        self._shards: list[str] = []
        self._shard_starts: list[int] = []  # the number of each one's first sample
        self._fields: dict[str, int] = {}
        # For each sample:
        self._keys = Names()
        self._offsets = array("Q")
        self._first_members = array("Q")
        # For each member:
        self._member_fields = array("H")
        self._member_offsets = array("I")  # from its sample's
        self._member_sizes = array("I")

        files = files_named(index, (".tar", ".tgz"), "tars")
        self.unused = len(index) - len(files)
        for file in files:
            with storage.open(shard := index.key(file)) as stream:
                self._add_shard(shard, _members(shard, stream, index.sizes[file]))
        self._first_members.append(len(self._member_sizes))
        self._field_names = list(self._fields)
        if not len(self):
            raise InvalidInput(f"no tar, {self._shards[0]!r} among them, has a sample; name members as in 0001.jpg")

    def _add_shard(self, shard: str, members: Iterator[tarfile.TarInfo]) -> None:
        self._shards.append(shard)
        self._shard_starts.append(len(self))
        seen: set[str] = set()
        current, fields = None, set()
        for member in members:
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
                seen.add(key)
                current, fields = key, {"__key__"}
                self._keys.append(key)
                self._offsets.append(member.offset_data)
                self._first_members.append(len(self._member_sizes))
            if field in fields:
                raise InvalidInput(f"in {shard!r}, {name!r} gives its sample a second {field!r}; keep one of them")
            fields.add(field)
            offset, number = member.offset_data - self._offsets[-1], self._fields.setdefault(field, len(self._fields))
            if offset + member.size > _MAX_SAMPLE_BYTES or number == _MAX_FIELDS:
                raise InvalidInput(
                    f"in {shard!r}, {name!r} is past the limit of 4 GiB in a sample or {_MAX_FIELDS:,} field names; "
                    "a field's name is all that follows the first dot"
                )
            self._member_fields.append(number)
            self._member_offsets.append(offset)
            self._member_sizes.append(member.size)

    def __len__(self) -> int:
        return len(self._offsets)

    def read(self, numbers: Sequence[int]) -> list[Sample]:
        samples: list[Sample] = []
        ranges, places = [], []
        for number in numbers:
            shard = self._shards[bisect.bisect_right(self._shard_starts, number) - 1]
            samples.append({"__key__": self._keys[number]})
            for member in range(self._first_members[number], self._first_members[number + 1]):
                start = self._offsets[number] + self._member_offsets[member]
                ranges.append((shard, start, start + self._member_sizes[member]))
                places.append((samples[-1], self._field_names[self._member_fields[member]]))
        for (sample, field), data in zip(places, self._storage.get_ranges(ranges), strict=True):
            sample[field] = data
        return samples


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
