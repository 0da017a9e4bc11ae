"""JSON Lines: each line that is not blank is one sample, and must be an object."""

import bisect
import codecs
import io
import json
from array import array
from collections.abc import Sequence
from typing import Any, BinaryIO

import msgspec

from stoker.datasets.formats.base import Sample, files_named, refuse_compressed
from stoker.datasets.index import Index, Storage
from stoker.errors import InvalidInput

_MAX_LINE_CHARACTERS = 2**26
_BLANK = " \t\r\n\ufeff"  # a byte-order mark starts each of several files that were joined with `cat`
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def _parse(line: str) -> Any:
    try:
        return msgspec.json.decode(line)
    except msgspec.DecodeError:
        return json.loads(line)  # which also takes the NaN and Infinity that Python writes


class JsonLines:
    identity = "jsonl"

    def __init__(self, storage: Storage, index: Index) -> None:
        self._storage = storage
        self._files: list[tuple[str, str]] = []  # key and encoding
        self._file_starts: list[int] = []  # the number of each one's first sample
        self._offsets = array("Q")
        self._sizes = array("I")
        files = files_named(index, (".jsonl", ".ndjson"), "JSON Lines")
        self.unused = len(index) - len(files)
        for key in map(index.key, files):
            with storage.open(key) as stream:
                self._add_file(key, stream)
        if not len(self):
            raise InvalidInput(f"every file, {self._files[0][0]!r} among them, is blank; check the URL")

    def _add_file(self, key: str, stream: BinaryIO) -> None:
        refuse_compressed(key, start := stream.read(16))
        stream.seek(0)
        encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8")
        self._files.append((key, encoding))
        self._file_starts.append(len(self))
        # Bad UTF-8 gets past the reader, so that the error comes on its own line and not with a buffer of them.
        lines = io.TextIOWrapper(stream, encoding, "surrogateescape" if encoding == "utf-8" else "strict", newline="")
        number, offset = 1, 0
        try:
            while line := lines.readline(_MAX_LINE_CHARACTERS + 1):
                if len(line) > _MAX_LINE_CHARACTERS:
                    raise ValueError("it is past the limit of 64 Mi characters")
                size = len(line.encode(encoding))
                if text := line.strip(_BLANK):
                    if not isinstance(_parse(text), dict):
                        raise ValueError("it is another kind of value")
                    self._offsets.append(offset)
                    self._sizes.append(size)
                number, offset = number + 1, offset + size
        except UnicodeError:
            raise InvalidInput(
                f"line {number:,} of {key!r} is not {encoding.upper()}; save the file as UTF-8"
            ) from None
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, in column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise InvalidInput(
                f"line {number:,} of {key!r} is not a JSON object ({cause}); write one whole object on each line"
            ) from None

    def __len__(self) -> int:
        return len(self._offsets)

    def read(self, numbers: Sequence[int]) -> list[Sample]:
        files = [self._files[bisect.bisect_right(self._file_starts, number) - 1] for number in numbers]
        lines = self._storage.get_ranges(
            (key, self._offsets[number], self._offsets[number] + self._sizes[number])
            for (key, _), number in zip(files, numbers, strict=True)
        )
        return [_parse(line.decode(encoding).strip(_BLANK)) for line, (_, encoding) in zip(lines, files, strict=True)]
