"""Traffic rules and denied networks, as the catalog keeps them."""

import math
import time
from contextlib import closing
from pathlib import Path

import pytest

from stoker import AccessDenied, Conflict, InvalidInput, NotFound
from stoker.catalog import messages as m
from stoker.catalog.keeper_messages import KeepBucket, ListLoose
from stoker.client.directory import StoreDirectory
from stoker.format.ids import new_id, new_stem
from stoker.format.tokens import Claims, Right
from stoker.format.traffic import Rule
from stoker.keeper.backup import take_backup
from stoker.keeper.doctor import diagnose
from stoker.keeper.restore import restore_backup


class Served:
    """A store's catalog as `serve` opens it, with only the nodes that a test makes up."""

    def __init__(self, catalog):
        self.catalog, self.ahead = catalog, 0
        catalog._clock = lambda: time.time() + self.ahead
        catalog.transact(lambda context: context.run("DELETE FROM nodes"), writes=True)

    def call(self, request, right=Right.ADMIN):
        key = self.catalog.builtin_key(Right.NODE if right is Right.NODE else Right.ADMIN).access_key
        return self.catalog.handle(request, Claims(self.catalog.store, right, 0, key), b"")[0]

    def beat(self, path, address="10.0.0.1:7001", node=None):
        return self.call(m.Heartbeat(node or new_id(), address, 1, "host", path, 0, 1, 1), Right.NODE)

    def deny(self, network):
        self.call(m.SetDenied(network, True))


@pytest.fixture
def served(local):
    with closing(StoreDirectory(Path(local.location)).open_catalog()) as catalog:
        yield Served(catalog)


def test_a_rule_changes_by_the_settings_given_and_goes_with_the_last(local):
    local.create_bucket("b")
    assert local.set_traffic(bucket="b", maximum="1GiB/s") == m.TrafficRule("b", None, None, 0, 2**30)
    local.set_traffic(bucket="b", traffic_class="background")
    local.set_traffic(bucket="b", guaranteed=1_000_000)
    with pytest.raises(InvalidInput, match="2,000 MB/s, would exceed the maximum"):
        local.set_traffic(bucket="b", guaranteed="2GB")
    assert local.traffic_rules() == [m.TrafficRule("b", None, "background", 1e6, 2**30)]
    assert any("does not enforce" in note for note in local.status().notes)
    assert local.set_traffic(bucket="b", guaranteed="2GB", maximum="off").guaranteed == 2e9
    local.set_traffic(bucket="b", traffic_class="default", guaranteed=0)
    assert not local.traffic_rules() and not any("traffic" in note for note in local.status().notes)


def test_bad_rules_are_refused(local, served):
    local.create_bucket("b")
    key, node_key = local.create_key(), served.catalog.builtin_key(Right.NODE).access_key
    rates = [999_999, "999KB", -1e6, math.inf, math.nan, 10**400, True, "", "fast", b"1MB", [1e6]]
    subjects = [{}, {"bucket": "b", "key": key.access_key}, {"bucket": "B!"}, {"key": key}, {"key": node_key}]
    for options in [*subjects, *({"bucket": "b", "maximum": r} for r in rates), {"bucket": "b", "traffic_class": ""}]:
        with pytest.raises(InvalidInput):
            local.set_traffic(guaranteed="1MB", **options)
    for rate in (1.0, -1e6, math.inf, math.nan):
        with pytest.raises(InvalidInput, match="not a rate"):
            served.call(m.SetTraffic("b", None, maximum=rate))
    for options in ({"bucket": "other"}, {"key": key.secret_key}, {"key": ""}):
        with pytest.raises(NotFound) as caught:
            local.set_traffic(maximum="1MB", **options)
        assert key.secret_key not in str(caught.value)
    assert not local.traffic_rules()


def test_a_member_only_sees_the_planes(served):
    for request in (m.SetTraffic("b", None), m.ListTraffic(), m.SetDenied("10.0.0.1", True)):
        with pytest.raises(AccessDenied):
            served.call(request, Right.MEMBER)
    assert served.call(m.ListDenied(), Right.MEMBER) == served.call(m.ListPlanes(), Right.MEMBER).denied == []


def test_nodes_that_are_up_share_a_rule_until_its_bucket_or_key_goes(local, served):
    bucket = local.create_bucket("b")._access().token.grant.bucket
    key, first = local.create_key().access_key, new_id()
    local.set_traffic(bucket="b", guaranteed="6MB", maximum="12MB")
    local.set_traffic(key=key, traffic_class="training")
    assert served.beat("0", node=first) == {bucket: Rule(None, 6e6, 12e6), key.encode(): Rule("training")}
    assert served.beat("1")[bucket] == Rule(None, 3e6, 6e6)
    assert served.beat("1")[bucket] == Rule(None, 3e6, 6e6)  # the one before it is gone
    served.ahead = 60
    assert served.beat("0", node=first)[bucket] == Rule(None, 6e6, 12e6)
    assert not any("traffic" in note for note in served.call(m.GetStatus()).notes)
    local.delete_bucket("b")
    assert list(served.beat("0", node=first)) == [key.encode()]
    local.revoke_key(key)
    local.create_bucket("b")
    assert served.beat("0", node=first) == {} and not local.traffic_rules()


@pytest.mark.parametrize("new_keys", [False, True])
def test_a_backup_carries_rules_and_denied_networks(local, tmp_path, new_keys):
    local.create_bucket("b")
    rules = [
        local.set_traffic(bucket="b", maximum="5MB"),
        local.set_traffic(key=local.create_key().access_key, traffic_class="background"),
    ]
    local.deny_network("10.0.1.0/24")
    path = Path(local.location)
    take_backup(StoreDirectory(path), tmp_path / "backup")
    local.allow_network("10.0.1.0/24")
    local.set_traffic(bucket="b", maximum="off")
    local.close()
    restore_backup(path, tmp_path / "backup", new_keys=new_keys)
    assert local.traffic_rules() == (rules[:1] if new_keys else rules) and local.planes().denied == ["10.0.1.0/24"]


def test_a_lease_has_the_right_that_took_it(local, served):
    writer = local.create_bucket("b")._access().token.grant
    keeper = served.call(KeepBucket(writer.bucket))

    def lease(token):
        return served.catalog.handle(m.TakeLease(new_stem(), False), served.catalog.authenticate(token), b"")[0].token

    assert served.catalog.authenticate(lease(keeper.token)).right is Right.KEEP
    claims = served.catalog.authenticate(lease(lease(writer.token)))
    assert claims.right is Right.WRITE
    with pytest.raises(AccessDenied):
        served.catalog.handle(ListLoose(*[None] * len(ListLoose.__struct_fields__)), claims, b"")
    with pytest.raises(AccessDenied):
        served.call(m.TakeLease(new_stem(), False), Right.READ)


def test_networks_have_one_spelling(local):
    spellings = {"10.0.1.7/24": "10.0.1.0/24", " 10.0.1.0/24": "10.0.1.0/24", "FD00:0::1": "fd00::1/128"}
    assert {text: local.deny_network(text) for text in spellings} == spellings
    assert local.planes() == m.Planes([], ["10.0.1.0/24", "fd00::1/128"])
    assert [check.name for check in diagnose() if "is denied" in check.text] == ["note", "note"]
    for text in ("", "host", "10.0.1.1:7001", "10.0.1.0/33", "fe80::1%eth0", 7, None):
        with pytest.raises(InvalidInput, match="not a network"):
            local.deny_network(text)
    with pytest.raises(NotFound, match=r"10\.0\.1\.7/32 is not .*: 10\.0\.1\.0/24, fd00::1/128"):
        local.allow_network("10.0.1.7")
    assert local.allow_network("fd00::1") == "fd00::1/128" and local.planes().denied == ["10.0.1.0/24"]


def test_a_node_keeps_an_address(served):
    served.beat("0", "10.0.1.9:7001")  # which the next makes gone
    served.beat("0", "10.0.0.1:7001,10.0.1.1:7001,[fd00::1]:7001")
    served.beat("1", "10.0.0.1:7002,10.0.1.1:7002,name:7002")
    served.ahead = 60  # a node that is down counts too
    served.deny("10.0.1.0/24")
    served.deny("fd00::/64")
    with pytest.raises(Conflict, match=r"\(10\.0\.0\.1:7001,.*no address left"):
        served.deny("10.0.0.1")
    hosts = [("10.0.0.1", 2, "allowed"), ("10.0.1.1", 2, "denied"), ("fd00::1", 1, "denied"), ("name", 1, "allowed")]
    assert served.call(m.ListPlanes()) == m.Planes([m.HostAddress(*h) for h in hosts], ["10.0.1.0/24", "fd00::/64"])

    served.beat("2", "10.0.1.2:7001")
    served.deny("10.0.1.0/24")  # a repeat
    status = served.call(m.GetStatus())
    assert sum("only denied addresses" in finding for finding in status.findings) == 1
    assert sum("is denied" in note for note in status.notes) == 2
