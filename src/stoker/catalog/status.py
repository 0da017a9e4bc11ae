"""The store's health, as the catalog knows it."""

from collections import Counter

from stoker.catalog.context import Context
from stoker.catalog.messages import BlockCounts, ByteCounts, GetStatus, NodeInfo, Status
from stoker.catalog.nodes import all_nodes
from stoker.catalog.placement import count_domains
from stoker.format.layout import Code

_NEARLY_FULL = 0.95


def get_status(context: Context, request: GetStatus) -> Status:
    nodes = all_nodes(context)
    present = [node for node in nodes if node.state != "gone"]
    code = Code.default(count_domains(nodes))
    blocks = _count_blocks(context, [bytes.fromhex(node.id) for node in nodes if node.state != "up"])
    buckets, objects, logical = context.row(
        "SELECT count(*), coalesce(sum(objects), 0), coalesce(sum(bytes), 0) FROM buckets WHERE name IS NOT NULL"
    )
    stored = sum(
        size
        for (size,) in context.rows_in(
            "SELECT coalesce(sum(bytes), 0) FROM chunks WHERE node IN ({})",
            [bytes.fromhex(node.id) for node in present],
        )
    )
    sizes = ByteCounts(logical, stored)
    return Status(nodes, str(code), buckets, objects, blocks, sizes, _findings(present, blocks), _notes(present, code))


def _count_blocks(context: Context, absent: list[bytes]) -> BlockCounts:
    missing: Counter[tuple[bytes, int]] = Counter(
        context.rows_in(
            """SELECT block, m FROM chunks JOIN blocks ON blocks.id = block
            WHERE NOT chunks.condemned AND NOT blocks.condemned AND node IN ({})""",
            absent,
        )
    )
    lost = sum(count > m for (_, m), count in missing.items())
    (total,) = context.row("SELECT count(*) FROM blocks WHERE NOT condemned")
    return BlockCounts(total, len(missing) - lost, lost)


def _findings(nodes: list[NodeInfo], blocks: BlockCounts) -> list[str]:
    findings = []
    if blocks.lost:
        findings.append(f"blocks that cannot be read: {blocks.lost:,}; bring back the nodes that are not up")
    if blocks.degraded:
        findings.append(f"blocks that lack a chunk: {blocks.degraded:,}; they are readable, with less redundancy")
    for node in nodes:
        if node.state == "down":
            findings.append(f"node {node.id[:8]} ({node.path}) is down; check its process and its disk")
        elif node.free_bytes < node.total_bytes * (1 - _NEARLY_FULL):
            findings.append(f"node {node.id[:8]} ({node.path}) is nearly full; free some space or add a node")
    return findings


def _notes(nodes: list[NodeInfo], code: Code) -> list[str]:
    notes = []
    if not code.m:
        notes.append(f"the code {code} gives no redundancy: the data is as safe as its one disk")
    for count in Counter((node.host, node.device) for node in nodes).values():
        if count > 1:
            notes.append(f"{count} nodes share one disk, and would be lost together with it")
    return notes
