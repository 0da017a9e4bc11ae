"""Little-endian token ids: raw as nanoGPT writes them, after llm.c's header, or beside Megatron's index."""

import bisect
import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stoker.datasets.formats.base import Sample, files_named, refuse_compressed
from stoker.datasets.index import Index, Storage
from stoker.errors import InvalidInput

_TYPES = ("uint8", "uint16", "uint32", "int8", "int16", "int32", "int64")

_LLMC = struct.Struct("<iii")  # magic, version and number of tokens
_LLMC_HEADER_BYTES = 1024
_LLMC_KINDS = {20240520: (1, "uint16"), 20240801: (7, "uint32")}

# Magic, version, type, sequences and documents; then each sequence's length (int32) and offset (int64).
_MEGATRON = struct.Struct("<9sQBQQ")
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}


class _File(NamedTuple):
    key: str
    dtype: str
    start: int
    size: int  # of the whole file


class Tokens:
    """A sample is `seq_len` tokens; samples neither overlap nor cross files."""

    def __init__(self, storage: Storage, index: Index, seq_len: int | None, dtype: object) -> None:
        if not (isinstance(seq_len, int | np.integer) and seq_len > 0):
            raise InvalidInput(f"tokens need seq_len, the number of tokens in a sample, but got {seq_len!r}")
        asked = dtype.__name__ if isinstance(dtype, type) else str(dtype).rpartition(".")[2]
        if dtype is not None and asked not in _TYPES:
            raise InvalidInput(f"dtype must be one of {', '.join(_TYPES)}; got {dtype!r}")
        self._storage = storage
        numbers = files_named(index, (".bin",), "tokens")
        sidecars = {index.name(n)[:-4]: n for n in range(len(index)) if index.name(n).lower().endswith(".idx")}
        self._files: list[_File] = []
        for number, start in zip(numbers, storage.get_ranges((index.key(n), 0, 16) for n in numbers), strict=True):
            key, size = index.key(number), index.sizes[number]
            if (sidecar := sidecars.get(index.name(number)[:-4])) is not None:
                file = _beside_megatron(storage, key, size, index.key(sidecar), index.sizes[sidecar])
            else:
                file = _after_llmc(key, size, start) or _raw(key, size, start, None if dtype is None else asked)
            if dtype is not None and file.dtype != asked:
                raise InvalidInput(f"{key!r} says that its tokens are {file.dtype}, not {asked}; leave dtype out")
            if self._files and file.dtype != (first := self._files[0]).dtype:
                raise InvalidInput(f"{first.key!r} holds {first.dtype} but {key!r} {file.dtype}; keep them apart")
            self._files.append(file)
        self._dtype = np.dtype(self._files[0].dtype).newbyteorder("<")
        self._sample_bytes = int(seq_len) * self._dtype.itemsize
        self._starts = [0, *itertools.accumulate((f.size - f.start) // self._sample_bytes for f in self._files)]
        self.identity = f"tokens/{seq_len}/{self._dtype.name}"
        self.unused = len(index) - len(numbers) - sum(index.name(number)[:-4] in sidecars for number in numbers)
        if not len(self):
            raise InvalidInput(f"no file, {self._files[0].key!r} among them, has {seq_len:,} tokens; lower seq_len")

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, numbers: Sequence[int]) -> list[Sample]:
        ranges = []
        for number in numbers:
            at = bisect.bisect_right(self._starts, number) - 1
            start = self._files[at].start + (number - self._starts[at]) * self._sample_bytes
            ranges.append((self._files[at].key, start, start + self._sample_bytes))
        return [
            {"tokens": np.frombuffer(data, self._dtype).astype(np.int64)} for data in self._storage.get_ranges(ranges)
        ]


def _raw(key: str, size: int, start: bytes, dtype: str | None) -> _File:
    if start.startswith(b"\x93NUMPY"):
        raise InvalidInput(f"{key!r} has a NumPy header; store the raw tokens alone, with tofile()")
    if not key.lower().endswith(".bin"):  # in raw tokens, any bytes at all may come first
        refuse_compressed(key, start)
    if dtype is None:
        raise InvalidInput(f"{key!r} does not say how wide its tokens are; pass the dtype they were written in")
    if size % np.dtype(dtype).itemsize:
        raise InvalidInput(
            f"{key!r} has {size:,} bytes, which is no whole number of {dtype} tokens; "
            "check dtype, and that the file is complete"
        )
    return _File(key, dtype, 0, size)


def _after_llmc(key: str, size: int, start: bytes) -> _File | None:
    magic, version, count = _LLMC.unpack_from(start.ljust(_LLMC.size, b"\0"))
    if magic not in _LLMC_KINDS:
        return None
    known, dtype = _LLMC_KINDS[magic]
    if version != known:
        raise InvalidInput(f"{key!r} has an llm.c header of version {version}, not {known}; store the raw tokens alone")
    _check_size(key, size, _LLMC_HEADER_BYTES + count * np.dtype(dtype).itemsize, "its llm.c header")
    return _File(key, dtype, _LLMC_HEADER_BYTES, size)


def _beside_megatron(storage: Storage, key: str, size: int, sidecar: str, sidecar_size: int) -> _File:
    (head,) = storage.get_ranges([(sidecar, 0, _MEGATRON.size)])
    magic, version, code, sequences, documents = _MEGATRON.unpack(head.ljust(_MEGATRON.size, b"\0"))
    if (magic, version) != (_MEGATRON_MAGIC, 1) or code not in _MEGATRON_TYPES:
        raise InvalidInput(f"{sidecar!r} is not Megatron's index of integer tokens; if {key!r} is raw, move it away")
    offsets = _MEGATRON.size + 4 * sequences
    if sidecar_size < (needed := offsets + 8 * (sequences + documents)):
        raise InvalidInput(f"{sidecar!r} has {sidecar_size:,} bytes, but needs {needed:,}; copy it again")
    dtype, end = _MEGATRON_TYPES[code], 0
    if sequences:
        last = offsets + 8 * (sequences - 1)
        length, offset = storage.get_ranges([(sidecar, offsets - 4, offsets), (sidecar, last, last + 8)])
        end = int.from_bytes(offset, "little") + int.from_bytes(length, "little") * np.dtype(dtype).itemsize
    _check_size(key, size, end, repr(sidecar))
    return _File(key, dtype, 0, size)


def _check_size(key: str, size: int, expected: int, witness: str) -> None:
    if size != expected:
        raise InvalidInput(f"{key!r} has {size:,} bytes, but {witness} says {expected:,}; copy it again")
