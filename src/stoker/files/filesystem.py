"""fsspec's file system for stoker://. Nothing about names is cached, so every call sees the store as it is."""

import errno
import io
import itertools
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

import fsspec
from fsspec.callbacks import DEFAULT_CALLBACK

from stoker.client.bucket import Bucket
from stoker.client.files import ObjectWriter
from stoker.client.history import COMMIT_OBJECTS
from stoker.client.stamped import first_keys
from stoker.client.store import Store, connect
from stoker.client.urls import SCHEME, Url
from stoker.client.view import Prefix, View
from stoker.errors import Conflict, InvalidInput, NotFound
from stoker.files.writing import Compressed, Transaction
from stoker.format.plan import ObjectInfo

Info = dict[str, Any]

_COPY_BYTES = 16 * 2**20
_SETTINGS = ("STOKER_STORE", "STOKER_ACCESS_KEY", "STOKER_SECRET_KEY")


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), SCHEME + path)


def _folder(name: str) -> Info:
    return {"name": name, "size": 0, "type": "directory"}


def _file(root: str, info: ObjectInfo) -> Info:
    described = {"version": info.version, "mtime": info.modified, "crc32c": info.crc32c}
    return {"name": f"{root}/{info.key}", "size": info.size, "type": "file", **described}


class StokerFileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """A path is bucket/key, or bucket@snapshot/key. The arguments are those of `stoker.connect`.

    A missing or existing file raises the usual OSError. All else raises a StokerError: an outage must not pass for a
    missing file, and Lightning would swallow a PermissionError.
    """

    protocol = "stoker"
    transaction_type = Transaction
    blocksize = _COPY_BYTES

    def __init__(
        self,
        location: str | None = None,
        access_key: str | None = None,
        secret_key: str | None = None,
        timeout_seconds: float = 30,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._connect = partial(
            connect, location, access_key=access_key, secret_key=secret_key, timeout_seconds=timeout_seconds
        )
        self._connected: tuple[object, Store, dict[str, Bucket]] | None = None

    # Where things are

    def _live(self) -> tuple[Store, dict[str, Bucket]]:
        settings = list(map(os.environ.get, _SETTINGS))  # fsspec reuses an instance whatever has become of them
        if not self._connected or self._connected[0] != settings:
            self._connected = settings, self._connect(), {}
        return self._connected[1:]

    def _url(self, path: str) -> Url:
        return Url.parse(SCHEME + self._strip_protocol(path))

    def _view(self, url: Url) -> View:
        store, buckets = self._live()
        try:
            bucket = buckets.get(url.bucket) or buckets.setdefault(url.bucket, store.bucket(url.bucket))
            return bucket.at(url.snapshot) if url.snapshot else bucket
        except NotFound as error:
            raise FileNotFoundError(errno.ENOENT, str(error), str(url)) from error

    def _bucket(self, url: Url) -> Bucket:
        if not isinstance(bucket := self._view(url), Bucket):
            raise InvalidInput(f"{url} is in a snapshot, which cannot change; leave out @{url.snapshot}")
        return bucket

    def _by_bucket(self, paths: Iterable[str]) -> dict[Url, list[tuple[int, str]]]:
        """For each bucket, the keys in it with their places among the paths."""
        groups = defaultdict(list)
        for at, url in enumerate(map(self._url, paths)):
            groups[url.with_key("")].append((at, url.key))
        return groups

    # Looking

    def info(self, path: str, **options: Any) -> Info:
        if not (path := self._strip_protocol(path)):
            return _folder("")
        view = self._view(url := self._url(path))
        with suppress(NotFound):
            if url.key and (found := next(view._look_up([url.key]))):
                return _file(path.partition("/")[0], found)
            if first_keys(view, url.folder, 1) or not url.key:
                return _folder(path)
        raise _error(errno.ENOENT, path)

    def exists(self, path: str, **options: Any) -> bool:
        return self._type(path) is not None

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def isdir(self, path: str) -> bool:
        return self._type(path) == "directory"

    def _type(self, path: str) -> str | None:
        with suppress(FileNotFoundError):
            return str(self.info(path)["type"])
        return None

    def modified(self, path: str) -> datetime:
        if (info := self.info(path))["type"] != "file":
            raise _error(errno.EISDIR, info["name"])
        return datetime.fromtimestamp(info["mtime"], UTC)

    def _entries(self, path: str, delimiter: str) -> Iterator[ObjectInfo | Prefix]:
        url = self._url(path)
        try:
            entries = self._view(url).list(url.folder, delimiter=delimiter)
            return itertools.chain(list(itertools.islice(entries, 1)), entries)
        except (FileNotFoundError, NotFound):  # no such bucket; one that goes halfway through is an error
            return iter(())

    def ls(self, path: str, detail: bool = True, **options: Any) -> list[Any]:
        if not (path := self._strip_protocol(path)):
            infos = [_folder(bucket.name) for bucket in self._live()[0].buckets()]
        else:
            root = path.partition("/")[0]
            infos = [
                _folder(f"{root}/{entry.key[:-1]}") if isinstance(entry, Prefix) else _file(root, entry)
                for entry in self._entries(path, "/")
                if f"{root}/{entry.key}".rstrip("/") != path  # its marker, or a folder with no name
            ]
            if not infos and (itself := self.info(path))["type"] == "file":
                infos = [itself]
        return infos if detail else [info["name"] for info in infos]

    def find(
        self, path: str, maxdepth: int | None = None, withdirs: bool = False, detail: bool = False, **options: Any
    ) -> Any:
        if maxdepth is not None or not (path := self._strip_protocol(path)):
            return super().find(path, maxdepth, withdirs, detail)
        found, root = {}, path.partition("/")[0]
        for entry in self._entries(path, ""):
            name = f"{root}/{entry.key}"
            if isinstance(entry, ObjectInfo) and not name.endswith("/"):
                found[name] = _file(root, entry)
            while withdirs and len(name := name.rpartition("/")[0].rstrip("/")) >= len(path) and name not in found:
                found[name] = _folder(name)
        with suppress(FileNotFoundError):
            if (itself := self.info(path))["type"] == "file" or withdirs:
                found[path] = itself
        return dict(sorted(found.items())) if detail else sorted(found)

    # Reading

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: Any) -> Any:
        return self.cat_ranges([path], [start], [end], on_error="raise")[0]

    def cat_ranges(
        self, paths: list[str], starts: Any, ends: Any, max_gap: int | None = None, on_error: str = "return", **_: Any
    ) -> list[Any]:
        """With one call to the catalog and one to each node, for each bucket."""
        starts, ends = (value if isinstance(value, Sequence) else [value] * len(paths) for value in (starts, ends))
        if not len(paths) == len(starts) == len(ends):
            raise ValueError("paths, starts and ends must be as long as each other")
        results: list[Any] = [_error(errno.ENOENT, self._strip_protocol(path)) for path in paths]
        for root, keys in self._by_bucket(paths).items():
            with suppress(FileNotFoundError):
                wanted = {at: (key, starts[at] or 0, ends[at]) for at, key in keys if key}
                for at, data in _read_ranges(self._view(root), wanted):
                    results[at] = data
        for result in results if on_error == "raise" else ():
            if isinstance(result, OSError):
                raise result
        return results

    def cat(self, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any) -> Any:
        start, end = options.pop("start", None), options.pop("end", None)
        paths = self.expand_path(path, recursive=recursive, **options)
        if not isinstance(path, list) and paths == [self._strip_protocol(path)]:
            return self.cat_file(paths[0], start, end)
        results = dict(zip(paths, self.cat_ranges(paths, start, end), strict=True))
        for name in [name for name, result in results.items() if isinstance(result, OSError)]:
            if on_error == "omit" or (recursive and self.isdir(name)):
                del results[name]
            elif on_error == "raise":
                raise results[name]
        return results

    # Opening

    def open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: Any = None,
        compression: str | None = None,
        **options: Any,
    ) -> Any:
        if "b" not in mode:  # which comes back here for its bytes
            return super().open(path, mode, block_size, cache_options, compression, **options)
        file = super().open(path, mode, block_size, cache_options, **options)
        if not (compression := fsspec.core.get_compression(self._strip_protocol(path), compression)):
            return file
        wrapped = fsspec.compression.compr[compression](file, mode=mode[0])
        return Compressed(wrapped, file) if isinstance(file, ObjectWriter) else wrapped

    def _open(self, path: str, mode: str = "rb", autocommit: bool = True, **options: Any) -> io.BufferedIOBase:
        if mode not in ("rb", "wb", "xb", "ab"):
            raise InvalidInput(f"cannot open with mode {mode!r}, since objects are written whole; use r, w, x or a")
        if not (url := self._url(path)).key:
            raise _error(errno.EISDIR, path)
        if mode == "rb":
            try:
                return self._view(url).open(url.key)
            except NotFound:
                raise _error(errno.EISDIR if self.isdir(path) else errno.ENOENT, path) from None
        bucket = self._bucket(url)
        before = None if mode == "wb" else next(bucket._look_up([url.key]))
        if before and mode == "xb":
            raise _error(errno.EEXIST, path)
        absent, version = mode != "wb" and not before, before.version if before else None
        if autocommit:
            file = bucket.open(url.key, "wb", if_absent=absent, if_version=version)
        else:
            file = self.transaction.open(bucket, url.key, absent, version)
        if before:
            with bucket.open(url.key) as old:  # if this is a later version, the commit fails
                shutil.copyfileobj(old, file, _COPY_BYTES)
        return file

    # Changing

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite", **options: Any) -> None:
        try:
            with self.open(path, "xb" if mode == "create" else "wb") as file:
                file.write(value)
        except Conflict as error:
            if mode != "create":
                raise
            raise _error(errno.EEXIST, self._strip_protocol(path)) from error

    def pipe(self, path: Any, value: bytes | None = None, **options: Any) -> None:
        if self._intrans or options or not isinstance(path, dict):
            super().pipe(path, value, **options)
            return
        values = list(path.values())
        for root, keys in self._by_bucket(path).items():
            self._bucket(root).put_many((key, values[at]) for at, key in keys)

    def put_file(
        self, lpath: str, rpath: str, callback: Any = DEFAULT_CALLBACK, mode: str = "overwrite", **options: Any
    ) -> None:
        if os.path.isdir(lpath):
            self.makedirs(rpath, exist_ok=True)
            return
        with open(lpath, "rb") as source, self.open(rpath, "xb" if mode == "create" else "wb") as file:
            callback.set_size(os.fstat(source.fileno()).st_size)
            while data := source.read(_COPY_BYTES):
                callback.relative_update(file.write(data))

    def mkdir(self, path: str, create_parents: bool = True, **options: Any) -> None:
        if not (create_parents or self.isdir(self._parent(path))):
            raise _error(errno.ENOENT, self._parent(path))
        self.makedirs(path)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        """A folder is an empty object whose key ends in a slash. A missing bucket is made too."""
        if kind := self._type(path):
            if kind == "file" or not exist_ok:
                raise _error(errno.EEXIST, self._strip_protocol(path))
            return
        self._live()[0].create_bucket((url := self._url(path)).bucket, exist_ok=True)
        if url.key:
            self._bucket(url).put(url.folder, b"")

    def rmdir(self, path: str) -> None:
        if not self.isdir(path):
            raise _error(errno.ENOTDIR if self.exists(path) else errno.ENOENT, self._strip_protocol(path))
        bucket = self._bucket(url := self._url(path))
        if set(first_keys(bucket, url.folder, 2)) - {url.folder}:
            raise _error(errno.ENOTEMPTY, self._strip_protocol(path))
        bucket.delete(url.folder) if url.key else self._live()[0].delete_bucket(url.bucket)

    def rm_file(self, path: str) -> None:
        if not self.isfile(path):
            raise _error(errno.EISDIR if self.exists(path) else errno.ENOENT, self._strip_protocol(path))
        self._bucket(url := self._url(path)).delete(url.key)

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        """A bucket is emptied, and left for `rmdir`."""
        paths = self.expand_path(path, recursive=recursive, maxdepth=maxdepth)
        for root, keys in self._by_bucket(filter(None, paths)).items():
            bucket, wanted = self._bucket(root), [key for _, key in keys if key]
            doomed = bucket._existing(wanted + [f"{key}/" for key in wanted if recursive])
            for key in set(wanted) - doomed if not recursive else ():
                self.rm_file(str(root.with_key(key)))  # which says why not
            for batch in _batches(sorted(doomed)):
                with bucket.transaction() as transaction:
                    for key in batch:
                        transaction.delete(key)

    def cp_file(self, path1: str, path2: str, pairs: list[tuple[str, str]] | None = None, **options: Any) -> None:
        """With `pairs`, it only notes what is to be copied."""
        pairs.append((path1, path2)) if pairs is not None else self._transfer([(path1, path2)], moving=False)

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **options: Any,
    ) -> None:
        pairs: list[tuple[str, str]] = []
        super().copy(path1, path2, recursive, maxdepth, pairs=pairs)
        self._transfer(pairs, moving=False, strict=on_error == "raise" or not (on_error or recursive))

    def mv(self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **options: Any) -> None:
        """A folder moves whole even without `recursive`, as it does on a disk."""
        if path1 != path2:
            pairs: list[tuple[str, str]] = []
            whole = isinstance(path1, str) and not fsspec.core.has_magic(path1)
            super().copy(path1, path2, recursive or whole, maxdepth, pairs=pairs)
            self._transfer(pairs, moving=True)

    def _transfer(self, pairs: list[tuple[str, str]], *, moving: bool, strict: bool = True) -> None:
        """Within a bucket no bytes move, and each batch is one commit."""
        routes = defaultdict(list)
        for source, target in (map(self._url, pair) for pair in pairs):
            routes[source.with_key(""), target.with_key("")].append((source.key, target.key))
        for (source, target), keys in routes.items():
            origin, bucket = self._bucket(source) if moving else self._view(source), self._bucket(target)
            for batch in _batches(keys):
                found = _objects(origin, batch)
                for key in {key for key, _ in batch} - {info.key.removesuffix("/") for info, _ in found}:
                    if strict and not first_keys(origin, source.with_key(key).folder, 1):
                        raise _error(errno.ENOENT, str(source.with_key(key)).removeprefix(SCHEME))
                if source.bucket == target.bucket:
                    with bucket.transaction() as transaction:
                        for info, key in found:
                            (transaction.rename if moving else transaction.copy)(info, key)
                    continue
                for info, key in found:
                    with origin.open(info.key) as old, bucket.open(key, "wb", metadata=info.metadata) as new:
                        shutil.copyfileobj(old, new, _COPY_BYTES)
                    if moving:
                        self._bucket(source).delete(info.key, if_version=old.version)


def _batches(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (items[at : at + COMMIT_OBJECTS] for at in range(0, len(items), COMMIT_OBJECTS))


def _objects(view: View, pairs: Sequence[tuple[str, str]]) -> list[tuple[ObjectInfo, str]]:
    """The objects and folders' markers that exist among the sources, each with the key that it goes to."""
    named = [(source + end, target + end) for source, target in pairs if source and target for end in ("", "/")]
    infos = view._look_up([source for source, _ in named])
    return [(info, target) for info, (_, target) in zip(infos, named, strict=True) if info]


def _read_ranges(view: View, wanted: dict[int, tuple[str, int, int | None]]) -> Iterable[tuple[int, bytes]]:
    """Those of objects that exist. Ranges are slices, so some can be understood only with the object's size."""
    with suppress(NotFound, InvalidInput):
        return zip(wanted, view.get_ranges(wanted.values()), strict=True)
    keys = [key for key, _, _ in wanted.values()]
    with suppress(NotFound), view.pin(os.path.commonprefix(keys)) as pinned:  # noqa: RUF071 (keys are not paths)
        ranges = {}
        for (at, (key, start, stop)), info in zip(wanted.items(), pinned._look_up(keys), strict=True):
            if info:
                part = range(info.size)[start:stop]
                ranges[at] = key, part.start, part.start + len(part)
        return zip(ranges, pinned.get_ranges(ranges.values()), strict=True)
    return ()
