"""This host's disposable copies of clouds' bytes: the fills of one caching bucket, in an embedded store.

All origins share that bucket, and so its size limit. The store is in a folder whose name is never used again, which
the link `current` names: a process that still has a deleted store open can then never touch the next. Whatever is wrong
with a store, it is thrown away; and while there can be none, bytes come straight from the origin.
"""

import os
import shutil
import sqlite3
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from stoker.client.access import Access
from stoker.client.arguments import parse_bytes
from stoker.client.fills import OriginRange, fill_extents, read_origin
from stoker.client.host_folder import host_folder
from stoker.client.origin_names import Names
from stoker.client.origins import Origin, open_origin
from stoker.client.process import ProcessLocal
from stoker.client.store import connect
from stoker.datasets.storage import shelf
from stoker.errors import Corrupt, InvalidInput, NotFound, StokerError
from stoker.format.extents import OriginExtent

_BUCKET = "scratch"
_DEFAULT_BYTES, _DEFAULT_SHARE = 100 * 10**9, 1 / 2  # at most, and of the disk's free space
_LEAST_BYTES = 10**6
_REST_SECONDS = 60  # without a store, after one could not be used
_TROUBLE = StokerError, OSError, sqlite3.Error


class _OriginFailed(Exception):
    """Carries an origin's error through the store's code, so that it is not taken for the store's."""


class _Origins:
    """Stands for the bucket's origin. Its keys are whole URLs."""

    def read_into(self, ranges: Sequence[OriginRange]) -> None:
        by_bucket: dict[str, list[OriginRange]] = defaultdict(list)
        for extent, target in ranges:
            scheme, _, bucket, key = extent.key.split("/", 3)
            by_bucket[f"{scheme}//{bucket}"].append((replace(extent, key=key), target))
        try:
            for url, own in by_bucket.items():
                open_origin(url).read_into(own)
        except StokerError as error:
            raise _OriginFailed(error) from None


def _limit_bytes() -> int | None:
    if (text := os.environ.get("STOKER_SCRATCH_SIZE", "").strip()) in ("", "off", "0"):
        return 0 if text else None
    if (size := parse_bytes(text)) < _LEAST_BYTES:
        raise InvalidInput(f"STOKER_SCRATCH_SIZE is {text!r:.60}; set it to off, or a size from 1MB up, as in 500GB")
    return int(size)


def _is_whole(path: Path) -> bool:
    return (path / "catalog.db").exists() and (path / "nodes/0/node.json").exists()


class _Scratch:
    """One process's use of one folder."""

    def __init__(self, folder: Path, limit_bytes: int | None) -> None:
        self._link, self._limit_bytes = folder / "current", limit_bytes
        self._opened: tuple[Path, Access] | None = None
        self._rests_until = 0.0

    def use(self, work: Callable[[Access], object]) -> bool:
        """Returns whether the work was done."""
        if time.monotonic() < self._rests_until:
            return False
        for last in (False, True):
            path = self._current()
            try:
                if not ((opened := self._opened) and opened[0] == path and _is_whole(opened[0])):
                    self._opened = opened = self._open()
                path = opened[0]
                work(opened[1])
                return True
            except _TROUBLE as error:
                self._opened = None
                if path and isinstance(error, Corrupt | InvalidInput | NotFound | sqlite3.Error):
                    self._discard(path)
                if last:
                    self._rests_until = time.monotonic() + _REST_SECONDS
                    warnings.warn(
                        f"cannot use the scratch in {self._link.parent}, so a cloud's data is fetched each time that "
                        f"it is read; STOKER_CACHE names another folder, on a local disk. The cause: {error}",
                        stacklevel=1,
                    )
        return False

    def _current(self) -> Path | None:
        with suppress(OSError):
            return self._link.parent / self._link.readlink().name
        return None

    def _open(self) -> tuple[Path, Access]:
        with shelf.turn(shelf.name_for(_BUCKET)):
            if not ((path := self._current()) and _is_whole(path)):
                path = self._create()
            store = connect(path)
            access = store.bucket(_BUCKET)._access()
            settings = access.token.grant.origin
            if self._limit_bytes and settings and settings.size_limit_bytes != self._limit_bytes:
                store.configure_bucket(_BUCKET, size_limit=self._limit_bytes)
        access.attached(Names).origin = cast(Origin, _Origins())
        return path, access

    def _create(self) -> Path:
        (folder := self._link.parent).mkdir(0o700, parents=True, exist_ok=True)
        self._link.unlink(missing_ok=True)
        for earlier in folder.glob("store-" + "[0-9a-f]" * 16):
            shutil.rmtree(earlier, ignore_errors=True)
        default_bytes = min(int(shutil.disk_usage(folder).free * _DEFAULT_SHARE), _DEFAULT_BYTES)
        with connect(path := folder / f"store-{os.urandom(8).hex()}") as store:
            store.create_bucket(_BUCKET, origin=path, size_limit=self._limit_bytes or max(default_bytes, _LEAST_BYTES))
        self._link.symlink_to(path.name)
        return path

    def _discard(self, path: Path) -> None:
        with suppress(*_TROUBLE), shelf.turn(shelf.name_for(_BUCKET)):
            if self._current() == path:
                self._link.unlink()


_scratches: ProcessLocal[dict[tuple[Path, int | None], _Scratch]] = ProcessLocal()


def _use(work: Callable[[Access], object]) -> bool:
    if (limit_bytes := _limit_bytes()) == 0:
        return False
    scratches, settings = _scratches.get(dict), (host_folder("scratch"), limit_bytes)
    return (scratches.get(settings) or scratches.setdefault(settings, _Scratch(*settings))).use(work)


@contextmanager
def _unwrapping() -> Iterator[None]:
    try:
        yield
    except _OriginFailed as failed:
        raise failed.args[0] from failed.args[0].__cause__


def is_on() -> bool:
    return _limit_bytes() != 0


def read_into(ranges: Sequence[OriginRange]) -> None:
    """Each extent's key is its object's whole URL."""
    with _unwrapping():
        if not _use(lambda access: read_origin(access, ranges)):
            _Origins().read_into(ranges)


def fill(extents: Sequence[OriginExtent]) -> None:
    """Fetch what will be read soon, as far as there is room."""
    with _unwrapping():
        _use(lambda access: fill_extents(access, extents))
