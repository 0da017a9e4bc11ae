"""Stores that a release wrote, kept as they were. Add an archive for each new format; never change one."""

import tarfile
from pathlib import Path

import pytest
import torch

import stoker
from stoker.keeper.fsck import fsck
from stoker.keeper.gc import collect
from stoker.keeper.repair import repair
from stoker.keeper.site import Site
from stoker.torch import Checkpointer, Dataset, Loader

LARGE = b"".join(n.to_bytes(4, "little") * 256 for n in range(200))


@pytest.mark.parametrize("lost_node", [None, 0, 1, 2])
def test_format_1(tmp_path, lost_node):
    with tarfile.open(Path(__file__).with_name("format-1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    for chunk in tmp_path.glob(f"nodes/{lost_node}/chunks/*/*"):
        chunk.unlink()
    store = stoker.connect(tmp_path)
    bucket = store.bucket("data")
    assert bucket.get_many(["large", "small", "composed"]) == [LARGE, b"new", LARGE[1000:3000] + b"new"]
    assert bucket.stat("large").metadata == {"kind": "tokens"} and bucket.at("v1").get("small") == b"old"
    bucket.upload(bucket.uploads()[0].id).publish()
    assert bucket.get("part") == b"unpublished"

    loader = Loader(Dataset("stoker://data/large", seq_len=256, dtype="uint32", store=store), 2)
    state = {"weight": torch.zeros(3), "loader": loader, "notes": None}
    assert Checkpointer("stoker://data/run", store=store).restore(state) == 7
    assert state["weight"].tolist() == [0, 1, 2] and state["notes"] == {"best": (0.5, 2**70)}
    assert next(iter(loader))["tokens"][:, 0].tolist() == [161, 181]

    assert not repair(Site(store)).failed and collect(Site(store), 0).compacted and fsck(Site(store)).sound
    assert bucket.get("composed") == LARGE[1000:3000] + b"new" and bucket.at("v1").get("small") == b"old"
