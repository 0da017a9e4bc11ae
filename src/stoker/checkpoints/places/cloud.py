"""A run in S3, Azure Blob Storage or Google Cloud Storage."""

import copy
import itertools
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Self, TypeVar

from stoker.checkpoints.places.base import Change, Entry, Place, Range
from stoker.checkpoints.places.cloud_client import Client, client_for
from stoker.checkpoints.places.cloud_errors import is_foreign, translated
from stoker.client.process import ProcessLocal, this_process
from stoker.errors import Conflict, Corrupt, InvalidInput, NotFound, StokerError
from stoker.format.limits import check_key

T = TypeVar("T")

RETRY_SECONDS = 30.0  # for which a request is tried again
_READ_BYTES = 8 * 2**20  # in one request
_COPIED_BYTES = 2**20  # at a time, from a reply to its target
_PART_BYTES = 64 * 2**20  # S3 and Google allow an object 10,000 parts, which makes 671 GB
_PARTS_IN_FLIGHT = 4
_WHOLE_BYTES = 8 * 2**20  # up to which an object is sent in one request
_S3_COPY_BYTES = 5 * 2**30


class CloudPlace(Place):
    """Each process takes its endpoint and credentials from its own environment, so a pickle holds no secret."""

    poll_seconds = 0.25  # every look is a billed listing

    def __init__(self, url: str) -> None:
        self.url, self._retry_seconds = url, RETRY_SECONDS
        self._scheme, _, rest = url.partition("://")
        self._bucket, _, folder = rest.partition("/")
        if not re.fullmatch(r"[\w$][\w.-]*", self._bucket, re.ASCII):
            raise InvalidInput(f"{url!r:.200} names no bucket; write {self._scheme}://bucket/folder")
        self._prefix = _literal(folder.removesuffix("/")) + "/" if folder else ""
        self._clients: ProcessLocal[Client] = ProcessLocal()
        self._seen: dict[str, object] | None = None  # if pinned, each object's ETag when it was first read

    def list(self, prefix: str = "") -> Sequence[Entry]:
        (entries,) = _together([partial(self._list, prefix)])
        return entries

    def get_many(self, keys: Sequence[str]) -> Sequence[bytes]:
        return _together(partial(self._get, key) for key in keys)

    def read_into(self, ranges: Sequence[Range]) -> None:
        seen = {} if self._seen is None else self._seen
        _together(
            partial(self._read, key, start + at, target[at : at + _READ_BYTES], seen)
            for key, start, target in ranges
            for at in range(0, len(target), _READ_BYTES)
        )

    def claim(self, key: str) -> bool:
        with suppress(Conflict), self._doing("write", key, decides=True) as client:
            client.api.put(client.store, self._path(key), b"", mode="create")
            return True
        return False

    def write(self, key: str, chunks: Iterable[memoryview]) -> None:
        # obstore waits for room only between chunks, so each must be no larger than a part.
        parts = (chunk[at : at + _PART_BYTES] for chunk in chunks for at in range(0, len(chunk), _PART_BYTES))
        first, size = [], 0
        while size <= _WHOLE_BYTES and (part := next(parts, None)):
            first.append(part)
            size += len(part)
        with self._doing("write", key) as client:
            if size <= _WHOLE_BYTES:
                client.api.put(client.store, self._path(key), b"".join(first), use_multipart=False)
            else:
                body, path = itertools.chain(first, parts), self._path(key)
                client.api.put(client.patient, path, body, chunk_size=_PART_BYTES, max_concurrency=_PARTS_IN_FLIGHT)

    def apply(self, change: Change) -> None:
        _together(partial(self._put, key, data) for key, data in change.puts.items())
        # Azure and Google fail on a key that is missing, which would hide the fate of the rest of its batch.
        keys, step = [*change.deletes], 1000 if self._scheme == "s3" else 1
        _together(partial(self._delete, keys[at : at + step]) for at in range(0, len(keys), step))

    @contextmanager
    def pinned(self) -> Iterator[Self]:
        """Nothing is held, but `read_into` raises Conflict rather than mix two versions of an object."""
        place = copy.copy(self)
        place._seen = {}
        yield place

    def copy_from(self, other: Place, keys: Mapping[str, str]) -> bool:
        if not (isinstance(other, CloudPlace) and (other._scheme, other._bucket) == (self._scheme, self._bucket)):
            return False
        sizes = _together(partial(other._size, source) for source in keys.values())
        if self._scheme == "s3" and max(sizes, default=0) > _S3_COPY_BYTES:
            return False
        _together(partial(self._copy, other._path(source), key) for key, source in keys.items())
        return sizes == _together(partial(self._size, key) for key in keys)  # Azure may only have begun a copy

    def _list(self, prefix: str) -> Sequence[Entry]:
        folder = self._path(prefix.removesuffix("/")) + "/" if prefix else self._prefix
        with self._doing("list", prefix) as client:
            return sorted(
                Entry(found["path"].removeprefix(self._prefix), found["size"], found["last_modified"].timestamp())
                for found in client.api.list(client.store, folder or None).collect()
                if found["path"].startswith(folder)  # a console's marker for the folder itself comes without its slash
            )

    def _get(self, key: str) -> bytes:
        with self._doing("read", key) as client:
            return bytes(client.api.get(client.store, self._path(key)).bytes())

    def _size(self, key: str) -> int:
        with self._doing("read", key) as client:
            return int(client.api.head(client.store, self._path(key))["size"])

    def _read(self, key: str, start: int, target: memoryview, seen: dict[str, object]) -> None:
        stop = start + len(target)
        with self._doing("read", key) as client:
            reply = client.api.get(client.store, self._path(key), options={"range": (start, stop)})
            if seen.setdefault(key, reply.meta["e_tag"]) != reply.meta["e_tag"]:
                raise Conflict(f"{self._name(key)} was replaced while it was being read; read it again")
            for data in reply.stream(_COPIED_BYTES):
                target[: len(data)] = data
                target = target[len(data) :]
        if target:
            raise Corrupt(f"{self._name(key)} is cut short, before byte {stop:,}; copy it again")

    def _put(self, key: str, data: bytes) -> None:
        with self._doing("write", key, decides=True) as client:
            client.api.put(client.store, self._path(key), data, use_multipart=False)

    def _delete(self, keys: Sequence[str]) -> None:
        with suppress(NotFound), self._doing("delete", keys[0], decides=True) as client:
            client.api.delete(client.store, [self._path(key) for key in keys])

    def _copy(self, source: str, key: str) -> None:
        with self._doing("write", key) as client:
            client.api.copy(client.patient, source, self._path(key))

    @contextmanager
    def _doing(self, verb: str, key: str, *, decides: bool = False) -> Iterator[Client]:
        """`decides` marks a request whose effect counts even if its reply is lost."""
        try:
            yield self._clients.get(lambda: client_for(self._scheme, self._bucket, self._retry_seconds))
        except BaseException as error:
            if not is_foreign(error):
                raise
            raise translated(error, self._scheme, f"{verb} {self._name(key)}", decides=decides) from error

    def _path(self, key: str) -> str:
        return _literal(self._prefix + key)

    def _name(self, key: str) -> str:
        return f"{self._scheme}://{self._bucket}/{self._prefix}{key}"


def _literal(path: str) -> str:
    """obstore takes all other keys as they are, but would change or refuse these."""
    check_key(path or "/")
    if {"", ".", ".."} & set(path.split("/")) or re.search(r"[\x00-\x1f\x7f]", path):
        raise InvalidInput(f"{path!r:.200} has a control character, or a part that is empty, '.' or '..'; rename it")
    return path


def _together(requests: Iterable[Callable[[], T]]) -> list[T]:
    """The results in order. None starts after a failure, and none is still running when this ends.

    Even a lone request goes to another thread. This one may be making the chunks of a `write`, as when a delta
    reads its base, and obstore cannot be entered twice by one thread.
    """
    futures: list[Future[T]] = []
    failed = threading.Event()

    def run(request: Callable[[], T]) -> T:
        try:
            return request()
        except StokerError:
            failed.set()
            raise

    try:
        for request in itertools.takewhile(lambda _: not failed.is_set(), requests):
            futures.append(this_process().workers.submit(partial(run, request)))
        return [future.result() for future in futures]
    finally:
        wait([future for future in futures if not future.cancel()])  # they may be writing into the caller's buffer
