"""Ids that never repeat, even after a catalog is restored from a backup.

An id is a 12-byte *stem* and a 4-byte serial number. A lease is a stem, and the blocks and chunks made
under it carry that stem; so is a commit, for its versions. Whose an id is can be read off the id itself.
"""

import os
import time
from typing import Annotated

from msgspec import Meta

STEM_BYTES = 12
ID_BYTES = 16

Stem = Annotated[bytes, Meta(min_length=STEM_BYTES, max_length=STEM_BYTES)]
Id = Annotated[bytes, Meta(min_length=ID_BYTES, max_length=ID_BYTES)]


def new_stem() -> Stem:
    """The time, which only keeps new rows together in the catalog's indexes, and 64 random bits."""
    return (int(time.time()) % 2**32).to_bytes(4) + os.urandom(8)


def derive(stem: Stem, serial: int) -> Id:
    return stem + serial.to_bytes(4)


def new_id() -> Id:
    return os.urandom(ID_BYTES)
