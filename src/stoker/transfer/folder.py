"""A file or folder on this host, as one end of a transfer."""

import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from stoker.errors import InvalidInput, from_os_error
from stoker.transfer.place import Entry, Reader, Skipped, Summary, Writer

PIPE = "-"


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


@contextmanager
def _skipping(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EPIPE):
            raise error if error.errno == errno.EPIPE else from_os_error(error, doing) from None
        clash = error.errno in (errno.EEXIST, errno.ENOTDIR, errno.EISDIR)
        raise Skipped(
            f"cannot {doing}: {'a file and a folder would share a name' if clash else error.strerror}"
        ) from error


class Folder:
    def __init__(self, text: str, *, store: str, durable: bool) -> None:
        """`store` is the store's own directory, which is left alone. `durable` syncs each file that is written."""
        self._text = text
        self._path = Path(text)
        self._store = Path(store).resolve()
        self._durable = durable
        self._old_folders = {folder for folder in Path(os.path.realpath(text)).parents if durable and folder.exists()}
        self._moved_from: set[Path] = set()
        if text != PIPE and Path(os.path.realpath(text)).is_relative_to(self._store):
            raise InvalidInput(f"{text} is inside the store's own directory; give a path outside it")

    @property
    def leaf(self) -> str:
        if self._text == PIPE:
            raise InvalidInput("standard input has no name; give the destination's whole key")
        return self._path.name

    def is_folder(self) -> bool:
        return self._text != PIPE and (self._text.endswith("/") or self._path.is_dir())

    def describe(self, name: str) -> str:
        return os.path.join(self._text, name) if name else self._text

    def entries(self, recursive: bool, summary: Summary) -> Iterator[Entry]:
        if self._text == PIPE:
            return iter([Entry("", None, None)])
        try:
            status = os.stat(self._text)
        except OSError as error:
            raise from_os_error(error, f"read {self._text}") from error
        if not stat.S_ISDIR(status.st_mode):
            return iter([Entry("", status.st_size if stat.S_ISREG(status.st_mode) else None, _identity(status))])
        if not recursive:
            raise InvalidInput(f"{self._text} is a folder; add -r for all that is under it")
        left_out = [os.stat(self._store)] if self._store.is_dir() else []
        return self._walk("", [status], left_out, summary)

    def _walk(
        self, folder: str, above: list[os.stat_result], left_out: list[os.stat_result], summary: Summary
    ) -> Iterator[Entry]:
        """Links are followed, since a dataset is often a tree of them."""
        try:
            with os.scandir(self._path / folder) as children:
                for child in children:
                    yield from self._visit(folder + child.name, child, above, left_out, summary)
        except OSError as error:
            summary.skip(f"cannot read {self.describe(folder)}: {error.strerror}")

    def _visit(
        self,
        name: str,
        child: os.DirEntry[str],
        above: list[os.stat_result],
        left_out: list[os.stat_result],
        summary: Summary,
    ) -> Iterator[Entry]:
        try:
            status = child.stat()
        except OSError as error:
            summary.skip(f"cannot read {self.describe(name)}: {error.strerror}")
            return
        if stat.S_ISREG(status.st_mode):
            yield Entry(name, status.st_size, _identity(status))
        elif not stat.S_ISDIR(status.st_mode):
            summary.skip(f"{self.describe(name)} is not a regular file")
        elif any(os.path.samestat(status, folder) for folder in above):
            summary.skip(f"{self.describe(name)} is a link to a folder that holds it")
        elif not any(os.path.samestat(status, folder) for folder in left_out):
            yield from self._walk(name + "/", [*above, status], left_out, summary)

    def read(self, entries: Sequence[Entry]) -> list[bytes | Skipped]:
        contents: list[bytes | Skipped] = []
        for entry in entries:
            path = self.describe(entry.name)
            try:
                with open(path, "rb", buffering=0) as file:
                    contents.append(file.readall())
            except OSError as error:
                contents.append(Skipped(f"cannot read {path}: {error.strerror}"))
        return contents

    @contextmanager
    def reader(self, entry: Entry) -> Iterator[Reader]:
        path = self.describe(entry.name)
        with (
            _skipping(f"read {path}"),
            open(sys.stdin.fileno() if path == PIPE else path, "rb", closefd=path != PIPE) as file,
        ):
            yield file

    def write(self, contents: Sequence[tuple[str, Entry, bytes]]) -> list[Skipped | None]:
        outcomes: list[Skipped | None] = []
        for name, entry, data in contents:
            try:
                if name.endswith("/") and not data:  # how other tools mark an empty folder
                    with _skipping(f"make {self.describe(name)}"):
                        self._target(name.removesuffix("/")).mkdir(exist_ok=True)
                else:
                    with self.writer(name, entry) as file:
                        file.write(memoryview(data))
                outcomes.append(None)
            except Skipped as skipped:
                outcomes.append(skipped)
        return outcomes

    @contextmanager
    def writer(self, name: str, entry: Entry) -> Iterator[Writer]:
        with _skipping(f"write {self.describe(name)}"):
            if self._text == PIPE:
                yield sys.stdout.buffer
                sys.stdout.buffer.flush()
                return
            path = self._target(name)
            if not name and path.exists() and not path.is_file():  # /dev/null or a pipe, which must not be replaced
                with path.open("wb") as file:
                    yield file
                return
            partial = path.with_name(f".stoker-{os.urandom(8).hex()}.part")
            try:
                with partial.open("xb") as file:
                    with suppress(FileNotFoundError):
                        shutil.copymode(path, partial)
                    yield file
                if self._durable:
                    _sync(partial)
                partial.replace(path)
            except BaseException:
                partial.unlink(missing_ok=True)
                raise
            if self._durable:
                for folder in path.resolve().parents:  # up to one that was there before, and so is durable
                    _sync(folder)
                    if folder in self._old_folders:
                        break

    def _target(self, name: str) -> Path:
        """Where a key goes, with its folder made. Keys are not paths, so some have no place here."""
        path = self._path / name
        if name and ("\0" in name or {"", ".", ".."} & set(name.split("/"))):
            raise Skipped(f"{name!r} cannot be a path under {self._text}; copy that object by itself, to a name")
        if name and not path.parent.resolve().is_relative_to(self._path.resolve()):
            raise Skipped(f"{name!r} would leave {self._text} through a link")
        if path.parent.resolve().is_relative_to(self._store):
            raise Skipped(f"{name!r} would land in the store's own directory")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def remove(self, entries: Sequence[Entry], summary: Summary) -> None:
        for entry in entries:
            path = self._path / entry.name
            if entry.size is None:
                continue
            try:
                if entry.name and path.parent.resolve() != self._path.resolve() / Path(entry.name).parent:
                    summary.skip(f"{path} was copied but kept, since it is behind a link to a folder")
                elif _identity(path.stat()) != entry.identity:
                    summary.skip(f"{path} changed while it was being moved, and was kept")
                else:
                    path.unlink()
                    self._moved_from.update(self._path / folder for folder in Path(entry.name).parents)
            except OSError as error:
                summary.skip(f"cannot delete {path}: {error.strerror}")

    def close(self) -> None:
        for folder in sorted(self._moved_from, reverse=True):
            with suppress(OSError):  # it is not empty
                folder.rmdir()
