"""What a reader does after it has had to rebuild: tells the catalog, and learns where the block is now.

So damage is repaired long before the scrub would find it, and a cached plan does not stay slow after a repair.
It all happens in the background, and a read never depends on it.
"""

import time
from collections.abc import Callable
from functools import partial

from stoker.catalog.messages import MAX_BATCH_KEYS, ReportMisses
from stoker.client.process import this_process
from stoker.format.layout import Layout

_REPORT_SECONDS = 5
_REMEMBERED_BLOCKS = 65_536


class Misses:
    def __init__(self, report: Callable[[ReportMisses], list[Layout]]) -> None:
        self.moved: dict[Layout, Layout] = {}  # by the stale layout, so that it never overrides a newer plan
        self._report = report
        self._pending: dict[Layout, list[bytes]] = {}
        self._due = 0.0

    def note(self, layout: Layout, bad_chunks: list[bytes]) -> None:
        if len(self._pending) < MAX_BATCH_KEYS:
            self._pending[layout] = bad_chunks or self._pending.get(layout, [])
        if (now := time.monotonic()) >= self._due:
            self._due = now + _REPORT_SECONDS
            pending, self._pending = self._pending, {}
            this_process().renewer.start()
            this_process().renewer.later(partial(self._send, pending.copy()))

    def _send(self, missed: dict[Layout, list[bytes]]) -> None:
        blocks = {layout.block: bad for layout, bad in list(missed.items())[:MAX_BATCH_KEYS]}
        current = {layout.block: layout for layout in self._report(ReportMisses(blocks))}
        changes = {old: new for old in missed if (new := current.get(old.block, old)) != old}
        if changes:
            earlier = self.moved if len(self.moved) < _REMEMBERED_BLOCKS else {}
            self.moved = {old: changes.get(new, new) for old, new in earlier.items()} | changes
