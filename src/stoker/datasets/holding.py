"""Having checkpoints hold the versions of the data that their loaders read."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from stoker.client.pin import Pin
from stoker.client.stamped import Version
from stoker.client.store import Store
from stoker.client.urls import SCHEME, Url
from stoker.datasets.state import Source
from stoker.errors import AccessDenied, NotFound, StokerError


class Holding:
    """Only data in the checkpoints' own store can be held."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._pins: dict[tuple[str, Version], Pin] = {}

    def prepare(self, sources: Iterable[Source]) -> None:
        """Call before a save returns, since its datasets may be closed at once. Only a new version costs a call."""
        before, self._pins = self._pins, {}
        for source in sources:
            with suppress(StokerError):  # the save itself will meet that, and report it
                if (name := self._name(source)) and name not in self._pins:
                    self._pins[name] = before.pop(name) if name in before else self._pin(*name, None)
        for pin in before.values():
            pin.release()

    @contextmanager
    def until_gone(self, sources: Iterable[Source], owner: Url) -> Iterator[None]:
        """Hold the versions for as long as the object that is written meanwhile exists."""
        with ExitStack() as stack:
            for name in set(filter(None, map(self._name, sources))):
                try:
                    stack.callback(self._pin(*name, owner).release)
                except (NotFound, AccessDenied) as error:  # which must not cost a checkpoint
                    warnings.warn(f"{owner} cannot keep the data in {name[0]!r} as it was read: {error}", stacklevel=1)
            yield

    def close(self) -> None:
        self.prepare(())

    def _name(self, source: Source) -> tuple[str, Version] | None:
        if not source.url.startswith(SCHEME):
            return None
        version = Version.parse(source.version)
        return (Url.parse(source.url).bucket, version) if version.is_in(self._store) else None

    def _pin(self, bucket: str, version: Version, owner: Url | None) -> Pin:
        return version.pin(self._store.bucket(bucket), (owner.bucket, owner.key) if owner else None)
