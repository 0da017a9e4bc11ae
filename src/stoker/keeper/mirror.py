"""Keeps each mirrored bucket's origin up to date, in a thread of its own so that a slow origin delays no other."""

import logging
import threading
import time

from stoker.catalog.mirror_messages import ListMirrorsDue
from stoker.errors import StokerError
from stoker.keeper.site import Site

_log = logging.getLogger(__name__)

_RETRY_SECONDS = 2


class Mirrors:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._running: set[str] = set()
        self._failing: set[str] = set()

    def tick(self) -> None:
        for name in set(self._site.call(ListMirrorsDue())) - self._running:
            self._running.add(name)
            threading.Thread(target=self._run, args=[name], name=f"mirror {name}", daemon=True).start()

    def _run(self, name: str) -> None:
        try:
            self._site.store.bucket(name)._mirror().run(wait=False)
            self._failing.discard(name)
        except Exception as error:  # the catalog has been told, for `stoker status`
            if name not in self._failing:
                _log.warning(f"the keeper cannot mirror {name!r}: {error}", exc_info=not isinstance(error, StokerError))
            self._failing.add(name)
            time.sleep(_RETRY_SECONDS)
        finally:
            self._running.discard(name)
