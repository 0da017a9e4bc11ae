"""What a reader of a caching bucket leaves to the background: storing what it fetched, and keeping its claims alive."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial

from stoker.catalog.origin_messages import (
    CLAIM_SECONDS,
    MAX_BATCH_PIECES,
    AddFills,
    DropFills,
    RenewClaims,
    UseFills,
)
from stoker.client.access import Access
from stoker.client.block_writer import write_block
from stoker.client.collection import Collector
from stoker.client.lease import Lease, Leases
from stoker.errors import StokerError
from stoker.format.layout import Layout

_THREADS = 4
_QUEUED_BLOCKS = 8  # bounds the memory of what has been read and not yet stored
_REST_SECONDS = 10  # for which reads go through without filling, once a fill could not be stored
_USES_SECONDS = 5
_COLLECT_SECONDS = 30


class FillBlock:
    """Where a block of fills can be read: in memory until it is stored, then on the nodes, or else nowhere."""

    def __init__(self, id: bytes, layout: Layout | None = None) -> None:
        self.id = id
        self.layout = layout
        self.data: memoryview | None = None
        self.stored: Future[None] | None = None


class FillWriter:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._leases = Leases(access)
        # Its threads are joined when the interpreter exits, so a short command leaves its fills behind.
        self._executor = ThreadPoolExecutor(_THREADS, "stoker-fill")
        self._room = threading.Semaphore(_QUEUED_BLOCKS)
        self._lock = threading.Lock()
        self._running: set[Future[None]] = set()
        self._freeing: Future[None] | None = None
        self._claims: set[bytes] = set()
        self._renewing = False
        self._uses: dict[bytes, int] = {}
        self._uses_due = self._collect_due = self._rests_until = 0.0

    def lease(self) -> Lease | None:
        """None where fills cannot be stored."""
        if self._access.token.grant.writes and time.monotonic() >= self._rests_until:
            try:
                return self._leases.current()
            except StokerError:
                self.rest()
        return None

    def rest(self) -> None:
        self._rests_until = time.monotonic() + _REST_SECONDS
        self._leases.retire()  # it may be what is wrong

    def hold(self, claims: Iterable[bytes]) -> None:
        """Renew claims until they are stored or dropped."""
        with self._lock, suppress(RuntimeError):  # no thread can start while the interpreter exits
            self._claims.update(claims)
            if self._claims and not self._renewing:
                threading.Thread(target=self._renew, name="stoker-claims", daemon=True).start()
                self._renewing = True

    def _renew(self) -> None:
        while True:
            time.sleep(CLAIM_SECONDS / 4)
            with self._lock:
                if not (claims := list(self._claims)[:MAX_BATCH_PIECES]):
                    self._renewing = False
                    return
            with suppress(StokerError):
                self._access.call(RenewClaims(claims), 0)

    def drop(self, blocks: list[bytes]) -> None:
        with self._lock:
            self._claims.difference_update(blocks)
        if blocks and self._access.token.grant.writes:
            with suppress(StokerError):
                self._access.call(DropFills(blocks[:MAX_BATCH_PIECES]), 0)

    def free(self) -> None:
        """Delete what has been evicted, where there is no keeper to. Blocks wait for that before they are stored."""
        if self._access.session.line.endpoint.collects:
            self._freeing = self._submit(partial(delete_condemned, self._access))

    def store(self, lease: Lease, block: FillBlock, crcs: list[tuple[int, int]]) -> None:
        """With the CRC32C of each piece, by where it starts."""
        self._room.acquire()
        block.stored = self._submit(partial(self._store, lease, block, crcs, self._freeing))
        block.stored.add_done_callback(lambda _: self._room.release())

    def _store(self, lease: Lease, block: FillBlock, crcs: list[tuple[int, int]], freeing: Future[None] | None) -> None:
        assert block.data
        try:
            if freeing:
                freeing.result()
            if time.monotonic() >= self._rests_until:
                layout = write_block(lease, block.id, block.data)
                block.layout = layout if self._access.call(AddFills(layout, crcs)) else None
        except StokerError:
            self.rest()
        finally:
            block.data = None
            if block.layout:
                with self._lock:
                    self._claims.discard(block.id)
            else:
                self.drop([block.id])
        if (now := time.monotonic()) >= self._collect_due:  # or, with no keeper, what killed readers left would stay
            self._collect_due = now + _COLLECT_SECONDS
            self._access.share.pay()

    def note(self, uses: dict[bytes, int]) -> None:
        """The catalog hears of reads now and then, or with the next claim."""
        with self._lock:
            for block, size in uses.items():
                self._uses[block] = self._uses.get(block, 0) + size
            if (now := time.monotonic()) < self._uses_due and len(self._uses) < MAX_BATCH_PIECES:
                return
            settings = self._access.token.grant.origin
            self._uses_due = now + min(_USES_SECONDS, (settings and settings.ttl_seconds / 8) or _USES_SECONDS)
        self._submit(self._report)

    def take_uses(self) -> dict[bytes, int]:
        with self._lock:
            return {block: self._uses.pop(block) for block in list(self._uses)[:MAX_BATCH_PIECES]}

    def _report(self) -> None:
        if uses := self.take_uses():
            with suppress(StokerError):
                self._access.call(UseFills(uses), 0)

    def settle(self) -> None:
        """Wait until all that has been fetched so far is stored, and the catalog knows what has been read."""
        with self._lock:
            running = list(self._running)
        wait(running)
        self._report()

    def _submit(self, task: Callable[[], None]) -> Future[None]:
        try:
            future = self._executor.submit(task)
        except RuntimeError:  # the interpreter is exiting
            task()
            future = Future()
            future.set_result(None)
        with self._lock:
            self._running.add(future)
        future.add_done_callback(self._forget)
        return future

    def _forget(self, future: Future[None]) -> None:
        with self._lock:
            self._running.discard(future)


def delete_condemned(access: Access) -> None:
    collector = Collector(access.session, access.nodes)
    with suppress(StokerError):
        while collector.delete():
            pass


def settle(access: Access) -> None:
    for writer in access.attachments(FillWriter):
        writer.settle()
