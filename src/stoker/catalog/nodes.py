"""The nodes that make up the store, and whether they are up."""

import os

from msgspec.structs import astuple

from stoker.catalog.context import Context
from stoker.catalog.messages import Heartbeat, ListNodes, NodeInfo

HEARTBEAT_SECONDS = 2
_DOWN_SECONDS = 3 * HEARTBEAT_SECONDS


def heartbeat(context: Context, request: Heartbeat) -> None:
    context.run("DELETE FROM nodes WHERE id = ?", request.node)
    context.run("UPDATE nodes SET gone = TRUE WHERE host = ? AND path = ?", request.host, request.path)
    context.run("INSERT INTO nodes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, FALSE)", *astuple(request), context.now)


def all_nodes(context: Context) -> list[NodeInfo]:
    nodes = []
    embedded = context.embedded_nodes
    for id, seen, gone, address, pid, *rest in context.rows(
        """SELECT id, seen, gone, address, pid, host, path, device, free_bytes, total_bytes FROM nodes
        ORDER BY host, length(path), path, seen"""
    ):
        up = context.now - seen < _DOWN_SECONDS
        if embedded is not None:
            up, address, pid = id in embedded, embedded_address(id), os.getpid()
        nodes.append(NodeInfo(id.hex(), "gone" if gone else "up" if up else "down", address, 0 if gone else pid, *rest))
    return nodes


def embedded_address(node: bytes) -> str:
    return f"embedded:{node.hex()[:8]}"


def list_nodes(context: Context, request: ListNodes) -> list[NodeInfo]:
    return all_nodes(context)
