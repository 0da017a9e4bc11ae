import os

import psutil
import pytest

from stoker import InvalidInput, StokerError
from stoker.catalog.database import Database

FIRST = "CREATE TABLE t (a TEXT); -- a comment; with a semicolon\nINSERT INTO t VALUES ('kept');\n"
SECOND = "ALTER TABLE t ADD COLUMN b INTEGER DEFAULT 7;\n"


def rows(database):
    return database.read(lambda db: db.execute("SELECT * FROM t").fetchall())


@pytest.fixture
def path(tmp_path):
    Database(tmp_path / "odd name?#%.db", [FIRST], create=True).close()
    return tmp_path / "odd name?#%.db"


def test_each_migration_runs_once(path):
    for _ in range(2):
        assert rows(Database(path, [FIRST, SECOND])) == [("kept", 7)]


def test_a_migration_that_fails_changes_nothing(path):
    with pytest.raises(StokerError):
        Database(path, [FIRST, SECOND + "DROP TABLE missing;\n"])
    assert rows(Database(path, [FIRST])) == [("kept",)]


def test_a_newer_catalog_is_refused(path):
    Database(path, [FIRST, SECOND]).close()
    with pytest.raises(InvalidInput, match=r"format 2.*upgrade"):
        Database(path, [FIRST])


def test_commits_are_synced(path):
    pragmas = Database(path, [FIRST]).read(
        lambda db: db.execute("SELECT * FROM pragma_journal_mode, pragma_synchronous").fetchone()
    )
    assert pragmas == ("wal", 2)


def test_no_connection_crosses_a_fork(path):
    def is_open():
        return any(file.path == str(path) for file in psutil.Process().open_files())

    database = Database(path, [FIRST])
    assert is_open()
    if not (child := os.fork()):
        os._exit(int(is_open() or rows(database) != [("kept",)]))
    assert os.waitpid(child, 0)[1] == 0
    assert rows(database) == [("kept",)]
