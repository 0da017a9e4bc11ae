"""A tier's bytes: for each bucket a sparse file as long as the tier, in which a slot is data or else a hole.

Readers are handed these files. Since each bucket has its own, a token for one shows nothing of another.
"""

import ctypes
import mmap
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from stoker.client.cache.directory import BYTES_PER_SLOT, Directory, Page
from stoker.format.checksum import PAGE_BYTES
from stoker.transport.service import OpenFile

SUFFIX = ".pages"

_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE

_fallocate = ctypes.CDLL(None).fallocate
_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64


def _punch(file: OpenFile, slots: range) -> None:
    """Where a file system cannot, the space stays in use."""
    if slots:
        _fallocate(file.fd, _PUNCH_HOLE, slots.start * PAGE_BYTES, len(slots) * PAGE_BYTES)


class Files(ABC):
    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._files: dict[bytes, tuple[OpenFile, OpenFile]] = {}  # to write, and to read
        self._holders: list[OpenFile | None] = []  # by slot, the file in which it is no hole
        self._lock = threading.Lock()

    def readable(self, bucket: bytes) -> OpenFile:
        return self._open(bucket)[1]

    def write(self, bucket: bytes, slot: int, pages: Sequence[Page], data: memoryview) -> None:
        file, position = self._open(bucket)[0], slot * PAGE_BYTES
        self._hand_over(range(slot, slot + len(pages)), file)
        while data:
            count = os.pwrite(file.fd, data, position)
            data, position = data[count:], position + count

    def clear(self, slot: int) -> None:
        self._hand_over([slot], None)

    def _hand_over(self, slots: Sequence[int], file: OpenFile | None) -> None:
        for slot in slots:
            if slot >= len(self._holders):
                with self._lock:
                    self._holders += [None] * (slot + 1024 - len(self._holders))
            if (holder := self._holders[slot]) and holder is not file:
                _punch(holder, range(slot, slot + 1))
            self._holders[slot] = file

    def _open(self, bucket: bytes) -> tuple[OpenFile, OpenFile]:
        if files := self._files.get(bucket):
            return files
        with self._lock:
            if bucket not in self._files:
                file = self._create(bucket)
                self._files[bucket] = file, OpenFile(os.open(f"/proc/self/fd/{file.fd}", os.O_RDONLY))
            return self._files[bucket]

    @abstractmethod
    def _create(self, bucket: bytes) -> OpenFile: ...


class FlashFiles(Files):
    def __init__(self, slots: int, folder: Path) -> None:
        super().__init__(slots)
        self._folder = folder

    def adopt(self, bucket: bytes, slots: list[int]) -> None:
        """Of what an earlier run left in a bucket's file, keep just these."""
        file, after = self._open(bucket)[0], 0
        self._hand_over(slots, file)
        for slot in [*sorted(slots), self._slots]:
            _punch(file, range(after, slot))
            after = slot + 1

    def _create(self, bucket: bytes) -> OpenFile:
        file = OpenFile(os.open(self._folder / f"{bucket.hex()}{SUFFIX}", os.O_RDWR | os.O_CREAT, 0o600))
        os.ftruncate(file.fd, self._slots * PAGE_BYTES)
        return file


class MemoryFiles(Files):
    """They have no names, so they end with the last process that has them. Each ends in a directory of its pages."""

    def __init__(self, slots: int) -> None:
        super().__init__(slots)
        self._directories: dict[bytes, Directory] = {}
        self._listed: dict[int, tuple[Directory, int]] = {}  # by slot, where its page's entry is

    def write(self, bucket: bytes, slot: int, pages: Sequence[Page], data: memoryview) -> None:
        super().write(bucket, slot, pages, data)
        directory = self._directories[bucket]
        for at, page in enumerate(pages, slot):
            self._listed[at] = directory, directory.add(page, at)

    def release(self) -> None:
        """Give the memory back, which would otherwise last until every reader had let go of its file."""
        for file, _ in list(self._files.values()):
            _punch(file, range(2 * self._slots))

    def _hand_over(self, slots: Sequence[int], file: OpenFile | None) -> None:
        for slot in slots:
            if listed := self._listed.pop(slot, None):
                listed[0].remove(listed[1], slot)
        super()._hand_over(slots, file)

    def _create(self, bucket: bytes) -> OpenFile:
        file = OpenFile(os.memfd_create("stoker-cache"))
        os.fchmod(file.fd, 0o400)  # or another user could open what it is handed again, to write
        os.ftruncate(file.fd, self._slots * BYTES_PER_SLOT)
        self._directories[bucket] = Directory(memoryview(mmap.mmap(file.fd, 0)))
        return file
