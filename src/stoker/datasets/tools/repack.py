"""A copy of a dataset with its tars and JSON Lines decompressed, so that any sample can be read by itself."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import zstandard

from stoker.datasets.formats.base import COMPRESSED, compression_of
from stoker.datasets.storage.base import Storage
from stoker.datasets.tools.destination import Destination
from stoker.errors import InvalidInput

_PACKED = re.compile(rf"(.*)(\.tar|\.tgz|\.jsonl?|\.ndjson)({'|'.join(map(re.escape, COMPRESSED))})?", re.I | re.S)
_RENAMED = {".tgz": ".tar", ".json": ".jsonl"}
_OUTPUT_BYTES = 4 * 2**20
_ZSTD_INPUT_BYTES = 4096  # which gives at most 128 MiB


def _zstd(stream: BinaryIO) -> Iterator[bytes]:
    """Not `stream_reader`, which takes a file that is cut short for a whole one."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
    frame = decompressor.decompressobj()
    while data := stream.read(_ZSTD_INPUT_BYTES):
        while data:
            frame = decompressor.decompressobj() if frame.eof else frame
            yield frame.decompress(data)
            data = frame.unused_data if frame.eof else b""
    if not frame.eof:
        raise EOFError("it is cut short")


def _decompressed(key: str, stream: BinaryIO, compression: str) -> Iterator[bytes]:
    try:
        if compression == "zstd":
            yield from _zstd(stream)
        else:
            file = {"gzip": gzip, "bzip2": bz2, "xz": lzma}[compression].open(stream)
            yield from iter(partial(file.read, _OUTPUT_BYTES), b"")
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        raise InvalidInput(
            f"{key!r} is not whole {compression} ({error}), before byte {stream.tell():,}; copy or make it again"
        ) from error


def repack(source: Storage, to: str) -> str:
    """Returns the URL of the copy. All other objects are taken along as they are."""
    objects, destination = source.objects, Destination(to, source)
    packed: dict[int, tuple[str, str]] = {}  # each one's new name, and its compression
    for number in range(len(objects)):
        match = _PACKED.fullmatch(objects.name(number))
        if match and (compression := compression_of(source.read_range(number, 0, 16))):
            packed[number] = match[1] + _RENAMED.get(match[2].lower(), match[2]), compression
    if not packed:
        raise InvalidInput(f"no tar or JSON Lines file in {source.url} is compressed; leave out --repack")
    makers = {name: number for number, (name, _) in packed.items()}
    for number in range(len(objects)):
        name = packed[number][0] if number in packed else objects.name(number)
        if (other := makers.get(name, number)) != number:
            raise InvalidInput(f"{objects.key(number)!r} and {objects.key(other)!r} would share a name; keep one")
    with destination.filling():
        for number, (name, compression) in packed.items():
            with source.open(number) as stream, destination.create(name) as file:
                for data in _decompressed(objects.key(number), stream, compression):
                    file.write(data)
        destination.copy(number for number in range(len(objects)) if number not in packed)
    return destination.url
