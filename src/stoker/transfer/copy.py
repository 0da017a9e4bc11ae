"""Copy, move and delete. A move deletes a source only after its copy is durable, and only if it has not changed."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property, partial

from stoker.client.store import Store, bucket_of
from stoker.client.urls import Url
from stoker.errors import Corrupt, InvalidInput
from stoker.format.limits import MAX_TRANSACTION_OBJECTS
from stoker.transfer.folder import PIPE, Folder
from stoker.transfer.objects import Objects, only_object, select_objects
from stoker.transfer.place import Entry, Place, Skipped, Summary

_BATCH_ENTRIES, _BATCH_BYTES = 4096, 64 * 2**20
_STREAM_BYTES = 16 * 2**20
_RENAME_MESSAGE_BYTES = 32 * 2**20


def _batches(weighed: Iterable[tuple[Entry, int]], count: int, size: int) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    total = 0
    for entry, weight in weighed:
        batch.append(entry)
        total += weight
        if len(batch) == count or total >= size:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _same_bucket(source: Place, target: Place) -> bool:
    return isinstance(source, Objects) and isinstance(target, Objects) and source.url.bucket == target.url.bucket


def _name(source: Place, entry: Entry, into: bool) -> str:
    """What an entry is called below the destination."""
    if entry.name or not into:
        return entry.name
    if not source.leaf:
        raise InvalidInput(f"{source.describe('')} has no name of its own; give the destination one")
    return source.leaf


class Transfer:
    def __init__(
        self, store: Store, summary: Summary, *, recursive: bool = False, move: bool = False, dry_run: bool = False
    ) -> None:
        self._store = store
        self._summary = summary
        self._recursive, self._move, self._dry_run = recursive, move, dry_run

    def run(self, sources: Sequence[str], destination: str) -> None:
        """Copy each source, or with `recursive` what is under it, to the destination."""
        target = self._place(destination, changing=True)
        if destination == PIPE and (self._recursive or self._move):
            raise InvalidInput("standard output takes only a plain copy, without -r; give a path, or use `stoker cat`")
        several = len(sources) > 1 and destination != PIPE
        if several and not (target.is_folder() or self._recursive):
            raise InvalidInput(f"several sources need a folder as the destination; write {destination}/")
        with ExitStack() as stack:
            places = [stack.enter_context(closing(self._place(text, changing=self._move))) for text in sources]
            if isinstance(target, Folder) and (local := [place for place in places if isinstance(place, Folder)]):
                raise InvalidInput(
                    f"neither {local[0].describe('')} nor {destination} is in a store; write stoker://bucket/key"
                )
            into = several or target.is_folder()
            if several or (self._move and _same_bucket(places[0], target)):
                self._check_landings(places, target, into=into)
            for source in places:
                self._transfer(source, target, into=into)

    def _place(self, text: str, *, changing: bool) -> Place:
        if "://" in text or text.startswith("stoker:"):
            url = Url.parse(text)
            if changing:
                bucket_of(self._store, url)
            return Objects(self._store, url)
        if not text:
            raise InvalidInput("a path cannot be empty; write . for this folder")
        return Folder(text, store=self._store.location, durable=self._move)

    def _check_landings(self, sources: list[Place], target: Place, *, into: bool) -> None:
        """Before anything changes: no two entries may land on one name, and no move on what is still to be moved."""
        moving = [source for source in sources if self._move and _same_bucket(source, target)]
        objects = {source.describe("") for source in moving}
        folders = tuple(source.describe("?")[:-1] for source in moving if self._recursive)
        origins: dict[str, str] = {}
        for source in sources:
            for entry in source.entries(self._recursive, Summary()):
                origin, landing = source.describe(entry.name), target.describe(_name(source, entry, into))
                if len(sources) > 1 and (other := origins.setdefault(landing, origin)) is not origin:
                    raise InvalidInput(
                        f"{other} and {origin} would both become {landing}; send them to different folders"
                    )
                if landing != origin and (landing in objects or landing.startswith(folders)):
                    raise InvalidInput(f"{origin} would move into the source, as {landing}; go by way of another name")

    def _transfer(self, source: Place, target: Place, *, into: bool) -> None:
        name = partial(_name, source, into=into)
        entries = source.entries(self._recursive, self._summary)
        if self._dry_run:
            for entry in entries:
                self._summary.done(f"{source.describe(entry.name)} to {target.describe(name(entry))}", entry.size or 0)
        elif isinstance(source, Objects) and isinstance(target, Objects) and _same_bucket(source, target):
            # A rename's message holds two keys and the metadata.
            weighed = ((e, 300 + 3 * len(target.key(name(e)) + e.identity.key) + len(str(e.metadata))) for e in entries)
            for batch in _batches(weighed, MAX_TRANSACTION_OBJECTS // 2, _RENAME_MESSAGE_BYTES):
                self._share(source, target, [(name(entry), entry) for entry in batch])
        else:
            for batch in _batches(((entry, entry.size or 0) for entry in entries), _BATCH_ENTRIES, _BATCH_BYTES):
                copied = self._carry(source, target, [(name(entry), entry) for entry in batch])
                if self._move:
                    source.remove(copied, self._summary)

    def _share(self, source: Objects, target: Objects, named: list[tuple[str, Entry]]) -> None:
        """Within a bucket no bytes move, and a batch is one commit."""
        done = []
        with target.bucket.transaction() as transaction:
            for name, entry in named:
                try:
                    key = target.valid_key(name)
                except Skipped as skipped:
                    self._summary.skip(str(skipped))
                    continue
                if self._move:
                    transaction.rename(entry.identity, key)
                elif key != entry.identity.key or source.url.snapshot:  # onto itself, it could only undo a write
                    transaction.copy(entry.identity, key)
                done.append((name, entry))
        for name, entry in done:
            self._summary.done(target.describe(name), entry.size or 0)

    def _carry(self, source: Place, target: Place, named: list[tuple[str, Entry]]) -> list[Entry]:
        """Small entries travel together, and the others stream. Returns those that arrived."""
        arrived = []

        def settle(name: str, entry: Entry, outcome: int | Skipped) -> None:
            if isinstance(outcome, Skipped):
                self._summary.skip(str(outcome))
            else:
                self._summary.done(target.describe(name), outcome)
                arrived.append(entry)

        small = []
        for name, entry in named:
            if entry.size is not None and entry.size <= _STREAM_BYTES:
                small.append((name, entry))
            else:
                settle(name, entry, self._stream(source, target, name, entry))
        contents = []
        for (name, entry), data in zip(small, source.read([entry for _, entry in small]), strict=True):
            if isinstance(data, Skipped):
                settle(name, entry, data)
            else:
                contents.append((name, entry, data))
        for (name, entry, data), skipped in zip(contents, target.write(contents) if contents else [], strict=True):
            settle(name, entry, skipped or len(data))
        return arrived

    def _stream(self, source: Place, target: Place, name: str, entry: Entry) -> int | Skipped:
        summary = self._summary
        try:
            with source.reader(entry) as reader, target.writer(name, entry) as writer:
                while count := reader.readinto(self._buffer):
                    writer.write(self._buffer[:count])
                    summary.streaming_bytes += count
            return summary.streaming_bytes
        except (Skipped, Corrupt) as error:
            return Skipped(str(error))
        finally:
            summary.streaming_bytes = 0

    @cached_property
    def _buffer(self) -> memoryview:
        return memoryview(bytearray(_STREAM_BYTES))


def delete(store: Store, url: Url, summary: Summary, *, recursive: bool, dry_run: bool) -> None:
    """Delete an object, or with `recursive` all that the URL covers."""
    bucket = bucket_of(store, url)
    infos = select_objects(bucket, url) if recursive else [only_object(bucket, url)]
    for batch in _batches(((Entry(info.key, info.size, info), 0) for info in infos), _BATCH_ENTRIES, 1):
        if not dry_run:
            with bucket.transaction() as transaction:
                for entry in batch:
                    transaction.delete(entry.name)
        for entry in batch:
            summary.done(str(url.with_key(entry.name)), entry.size or 0)
