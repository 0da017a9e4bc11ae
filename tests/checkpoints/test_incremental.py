"""Pieces that are reused, compressed or stored as deltas: always the same bytes back."""

import itertools

import pytest
import torch

from stoker.checkpoints.places import open_place
from stoker.checkpoints.run import Run
from stoker.format.checksum import crc32c
from stoker.keeper.fsck import fsck
from stoker.keeper.gc import collect
from stoker.keeper.site import Site
from stoker.torch import Checkpointer
from tests.support.stores import MiB, chunks, flip

pytestmark = pytest.mark.usefixtures("local")
URL = "stoker://runs/exp"


def bits(tensor):
    return tensor.reshape(-1).view(torch.uint8)


def weights(count, seed=0):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed)) * 0.02


def test_only_changed_pieces_are_written(local):
    state, checkpointer = (
        {"frozen": weights(MiB), "head": weights(MiB, 1), "zeros": torch.zeros(MiB)},
        Checkpointer(URL),
    )
    first = checkpointer.save(1, state)
    assert (first.bytes // MiB, first.bytes_written // MiB, first.bytes_reused) == (12, 9, 0)
    state["head"].data.numpy()[-1] = 7  # which PyTorch's own count of changes does not see
    before = local.stats()["bytes_written"]
    second = Checkpointer(URL).save(2, state)  # after a restart too
    assert (second.bytes_written // MiB, second.bytes_reused // MiB) == (1, 11)
    assert 0 <= local.stats()["bytes_written"] - before - second.bytes_written < 1000
    assert checkpointer.load(2)["head"][-1] == 7 != checkpointer.load(1)["head"][-1]


@pytest.mark.parametrize("compression", ["planes", "delta"])
def test_compression_is_lossless_for_every_type_and_bit_pattern(compression):
    dtypes = ["bool", "uint8", "int16", "int64", "float8_e4m3fn", "bfloat16", "float32", "float64", "complex128"]
    checkpointer, noise = Checkpointer(URL, compression=compression, staging_bytes=0), torch.Generator().manual_seed(0)
    raw = {name: torch.randint(2 if name == "bool" else 256, (MiB + 48,), generator=noise).byte() for name in dtypes}
    for step in range(3):
        for name, tensor in raw.items():
            tensor[step :: 7 if name < "c" else 700] = step % 2
        checkpointer.save(step, {name: tensor.view(getattr(torch, name)) for name, tensor in raw.items()})
        assert all(torch.equal(bits(tensor), raw[name]) for name, tensor in checkpointer.load().items())


def drifting():
    master = weights(2 * MiB)
    for seed in itertools.count(1):
        yield {"w": master.bfloat16(), "frozen": weights(MiB // 2, 99).bfloat16()}
        master = master + weights(2 * MiB, seed) * 0.002


def test_deltas_are_small_one_hop_from_a_base_and_get_a_new_one_in_time():
    checkpointer, run = Checkpointer(URL, compression="delta", keep_last=1, staging_bytes=0), Run(open_place(URL))
    ratios = []
    for step, state in zip(range(24), drifting(), strict=False):
        ratios.append(checkpointer.save(step, state).bytes_written / (state["w"].nbytes + (0 if step else MiB)))
        with run.open(None) as checkpoint:
            assert not any(stored.base and stored.base.base for stored in checkpoint.manifest.pieces.values())
        assert torch.equal(checkpointer.load()["w"], state["w"])
    assert 0.6 < ratios[0] < 0.7 and ratios[1] < 0.25 and any(ratio > 0.6 for ratio in ratios[3:])


@pytest.mark.parametrize("kept", range(3))
def test_any_checkpoint_can_be_deleted_without_harming_another(local, kept):
    checkpointer, states = (
        Checkpointer(URL, compression="delta", staging_bytes=0),
        list(itertools.islice(drifting(), 3)),
    )
    for step, state in enumerate(states):
        checkpointer.save(step, state)
    bucket, written = local.bucket("runs"), local.status().bytes.stored
    for info in bucket.list("exp/step-"):
        assert crc32c(bucket.get(info.key)) == info.crc32c
        if not info.key.startswith(f"exp/step-{kept:09}"):
            bucket.delete(info.key)
    collect(Site(local), 0)
    assert fsck(Site(local)).sound and local.status().bytes.stored < written
    assert checkpointer.steps() == [kept]
    assert all(torch.equal(tensor, states[kept][name]) for name, tensor in checkpointer.load().items())


def test_a_damaged_base_does_not_cost_the_next_checkpoint(local):
    checkpointer, states = Checkpointer(URL, compression="delta", staging_bytes=0), drifting()
    checkpointer.save(1, {"w": next(states)["w"]})
    flip(max((file for file, _ in chunks(local.location)), key=lambda file: file.stat().st_size), 100_000)
    state = {"w": next(states)["w"]}
    assert checkpointer.save(2, state).bytes_written > 0.6 * state["w"].nbytes
    assert torch.equal(checkpointer.load()["w"], state["w"])


def test_damage_is_not_handed_on_to_a_save_that_has_the_good_bytes(local):
    checkpointer, state = Checkpointer(URL, staging_bytes=0), {"frozen": weights(MiB)}
    checkpointer.save(1, state)
    flip(max((file for file, _ in chunks(local.location)), key=lambda file: file.stat().st_size), 100_000)
    with pytest.warns(UserWarning, match="step 2 is written in full"):
        assert not checkpointer.save(2, state).bytes_reused
    assert torch.equal(checkpointer.load()["frozen"], state["frozen"]) and checkpointer.save(3, state).bytes_reused
    assert not Checkpointer(URL, incremental=False).save(4, state).bytes_reused
