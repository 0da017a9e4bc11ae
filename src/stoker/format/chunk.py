"""The header at the start of every chunk file. It says enough to rebuild a lost catalog's layouts."""

import struct
from typing import Self

from msgspec import Struct

from stoker.errors import Corrupt
from stoker.format.checksum import CRC_BYTES, PAGE_BYTES, crc32c, page_count, table_slice
from stoker.format.ids import Id
from stoker.format.layout import MAX_BLOCK_BYTES, MAX_K, MAX_M, chunk_range, fitting_k, stride_of

VERSION = 1
HEADER_BYTES = 8192  # holds the largest tables, and keeps the data aligned for direct I/O

_MAGIC = b"STKC"
_FIXED = struct.Struct("<4sBBBB16s16s16s16sI")


def is_parity(k: int, index: int) -> bool:
    """Whether a chunk's bytes are not the block's own. With k = 1 the further chunks are copies."""
    return index >= k > 1


def header_length(length: int, k: int, index: int) -> int:
    """How many bytes of the header are in use; the rest are zeros."""
    pages = page_count(length) + (stride_of(length, k) // PAGE_BYTES if is_parity(k, index) else 0)
    return _FIXED.size + (pages + 1) * CRC_BYTES


class ChunkHeader(Struct, frozen=True):
    index: int
    k: int
    m: int
    store: Id
    bucket: Id
    block: Id
    chunk: Id
    length: int  # of the block
    block_table: bytes  # the CRC of every page of the block
    parity_table: bytes = b""  # of a parity chunk: the CRC of each of its own pages

    @property
    def chunk_length(self) -> int:
        return chunk_range(self.length, self.k, self.index)[1]

    @property
    def own_table(self) -> bytes:
        """The CRC of each page of this chunk."""
        if is_parity(self.k, self.index):
            return self.parity_table
        return table_slice(self.block_table, *chunk_range(self.length, self.k, self.index))

    def encode(self) -> bytes:
        ids = self.store, self.bucket, self.block, self.chunk
        used = _FIXED.pack(_MAGIC, VERSION, self.index, self.k, self.m, *ids, self.length)
        used += self.block_table + self.parity_table
        return (used + crc32c(used).to_bytes(CRC_BYTES, "little")).ljust(HEADER_BYTES, b"\0")

    @classmethod
    def decode(cls, data: bytes | memoryview) -> Self:
        if len(data) < _FIXED.size or data[: len(_MAGIC)] != _MAGIC:
            raise Corrupt("the chunk has no header")
        _, version, index, k, m, store, bucket, block, chunk, length = _FIXED.unpack_from(data)
        if version != VERSION:
            raise Corrupt(f"the chunk has format {version}, but this release reads {VERSION}; upgrade Stoker")
        sane = 1 <= k <= MAX_K and m <= MAX_M and index < k + m and 1 <= length <= MAX_BLOCK_BYTES
        if not sane or k != fitting_k(length, k):
            raise Corrupt("the chunk's header is damaged")
        end = header_length(length, k, index) - CRC_BYTES
        if data[end : end + CRC_BYTES] != crc32c(data[:end]).to_bytes(CRC_BYTES, "little"):
            raise Corrupt("the chunk's header fails its checksum")
        middle = _FIXED.size + page_count(length) * CRC_BYTES
        tables = bytes(data[_FIXED.size : middle]), bytes(data[middle:end])
        return cls(index, k, m, store, bucket, block, chunk, length, *tables)
