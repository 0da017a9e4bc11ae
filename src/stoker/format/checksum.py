"""CRC32C of objects and of pages."""

import functools
import struct

from crc32c import crc32c as crc32c

PAGE_BYTES = 64 * 1024
CRC_BYTES = 4

_POLYNOMIAL = 0x82F63B78


def page_count(length: int) -> int:
    return -(-length // PAGE_BYTES)


def page_table(data: memoryview) -> bytes:
    """The CRC of each page of `data`, as little-endian 32-bit words. The last page may be short."""
    crcs = [crc32c(data[at : at + PAGE_BYTES], gil_release_mode=0) for at in range(0, len(data), PAGE_BYTES)]
    return struct.pack(f"<{len(crcs)}I", *crcs)


def table_slice(table: bytes, offset: int, length: int) -> bytes:
    """The part of a page table for a range that starts on a page boundary."""
    return table[page_count(offset) * CRC_BYTES : page_count(offset + length) * CRC_BYTES]


def _times(a: int, b: int) -> int:
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ (_POLYNOMIAL if b & 1 else 0)
    return product


@functools.lru_cache(4096)
def _shift(length: int) -> int:
    """What a CRC is multiplied by when so many bytes follow."""
    shift, power = 1 << 31, 1 << 23
    while length:
        if length & 1:
            shift = _times(power, shift)
        power = _times(power, power)
        length >>= 1
    return shift


def combine(first: int, second: int, second_length: int) -> int:
    """The CRC of two pieces joined, from the CRC of each."""
    return _times(_shift(second_length), first) ^ second if first else second
