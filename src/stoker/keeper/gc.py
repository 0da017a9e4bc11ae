"""One whole pass of collection: expire, collect, compact, and collect what that left."""

from dataclasses import dataclass, field

from stoker.catalog.keeper_messages import Garbage, GetGarbage, KeptBucket, ListKeptBuckets
from stoker.client.collection import Collector
from stoker.errors import Conflict
from stoker.keeper.compact import compact
from stoker.keeper.expire import expire, expired
from stoker.keeper.site import Site
from stoker.keeper.strays import condemn_unknown

_STEP_VERSIONS = 4096  # holds the catalog's write lock for some tens of milliseconds
_SURVEY_SECONDS = 600


@dataclass
class Swept:
    expired: int = 0  # objects
    versions: int = 0
    compacted: int = 0  # blocks
    bytes: int = 0  # of chunks
    kept: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def living_buckets(site: Site) -> list[KeptBucket]:
    return [bucket for bucket in site.call(ListKeptBuckets()) if bucket.name]


def drain(collector: Collector, grace_seconds: float) -> None:
    more = True
    while more:
        more = collector.condemn(grace_seconds, grace_seconds, _STEP_VERSIONS)
        more |= collector.delete()


def collect(site: Site, grace_seconds: float, *, unknown: bool = False, dry_run: bool = False) -> Swept:
    """With `unknown`, also delete chunks that the catalog has never heard of."""
    before = site.call(GetGarbage(grace_seconds), _SURVEY_SECONDS)
    if before.paused:
        raise Conflict(
            "the catalog was restored from a backup, so nothing is collected; "
            "check it with `stoker fsck`, then run `stoker catalog confirm`"
        )
    if dry_run:
        size = before.bytes + (condemn_unknown(site, dry_run=True) if unknown else 0)
        old = sum(1 for bucket in living_buckets(site) for _ in expired(site, bucket))
        return Swept(old, before.versions, 0, size, _kept(before))

    collector, swept = site.collector(), Swept()
    site.doing = "collecting"
    swept.expired = sum(expire(site, bucket) for bucket in living_buckets(site))
    drain(collector, grace_seconds)
    site.doing = "searching the nodes"
    collector.sweep_leases()
    if unknown:
        condemn_unknown(site, dry_run=False)
    drain(collector, grace_seconds)
    site.doing = "compacting"
    swept.compacted = sum(compact(site, bucket, grace_seconds) for bucket in living_buckets(site))
    drain(collector, grace_seconds)
    swept.versions, swept.bytes = collector.freed.versions, collector.freed.bytes
    swept.problems = [
        f"node {node[:8]}: {problem}" for node, problem in (site.unsearched | collector.freed.problems).items()
    ]
    swept.kept = _kept(site.call(GetGarbage(grace_seconds), _SURVEY_SECONDS))
    return swept


def _kept(garbage: Garbage) -> dict[str, int]:
    names = "in_grace", "in_history", "in_snapshots", "pinned", "unmirrored", "backup_bytes", "waiting_bytes"
    return {name: getattr(garbage, name) for name in names}
