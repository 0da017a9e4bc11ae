"""The runs that this host remembers, a file to each. Any may be deleted at any time, and a damaged one is none."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stoker.client.host_folder import host_folder
from stoker.client.learning.history import MAX_READS, Run
from stoker.errors import Corrupt

_KEPT_FILES, _KEPT_BYTES = 1024, 256 * 2**20
_LATEST_FILES = 32


def _by_recency(pattern: str) -> list[tuple[float, int, Path]]:
    found = []
    for path in host_folder("reads").glob(pattern):
        with suppress(FileNotFoundError):
            status = path.stat()
            found.append((status.st_mtime, status.st_size, path))
    return sorted(found, reverse=True)


def _read(path: Path) -> Run | None:
    with suppress(OSError, Corrupt), path.open("rb") as file:
        return Run.decode(file.read(_KEPT_BYTES))
    return None


def named(bucket: bytes, name: str) -> Iterator[Run]:
    """The run of that name, if there is one. As with `latest`, nothing is read until it is asked for."""
    if run := _read(host_folder("reads") / f"{bucket.hex()}-{name}.run"):
        yield run


def latest(bucket: bytes) -> Iterator[Run]:
    """Newest first, and with no more reads in all than one run may have."""
    room = MAX_READS
    for _, _, path in _by_recency(f"{bucket.hex()}-*.run")[:_LATEST_FILES]:
        if run := _read(path):
            if (room := room - len(run.keys)) < 0:
                return
            yield run


def keep(bucket: bytes, run: Run) -> None:
    """It replaces an earlier run that began alike."""
    path = host_folder("reads") / f"{bucket.hex()}-{run.name()}.run"
    partial = path.with_suffix(f".{os.urandom(4).hex()}.part")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(run.encode())  # and no sync: what a power cut leaves fails its checksum
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    total = 0
    for count, (_, size, old) in enumerate(_by_recency(f"{'[0-9a-f]' * 16}*-*.*")):
        if (total := total + size) > _KEPT_BYTES or count >= _KEPT_FILES:
            old.unlink(missing_ok=True)
