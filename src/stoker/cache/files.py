"""A tier's bytes: for each bucket a sparse file as long as the tier, in which a slot is data or else a hole.

Readers are handed these files. Since each bucket has its own, a token for one shows nothing of another.
"""

import ctypes
import os
import threading
from collections.abc import Iterable
from pathlib import Path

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


class Files:
    def __init__(self, slots: int, folder: Path | None) -> None:
        """With no folder they are in memory, and have no name, so a kill leaves nothing behind."""
        self._slots, self._folder = slots, folder
        self._files: dict[bytes, tuple[OpenFile, OpenFile]] = {}  # to write, and to read
        self._holders: list[OpenFile | None] = []  # by slot, the file in which it is no hole
        self._lock = threading.Lock()

    def readable(self, bucket: bytes) -> OpenFile:
        return self._open(bucket)[1]

    def write(self, bucket: bytes, slot: int, data: memoryview) -> None:
        file, position = self._open(bucket)[0], slot * PAGE_BYTES
        self._hand_over(range(slot, slot - (-len(data) // PAGE_BYTES)), file)
        while data:
            count = os.pwrite(file.fd, data, position)
            data, position = data[count:], position + count

    def clear(self, slot: int) -> None:
        self._hand_over([slot], None)

    def adopt(self, bucket: bytes, slots: list[int]) -> None:
        """Of what an earlier run left in a bucket's file, keep just these."""
        file, after = self._open(bucket)[0], 0
        self._hand_over(slots, file)
        for slot in [*sorted(slots), self._slots]:
            _punch(file, range(after, slot))
            after = slot + 1

    def _hand_over(self, slots: Iterable[int], file: OpenFile | None) -> None:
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
        if self._folder:
            file = OpenFile(os.open(self._folder / f"{bucket.hex()}{SUFFIX}", os.O_RDWR | os.O_CREAT, 0o600))
        else:
            file = OpenFile(os.memfd_create("stoker-cache"))
            os.fchmod(file.fd, 0o400)  # or another user could open what it is handed again, to write
        os.ftruncate(file.fd, self._slots * PAGE_BYTES)
        return self._files.setdefault(bucket, (file, OpenFile(os.open(f"/proc/self/fd/{file.fd}", os.O_RDONLY))))
