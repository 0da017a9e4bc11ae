"""Checks the catalog and every chunk, and says what cannot be read. It changes nothing."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from stoker.catalog.keeper_messages import BlockState, CheckCatalog, ListVictims, Victim
from stoker.client.block_reader import read_spans
from stoker.format.checksum import PAGE_BYTES
from stoker.keeper.examine import Verdict
from stoker.keeper.scrub import inspect
from stoker.keeper.site import Site
from stoker.keeper.strays import unknown_chunks

NAMED = 10_000  # of damaged chunks, and of missing versions

_CATALOG_SECONDS = 3600


@dataclass(frozen=True)
class DamagedChunk:
    node: str
    chunk: str
    block: str
    problem: str


@dataclass
class Report:
    blocks: int = 0
    degraded: int = 0  # blocks that can be read, but lack a chunk
    unavailable: int = 0  # that cannot be read until nodes come back
    lost: int = 0  # that cannot be read, even if they do
    lost_fills: int = 0  # that cannot be read, but whose bytes are at an origin
    unreachable: dict[str, str] = field(default_factory=dict)  # why, by node
    damaged: list[DamagedChunk] = field(default_factory=list)
    missing: list[Victim] = field(default_factory=list)
    unknown_chunks: int = 0
    unknown_bytes: int = 0
    catalog: list[str] = field(default_factory=list)

    @property
    def sound(self) -> bool:
        return not (self.degraded or self.unavailable or self.lost or self.catalog)


def fsck(site: Site, *, deep: bool = True) -> Report:
    report = Report()
    site.doing = "checking the catalog"
    report.catalog = site.call(CheckCatalog(), _CATALOG_SECONDS)
    site.settle()
    report.unreachable = {node.hex(): problem for node, problem in site.probe().items()}
    site.doing = "checking chunks"
    missing: dict[str, Victim] = {}
    for state, verdict in _verdicts(site, deep):
        report.blocks += 1
        layout = state.layout
        if state.fills and (verdict.lost or len(verdict.sound) < layout.k):
            report.lost_fills += 1
            continue
        for index, problem in list(verdict.damaged.items())[: NAMED - len(report.damaged)]:
            chunk = DamagedChunk(layout.nodes[index].hex(), layout.chunks[index].hex(), layout.block.hex(), problem)
            report.damaged.append(chunk)
        if verdict.lost:
            report.lost += 1
            if len(missing) < NAMED:
                missing |= {victim.version: victim for victim in _victims(site, state)}
        elif verdict.unreachable and len(verdict.sound) < layout.k:
            report.unavailable += 1
        elif verdict.damaged or verdict.unreachable:
            report.degraded += 1
    report.missing = sorted(missing.values(), key=lambda victim: (victim.bucket, victim.key))[:NAMED]
    site.doing = "searching the nodes"
    # Twice, since a chunk that is collected between a node's listing and the catalog's answer seems unknown.
    if first := {(node, chunk) for node, sizes in unknown_chunks(site) for chunk in sizes}:
        sizes = [size for node, some in unknown_chunks(site) for chunk, size in some.items() if (node, chunk) in first]
        report.unknown_chunks, report.unknown_bytes = len(sizes), sum(sizes)
    report.unreachable = site.unsearched | report.unreachable
    return report


def _verdicts(site: Site, deep: bool) -> Iterator[tuple[BlockState, Verdict]]:
    for page in site.pages():
        while page := [state for state in page if not state.orphaned]:
            checked, page = zip(page, inspect(site, page, deep=deep), strict=True), []
            for state, verdict in checked:
                # A block that was moved or collected while it was being read only seems damaged.
                now = site.state_of(state.layout.block) if verdict.damaged else state
                if now and now.layout == state.layout and not now.orphaned:
                    yield state, verdict
                elif now:
                    page.append(now)


def _victims(site: Site, state: BlockState) -> list[Victim]:
    """The rest of a lost block can often still be read, so only the versions in its bad pages are named."""
    access, layout = site.leases(state.bucket).access, state.layout
    page = memoryview(bytearray(PAGE_BYTES))
    bad = [
        (at, PAGE_BYTES)
        for at in range(0, layout.length, PAGE_BYTES)
        if read_spans(access, [(layout, at, page[: layout.length - at])], verify=True)
    ]
    return site.call(ListVictims(layout.block, bad, NAMED))
