"""Real nodes that are frozen or busy. With minutes of patience, a call that needs no retry has gone around them."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import stoker
from stoker.transport.wire import hosts_of
from tests.support.stores import Cluster, MiB, chunks, eventually, noise

LARGE = noise(20 * MiB)
SMALL = {str(number): noise(110_000, number) for number in range(200)}
PLANES = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]


@pytest.fixture(scope="module", params=[PLANES[:1], PLANES], ids=["one plane", "three planes"])
def cluster(request, tmp_path_factory):
    options = ["--no-keeper", *(f"--host={host}" for host in request.param)]
    with Cluster(tmp_path_factory.mktemp("slow") / "store", options=options) as cluster:
        bucket = cluster.connect().create_bucket("data")
        bucket.put_many([("large", LARGE), *SMALL.items()])
        assert all(hosts_of(node.address) == request.param for node in cluster.connect().status().nodes)
        yield cluster


@contextmanager
def frozen(cluster, *numbers):
    eventually(lambda: all(node.state == "up" for node in cluster.connect().status().nodes))
    assert all(cluster.freeze(f"node {number}") for number in numbers)
    try:
        yield
    finally:
        for number in numbers:
            cluster.thaw(f"node {number}")


def holder(cluster, index):
    """The number of the node that has this chunk of the first block."""
    return next(int(file.parts[-4]) for file, header in chunks(cluster.path) if header.index == index and header.k == 4)


@pytest.mark.parametrize("indexes", [[0], [1, 4]], ids=["a node", "and the first that would stand in"])
def test_reads_go_around_frozen_nodes_and_come_back_to_them(cluster, indexes):
    store = cluster.connect(timeout_seconds=600)
    bucket, before = store.bucket("data"), store.stats()
    assert bucket.get("large") == LARGE
    with frozen(cluster, *(holder(cluster, index) for index in indexes)):
        buffer = bytearray(len(LARGE))
        assert bucket.get_into("large", buffer) and buffer == LARGE
        assert bucket.get_many(SMALL) == list(SMALL.values())
        assert all(bucket.get(key) == value for key, value in SMALL.items())
        buffer[:] = bytes(len(buffer))
    assert store.stats()["hedges"] > before["hedges"] and store.stats()["retries"] == before["retries"]

    def needs_no_rebuild():
        rebuilds = store.stats()["rebuilds"]
        return bucket.get("large") == LARGE and store.stats()["rebuilds"] == rebuilds

    eventually(needs_no_rebuild)
    assert not any(buffer[:: 2**12])


@pytest.mark.parametrize("code", ["4+2", "1+0"])
def test_a_late_node_is_still_heard_when_nothing_can_stand_in(cluster, code):
    store = cluster.connect(timeout_seconds=600)
    bucket = store.create_bucket(f"late-{code[0]}", code=code)
    bucket.put("key", LARGE[: 3 * MiB])
    hedges = store.stats()["hedges"]
    with ThreadPoolExecutor(1) as thread:
        with frozen(cluster, *(range(6) if code == "1+0" else range(3))):
            reading = thread.submit(bucket.get, "key")
            eventually(lambda: store.stats()["hedges"] > hedges)
            assert not reading.done()
        assert reading.result() == LARGE[: 3 * MiB]


def test_writes_leave_a_frozen_node_for_a_spare(cluster):
    store = cluster.connect(timeout_seconds=600)
    bucket, hedges = store.create_bucket("spare", code="2+1"), store.stats()["hedges"]
    bucket.put("first", LARGE[:MiB])
    with frozen(cluster, 2):
        while store.stats()["hedges"] == hedges:
            bucket.put("key", LARGE[:MiB])
        assert bucket.get("key") == LARGE[:MiB]
    assert {(h.k, h.m) for _, h in chunks(cluster.path) if h.bucket == bucket._access().token.grant.bucket} == {(2, 1)}


def test_with_no_spare_a_write_is_narrowed_before_the_node_has_failed(cluster):
    store = cluster.connect(timeout_seconds=6)
    bucket = store.create_bucket("narrow")
    bucket.put("first", LARGE[:MiB])
    with frozen(cluster, 2):
        bucket.put("key", LARGE[:MiB])
        assert bucket.get("key") == LARGE[:MiB]
    headers = [header for _, header in chunks(cluster.path) if header.bucket == bucket._access().token.grant.bucket]
    assert min(header.k for header in headers) < 4 and {header.m for header in headers} == {2}


def test_a_bucket_is_held_to_its_maximum_by_busy_replies_and_not_by_errors(cluster):
    store = cluster.connect(timeout_seconds=6)
    bucket, before = store.create_bucket("limited"), store.stats()
    store.set_traffic(bucket="limited", maximum="6MB")

    def is_held():
        began = time.monotonic()
        bucket.put("key", LARGE[: 6 * MiB])
        assert bucket.get("key") == LARGE[: 6 * MiB]
        # A lower bound, which a slow machine only helps.
        return time.monotonic() - began > 1 and store.stats()["busy_replies"] > before["busy_replies"]

    eventually(is_held)  # each node hears of the rule at its own heartbeat
    assert store.stats()["retries"] == before["retries"]


def test_a_running_client_leaves_a_plane_that_is_denied(cluster, monkeypatch):
    if "," not in cluster.location:
        with pytest.raises(stoker.StokerError, match=r"127\.0\.0\.1"):
            cluster.connect().deny_network("127.0.0.1")
        return
    monkeypatch.setattr("stoker.client.nodes._DENIED_SECONDS", 0.1)
    store = cluster.connect()
    bucket, paths = store.bucket("data"), store._connection.session().line.endpoint.transport._paths

    def planes_in_use():
        assert bucket.get("large") == LARGE
        return {hosts_of(route.path[1])[0] for node in store.status().nodes for route in paths.to(node.address)}

    assert planes_in_use() == set(PLANES)
    store.deny_network("127.0.0.2")
    eventually(lambda: planes_in_use() == {"127.0.0.1", "127.0.0.3"})
    store.allow_network("127.0.0.2")
    eventually(lambda: planes_in_use() == set(PLANES))


@pytest.mark.parametrize(("name", "value"), [("STOKER_HEDGING", "maybe"), ("STOKER_SOURCES", "10.0.0.1,eth0")])
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(stoker.InvalidInput, match=name):
        stoker.connect("tcp://127.0.0.1:1", access_key="a", secret_key="b")
