"""Making a catalog from a backup."""

import os
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

from stoker.catalog import keys
from stoker.catalog.backups import end_backup
from stoker.catalog.context import Context
from stoker.catalog.database import Connection, Database
from stoker.catalog.dump import DumpReader, Head, write_dump
from stoker.catalog.fills import forget_fills
from stoker.catalog.holds import OWNERLESS, delete_holds
from stoker.catalog.schema import MIGRATIONS
from stoker.catalog.vault import KEY_BYTES, Vault, unwrap, wrap
from stoker.errors import Conflict, InvalidInput
from stoker.format.ids import new_id
from stoker.format.tokens import Claims, Right


def is_database(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def dump_database(path: Path, file: BinaryIO) -> None:
    """Dump a catalog without its master key, and without recording that in it."""

    def dump(db: Connection) -> None:
        (store,) = db.execute("SELECT id FROM store").fetchone()
        write_dump(db, Head(store, new_id(), path.stat().st_mtime, len(MIGRATIONS)), file)

    with closing(Database(path, MIGRATIONS)) as database:
        database.read(dump)


def build_catalog(path: Path, dump: DumpReader, master_key: bytes, *, new_keys: bool) -> None:
    """The catalog starts a new epoch: no earlier token, warrant, lease or pin counts, and nothing is collected."""
    store = dump.head.store
    if not 0 < dump.head.schema <= len(MIGRATIONS):
        raise InvalidInput(
            f"the backup has format {dump.head.schema}, but this release reads up to {len(MIGRATIONS)}; upgrade Stoker"
        )
    signing_key = wrap(master_key, os.urandom(KEY_BYTES), store)

    def start_epoch(db: Connection) -> None:
        context = Context(db, Claims(store, Right.ADMIN, 0), 0, Vault(store, master_key, signing_key))
        if new_keys:
            context.run("DELETE FROM keys")
            context.run("DELETE FROM grants")
            context.run("DELETE FROM traffic_rules WHERE access_key IS NOT NULL")
            keys.add_builtin_keys(context)
        else:
            unwrap(master_key, *context.row("SELECT signing_key, id FROM store"))  # raises if it is the wrong key
        context.run("UPDATE store SET epoch = epoch + 1, restored = TRUE, signing_key = ?", signing_key)
        delete_holds(context, f"name IS NULL AND {OWNERLESS}")
        forget_fills(context)
        context.run("UPDATE mirrors SET turn = NULL")
        for rows in ("leases", "keeper", "refreshes", "blocks WHERE condemned"):
            context.run(f"DELETE FROM {rows}")
        with suppress(Conflict):  # a dump that was made only to be restored at once has no record
            end_backup(context, dump.head.backup)

    for migrations, work in ((MIGRATIONS[: dump.head.schema], dump.load), (MIGRATIONS, start_epoch)):
        with closing(Database(path, migrations, create=True)) as database:
            database.write(work)
