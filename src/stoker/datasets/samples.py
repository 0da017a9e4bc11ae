"""The samples of a dataset at one version."""

import itertools
import os
from collections.abc import Sequence

from stoker.client.origins import CLOUDS
from stoker.client.store import Store, connect
from stoker.client.urls import SCHEME, Url
from stoker.datasets.formats.base import Format, ManyToAnObject, Options, Sample
from stoker.datasets.formats.choose import index_by_name, open_format
from stoker.datasets.lazy import HasLazy, lazy
from stoker.datasets.storage.base import Storage
from stoker.datasets.storage.bucket import BucketStorage
from stoker.datasets.storage.cloud import CloudStorage
from stoker.datasets.storage.folder import FolderStorage
from stoker.errors import InvalidInput


def open_storage(url: str | os.PathLike[str], store: Store | None, version: str | None = None) -> Storage:
    if not (isinstance(url, str | os.PathLike) and (text := os.fsdecode(url))) or "\0" in text:
        raise InvalidInput(f"{url!r:.80} is neither a URL nor a path; give one of them")
    if text.startswith(SCHEME):
        return BucketStorage(store or connect(), Url.parse(text), version)
    if text.startswith(CLOUDS):
        return CloudStorage(text, version)
    if "://" in (path := text.removeprefix("file://")) and not os.path.exists(path):
        raise InvalidInput(f"this release cannot read {text!r}; give a stoker://, s3://, az:// or gs:// URL, or a path")
    return FolderStorage(path, version)


class Samples(HasLazy):
    def __init__(self, storage: Storage, options: Options) -> None:
        self.storage = storage
        self.options = options
        try:
            self.summary = self.format.summary
        except BaseException:
            storage.close()
            raise
        self.litter = storage.objects.litter + self.summary.unused
        self.identity = f"{self.summary.identity}/{storage.objects.digest}"

    @lazy
    def format(self) -> Format:
        return open_format(self.storage, self.options)

    def __len__(self) -> int:
        return self.summary.samples

    def read(self, numbers: Sequence[int]) -> list[Sample]:
        pieces, finish = self.format.fetch(numbers)
        self.storage.watch(pieces)
        return finish(self.storage.read(pieces))

    def publish(self) -> None:
        """Store the index where other hosts find it, if opening the data has not done that."""
        if isinstance(self.storage, CloudStorage):
            self.storage.publish(index_by_name(self.storage, self.options))

    def left_out(self, limit: int) -> list[str]:
        """The first few objects, other than a system's litter, that give no sample."""
        format, objects = self.format, self.storage.objects
        if not (self.summary.unused and isinstance(format, ManyToAnObject)):
            return []
        used = format.used_objects()
        return list(itertools.islice((objects.name(n) for n in range(len(objects)) if n not in used), limit))

    def name(self, number: int) -> str:
        """Where a person would look for a sample: its object's key or path, and where in that it is."""
        within = self.format.place(number)
        return self.storage.objects.key(self.format.object_of(number)) + (within and f"#{within}")
