import errno

import pytest
from msgspec.structs import replace

from stoker import AccessDenied, Conflict, Corrupt, InvalidInput, NoSpace, Unavailable
from stoker.format.checksum import page_table
from stoker.format.chunk import HEADER_BYTES, ChunkHeader
from stoker.format.ids import derive, new_id, new_stem
from stoker.format.tokens import Claims, Right, Signer
from stoker.node.disk import Disk
from stoker.node.messages import ReadChunks, WriteChunk
from stoker.node.service import Node
from stoker.transport.buffers import BufferPool
from stoker.transport.local import LocalTransport
from stoker.transport.service import Call
from tests.support.stores import noise

STORE, BUCKET, LEASE, SIGNER = new_id(), new_id(), new_stem(), Signer(noise(32))
WRITER = Claims(STORE, Right.WRITE, 2e10, "key", BUCKET, LEASE)


class WatchedDisk(Disk):
    """Notes each call, and fails the one that it is told to."""

    def __init__(self):
        self.calls, self.failing = [], {}

    def __getattribute__(self, name):
        if name in ("create", "write", "sync", "rename", "sync_directory"):
            self.calls.append(name)
            if name in self.failing:
                raise OSError(self.failing.pop(name), "injected")
        return super().__getattribute__(name)


class Rig:
    def __init__(self, path):
        self.disk = WatchedDisk()
        self.node = Node(path, STORE, SIGNER.public_key, disk=self.disk)

    def call(self, request, claims=WRITER, **buffers):
        call = Call("node", SIGNER.sign(claims), request, **buffers)
        LocalTransport({"node": self.node}, BufferPool(0)).run([call], 1)
        return call.result()

    def write(self, serial, data, claims=WRITER, sent=None):
        chunk = derive(LEASE, serial)
        header = ChunkHeader(0, 1, 0, STORE, BUCKET, derive(LEASE, 0), chunk, len(data), page_table(memoryview(data)))
        self.call(WriteChunk(self.node.id), claims, send=[header.encode(), sent or data])

    def read(self, *ranges, claims=WRITER):
        targets = [memoryview(bytearray(b"?" * length)) for _, _, length in ranges]
        wanted = [(derive(LEASE, serial), HEADER_BYTES + offset, length) for serial, offset, length in ranges]
        return self.call(ReadChunks(self.node.id, wanted), claims, receive=targets), list(map(bytes, targets))

    def files(self):
        return list(self.node.path.glob("chunks/*/*"))


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path / "node")


@pytest.mark.parametrize("size", [1, 4096, 300_001, 2**22])
def test_chunks_outlive_their_node(rig, size):
    rig.write(1, noise(size))
    again = Rig(rig.node.path)
    assert again.node.id == rig.node.id
    assert again.read((1, 0, size)) == ({}, [noise(size)])


def test_a_batch_names_what_is_missing_and_serves_the_rest(rig):
    rig.write(1, b"first")
    rig.write(2, b"second")
    problems, data = rig.read((2, 1, 3), (9, 0, 2), (1, 3, 4))
    assert problems == {derive(LEASE, 9): "the chunk is missing"}
    assert data == [b"eco", b"\0\0", b"st\0\0"]


def test_the_acknowledgement_comes_after_both_syncs(rig):
    rig.disk.calls.clear()
    rig.write(1, b"data")
    assert rig.disk.calls == ["sync_directory", "create", "write", "sync", "rename", "sync_directory"]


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
def test_a_disk_that_fills_leaves_nothing_and_recovers(rig, step):
    rig.disk.failing[step] = errno.ENOSPC
    with pytest.raises(NoSpace):
        rig.write(1, b"data")
    assert not rig.disk.failing and not rig.files()
    rig.write(1, b"data")


def test_after_a_failed_sync_it_only_reads(rig):
    rig.write(1, b"kept")
    rig.disk.failing["sync"] = errno.EIO
    with pytest.raises(Unavailable):
        rig.write(2, b"lost")
    with pytest.raises(Unavailable, match="since its disk failed"):
        rig.write(3, b"next")
    assert rig.read((1, 0, 4))[1] == [b"kept"]


def test_a_node_of_another_store_is_refused(rig):
    with pytest.raises(InvalidInput, match="another store"):
        Node(rig.node.path, new_id(), SIGNER.public_key)
