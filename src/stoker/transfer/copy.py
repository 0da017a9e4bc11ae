"""Copy, move and delete. A move deletes a source only after its copy is durable, and only if it has not changed."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property

from stoker.client.store import Store, bucket_of
from stoker.client.urls import Url
from stoker.errors import InvalidInput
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
            raise InvalidInput("only single objects can be copied to standard output; give a folder")
        if len(sources) > 1 and not (target.is_folder() or self._recursive or destination == PIPE):
            raise InvalidInput(f"several sources need a folder as the destination; write {destination}/")
        for text in sources:
            with closing(self._place(text, changing=self._move)) as source:
                if isinstance(source, Folder) and isinstance(target, Folder):
                    raise InvalidInput(f"neither {text} nor {destination} is in a store; write stoker://bucket/key")
                self._transfer(source, target, into=target.is_folder() or (len(sources) > 1 and destination != PIPE))

    def _place(self, text: str, *, changing: bool) -> Place:
        if "://" in text or text.startswith("stoker:"):
            url = Url.parse(text)
            if changing:
                bucket_of(self._store, url)
            return Objects(self._store, url)
        if not text:
            raise InvalidInput("a path cannot be empty; write . for this folder")
        return Folder(text, store=self._store.location, durable=self._move)

    def _transfer(self, source: Place, target: Place, *, into: bool) -> None:
        def name(entry: Entry) -> str:
            if entry.name or not into:
                return entry.name
            if not source.leaf:
                raise InvalidInput(f"{source.describe('')} has no name of its own; give the destination one")
            return source.leaf

        entries = source.entries(self._recursive, self._summary)
        if self._dry_run:
            for entry in entries:
                self._summary.done(f"{source.describe(entry.name)} to {target.describe(name(entry))}", entry.size or 0)
        elif isinstance(source, Objects) and isinstance(target, Objects) and source.url.bucket == target.url.bucket:
            self._check_overlap(source.url, target.url)
            # A rename's message holds two keys and the metadata.
            weighed = ((e, 300 + 3 * len(target.key(name(e)) + e.identity.key) + len(str(e.metadata))) for e in entries)
            for batch in _batches(weighed, MAX_TRANSACTION_OBJECTS // 2, _RENAME_MESSAGE_BYTES):
                self._share(source, target, [(name(entry), entry) for entry in batch])
        else:
            for batch in _batches(((entry, entry.size or 0) for entry in entries), _BATCH_ENTRIES, _BATCH_BYTES):
                copied = self._carry(source, target, [(name(entry), entry) for entry in batch])
                if self._move:
                    source.remove(copied, self._summary)

    def _check_overlap(self, source: Url, target: Url) -> None:
        """A move must not write where it has yet to read."""
        if not (self._move and self._recursive):
            return
        view = self._store.bucket(source.bucket)
        if target.folder.startswith(source.folder):
            landing_inside = source.folder
        elif source.folder.startswith(target.folder):
            landing_inside = source.folder + source.folder.removeprefix(target.folder)
        else:
            return
        if any(view.list(landing_inside, delimiter="/")):
            raise InvalidInput(
                f"moving {source} to {target} would move objects into the source; go by way of another name"
            )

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
        except Skipped as skipped:
            return skipped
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
