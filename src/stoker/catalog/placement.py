"""Which nodes a new block goes to. No two of its chunks share a failure domain."""

import random
from collections import defaultdict
from collections.abc import Collection, Sequence

from stoker.catalog.messages import NodeInfo
from stoker.format.layout import Code

_PLACEMENTS = 24
_SPARES = 4


def _domains(nodes: Sequence[NodeInfo]) -> list[list[NodeInfo]]:
    """Hosts, or on a single host its nodes. One that is down still counts: it is expected back."""
    hosts = defaultdict(list)
    for node in nodes:
        if node.state != "gone":
            hosts[node.host].append(node)
    return list(hosts.values()) if len(hosts) > 1 else [[node] for host in hosts.values() for node in host]


def count_domains(nodes: Sequence[NodeInfo]) -> int:
    return len(_domains(nodes))


def code_for(chosen: str | None, nodes: Sequence[NodeInfo]) -> Code:
    return Code.parse(chosen) if chosen else Code.default(count_domains(nodes))


def vacancies(nodes: Sequence[NodeInfo], taken: Collection[bytes], chance: random.Random) -> list[bytes]:
    """One node that takes writes from each domain that has none of the `taken` nodes, in a random order."""
    free = [domain for domain in _domains(nodes) if not any(bytes.fromhex(node.id) in taken for node in domain)]
    chance.shuffle(free)
    willing = ([node for node in domain if (node.state, node.disk) == ("up", "good")] for domain in free)
    return [bytes.fromhex(chance.choice(domain).id) for domain in willing if domain]


def place(nodes: Sequence[NodeInfo], code: Code, chance: random.Random) -> list[list[bytes]]:
    """Lists of nodes for blocks to take in turn. They rotate, so that data and parity spread evenly."""
    domains = _domains(nodes)
    chance.shuffle(domains)
    up = [living for domain in domains if (living := [node for node in domain if node.state == "up"])]
    if len(up) <= code.m:  # too few to write with, so the writer may as well try the silent ones
        up = domains
    width = min(len(up), code.k + code.m + _SPARES)
    step = max(1, len(up) // _PLACEMENTS)
    return [
        [bytes.fromhex(chance.choice(up[(first + i) % len(up)]).id) for i in range(width)]
        for first in range(0, len(up), step)
    ]
