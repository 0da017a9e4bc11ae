"""The chunk files of one node.

A file under a chunk's name is whole and never changes: it is written under another name, synced,
renamed, and its directory synced, and only then acknowledged.
"""

import errno
import os
import resource
import threading
from contextlib import suppress
from pathlib import Path

from stoker.errors import Conflict, Corrupt, NoSpace, NotFound, Unavailable, from_os_error
from stoker.format.checksum import crc32c
from stoker.format.chunk import HEADER_BYTES, ChunkHeader
from stoker.node.disk import Disk
from stoker.transport.service import OpenFile

# Left free so that a catalog on the same disk can still record deletes and pins.
_RESERVE_BYTES = 256 * 2**20
_RESERVE_SHARE = 0.05


class ChunkFiles:
    def __init__(self, root: Path, disk: Disk, sharing: int = 1) -> None:
        """`sharing` is how many nodes divide this process's file descriptors."""
        self._root = root
        self._disk = disk
        self._synced_directories: set[Path] = set()
        self._sync_error: OSError | None = None
        self._open: dict[bytes, tuple[OpenFile, bytes]] = {}
        self._open_limit = max(1, min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4 // sharing, 16384))
        self._open_lock = threading.Lock()

    def path(self, chunk: bytes) -> Path:
        # Without the id's last byte, so that chunks written together share a directory and its syncs.
        return self._root / f"{crc32c(chunk[:-1]) % 256:02x}" / chunk.hex()

    def write(self, chunk: bytes, content: memoryview) -> None:
        """Durably store a chunk's file. Repeating a write is harmless; changing a chunk is a Conflict."""
        if self._sync_error:
            raise Unavailable(
                f"{self._root} takes no writes since a sync failed ({self._sync_error.strerror}); "
                "check the disk, then restart its node"
            )
        path = self.path(chunk)
        try:
            free, total = self._disk.space(self._root)
            if free - len(content) < min(_RESERVE_BYTES, total * _RESERVE_SHARE):
                raise NoSpace(f"the disk holding {self._root} is full; free some space or add a node")
            if path.parent not in self._synced_directories:
                self._disk.make_directory(path.parent)
                self._sync(self._root)
                self._synced_directories.add(path.parent)
            self._write_once(path, content)
            self._sync(path.parent)
        except OSError as error:
            raise from_os_error(error, f"write {path}") from error

    def _write_once(self, path: Path, content: memoryview) -> None:
        partial = path.with_suffix(".part")
        try:
            file = self._disk.create(partial)  # also a lock: only its holder can give a file the chunk's name
        except FileExistsError:
            raise Unavailable(f"chunk {path.name} is being written, or was when its node stopped") from None
        try:
            if path.exists():
                if path.read_bytes() != content:
                    raise Conflict(f"chunk {path.name} exists, and chunks never change; write under a new id")
                self._disk.remove(partial)
            else:
                self._disk.write(file, content)
                self._sync(file)
                self._disk.rename(partial, path)
        except BaseException:
            with suppress(OSError):
                self._disk.remove(partial)
            raise

    def _sync(self, target: OpenFile | Path) -> None:
        try:
            if isinstance(target, Path):
                self._disk.sync_directory(target)
            else:
                self._disk.sync(target)
        except OSError as error:
            # The kernel may have dropped the unwritten pages, so a later sync could succeed and mean nothing.
            # Running out of space or descriptors is different: it loses only the file that is being refused.
            if error.errno in (errno.EIO, errno.EROFS):
                self._sync_error = error
            raise

    def open(self, chunk: bytes) -> tuple[OpenFile, bytes]:
        """A chunk's file, and the bucket that it belongs to."""
        return self._open.get(chunk) or self._open_file(chunk)

    def _open_file(self, chunk: bytes) -> tuple[OpenFile, bytes]:
        path = self.path(chunk)
        try:
            file = OpenFile(os.open(path, os.O_RDONLY))
            header = ChunkHeader.decode(os.pread(file.fd, HEADER_BYTES, 0))
        except FileNotFoundError:
            raise NotFound("the chunk is missing") from None
        except OSError as error:
            if error.errno == errno.EIO:
                raise Corrupt("the chunk cannot be read from its disk") from error
            raise Unavailable(f"cannot read {path}: {error.strerror}") from error
        if header.chunk != chunk:
            raise Corrupt("the file holds another chunk")
        with self._open_lock:
            if len(self._open) >= self._open_limit:
                del self._open[next(iter(self._open))]
            self._open[chunk] = file, header.bucket
        return file, header.bucket
