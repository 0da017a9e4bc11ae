"""Putting a backup in the place of a directory's catalog."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from stoker.catalog.keeper_messages import ConfirmRestore
from stoker.catalog.restore import build_catalog, dump_database, is_database
from stoker.catalog.vault import KEY_BYTES
from stoker.client.directory import StoreDirectory
from stoker.client.endpoint import TCP, default_location
from stoker.client.store import Store
from stoker.errors import Conflict, InvalidInput, NotFound, StokerError, from_os_error
from stoker.keeper.backup import FOLDER, LATEST, SUFFIX, note_latest, reading
from stoker.keeper.site import Site
from stoker.node.disk import Disk
from stoker.node.service import store_of


@dataclass(frozen=True)
class Restored:
    file: str
    created: float
    replaced: str | None  # the folder that holds the catalog from before


def stopped_directory(path: Path | None) -> Path:
    if path is None and default_location().startswith(TCP):
        raise InvalidInput("a restore needs the store's directory; stop `stoker serve`, and add --store DIR")
    return Path(path or default_location()).expanduser()


def _choose(path: Path, given: Path | None) -> Path:
    """The file that was given, the newest in the folder that was, or the latest that the store knows of."""
    if given is None:
        with suppress(OSError):
            return path / os.fsdecode((path / LATEST).read_bytes())
    elif not given.is_dir():
        return given
    folder = given or path / FOLDER
    if not (files := list(folder.glob(f"*{SUFFIX}"))):
        raise NotFound(f"there is no backup in {folder}; name the file to restore from, which may be a catalog.db")
    return max(files, key=_created)


def _created(file: Path) -> float:
    with suppress(StokerError), reading(file) as dump:
        return dump.head.created
    return file.lstat().st_mtime  # if a damaged one is the newest, that must be said and not passed over


def restore_backup(path: Path, file: Path | None = None, *, new_keys: bool = False, dry_run: bool = False) -> Restored:
    """Build a catalog beside the store's own, and only then swap them. Layouts are still those of the backup."""
    directory = StoreDirectory(path, recovering=True)
    path, key_file = directory.path, directory.path / "master.key"
    file = source = Path(os.path.abspath(_choose(path, file)))
    if not (lock := directory.lock(exclusive=True)):
        raise Conflict(f"{path} is in use, by `stoker serve` or by a program that has it open; stop that first")
    try:
        with _building(path / "restoring") as built:
            if is_database(file):
                with (source := built / "dump").open("wb") as stream:
                    dump_database(file, stream)
            with reading(source) as dump:
                if dump.head.store.hex() not in {store_of(node) for node in path.glob("nodes/*")}:
                    raise InvalidInput(f"{file} is of another store than the one in {path}; give one of its own")
                if not (new_keys or key_file.exists()):
                    raise NotFound(f"{key_file} is missing; put a copy back, or add --new-keys to replace every key")
                master_key = os.urandom(KEY_BYTES) if new_keys else key_file.read_bytes()
                build_catalog(built / "catalog.db", dump, master_key, new_keys=new_keys)
            replaced = None if dry_run else _swap(directory, built / "catalog.db", master_key if new_keys else None)
        if source == file and not dry_run:  # newer ones are no longer held, so none may be the default
            note_latest(directory, file)
    except OSError as error:
        raise from_os_error(error, f"restore {file}") from error
    finally:
        del lock
    return Restored(str(file), dump.head.created, str(replaced) if replaced else None)


@contextmanager
def _building(folder: Path) -> Iterator[Path]:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _swap(directory: StoreDirectory, catalog: Path, master_key: bytes | None) -> Path | None:
    """Returns where the old catalog went. Cut short, this leaves a store with none, and can be run again."""
    disk, path = Disk(), directory.path
    # The database first: without its log it would still open, having lost its last commits in silence.
    names = ["catalog.db", "catalog.db-wal", "catalog.db-shm", *["master.key"] * bool(master_key)]
    aside = None
    if old := [path / name for name in names if (path / name).exists()]:
        aside = Path(tempfile.mkdtemp(prefix=time.strftime("replaced-%Y%m%dT%H%M%SZ-", time.gmtime()), dir=path))
        for file in old:
            disk.rename(file, aside / file.name)
            disk.sync_directory(aside)
            disk.sync_directory(path)
    if master_key:
        disk.replace(path / "master.key", master_key)
    directory.mark()
    disk.rename(catalog, path / "catalog.db")
    disk.sync_directory(path)
    return aside


def confirm_restore(store: Store) -> bool:
    return Site(store).call(ConfirmRestore())
