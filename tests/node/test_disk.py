"""What both disks promise, and then what the fake one must be able to lose."""

import errno
import mmap

import pytest

from stoker.node.disk import Disk
from tests.support.fake_disk import Crash, FakeDisk
from tests.support.stores import noise

DATA = b"12345678"


@pytest.fixture
def fake(tmp_path):
    return FakeDisk(tmp_path)


@pytest.fixture(params=["real", "fake"])
def disk(request, fake):
    return Disk() if request.param == "real" else fake


def put(disk, path, data=DATA, sync=True):
    file = disk.create(path)
    disk.write(file, memoryview(data))
    if sync:
        disk.sync(file)


def contents(root):
    return {str(path.relative_to(root)): path.is_file() and path.read_bytes() for path in root.rglob("*")}


def outcomes(fake):
    return [contents(fake.root) for _ in fake.every_power_cut(seeds=())]


@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("size", [0, 1, 2**18, 2**18 + 1])
def test_a_file_holds_what_was_written(disk, tmp_path, size, start):
    data = memoryview(mmap.mmap(-1, 2**19))[start : start + size]
    data[:] = noise(size)
    put(disk, tmp_path / "file", data)
    assert contents(tmp_path) == {"file": noise(size)}


def test_making_and_removing_can_be_repeated_but_creating_cannot(disk, tmp_path):
    put(disk, tmp_path / "kept")
    put(disk, tmp_path / "gone")
    for _ in range(2):
        disk.make_directory(tmp_path / "folder")
        disk.remove(tmp_path / "gone")
    for make in disk.create, disk.make_directory:
        with pytest.raises(FileExistsError):
            make(tmp_path / "kept")
    assert contents(tmp_path) == {"kept": DATA, "folder": False}


def test_renaming_and_replacing_overwrite(disk, tmp_path):
    for name in "a", "b", "c", "c.new":
        put(disk, tmp_path / name, name.encode())
    disk.rename(tmp_path / "a", tmp_path / "b")
    disk.replace(tmp_path / "c", DATA)
    assert contents(tmp_path) == {"b": b"a", "c": DATA}


@pytest.mark.parametrize("call", ["create", "make_directory", "sync_directory", "space"])
def test_a_missing_directory_is_an_error(disk, tmp_path, call):
    with pytest.raises(FileNotFoundError):
        getattr(disk, call)(tmp_path / "missing" / "name")


def test_syncing_a_file_does_not_keep_its_name(fake, tmp_path):
    put(fake, tmp_path / "a")
    assert outcomes(fake) == [{}, {"a": DATA}]


def test_syncing_a_name_does_not_keep_its_contents(fake, tmp_path):
    put(fake, tmp_path / "a", sync=False)
    fake.sync_directory(tmp_path)
    dropped, truncated, zeros, garbage, kept = (state["a"] for state in outcomes(fake))
    assert (dropped, truncated, zeros, kept) == (b"", b"1234", b"1234\0\0\0\0", DATA)
    assert len(garbage) == len(DATA) and garbage != DATA


def test_a_lost_directory_takes_its_contents(fake, tmp_path):
    fake.make_directory(tmp_path / "folder")
    fake.replace(tmp_path / "folder/a", DATA)
    assert outcomes(fake) == [{}, {"folder": False, "folder/a": DATA}]


def test_names_change_independently_and_a_rename_all_at_once(fake, tmp_path):
    fake.replace(tmp_path / "a", DATA)
    fake.replace(tmp_path / "x", DATA)
    fake.rename(tmp_path / "a", tmp_path / "b")
    fake.remove(tmp_path / "x")
    assert ["".join(sorted(state)) for state in outcomes(fake)] == ["ax", "a", "bx", "b"]


def test_a_seed_repeats_its_power_cut(fake, tmp_path):
    for name in "abc":
        put(fake, tmp_path / name, sync=False)
    states = []
    for seed in 1, 2, 1:
        fake.cut_power(seed)
        states.append(contents(tmp_path))
    assert states[0] == states[2] != states[1]


@pytest.mark.parametrize(("midway", "left"), [(False, b""), (True, b"1234")])
def test_nothing_runs_after_a_crash(fake, tmp_path, midway, left):
    fake.fail(1, midway=midway)
    with pytest.raises(Crash):
        put(fake, tmp_path / "a")
    with pytest.raises(Crash):
        fake.remove(tmp_path / "a")
    assert fake.fired and contents(tmp_path) == {"a": left}
    fake.revive()
    put(fake, tmp_path / "b")
    assert {} in outcomes(fake)


def test_an_error_strikes_once(fake, tmp_path):
    fake.fail(0, errno.ENOSPC)
    with pytest.raises(OSError, match="No space"):
        put(fake, tmp_path / "a")
    put(fake, tmp_path / "a")
    assert contents(tmp_path) == {"a": DATA}
