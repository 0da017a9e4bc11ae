"""Datasets read straight from a cloud. A host is a folder that STOKER_CACHE names."""

import gzip
import json
import pickle
import random
import shutil
import subprocess
import sys
import threading
import time
import warnings
from contextlib import ExitStack

import numpy as np
import pytest

from stoker import Conflict, InvalidInput, NotFound
from stoker.client import directory, fill_writer
from stoker.client.origins import open_origin
from stoker.datasets import Dataset, Loader, Mixture
from stoker.datasets.storage import cloud, overlap, scratch
from tests.support.clouds import CLOUDS
from tests.support.commands import run
from tests.support.datasets import everything, megatron, parquet, tar, write_files
from tests.support.faulty_origin import FaultyOrigin
from tests.support.stores import eventually

pytestmark = [pytest.mark.system, pytest.mark.cloud]

FILES = {f"{n % 3}/{n:02}.jpg": random.Random(n).randbytes(n * 1000) for n in range(24)}
TARS = {f"{s}.tar": tar({f"{s}{n:02}.jpg": random.Random(n).randbytes(50_000) for n in range(8)}) for s in range(4)}
LINES = {f"{s}.jsonl": b"".join(b'{"n": %d}%s\n' % (n, b" " * n * 2) for n in range(s, 400, 3)) for s in range(3)}
TABLES = {f"{s}.parquet": parquet([{"n": n} for n in range(s, 60, 3)], row_group_size=7) for s in range(3)}
TOKENS = megatron(8, np.arange(100, dtype="<u2"), [40, 60])


class Remote:
    def __init__(self, url, tmp_path, monkeypatch):
        self.url, self.origin = url, open_origin(url)
        self._tmp_path, self._monkeypatch = tmp_path, monkeypatch
        self.go_to("first")

    def put(self, folder, objects):
        for name, data in objects.items():
            self.origin.write(f"{folder}/{name}", [memoryview(data)])
        return f"{self.url}/{folder}"

    def go_to(self, host):
        self.scratch = self._tmp_path / host
        self._monkeypatch.setenv("STOKER_CACHE", str(self.scratch))


@pytest.fixture
def proxy(minio):
    with FaultyOrigin(minio.port) as proxy:
        yield proxy


@pytest.fixture
def s3(minio, proxy, tmp_path, monkeypatch):
    url = minio.use(monkeypatch)
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
    return Remote(url, tmp_path, monkeypatch)


def data_reads(proxy):
    """Since the last call."""
    requests, proxy.requests = proxy.requests, []
    return [request for request in requests if request.is_read and ".stoker" not in request.path]


def keys(loader):
    return [batch["__key__"] for batch in loader]


@pytest.mark.parametrize("server", CLOUDS)
def test_every_format_gives_what_a_folder_does_and_nothing_is_written(server, request, tmp_path, monkeypatch):
    remote = Remote(request.getfixturevalue(server).use(monkeypatch), tmp_path, monkeypatch)
    monkeypatch.setattr(overlap, "_CHUNK_BYTES", 30_001)
    cases = [
        (FILES | {".DS_Store": b"x"}, "", {"labels": True}),
        (FILES, "/{0,2}", {}),
        (TARS, "", {}),
        (TARS, "/{1..2}.tar", {}),
        (LINES, "/", {}),
        (TABLES, "", {}),
        (TOKENS, "/t.bin", {"seq_len": 8}),
    ]
    for number, (objects, ending, options) in enumerate(cases):
        there = Dataset(remote.put(f"d{number}", objects) + ending, **options)
        here = Dataset(f"{write_files(tmp_path / f'd{number}', objects)}{ending}", **options)
        assert repr(everything(there)) == repr(everything(here)) and there.litter == here.litter
    assert len(list(remote.origin.list())) == sum(len(objects) for objects, _, _ in cases)
    for url in (f"{remote.url}/d", f"{remote.url}/d2/{{3..4}}.tar", f"{remote.url}-missing/d"):
        with pytest.raises(NotFound):
            Dataset(url)


def test_a_host_fetches_each_byte_once(s3, proxy):
    mixture = Mixture(
        [Dataset(s3.put("tars", TARS), transform=len), Dataset(s3.put("files", FILES), transform=len)], [1, 1]
    )
    loader = Loader(mixture, 4, read_ahead_bytes=0, prefetch_seconds=0)
    for _ in range(2):
        list(loader)
    assert data_reads(proxy)
    list(loader), everything(Dataset(f"{s3.url}/tars"))
    assert not data_reads(proxy)


@pytest.mark.parametrize("in_store", [False, True])
def test_a_loader_fetches_ahead_of_a_loop_that_stands_still(s3, proxy, local, in_store):
    url = s3.put("files", FILES)
    local.create_bucket("cached", origin=s3.url)
    batches = iter(Loader(Dataset("stoker://cached/files" if in_store else url), 4, read_ahead_bytes=0))
    next(batches)
    eventually(lambda: sum(request.is_read for request in proxy.requests) >= 23)  # one object is empty
    assert len(list(batches)) == 5 and len(data_reads(proxy)) == 23


def test_another_host_takes_a_pickle_and_a_state_even_after_objects_were_added(s3):
    dataset = Dataset(url := s3.put("files", FILES))
    next(iter(loader := Loader(dataset, 4)))
    state, pickled = json.loads(json.dumps(loader.state_dict())), pickle.dumps(dataset)
    expected = keys(loader) + keys(loader)
    time.sleep(0.01)  # MinIO's times are in milliseconds
    s3.put("files", {"0/new.jpg": b"new"})
    for host in ("first", "second"):
        s3.go_to(host)
        loader = Loader(Dataset(url), 4)
        assert len(loader.dataset) == 25
        loader.load_state_dict(state)
        assert keys(loader) + keys(loader) == expected and loader.state_dict()["sources"] == state["sources"]
    s3.go_to("third")
    assert everything(pickle.loads(pickled)) == everything(dataset)


def test_an_object_that_changes_is_a_conflict_and_ends_earlier_states(s3):
    dataset = Dataset(url := s3.put("files", FILES))
    state, kept = Loader(dataset, 4).state_dict(), dataset[1]
    s3.put("files", {"0/03.jpg": bytes(3000), "0/06.jpg": bytes(6000)})
    s3.origin.delete(["files/0/09.jpg"])
    assert dataset[1] == kept
    for number in (2, 3):
        with pytest.raises(Conflict, match="changed or deleted"):
            dataset[number]
    now = Dataset(url)
    assert now[1]["data"] == bytes(3000)
    with pytest.raises(InvalidInput, match="have changed since"):
        Loader(now, 4).load_state_dict(state)
    s3.go_to("second")
    with pytest.raises(Conflict):
        pickle.loads(pickle.dumps(dataset))[0]


@pytest.mark.parametrize(("objects", "format"), [(TARS, "tar"), (LINES, "jsonl"), (TABLES, "parquet")])
def test_a_stored_index_spares_other_hosts_the_scan_while_it_fits(s3, proxy, local, objects, format):
    url = s3.put("d", objects)
    run("dataset", "index", url)
    count = len(Dataset(url))
    local.create_bucket("cached", origin=s3.url)
    for host, (place, given) in enumerate([(url, None), (f"{url}/", format), ("stoker://cached/d", None)]):
        s3.go_to(f"host-{host}"), data_reads(proxy)
        assert len(dataset := Dataset(place, given)) == count and not data_reads(proxy)
        assert dataset[count - 1]
    for entry in list(s3.origin.list("d/.stoker")):
        s3.origin.write(entry.key, [memoryview(bytes(entry.size))])
    s3.go_to("with a damaged index"), data_reads(proxy)
    assert len(Dataset(url)) == count and data_reads(proxy)
    Dataset(url)._samples.publish()
    s3.origin.delete([f"d/{min(objects)}"])
    s3.go_to("with a stale index")
    assert len(Dataset(url)) < count


@pytest.mark.parametrize(
    ("objects", "options"),
    [
        (TARS, {}),
        (LINES, {}),
        (TABLES, {}),
        ({f"{n}.bin": bytes(64) for n in range(3)}, {"seq_len": 4, "dtype": "uint8"}),
    ],
)
def test_indexing_overlaps_its_requests(s3, proxy, objects, options):
    url, paths, three = s3.put("d", objects), set(), threading.Event()

    def hold(request):
        if request.is_read:
            paths.add(request.path)
            if len(paths) >= 3:
                three.set()
            waits.append(three.wait(10))

    proxy.tamper, waits = hold, []
    Dataset(url, **options)
    assert len(waits) >= 3 and all(waits)


def test_landmarks_cut_a_listing_into_parts_that_miss_nothing(s3, proxy, monkeypatch):
    monkeypatch.setattr(cloud, "_MARK_OBJECTS", 5)
    Dataset(url := s3.put("d", FILES))._samples.publish()
    s3.origin.delete([f"d/{sorted(FILES)[10]}"])  # a landmark
    s3.put("d", {"1/05x": b"x", "9/ü": b"y"})
    s3.go_to("second"), data_reads(proxy)
    names = [sample["__key__"] for sample in everything(Dataset(url))]
    assert names == sorted({*FILES, "1/05x", "9/ü"} - {sorted(FILES)[10]})
    assert sum("start-after" in request.query for request in proxy.requests) >= 4


def test_the_commands_read_and_write_a_cloud(s3):
    url = s3.put("packed", {"a.jsonl.gz": gzip.compress(b'{"n": 1}\n{"n": 1}\n'), "b.jsonl": b'{"n": 2}\n'})
    run("dataset", "index", url, "--repack", f"{s3.url}/plain")
    run("dataset", "check", f"{s3.url}/plain", "--write", f"{s3.url}/clean")
    assert everything(Dataset(f"{s3.url}/clean")) == [{"n": 1}, {"n": 2}]


def settle(reopen=False):
    """Wait for the fills that are being stored. With `reopen`, go on as a new process would."""
    for one in scratch._scratches.get(dict).values():
        if one._opened:
            fill_writer.settle(one._opened[1])
            if reopen:
                one._opened[1].session.close()
                one._opened = None


def stored_bytes(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.glob("scratch/store-*/nodes/**/*") if path.is_file())


def test_one_limit_covers_all_datasets(s3, minio, monkeypatch):
    monkeypatch.setenv("STOKER_SCRATCH_SIZE", "2MB")
    other = open_origin(minio._create("another-bucket"))
    for name, data in TARS.items():
        other.write(name, [memoryview(data)])
    first, second = Dataset(s3.put("tars", TARS)), Dataset(other.url)
    assert everything(first) == everything(second)
    settle()
    assert 1e6 < stored_bytes(s3.scratch) <= 2.1e6
    monkeypatch.setenv("STOKER_SCRATCH_SIZE", "much")
    with pytest.raises(InvalidInput, match="STOKER_SCRATCH_SIZE"):
        first[0]


@pytest.mark.parametrize("harm", ["all", "nodes", "chunks", "catalog"])
def test_harm_to_the_scratch_costs_only_time(s3, proxy, harm):
    expected = everything(dataset := Dataset(url := s3.put("tars", TARS)))
    settle(reopen=harm == "catalog")
    store = (s3.scratch / "scratch" / "current").resolve()
    if harm in ("all", "nodes"):
        shutil.rmtree(s3.scratch if harm == "all" else store / "nodes")
    for path in store.glob({"chunks": "nodes/*/**/*", "catalog": "catalog.db*"}.get(harm, "nothing")):
        if path.is_file() and not path.name.endswith(("-shm", ".json")):
            with path.open("rb+") as file:
                file.write(b"?" * path.stat().st_size)
    data_reads(proxy)
    assert everything(dataset) == expected and data_reads(proxy)
    assert everything(Dataset(url)) == expected
    data_reads(proxy)
    assert everything(dataset) == expected and not data_reads(proxy)


def test_a_scratch_that_cannot_be_used_is_done_without(s3, proxy, monkeypatch):
    monkeypatch.setattr(directory, "file_system_of", lambda path, mounts: "nfs4")
    dataset = Dataset(s3.put("files", FILES))
    with pytest.warns(UserWarning, match="STOKER_CACHE names another folder.*network file system"):
        assert dataset[1]["data"] == dataset[1]["data"] == FILES["0/03.jpg"]
    assert len(data_reads(proxy)) == 2


def test_a_full_scratch_costs_only_time(s3, proxy):
    s3.scratch.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1500k", "tmpfs", s3.scratch], check=True)
    try:
        dataset = Dataset(s3.put("files", FILES))
        dataset[1], settle()
        with pytest.raises(OSError, match="No space"):
            (s3.scratch / "other").write_bytes(bytes(2**21))
        with warnings.catch_warnings(action="ignore"):
            assert {sample["__key__"]: sample["data"] for sample in everything(dataset)} == FILES
        settle(reopen=True)
    finally:
        subprocess.run(["umount", "--lazy", s3.scratch], check=True)


TRAIN = """
import sys, torch.distributed as dist
from stoker.torch import Checkpointer, Dataset, Loader

rank, url, folder = int(sys.argv[1]), sys.argv[2], sys.argv[3]
dataset = Dataset(f"{url}/files")
print(len(dataset), flush=True)
dist.init_process_group("gloo", f"file://{folder}/group-{sys.argv[4]}", rank=rank, world_size=2)
state = {"loader": (loader := Loader(dataset, 6, num_workers=rank))}
with Checkpointer(f"{url}/run") as checkpointer:
    step = checkpointer.restore(state) or 0
    for _, batch in zip(range(2), loader):
        print(*batch["__key__"])
    checkpointer.save(step + 2, state)
"""


def test_ranks_on_two_hosts_agree_and_resume_on_fresh_ones(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    s3.put("files", FILES)
    seen, sizes = [], []
    for attempt in "ab":
        with ExitStack() as stack:
            ranks = []
            for rank in "01":
                s3.go_to(attempt + rank)
                command = [sys.executable, "-c", TRAIN, rank, s3.url, tmp_path, attempt]
                ranks.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True)))
                stack.callback(ranks[-1].kill)
                sizes.append(int(ranks[-1].stdout.readline()))
                s3.put("files", {f"late-{attempt}{rank}": b"late"})
            for process in ranks:
                seen += process.stdout.read().split()
                assert process.wait() == 0
    assert sizes == [24, 25, 26, 27] and sorted(seen) == sorted(FILES)
    step = run("dataset", "batch", "--checkpoint", f"{s3.url}/run", "--step", "0").decode().split()
    assert step[:3] == [f"files/{name}" for name in seen[:3]]
