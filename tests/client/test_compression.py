"""Buckets that compress."""

import random

import pytest

from stoker.client import packer
from stoker.format.extents import BlockExtent, FrameExtent
from tests.support.kept import Kept, objects
from tests.support.stores import KiB, MiB, chunks, flip, noise


def text(size, seed=0):
    """Compresses to about half."""
    return noise(size // 2 + 1, seed).hex().encode()[:size]


MIXED = text(9 * MiB) + noise(9 * MiB) + bytes(5 * MiB) + text(30 * MiB + 17, 1)
SMALL = {f"{n:03}": (text if n % 3 else noise)(n * 37, n) for n in range(300)}


def kinds(bucket, key):
    return {type(extent) for extent in bucket._planner().plan([key])[0][0].extents}


@pytest.fixture
def packed(store, bucket):
    store.configure_bucket(bucket.name, compression="zstd")
    return bucket


def test_every_way_of_writing_and_reading(packed):
    chance = random.Random(0)
    packed.put_many(SMALL | {"many": MIXED})
    with packed.open("streamed", "wb") as file:
        buffer = bytearray()
        while (at := file.tell()) < len(MIXED):
            buffer[:] = MIXED[at : at + chance.choice([1, 70_000, 5 * MiB])]
            file.write(buffer)
    assert objects(packed) == SMALL | {"many": MIXED, "streamed": MIXED}
    assert kinds(packed, "streamed") == {BlockExtent, FrameExtent}
    starts = [chance.randrange(len(MIXED)) for _ in range(50)]
    ranges = [("many", start, start + chance.choice([1, 64 * KiB, 5 * MiB])) for start in starts]
    assert packed.get_ranges(ranges) == [MIXED[start:stop] for _, start, stop in ranges]
    packed.compose("composed", ranges[:9])
    assert packed.get("composed") == b"".join(MIXED[start:stop] for _, start, stop in ranges[:9])


@pytest.mark.usefixtures("unhedged")
def test_it_saves_space_and_ranges_stay_cheap(store, packed):
    before = store.stats()
    packed.put("k", data := text(20 * MiB))
    assert packed.get("k", 13 * MiB, 13 * MiB + 100) == data[13 * MiB :][:100]
    used = {name: count - before[name] for name, count in store.stats().items()}
    assert used["bytes_written"] < 0.6 * len(data) and used["bytes_from_nodes"] < 140 * KiB


@pytest.mark.usefixtures("unhedged")
def test_a_batch_of_small_objects_is_one_request_to_each_node(store, packed):
    packed.put_many(SMALL)
    before = store.stats()["node_calls"]
    assert packed.get_many(SMALL) == list(SMALL.values()) and store.stats()["node_calls"] - before <= 4


def test_it_is_skipped_where_it_does_not_pay(store, packed):
    before, data = store.stats()["bytes_written"], {"noise": noise(5 * MiB), "tiny": bytes(50)}
    packed.put_many(data)
    assert store.stats()["bytes_written"] - before == 5 * MiB + 50
    assert kinds(packed, "noise") == kinds(packed, "tiny") == {BlockExtent}


def test_turning_it_off_leaves_what_was_written(store, packed):
    packed.put("before", text(MiB))
    store.configure_bucket(packed.name, compression="none")
    packed.put("after", text(MiB))
    assert (kinds(packed, "before"), kinds(packed, "after")) == ({FrameExtent}, {BlockExtent})
    assert packed.get("before") == text(MiB)


def test_a_very_long_stream_in_parts(packed, monkeypatch):
    monkeypatch.setattr(packer, "BLOCKS_PER_PART", 1)
    monkeypatch.setattr(packer, "MAX_PAGE_EXTENTS", 7)
    packed.put_many(SMALL | {"large": MIXED, "last": text(999)})
    assert objects(packed) == SMALL | {"large": MIXED, "last": text(999)}


def test_damaged_frames_are_rebuilt(tmp_path):
    kept = Kept(tmp_path, compression="zstd")
    kept.bucket.put_many(SMALL)
    for offset in range(0, 60_000, 500):
        flip(chunks(tmp_path)[0][0], offset)
    assert objects(kept.bucket) == SMALL and kept.store.stats()["rebuilds"]
