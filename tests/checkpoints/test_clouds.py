"""Checkpoints in other object stores, and what goes wrong there."""

import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch

from stoker import AccessDenied, Conflict, InvalidInput, NotFound, OutcomeUnknown, Unavailable
from stoker.checkpoints.places import open_place
from stoker.checkpoints.places.base import Change
from stoker.client.origins import cloud, cloud_client
from stoker.torch import Checkpointer
from tests.support.clouds import ACCOUNT, CLOUDS, SECRET, Cutter, Minio
from tests.support.stores import MiB, noise

pytestmark = [pytest.mark.system, pytest.mark.cloud]

HOST = """
import sys, torch
from stoker.torch import Checkpointer, PerRank

url, action, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])

def state(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.Linear(2048, 2048))
    return {"model": model, "own": PerRank(torch.full([3], seed + rank))}

with Checkpointer(url, timeout_seconds=120) as checkpointer:
    if action == "save":
        checkpointer.save(7, state(100)).wait()
    else:
        restored, expected = state(200), state(100)
        assert checkpointer.restore(restored) == 7
        assert all(map(torch.equal, restored["model"].parameters(), expected["model"].parameters()))
        assert restored["own"].value.tolist() == [100 + rank] * 3
assert not torch.distributed.is_initialized()
"""


@pytest.fixture
def s3(minio, monkeypatch):
    return minio.use(monkeypatch)


@pytest.fixture(params=CLOUDS)
def root(request, monkeypatch):
    return request.getfixturevalue(request.param).use(monkeypatch)


def weights(value, size=8):
    return {"weights": torch.full([size], float(value))}


def test_two_hosts_that_share_only_minio_save_together_are_wiped_and_restore(s3, tmp_path):
    for action in "save", "restore":
        hosts = []
        for rank in range(2):
            (home := tmp_path / "hosts" / str(rank)).mkdir(parents=True)
            own = dict.fromkeys(["HOME", "TMPDIR", "XDG_DATA_HOME", "XDG_CACHE_HOME"], str(home))
            environment = os.environ | own | {"RANK": str(rank), "WORLD_SIZE": "2"}
            command = [sys.executable, "-c", HOST, f"{s3}/run", action, str(rank)]
            hosts.append(subprocess.Popen(command, cwd=home, env=environment))
        assert [host.wait() for host in hosts] == [0, 0]
        shutil.rmtree(tmp_path / "hosts")
    parts = [entry.size for entry in open_place(f"{s3}/run").list() if "/part" in entry.key]
    assert len(parts) == 2 and min(parts) > 4 * MiB and sum(parts) < 33 * MiB


def test_retention_frees_the_space_and_a_delta_outlives_its_base(root):
    state = {"weights": torch.randn(4 * MiB)}
    with Checkpointer(f"{root}/run", keep_last=1, compression="delta") as checkpointer:
        for step in range(3):
            state["weights"][::7] += 1
            checkpointer.save(step, state)
        assert checkpointer.steps() == [2] and torch.equal(checkpointer.load()["weights"], state["weights"])
    assert len({entry.key.split("/")[0] for entry in open_place(f"{root}/run").list() if "step-" in entry.key}) == 1


def test_a_newer_attempt_fences_an_older_one(root):
    with Checkpointer(f"{root}/run") as older, Checkpointer(f"{root}/run") as newer:
        older.save(1, weights(1)).wait()
        newer.save(2, weights(2)).wait()
        with pytest.raises(Conflict, match="newer attempt"):
            older.save(3, weights(3)).wait()
        assert newer.steps() == [1, 2]


def test_an_outage_raises_and_afterwards_the_run_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(cloud, "RETRY_SECONDS", 0.2)
    with Minio(tmp_path / "minio") as server, Checkpointer(url := f"{server.use(monkeypatch)}/run") as checkpointer:
        checkpointer.save(1, weights(1)).wait()
        server.kill()
        with pytest.raises(Unavailable, match=f"cannot list {url}.*AWS_ENDPOINT_URL"):
            checkpointer.restore(weights(0))
        with pytest.raises(Unavailable):
            checkpointer.save(2, weights(2)).wait()
        with pytest.raises(OutcomeUnknown):
            open_place(url).apply(Change({"key": b""}))
        server.start()
        assert checkpointer.restore(state := weights(0)) == 1 and state["weights"][0] == 1
        checkpointer.save(3, weights(3)).wait()
        assert checkpointer.steps() == [1, 3]


def test_a_reply_that_is_cut_halfway_is_continued(s3, minio, monkeypatch):
    open_place(s3).write("key", [memoryview(data := noise(4 * MiB))])
    with Cutter(minio.port, 2 * MiB) as cutter:
        monkeypatch.setenv("AWS_ENDPOINT_URL", cutter.endpoint)
        open_place(s3).read_into([("key", 1, memoryview(target := bytearray(len(data) - 1)))])
    assert cutter.cuts == 1 and target == data[1:]


def test_a_missing_bucket_is_no_empty_run(root):
    with pytest.raises(NotFound, match="create the bucket"):
        Checkpointer(f"{root}-typo/run").restore(weights(0))


def test_a_wrong_key_is_denied_and_not_shown(root, monkeypatch):
    wrong = SECRET[::-1].strip("=").ljust(len(SECRET), "A")
    for name, value in os.environ.items():
        if SECRET in value:
            monkeypatch.setenv(name, value.replace(SECRET, wrong))
    with Checkpointer(f"{root}/run") as checkpointer:
        for call in checkpointer.steps, lambda: checkpointer.save(1, weights(1)).wait():
            with pytest.raises(AccessDenied, match=r"check (AWS_ACCESS_KEY_ID|AZURE_STORAGE)") as caught:
                call()
            assert wrong not in str(caught.value) and wrong.encode() not in pickle.dumps(checkpointer)


def test_other_clients_see_the_same_keys_and_no_abandoned_upload(s3, minio):
    def chunks():
        yield memoryview(bytes(9 * MiB))
        assert len(client.list_multipart_uploads(Bucket=bucket)["Uploads"]) == 1
        raise KeyError

    client, bucket, place = minio.client(), s3.removeprefix("s3://"), open_place(f"{s3}/a b%41#é")
    client.put_object(Bucket=bucket, Key="a b%41#é/")
    assert not place.list()
    place.apply(Change({"c+d?": b"data"}))
    assert client.get_object(Bucket=bucket, Key="a b%41#é/c+d?")["Body"].read() == b"data"
    with pytest.raises(KeyError):
        place.write("large", chunks())
    assert "Uploads" not in client.list_multipart_uploads(Bucket=bucket)


@pytest.mark.parametrize("tail", ["//run", "/a//b", "/a/../b", "/a\n", "?x=1", ":9000/run"])
def test_a_url_that_would_not_be_taken_literally_is_refused(s3, tail):
    with pytest.raises(InvalidInput, match=r"rename it|names no bucket"):
        open_place(s3 + tail)


def test_an_endpoint_needs_its_scheme(s3, minio, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint.removeprefix("http://"))
    with pytest.raises(InvalidInput, match="http://host:port"):
        open_place(s3).list()


def test_a_profile_gives_the_key_and_the_endpoint(s3, minio, tmp_path, monkeypatch):
    open_place(s3).claim("key")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(AccessDenied, match="no credentials"):
        open_place(s3).list()
    settings = {"aws_access_key_id": ACCOUNT, "aws_secret_access_key": SECRET, "endpoint_url": minio.endpoint}
    (tmp_path / "config").write_text("\n".join(["[profile lab]", *map(" = ".join, settings.items())]))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "typo")
    with pytest.raises(AccessDenied, match="typo"):
        open_place(s3).list()
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert cloud_client._s3()["endpoint"] == minio.endpoint  # before any request could go elsewhere
    assert [entry.key for entry in open_place(s3).list()] == ["key"]


@pytest.mark.azurite
def test_azure_takes_an_account_and_key_too(azurite, monkeypatch):
    open_place(url := azurite.use(monkeypatch)).claim("key")
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", f"{azurite.endpoint}/{ACCOUNT}")
    monkeypatch.setenv("AZURE_STORAGE_KEY", SECRET)
    with pytest.raises(InvalidInput, match="needs an account"):
        open_place(url).list()
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", ACCOUNT)
    assert [entry.key for entry in open_place(url).list()] == ["key"]
