"""A dataset in a store, pinned as it was when it was opened."""

from collections.abc import Sequence

from stoker.client.store import Store, connect, view_of
from stoker.client.urls import Url
from stoker.datasets.formats import Sample, open_format
from stoker.datasets.index import Index
from stoker.errors import InvalidInput, NotFound


class Samples:
    def __init__(self, url: str, format: str | None, seq_len: int | None, dtype: object, store: Store | None) -> None:
        parsed = Url.parse(url)
        self._view = view = view_of(store or connect(), parsed).pin(parsed.key)
        try:
            index = Index(parsed.folder, view.list(parsed.folder))
            if not len(index) and parsed.key and view.exists(parsed.key):
                index = Index(parsed.key[: parsed.key.rfind("/") + 1], [view.stat(parsed.key)])
            if not len(index):
                raise NotFound(f"there is no data at {url}; check the URL, or load some with `stoker cp -r`")
            self._format = open_format(view, index, format, seq_len, dtype)
        except BaseException:
            view.close()
            raise
        self.litter = index.litter + self._format.unused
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
