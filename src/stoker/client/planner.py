"""Gets plans from the catalog, and keeps those that cannot go stale.

The cache is keyed by what never changes: a key under a snapshot or pin, or a version. Its extents and
layouts are only hints, so a reader that misses asks for the version again.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import cast

from stoker.catalog.messages import MAX_BATCH_KEYS, GetPlanPage, GetPlans, Plans
from stoker.client.access import Access
from stoker.client.process import ProcessLocal
from stoker.errors import MessageTooLarge, NotFound, Unavailable
from stoker.format.layout import Layout
from stoker.format.plan import PLAN_PAGE_BYTES, Plan, check_plans

Planned = tuple[Plan, dict[bytes, Layout]]

_CACHE_BYTES = 128 * 2**20
_PLAN_BYTES, _EXTENT_BYTES, _LAYOUT_BYTES = 500, 150, 1000  # roughly, as Python objects


class VersionGone(NotFound):
    """The version was replaced or deleted, and collected, after it was planned."""


def own_layouts(planned: Planned) -> dict[bytes, Layout]:
    plan, layouts = planned
    return {block: layouts[block] for extent in plan.extents if (block := getattr(extent, "block", b"")) in layouts}


class PlanCache:
    """Two generations. What has not been used by the time the young one fills up is dropped with the old."""

    def __init__(self) -> None:
        self._young: dict[Hashable, Planned] = {}
        self._old: dict[Hashable, Planned] = {}
        self._young_bytes = 0

    def get(self, name: Hashable) -> Planned | None:
        if planned := self._young.get(name):
            return planned
        if planned := self._old.pop(name, None):
            self.add([(name, planned[0])], own_layouts(planned))
        return planned

    def add(self, plans: Iterable[tuple[Hashable, Plan]], layouts: dict[bytes, Layout]) -> None:
        if self._young_bytes > _CACHE_BYTES // 2:
            self._old, self._young, self._young_bytes = self._young, {}, 0
        self._young_bytes += len(layouts) * _LAYOUT_BYTES
        for name, plan in plans:
            self._young[name] = plan, layouts
            self._young_bytes += _PLAN_BYTES + len(plan.extents) * _EXTENT_BYTES


_cache: ProcessLocal[PlanCache] = ProcessLocal()


class Planner:
    """Plans reads of a bucket as it is now, or as it was at a hold."""

    def __init__(self, access: Access, hold: bytes | None) -> None:
        self.access = access
        self._hold = hold
        self._cache = _cache.get(PlanCache)

    def plan(self, keys: Sequence[str], stop: int | None = None) -> list[Planned]:
        """For each key, a plan that covers its first page, or at least as far into it as `stop`."""
        hold = self._hold
        if hold is None:
            return self.fetch(keys, PLAN_PAGE_BYTES if stop is None else min(stop, PLAN_PAGE_BYTES))
        cached = [self._cache.get((hold, key)) for key in keys]
        missing = list({key: None for key, planned in zip(keys, cached, strict=True) if not planned})
        if not missing:
            return cast(list[Planned], cached)
        fetched = dict(zip(missing, self.fetch(missing, cached=True), strict=True))
        return [planned or fetched[key] for key, planned in zip(keys, cached, strict=True)]

    def page(self, key: str, version: bytes, page: int, *, fresh: bool = False) -> Planned:
        # Only this handle's own right to the bucket got it the version, so sharing these grants nothing.
        if not fresh and (planned := self._cache.get((version, page))):
            return planned
        reply = self._ask(GetPlanPage(version, page), 1)
        (plan,) = reply.plans
        if plan is None:
            raise VersionGone(f"{key!r} was replaced or deleted while it was being read; open it again")
        names: list[Hashable] = [(version, page), (self._hold, key)] if self._hold and not page else [(version, page)]
        self._cache.add([(name, plan) for name in names], reply.layouts)
        return plan, reply.layouts

    def fetch(self, keys: Sequence[str], stop: int = PLAN_PAGE_BYTES, *, cached: bool = False) -> list[Planned]:
        """Ask the catalog, whatever this process has. With `cached` the host's cache will do, and they are kept."""
        found = self.find(keys, stop, cached=cached)
        if None in found:
            raise no_such_object(self.access, keys[found.index(None)])
        return cast(list[Planned], found)

    def find(self, keys: Sequence[str], stop: int = PLAN_PAGE_BYTES, *, cached: bool = False) -> list[Planned | None]:
        """Like `fetch`, with None for a key that does not exist."""
        found: list[Planned | None] = []
        batch_keys = MAX_BATCH_KEYS
        while batch := list(keys[len(found) : len(found) + batch_keys]):
            try:
                reply = self._ask(GetPlans(batch, self._hold, stop), len(batch), cached)
            except MessageTooLarge:  # the objects are large, or in many pieces
                if not (batch_keys := len(batch) // 2):
                    raise
                continue
            if cached:
                pairs = zip(batch, reply.plans, strict=True)
                self._cache.add([((self._hold, key), plan) for key, plan in pairs if plan], reply.layouts)
            found += [(plan, reply.layouts) if plan else None for plan in reply.plans]
        return found

    def _ask(self, request: GetPlans | GetPlanPage, count: int, cached: bool = False) -> Plans:
        answer = self.access.session.cache.call(self.access, request) if cached else None
        reply = (answer and answer[0]) or self.access.call(request)
        if len(reply.plans) != count:
            raise Unavailable("the catalog's reply does not fit the request; run one release on both sides")
        check_plans(reply.plans, reply.layouts)
        return reply


def no_such_object(access: Access, key: str) -> NotFound:
    return NotFound(f"there is no object {key!r} in the bucket {access.name!r}; check the key")
