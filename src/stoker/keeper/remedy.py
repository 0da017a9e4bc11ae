"""What to do about a block, given where the nodes stand. No I/O."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from stoker.catalog.blocks import places
from stoker.catalog.keeper_messages import Place
from stoker.catalog.messages import NodeInfo
from stoker.catalog.placement import vacancies
from stoker.format.layout import Code, Layout, fitting_k

_chance = random.SystemRandom()


@dataclass(frozen=True)
class Remedy:
    """Store a block as k + m chunks: keep some that it has, and send the others to these nodes, spares last."""

    k: int
    m: int
    nodes: list[bytes]
    kept: dict[int, Place] = field(default_factory=dict)


def encode_anew(length: int, code: Code, nodes: Sequence[NodeInfo]) -> Remedy | None:
    """As a writer would: narrow k if there are too few domains, but never m."""
    willing = vacancies(nodes, (), _chance)
    if len(willing) <= code.m:
        return None
    return Remedy(fitting_k(length, min(code.k, len(willing) - code.m)), code.m, willing)


def mend(layout: Layout, holes: Collection[int], nodes: Sequence[NodeInfo], *, may_narrow: bool) -> Remedy | None:
    """Fill the holes; with no room for that, narrow the code; with no room for that, fill those that can be."""

    def fill(chosen: Collection[int]) -> Remedy:
        kept = {index: place for index, place in enumerate(places(layout)) if index not in chosen}
        return Remedy(layout.k, layout.m, vacancies(nodes, {node for node, _ in kept.values()}, _chance), kept)

    if len((whole := fill(holes)).nodes) >= len(holes):
        return whole
    if may_narrow and (narrower := encode_anew(layout.length, Code(layout.k, layout.m), nodes)):
        return narrower
    return next((one for hole in holes if (one := fill([hole])).nodes), None)


def reshape(layout: Layout, code: Code, nodes: Sequence[NodeInfo]) -> Remedy | None:
    """Toward the bucket's code, if that gains parity or saves space."""
    if layout.m >= code.m and layout.k >= fitting_k(layout.length, code.k):
        return None
    better = encode_anew(layout.length, Code(code.k, max(code.m, layout.m)), nodes)
    return better if better and (better.m, better.k) > (layout.m, layout.k) else None
