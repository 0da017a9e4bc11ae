"""Each object is a sample."""

import unicodedata
from collections.abc import Sequence

from stoker.datasets.formats.base import Fetch, Format, Options, Sample, Summary
from stoker.datasets.storage.base import Storage
from stoker.datasets.storage.objects import Objects
from stoker.errors import InvalidInput
from stoker.format.table import Table, TableWriter


def _class_of(objects: Objects, number: int) -> str:
    folder, slash, _ = objects.name(number).partition("/")
    if not slash:
        raise InvalidInput(
            f"{objects.key(number)!r} is in no folder, so it has no label; move it into one, or out of the data"
        )
    return unicodedata.normalize("NFC", folder)  # macOS spells accents apart, which would sort them differently


class Files(Format):
    @staticmethod
    def scan(storage: Storage, options: Options, table: TableWriter) -> Summary:
        objects = storage.objects
        classes = sorted({_class_of(objects, number) for number in range(len(objects))}) if options.labels else []
        return Summary("files/labels" if classes else "files", len(objects), sum(objects.sizes), classes=classes)

    def __init__(self, storage: Storage, table: Table) -> None:
        super().__init__(storage, table)
        self._labels = {name: label for label, name in enumerate(self.summary.classes)}

    def fetch(self, numbers: Sequence[int]) -> Fetch:
        objects = self._objects

        def finish(contents: list[bytes]) -> list[Sample]:
            samples: list[Sample] = [
                {"__key__": objects.name(number), "data": data} for number, data in zip(numbers, contents, strict=True)
            ]
            if self._labels:
                for number, sample in zip(numbers, samples, strict=True):
                    sample["label"] = self._labels[_class_of(objects, number)]
            return samples

        return Fetch([objects.whole(number) for number in numbers], finish)

    def object_of(self, number: int) -> int:
        return number

    def place(self, number: int) -> str:
        return ""
