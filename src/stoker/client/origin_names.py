"""Keeps what a caching bucket has recorded in step with its origin: key by key, or a prefix at a time.

An origin that is away stops nothing that can be answered from the record. The rest raises, and never seems absent.
"""

import hashlib
import itertools
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from stoker.catalog import origin_messages as messages
from stoker.catalog.messages import MAX_BATCH_KEYS
from stoker.client.access import Access
from stoker.client.origins import Entry, Origin, open_origin
from stoker.client.planner import Planned, Planner, no_such_object
from stoker.client.retry import Deadline
from stoker.errors import AccessDenied, Failure, NoSpace, NotFound, StokerError, Unavailable
from stoker.format.extents import OriginExtent
from stoker.format.ids import ID_BYTES, new_id
from stoker.format.limits import MAX_KEY_BYTES
from stoker.format.plan import ObjectInfo, Plan

FIRST_PAGE = "\0first page"  # as a delimiter: only the first keys under the prefix are wanted

_PAGE_KEYS = 1000  # as in a cloud's listing, so that recording a page does not wait for the next
_AWAY_SECONDS = 30  # for which an origin that has failed is not asked about what is recorded
_REMEMBERED_KEYS = 65_536
_LAST_CHARACTER = "\U0010ffff"

Unrecorded = dict[str, Entry | None]  # what the origin has, where the catalog says otherwise and could not be told


class Names:
    def __init__(self, access: Access) -> None:
        assert access.token.grant.origin
        self._url, self._mounted = access.token.grant.origin.url, access.token.grant.origin.mounted
        self._access = access
        self._fresh: dict[str, float] = {}  # until when the catalog need not be asked about a key
        self._away_until, self._why_away = 0.0, ""
        self._unlisted: dict[str, StokerError] = {}  # prefixes whose last listing failed, and why

    @cached_property
    def origin(self) -> Origin:
        """Opened only when it is needed: a host that lacks its library can still read what is pinned and cached."""
        return open_origin(self._url, self._mounted)

    def agrees(self, recorded: Mapping[str, str | None]) -> bool:
        """Whether these validators, as the catalog has just given them, may be used. None is a local write."""
        now = time.monotonic()
        doubted = {key: tag for key, tag in recorded.items() if tag is not None and self._fresh.get(key, 0) <= now}
        if not doubted or now < self._away_until:
            return True
        if (settings := self._access.token.grant.origin) and settings.max_stale_seconds:
            return False
        return all((entry and entry.validator) == doubted[key] for key, entry in self._stat(doubted).items())

    def look_up(self, keys: Sequence[str], *, force: bool = False, to_write: bool = False) -> Unrecorded:
        """Bring the record of those keys that are unknown or stale up to date.

        While the origin is away, a write's conditions go by the last listing, so that a run can still save.
        """
        unrecorded: Unrecorded = {}
        for at in range(0, len(keys), MAX_BATCH_KEYS):
            unrecorded |= self._look_up(list(keys[at : at + MAX_BATCH_KEYS]), force, to_write)
        return unrecorded

    def _look_up(self, keys: list[str], force: bool, to_write: bool) -> Unrecorded:
        access, started = self._access, time.monotonic()
        doubts = access.call(messages.GetDoubts(keys, force))
        max_stale_seconds = settings.max_stale_seconds if (settings := access.token.grant.origin) else 0
        answers = self._stat(doubts.stale, known=to_write and doubts.all_seen)
        changed = {key: entry for key, entry in answers.items() if (entry and entry.validator) != doubts.stale[key]}
        if news := answers if max_stale_seconds else changed:
            found = [(e.key, e.size, e.validator, e.modified) for e in news.values() if e]
            with suppress(AccessDenied, NoSpace):
                access.call(messages.RecordKeys(doubts.now, found, [key for key in news if not news[key]]))
                changed = {}
        if max_stale_seconds:
            if len(self._fresh) > _REMEMBERED_KEYS:
                self._fresh = {}
            for key in keys:
                seconds = max_stale_seconds if key in answers else 0 if key in doubts.stale else doubts.fresh_seconds
                self._fresh[key] = 0 if key in changed else started + seconds
        return changed

    def _stat(self, recorded: Mapping[str, str | None], *, known: bool = False) -> dict[str, Entry | None]:
        """Nothing, if the origin is away and all the keys are recorded."""
        all_known = known or None not in recorded.values()
        if not recorded or (all_known and time.monotonic() < self._away_until):
            return {}
        try:
            answers = dict(zip(recorded, self.origin.stat(list(recorded)), strict=True))
        except StokerError as error:
            self._do_without(error, all_known)
            return {}
        self._away_until = 0
        return answers

    def _do_without(self, error: StokerError, known: bool) -> None:
        if not known:
            # A cloud bucket that is missing must not pass for an object that is.
            raise Unavailable(str(error)) if isinstance(error, NotFound) else error
        self._away_until, self._why_away = time.monotonic() + _AWAY_SECONDS, str(error)
        warnings.warn(f"{self._access.name!r} goes by what it last knew of its origin: {error}", stacklevel=1)

    def refresh(self, prefix: str, delimiter: str = "") -> None:
        """Bring the record of a prefix up to date, or wait for whoever is doing so."""
        try:
            failure = self._refresh(messages.BeginRefresh(new_id(), prefix, delimiter, None))
        except NoSpace as error:  # a full disk is just when people need to copy their data off it
            request = messages.BeginRefresh(new_id(), prefix, delimiter, None, looking=True)
            self._do_without(failure := error, self._access.call(request).known)
        if failure:
            self._unlisted[prefix] = failure
        else:
            self._unlisted.pop(prefix, None)

    def require_listed(self, prefix: str) -> None:
        """For a caller who is about to conclude something from what the last refresh of a prefix did not find."""
        if failure := self._unlisted.get(prefix):
            self._away_until = 0
            raise Unavailable(f"cannot tell what {self._url} has under {prefix!r}: {failure}")

    def _refresh(self, request: messages.BeginRefresh) -> StokerError | None:
        """Returns why it has to go by the record, if it does."""
        access = self._access
        keeper, waiting = Deadline(access.session.timeout_seconds), None
        while (turn := access.call(request)).state != "fresh":
            request.asked = request.asked or turn.now
            if turn.state == "yours":
                return self._take_turn(request, turn)
            if turn.failure:
                self._do_without(error := turn.failure.error(), turn.known)
                return error
            if turn.state == "taken":  # the turn lapses by itself unless its holder gets on
                keeper, waiting = Deadline(access.session.timeout_seconds), waiting or Deadline(float("inf"))
                waiting.pause()
            elif not keeper.pause():
                problem = f"no keeper has listed {self._url} for this read-only key; start one, or use another key"
                self._do_without(error := Unavailable(problem), turn.known)
                return error
        return None

    def _take_turn(self, request: messages.BeginRefresh, turn: messages.Turn) -> StokerError | None:
        access = self._access
        failure: Failure | None = Failure.of(Unavailable(f"the listing of {self._url} was stopped; try again"))
        try:
            if turn.known and time.monotonic() < self._away_until:
                failure = Failure.of(Unavailable(self._why_away))
                return failure.error()
            for after, through, entries in _ranges(self.origin, request.prefix, request.delimiter):
                found = [(e.key, e.size, e.validator, e.modified) for e in entries]
                while access.call(messages.RecordRange(request.id, request.prefix, turn.now, after, through, found)):
                    pass
            failure, self._away_until = None, 0
        except StokerError as error:
            failure = Failure.of(error)
            self._do_without(error, turn.known)
        finally:
            with suppress(StokerError):
                access.call(messages.EndRefresh(request.id, turn.now, failure), 0)
        return failure.error() if failure else None


def _ranges(origin: Origin, prefix: str, delimiter: str) -> Iterator[tuple[str, str | None, list[Entry]]]:
    """Ranges of keys, each with all that the origin has in it. With a delimiter, most of a long folder is left out."""

    def listing(after: str) -> Iterator[Entry]:
        return (entry for entry in origin.list(prefix, after) if 0 < len(entry.key.encode()) <= MAX_KEY_BYTES)

    after, entries = "", listing("")
    while len(page := list(itertools.islice(entries, _PAGE_KEYS))) == _PAGE_KEYS:
        yield after, (after := page[-1].key), page
        if delimiter == FIRST_PAGE:
            return
        if delimiter and (at := after.find(delimiter, len(prefix))) >= 0:
            past = after[: at + len(delimiter)] + _LAST_CHARACTER
            if after < past and len(past.encode()) <= MAX_KEY_BYTES:
                after, entries = past, listing(past)
    yield after, None, page


def names_of(access: Access) -> Names | None:
    """None unless it is a caching bucket."""
    return access.attached(Names) if access.token.grant.origin else None


def _version_of(entry: Entry) -> bytes:
    return hashlib.blake2b(repr(entry[:3]).encode(), digest_size=ID_BYTES).digest()


def info_of(entry: Entry) -> ObjectInfo:
    return ObjectInfo(entry.key, entry.size, _version_of(entry).hex(), entry.modified, None, {}, entry.validator)


class CheckingPlanner(Planner):
    """Plans reads of a caching bucket as it is now, which takes the origin's word."""

    def __init__(self, access: Access, *, force: bool = False) -> None:
        super().__init__(access, None)
        self._force = force

    def plan(self, keys: Sequence[str], stop: int | None = None) -> list[Planned]:
        names = self.access.attached(Names)
        if not self._force:
            with suppress(NotFound):
                planned = super().plan(keys, stop)
                if names.agrees({key: plan.validator for key, (plan, _) in zip(keys, planned, strict=True)}):
                    return planned
        unrecorded = names.look_up(keys, force=self._force)
        recorded = iter(super().plan([key for key in keys if key not in unrecorded], stop))
        return [self._plan_of(key, unrecorded[key]) if key in unrecorded else next(recorded) for key in keys]

    def _plan_of(self, key: str, entry: Entry | None) -> Planned:
        if entry is None:
            raise no_such_object(self.access, key)
        plan = Plan(_version_of(entry), entry.size, None, 0, [], entry.validator)
        plan.extents.extend([OriginExtent(entry.size, key, 0, entry.validator)] if entry.size else [])
        return plan, {}
