"""fsspec's file system for stoker://. Nothing about names is cached, so every call sees the store as it is."""

import errno
import io
import itertools
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

import fsspec
from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.utils import stringify_path

from stoker.client.bucket import Bucket
from stoker.client.files import ObjectWriter
from stoker.client.stamped import first_keys
from stoker.client.store import Store, connect
from stoker.client.urls import SCHEME, Url
from stoker.client.view import Prefix, View
from stoker.errors import Conflict, InvalidInput, NotFound
from stoker.files.bulk import COPY_BYTES, delete, os_error, read_ranges, transfer
from stoker.files.writing import Compressed, Transaction
from stoker.format.plan import ObjectInfo

Info = dict[str, Any]

_SETTINGS = ("STOKER_STORE", "STOKER_ACCESS_KEY", "STOKER_SECRET_KEY")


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
    blocksize = COPY_BYTES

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
        raise os_error(errno.ENOENT, path)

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
            raise os_error(errno.EISDIR, info["name"])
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
        starts, ends = (value if isinstance(value, Sized) else [value] * len(paths) for value in (starts, ends))
        if not len(paths) == len(starts) == len(ends):
            raise ValueError("paths, starts and ends must be as long as each other")
        results: list[Any] = [os_error(errno.ENOENT, self._strip_protocol(path)) for path in paths]
        for root, keys in self._by_bucket(paths).items():
            with suppress(FileNotFoundError):
                wanted = {at: (key, starts[at] or 0, ends[at]) for at, key in keys if key}
                for at, data in read_ranges(self._view(root), wanted):
                    results[at] = data
        for path, result in zip(paths, results, strict=True) if on_error == "raise" else ():
            if isinstance(result, OSError):
                raise os_error(errno.EISDIR, self._strip_protocol(path)) if self.isdir(path) else result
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
            raise os_error(errno.EISDIR, path)
        if mode == "rb":
            try:
                return self._view(url).open(url.key)
            except NotFound:
                raise os_error(errno.EISDIR if self.isdir(path) else errno.ENOENT, path) from None
        bucket = self._bucket(url)
        before = None if mode == "wb" else next(bucket._look_up([url.key]))
        if before and mode == "xb":
            raise os_error(errno.EEXIST, path)
        absent, version = mode != "wb" and not before, before.version if before else None
        if not (autocommit or self._intrans):
            raise InvalidInput("autocommit=False needs a transaction; write inside `with fs.transaction:`")
        if autocommit or self.transaction.pid != os.getpid():  # a child can never commit its parent's
            file = bucket.open(url.key, "wb", if_absent=absent, if_version=version)
        else:
            file = self.transaction.open(bucket, url.key, absent, version)
        if before:
            with bucket.open(url.key) as old:  # if this is a later version, the commit fails
                shutil.copyfileobj(old, file, COPY_BYTES)
        return file

    # Changing

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite", **options: Any) -> None:
        try:
            with self.open(path, "xb" if mode == "create" else "wb") as file:
                file.write(value)
        except Conflict as error:
            if mode != "create":
                raise
            raise os_error(errno.EEXIST, self._strip_protocol(path)) from error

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
            while data := source.read(COPY_BYTES):
                callback.relative_update(file.write(data))

    def mkdir(self, path: str, create_parents: bool = True, **options: Any) -> None:
        if not (create_parents or self.isdir(self._parent(path))):
            raise os_error(errno.ENOENT, self._parent(path))
        self.makedirs(path)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        """A folder is an empty object whose key ends in a slash. A missing bucket is made too."""
        if kind := self._type(path):
            if kind == "file" or not exist_ok:
                raise os_error(errno.EEXIST, self._strip_protocol(path))
            return
        self._live()[0].create_bucket((url := self._url(path)).bucket, exist_ok=True)
        if url.key:
            self._bucket(url).put(url.folder, b"")

    def rmdir(self, path: str) -> None:
        if not self.isdir(path):
            raise os_error(errno.ENOTDIR if self.exists(path) else errno.ENOENT, self._strip_protocol(path))
        bucket = self._bucket(url := self._url(path))
        if set(first_keys(bucket, url.folder, 2)) - {url.folder}:
            raise os_error(errno.ENOTEMPTY, self._strip_protocol(path))
        bucket.delete(url.folder) if url.key else self._live()[0].delete_bucket(url.bucket)

    def rm_file(self, path: str) -> None:
        if not self.isfile(path):
            raise os_error(errno.EISDIR if self.exists(path) else errno.ENOENT, self._strip_protocol(path))
        self._bucket(url := self._url(path)).delete(url.key)

    def _named(self, paths: Any, maxdepth: int | None = None) -> list[str]:
        """For calls that destroy: a name that exists is itself, even if it could be a pattern."""
        named: list[str] = []
        for path in map(stringify_path, paths if isinstance(paths, list | tuple | set) else [paths]):
            literal = not fsspec.core.has_magic(path) or self.exists(path)
            if not (found := [path] if literal else self.glob(path, maxdepth=maxdepth)):
                raise os_error(errno.ENOENT, self._strip_protocol(path))
            named += found
        return named

    def _keys_of(self, path: str, *, recursive: bool) -> Iterator[str]:
        """A file's key, or else all under a folder, however odd. A trailing slash means only the folder."""
        view, found = self._view(url := self._url(path)), False
        if url.key and not path.endswith("/") and view.exists(url.key):
            yield url.key
            return
        for info in view.list(url.folder):
            if not recursive:
                raise os_error(errno.EISDIR, self._strip_protocol(path))
            found = True
            yield info.key
        if url.key and not found:
            raise os_error(errno.ENOENT, self._strip_protocol(path))

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        """A bucket is emptied, and left for `rmdir`."""
        doomed = defaultdict(set)
        for one in self._named(path, maxdepth):
            url = self._url(one)
            for key in self._keys_of(one, recursive=recursive):
                if maxdepth is None or key.removeprefix(url.folder).count("/") < maxdepth or key == url.key:
                    doomed[url.with_key("")].add(key)
        for root, keys in doomed.items():
            delete(self._bucket(root), keys)

    def cp_file(self, path1: str, path2: str, pairs: list[tuple[str, str]] | None = None, **options: Any) -> None:
        """With `pairs`, it only notes what is to be copied."""
        pairs.append((path1, path2)) if pairs is not None else self.copy([path1], [path2])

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
        urls = [(self._url(source), self._url(target)) for source, target in pairs]
        if not recursive and on_error != "ignore":
            transfer(self._view, self._bucket, urls, moving=False, strict=True)
        else:  # some are folders, which are copied if they have markers
            markers = [(s.with_key(s.folder), t.with_key(t.folder)) for s, t in urls]
            transfer(
                self._view,
                self._bucket,
                [(s, t) for s, t in urls + markers if s.key and t.key],
                moving=False,
                strict=False,
            )

    def mv(self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **options: Any) -> None:
        """As on a disk, a folder moves whole; with a trailing slash, what is in it does."""
        if maxdepth is not None:
            raise InvalidInput("a folder moves whole; leave maxdepth out, and name what is to move")
        if isinstance(path2, list):
            if not (isinstance(path1, list) and len(path1) == len(path2)):
                raise InvalidInput("a list of targets needs a list of as many sources")
            moves = list(zip(map(stringify_path, path1), map(self._url, path2), strict=True))
        else:
            sources, target = self._named(path1), self._url(path2)
            into = len(sources) > 1 or stringify_path(path2).endswith("/") or self.isdir(path2)
            leaves = [source.rpartition("/")[2] if self._url(source) != target else "" for source in sources]
            moves = [
                (source, target.with_key(target.folder + leaf) if into and leaf else target)
                for source, leaf in zip(sources, leaves, strict=True)
            ]
        urls = [
            (url.with_key(key), to if key == url.key else to.with_key(to.folder + key.removeprefix(url.folder)))
            for source, to in moves
            for url in [self._url(source)]
            for key in self._keys_of(source, recursive=True)
        ]
        transfer(
            self._view,
            self._bucket,
            [(s, t) for s, t in urls if s != t and (t.key or not s.key.endswith("/"))],
            moving=True,
        )
