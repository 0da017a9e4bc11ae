"""How objects become samples. Everything is checked when a dataset is opened, so that training never guesses."""

import bisect
import itertools
import re
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from stoker.datasets.index import Index, Storage
from stoker.errors import InvalidInput

Sample = dict[str, Any]

_CONTAINER = re.compile(r".*\.(tar|tar\.gz|tgz|parquet|jsonl|bin)", re.IGNORECASE | re.DOTALL)
_TOKEN_TYPES = ("uint8", "uint16", "uint32", "int16", "int32", "int64")
# The starts of token files that are not raw, whose headers would otherwise be read as tokens.
_HEADERS = {b"\x93NUM": "NumPy", (20240520).to_bytes(4, "little"): "llm.c", (20240801).to_bytes(4, "little"): "llm.c"}


class Format(Protocol):
    identity: str  # the format and its options
    unused: int  # how many objects hold no samples of this format

    def __len__(self) -> int: ...
    def read(self, numbers: Sequence[int]) -> list[Sample]: ...


class Files:
    """Each object is a sample."""

    identity = "files"
    unused = 0

    def __init__(self, storage: Storage, index: Index) -> None:
        self._storage, self._index = storage, index

    def __len__(self) -> int:
        return len(self._index)

    def read(self, numbers: Sequence[int]) -> list[Sample]:
        contents = self._storage.get_many(map(self._index.key, numbers))
        return [{"__key__": self._index.name(n), "data": data} for n, data in zip(numbers, contents, strict=True)]


class Tokens:
    """Raw little-endian token ids. A sample is `seq_len` of them; samples neither overlap nor cross files."""

    def __init__(self, storage: Storage, index: Index, seq_len: int | None, dtype: object) -> None:
        if not (isinstance(seq_len, int | np.integer) and seq_len > 0):
            raise InvalidInput(f"tokens need seq_len, the number of tokens in a sample, but got {seq_len!r}")
        name = dtype.__name__ if isinstance(dtype, type) else str(dtype).rpartition(".")[2]
        if name not in _TOKEN_TYPES:
            raise InvalidInput(
                f"tokens need the dtype they were written in, one of {', '.join(_TOKEN_TYPES)}; got {dtype!r}"
            )
        self.identity = f"tokens/{seq_len}/{name}"
        self._storage, self._index = storage, index
        self._dtype = np.dtype(name).newbyteorder("<")
        self._sample_bytes = int(seq_len) * self._dtype.itemsize
        self._files = self._token_files()
        self.unused = len(index) - len(self._files)
        self._starts = [0, *itertools.accumulate(index.sizes[file] // self._sample_bytes for file in self._files)]
        if not len(self):
            raise InvalidInput(
                f"no file, {index.key(self._files[0])!r} among them, has {seq_len:,} tokens; lower seq_len"
            )

    def _token_files(self) -> list[int]:
        """The .bin files, leaving out the notes and vocabularies beside them; or else the only file."""
        index = self._index
        files = [file for file in range(len(index)) if index.name(file).lower().endswith(".bin")]
        if not files and len(index) > 1:
            raise InvalidInput(f"cannot tell which of {len(index):,} objects hold tokens; name them *.bin, or give one")
        files = files or [0]
        for file, start in zip(files, self._storage.get_ranges((index.key(f), 0, 4) for f in files), strict=True):
            if start in _HEADERS:
                raise InvalidInput(f"{index.key(file)!r} has a {_HEADERS[start]} header; store the raw tokens alone")
            if index.sizes[file] % self._dtype.itemsize:
                raise InvalidInput(
                    f"{index.key(file)!r} has {index.sizes[file]:,} bytes, which is no whole number of "
                    f"{self._dtype.name} tokens; check dtype, and that the file is complete"
                )
        return files

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, numbers: Sequence[int]) -> list[Sample]:
        ranges = []
        for number in numbers:
            at = bisect.bisect_right(self._starts, number) - 1
            start = (number - self._starts[at]) * self._sample_bytes
            ranges.append((self._index.key(self._files[at]), start, start + self._sample_bytes))
        return [
            {"tokens": np.frombuffer(data, self._dtype).astype(np.int64)} for data in self._storage.get_ranges(ranges)
        ]


def open_format(storage: Storage, index: Index, format: str | None, seq_len: int | None, dtype: object) -> Format:
    token_options = seq_len is not None or dtype is not None
    if format == "tokens" or (format is None and token_options):
        return Tokens(storage, index, seq_len, dtype)
    if format not in (None, "files"):
        raise InvalidInput(f"this release does not read the format {format!r}; use 'files' or 'tokens'")
    if token_options:
        raise InvalidInput("seq_len and dtype are for tokens; leave them out, or pass format='tokens'")
    if format is None and (name := next(filter(_CONTAINER.fullmatch, map(index.name, range(len(index)))), None)):
        raise InvalidInput(
            f"{name!r} may hold many samples; pass format='files' to take each object as one, "
            "or seq_len and dtype for tokens"
        )
    return Files(storage, index)
