"""Frameworks that split loaders themselves must neither split ours again nor leave it whole."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
def test_every_sample_once_and_an_exact_resume(local, tmp_path, monkeypatch, framework):
    local.create_bucket("data").put_many({f"rows/{n:02}": bytes([n]) for n in range(24)})
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("frameworks.py")
    subprocess.run([sys.executable, "-m", "torch.distributed.run", *launch, script, framework, tmp_path], check=True)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for name in ("ours 0", "ours 1", "validation 0", "validation 1", "stock 0"):
        assert sorted(ranks[0][name] + ranks[1][name]) == list(range(24)), name
    for seen in ranks:
        assert (seen["resumed 0"], seen["resumed 1"]) == (seen["ours 0"][8:], seen["ours 1"])
