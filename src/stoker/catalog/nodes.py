"""The nodes that make up the store, and whether they are up."""

import os

from msgspec.structs import astuple

from stoker.catalog.context import Context
from stoker.catalog.messages import Heartbeat, ListNodes, NodeInfo
from stoker.catalog.traffic import shares
from stoker.format.traffic import Rule

HEARTBEAT_SECONDS = 2
RETURN_SECONDS = 86400  # if a node is away for longer, garbage that it brings back counts as unknown
_DOWN_SECONDS = 3 * HEARTBEAT_SECONDS
_DETAILS = "address, pid, host, path, device, free_bytes, total_bytes, disk"


def heartbeat(context: Context, request: Heartbeat) -> dict[bytes, Rule]:
    record(context, request)
    (up,) = context.row("SELECT count(*) FROM nodes WHERE seen > ? AND NOT gone", context.now - _DOWN_SECONDS)
    return shares(context, up)  # never 0: the sender is one


def record(context: Context, request: Heartbeat) -> None:
    context.run("DELETE FROM nodes WHERE id = ?", request.node)
    context.run("UPDATE nodes SET gone = TRUE WHERE host = ? AND path = ?", request.host, request.path)
    context.run(
        f"INSERT INTO nodes (id, {_DETAILS}, seen, gone) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, FALSE)",
        *astuple(request),
        context.now,
    )


def all_nodes(context: Context) -> list[NodeInfo]:
    embedded = {beat.node: astuple(beat)[1:] for beat in context.embedded_nodes()} if context.embedded_nodes else None
    nodes = []
    for id, seen, gone, *details in context.rows(
        f"SELECT id, seen, gone, {_DETAILS} FROM nodes ORDER BY host, length(path), path, seen"
    ):
        up = context.now - seen < _DOWN_SECONDS if embedded is None else id in embedded
        if embedded is not None:
            details = embedded.get(id) or [embedded_address(id), os.getpid(), *details[2:]]
        address, pid, *rest = details
        nodes.append(NodeInfo(id.hex(), "gone" if gone else "up" if up else "down", address, 0 if gone else pid, *rest))
    return nodes


def embedded_address(node: bytes) -> str:
    return f"embedded:{node.hex()[:8]}"


def list_nodes(context: Context, request: ListNodes) -> list[NodeInfo]:
    return all_nodes(context)
