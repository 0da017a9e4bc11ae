"""A dataset in a store, pinned as it was when it was opened."""

from collections.abc import Sequence

from stoker.client.store import Store, connect, view_of
from stoker.client.urls import Url
from stoker.client.view import View
from stoker.datasets.braces import expand, fixed_start
from stoker.datasets.formats.base import Sample
from stoker.datasets.formats.choose import Options, open_format
from stoker.datasets.index import Index
from stoker.errors import InvalidInput, NotFound


def _pinned_prefix(key: str) -> str:
    """Enough for all that the key may name, which for Megatron's .bin includes the .idx beside it."""
    start = fixed_start(key)
    return start[:-3] if start.lower().endswith(".bin") else start


def _index(view: View, url: Url) -> Index:
    """What is under the URL; or else the object that it names; or else those that its braces do."""
    if len(index := Index(url.folder, view.list(url.folder))) or not url.key:
        return index
    if view.exists(url.key):
        keys, start = {url.key}, url.key
    else:
        keys, start = set(expand(url.key)), fixed_start(url.key)
        if start == url.key:
            return index
    keys |= set(filter(view.exists, [key[:-3] + "idx" for key in keys if key.lower().endswith(".bin")]))
    return Index(start[: start.rfind("/") + 1], view._stat_many(sorted(keys)))


class Samples:
    def __init__(self, url: str, options: Options, store: Store | None) -> None:
        parsed = Url.parse(url)
        self._view = view = view_of(store or connect(), parsed).pin(_pinned_prefix(parsed.key))
        try:
            if not len(index := _index(view, parsed)):
                raise NotFound(f"there is no data at {url}; check the URL, or load some with `stoker cp -r`")
            self._format = open_format(view, index, options)
        except BaseException:
            view.close()
            raise
        self.litter = index.litter + self._format.unused
        self.classes: list[str] = getattr(self._format, "classes", [])
        self.identity = f"{self._format.identity}/{index.digest}"

    def __len__(self) -> int:
        return len(self._format)

    def read(self, numbers: Sequence[int]) -> list[Sample]:
        count = len(self)
        for number in numbers:
            if isinstance(number, slice):
                raise InvalidInput("a dataset takes one index at a time; use torch.utils.data.Subset for a part")
            if not -count <= number < count:
                raise IndexError(f"there is no sample {number} among {count:,}")
        return self._format.read([int(number) % count for number in numbers])

    def close(self) -> None:
        self._view.close()
