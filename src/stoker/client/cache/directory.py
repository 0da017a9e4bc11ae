"""Where pages lie in a cache's memory, for a reader to see without asking. It follows the slots in a bucket's file.

A page has one place in it, which another may take. So a page that is not listed may still be there.
"""

import struct
import zlib

from stoker.format._kernel import copy
from stoker.format.checksum import PAGE_BYTES
from stoker.format.layout import Layout

_ENTRY = struct.Struct("<16sIIII")  # a block's id, length and CRC of its table; a page; and its slot
_ENTRIES_PER_SLOT = 8

BYTES_PER_SLOT = PAGE_BYTES + _ENTRIES_PER_SLOT * _ENTRY.size

Page = tuple[bytes, int, int, int]  # an entry, but for its slot


class Directory:
    def __init__(self, file: memoryview) -> None:
        slots = len(file) // BYTES_PER_SLOT
        self._file, self._start, self._entries = file, slots * PAGE_BYTES, slots * _ENTRIES_PER_SLOT

    def add(self, page: Page, slot: int) -> int:
        """Once the page's bytes are in the slot. Returns the place of its entry."""
        _ENTRY.pack_into(self._file, place := self._place(page), *page, slot)
        return place

    def remove(self, place: int, slot: int) -> None:
        """Before the slot is given other bytes."""
        if _ENTRY.unpack_from(self._file, place)[-1] == slot:
            self._file[place : place + _ENTRY.size] = bytes(_ENTRY.size)

    def read(self, layout: Layout, offset: int, target: memoryview) -> bool:
        """Returns whether all of it was listed. The caller must check the bytes."""
        while target:
            number, skip = divmod(offset, PAGE_BYTES)
            page = layout.block, layout.length, layout.table_crc, number
            entry = _ENTRY.unpack_from(self._file, self._place(page))
            start, count = entry[-1] * PAGE_BYTES + skip, min(len(target), PAGE_BYTES - skip)
            if entry[:-1] != page or start >= self._start:
                return False
            copy(target[:count], self._file[start : start + count])
            offset, target = offset + count, target[count:]
        return True

    def _place(self, page: Page) -> int:
        return self._start + (zlib.crc32(page[0]) + page[3]) % self._entries * _ENTRY.size
