"""The objects that make up a dataset, in a few flat arrays that forked workers share."""

import hashlib
from array import array
from collections.abc import Iterable
from typing import BinaryIO, Protocol

from stoker.format.plan import ObjectInfo

_LITTER_NAMES = {"", ".ds_store", "thumbs.db", "desktop.ini"}  # the empty name is a folder's marker
_LITTER_FOLDERS = {"__MACOSX", ".git", ".ipynb_checkpoints"}


class Storage(Protocol):
    """All that a dataset needs of the place where its data is. What it holds must not change."""

    def get_many(self, keys: Iterable[str]) -> list[bytes]: ...
    def get_ranges(self, ranges: Iterable[tuple[str, int, int | None]]) -> list[bytes]: ...
    def open(self, key: str) -> BinaryIO: ...


def is_litter(name: str) -> bool:
    *folders, leaf = name.split("/")
    return leaf.lower() in _LITTER_NAMES or leaf.startswith("._") or not _LITTER_FOLDERS.isdisjoint(folders)


class Names:
    """A list of text with no Python object for each, whose reference counts would unshare a worker's pages."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._ends = array("Q", [0])

    def append(self, name: str) -> None:
        self._text += name.encode()
        self._ends.append(len(self._text))

    def __getitem__(self, number: int) -> str:
        return self._text[self._ends[number] : self._ends[number + 1]].decode()


class Index:
    def __init__(self, folder: str, infos: Iterable[ObjectInfo]) -> None:
        """`infos` are in key order, and all under `folder`."""
        self._folder = folder
        self._names = Names()
        self.sizes = array("Q")
        self.litter = 0  # how many objects were left out
        digest = hashlib.blake2b(digest_size=8)
        for info in infos:
            name = info.key.removeprefix(folder)
            if is_litter(name):
                self.litter += 1
                continue
            self._names.append(name)
            self.sizes.append(info.size)
            digest.update(f"{len(name)} {name} {info.size} {info.crc32c}\n".encode())
        self.digest = digest.hexdigest()  # the same for a copy of the data in any other place

    def __len__(self) -> int:
        return len(self.sizes)

    def name(self, number: int) -> str:
        return self._names[number]

    def key(self, number: int) -> str:
        return self._folder + self.name(number)
