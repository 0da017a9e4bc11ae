"""A dataset's files on this host, read where they are. Nothing can pin them, so a change is an error when it is met."""

import hashlib
import itertools
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from stoker.datasets.storage import shelf
from stoker.datasets.storage.base import Piece, Storage
from stoker.datasets.storage.braces import named_by
from stoker.datasets.storage.objects import Objects, ObjectsWriter, is_litter
from stoker.errors import Conflict, InvalidInput, NotFound, from_os_error
from stoker.format.checksum import crc32c
from stoker.format.table import Table, TableWriter

_File = tuple[str, int, int, int]  # name, size, and when its bytes and its inode last changed

_READ_BYTES = 2**20
_READERS = 8
_BATCH_FILES = 1024


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise from_os_error(error, f"read {path!r}") from error


def _describe(name: str, status: os.stat_result) -> _File:
    return name, status.st_size, status.st_mtime_ns % 2**64, status.st_ctime_ns % 2**64


def _walk(root: str, folder: str, above: list[os.stat_result]) -> Iterator[str]:
    """In key order. Links are followed, since a dataset is often a tree of them."""
    with _reading((root + folder).removesuffix("/")):
        status = os.stat(root + folder)
        if any(os.path.samestat(status, other) for other in above):
            raise InvalidInput(f"{root + folder!r} is a link to a folder that holds it; remove the link")
        with os.scandir(root + folder) as entries:
            names = sorted(folder + entry.name + "/" * entry.is_dir() for entry in entries)
    for name in names:
        if name.endswith("/") and not is_litter(name + "any"):
            yield from _walk(root, name, [*above, status])
        else:
            yield name


def _files_among(paths: list[str]) -> set[str]:
    """On a disk that ignores case, two spellings are one file."""
    found = [path for path in paths if os.path.lexists(path) and not os.path.isdir(path)]
    return {path for path in found if not (path.endswith(".IDX") and path[:-3] + "idx" in found)}


def _checksum(path: str) -> int:
    crc = 0
    with _reading(path), open(path, "rb", buffering=0) as file:
        while data := file.read(_READ_BYTES):
            crc = crc32c(data, crc)
    return crc


def _indexed(table: Table) -> Iterator[tuple[_File, int]]:
    objects = Objects(table)
    names = map(objects.name, range(len(objects)))
    files = zip(names, objects.sizes, table.numbers("modified"), table.numbers("changed"), strict=True)
    return zip(files, objects.crcs, strict=True)


class FolderStorage(Storage):
    def __init__(self, path: str, version: str | None = None) -> None:
        self.url = os.path.abspath(os.path.expanduser(path))
        self._shelved = shelf.name_for(self.url)  # how the names of all its versions' tables start
        self.version = version or self._survey(lambda file: None)[0]

    def at(self, version: str) -> Storage:
        """Files that have been added since are no obstacle, if this host still has the index."""
        earlier = FolderStorage(self.url, version)
        with suppress(OSError):
            if table := shelf.find(earlier._name):
                folder = table.fact("folder", str)
                if all(_describe(f[0], os.stat(folder + f[0]))[:3] == f[:3] for f, _ in _indexed(table)):
                    return earlier
        raise NotFound(f"the files in {self.url} have changed since, and a plain folder keeps no earlier version")

    def close(self) -> None:
        pass

    def derived(self, name: str, build: Callable[[], TableWriter]) -> Table:
        return self._table(shelf.name_for(self.objects.digest, name), build)

    def read_into(self, pieces: Sequence[Piece], targets: Sequence[memoryview]) -> None:
        objects, modified = self.objects, self.objects.table.numbers("modified")
        by_place = sorted(range(len(pieces)), key=lambda at: pieces[at][:2])
        for number, places in itertools.groupby(by_place, lambda at: pieces[at][0]):
            with _reading(path := objects.key(number)), open(path, "rb", buffering=0) as file:
                for at in places:
                    _, start, _, crc = pieces[at]
                    rest = targets[at]
                    while rest and (count := os.preadv(file.fileno(), [rest], start)):
                        start, rest = start + count, rest[count:]
                    if crc is None:
                        same = _describe("", os.fstat(file.fileno()))[1:3] == (objects.sizes[number], modified[number])
                    else:
                        same = crc32c(targets[at]) == crc
                    if rest or not same:
                        raise Conflict(f"{path!r} has changed since it was indexed; open the dataset again")

    @property
    def _name(self) -> str:
        return self._shelved + shelf.name_for(self.version)

    def _find_objects(self) -> Table:
        return self._table(self._name, self._list_objects)

    def _table(self, name: str, build: Callable[[], TableWriter]) -> Table:
        with shelf.turn(name):
            return shelf.find(name) or shelf.keep(name, build().encode())

    def _survey(self, visit: Callable[[_File], None]) -> tuple[str, str, int]:
        """Go through the files. Returns their version, their folder and how many were litter."""
        if os.path.isdir(self.url):
            names = _walk(folder := os.path.join(self.url, ""), "", [])
        else:
            folder, paths = named_by(self.url, _files_among)
            below = (path.removeprefix(folder) for path in paths)
            names = (name for one in below for name in (_walk(folder, one, []) if one.endswith("/") else [one]))
        digest, litter, count = hashlib.blake2b(digest_size=16), 0, 0
        for name in names:
            if is_litter(name):
                litter += 1
                continue
            with _reading(path := folder + name):
                status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                raise InvalidInput(f"{path!r} is not a regular file; move it out of the data")
            if path.encode(errors="ignore").decode() != path:
                raise InvalidInput(f"{path!a} has a name that is not UTF-8; rename it")
            visit(file := _describe(name, status))
            digest.update(repr(file).encode())
            count += 1
        if not count:
            raise NotFound(f"there is no data at {self.url}; check the path, or write stoker://bucket/key for a store")
        return digest.hexdigest(), folder, litter

    def _list_objects(self) -> TableWriter:
        """Only files that this host has not seen as they are now are read, for their checksums."""
        table = TableWriter()
        names, sizes = (scratch := TableWriter()).blobs("names"), scratch.numbers("sizes")
        modified, changed = table.numbers("modified"), table.numbers("changed")

        def note(file: _File) -> None:
            names.append(file[0].encode())
            for column, value in zip((sizes, modified, changed), file[1:], strict=True):
                column.append(value)

        version, folder, litter = self._survey(note)
        if version != self.version:
            raise Conflict(f"the files in {self.url} are changing; open the dataset again once they are all there")
        objects = ObjectsWriter(table, folder)
        noted = zip(map(names.text, range(len(names))), sizes, modified, changed, strict=True)
        files = _with_known_crcs(noted, shelf.find_latest(self._shelved))
        with ThreadPoolExecutor(_READERS) as readers:
            while batch := list(itertools.islice(files, _BATCH_FILES)):
                fresh = readers.map(_checksum, [folder + file[0] for file, crc in batch if crc is None])
                for (name, size, _, _), crc in batch:
                    objects.add(name, size, next(fresh) if crc is None else crc)
        return objects.finish(litter)


def _with_known_crcs(files: Iterator[_File], earlier: Table | None) -> Iterator[tuple[_File, int | None]]:
    known = _indexed(earlier) if earlier else iter(())
    head = next(known, None)
    for file in files:
        while head and head[0][0] < file[0]:
            head = next(known, None)
        yield file, head[1] if head and head[0] == file else None
