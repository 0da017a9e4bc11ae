"""The objects that make up a dataset, numbered in key order."""

import hashlib
import re

from stoker.errors import InvalidInput
from stoker.format.table import Table, TableWriter

INCOMPLETE = ".stoker-incomplete"  # marks a dataset that is being written
INDEXES = ".stoker-index/"  # beside the data at an origin

_LITTER = re.compile(
    r"""(?:\A|/)(?:
        \.(?!\.?/)  # all that is hidden
        | (?:__MACOSX|\$RECYCLE\.BIN|@eaDir|_temporary)/
        | (?:(?i:thumbs\.db|desktop\.ini)|Icon\r|[^/]*:Zone\.Identifier|)\Z  # the empty name is a folder's marker
    )""",
    re.VERBOSE,
)


def is_litter(name: str) -> bool:
    return bool(_LITTER.search(name)) and not name.endswith(INCOMPLETE)


class ObjectsWriter:
    def __init__(self, table: TableWriter, folder: str) -> None:
        self._table = table
        self._folder = folder
        self._names = table.blobs("names")
        self._sizes = table.numbers("sizes")
        self._crcs = table.numbers("crcs", "I")
        self._unchecked = table.numbers("without crcs", "B")
        self._digest = hashlib.blake2b(digest_size=8)

    def add(self, name: str, size: int, crc: int | str) -> None:
        """In place of the CRC32C, an origin's object has its validator."""
        if name.endswith(INCOMPLETE):
            raise InvalidInput(
                f"{self._folder + name!r} marks data that was never finished; wait, or delete it all and write it again"
            )
        self._names.append(name.encode())
        self._sizes.append(size)
        self._crcs.append(0 if isinstance(crc, str) else crc)
        self._unchecked.append(isinstance(crc, str))
        self._digest.update(f"{len(name)} {name} {size} {crc!r}\n".encode())

    def finish(self, litter: int) -> TableWriter:
        self._table.facts |= {"folder": self._folder, "digest": self._digest.hexdigest(), "litter": litter}
        return self._table


class Objects:
    def __init__(self, table: Table) -> None:
        self.table = table
        self.folder = table.fact("folder", str)
        self.digest = table.fact("digest", str)  # the same for a copy of the data in any other place
        self.litter = table.fact("litter", int)  # how many objects were left out
        self.name = table.blobs("names").text  # below the folder
        self.sizes = table.numbers("sizes")
        self.crcs = table.numbers("crcs")
        self._unchecked = table.numbers("without crcs") if "without crcs" in table else None

    def __len__(self) -> int:
        return len(self.sizes)

    def whole(self, number: int) -> tuple[int, int, int, int | None]:
        """The piece that is all of an object."""
        return number, 0, self.sizes[number], None if self._unchecked and self._unchecked[number] else self.crcs[number]

    def key(self, number: int) -> str:
        return self.folder + self.name(number)
