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
    assert len(loader) == 100
    with pytest.raises(stoker.InvalidInput, match="checkpoint format 1"):
        Checkpointer("stoker://data/run", store=store).restore({})

    assert not repair(Site(store)).failed and collect(Site(store), 0).compacted and fsck(Site(store)).sound
    assert bucket.get("composed") == LARGE[1000:3000] + b"new" and bucket.at("v1").get("small") == b"old"


@pytest.mark.parametrize("place", ["store", "folder"])
def test_checkpoint_format_2(tmp_path, place):
    """Saved by two ranks: in the store as a delta with a reused tensor, and in the folder as planes."""
    with tarfile.open(Path(__file__).with_name("checkpoints-2.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    store = stoker.connect(tmp_path / "store")
    checkpointer = Checkpointer("stoker://data/run" if place == "store" else tmp_path / place, store=store)
    loader = Loader(Dataset("stoker://data/large", seq_len=256, dtype="uint32", store=store), 2)
    state = {"w": torch.zeros(2, 300_000), "frozen": torch.zeros(2000, dtype=int), "loader": loader, "notes": None}
    assert checkpointer.restore(state, only=list(state)) == 2 and checkpointer.load()["own"] == [0, 1]
    expected = torch.arange(600_000).remainder(251).float().view(2, -1)
    expected[:, ::1000] += 2
    assert torch.equal(state["w"], expected) and torch.equal(state["frozen"], torch.arange(2000))
    assert state["notes"] == {"best": (0.5, 2**70)} and next(iter(loader))["tokens"][:, 0].tolist() == [161, 181]
