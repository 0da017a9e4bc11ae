"""A run in a mirrored bucket, as the origin alone shows it."""

import os
import shutil
import subprocess
import sys
import threading

import pytest
import torch

from stoker import InvalidInput, Unavailable
from stoker.client.origins import cloud
from stoker.client.origins.folder import FolderOrigin
from stoker.torch import Checkpointer
from tests.support.faulty_origin import FaultyOrigin, refusal
from tests.support.stores import MiB

FROZEN = torch.randn(MiB // 2, generator=torch.Generator().manual_seed(0))
HASTY_MIRROR = """
import stoker
from stoker.catalog import mirror, mirror_messages

mirror.TURN_SECONDS = mirror_messages.TURN_SECONDS = 0.5
stoker.connect().bucket("runs").mirror()
"""


def state(step):
    trained = FROZEN.flip(0)
    trained[::7] += step
    return {"frozen": FROZEN, "trained": trained}


def lose(store):
    """At a stroke, since the checkpointers' own handles may still be storing fills in it."""
    store.close()
    os.rename(store.location, store.location + "-lost")


def whole_steps(url):
    with Checkpointer(url, staging_bytes=0) as checkpointer:
        for step in (steps := checkpointer.steps()):
            torch.testing.assert_close(checkpointer.load(step), state(step), rtol=0, atol=0)
    return steps


@pytest.mark.parametrize("size_limit", [None, MiB])
def test_after_each_change_the_origin_has_only_whole_checkpoints(local, tmp_path, monkeypatch, size_limit):
    """Its later checkpoints are deltas, composed from earlier ones that the limit has evicted."""
    (root := tmp_path / "origin").mkdir()
    bucket = local.create_bucket("runs", origin=str(root), mirror=True, size_limit=size_limit)
    seen, alone = [], threading.Lock()

    def checked(change):
        def call(*arguments):
            with alone:
                result = change(*arguments)
                shutil.copytree(root, copy := tmp_path / "copy")
                if (steps := whole_steps(copy / "run")) not in seen[-1:]:
                    seen.append(steps)
                shutil.rmtree(copy)
            return result

        return call

    for name in "write", "delete":
        monkeypatch.setattr(FolderOrigin, name, checked(getattr(FolderOrigin, name)))
    with Checkpointer("stoker://runs/run", keep_last=1, compression="delta", staging_bytes=0) as checkpointer:
        for step in range(1, 5):
            assert bool(checkpointer.save(step, state(step)).bytes_reused) == (step > 1)
            if step % 3 == 1:
                bucket.mirror()
    assert seen == [[], [1], [1, 2], [2], [2, 3], [3], [3, 4], [4]]
    assert whole_steps("stoker://runs/run") == [4]
    lose(local)
    with Checkpointer(root / "run", keep_last=1, staging_bytes=0) as checkpointer:
        assert checkpointer.restore(state(0) | {"frozen": FROZEN.clone()}) == 4
        checkpointer.save(5, state(5))
    assert whole_steps(root / "run") == [5]


def test_saves_go_on_while_the_origin_is_away(local, tmp_path):
    (root := tmp_path / "origin").mkdir()
    bucket = local.create_bucket("runs", origin=str(root), mirror=True)
    with Checkpointer("stoker://runs/run", keep_last=1, compression="delta", staging_bytes=0) as checkpointer:
        checkpointer.save(1, state(1))
        bucket.mirror()
        root.rename(tmp_path / "away")
        with pytest.warns(UserWarning, match="last knew of its origin"):
            checkpointer.save(2, state(2))
            assert whole_steps("stoker://runs/run") == [2]
    (tmp_path / "away").rename(root)
    bucket.mirror()
    assert whole_steps(root / "run") == [2]


def test_an_outage_is_not_taken_for_a_run_with_no_checkpoint(local, tmp_path):
    (root := tmp_path / "origin").mkdir()
    assert not list(local.create_bucket("runs", origin=root, mirror=True).list())
    with Checkpointer(root / "run", staging_bytes=0) as checkpointer:
        checkpointer.save(1, state(1))
    root.rename(tmp_path / "away")
    with pytest.warns(UserWarning, match="last knew"), Checkpointer("stoker://runs/run") as checkpointer:
        for call in checkpointer.steps, lambda: checkpointer.restore({}):
            with pytest.raises(Unavailable, match="mount it"):
                call()
        (tmp_path / "away").rename(root)
        assert checkpointer.restore(state(0) | {"frozen": FROZEN.clone()}) == 1


def test_a_checkpoint_that_will_not_be_mirrored_needs_nothing_of_the_origin(local, tmp_path):
    (root := tmp_path / "origin").mkdir()
    bucket = local.create_bucket("runs", origin=root, mirror=True, size_limit=MiB)
    with Checkpointer("stoker://runs/run", staging_bytes=0) as checkpointer:
        checkpointer.save(1, state(1))
        bucket.mirror()
        local.configure_bucket("runs", mirror=False)
        assert not checkpointer.save(2, state(2)).bytes_reused
    shutil.rmtree(root / "run")
    assert whole_steps("stoker://runs/run") == [2]


@pytest.mark.system
@pytest.mark.cloud
def test_keys_that_minio_hides_or_refuses_are_neither_lost_nor_in_the_way(local, minio, monkeypatch):
    bucket = local.create_bucket("runs", origin=minio.use(monkeypatch), mirror=True)
    for key in "a", "a/b", (long := "k" * 300), "later":
        bucket.put(key, b"data")
    with pytest.raises(InvalidInput, match="holds up the mirror"):
        bucket.mirror()
    bucket.delete(long)
    bucket.mirror()
    assert bucket.mirror() == local.buckets()[0].lag.objects == 0
    assert [info.key for info in bucket.list()] == ["a", "a/b", "later"]


@pytest.mark.system
@pytest.mark.cloud
def test_a_missing_bucket_is_not_taken_for_a_missing_object(local, minio, monkeypatch):
    bucket = local.create_bucket("runs", origin=(url := minio.use(monkeypatch)), mirror=True)
    bucket.put("key", b"data")
    bucket.mirror()
    minio.client().delete_object(Bucket=(name := url.split("/")[2]), Key="key")
    minio.client().delete_bucket(Bucket=name)
    with pytest.warns(UserWarning, match="NoSuchBucket"):
        assert bucket.get("key") == b"data"
    with pytest.raises(Unavailable, match="NoSuchBucket"):
        bucket.exists("other")


@pytest.mark.system
@pytest.mark.cloud
def test_a_checkpoint_restores_from_s3_alone_after_a_kill_and_an_outage(local, minio, monkeypatch):
    url, killed = minio.use(monkeypatch), []
    monkeypatch.setattr(cloud, "RETRY_SECONDS", 0.2)

    def kill(request):
        if request.method == "PUT" and "step-000000002" in request.path and request.path.endswith("manifest"):
            killed.append(mirror.kill())

    def direct_steps():
        with monkeypatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
            return whole_steps(f"{url}/run")

    with FaultyOrigin(minio.port, kill) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        bucket = local.create_bucket("runs", origin=url, mirror=True)
        with Checkpointer("stoker://runs/run", keep_last=1, compression="delta", staging_bytes=0) as checkpointer:
            for step in range(1, 4):
                checkpointer.save(step, state(step))
        mirror = subprocess.Popen([sys.executable, "-c", HASTY_MIRROR])
        assert mirror.wait() < 0 and killed and direct_steps() == [1]
        proxy.tamper = lambda request: refusal(503, "SlowDown") if "step-000000003" in request.path else None
        with pytest.raises(Unavailable, match="SlowDown"):
            bucket.mirror()
        assert direct_steps() == [2] and "SlowDown" in local.status().findings[0]
        proxy.tamper = None
        bucket.mirror()
    lose(local)
    assert direct_steps() == [3]
