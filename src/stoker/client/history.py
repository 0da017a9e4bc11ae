"""Going back: what differs between two moments of a bucket, and making one like another. Only origins' bytes move."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from stoker.catalog.messages import MAX_BATCH_KEYS, ListVersions
from stoker.client.access import Access
from stoker.client.connection import Channel
from stoker.client.fills import OriginChanged, fill_extents
from stoker.client.view import View
from stoker.errors import StokerError
from stoker.format.extents import OriginExtent
from stoker.format.layout import CHUNK_BYTES
from stoker.format.limits import MAX_MESSAGE_BYTES, check_key
from stoker.format.plan import PLAN_PAGE_BYTES, SMALL_BYTES, ObjectInfo, VersionInfo

# These keep a commit well inside its limits, and the catalog's write lock to a few seconds.
COMMIT_OBJECTS = 50_000
_COMMIT_EXTENTS = 100_000
_FETCHED_OBJECTS = 128


class Change(Struct, frozen=True):
    """How one key differs. It is None on the side where the key does not exist."""

    key: str
    before: ObjectInfo | None
    after: ObjectInfo | None

    @property
    def kind(self) -> Literal["added", "deleted", "modified"]:
        return "added" if self.before is None else "deleted" if self.after is None else "modified"


def looks_same(change: Change) -> bool:
    a, b = change.before, change.after
    if not (a and b and (a.size, a.metadata) == (b.size, b.metadata)):
        return False
    return a.validator == b.validator if None in (a.crc32c, b.crc32c) else a.crc32c == b.crc32c


def changed_versions(before: View, after: View, prefix: str) -> Iterator[Change]:
    """Every key that is not at the same version in both, in order. (Code points sort as their UTF-8 does.)"""
    merged = heapq.merge(
        ((info.key, 0, info) for info in before.list(prefix)), ((info.key, 1, info) for info in after.list(prefix))
    )
    for key, entries in itertools.groupby(merged, lambda entry: entry[0]):
        sides = {side: info for _, side, info in entries}
        if len(sides) == 1 or sides[0].version != sides[1].version:
            yield Change(key, sides.get(0), sides.get(1))


def changed_bytes(before: View, after: View, prefix: str) -> Iterator[Change]:
    """Leaves out copies, known by their extents. Equal checksums alone are too weak to skip a restore on."""
    changes = changed_versions(before, after, prefix)
    while batch := list(itertools.islice(changes, MAX_BATCH_KEYS)):
        keys = [change.key for change in batch if looks_same(change)]
        pairs = zip(keys, before._planner().plan(keys), after._planner().plan(keys), strict=True)
        copies = {key for key, (a, _), (b, _) in pairs if a.size <= PLAN_PAGE_BYTES and a.extents == b.extents}
        yield from (change for change in batch if change.key not in copies)


def list_versions(access: Callable[[], Access], prefix: str, *, whole_key: bool = False) -> Iterator[VersionInfo]:
    after: tuple[str, int] | None = "", 0
    while after:
        page = access().call(ListVersions(prefix, after, whole_key))
        yield from page.versions
        after = page.next


def deleted_objects(versions: Iterable[VersionInfo]) -> Iterator[VersionInfo]:
    """The last version of each key that has no current one."""
    for _, same_key in itertools.groupby(versions, lambda version: version.key):
        *_, last = same_key
        if last.ended is not None:
            yield last


def _fetched_together(access: Access, changes: Iterable[Change]) -> Iterator[Change]:
    """An origin's small objects are copied by reading them, which one by one would take a round trip each."""
    changes = iter(changes)
    while batch := list(itertools.islice(changes, _FETCHED_OBJECTS)):
        extents = [
            OriginExtent(info.size, info.key, 0, str(info.validator))
            for change in batch
            if (info := change.after) and info.crc32c is None and 0 < info.size <= SMALL_BYTES
        ]
        with suppress(OriginChanged):  # a mirror may have moved the bytes into blocks; if not, the copy will say so
            fill_extents(access, extents)
        yield from batch


def apply_changes(channel: Channel, changes: Iterable[Change], *, if_absent: bool = False) -> int:
    """Give each key its `after`, in one commit unless there are very many. Returns how many keys that was."""
    landed = weight = extents = 0
    draft = channel.draft()
    try:
        for change in _fetched_together(channel.access(), changes):
            check_key(change.key)
            cost = 100 + 8 * len(change.key) + 4 * len(str(change.after and change.after.metadata))  # at most
            if len(draft) == COMMIT_OBJECTS or weight + cost > MAX_MESSAGE_BYTES or extents > _COMMIT_EXTENTS:
                draft.commit()
                landed, weight, extents, draft = landed + len(draft), 0, 0, channel.draft()
            weight += cost
            extents += change.after.size // CHUNK_BYTES if change.after else 0
            if change.after:
                draft.copy(change.after, change.key)
            else:
                draft.delete(change.key)
            if if_absent:
                draft.require({change.key: None})
        if len(draft):
            draft.commit()
    except StokerError as error:
        if landed:
            error.args = (f"{error} (the first {landed:,} changes landed; repeat the call for the rest)",)
        raise
    return landed + len(draft)
