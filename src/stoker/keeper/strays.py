"""Chunks that are in no layout. A block adopts those that it needs, and unknown ones are otherwise kept.

They are what a restored catalog finds, where blocks have moved since its backup; and what a node brings back,
when its chunks were replaced while it was away.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from stoker.catalog.blocks import places
from stoker.catalog.keeper_messages import BlockState, CondemnStrays, FindStrays, GetBlocks, SwapLayout
from stoker.errors import StokerError
from stoker.format.checksum import crc32c
from stoker.format.ids import new_id
from stoker.format.layout import Layout
from stoker.keeper.examine import Verdict, examine, glance
from stoker.keeper.site import Site
from stoker.node.messages import MAX_BATCH_CHUNKS, ReadHeaders
from stoker.transport.service import Call


@dataclass(frozen=True)
class _Found:
    node: bytes
    chunk: bytes
    k: int
    m: int
    index: int


def unknown_chunks(site: Site, *, condemned: bool = False) -> Iterator[tuple[bytes, dict[bytes, int]]]:
    """Or else the condemned ones. On the nodes that answer: a node, and the sizes of some of them."""
    for node in site.in_state("up").difference(site.probe()):
        try:
            yield from _strays_of(site, node, condemned)
        except StokerError as error:  # one bad disk must not keep the others from being repaired or checked
            site.unsearched[node.hex()] = str(error)


def _strays_of(site: Site, node: bytes, condemned: bool) -> Iterator[tuple[bytes, dict[bytes, int]]]:
    for _, sizes in site.collector().list_chunks([node]):
        strays = site.call(FindStrays(node, list(sizes)))
        unknown = iter(strays.condemned if condemned else strays.unknown)
        while batch := {chunk: sizes[chunk] for chunk in itertools.islice(unknown, MAX_BATCH_CHUNKS)}:
            yield node, batch


def _of_known_blocks(site: Site, node: bytes, chunks: list[bytes]) -> Iterator[tuple[BlockState, _Found]]:
    call = Call("", site.session.token.get(), ReadHeaders(node, chunks))
    site.links.run({node: call}, site.session.timeout_seconds)
    headers = call.result()
    states = {state.layout.block: state for state in site.call(GetBlocks([header.block for header in headers]))}
    for header in headers:
        if (state := states.get(header.block)) and crc32c(header.block_table) == state.layout.table_crc:
            yield state, _Found(node, header.chunk, header.k, header.m, header.index)


def adopt_strays(site: Site) -> int:
    """Rebuild, from the headers of chunks, the layouts of blocks that have moved since the catalog last knew them."""
    adopted = _adopt_from(site, condemned=False)
    # Condemned chunks may be deleted at any moment, unless their block is lost.
    return adopted + _adopt_from(site, condemned=True) if site.store.status().blocks.lost else adopted


def _adopt_from(site: Site, *, condemned: bool) -> int:
    found: dict[bytes, list[_Found]] = defaultdict(list)
    for node, sizes in unknown_chunks(site, condemned=condemned):
        try:
            for state, chunk in _of_known_blocks(site, node, list(sizes)):
                found[state.layout.block].append(chunk)
        except StokerError as error:
            site.unsearched[node.hex()] = str(error)
    return sum(site.each(lambda item: _adopt(site, *item, only_if_lost=condemned), found.items()))


def _spare(verdict: Verdict) -> int:
    """How many chunks the block could lose, if those that cannot be reached are sound."""
    return verdict.layout.m - len(verdict.damaged)


def _adopt(site: Site, block: bytes, found: list[_Found], *, only_if_lost: bool) -> bool:
    if not (state := site.state_of(block)):
        return False
    (now,) = glance(site, state.bucket, [state.layout])
    now.damaged |= dict.fromkeys(state.damaged, "a scrub found it damaged")
    if not now.damaged or (only_if_lost and _spare(now) >= 0):
        return False
    layouts = [_assemble(now, found, *shape) for shape in {(chunk.k, chunk.m) for chunk in found}]
    best = max((examine(site, state.bucket, layout) for layout in layouts), key=_spare)
    # The swap condemns chunks whose good pages may be all that there is, so what replaces them must be enough.
    if len(best.sound) < best.layout.k or _spare(best) <= _spare(now):
        return False
    swap = SwapLayout(state.layout, best.layout, found=True, gaps=tuple(places(best.layout)[i] for i in best.damaged))
    return site.leases(state.bucket).access.call(swap)


def _assemble(now: Verdict, found: list[_Found], k: int, m: int) -> Layout:
    """The fullest layout of that shape. A gap is a chunk that never was, on a node that never was, for repair."""
    old = now.layout
    current = list(enumerate(places(old))) if (old.k, old.m) == (k, m) else []
    newest = sorted(found, key=lambda chunk: chunk.chunk, reverse=True)
    chosen: dict[int, tuple[bytes, bytes]] = {}
    for index, (node, chunk) in [
        *(entry for entry in current if entry[0] in now.sound),
        *((chunk.index, (chunk.node, chunk.chunk)) for chunk in newest if (chunk.k, chunk.m) == (k, m)),
        *current,
        *((index, (new_id(), new_id())) for index in range(k + m)),
    ]:
        if index not in chosen and all(node != other for other, _ in chosen.values()):
            chosen[index] = node, chunk
    nodes, chunks = zip(*(chosen[index] for index in range(k + m)), strict=True)
    return Layout(old.block, old.length, old.table_crc, k, chunks, nodes)


def condemn_unknown(site: Site, *, dry_run: bool) -> int:
    """Give up unknown chunks, but not what is left of a damaged block. Returns their bytes."""
    total = 0
    for node, sizes in unknown_chunks(site):
        for state, chunk in _of_known_blocks(site, node, list(sizes)):
            (verdict,) = glance(site, state.bucket, [state.layout])
            if state.damaged or verdict.damaged or verdict.unreachable:
                del sizes[chunk.chunk]
        if not dry_run:
            site.call(CondemnStrays(node, sizes))
        total += sum(sizes.values())
    return total
