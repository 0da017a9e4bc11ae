"""One pass of a mirror: the catalog says what is next, and this moves the bytes."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TypeVar

from stoker.catalog import mirror_messages as messages
from stoker.catalog.mirror_messages import AdvanceMirror, Item, LeaveMirror, Outcome, RenewMirror, Rescue
from stoker.client.access import Access
from stoker.client.fills import OriginChanged
from stoker.client.object_reader import Read, read_objects
from stoker.client.origins import Entry, Origin, open_origin
from stoker.client.planner import Planner, VersionGone
from stoker.client.upload import Upload
from stoker.errors import AccessDenied, Conflict, Corrupt, InvalidInput, StokerError
from stoker.format.checksum import crc32c
from stoker.format.ids import new_id

T = TypeVar("T")

_CHUNK_BYTES = 8 * 2**20
_SMALL_AT_ONCE, _LARGE_AT_ONCE = 32, 2  # a cloud origin holds 320 MiB of each large object
_SMALL_BYTES = 4 * 2**20
_WAIT_SECONDS = 0.2


class _TurnLost(Exception):
    """Another mirror has taken over, since this one was silent for too long."""


def _found(origin: Origin, keys: list[str]) -> Sequence[Entry | None]:
    """An origin that answers for an ordinary key has nothing under one that it refuses even to look for."""
    try:
        return origin.stat(keys)
    except InvalidInput:
        origin.stat([".stoker-nothing"])
        return [None] if len(keys) == 1 else [_found(origin, [key])[0] for key in keys]


class Mirror:
    def __init__(self, access: Access, new_upload: Callable[[], Upload]) -> None:
        self._access, self._new_upload = access, new_upload
        self._turn = new_id()
        self._renewed = -float("inf")  # when the catalog was last asked, and said that the turn is ours
        self._stopping = False
        self._sent: list[Outcome] = []
        self._lost: list[bytes] = []
        self._counting = threading.Lock()
        self.objects = self.bytes = 0  # copied so far

    def run(self, *, wait: bool) -> int:
        """Copy what has been committed so far. Without `wait`, leave it to another mirror that is at it already."""
        request = AdvanceMirror(self._turn, watch_all=wait)
        with self._taking_turn():
            while True:
                asked, work = time.time(), self._access.call(request)
                self._sent = []
                request = AdvanceMirror(self._turn, work.through, lost=self._lost)
                if not (work.watch or work.rescue or work.send):
                    if not (work.busy and wait):
                        break
                    time.sleep(_WAIT_SECONDS)
                    continue
                self._renewed = asked
                with suppress(_TurnLost):
                    request.watched = self._watch(work.watch)
                    self._each(self._rescue, work.rescue)
                    self._each(self._send, work.send)
                request.sent = self._sent
        self._access.share.pay(self.objects, self.bytes)  # what is at the origin may be evicted
        return self.objects

    @contextmanager
    def _taking_turn(self) -> Iterator[None]:
        def renew() -> None:
            while not ended.wait(messages.TURN_SECONDS / 4):
                with suppress(StokerError):
                    self._renew()

        ended = threading.Event()
        threading.Thread(target=renew, name="stoker-mirror-turn", daemon=True).start()
        try:
            yield
        except BaseException as error:
            failure = str(error)[:4096] if isinstance(error, Exception) else None
            with suppress(StokerError):  # the turn then lapses
                self._access.call(LeaveMirror(self._turn, self._sent, failure), _WAIT_SECONDS)
            raise
        finally:
            ended.set()

    def _renew(self) -> bool:
        asked = time.time()  # a clock that runs on while a laptop sleeps
        kept = self._access.call(RenewMirror(self._turn))
        self._renewed = asked if kept else -float("inf")
        return kept

    def _has_turn(self) -> bool:
        return 0 <= time.time() - self._renewed < messages.TURN_SECONDS / 2 or self._renew()

    def _check_turn(self) -> None:
        if self._stopping or not self._has_turn():
            raise _TurnLost

    def _each(self, work: Callable[[Origin, Item], None], items: list[Item]) -> None:
        """None starts after a failure, and none is still running when this ends."""
        if not items:
            return
        errors: list[Exception] = []

        def attempt(item: Item) -> None:
            try:
                if not errors:
                    self._check_turn()
                    work(origin, item)
            except Exception as error:
                errors.append(error)

        origin = self._origin()
        with ThreadPoolExecutor(_SMALL_AT_ONCE) as small, ThreadPoolExecutor(_LARGE_AT_ONCE) as large:
            try:
                for future in [(large if (i.size or 0) > _SMALL_BYTES else small).submit(attempt, i) for i in items]:
                    future.result()
            except BaseException:
                self._stopping = True
                raise
        if errors:
            raise errors[0]

    def _origin(self) -> Origin:
        if not self._access.token.grant.origin:
            self._access.token.refresh()  # it has been given one since it was opened
        settings = self._access.token.grant.origin
        assert settings
        return open_origin(settings.url, settings.mounted)

    def _watch(self, items: list[Item]) -> dict[bytes, bool]:
        entries = _found(self._origin(), [item.key for item in items]) if items else []
        return {
            item.version: entry.validator == item.validator or entry.modified > item.doubted_until
            if entry
            else item.validator is None
            for item, entry in zip(items, entries, strict=True)
        }

    def _send(self, origin: Origin, item: Item) -> None:
        try:
            if item.size is None:
                origin.delete([item.key])
            validator = None if item.size is None else origin.write(item.key, self._chunks(item)).validator
        except (AccessDenied, Conflict, Corrupt, InvalidInput) as error:
            (entry,) = _found(origin, [item.key])  # which raises if the fault is not this object's
            if item.size is None and entry is None:
                self._sent.append(Outcome(item.version))
            elif item.size is None or isinstance(error, AccessDenied):
                remedy = "turning mirroring off and on drops the deletes and replaced versions that are waiting"
                raise type(error)(f"{item.key!r:.200} holds up the mirror: {error} ({remedy})") from error
            elif item.replaced:
                self._sent.append(Outcome(item.version, passed_over=True))
            else:
                raise type(error)(
                    f"{item.key!r:.200} holds up the mirror until it is deleted or replaced: {error}"
                ) from error
        else:
            self._sent.append(Outcome(item.version, validator))
            with self._counting:
                self.objects, self.bytes = self.objects + 1, self.bytes + (item.size or 0)

    def _rescue(self, origin: Origin, item: Item) -> None:
        upload = self._new_upload()
        try:
            with upload.open("rescued") as file:
                for chunk in self._chunks(item):
                    file.write(chunk)
                part = file.commit()
            self._access.call(Rescue(item.version, bytes.fromhex(part.version)))
        except (OriginChanged, VersionGone):
            self._lost.append(item.version)
        finally:
            with suppress(StokerError):  # it then ends with its lease
                upload.abort()

    def _chunks(self, item: Item) -> Iterator[memoryview]:
        """An object appears only after its last chunk, so a mirror that has lost its turn is stopped in time."""
        planner, crc = Planner(self._access, None), 0
        planned = planner.page(item.key, item.version, 0, fresh=True)
        plan = planned[0]
        for start in range(0, plan.size, _CHUNK_BYTES):
            chunk = memoryview(bytearray(min(_CHUNK_BYTES, plan.size - start)))
            read_objects(planner, [Read(item.key, planned, start, chunk)])
            crc = crc32c(chunk, crc)
            yield chunk
            self._check_turn()
        if plan.crc32c not in (None, crc):
            raise Corrupt(f"{item.key!r} does not match its checksum in the catalog; write it again")
