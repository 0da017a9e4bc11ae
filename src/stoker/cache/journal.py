"""The record of which pages are on flash, by which they survive a restart.

It lags a moment behind the files, and nothing is synced. So after a crash it may point to bytes that are not the
page's, which their first reader finds out, and says. One that cannot be understood is as good as none.
"""

import fcntl
import os
import sqlite3
from array import array
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec

from stoker.cache.blocks import ABSENT, Block
from stoker.cache.eviction import Tier
from stoker.cache.files import SUFFIX, FlashFiles
from stoker.cache.holdings import Holdings
from stoker.client.cache.messages import FLASH
from stoker.errors import Conflict
from stoker.format.checksum import crc32c, page_count
from stoker.format.ids import ID_BYTES, Id, new_id
from stoker.format.layout import MAX_BLOCK_BYTES
from stoker.transport.service import OpenFile

VERSION = 1

Row = tuple[bytes, bytes | None]  # a block's name and its record, which is None if it has left


class _Record(msgspec.Struct, array_like=True):
    bucket: Id
    block: Id
    length: Annotated[int, msgspec.Meta(ge=1, le=MAX_BLOCK_BYTES)]
    table: bytes
    slots: list[int]
    expires: list[float]
    pinned: list[float]


def row_of(block: Block, tier: Tier) -> Row:
    slots = [ABSENT if slot in tier.filling else slot for slot in block.slots[FLASH]]
    record = _Record(*block.name[:3], block.table, slots, list(block.expires), list(block.pinned.get(FLASH, ())))
    return msgspec.msgpack.encode(block.name), msgspec.msgpack.encode(record) if max(slots) != ABSENT else None


class Journal:
    """Raises OSError and sqlite3.Error."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._lock = OpenFile(os.open(folder / "id", os.O_RDWR | os.O_CREAT, 0o600))
        try:
            fcntl.flock(self._lock.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(f"another cache is using {folder}; give each its own --flash") from None
        if len(id := os.pread(self._lock.fd, ID_BYTES, 0)) < ID_BYTES:
            os.pwrite(self._lock.fd, id := new_id(), 0)
        self.id = id  # which decides the pieces that this cache keeps for its peers

    def load(self, holdings: Holdings, files: FlashFiles) -> None:
        tier, kept = holdings.tiers[FLASH], defaultdict(list)
        try:
            self._db = self._connect()
            for (encoded,) in self._db.execute("SELECT record FROM blocks"):
                _restore(holdings, tier, encoded)
        except (sqlite3.DatabaseError, ValueError, TypeError):
            for path in self._folder.glob("journal.db*"):
                path.unlink()
            self._db = self._connect()
            tier.changed.update(filter(None, tier.owners))
        tier.settle()
        for slot, block in enumerate(tier.owners):
            if block:
                kept[block.name[0]].append(slot)
        for path in self._folder.glob(f"*{SUFFIX}"):
            if path.stem not in map(bytes.hex, kept):
                path.unlink()
        for bucket, slots in kept.items():
            files.adopt(bucket, slots)

    def save(self, rows: Iterable[Row]) -> None:
        with self._db:
            for name, record in rows:
                self._db.execute("DELETE FROM blocks WHERE name = ?", (name,))
                if record:
                    self._db.execute("INSERT INTO blocks VALUES (?, ?)", (name, record))

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._folder / "journal.db", check_same_thread=False)
        try:
            if db.execute("PRAGMA user_version").fetchone()[0] not in (0, VERSION):
                raise ValueError
            db.executescript(
                f"""PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF; PRAGMA user_version = {VERSION};
                CREATE TABLE IF NOT EXISTS blocks (name BLOB PRIMARY KEY, record BLOB NOT NULL);"""
            )
        except BaseException:
            with suppress(sqlite3.Error):
                db.close()
            raise
        return db


def _restore(holdings: Holdings, tier: Tier, encoded: bytes) -> None:
    record = msgspec.msgpack.decode(encoded, type=_Record)
    if {len(record.slots), len(record.expires), len(record.pinned or record.slots)} != {page_count(record.length)}:
        raise ValueError
    block = holdings.block((record.bucket, record.block, record.length, crc32c(record.table)))
    block.table, block.expires = record.table, array("d", record.expires)
    if record.pinned:
        block.pinned[FLASH] = array("d", record.pinned)
    for page, slot in enumerate(record.slots):
        if 0 <= slot < tier.capacity:
            tier.restore(block, page, slot)
        elif slot != ABSENT:  # the tier has been made smaller
            tier.changed.add(block)
