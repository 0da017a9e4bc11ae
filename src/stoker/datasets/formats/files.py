"""Each object is a sample."""

import unicodedata
from collections.abc import Sequence

from stoker.datasets.formats.base import Sample
from stoker.datasets.index import Index, Storage
from stoker.errors import InvalidInput


class Files:
    unused = 0

    def __init__(self, storage: Storage, index: Index, *, labels: bool) -> None:
        self.identity = "files/labels" if labels else "files"
        self._storage, self._index = storage, index
        self.classes = sorted(set(map(self._class_of, range(len(index))))) if labels else []
        self._labels = {name: label for label, name in enumerate(self.classes)}

    def _class_of(self, number: int) -> str:
        folder, slash, _ = self._index.name(number).partition("/")
        if not slash:
            raise InvalidInput(
                f"{self._index.key(number)!r} is in no folder, so it has no label; move it into one, or out of the data"
            )
        return unicodedata.normalize("NFC", folder)  # macOS spells accents apart, which would sort them differently

    def __len__(self) -> int:
        return len(self._index)

    def read(self, numbers: Sequence[int]) -> list[Sample]:
        contents = self._storage.get_many(map(self._index.key, numbers))
        samples: list[Sample] = [
            {"__key__": self._index.name(number), "data": data} for number, data in zip(numbers, contents, strict=True)
        ]
        if self._labels:
            for number, sample in zip(numbers, samples, strict=True):
                sample["label"] = self._labels[self._class_of(number)]
        return samples
