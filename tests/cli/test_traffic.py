"""The commands for traffic rules and planes. They run in this process, which is much quicker."""

import json

import pytest

from stoker.catalog.messages import HostAddress, Planes
from stoker.cli.main import _run
from stoker.client.store import Store


@pytest.fixture
def run(local, monkeypatch, capsys):
    def run(line, fails=False):
        monkeypatch.setattr("sys.argv", ["stoker", *line.split()])
        status, problem = _run()
        assert bool(status) == fails, problem
        return problem or capsys.readouterr().out

    return run


def test_traffic(local, run):
    local.create_bucket("b")
    key = local.create_key().access_key
    assert "an embedded store does not enforce it" in run("traffic set --bucket stoker://b --maximum 1.5GB")
    rule = json.loads(run(f"traffic set --key {key} --class background --guaranteed 10MB --maximum 0 --json"))
    assert rule == {"bucket": None, "key": key, "traffic_class": "background", "guaranteed": 1e7, "maximum": 0}
    assert [line.split() for line in run("traffic ls").splitlines()[1:]] == [
        ["stoker://b", "default", "off", "1,500", "MB/s"],
        [key, "background", "10", "MB/s", "off"],
    ]
    assert run("traffic rm --bucket b --dry-run") == "would delete the rule for stoker://b\n"
    assert run("traffic rm --bucket b") == "deleted the rule for stoker://b\n"
    assert json.loads(run("traffic ls --json")) == [rule]
    for line, problem in {
        "rm --bucket b": "has no traffic rule",
        "rm": "either --bucket or --key",
        f"set --bucket b --key {key} --class training": "either --bucket or --key",
        "set --bucket b": "Nothing to set",
        "set --bucket b --maximum 10KB": "from 1MB up",
    }.items():
        assert problem in run(f"traffic {line}", fails=True)


def test_planes(run, monkeypatch):
    assert "there are none" in run("plane allow 10.0.1.0/24", fails=True)
    assert run("plane deny 10.0.1.1") == "denied 10.0.1.1/32\n"
    run("plane deny 10.0.1.0/24")
    assert run("plane allow 10.0.1.1") == "allowed 10.0.1.1/32; still denied: 10.0.1.0/24\n"
    assert json.loads(run("plane ls --json")) == {"addresses": [], "denied": ["10.0.1.0/24"]}
    assert run("plane ls").endswith("\ndenied: 10.0.1.0/24\n") and "note: the network 10.0.1.0/24" in run("status")
    monkeypatch.setattr(Store, "planes", lambda store: Planes([HostAddress("10.0.0.1", 6, "allowed")], []))
    assert run("plane ls") == "ADDRESS   NODES  STATE\n10.0.0.1  6      allowed\n"
