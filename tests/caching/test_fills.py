"""How a caching bucket's bytes are fetched and kept."""

import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import stoker
from stoker.catalog import origin_messages as m
from stoker.catalog.origin_messages import PIECE_BYTES
from stoker.client import fill_writer
from stoker.client.directory import StoreDirectory
from stoker.client.fills import fill_extents
from stoker.client.stored import read_stored
from stoker.keeper.backup import take_backup
from stoker.keeper.restore import confirm_restore, restore_backup
from stoker.node.messages import WriteChunk
from tests.support.kept import Kept, fail, objects, once
from tests.support.origins import cached
from tests.support.stores import KiB, MiB, eventually, flip, noise


@pytest.fixture
def keep(tmp_path, far):
    made = []

    def keep(nodes=1, **options):
        made.append(Kept(tmp_path / "kept", nodes, shares=True, origin=far.path, **options))
        return made[-1]

    yield keep
    for kept in made:
        assert not kept.fsck().catalog
        kept.store.close()


def dataset(far, name, count, size=24 * KiB):
    return far.write({f"{name}/{n:04}": noise(size, f"{name}{n}") for n in range(count)})


def prefetch(view, keys, **options):
    """How many of the objects' bytes are kept."""
    extents = [extent for plan, _ in view._planner().plan(list(keys)) for extent in plan.extents]
    return sum(length for _, _, length in fill_extents(view._access(), extents, **options))


def test_a_range_fills_its_pieces_once(caching, far, local):
    content = far.write({"k": noise(MiB + 5)})["k"]
    assert caching.get("k", PIECE_BYTES + 1, 3 * PIECE_BYTES + 1) == content[PIECE_BYTES + 1 : 3 * PIECE_BYTES + 1]
    assert caching.get("k") == content
    rest = len(content) - 4 * PIECE_BYTES
    assert far.ranges == [("k", PIECE_BYTES, 3 * PIECE_BYTES), ("k", 0, PIECE_BYTES), ("k", 4 * PIECE_BYTES, rest)]
    assert local.stats()["bytes_from_origin"] == far.taken() == len(content)
    local.close()
    bounds = [sorted(random.Random(seed).choices(range(len(content)), k=2)) for seed in range(30)]
    assert caching.get_ranges([("k", *b) for b in bounds]) == [content[slice(*b)] for b in bounds] and not far.taken()


def test_a_batch_shares_a_block_and_is_read_again_with_one_call(keep, far):
    kept, files = keep(), dataset(far, "d", 100, 3000)
    assert kept.bucket.get_many([*files, "d/0000"]) == [*files.values(), files["d/0000"]]
    assert cached(kept.store, "b").blocks == 1 and far.calls["read_into"] == 1
    kept.reopen()
    view, requests = kept.bucket.pin(), []
    view._planner().plan(list(files))
    kept.intercept(m.FindFills | m.ClaimFills, requests.append)
    before = kept.store.stats()["bytes_from_nodes"]
    assert view.get_many(list(files)[::2]) == view.get_many(list(files)[::2]) == list(files.values())[::2]
    assert len(requests) == 1 and kept.store.stats()["bytes_from_nodes"] - before == 300_000


def test_a_reader_does_not_wait_for_its_fill_to_be_stored(keep, far):
    kept, files, go_on = keep(), far.write({"k": noise(1000)}), threading.Event()
    kept.intercept(WriteChunk, lambda _: go_on.wait())
    try:
        assert kept.bucket.get("k") == kept.bucket.get("k") == files["k"] and not kept.files()
    finally:
        go_on.set()
    assert cached(kept.store, "b").bytes == far.taken() == 1000


READER = """
import stoker, sys, zlib
store = stoker.connect()
view = store.bucket(sys.argv[1]).pin()
print(flush=True), input()
print(zlib.crc32(view.get("k")), store.stats()["bytes_from_origin"])
"""


def test_processes_that_read_together_fetch_each_byte_once(store, bucket, far):
    far.write({"k": noise(20 * MiB)})
    store.configure_bucket(bucket.name, origin=far.path)
    key = store._connection.session().line.endpoint.key
    settings = {
        "STOKER_STORE": store.location,
        "STOKER_ACCESS_KEY": key.access_key,
        "STOKER_SECRET_KEY": key.secret_key,
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": os.environ | settings}
    ranks = [subprocess.Popen([sys.executable, "-c", READER, bucket.name], **pipes) for _ in range(3)]
    assert [rank.stdout.readline() for rank in ranks] == ["\n"] * 3
    with ThreadPoolExecutor(3) as pool:
        sums, fetched = zip(*pool.map(lambda rank: rank.communicate("\n")[0].split(), ranks), strict=True)
    assert len(set(sums)) == 1 and sum(map(int, fetched)) == 20 * MiB
    assert bucket.get("k") == noise(20 * MiB) and not far.taken()


def test_a_claimant_that_dies_costs_only_time(keep, far):
    kept, files = keep(), far.write({"k": noise(1000)})
    dying = "import os, stoker, stoker.client.origins.folder as f; f.FolderOrigin.read_into = lambda *_: os._exit(9)"
    command = [sys.executable, "-c", f"{dying}; stoker.connect({str(kept.path)!r}).bucket('b').get('k')"]
    assert subprocess.run(command).returncode == 9
    kept.sql("UPDATE fill_blocks SET claimed = claimed + 1000")
    tries = []

    def waiting(request):
        tries.append(far.taken())
        kept.ahead = 1010 * (len(tries) >= 3)

    kept.bucket.stat("k"), kept.intercept(m.ClaimFills, waiting)
    assert kept.bucket.get("k") == files["k"] and tries == [0, 0, 0] and cached(kept.store, "b").bytes == 1000


def test_a_slow_fetch_keeps_its_claim(keep, far, monkeypatch):
    monkeypatch.setattr(fill_writer, "CLAIM_SECONDS", 0.04)
    kept, files = keep(), far.write({"k": b"content"})

    def slowly(ranges):
        kept.ahead = 100
        eventually(lambda: kept.sql("SELECT claimed FROM fill_blocks")[0][0] > time.time() + 100)
        kept.gc()

    far.before["read_into"] = slowly
    assert objects(kept.bucket) == files and cached(kept.store, "b").bytes == 7


def test_a_block_whose_claim_has_lapsed_is_not_kept(keep, far):
    kept, files = keep(), far.write({"k": b"content"})
    far.before["read_into"] = lapse = once(lambda: (kept.sql("UPDATE fill_blocks SET claimed = 0"), kept.gc()))
    assert objects(kept.bucket) == files and lapse.done and not cached(kept.store, "b").blocks
    kept.gc()
    assert not kept.files() and kept.store.stats()["bytes_written"] == 7


def test_a_read_that_fails_leaves_no_claim(keep, far):
    kept, files = keep(), far.write({"k": b"content"})
    far.before["read_into"] = once(fail)
    with pytest.raises(stoker.Unavailable, match="injected"):
        kept.bucket.get("k")
    assert not kept.sql("SELECT * FROM fills") and objects(kept.bucket) == files


def test_an_object_that_changes_under_a_pin(caching, far):
    old = far.write({"k": noise(MiB)})["k"]
    view = caching.pin()
    assert view.get("k", 0, 100) == old[:100]
    new = far.write({"k": noise(MiB, 1)})["k"]
    with pytest.raises(stoker.Conflict, match=r"k.* changed.*open it again"):
        view.get("k")
    assert view.get("k", 50, PIECE_BYTES) == old[50:PIECE_BYTES] and caching.pin().get("k") == new


def test_an_unpinned_get_never_mixes_two_versions(keep, far):
    kept, new = keep(max_stale="1h"), noise(MiB + 1, 2)
    far.write({"k": noise(MiB)})
    kept.bucket.get("k", 0, 100)
    far.write({"k": noise(MiB, 1)})
    reads = iter([lambda: None, lambda: far.write({"k": new})])  # and once more as the second is being read
    far.before["read_into"] = lambda _: next(reads, lambda: None)()
    assert kept.bucket.get("k") == new and far.calls["read_into"] == 4


@pytest.mark.parametrize("size", [1000, 2 * MiB])
@pytest.mark.parametrize("harm", [lambda file: flip(file, 7), Path.unlink])
def test_a_damaged_fill_is_fetched_again(keep, far, size, harm):
    kept, files = keep(), far.write({"k": noise(size)})
    assert objects(kept.bucket) == files and cached(kept.store, "b").bytes == far.taken()
    harm(*kept.files())
    report = kept.fsck()
    assert report.sound and report.lost_fills == 1
    assert objects(kept.bucket) == files and cached(kept.store, "b").bytes == far.taken() == size
    assert objects(kept.bucket) == files and not far.taken() and len(kept.files()) == 1


def test_fills_are_repaired_while_they_can_be_and_dropped_once_lost(keep, far):
    kept, files = keep(nodes=3), dataset(far, "d", 3)
    for key in files:
        kept.bucket.get(key)
    kept.wipe(0)
    assert kept.repair().repaired and not kept.gc().compacted and kept.fsck().sound and far.taken()
    assert objects(kept.bucket) == files and not far.taken()
    kept.wipe(0, 1, 2)
    assert not kept.repair().failed and kept.blocks()[1:] == (0, 0)
    kept.gc()
    assert not cached(kept.store, "b").blocks and objects(kept.bucket) == files


@pytest.mark.parametrize("refused", [WriteChunk, m.ClaimFills, m.AddFills, m.RecordKeys])
def test_a_store_that_is_full_reads_through(keep, far, refused):
    kept, files, refusals = keep(), far.write({"k": noise(300_000)}), []
    kept.intercept(refused, lambda request: (refusals.append(request), fail(stoker.NoSpace)))
    for _ in range(2):
        assert kept.bucket.get("k", 5) == files["k"][5:]
        assert bool(cached(kept.store, "b").bytes) == (refused is m.RecordKeys)
    assert refusals


def test_a_backup_neither_holds_nor_brings_back_fills(keep, far):
    kept, files = keep(ttl="1h"), dataset(far, "d", 2)
    assert objects(kept.bucket) == files and cached(kept.store, "b").bytes
    backup = take_backup(StoreDirectory(kept.path))
    kept.ahead = 3601
    kept.gc()
    assert not kept.files()
    kept.store.close()
    restore_backup(kept.path, Path(backup.path))
    kept.reopen()
    assert not cached(kept.store, "b").bytes and kept.fsck().sound and confirm_restore(kept.store)
    assert objects(kept.bucket) == files


def test_the_ttl_counts_from_the_last_use_and_spares_writes(keep, far):
    kept = keep(ttl="6m")
    far.write({"used": b"1", "idle": b"22", "prefetched": b"4444", "new": b"88888888"})
    kept.bucket.put("written", b"own")
    assert (
        kept.bucket.get("used") and kept.bucket.get("idle") and prefetch(kept.bucket, ["prefetched"], ttl_seconds=900)
    )
    assert cached(kept.store, "b").bytes == 7
    kept.ahead = 300
    assert kept.bucket.get("used") and cached(kept.store, "b").bytes == 7
    kept.ahead = 400
    assert kept.bucket.get("new") and cached(kept.store, "b").bytes == 13 and len(kept.files()) == 4
    kept.ahead = 901
    kept.gc()
    assert len(kept.files()) == 1 and kept.bucket.get("written") == b"own"


def epoch(kept, far, files, seed, batch, ahead=False):
    """The share of its bytes that were hits."""
    order, limit = random.Random(seed).sample(list(files), len(files)), kept.store.buckets()[0].policy.origin
    with kept.bucket.pin(order[0].partition("/")[0]) as view:
        for at in range(0, len(order), batch):
            if ahead:
                prefetch(view, order[at + batch : at + 2 * batch])
            keys = order[at : at + batch]
            assert view.get_many(keys) == [files[key] for key in keys]
            kept.store._connection.settle()
            assert kept.bytes() <= limit.size_limit_bytes
    return 1 - far.taken() / sum(map(len, files.values()))


@pytest.mark.parametrize(("batch", "ahead"), [(1, False), (16, False), (4, True)])
def test_half_a_shuffled_dataset_stays_until_another_displaces_it(keep, far, batch, ahead):
    kept, old, new = keep(size_limit="4MiB"), dataset(far, "old", 64, 120 * KiB), dataset(far, "new", 24, 120 * KiB)
    hits = [epoch(kept, far, old, seed, batch, ahead) for seed in range(4)]
    print(hits)
    assert sum(hits[1:]) / 3 > 0.4
    hits = [epoch(kept, far, new, seed, batch, ahead) for seed in range(4)]
    print(hits)
    assert hits[-1] > 0.85


def test_an_object_larger_than_the_limit(keep, far):
    kept, files = keep(size_limit="1MB"), far.write({"k": noise(5 * MiB)})
    assert objects(kept.bucket) == files and far.taken() == 5 * MiB
    assert cached(kept.store, "b").bytes > 700_000 and kept.bytes() <= 1e6


def test_a_prefetch_evicts_what_has_been_read_and_nothing_else(keep, far):
    kept, files = keep(size_limit="2MiB"), dataset(far, "d", 30, 120 * KiB)
    keys, size = list(files), 120 * KiB
    assert prefetch(kept.bucket, keys[:20], ttl_seconds=60) == far.taken() == 16 * size
    assert prefetch(kept.bucket, keys[20:], ttl_seconds=60) == prefetch(kept.bucket, keys[20:]) == far.taken() == 0
    kept.bucket.get_many(keys[:3])
    assert prefetch(kept.bucket, keys[20:], ttl_seconds=60) == far.taken() == 3 * size
    assert kept.bucket.get_many(keys[3:16]) == list(files.values())[3:16] and not far.taken()


def test_a_prefetch_that_nobody_reads_gives_way_unless_it_is_pinned(keep, far):
    kept, old, new = keep(size_limit="2MiB"), dataset(far, "old", 16, 120 * KiB), dataset(far, "new", 12, 120 * KiB)
    pinned = list(old)[:4]
    assert prefetch(kept.bucket, pinned, ttl_seconds=500, pin=True) and prefetch(kept.bucket, old) == far.taken()
    assert [epoch(kept, far, new, seed, 1) for seed in range(4)][-1] == 1
    kept.store.configure_bucket("b", size_limit="1MB", ttl="1m")
    assert kept.bytes() <= 1e6
    kept.ahead = 400
    kept.gc()
    assert cached(kept.store, "b").bytes == cached(kept.store, "b").pinned_bytes == 4 * 120 * KiB
    kept.ahead = 600
    kept.gc()
    assert not kept.files()


def test_a_prefetch_says_where_the_bytes_are(caching, far):
    content = far.write({"k": noise(6 * MiB + 3)})["k"]
    (extent,) = caching._planner().plan(["k"])[0][0].extents
    wanted = [extent.cut(5, 5 * MiB), extent.cut(6 * MiB, 3)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: fill_extents(caching._access(), wanted), range(4)))
    spans = [(layout, offset, memoryview(bytearray(length))) for layout, offset, length in answers[0]]
    assert answers == answers[:1] * 4 and not read_stored(caching._access(), spans, [], verify=True)
    assert b"".join(target for _, _, target in spans) == content[5 : 5 * MiB + 5] + content[6 * MiB :]
    assert far.taken() == 5 * MiB + PIECE_BYTES + 3


def test_the_keeper_expires_fills(shared_cluster, far):
    far.write({"k": noise(1000)})
    with shared_cluster.connect() as store:
        assert store.create_bucket("expiring-fills", origin=far.path).get("k")
        assert cached(store, "expiring-fills").bytes
        store.configure_bucket("expiring-fills", ttl=0.01)
        eventually(lambda: not cached(store, "expiring-fills").bytes)
        store.delete_bucket("expiring-fills")


@pytest.mark.system
@pytest.mark.cloud
def test_over_minio(minio, local, monkeypatch):
    url, client = minio.use(monkeypatch), minio.client()
    files = {"large": noise(9 * MiB), **{f"small/{n}": noise(n * 1000, n) for n in range(10)}}
    for key, content in files.items():
        client.put_object(Bucket=url.removeprefix("s3://"), Key=f"data/{key}", Body=content)
    bucket = local.create_bucket("c", origin=f"{url}/data")
    view = bucket.pin()
    assert view.get("large", 0, 10) == files["large"][:10]
    files["large"] = noise(9 * MiB, 1)
    client.put_object(Bucket=url.removeprefix("s3://"), Key="data/large", Body=files["large"])
    with pytest.raises(stoker.Conflict, match="large"):
        view.get("large")
    assert objects(bucket) == objects(bucket) == files and not bucket.exists("missing")
    assert local.stats()["bytes_from_origin"] == PIECE_BYTES + sum(map(len, files.values()))
