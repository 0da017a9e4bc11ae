"""A run's checkpoints in a bucket. One commit adds a checkpoint and drops those that it makes unnecessary."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import msgspec

from stoker.checkpoints.manifest import FORMAT, decode_manifest
from stoker.checkpoints.retention import Record, Retention
from stoker.client.store import Store, bucket_of, view_of
from stoker.client.urls import Url
from stoker.client.view import View
from stoker.errors import Corrupt, InvalidInput, NotFound

_PARTS = ("record", "manifest", "tensors")


class Checkpoint:
    def __init__(self, view: View, folder: str, step: int) -> None:
        self._view = view
        self._folder = folder
        self.step = step
        self.manifest = decode_manifest(view.get(f"{folder}manifest"), f"{folder}manifest")

    def read_tensor(self, number: int, target: memoryview) -> None:
        entry = self.manifest.tensors[number]
        if (
            len(target) != entry.length
            or self._view.get_into(f"{self._folder}tensors", target, entry.offset) < entry.length
        ):
            raise Corrupt(f"the tensors in {self._folder!r} do not match their manifest; restore another step")


class Run:
    def __init__(self, store: Store, url: Url) -> None:
        self.url = url
        self._store = store
        try:
            self._view = view_of(store, url)
        except NotFound:
            if url.snapshot:
                raise
            self._view = store.create_bucket(url.bucket, exist_ok=True)

    def steps(self) -> list[int]:
        with self._view.pin(self.url.folder) as view:
            return [record.step for record in self._records(view)]

    @contextmanager
    def open(self, step: int | None) -> Iterator[Checkpoint | None]:
        """A step's checkpoint, or the latest if there is one. It stays readable even if a save then drops it."""
        with self._view.pin(self.url.folder) as view:
            steps = [record.step for record in self._records(view)]
            if step is None and steps:
                step = steps[-1]
            if step is not None and step not in steps:
                raise NotFound(f"{self.url} has no checkpoint of step {step!r}; its latest are {steps[-10:]}")
            yield None if step is None else Checkpoint(view, self._folder(step), step)

    def commit(
        self,
        step: int,
        metrics: dict[str, float],
        manifest: bytes,
        tensors: memoryview,
        retention: Retention,
        hold: Callable[[Url], AbstractContextManager[object]],
    ) -> None:
        """`hold` ties what the checkpoint needs, such as its data, to the life of an object that is being written."""
        folder = self._folder(step)
        with (
            hold(self.url.with_key(f"{folder}manifest")),
            bucket_of(self._store, self.url).transaction() as transaction,
        ):
            transaction.put(f"{folder}tensors", tensors)
            transaction.put(f"{folder}manifest", manifest)
            with self._view.pin(self.url.folder) as view:
                earlier = self._records(view)
            record = Record(FORMAT, step, earlier[-1].serial + 1 if earlier else 1, metrics)
            transaction.put(f"{folder}record", msgspec.msgpack.encode(record))
            for doomed in retention.doomed([*(other for other in earlier if other.step != step), record]):
                for part in _PARTS:
                    transaction.delete(self._folder(doomed.step) + part)

    def _folder(self, step: int) -> str:
        return f"{self.url.folder}step-{step:09d}/"

    def _records(self, view: View) -> list[Record]:
        """In the order of their commits."""
        pattern = re.compile(re.escape(self.url.folder) + r"step-\d{9,}/record")
        keys = [info.key for info in view.list(f"{self.url.folder}step-") if pattern.fullmatch(info.key)]
        records = []
        for key, data in zip(keys, view.get_many(keys), strict=True):
            try:
                record = msgspec.msgpack.decode(data, type=Record)
            except msgspec.DecodeError as error:
                raise Corrupt(f"{key!r} is not a checkpoint's record ({error}); move it away") from error
            if record.format != FORMAT:
                raise InvalidInput(
                    f"{key!r} has format {record.format}, but this release reads {FORMAT}; upgrade Stoker"
                )
            if key != f"{self._folder(record.step)}record":
                raise InvalidInput(f"{key!r} is the checkpoint of step {record.step}; move it back to that step's name")
            records.append(record)
        return sorted(records, key=lambda record: (record.serial, record.step))
