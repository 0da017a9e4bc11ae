import shutil
import sqlite3
from contextlib import closing

import pytest

import stoker
from stoker import AccessDenied, Corrupt, InvalidInput
from stoker.client.directory import StoreDirectory
from stoker.client.urls import Url


@pytest.fixture
def path(tmp_path):
    with stoker.connect(tmp_path / "store") as store:
        store.create_bucket("b").put("k", b"data")
    return tmp_path / "store"


def files(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def test_the_default_is_under_the_data_home(tmp_path):
    assert stoker.connect().location == str(tmp_path / "data-home" / "stoker")


def test_a_store_can_be_moved(path):
    store = stoker.connect(shutil.move(path, path.with_name("else where")))
    assert store.bucket("b").get("k") == b"data"
    assert [node.state for node in store.status().nodes] == ["up"]


def test_what_is_not_a_store_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(InvalidInput, match=r"not a store.*thesis"):
        stoker.connect(tmp_path)
    with pytest.raises(InvalidInput, match="is a file"):
        stoker.connect(tmp_path / "thesis.tex")
    assert [file.name for file in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_creation_that_was_cut_short_is_done_again(tmp_path):
    for name in ("stoker.json.creating", "catalog.db", "master.key"):
        (tmp_path / name).write_bytes(b"torn")
    assert stoker.connect(tmp_path).buckets() == []


def test_empty_disks_may_be_mounted_before_the_store_is_made(tmp_path):
    (tmp_path / "nodes/1/lost+found").mkdir(parents=True)
    assert stoker.connect(tmp_path).status().code == "1+1"


def test_a_process_stuck_while_opening_does_not_hang_the_others(path):
    with StoreDirectory(path).changing(), pytest.raises(stoker.Unavailable, match="stuck"):
        stoker.connect(path, timeout_seconds=0.1)


def newer_catalog(path):
    with closing(sqlite3.connect(path / "catalog.db")) as db:
        db.execute("PRAGMA user_version = 99")


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda path: (path / "stoker.json").write_text('{"format": 99, "new": 1}'), InvalidInput, "upgrade"),
        (lambda path: (path / "nodes/0/node.json").write_text('{"format": 99}'), InvalidInput, "upgrade"),
        (newer_catalog, InvalidInput, "upgrade"),
        (lambda path: (path / "stoker.json").write_text("{"), Corrupt, "damaged"),
        (lambda path: (path / "catalog.db").unlink(), Corrupt, "lost its catalog.db"),
        (lambda path: (path / "catalog.db").write_bytes(b"junk" * 999), Corrupt, "damaged"),
        (lambda path: (path / "catalog.db").write_bytes(b""), Corrupt, "not a Stoker catalog"),
        (lambda path: (path / "master.key").write_bytes(bytes(32)), AccessDenied, "master key"),
        (lambda path: (path / "nodes/0/node.json").unlink(), InvalidInput, "no node.json"),
    ],
)
def test_a_store_that_cannot_be_opened_is_not_changed(path, change, error, cause):
    change(path)
    before = files(path)
    with pytest.raises(error, match=cause):
        stoker.connect(path)
    assert before.items() <= files(path).items()


def test_a_network_file_system_is_refused_by_name(tmp_path):
    mounts = tmp_path / "mountinfo"  # simulated: the kernel's table, with two mounts added
    mounts.write_text(
        "1 0 8:1 / / rw - ext4 /dev/sda rw\n"
        f"2 1 0:5 / {tmp_path}/my\\040home rw shared:7 - nfs4 server:/home rw\n"
        f"3 2 8:2 / {tmp_path}/my\\040home/scratch rw - xfs /dev/sdb rw\n"
    )
    with pytest.raises(InvalidInput, match="nfs4"):
        StoreDirectory(tmp_path / "my home" / "store", mountinfo=mounts)
    assert not (tmp_path / "my home").exists()
    StoreDirectory(tmp_path / "my home" / "scratch" / "store", mountinfo=mounts)


@pytest.mark.parametrize(
    "location", ["", "http://localhost:1", "localhost:7420", "tcp://localhost", "tcp://h:99999", 5]
)
def test_bad_locations(location):
    with pytest.raises(InvalidInput, match="host:port"):
        stoker.connect(location, access_key="a", secret_key="b")


def test_a_served_store_needs_a_key():
    with pytest.raises(AccessDenied, match="STOKER_ACCESS_KEY"):
        stoker.connect("tcp://127.0.0.1:1")


def test_the_key_in_a_url_is_literal():
    text = "stoker://b@v1/a%20b?c#d@e//"
    assert Url.parse(text) == Url("b", "a%20b?c#d@e//", "v1") and str(Url.parse(text)) == text
