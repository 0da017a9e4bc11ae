"""What a place that holds files or objects must be able to do, and the account of a transfer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

_NAMED_PROBLEMS = 100


@dataclass(frozen=True)
class Entry:
    name: str  # below the place, with "/" between folders; empty for the place itself
    size: int | None  # None for a pipe
    identity: Any  # lets the place find it again, and tell whether it has changed
    metadata: Mapping[str, str] | None = None


@dataclass
class Summary:
    objects: int = 0
    bytes: int = 0
    streaming_bytes: int = 0  # of the entry that is on its way
    skipped: int = 0
    problems: list[str] = field(default_factory=list)  # why, for the first of the skipped
    on_done: Callable[[str, int], None] = lambda name, size: None

    def done(self, name: str, size: int) -> None:
        self.objects += 1
        self.bytes += size
        self.on_done(name, size)

    def skip(self, problem: str) -> None:
        self.skipped += 1
        if len(self.problems) < _NAMED_PROBLEMS:
            self.problems.append(problem)


class Skipped(Exception):
    """One entry cannot be transferred, which does not stop the others."""


class Reader(Protocol):
    def readinto(self, buffer: memoryview, /) -> int | None: ...


class Writer(Protocol):
    def write(self, data: memoryview, /) -> int: ...


class Place(Protocol):
    """A file or object, or a folder or prefix. Writes are atomic: a name never holds part of its contents."""

    @property
    def leaf(self) -> str:
        """The last part of its name."""

    def is_folder(self) -> bool:
        """Whether a single file copied here goes inside it."""

    def describe(self, name: str) -> str: ...

    def entries(self, recursive: bool, summary: Summary) -> Iterator[Entry]:
        """What is under it if `recursive` and there is anything, or else itself."""

    def read(self, entries: Sequence[Entry]) -> list[bytes | Skipped]: ...

    def reader(self, entry: Entry) -> AbstractContextManager[Reader]: ...

    def write(self, contents: Sequence[tuple[str, Entry, bytes]]) -> list[Skipped | None]: ...

    def writer(self, name: str, entry: Entry) -> AbstractContextManager[Writer]: ...

    def remove(self, entries: Sequence[Entry], summary: Summary) -> None:
        """Delete what has been moved, unless it has changed since it was listed."""

    def close(self) -> None: ...
