"""Reads of chunks that are missing or damaged on disk."""

import itertools
import shutil
import sqlite3
from contextlib import closing

import pytest

import stoker
from stoker import Corrupt
from stoker.format.chunk import HEADER_BYTES
from tests.support.stores import KiB, MiB, chunks, embedded, flip, noise

DATA = noise(MiB + 70_001)
SMALL = {f"small/{n}": noise(3000 + n, n) for n in range(200)}

DAMAGE = {
    "deleted": lambda file: file.unlink(),
    "flipped": lambda file: flip(file, 70_000),
    "cut": lambda file: file.write_bytes(file.read_bytes()[: HEADER_BYTES + 100]),
    "emptied": lambda file: file.write_bytes(b""),
    "header": lambda file: flip(file, 80 - HEADER_BYTES),
}


@pytest.fixture
def files(tmp_path):
    """The six chunks of one block that holds a large object and many small ones."""
    with embedded(tmp_path / "store", nodes=6) as store:
        store.create_bucket("b").put_many({"large": DATA} | SMALL)
    found = chunks(tmp_path / "store")
    assert [(header.index, header.k, header.m) for _, header in found] == [(index, 4, 2) for index in range(6)]
    return [file for file, _ in found]


def read_everything(path):
    """Returns how many ranges had to be rebuilt."""
    with stoker.connect(path) as store:
        bucket, before = store.bucket("b"), store.stats()["rebuilds"]
        assert bucket.get("large") == DATA
        assert bucket.get_many([*SMALL, *SMALL]) == [*SMALL.values()] * 2
        for start in range(69_990, len(DATA), 200_000):
            assert bucket.get("large", start, start + 65_600) == DATA[start : start + 65_600]
        return store.stats()["rebuilds"] - before


@pytest.mark.parametrize("kind", DAMAGE)
def test_any_two_chunks_can_be_lost(tmp_path, files, kind):
    originals = [file.read_bytes() for file in files]
    for lost in itertools.combinations(range(6), 2):
        for index in lost:
            DAMAGE[kind](files[index])
        assert (read_everything(tmp_path / "store") > 0) == (lost != (4, 5))
        for index in lost:
            files[index].write_bytes(originals[index])


@pytest.mark.parametrize("kind", DAMAGE)
def test_three_cannot_and_nothing_wrong_is_returned(tmp_path, files, kind):
    for index in (0, 2, 5):
        DAMAGE[kind](files[index])
    with pytest.raises(Corrupt, match="'large' is damaged"):
        stoker.connect(tmp_path / "store").bucket("b").get("large")
    assert all(file.exists() for file in files) or kind == "deleted"


def test_every_chunk_may_be_damaged_if_in_different_pages(tmp_path, files):
    for index, file in enumerate(files):
        flip(file, index * 64 * KiB + 5)
    assert read_everything(tmp_path / "store")


def test_a_whole_chunk_of_another_block_is_not_believed(tmp_path, files):
    with stoker.connect(tmp_path / "store") as store:
        store.bucket("b").put("other", noise(2 * MiB, seed=9))
    shutil.copy(next(file for file, header in chunks(tmp_path / "store") if file not in files), files[0])
    assert read_everything(tmp_path / "store")


def test_a_lone_small_write_is_three_copies(tmp_path):
    with embedded(tmp_path, nodes=6) as store:
        store.create_bucket("b").put("k", b"precious")
    copies = [file for file, _ in chunks(tmp_path)]
    assert [file.read_bytes()[HEADER_BYTES:] for file in copies] == [b"precious"] * 3
    copies[0].unlink()
    flip(copies[1], 0)
    bucket = stoker.connect(tmp_path).bucket("b")
    assert bucket.get("k") == b"precious"
    flip(copies[2], 7)
    with pytest.raises(Corrupt):
        bucket.get("k")


def test_a_wide_code(tmp_path):
    with embedded(tmp_path, nodes=14) as store:
        store.create_bucket("b", code="10+4").put("k", data := noise(5 * MiB))
    found = chunks(tmp_path)
    assert {(header.k, header.m) for _, header in found} == {(10, 4)}
    for file, _ in found[3:7]:
        file.unlink()
    assert stoker.connect(tmp_path).bucket("b").get("k") == data


def test_packed_small_objects_take_little_more_than_their_parity(tmp_path):
    with embedded(tmp_path, nodes=6) as store:
        store.create_bucket("b").put_many((str(n), bytes(4096)) for n in range(5000))
        sizes = store.status().bytes
    assert sizes.logical == 5000 * 4096
    assert sizes.stored == sum(file.stat().st_size for file, _ in chunks(tmp_path)) <= 1.55 * sizes.logical


def test_an_extent_that_points_at_a_neighbour_is_not_believed(tmp_path):
    with embedded(tmp_path) as store:
        store.create_bucket("b").put_many({"a": b"AAAA", "b": b"BBBB"})
    with closing(sqlite3.connect(tmp_path / "catalog.db")) as db, db:
        db.execute("UPDATE extents SET extent = (SELECT max(extent) FROM extents)")
    with pytest.raises(Corrupt, match="'a' does not match"):
        stoker.connect(tmp_path).bucket("b").get("a")
