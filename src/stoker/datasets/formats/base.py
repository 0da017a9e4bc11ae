"""What every format offers, and how one picks its files."""

from collections.abc import Sequence
from typing import Any, Protocol

from stoker.datasets.index import Index
from stoker.errors import InvalidInput

Sample = dict[str, Any]

COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz")

_MAGICS = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh91AY&SY": "bzip2", b"\xfd7zXZ\0": "xz"}


class Format(Protocol):
    identity: str  # the format and its options
    unused: int  # how many objects, and members of them, are no part of any sample

    def __len__(self) -> int: ...
    def read(self, numbers: Sequence[int]) -> list[Sample]: ...


def files_named(index: Index, suffixes: tuple[str, ...], what: str) -> list[int]:
    """Those with one of the suffixes, compressed or not, leaving out the notes beside them; or else the only file."""
    endings = tuple(suffix + packing for suffix in suffixes for packing in ("", *COMPRESSED))
    files = [file for file in range(len(index)) if index.name(file).lower().endswith(endings)]
    if not files and len(index) > 1:
        raise InvalidInput(
            f"cannot tell which of {len(index):,} objects hold {what}; name them *{suffixes[0]}, or give one"
        )
    return files or [0]


def refuse_compressed(key: str, start: bytes) -> None:
    for magic, name in _MAGICS.items():
        if start.startswith(magic):
            raise InvalidInput(
                f"{key!r} is compressed with {name}, so no sample can be read without all before it; "
                "store it decompressed, in a bucket with `--compression zstd` if space matters"
            )
