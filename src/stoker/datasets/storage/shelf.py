"""This host's copies of indexes. A name stands for what cannot change, and any file may be deleted at any time."""

import fcntl
import hashlib
import mmap
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stoker.client.host_folder import host_folder
from stoker.errors import Corrupt, from_os_error
from stoker.format.table import VERSION, Table

_KEPT_BYTES = 16 * 2**30
_KEPT_SECONDS = 30 * 86400  # since it was last opened
_TURN_SECONDS = 1800  # how long to wait for another process's work before doing it as well


def name_for(*parts: object) -> str:
    return hashlib.blake2b(ascii((VERSION, *parts)).encode(), digest_size=16).hexdigest()


def _directory() -> Path:
    return host_folder("indexes")


def _mapped(path: Path) -> Table | None:
    with suppress(OSError, ValueError, Corrupt), path.open("rb") as file:
        with suppress(OSError):
            os.utime(path)
        return Table(memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)))
    return None


def find(name: str) -> Table | None:
    """A damaged file is as good as none."""
    return _mapped(_directory() / f"{name}.index")


def find_latest(start: str) -> Table | None:
    paths = _by_recency(_directory().glob(f"{start}*.index"))
    return _mapped(paths[0][2]) if paths else None


def keep(name: str, parts: Iterable[bytes | memoryview]) -> Table:
    directory = _directory()
    try:
        _make_room(directory, name)
        with open(partial := directory / f"{name}.{os.urandom(4).hex()}.part", "xb+") as file:
            try:
                file.writelines(parts)
                file.flush()  # and no sync: what a power cut leaves fails its checksum
                table = Table(memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)))
                with suppress(FileNotFoundError):  # another process took it for abandoned
                    partial.replace(directory / f"{name}.index")
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise from_os_error(error, f"write an index in {directory} (STOKER_CACHE names another folder)") from error
    return table


@contextmanager
def turn(name: str) -> Iterator[None]:
    """Have this host's processes take turns, so that only the first does the work. Nothing else depends on it."""
    fd, deadline = None, time.monotonic() + _TURN_SECONDS
    try:
        with suppress(OSError):
            fd = os.open(_directory() / f"{name}.lock", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.02)
        yield
    finally:
        if fd is not None:
            with suppress(OSError):
                fcntl.flock(fd, fcntl.LOCK_UN)  # closing is not enough if another thread has forked meanwhile
            os.close(fd)


def _by_recency(paths: Iterable[Path]) -> list[tuple[float, int, Path]]:
    found = []
    for path in paths:
        with suppress(FileNotFoundError):
            status = path.stat()
            found.append((status.st_mtime, status.st_size, path))
    return sorted(found, reverse=True)


def _make_room(directory: Path, name: str) -> None:
    total = 0
    for used, size, path in _by_recency(directory.glob(f"{'[0-9a-f]' * 32}*.*")):
        total += size
        if total > _KEPT_BYTES or used < time.time() - _KEPT_SECONDS or path.match(f"{name}.*.part"):
            with suppress(OSError):
                path.unlink()
