import itertools
import multiprocessing
import random
import subprocess
import sys
import threading

import pytest

import stoker
from stoker.client.learning import learner
from stoker.datasets import Dataset
from tests.support.caches import HostCache
from tests.support.stores import eventually

KIB = 2**10

_names = itertools.count()


@pytest.fixture(scope="module")
def host(shared_cluster):
    with HostCache(shared_cluster, "--memory=256MiB", name="learning") as cache:
        yield cache


@pytest.fixture
def store(host, monkeypatch):
    for name, value in host.environment.items():  # for child processes
        monkeypatch.setenv(name, value)
    with host.connect() as store:
        yield store


@pytest.fixture
def bucket(store):
    return store.create_bucket(f"learning-{next(_names)}")


def is_busy():
    return any(thread.name == "stoker-learner" for thread in threading.enumerate())


def settle():
    for thread in threading.enumerate():
        if thread.name == "stoker-learner":
            thread.join()


def fill(bucket, keys, size=64 * KIB):
    contents = {key: random.Random(key).randbytes(size) for key in keys}
    bucket.put_many(contents.items())
    return contents


def misses(store, reads, counter="bytes_from_nodes"):
    """Of a reader so slow that every prefetch arrives in time."""
    count = 0
    for read in reads:
        before = store.stats()[counter]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(learner, "prefetch_ranges", held_back(done := threading.Event()))
            read()
            count += store.stats()[counter] > before
            done.set()
            settle()
    return count


def held_back(done, prefetch=learner.prefetch_ranges):
    """So that what a prefetch fetches is not counted as the read's."""
    return lambda *arguments: done.wait() and prefetch(*arguments)


def gets(bucket, contents, keys):
    def get(key):
        assert bucket.get(key) == contents[key]

    return [lambda key=key: get(key) for key in keys]


def test_numbered_keys_reach_the_host_cache_before_they_are_read_and_guesses_past_the_last_are_no_error(store, bucket):
    contents, before = fill(bucket, [f"{n}.jpg" for n in range(60)]), store.stats()["bytes_guessed"]
    assert 1 <= misses(store, gets(bucket, contents, contents)) <= 6
    assert 50 * 64 * KIB <= store.stats()["bytes_guessed"] - before <= 60 * 64 * KIB


def test_files_are_followed_within_and_from_one_to_the_next(store, bucket):
    contents = fill(bucket, [f"shard-{n:02}.tar" for n in range(8)], 1024 * KIB)

    def reads():
        for key, data in contents.items():
            with bucket.open(key) as file:
                parts = []
                for _ in range(8):
                    yield lambda file=file, parts=parts: parts.append(file.read(128 * KIB))
                assert b"".join(parts) == data
                yield key

    by_shard = [misses(store, itertools.takewhile(callable, steps)) for steps in [reads()] * 8]
    assert by_shard[0] <= 4
    assert by_shard[-3:] == [0, 0, 0]


def test_a_dataset_that_is_indexed_in_order_is_followed_through_a_listing(store, bucket):
    contents = fill(bucket, sorted(f"d/{random.Random(n).randbytes(4).hex()}" for n in range(60)))
    with Dataset(f"stoker://{bucket.name}/d", "files", store=store) as dataset:
        samples = []
        assert 1 <= misses(store, [lambda n=n: samples.append(dataset[n]["data"]) for n in range(60)]) <= 12
    assert samples == list(contents.values())


def read_in_a_child(bucket, keys):
    child = multiprocessing.get_context("fork").Process(target=lambda: [bucket.get(key) for key in keys])
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("damaged", [False, True])
def test_a_forked_workers_run_is_remembered_unless_its_file_is_damaged(store, bucket, tmp_path, damaged):
    keys = random.Random(0).sample([f"{n:03}" for n in range(999)], 40)
    fill(bucket, keys)
    read_in_a_child(bucket, keys)
    (path,) = (tmp_path / "cache-home/stoker/reads").iterdir()
    assert path.stat().st_mode & 0o077 == 0
    if damaged:
        path.write_bytes(path.read_bytes().replace(keys[30].encode(), b"xxx"))
    contents = fill(bucket, keys)  # new versions, which the cache does not have
    count = misses(store, gets(bucket, contents, keys))
    assert count == 40 if damaged else count <= 6


def test_nothing_runs_in_the_background_while_every_read_hits(store, bucket):
    contents = fill(bucket, [f"{n}.jpg" for n in range(40)])
    assert bucket.prefetch().wait()
    before = store.stats()
    for read in gets(bucket, contents, contents):
        read()
        assert not is_busy()
    assert store.stats()["bytes_guessed"] == before["bytes_guessed"]
    assert store.stats()["bytes_from_cache"] > before["bytes_from_cache"]


def test_it_goes_to_sleep_among_hits_and_a_miss_wakes_it(store, bucket, monkeypatch):
    monkeypatch.setattr(learner, "_AWAKE_READS", 8)
    monkeypatch.setattr(learner, "_WATCHED_READS", 16)
    contents = fill(bucket, keys := [f"{n}.jpg" for n in range(90)])
    assert bucket.prefetch(keys[1:60]).wait()
    misses(store, gets(bucket, contents, keys[:20]))
    before = store.stats()["bytes_guessed"]
    assert misses(store, gets(bucket, contents, keys[20:60])) == 0
    assert store.stats()["bytes_guessed"] == before
    assert 1 <= misses(store, gets(bucket, contents, keys[60:])) <= 10


def test_it_can_be_turned_off(host, bucket, monkeypatch):
    contents = fill(bucket, [f"{n}.jpg" for n in range(20)])
    monkeypatch.setenv("STOKER_LEARNING", "off")
    with host.connect() as store:
        assert misses(store, gets(store.bucket(bucket.name), contents, contents)) == 20
    monkeypatch.setenv("STOKER_LEARNING", "no")
    with pytest.raises(stoker.InvalidInput, match="STOKER_LEARNING is 'no'; set it to on or off"):
        host.connect()


def test_failing_prefetches_and_an_unusable_folder_do_not_reach_the_reader(bucket, tmp_path, monkeypatch):
    contents, failures = fill(bucket, [f"{n}.jpg" for n in range(40)]), []
    (tmp_path / "file").touch()
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "file"))
    monkeypatch.setattr(learner, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(learner, "prefetch_ranges", lambda *_: failures.append(1) or 1 / 0)
    for read in gets(bucket, contents, contents):
        read()
    eventually(lambda: not is_busy())
    assert failures


def test_a_prefetch_that_hangs_does_not_delay_exit(bucket, tmp_path):
    fill(bucket, [f"{n}.jpg" for n in range(20)])
    script = f"""
import threading, stoker
from stoker.client.learning import learner
began = threading.Event()
learner.prefetch_ranges = lambda *_: began.set() or threading.Event().wait()
bucket = stoker.connect().bucket({bucket.name!r})
for n in range(20):
    bucket.get(f"{{n}}.jpg")
began.wait()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60, check=True)
    assert done.stderr == b""
    assert len(list((tmp_path / "cache-home/stoker/reads").iterdir())) == 1


@pytest.mark.parametrize("listed", [False, True])
def test_a_caching_bucket_is_filled_ahead_of_its_reader(local, tmp_path, listed):
    names = [random.Random(n).randbytes(4).hex() if listed else f"{n}.jpg" for n in range(40)]
    contents = {name: random.Random(name).randbytes(8 * KIB) for name in names}
    (origin := tmp_path / "origin").mkdir()
    for name, data in contents.items():
        (origin / name).write_bytes(data)
    bucket, before = local.create_bucket("cached", origin=str(origin)), local.stats()["bytes_from_origin"]
    keys = [info.key for info in bucket.list()] if listed else names
    assert 1 <= misses(local, gets(bucket, contents, keys), "bytes_from_origin") <= 12
    assert local.stats()["bytes_from_origin"] - before == 40 * 8 * KIB
