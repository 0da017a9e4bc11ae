"""All that is needed of a place where data really lives. Keys are relative to its URL."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from stoker.errors import Conflict
from stoker.format.extents import OriginExtent


class Entry(NamedTuple):
    key: str
    size: int
    validator: str  # changes whenever the bytes do, and is the same from `list`, `stat` and `write`
    modified: float  # by the origin's clock; from `write`, perhaps by this host's


class Origin(ABC):
    """Picklable, and safe between threads and after a fork. It raises only StokerError, and keeps to a deadline
    unless a file system hangs.
    """

    url: str

    @abstractmethod
    def list(self, prefix: str = "", after: str = "") -> Iterator[Entry]:
        """Lazily, in key order. The prefix is any text. An origin that is away raises, and never seems empty.

        A cloud's folder markers are not listed. An object that cannot be read by its key is left out with a warning.
        """

    @abstractmethod
    def stat(self, keys: Sequence[str]) -> Sequence[Entry | None]: ...

    @abstractmethod
    def read_into(self, ranges: Sequence[tuple[OriginExtent, memoryview]]) -> None:
        """Fill each target, many at a time. Raises Conflict if an object is gone, or has another validator."""

    @abstractmethod
    def write(self, key: str, chunks: Iterable[memoryview]) -> Entry:
        """Stream an object in bounded memory. It appears whole or not at all, and is durable on return."""

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None:
        """One that is missing is no error."""


def changed(name: str) -> Conflict:
    return Conflict(f"{name} was changed or deleted at the origin while it was in use; open it again")
