"""A file of named columns that is used as it lies in memory, so that every process on a host shares one copy."""

import struct
from array import array
from collections.abc import Iterator
from typing import Literal, TypeVar

import msgspec

from stoker.errors import Corrupt
from stoker.format.checksum import crc32c

T = TypeVar("T")

VERSION = 1

_MAGIC = b"STKI"
_START = struct.Struct("<4sIII")  # magic, version, the CRC32C of all after these four, and the header's length
_ALIGNMENT = 8
_CODES: dict[int, Literal["B", "H", "I", "Q"]] = {1: "B", 2: "H", 4: "I", 8: "Q"}


class _Header(msgspec.Struct):
    columns: dict[str, tuple[Literal[1, 2, 4, 8], int]]  # each one's width and count, in the order that they lie in
    facts: dict[str, msgspec.Raw]


class Blobs:
    """A column of byte strings. It has no Python object for each, whose counts would unshare a worker's pages."""

    def __init__(self, data: bytearray | memoryview, ends: "array[int] | memoryview") -> None:
        self._data = data
        self._ends = ends

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, number: int) -> bytearray | memoryview:
        return self._data[self._ends[number] : self._ends[number + 1]]

    def text(self, number: int) -> str:
        return str(self._data[self._ends[number] : self._ends[number + 1]], "utf-8")

    def append(self, blob: bytes) -> None:
        assert isinstance(self._data, bytearray) and isinstance(self._ends, array)
        self._data += blob
        self._ends.append(len(self._data))


class TableWriter:
    def __init__(self) -> None:
        self._columns: dict[str, array[int] | bytearray] = {}
        self.facts: dict[str, object] = {}

    def numbers(self, name: str, code: str = "Q") -> "array[int]":
        """A new column to append to. It is stored as narrow as its largest value allows."""
        self._columns[name] = column = array(code)
        return column

    def blobs(self, name: str) -> Blobs:
        self._columns[name] = data = bytearray()
        (ends := self.numbers(f"{name}.ends")).append(0)
        return Blobs(data, ends)

    def encode(self) -> Iterator[bytes | memoryview]:
        views = {}
        for name in list(self._columns):
            if isinstance(column := self._columns.pop(name), array):
                largest = max(column, default=0)
                width = next(width for width in _CODES if largest < 256**width)
                column = column if width == column.itemsize else array(_CODES[width], column)
            views[name] = memoryview(column)
        shapes = {name: (view.itemsize, len(view)) for name, view in views.items()}
        header = msgspec.msgpack.encode({"columns": shapes, "facts": self.facts})
        parts: list[bytes | memoryview] = []
        crc = 0
        for view in (memoryview(header), *views.values()):
            parts += view.cast("B"), bytes(-view.nbytes % _ALIGNMENT)
            crc = crc32c(parts[-1], crc32c(parts[-2], crc))
        yield _START.pack(_MAGIC, VERSION, crc, len(header))
        yield from parts


class Table:
    def __init__(self, data: memoryview) -> None:
        self.data = data
        magic, version, crc, length = _START.unpack(bytes(data[: _START.size]).ljust(_START.size))
        if (magic, version) != (_MAGIC, VERSION) or crc32c(rest := data[_START.size :]) != crc:
            raise Corrupt("the table is damaged")
        header = _decode(rest[:length], _Header)
        self._facts = header.facts
        self._columns = {}
        for name, (width, count) in header.columns.items():
            start = length + -length % _ALIGNMENT
            if not start <= (length := start + width * count) <= len(rest):
                raise Corrupt("the table is shorter than its columns")
            self._columns[name] = rest[start:length].cast(_CODES[width])

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def numbers(self, name: str) -> memoryview:
        return self._columns[name]

    def blobs(self, name: str) -> Blobs:
        return Blobs(self._columns[name], self._columns[f"{name}.ends"])

    def fact(self, name: str, kind: type[T]) -> T:
        return _decode(memoryview(self._facts[name]), kind)


def _decode(data: memoryview, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Corrupt(f"the table's header is damaged ({error})") from error
