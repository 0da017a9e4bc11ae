"""Lists origins on behalf of read-only keys, which may not record what they see there."""

import threading
from contextlib import suppress

from stoker.catalog.origin_messages import ListWanted
from stoker.client.origin_names import Names
from stoker.errors import StokerError
from stoker.keeper.site import Site

_THREADS = 16


class Refresher:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._running: set[tuple[bytes, str, str]] = set()

    def step(self) -> None:
        """Each has a thread, so that a long listing or a slow origin holds up no other."""
        for wanted in self._site.call(ListWanted()):
            if wanted not in self._running and len(self._running) < _THREADS:
                self._running.add(wanted)
                threading.Thread(target=self._refresh, args=wanted, name="refresh", daemon=True).start()

    def _refresh(self, bucket: bytes, prefix: str, delimiter: str) -> None:
        try:
            with suppress(StokerError):  # those who wait are told
                access = self._site.leases(bucket).access
                access.token.refresh()  # the bucket may have been given its origin since it was opened
                access.attached(Names).refresh(prefix, delimiter)
        finally:
            self._running.discard((bucket, prefix, delimiter))
