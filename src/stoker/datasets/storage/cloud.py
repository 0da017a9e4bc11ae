"""A dataset's objects in S3, Azure or GCS, read through this host's scratch.

Which objects they are comes from the origin's listing alone, so all hosts agree on it whatever their scratch holds.
Nothing can pin them: a change is an error when it is met.
"""

import bisect
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from stoker.client.cache.messages import Pace
from stoker.client.origins import Entry, open_origin
from stoker.datasets.storage import scratch, shelf
from stoker.datasets.storage.base import Piece, Storage
from stoker.datasets.storage.braces import named_by
from stoker.datasets.storage.objects import INDEXES, Objects, ObjectsWriter, is_litter
from stoker.datasets.storage.overlap import overlapped
from stoker.errors import AccessDenied, Conflict, Corrupt, InvalidInput, NotFound
from stoker.format.checksum import crc32c
from stoker.format.extents import OriginExtent
from stoker.format.table import Table, TableWriter

_COPY_BYTES = 64 * 2**20
_MARK_OBJECTS = 1900  # between two landmarks: two pages of a listing, with some room for more
_PLAIN_KEY = re.compile(r"[\w=+-][\w=+.-]*(/[\w=+-][\w=+.-]*)*", re.ASCII)  # after which a listing can start


class CloudStorage(Storage):
    """Its version is the objects' digest, and the time of the latest: those that come later are no part of it."""

    is_far = True

    def __init__(self, url: str, version: str | None = None) -> None:
        scheme, _, rest = url.partition("://")
        bucket, _, self._key = rest.partition("/")
        self._origin = open_origin(f"{scheme}://{bucket}")
        self.url = f"{self._origin.url}/{self._key}"
        if version is None:
            table, self.version = self._list_objects(lambda entry: True)
            with shelf.turn(self._name):
                self.objects = Objects(shelf.find(self._name) or shelf.keep(self._name, table.encode()))
        elif re.fullmatch(r"[0-9a-f]+:-?[0-9]{1,18}", version):
            self.version = version
        else:
            raise InvalidInput(f"{version!r:.80} is no version of {self.url}; pass what state_dict() returned")

    def at(self, version: str) -> Storage:
        """Objects that have been added since are no obstacle."""
        earlier = CloudStorage(self.url, version)
        try:
            earlier.objects = Objects(earlier._list_again())
        except Conflict:
            raise NotFound(f"the objects in {self.url} have changed since, and no earlier version is kept") from None
        return earlier

    def close(self) -> None:
        pass

    def read_into(self, pieces: Sequence[Piece], targets: Sequence[memoryview]) -> None:
        scratch.read_into(list(zip(self._extents(pieces), targets, strict=True)))
        for (number, _, _, crc), target in zip(pieces, targets, strict=True):
            if crc not in (None, crc32c(target)):
                raise Corrupt(f"{self.objects.key(number)!r} does not match the index of {self.url}; copy it again")

    def can_prefetch(self) -> bool:
        return scratch.is_on()

    def prefetch(self, pieces: Sequence[Piece], steps: Sequence[int], pace: Pace) -> None:
        if pieces:
            scratch.fill(list(self._extents(pieces)))

    def derived(self, name: str, build: Callable[[], TableWriter]) -> Table:
        name = shelf.name_for(self.objects.digest, name)
        with shelf.turn(name):
            return shelf.find(name) or self._fetch(self.objects.folder, name) or shelf.keep(name, build().encode())

    def publish(self, tables: dict[str, Table]) -> None:
        """Store derived tables beside the data, and landmarks by which its listing can be done in parts at once."""
        objects, marks = self.objects, TableWriter()
        for name, table in tables.items():
            self._origin.write(objects.folder + INDEXES + shelf.name_for(objects.digest, name), [table.data])
        keys = marks.blobs("keys")
        for key in filter(_PLAIN_KEY.fullmatch, map(objects.key, range(_MARK_OBJECTS, len(objects), _MARK_OBJECTS))):
            keys.append(key.encode())
        if len(keys) and not self.url.startswith("az://"):  # Azure's listings always start from the beginning
            name = shelf.name_for("landmarks", objects.folder)
            self._origin.write(objects.folder + INDEXES + name, map(memoryview, marks.encode()))

    def _extents(self, pieces: Sequence[Piece]) -> Iterator[OriginExtent]:
        objects, validators = self.objects, self.objects.table.blobs("validators")
        for number, start, stop, _ in pieces:
            url, beyond = f"{self._origin.url}/{objects.key(number)}", objects.sizes[number] - stop
            yield OriginExtent(stop - start, url, start, validators.text(number), beyond)

    @property
    def _name(self) -> str:
        return shelf.name_for(self.url, self.version)

    def _fetch(self, folder: str, name: str) -> Table | None:
        """What `publish` stored. One that is damaged or out of reach is as good as none."""

        def parts(entry: Entry) -> Iterator[memoryview]:
            for start in range(0, entry.size, _COPY_BYTES):
                part = memoryview(bytearray(min(_COPY_BYTES, entry.size - start)))
                self._origin.read_into([(OriginExtent(len(part), entry.key, start, entry.validator), part)])
                yield part

        with suppress(AccessDenied, Conflict, Corrupt):
            (entry,) = self._origin.stat([folder + INDEXES + name])
            if entry and entry.size:
                return shelf.keep(name, parts(entry))
        return None

    def _find_objects(self) -> Table:
        with shelf.turn(self._name):
            return shelf.find(self._name) or self._list_again()

    def _list_again(self) -> Table:
        digest, _, latest = self.version.partition(":")
        known = Objects(kept) if (kept := shelf.find(self._name)) else None

        def belongs(entry: Entry) -> bool:
            if known is None:
                return _milliseconds(entry) <= int(latest)
            at = bisect.bisect_left(range(len(known)), entry.key, key=known.key)
            return at < len(known) and known.key(at) == entry.key

        with suppress(NotFound):
            table, version = self._list_objects(belongs)
            if version.partition(":")[0] == digest:
                return kept or shelf.keep(self._name, table.encode())
        raise Conflict(f"the objects in {self.url} have changed since it was opened; open the dataset again")

    def _list_objects(self, belongs: Callable[[Entry], bool]) -> tuple[TableWriter, str]:
        folder, entries = self._selected()
        objects = ObjectsWriter(table := TableWriter(), folder)
        validators, litter, latest = table.blobs("validators"), 0, 0
        for entry in entries:
            if is_litter(name := entry.key.removeprefix(folder)):
                litter += INDEXES not in name
            elif belongs(entry):
                objects.add(name, entry.size, entry.validator if entry.size else 0)  # as a caching bucket has it
                validators.append(entry.validator.encode())
                latest = max(latest, _milliseconds(entry))
        if not len(validators):
            raise NotFound(f"there is no data at {self.url}; check the URL")
        objects.finish(litter)
        return table, f"{table.facts['digest']}:{latest}"

    def _selected(self) -> tuple[str, Iterator[Entry]]:
        folder = self._key and self._key.removesuffix("/") + "/"
        first = list(itertools.islice(entries := self._under(folder), 256))
        if folder == self._key or len(first) == 256 or not all(is_litter(e.key.removeprefix(folder)) for e in first):
            return folder, itertools.chain(first, entries)
        found: dict[str, Entry] = {}

        def existing(keys: list[str]) -> set[str]:
            found.update((entry.key, entry) for entry in self._origin.stat(keys) if entry)
            return found.keys() & keys

        def named(key: str) -> Iterator[Entry]:
            if not (head := found.get(key) or next(rest := self._under(key), None)):
                raise NotFound(f"there is nothing at {self._origin.url}/{key[:-1]}; check the braces")
            return iter([head]) if key in found else itertools.chain([head], rest)

        folder, keys = named_by(self._key, existing)
        return folder, itertools.chain.from_iterable(map(named, keys))

    def _under(self, folder: str) -> Iterator[Entry]:
        """Landmarks only say where to cut a long listing, so stale ones do no harm."""
        yield from (first := list(itertools.islice(entries := self._origin.list(folder), _MARK_OBJECTS)))
        if len(first) < _MARK_OBJECTS or not (table := self._fetch(folder, shelf.name_for("landmarks", folder))):
            yield from entries
            return
        marks = table.blobs("keys")
        cuts = [first[-1].key, *sorted({key for key in map(marks.text, range(len(marks))) if key > first[-1].key})]
        for part in overlapped(self, partial(self._between, folder), itertools.pairwise(cuts)):
            yield from part
        yield from self._origin.list(folder, cuts[-1])

    def _between(self, folder: str, ends: tuple[str, str]) -> list[Entry]:
        return list(itertools.takewhile(lambda entry: entry.key <= ends[1], self._origin.list(folder, ends[0])))


def _milliseconds(entry: Entry) -> int:
    return round(entry.modified * 1000)
