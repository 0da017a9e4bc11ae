"""Having checkpoints hold the versions of the data that their loaders read."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from stoker.checkpoints.places.base import Place
from stoker.checkpoints.places.bucket import BucketPlace
from stoker.client.pin import Pin
from stoker.client.stamped import Version
from stoker.client.urls import SCHEME, Url
from stoker.errors import AccessDenied, NotFound, StokerError

Data = Iterable[tuple[str, str]]  # URLs and versions


class Holding:
    """Only data in the checkpoints' own store can be held."""

    def __init__(self, place: Place) -> None:
        self._place = place if isinstance(place, BucketPlace) else None
        self._pins: dict[tuple[str, Version], Pin] = {}

    def prepare(self, data: Data) -> None:
        """Call before a save returns, since its datasets may be closed at once. Only a new version costs a call."""
        before, self._pins = self._pins, {}
        for url, version in data:
            with suppress(StokerError):  # the save itself will meet that, and report it
                if (name := self._name(url, version)) and name not in self._pins:
                    self._pins[name] = before.pop(name) if name in before else self._pin(*name, None)
        for pin in before.values():
            pin.release()

    @contextmanager
    def until_gone(self, data: Data, owner: str) -> Iterator[list[str]]:
        """Hold the versions for as long as the object that is written meanwhile exists. Gives warnings."""
        warnings = []
        with ExitStack() as stack:
            for name in set(filter(None, (self._name(*each) for each in data))):
                try:
                    stack.callback(self._pin(*name, owner).release)
                except (NotFound, AccessDenied) as error:  # which must not cost a checkpoint
                    warnings.append(f"the checkpoint cannot keep the data in {name[0]!r} as it was read: {error}")
            yield warnings

    def close(self) -> None:
        self.prepare(())

    def _name(self, url: str, version: str) -> tuple[str, Version] | None:
        if not (self._place and url.startswith(SCHEME)):
            return None
        parsed = Version.parse(version)
        return (Url.parse(url).bucket, parsed) if parsed.is_in(self._place.store) else None

    def _pin(self, bucket: str, version: Version, owner: str | None) -> Pin:
        assert self._place
        run = self._place.location
        return version.pin(self._place.store.bucket(bucket), (run.bucket, run.folder + owner) if owner else None)
