"""SQLite: connections, transactions, migrations, and its errors as ours.

No connection is open across a fork. A child inherits SQLite's record of the locks that its parent holds,
but not the locks, so even a new connection in the child would be unsafe.
"""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from stoker.errors import AccessDenied, Corrupt, InvalidInput, NoSpace, StokerError, Unavailable

T = TypeVar("T")
Connection = sqlite3.Connection

_APPLICATION_ID = 0x53544B52
_BUSY_SECONDS = 10
_IDLE_CONNECTIONS = 8


class _ForkGate:
    """Lets any number of transactions run, and makes a fork wait until none does."""

    def __init__(self) -> None:
        self.databases: weakref.WeakSet[Database] = weakref.WeakSet()
        self.entrance = threading.RLock()
        self.running: set[int] = set()  # the threads in a transaction, each added while holding the entrance
        os.register_at_fork(before=self._shut, after_in_parent=self._reopen, after_in_child=self._reset)

    def _shut(self) -> None:
        self.entrance.acquire()
        while self.running - {threading.get_ident()}:
            time.sleep(0.001)
        for database in list(self.databases):
            database.close()

    def _reopen(self) -> None:
        self.entrance.release()

    def _reset(self) -> None:
        self.entrance = threading.RLock()


_gate = _ForkGate()


class Database:
    def __init__(self, path: Path, migrations: Sequence[str], *, create: bool = False) -> None:
        self._path = path
        self._mode = "rwc" if create else "rw"
        self._idle: list[Connection] = []
        self._writing = threading.RLock()  # SQLite's own wait for a lock sleeps, and is not fair
        with _gate.entrance:
            _gate.databases.add(self)
        if self.read(self._format) != len(migrations):
            self.write(lambda db: self._migrate(db, migrations))

    def read(self, work: Callable[[Connection], T]) -> T:
        """Run `work` against one consistent state."""
        return self._transact("BEGIN", work)

    def write(self, work: Callable[[Connection], T]) -> T:
        """Run `work` alone. Its changes are durable on return, and undone if it raises."""
        with self._writing:
            return self._transact("BEGIN IMMEDIATE", work)

    def close(self) -> None:
        """Close the idle connections. The next transaction opens one again."""
        while self._idle:
            self._idle.pop().close()

    def __del__(self) -> None:
        self.close()

    def _transact(self, begin: str, work: Callable[[Connection], T]) -> T:
        if (thread := threading.get_ident()) in _gate.running:
            raise InvalidInput("a signal handler cannot use an embedded store in the middle of a call; set a flag")
        try:
            with _gate.entrance:
                _gate.running.add(thread)
            db = self._take()
            try:
                db.execute(begin)
                result = work(db)
                db.commit()
                return result
            finally:
                self._give(db)
        except sqlite3.Error as error:
            raise self._convert(error) from error
        finally:
            _gate.running.discard(thread)

    def _take(self) -> Connection:
        try:
            return self._idle.pop()
        except IndexError:
            uri = f"{self._path.as_uri()}?mode={self._mode}"
        db = sqlite3.connect(uri, uri=True, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            if self._mode == "rwc":
                db.execute("PRAGMA journal_mode = WAL")  # which the file remembers
            db.executescript("PRAGMA synchronous = FULL; PRAGMA cache_size = -32768")
        except BaseException:
            db.close()
            raise
        return db

    def _give(self, db: Connection) -> None:
        if db.in_transaction:
            db.rollback()
        if len(self._idle) < _IDLE_CONNECTIONS:
            self._idle.append(db)
        else:
            db.close()

    def _format(self, db: Connection) -> int:
        (applied,) = db.execute("PRAGMA user_version").fetchone()
        if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID and self._mode != "rwc":
            raise Corrupt(
                f"{self._path} is not a Stoker catalog; put the store's own back, or run `stoker catalog restore`"
            )
        return int(applied)

    def _migrate(self, db: Connection, migrations: Sequence[str]) -> None:
        applied = self._format(db)
        if applied > len(migrations):
            raise InvalidInput(
                f"{self._path} has format {applied}, but this release reads up to {len(migrations)}; upgrade Stoker"
            )
        for migration in migrations[applied:]:
            statement = ""
            for line in migration.splitlines(keepends=True):  # executescript would commit first
                statement += line
                if sqlite3.complete_statement(statement):
                    db.execute(statement)
                    statement = ""
        db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {len(migrations)}")

    def _convert(self, error: sqlite3.Error) -> StokerError:
        code = getattr(error, "sqlite_errorcode", 0)
        if code & 0xFF == sqlite3.SQLITE_FULL or code == sqlite3.SQLITE_IOERR_SHMSIZE:
            return NoSpace(f"the disk holding {self._path} is full; free some space on it")
        match code & 0xFF:
            case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB:
                return Corrupt(f"the catalog {self._path} is damaged ({error}); run `stoker catalog restore`")
            case sqlite3.SQLITE_READONLY | sqlite3.SQLITE_PERM:
                return AccessDenied(f"cannot write the catalog {self._path}; check the permissions")
            case sqlite3.SQLITE_CONSTRAINT:
                return InvalidInput(f"the request uses an id that is taken ({error})")
            case _:
                return Unavailable(f"the catalog {self._path} failed: {error}; check its disk")
