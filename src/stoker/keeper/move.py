"""The moving primitive: under a lease, write new chunks, sync them, read them back, and only then swap."""

from stoker.catalog.keeper_messages import BlockState, SwapLayout
from stoker.client.block_writer import Spread
from stoker.client.lease import Lease
from stoker.client.process import this_process
from stoker.errors import Corrupt, StokerError, Unavailable
from stoker.format.layout import Layout, chunk_range
from stoker.keeper.examine import read_back, read_quietly
from stoker.keeper.remedy import Remedy
from stoker.keeper.site import Site


def write_verified(site: Site, lease: Lease, block: bytes, data: memoryview, remedy: Remedy) -> Layout:
    """If this raises, nothing has been asked of the catalog, so what was written can be given up at once."""
    new = [index for index in range(remedy.k + remedy.m) if index not in remedy.kept]
    site.throttle.spend(sum(chunk_range(len(data), remedy.k, index)[1] for index in new))
    spread = Spread(lease, block, data, remedy.k, remedy.m, remedy.kept)
    try:
        avoided = site.links.avoided() | lease.refusing
        if not (layout := spread.over(sorted(remedy.nodes, key=avoided.__contains__))):
            node, error = next(iter(spread.failures.items()))
            raise Unavailable(f"node {node.hex()[:8]} did not take a chunk: {error}")
        verdict = read_back(site, lease.bucket, layout, new)
        for index, problem in verdict.damaged.items():
            raise Corrupt(f"node {layout.nodes[index].hex()[:8]} did not keep what it was sent: {problem}")
        for index in verdict.unreachable:
            raise Unavailable(f"node {layout.nodes[index].hex()[:8]} stopped answering")
    except StokerError:
        spread.give_up()
        raise
    spread.give_up(but=layout)
    return layout


def move_block(site: Site, state: BlockState, remedy: Remedy) -> int:
    """Returns how many bytes of chunks it gained, or 0 if someone else changed the block first."""
    old, leases = state.layout, site.leases(state.bucket)
    with this_process().buffers.borrow(old.length) as data:
        if error := read_quietly(site, leases.access, [(old, 0, data)]).get(old.block):
            raise error
        lease = leases.current()
        new = write_verified(site, lease, old.block, data, remedy)
    lease.grant()  # renews it, if the throttle took its time
    if not leases.access.call(SwapLayout(old, new)):
        return 0
    return sum(chunk_range(new.length, new.k, i)[1] for i in range(len(new.chunks)) if i not in remedy.kept)
