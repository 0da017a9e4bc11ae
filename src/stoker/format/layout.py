"""How a block is cut into chunks, and where those are."""

import re
from typing import Annotated, Self

from msgspec import Meta, Struct

from stoker.errors import InvalidInput
from stoker.format.checksum import PAGE_BYTES
from stoker.format.ids import Id

MAX_K, MAX_M = 32, 8
CHUNK_BYTES = 4 * 2**20
MAX_BLOCK_BYTES = 48 * 2**20  # narrowed to k = 1, a whole block must still fit in one message

Crc = Annotated[int, Meta(ge=0, lt=2**32)]
DataCount = Annotated[int, Meta(ge=1, le=MAX_K)]
ParityCount = Annotated[int, Meta(ge=0, le=MAX_M)]


class Code(Struct, array_like=True, frozen=True):
    """k data chunks and m parity chunks, of which any k are enough."""

    k: DataCount
    m: ParityCount

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"\s*(\d{1,2})\s*\+\s*(\d)\s*", str(text))
        if not (match and 1 <= int(match[1]) <= MAX_K and int(match[2]) <= MAX_M):
            raise InvalidInput(f"{text!r} is not a code; write K+M such as 4+2, with K to {MAX_K} and M to {MAX_M}")
        return cls(int(match[1]), int(match[2]))

    @classmethod
    def default(cls, domains: int) -> Self:
        return cls(4, 2) if domains >= 6 else cls(2, 1) if domains >= 3 else cls(1, int(domains == 2))

    @property
    def block_bytes(self) -> int:
        return min(self.k * CHUNK_BYTES, MAX_BLOCK_BYTES)

    def __str__(self) -> str:
        return f"{self.k}+{self.m}"


def stride_of(length: int, k: int) -> int:
    """The distance between the starts of a block's data chunks: a whole number of pages."""
    return -(-length // (k * PAGE_BYTES)) * PAGE_BYTES


def fitting_k(length: int, k: int) -> int:
    """The widest k, up to the given one, that leaves no data chunk empty. One page makes copies."""
    return -(-length // stride_of(length, k))


def chunk_range(length: int, k: int, index: int) -> tuple[int, int]:
    """Where a chunk starts in its block, and how long it is. Parity is as long as the first chunk."""
    stride = stride_of(length, k)
    start = index * stride if index < k else 0
    return start, min(stride, length - start)


class Layout(Struct, array_like=True, frozen=True, gc=False):
    """A block's chunks, data first, and the node that keeps each."""

    block: Id
    length: Annotated[int, Meta(ge=1, le=MAX_BLOCK_BYTES)]
    table_crc: Crc  # vouches for the table of page CRCs in every chunk's header
    k: DataCount
    chunks: tuple[Id, ...]
    nodes: tuple[Id, ...]

    @property
    def m(self) -> int:
        return len(self.chunks) - self.k

    def check(self) -> None:
        distinct = len(self.chunks) == len(self.nodes) == len(set(self.chunks)) == len(set(self.nodes))
        if not (distinct and 0 <= self.m <= MAX_M and self.k == fitting_k(self.length, self.k)):
            raise InvalidInput(f"the layout of block {self.block.hex()} is not a valid one")
