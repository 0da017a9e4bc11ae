"""Inputs of the kinds that fuzzing has caught the decoders on."""

import pytest
from msgspec import Raw
from msgspec.structs import replace

from stoker import Corrupt, Unavailable
from stoker.catalog.messages import GetPlans
from stoker.format.extents import BlockExtent, FrameExtent, ZeroExtent
from stoker.format.layout import Layout
from stoker.format.plan import Plan, check_plans
from stoker.transport.wire import encode_message
from tests.fuzz.targets import receive
from tests.support.proxy import Proxy

A, B, C = (bytes([byte]) * 16 for byte in range(3))
LAYOUT = Layout(A, 100_000, 0, 2, (A, B, C), (A, B, C))


@pytest.mark.parametrize(
    "reply",
    [
        pytest.param([[], {}, *[None] * 20, Raw(b"\x91" * 100_000 + b"\xc0")], id="a deeply nested unknown field"),
        pytest.param([[[A, 1, 0, 0, [[1, 1, A, 0, [], "none"]]]], {}], id="a frame extent with no frames"),
    ],
)
def test_a_reply_that_cannot_be_decoded_is_unavailable(reply):
    with pytest.raises(Unavailable, match="not understood"):
        receive(GetPlans, encode_message(reply))


@pytest.mark.parametrize(
    ("extent", "layout"),
    [
        pytest.param(BlockExtent(1, B, 0), LAYOUT, id="no layout"),
        pytest.param(BlockExtent(2, A, 99_999), LAYOUT, id="past the block"),
        pytest.param(FrameExtent(1, A, 99_999, (2,), "none"), LAYOUT, id="frames past the block"),
        pytest.param(BlockExtent(1, A, 0), replace(LAYOUT, block=B), id="another block's layout"),
        pytest.param(BlockExtent(1, A, 0), replace(LAYOUT, chunks=(A,), nodes=(A,)), id="too few chunks"),
        pytest.param(BlockExtent(1, A, 0), replace(LAYOUT, nodes=(A, B)), id="too few nodes"),
    ],
)
def test_a_plan_that_cannot_be_followed_is_corrupt(extent, layout):
    check_plans([None, Plan(A, 2, 0, 0, [ZeroExtent(1), BlockExtent(1, A, 99_999)])], {A: LAYOUT})
    with pytest.raises(Corrupt, match="record of block"):
        check_plans([Plan(A, extent.length, 0, 0, [extent])], {A: layout})


def test_a_commit_whose_reply_has_a_damaged_header_is_not_reported_as_refused(shared_cluster):
    damaged = []

    def damage_one(request, reply):
        if b"CommitGroup" in request and not damaged:
            damaged.append(reply)
            return b"?" + reply[1:]
        return reply

    with Proxy(shared_cluster.location, damage_one) as proxy, shared_cluster.connect(f"tcp://{proxy.address}") as store:
        bucket = store.create_bucket("damaged-header")
        assert bucket.put("k", b"once", if_absent=True) == bucket.stat("k") and damaged
