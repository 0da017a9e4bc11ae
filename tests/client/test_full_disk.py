"""A disk that is really full: a small tmpfs, which takes root to mount."""

import errno
import shutil
import subprocess
from contextlib import nullcontext

import pytest

import stoker
from tests.support.stores import STOKER, Cluster, MiB, chunks, embedded, eventually, noise

pytestmark = pytest.mark.system


@pytest.fixture
def mount():
    mounted = []

    def small_disk(path, size):
        path.mkdir(parents=True, exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "stoker-test", path], check=True)
        mounted.append(path)
        return path

    yield small_disk
    for path in mounted:
        subprocess.run(["umount", "--lazy", path], check=True)


def fill(path):
    with pytest.raises(OSError) as caught, (path / "filler").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    assert caught.value.errno == errno.ENOSPC


@pytest.mark.parametrize("served", [False, True])
def test_writes_are_refused_and_nothing_is_lost(mount, tmp_path, served):
    disk = mount(tmp_path / "disk", 64 * MiB)
    with Cluster(disk / "store") if served else nullcontext(), stoker.connect(disk / "store") as store:
        bucket, stored = store.create_bucket("b"), {}
        with pytest.raises(stoker.NoSpace, match="is full"):
            for number in range(64):
                bucket.put(str(number), data := noise(3 * MiB, number))
                stored[str(number)] = data
        bucket.delete(stored.popitem()[0])
        assert {info.key: bucket.open(info.key).read() for info in bucket.list()} == stored and len(stored) > 5


@pytest.mark.parametrize("served", [False, True])
def test_a_disk_that_something_else_filled_can_be_read_and_recovers(mount, tmp_path, served, monkeypatch):
    disk = mount(tmp_path / "disk", 32 * MiB)
    with stoker.connect(disk / "store") as store:
        store.create_bucket("b").put("k", b"data")
    monkeypatch.setenv("STOKER_STORE", str(disk / "store"))
    with Cluster(disk / "store", nodes=1) if served else nullcontext():
        fill(disk)
        assert subprocess.check_output([*STOKER, "cat", "stoker://b/k"]) == b"data"
        with stoker.connect() as store:
            with pytest.raises(stoker.NoSpace):
                store.bucket("b").put("k", b"more")
            assert store.bucket("b").open("k").read() == b"data"
            (disk / "filler").unlink()
            store.bucket("b").put("k", b"more")


def test_writes_go_around_one_full_node(mount, tmp_path):
    embedded(tmp_path / "store").close()
    mount(tmp_path / "store/nodes/5", MiB)
    with embedded(tmp_path / "store", nodes=6) as store:
        store.create_bucket("b").put("k", data := noise(8 * MiB))
        assert store.bucket("b").get("k") == data
    assert (3, 2) in {(header.k, header.m) for _, header in chunks(tmp_path / "store")}
    assert not list(tmp_path.glob("store/nodes/5/chunks/*/*"))


@pytest.mark.parametrize("served", [False, True])
def test_a_full_store_says_so_and_deleting_makes_room(mount, tmp_path, served):
    disk = mount(tmp_path / "disk", 64 * MiB)
    with Cluster(disk / "store") if served else nullcontext(), stoker.connect(disk / "store") as store:
        bucket = store.create_bucket("b")
        with pytest.raises(stoker.NoSpace):
            for number in range(64):
                bucket.put(str(number), noise(3 * MiB))
        eventually(lambda: any("is full, so it refuses writes" in finding for finding in store.status().findings))
        for key in "0123":
            bucket.delete(key)
        eventually(lambda: shutil.disk_usage(disk).free > 12 * MiB)
        bucket.put("again", noise(3 * MiB))
        assert bucket.get("4") == bucket.get("again") == noise(3 * MiB)
