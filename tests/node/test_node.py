import errno
import os
import shutil
import time

import pytest
from msgspec.structs import replace

from stoker import AccessDenied, Conflict, Corrupt, InvalidInput, NoSpace, Unavailable
from stoker.format.chunk import HEADER_BYTES
from stoker.format.ids import new_id, new_stem
from stoker.format.tokens import Right
from stoker.node.messages import SHARDS, ListChunks, ReadChunks, ReadHeaders
from stoker.node.service import Node
from tests.node.rig import ADMIN, SIGNER, WRITER, Rig, chunk, header, warrant
from tests.support.fake_disk import FakeDisk
from tests.support.stores import flip, noise

CHUNK_WRITE = ["space", "create", "write", "sync", "rename", "sync_directory"]


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path / "node", FakeDisk(tmp_path))


def held_open(rig):
    """The names of the node's files that this process has open, deleted ones included."""
    links = (f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd"))
    targets = [os.readlink(link) for link in links if os.path.lexists(link)]
    return {os.path.basename(target).split()[0] for target in targets if target.startswith(str(rig.node.path))}


@pytest.mark.parametrize("size", [1, 4096, 300_001, 2**22])
def test_chunks_outlive_their_node(tmp_path, size):
    rig = Rig(tmp_path / "node")
    rig.write(1, noise(size))
    again = Rig(rig.node.path)
    assert again.node.id == rig.node.id
    assert again.read((1, 0, size)) == ({}, [noise(size)])


def test_a_batch_names_what_is_missing_and_serves_the_rest(rig):
    rig.write(1, b"first")
    rig.write(2, b"second")
    problems, data = rig.read((2, 1, 3), (9, 0, 2), (1, 3, 4))
    assert problems == {chunk(9): "the chunk is missing"}
    assert data == [b"eco", b"\0\0", b"st\0\0"]


def test_a_later_chunk_costs_two_syncs(rig):
    rig.write(1, b"data")
    rig.disk.calls.clear()
    rig.write(2, b"data")
    assert rig.disk.calls == CHUNK_WRITE


def test_starting_an_existing_node_changes_and_syncs_nothing(rig):
    rig.disk.calls.clear()
    assert Rig(rig.node.path, rig.disk).node.id == rig.node.id
    assert not rig.disk.calls


def test_a_chunk_is_written_once(rig):
    rig.write(1, b"data")
    rig.write(1, b"data")
    with pytest.raises(Conflict):
        rig.write(1, b"else")
    assert rig.read((1, 0, 4))[1] == [b"data"] and len(rig.files()) == 1


def test_a_chunk_damaged_on_its_way_is_refused(rig):
    with pytest.raises(Corrupt):
        rig.write(1, b"data", sent=b"dada")
    assert not rig.files()


@pytest.mark.parametrize(
    "change",
    [
        {"right": Right.READ},
        {"right": Right.ADMIN},
        {"lease": b""},
        {"lease": new_stem()},
        {"bucket": new_id()},
        {"expires": 1},
    ],
)
def test_writing_takes_the_lease_of_the_chunk(rig, change):
    with pytest.raises(AccessDenied):
        rig.write(1, b"data", replace(WRITER, **change))
    assert not rig.files()


def test_reading_takes_the_bucket_of_the_chunk(rig):
    rig.write(1, b"data")
    with pytest.raises(AccessDenied):
        rig.read((1, 0, 4), claims=replace(WRITER, bucket=new_id()))


def test_a_request_for_another_node_is_refused(rig):
    with pytest.raises(Unavailable, match="another node"):
        rig.call(ReadChunks(new_id(), []))


@pytest.mark.parametrize("step", ["create", "write", "sync", "rename"])
def test_a_disk_that_fills_leaves_nothing(rig, step):
    rig.write(1, b"data")
    rig.disk.fail(CHUNK_WRITE.index(step), errno.ENOSPC)
    with pytest.raises(NoSpace):
        rig.write(2, b"data")
    assert rig.disk.fired and rig.files() == [rig.path(1)]


def test_a_disk_that_cannot_be_measured_is_failing(rig):
    rig.disk.fail(0, errno.EIO)
    assert rig.node.files.condition() == "failing"
    assert isinstance(rig.node.files.refusal(), Unavailable)


def test_a_node_of_another_store_is_refused(rig):
    with pytest.raises(InvalidInput, match="another store"):
        Node(rig.node.path, new_id(), SIGNER.public_key)


def test_a_listing_has_the_chunks_of_its_shards_finished_or_not(rig):
    rig.write(1, b"data")
    rig.write(256, b"elsewhere")
    rig.path(2).with_suffix(".part").write_bytes(b"half")
    rig.path(1).with_name("notes.txt").touch()
    shard, here = int(rig.path(1).parent.name, 16), {chunk(1): HEADER_BYTES + 4, chunk(2): 4}
    assert rig.sizes(shard, shard + 1) == here
    assert rig.sizes(0, shard) | rig.sizes(shard + 1, SHARDS) == {chunk(256): HEADER_BYTES + 9}
    assert rig.sizes() == here | {chunk(256): HEADER_BYTES + 9}


def test_a_leftover_does_not_hide_a_whole_chunk(rig):
    for serial in range(32):  # so that the directory gives some of the pairs in each order
        rig.write(serial, b"data")
        rig.path(serial).with_suffix(".part").touch()
    assert rig.sizes() == {chunk(serial): HEADER_BYTES + 4 for serial in range(32)}


def test_a_shard_that_cannot_be_listed_does_not_pass_for_empty(rig):
    rig.path(1).parent.touch()
    with pytest.raises(InvalidInput, match="cannot list"):
        rig.sizes()


@pytest.mark.parametrize("right", sorted(set(Right) - {Right.ADMIN}))
def test_only_an_admin_lists_chunks_and_reads_headers(rig, right):
    for request in ListChunks(rig.node.id, 0, SHARDS), ReadHeaders(rig.node.id, [chunk(1)]):
        with pytest.raises(AccessDenied, match="does not allow"):
            rig.call(request, replace(WRITER, right=right))


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda rig: rig.path(1).unlink(), "the chunk is missing"),
        (lambda rig: os.truncate(rig.path(1), HEADER_BYTES + 3), "the chunk has the wrong length"),
        (lambda rig: os.truncate(rig.path(1), HEADER_BYTES + 5), "the chunk has the wrong length"),
        (lambda rig: flip(rig.path(1), -1), "the chunk's header is damaged"),
        (lambda rig: flip(rig.path(1), 10 - HEADER_BYTES), "the chunk's header fails its checksum"),
        (lambda rig: shutil.copy(rig.path(2), rig.path(1)), "the file holds another chunk"),
    ],
    ids=["deleted", "short", "long", "padding", "header", "misplaced"],
)
@pytest.mark.parametrize("looking", ["fresh read", "headers"])
def test_a_fresh_look_finds_what_an_open_file_hides(rig, looking, damage, problem):
    rig.write(1, b"data")
    rig.write(2, b"date")
    rig.read((1, 0, 3))
    damage(rig)
    assert rig.read((1, 0, 3)) == ({}, [b"dat"])
    if looking == "headers":
        assert rig.call(ReadHeaders(rig.node.id, [chunk(1), chunk(2), chunk(9)]), ADMIN) == [header(2, b"date")]
    else:
        assert rig.read((1, 0, 3), (2, 0, 4), fresh=True) == ({chunk(1): problem}, [b"\0\0\0", b"date"])


def test_deleting_removes_and_closes_just_those_chunks_and_can_be_repeated(rig):
    rig.write(1, b"gone")
    rig.write(2, b"kept")
    rig.path(3).with_suffix(".part").touch()
    rig.read((1, 0, 4), (2, 0, 4))
    assert held_open(rig) == {chunk(1).hex(), chunk(2).hex()}
    for _ in range(2):
        rig.delete(1, 3, 256)
        assert rig.files() == [rig.path(2)] and held_open(rig) == {chunk(2).hex()}
        assert rig.read((1, 0, 4), (2, 0, 4)) == ({chunk(1): "the chunk is missing"}, [bytes(4), b"kept"])


def test_deleting_takes_a_warrant_for_just_these_chunks_of_this_node(rig):
    rig.write(1, b"data")
    rig.write(2, b"data")
    node = rig.node.id
    good = warrant(node, 1, 2)
    others = [warrant(node), warrant(node, 1), warrant(node, 1, 3), warrant(node, 1, 2, 3), warrant(new_id(), 1, 2)]
    others += [replace(good, expires=1), replace(good, store=new_id()), replace(good, digest=b"")]
    others += [replace(WRITER, right=right, digest=good.digest) for right in set(Right) - {Right.DELETE}]
    for claims in others:
        with pytest.raises(AccessDenied):
            rig.delete(1, 2, claims=claims)
    assert len(rig.files()) == 2
    rig.delete(1, 2, claims=good)
    assert not rig.files()


def test_a_chunk_that_another_process_deleted_is_closed_in_time(rig, monkeypatch):
    rig.write(1, b"gone")
    rig.write(2, b"kept")
    rig.read((1, 0, 4), (2, 0, 4))
    Rig(rig.node.path).delete(1)
    rig.node.files.close_stale()
    assert held_open(rig) == {chunk(1).hex(), chunk(2).hex()}
    later = time.monotonic() + 61
    monkeypatch.setattr(time, "monotonic", lambda: later)
    rig.sizes()  # any request will do
    assert held_open(rig) == {chunk(2).hex()}
