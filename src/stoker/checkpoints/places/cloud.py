"""A run in S3, Azure Blob Storage or Google Cloud Storage."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Self

from stoker.checkpoints.places.base import Change, Entry, Place, Range
from stoker.client.origins.cloud import CloudOrigin, in_pieces, together
from stoker.errors import Conflict

_S3_COPY_BYTES = 5 * 2**30


class CloudPlace(Place):
    """Each process takes its endpoint and credentials from its own environment, so a pickle holds no secret."""

    poll_seconds = 0.25  # every look is a billed listing

    def __init__(self, url: str) -> None:
        self.url, self._cloud = url, CloudOrigin(url)
        self._seen: dict[str, str] | None = None  # if pinned, each object's ETag when it was first read

    def list(self, prefix: str = "") -> Sequence[Entry]:
        pages = self._cloud.pages(prefix)
        return sorted(Entry(entry.key, entry.size, entry.modified) for page in pages for entry in page)

    def get_many(self, keys: Sequence[str]) -> Sequence[bytes]:
        return together(partial(self._cloud.get, key) for key in keys)

    def read_into(self, ranges: Sequence[Range]) -> None:
        seen = {} if self._seen is None else self._seen

        def read(key: str, start: int, at: int, target: memoryview) -> None:
            validator = self._cloud.read(key, start + at, target, None)
            if seen.setdefault(key, validator) != validator:
                raise Conflict(f"{self.url_of(key)} was replaced while it was being read; read it again")

        in_pieces([(partial(read, key, start), target) for key, start, target in ranges])

    def claim(self, key: str) -> bool:
        with suppress(Conflict):
            self._cloud.put(key, b"", if_absent=True)
            return True
        return False

    def write(self, key: str, chunks: Iterable[memoryview]) -> None:
        self._cloud.write(key, chunks)

    def apply(self, change: Change) -> None:
        together(partial(self._cloud.put, key, data) for key, data in change.puts.items())
        self._cloud.delete([*change.deletes])

    @contextmanager
    def pinned(self) -> Iterator[Self]:
        """Nothing is held, but `read_into` raises Conflict rather than mix two versions of an object."""
        place = copy.copy(self)
        place._seen = {}
        yield place

    def copy_from(self, other: Place, keys: Mapping[str, str]) -> bool:
        if not (isinstance(other, CloudPlace) and other._home() == self._home()):
            return False
        sizes = other._sizes(keys.values())
        if self._cloud.scheme == "s3" and max(sizes, default=0) > _S3_COPY_BYTES:
            return False
        together(partial(self._cloud.copy, other._cloud, source, key) for key, source in keys.items())
        return sizes == self._sizes(keys)  # Azure may only have begun a copy

    def _home(self) -> tuple[str, str]:
        return self._cloud.scheme, self._cloud.bucket

    def _sizes(self, keys: Iterable[str]) -> Sequence[int]:
        return [entry.size for entry in together(partial(self._cloud.head, key) for key in keys)]
