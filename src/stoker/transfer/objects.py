"""An object or a prefix in a bucket, as one end of a transfer."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property

from stoker.client.bucket import Bucket
from stoker.client.store import Store, bucket_of, view_of
from stoker.client.urls import Url
from stoker.client.view import Prefix, View
from stoker.errors import Conflict, Corrupt, InvalidInput, NoSpace, NotFound
from stoker.format.limits import check_key
from stoker.format.plan import ObjectInfo
from stoker.transfer.place import Entry, Reader, Skipped, Summary, Writer


def select(view: View, url: Url, delimiter: str = "") -> Iterator[ObjectInfo | Prefix]:
    """The object that a URL names, and all that is under it as a folder. Only a whole bucket may be empty."""
    itself = [view.stat(url.key)] if url.key != url.folder and view.exists(url.key) else []
    found = not url.key
    for entry in itertools.chain(itself, view.list(url.folder, delimiter=delimiter)):
        found = True
        yield entry
    if not found:
        raise NotFound(f"there is nothing at {url}; check the key")


def select_objects(view: View, url: Url) -> Iterator[ObjectInfo]:
    return (entry for entry in select(view, url) if isinstance(entry, ObjectInfo))


def only_object(view: View, url: Url) -> ObjectInfo:
    if url.key and view.exists(url.key):
        return view.stat(url.key)
    if not url.key or any(view.list(url.folder, delimiter="/")):
        raise InvalidInput(f"{url} is a folder, not an object; name a key under it, or add -r where that is offered")
    raise NotFound(f"there is no object at {url}; check the key")


class Objects:
    def __init__(self, store: Store, url: Url) -> None:
        self._store = store
        self.url = url
        self._view = view_of(store, url)
        self._pinned = False

    @cached_property
    def bucket(self) -> Bucket:
        return bucket_of(self._store, self.url)

    @property
    def leaf(self) -> str:
        return self.url.key.rpartition("/")[2]

    def is_folder(self) -> bool:
        return self.url.key == self.url.folder

    def key(self, name: str) -> str:
        return self.url.folder + name if name else self.url.key

    def describe(self, name: str) -> str:
        return str(self.url.with_key(self.key(name)))

    def entries(self, recursive: bool, summary: Summary) -> Iterator[Entry]:
        if not self._pinned:
            self._pinned = True
            with suppress(NoSpace):  # a full disk is just when people need to copy their data off it
                self._view = self._view.pin(self.url.key)
        folder, found = self.url.folder, False
        for info in self._view.list(folder) if recursive else ():
            found = True
            if info.key != folder:
                yield Entry(info.key.removeprefix(folder), info.size, info, info.metadata)
            elif info.size:
                summary.skip(f"{self.describe('')} is an object with the folder's own name; copy it without -r")
        if not found and not (recursive and not self.url.key):
            info = only_object(self._view, self.url)
            yield Entry("", info.size, info, info.metadata)

    def read(self, entries: Sequence[Entry]) -> list[bytes | Skipped]:
        try:
            return list(self._view.get_many(entry.identity.key for entry in entries))
        except Corrupt as error:  # the others can still be saved
            half = len(entries) // 2
            return self.read(entries[:half]) + self.read(entries[half:]) if half else [Skipped(str(error))]

    def reader(self, entry: Entry) -> AbstractContextManager[Reader]:
        return self._view.open(entry.identity.key)

    def write(self, contents: Sequence[tuple[str, Entry, bytes]]) -> list[Skipped | None]:
        outcomes: list[Skipped | None] = []
        with self.bucket.transaction() as transaction:
            for name, entry, data in contents:
                try:
                    transaction.put(self.valid_key(name), data, metadata=entry.metadata)
                    outcomes.append(None)
                except Skipped as skipped:
                    outcomes.append(skipped)
        return outcomes

    def writer(self, name: str, entry: Entry) -> AbstractContextManager[Writer]:
        return self.bucket.open(self.valid_key(name), "wb", metadata=entry.metadata)

    def valid_key(self, name: str) -> str:
        try:
            check_key(key := self.key(name))
        except InvalidInput as error:
            raise Skipped(str(error)) from error
        return key

    def remove(self, entries: Sequence[Entry], summary: Summary) -> None:
        try:
            with self.bucket.transaction() as transaction:
                for entry in entries:
                    transaction.delete(entry.identity.key, if_version=entry.identity.version)
        except Conflict:
            if len(entries) == 1:
                summary.skip(f"{self.describe(entries[0].name)} changed while it was being moved, and was kept")
            else:
                self.remove(entries[: len(entries) // 2], summary)
                self.remove(entries[len(entries) // 2 :], summary)

    def close(self) -> None:
        self._view.close()
