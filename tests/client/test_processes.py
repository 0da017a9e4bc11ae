"""Handles across fork, spawn and kill -9."""

import multiprocessing
import subprocess
import sys
import threading

import pytest

import stoker
from tests.support.stores import MiB, noise


def read_and_write(bucket, view, name):
    assert view.get("shared") == bucket.get("shared") == noise(100_000)
    bucket.put(name, noise(5 * MiB))
    bucket.put_many((f"{name}/{n}", name.encode()) for n in range(100))
    view.close()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_use_their_parents_handles_during_an_upload(bucket, method):
    bucket.put("shared", noise(100_000))
    view, done = bucket.pin("shared"), threading.Event()

    def upload():
        while not done.wait(0.05):
            bucket.put("busy", bytes(5 * MiB))

    uploader = threading.Thread(target=upload)
    uploader.start()
    context = multiprocessing.get_context(method)
    children = [context.Process(target=read_and_write, args=(bucket, view, name)) for name in "abc"]
    for child in children:
        child.start()
    for child in children:
        child.join()
    done.set()
    uploader.join()
    assert [child.exitcode for child in children] == [0, 0, 0]
    assert bucket.get_many(["a", "b/5", "c/99"]) == [noise(5 * MiB), b"b", b"c"]
    assert view.stat("shared").size == 100_000  # a child's close did not release the parent's pin


def test_a_child_cannot_commit_its_parents_file(bucket):
    with bucket.open("k", "wb") as file:
        file.write(b"half")
        child = multiprocessing.get_context("fork").Process(target=file.close)
        child.start()
        child.join()
        assert child.exitcode == 1 and not bucket.exists("k")
        file.write(b" and half")
    assert bucket.get("k") == b"half and half"


WRITER = """
import itertools, sys, stoker
bucket = stoker.connect(sys.argv[1]).create_bucket("b", exist_ok=True)
for n in itertools.count():
    with bucket.transaction() as tx:
        tx.put(f"{sys.argv[2]}/{n}/a", bytes([n % 256]) * 70_000)
        tx.put(f"{sys.argv[2]}/{n}/b", b"")
    print(n, flush=True)
"""


def test_processes_that_create_a_store_together_and_are_killed_lose_nothing(tmp_path):
    writers = {
        name: subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, name], stdout=subprocess.PIPE)
        for name in "wxyz"
    }
    acknowledged = {}
    for name, writer in writers.items():
        first = [writer.stdout.readline() for _ in range(5)]
        writer.kill()
        acknowledged[name] = len(first) + len(writer.communicate()[0].splitlines())
        assert writer.returncode == -9
    bucket = stoker.connect(tmp_path).bucket("b")
    for name, count in acknowledged.items():
        assert len(list(bucket.list(name))) in (2 * count, 2 * count + 2)
        assert bucket.get_many(f"{name}/{n}/a" for n in range(count)) == [
            bytes([n % 256]) * 70_000 for n in range(count)
        ]


def test_an_exit_handler_can_write_and_an_open_file_is_not_committed(local):
    script = """
import atexit, stoker
bucket = stoker.connect().create_bucket("b")
atexit.register(bucket.put, "last words", bytes(9 * 2**20))
file = bucket.open("unfinished", "wb")
file.write(bytes(5 * 2**20))
"""
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr
    assert b"'unfinished' was dropped" in stderr and b"Traceback" not in stderr
    assert [info.key for info in local.bucket("b").list()] == ["last words"]


def test_a_listing_goes_on_in_forked_children(bucket):
    bucket.put_many((str(n), b"") for n in range(9000))
    listing = bucket.pin().list()
    next(listing)
    context = multiprocessing.get_context("fork")
    children = [context.Process(target=lambda: sys.exit(len(list(listing)) != 8999)) for _ in range(3)]
    for child in children:
        child.start()
    assert [child.join() or child.exitcode for child in children] == [0, 0, 0]


def test_a_batch_may_touch_more_chunks_than_a_process_may_open(local):
    script = """
import resource, stoker
resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))
bucket = stoker.connect().create_bucket("b")
keys = [bucket.put(str(n), b"x").key for n in range(600)]
assert bucket.get_many(keys) == [b"x"] * 600
"""
    subprocess.run([sys.executable, "-c", script], check=True)
