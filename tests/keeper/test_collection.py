"""What collection and compaction take, and above all what they leave."""

import itertools
import os
import pickle
import threading

import pytest

from stoker import Conflict, NoSpace, NotFound, OutcomeUnknown, Unavailable
from stoker.catalog import keeper_messages as keeping
from stoker.catalog.commits import RECEIPT_SECONDS
from stoker.catalog.leases import LEASE_SECONDS
from stoker.catalog.messages import Commit, CommitGroup, GetPlans, Put
from stoker.client import packer
from stoker.client.process import this_process
from stoker.format.ids import new_stem
from stoker.keeper import gc
from stoker.keeper.site import Site
from stoker.node.messages import SHARDS, DeleteChunks, ListChunks, ReadChunks, WriteChunk
from tests.support.kept import Kept, Killed, fail, objects, once
from tests.support.proxy import Proxy
from tests.support.stores import KiB, MiB, eventually, noise

LARGE = noise(2 * MiB)
SMALL = {f"small/{n:03}": noise(8000 + n, n) for n in range(400)}
TABLES = "versions", "extents", "blocks", "chunks", "leases", "holds", "uploads", "buckets"


def half_written(kept):
    """A file with a block on the nodes and no commit. Dropping it leaves what a killed writer would."""
    file = kept.bucket.open("unfinished", "wb")
    file.write(noise(17 * MiB))
    file._draft.packer._land(0)
    return file


def test_deleting_everything_leaves_nothing(kept):
    bucket = kept.bucket
    bucket.put_many(SMALL | {"large": LARGE})
    bucket.put("lone", b"1")
    bucket.snapshot("s")
    bucket.create_upload().put("part", LARGE)
    with pytest.raises(Conflict):
        bucket.put("large", LARGE, if_absent=True)
    half_written(kept)
    kept.store.delete_bucket("b", force=True)
    kept.ahead = LEASE_SECONDS + 1
    stored = kept.bytes()
    assert kept.gc().bytes == stored > 30 * MiB and not kept.files()
    assert {table: kept.sql(f"SELECT * FROM {table}") for table in TABLES} == {table: [] for table in TABLES}


def test_a_dry_run_says_what_a_real_one_frees(kept):
    kept.bucket.put_many({"a": LARGE, "b": LARGE})
    kept.bucket.put("c", LARGE)
    kept.bucket.delete("a")
    kept.bucket.delete("c")
    before = kept.files()
    planned = kept.gc(dry_run=True)
    assert (planned.versions, kept.files()) == (2, before)
    kept.bucket.put("b", b"")
    planned, real = kept.gc(dry_run=True), kept.gc()
    assert (planned.versions, planned.bytes) == (real.versions, real.bytes) and not kept.files()


def test_grace(kept):
    kept.bucket.put("k", LARGE)
    kept.bucket.delete("k")
    assert kept.gc(60).kept["in_grace"] == 1 and kept.files()
    kept.ahead = 61
    assert kept.gc(60).versions == 1 and not kept.files()


def test_a_full_disk_gets_no_grace(kept):
    kept.bucket.put("k", LARGE)
    kept.bucket.delete("k")
    kept.node(0)._disk.space = lambda path: (0, 2**30)
    assert kept.gc(60).versions == 1 and not kept.files()


@pytest.mark.parametrize("keeper", ["copy", "range", "snapshot", "pin", "file", "history"])
def test_what_keeps_a_deleted_object(kept, keeper):
    bucket = kept.bucket
    info = bucket.put("a/k", LARGE)
    if keeper == "copy":
        bucket.copy("a/k", "c")
        read, release = lambda: bucket.get("c"), lambda: bucket.delete("c")
    elif keeper == "range":
        bucket.compose("c", [("a/k", 0, 100), ("a/k", 100, None)])
        read, release = lambda: bucket.get("c"), lambda: bucket.delete("c")
    elif keeper == "snapshot":
        bucket.snapshot("s", "a/")
        read, release = lambda: bucket.at("s").get("a/k"), lambda: bucket.delete_snapshot("s")
    elif keeper == "pin":
        view = bucket.pin("a/")
        read, release = lambda: view.get("a/k"), view.close
    elif keeper == "file":
        file = bucket.open("a/k")
        read, release = file.read, file.close
    else:
        kept.store.configure_bucket("b", history="1d")
        read = lambda: bucket.get("a/k", version=info.version)  # noqa: E731
        release = lambda: setattr(kept, "ahead", 86401)  # noqa: E731
    bucket.delete("a/k")
    assert not kept.gc().bytes and read() == LARGE
    release()
    assert kept.gc().bytes and not kept.files()


def test_a_hold_keeps_only_its_own_prefix_and_moment(kept):
    bucket = kept.bucket
    for key in ("data/k", "data/k", "checkpoints/k"):
        bucket.put(key, LARGE)
    bucket.snapshot("s", "data/")
    for key in ("data/k", "data/later", "data/later"):
        bucket.put(key, LARGE)
    bucket.delete("checkpoints/k")
    swept = kept.gc()
    assert (swept.versions, swept.kept["in_snapshots"], kept.blocks()[0]) == (3, 1, 3)


def test_held_versions_do_not_starve_small_steps(kept):
    kept.bucket.put_many(SMALL)
    kept.bucket.snapshot("s")
    kept.bucket.put_many(SMALL | {"later": b""})
    kept.bucket.delete("later")
    collector = kept.site.collector()
    steps = 1
    while collector.condemn(0, 0, 100):
        steps += 1
    assert (steps, collector.freed.versions) == (5, 1) and not collector.condemn(0, 0, 1)
    kept.bucket.delete_snapshot("s")
    assert kept.gc().versions == len(SMALL)


def test_a_pin_inside_a_snapshot_does_not_send_the_collector_back(kept):
    kept.bucket.put_many(SMALL)
    kept.bucket.snapshot("s")
    kept.bucket.put_many(SMALL)
    with kept.bucket.at("s").pin():
        kept.gc()
    assert not kept.site.collector().condemn(0, 0, 1)
    with kept.bucket.at("s").pin("small/00") as view:
        kept.bucket.delete_snapshot("s")
        assert kept.gc().versions == len(SMALL) - 10 and len(objects(view)) == 10
    assert kept.gc().versions == 10


def test_a_delete_while_the_clock_was_ahead_holds_up_no_other(kept):
    kept.bucket.put_many({"ahead": b"", "k": LARGE})
    kept.ahead = 365 * 86400
    kept.bucket.delete("ahead")
    kept.ahead = 0
    kept.bucket.delete("k")
    kept.ahead = 61
    assert kept.gc(60).versions == 1 and not kept.files()
    kept.ahead = 366 * 86400
    assert kept.gc(60).versions == 1


def test_a_forked_child_cannot_give_up_its_parents_blocks(kept):
    def pairs():
        yield from ((str(number), noise(16 * MiB)) for number in range(10))
        if (child := os.fork()) == 0:
            raise Killed
        os.waitpid(child, 0)
        kept.gc()

    try:
        kept.bucket.put_many(pairs())
    except Killed:
        os._exit(0)
    assert kept.fsck().sound and kept.bucket.get("0") == noise(16 * MiB)


def test_a_commit_that_names_a_block_which_was_given_up_fails(kept):
    file = half_written(kept)
    stream = file._draft.packer
    file.abort()
    assert kept.gc().bytes
    commit = Commit(new_stem(), [Put("k", 0, stream.pieces(0, 100))])
    (receipt,) = kept.bucket._access().call(CommitGroup(stream._layouts, [commit]))
    assert "given up" in receipt.failure.message


def test_an_object_that_is_being_written_is_left_alone(kept):
    file = half_written(kept)
    kept.gc(unknown=True)
    kept.repair()
    file.close()
    assert kept.bucket.get("unfinished") == noise(17 * MiB)


def test_an_object_written_during_the_scan(kept):
    half_written(kept)
    kept.ahead = LEASE_SECONDS + 1
    kept.reopen()
    kept.intercept(ListChunks, writing := once(lambda: kept.bucket.put("k", LARGE)))
    kept.gc(unknown=True)
    assert writing.done and kept.bucket.get("k") == LARGE and len(kept.files()) == 6


def test_a_scan_that_fails_halfway_stops_and_forgets_nothing(kept):
    kept.bucket.put("k", LARGE)
    half_written(kept)
    kept.ahead = LEASE_SECONDS + 1
    kept.intercept(ListChunks, lambda request: request.first == 128 and fail())
    with pytest.raises(Unavailable, match="injected"):
        kept.gc()
    kept.reopen()
    assert kept.sql("SELECT ended FROM leases") == [(1,)]
    kept.gc()
    assert kept.bucket.get("k") == LARGE and len(kept.files()) == 6


def test_unfinished_chunk_files_go_with_their_lease(kept):
    half_written(kept)
    for file in kept.files():
        file.rename(file.with_suffix(".part"))
    assert not kept.gc().bytes
    kept.ahead = LEASE_SECONDS + 1
    assert kept.gc().bytes and not kept.files()


def test_a_node_that_is_down_is_dealt_with_when_it_returns(kept):
    kept.bucket.put("k", LARGE)
    half_written(kept)
    kept.bucket.delete("k")
    kept.ahead = LEASE_SECONDS + 1
    kept.unplug(2)
    assert kept.gc().kept["waiting_bytes"] and not kept.files()
    kept.plug_in(2)
    assert len(kept.files()) == 2 and kept.gc().bytes and not kept.files()


def test_a_writer_whose_lease_was_ended_fails_and_one_that_woke_in_time_does_not(kept):
    awake = half_written(kept)
    kept.ahead = LEASE_SECONDS + 1
    kept.gc(60)
    this_process().renewer.renew_all()
    kept.ahead += 61
    kept.gc(60)
    awake.close()

    asleep = half_written(kept)
    kept.ahead += LEASE_SECONDS + 1
    assert kept.gc().bytes > 16 * MiB
    with pytest.raises(Conflict, match="lease has ended"):
        asleep.close()
    assert kept.bucket.get("unfinished") == noise(17 * MiB)


def test_a_pin_that_is_not_renewed_lapses(kept):
    kept.bucket.put("k", LARGE)
    view = kept.bucket.pin()
    kept.bucket.delete("k")
    kept.ahead = 3601
    assert kept.gc(60).kept["pinned"] == 1 and view.get("k") == LARGE
    kept.ahead += 61
    assert kept.gc(60).versions == 1
    with pytest.raises(NotFound):
        view.get("k")


def test_the_parts_of_a_very_long_write_go_with_its_lease(kept, monkeypatch):
    monkeypatch.setattr(packer, "BLOCKS_PER_PART", 1)
    half_written(kept)
    assert kept.blocks()[0] == 1 and not kept.gc().bytes
    kept.ahead = LEASE_SECONDS + 1
    assert kept.gc().versions == 1 and not kept.files()


@pytest.mark.parametrize("parts", [False, True])
@pytest.mark.parametrize("ending", ["abort", "exception", "full disk"])
def test_a_writer_that_lives_frees_what_it_does_not_commit(kept, monkeypatch, ending, parts):
    monkeypatch.setattr(packer, "BLOCKS_PER_PART", 1 if parts else 1024)
    if ending == "abort":
        half_written(kept).abort()
    elif ending == "exception":
        with pytest.raises(Killed), kept.bucket.transaction() as transaction:
            transaction.put("k", noise(17 * MiB))
            raise Killed
    else:
        writes = itertools.count()
        kept.intercept(WriteChunk, lambda request: next(writes) > 8 and fail(NoSpace))
        with pytest.raises(NoSpace):
            kept.bucket.put("k", noise(40 * MiB))
    freed = []
    eventually(lambda: freed.append(kept.gc().bytes) or (sum(freed) > 16 * MiB and not kept.files()))


def test_a_stray_repeat_cannot_bring_back_a_condemned_block(kept):
    groups = []
    kept.intercept(CommitGroup, groups.append)
    kept.bucket.put("k", LARGE)
    for _ in range(2):
        kept.ahead += RECEIPT_SECONDS * 0.6
        this_process().renewer.renew_all()
    kept.bucket.delete("k")
    assert kept.gc().bytes
    (receipt,) = kept.bucket._access().call(groups[0])
    assert receipt.failure.kind == "Conflict" and not kept.bucket.exists("k")


def test_chunks_that_the_catalog_does_not_know_are_reported_and_kept(kept):
    kept.bucket.put("k", LARGE)
    stranger = kept.node(0).files.path(bytes(16))
    stranger.parent.mkdir(exist_ok=True)
    stranger.write_bytes(b"whose?")
    notes = stranger.with_name("notes.txt")
    notes.write_text("mine")
    kept.gc()
    kept.repair()
    report = kept.fsck()
    assert report.sound and (report.unknown_chunks, report.unknown_bytes) == (1, 6)
    assert kept.gc(unknown=True, dry_run=True).bytes == 6 and stranger.exists()
    assert kept.gc(unknown=True).bytes == 6 and not stranger.exists() and notes.exists()


@pytest.mark.parametrize("step", [keeping.GetWarrants, DeleteChunks, keeping.ForgetChunks, keeping.Repack])
@pytest.mark.parametrize("fault", ["killed", "twice"])
def test_a_pass_that_is_killed_or_run_twice_at_once(kept, step, fault):
    kept.bucket.put_many(SMALL)
    kept.bucket.put("large", LARGE)
    wanted = dict(list(SMALL.items())[::10])
    with kept.bucket.transaction() as transaction:
        for key in {"large", *SMALL} - wanted.keys():
            transaction.delete(key)
    if fault == "killed":
        kept.intercept(step, lambda request: fail(Killed))
        with pytest.raises(Killed):
            kept.gc()
        kept.reopen()
        kept.ahead = LEASE_SECONDS + 1
    else:
        kept.intercept(step, other := once(lambda: gc.collect(Site(kept.store), 0)))
    kept.gc()
    assert fault == "killed" or other.done
    assert objects(kept.bucket) == wanted and kept.blocks() == (1, 0, 0) and kept.fsck().sound
    assert kept.bytes() == kept.store.status().bytes.stored < 700 * KiB


def test_lone_small_writes_are_packed(kept):
    for key, data in list(SMALL.items())[:100]:
        kept.bucket.put(key, data)
    before, infos = kept.bytes(), list(kept.bucket.list())
    assert kept.gc().compacted == 100 and kept.codes() == {"4+2": 1} and kept.bytes() < before / 3
    assert objects(kept.bucket) == dict(list(SMALL.items())[:100]) and list(kept.bucket.list()) == infos
    assert kept.gc().compacted == 0


def test_compaction_keeps_sharing_snapshots_and_old_plans(kept):
    bucket = kept.bucket
    bucket.put_many(SMALL)
    bucket.copy("small/001", "copy")
    bucket.compose("composed", [("small/002", 100, 200), ("small/399", 0, None), ("small/002", 150, 300)])
    bucket.snapshot("s", "small/00")
    with bucket.transaction() as transaction:
        for key in SMALL:
            transaction.delete(key)
    now, then = bucket.pin(), bucket.at("s")
    expected = objects(now), objects(then)
    old = set(kept.files())
    kept.intercept(keeping.Repack, during := once(lambda: bucket.compose("late", [("composed", 50, 5000)])))
    assert kept.gc().compacted == 1 and during.done and not old & set(kept.files())
    assert (objects(now), objects(pickle.loads(pickle.dumps(then)))) == expected and len(expected[1]) == 10
    assert bucket.get("late") == expected[0]["composed"][50:5000]
    ((length,),) = {(layout.length,) for layout in bucket._planner().plan(["copy"])[0][1].values()}
    assert length == sum(map(len, expected[1].values())) + len(SMALL["small/399"])


def test_a_block_that_cannot_be_read_is_not_compacted(kept):
    kept.bucket.put("lost", b"lost")
    for file in kept.files():
        file.unlink()
    kept.reopen()
    for key in "abc":
        kept.bucket.put(key, key.encode())
    assert kept.gc().compacted == 3 and [victim.key for victim in kept.fsck().missing] == ["lost"]


def test_a_read_whose_version_is_collected_under_it_starts_over(kept):
    kept.bucket.put("k", LARGE)
    rounds = []

    def overwrite(request):
        if request.ranges and threading.current_thread() is threading.main_thread() and plans != rounds:
            rounds[:] = plans
            kept.bucket.put("k", noise(3 * MiB, len(rounds)))
            kept.gc()

    plans = []
    kept.intercept(GetPlans, plans.append)
    kept.intercept(ReadChunks, overwrite)
    assert kept.bucket.get("k") == noise(3 * MiB, 1) and len(plans) == 2


def test_a_copy_in_a_transaction_outlives_its_source(kept):
    kept.bucket.put("a", LARGE)
    with kept.bucket.transaction() as transaction:
        transaction.copy("a", "b")
        kept.bucket.put("a", b"newer")
        transaction.copy("a", "c")
        kept.bucket.delete("a")
        kept.gc()
    kept.gc()
    assert objects(kept.bucket) == {"b": LARGE, "c": b"newer"} and not kept.sql("SELECT * FROM holds")


def test_an_object_copied_onto_itself(kept):
    bucket = kept.bucket
    bucket.put("k", LARGE)
    bucket.copy("k", "k")
    bucket.rename("k", "k")
    bucket.compose("k", [("k", 0, None)])
    with bucket.transaction() as transaction:
        transaction.rename("k", "k")
    assert kept.gc().versions == 2 and bucket.get("k") == LARGE


@pytest.mark.parametrize("winner", ["abort", "publish"])
def test_abort_races_completion(kept, winner):
    upload = kept.bucket.create_upload()
    upload.put("1", LARGE)
    upload.put("2", b"end")
    calls = {"abort": upload.abort, "publish": lambda: upload.publish_as("k")}
    first = calls.pop(winner)
    kept.intercept(CommitGroup, race := once(lambda: (first(), kept.gc())))
    with pytest.raises(NotFound):
        calls.popitem()[1]()
    kept.gc()
    assert race.done and objects(kept.bucket) == ({"k": LARGE + b"end"} if winner == "publish" else {})
    assert bool(kept.files()) == (winner == "publish")


def test_a_commit_that_timed_out_but_landed(cluster):
    store = cluster.connect()
    store.create_bucket("b")
    with Proxy(cluster.location, lambda request, reply: b"" if b"CommitGroup" in request else reply) as proxy:
        hasty = cluster.connect(f"tcp://{proxy.address}", timeout_seconds=2).bucket("b")
        with pytest.raises(OutcomeUnknown):
            hasty.put("k", LARGE)
    assert not gc.collect(Site(store), 0, unknown=True).bytes and store.bucket("b").get("k") == LARGE


def test_three_writers_upload_one_key_in_parts_while_the_collector_runs(kept):
    values = [[noise(300 * KiB + writer, 10 * writer + part) for part in range(4)] for writer in range(3)]
    together = threading.Barrier(4)

    def write(parts):
        upload = kept.bucket.create_upload("k")
        for number, part in enumerate(parts):
            together.wait()
            upload.put(str(number), part)
        together.wait()
        upload.publish_as("k")

    threads = [threading.Thread(target=write, args=(parts,)) for parts in values]
    for thread in threads:
        thread.start()
    for _ in range(5):
        together.wait()
        kept.gc()
    for thread in threads:
        thread.join()
    kept.gc()
    assert kept.bucket.get("k") in map(b"".join, values) and not kept.bucket.uploads()
    assert kept.bytes() < 2 * MiB


def test_a_listing_is_not_believed_after_an_overwrite(kept):
    kept.bucket.put("k", b"short")
    (info,) = kept.bucket.list()
    assert kept.bucket.get(info.key) == b"short"
    pickle.loads(pickle.dumps(kept.bucket)).put("k", LARGE)
    kept.gc()
    assert kept.bucket.get(info.key) == kept.bucket.open(info.key).read() == LARGE


def test_expiry(kept):
    kept.store.configure_bucket("b", expire={"tmp/": "1h", "tmp/keep/": "forever", "tmp/slow/": "1d"}, history="1m")
    bucket, stay = kept.bucket, ["other", "tmp/keep/k", "tmp/rewritten", "tmp/slow/k", "tmp/young", "tmp2"]
    bucket.put_many(dict.fromkeys(["tmp/old", *stay], b"old"))
    kept.ahead = 3000
    bucket.put("tmp/young", b"young")
    this_process().renewer.renew_all()
    kept.ahead = 3601
    assert kept.gc(dry_run=True).expired == 2
    kept.intercept(CommitGroup, race := once(lambda: bucket.put("tmp/rewritten", b"just in time")))
    assert kept.gc().expired == 1 and race.done and list(objects(bucket)) == stay
    assert bucket.undelete("tmp/old").size == 3


def test_with_no_keeper_deleting_calls_collect(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.node.chunks.crc32c", lambda _: SHARDS - 1)  # chunks go where a sweep looks last
    kept = Kept(tmp_path, nodes=1, shares=True)
    for turn in range(10):
        kept.bucket.put("checkpoint", noise(2 * MiB, turn))
        assert len(kept.files()) == 1
    kept.bucket.snapshot("s")
    kept.bucket.delete("checkpoint")
    assert kept.files()
    kept.bucket.delete_snapshot("s")
    assert not kept.files()

    kept.bucket.put("checkpoint", b"")  # only a put that replaces something collects
    half_written(kept)
    for turn in range(18):  # notice, a sixteenth of the shards each time, and the deletion
        assert len(kept.files()) > 1
        kept.ahead += LEASE_SECONDS + 1
        kept.reopen()
        kept.bucket.put("checkpoint", noise(2 * MiB, turn))
    assert len(kept.files()) == 1
    kept.store.delete_bucket("b", force=True)
    assert not kept.files()


def test_a_share_is_bounded(tmp_path):
    kept = Kept(tmp_path, nodes=1, shares=True)
    kept.bucket.put_many((str(n), b"") for n in range(30_000))
    kept.store.delete_bucket("b", force=True)
    assert 10_000 < kept.sql("SELECT count(*) FROM versions")[0][0] < 30_000
