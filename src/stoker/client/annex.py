"""What has been worked out from the data at a stamp, kept beside it and out of sight for as long as the stamp lasts."""

from collections.abc import Iterator, Mapping
from typing import cast

from stoker.catalog.messages import MAX_BATCH_KEYS, CreateUpload, ListAnnexes, ListObjects
from stoker.client.bucket import Bucket
from stoker.client.files import ObjectReader, ObjectWriter
from stoker.client.planner import Planner
from stoker.client.view import list_pages
from stoker.errors import NotFound
from stoker.format.plan import ObjectInfo


class Annex:
    def __init__(self, bucket: Bucket, stamp: bytes) -> None:
        self._bucket = bucket
        self._stamp = stamp

    def parts(self, prefix: str = "") -> list[ObjectInfo]:
        request = ListObjects(prefix, "", "", MAX_BATCH_KEYS, None, self._stamp)
        try:
            return list(cast(Iterator[ObjectInfo], list_pages(self._bucket._access, request)))
        except NotFound:  # nothing has been added yet
            return []

    def open(self, part: ObjectInfo) -> ObjectReader:
        def planner() -> Planner:
            return Planner(self._bucket._access(), None)

        return ObjectReader(planner, part.key, planner().page(part.key, bytes.fromhex(part.version), 0), None)

    def add(self, name: str, metadata: Mapping[str, str]) -> ObjectWriter:
        self._bucket._access().call(CreateUpload(self._stamp, "", annex=True))
        return self._bucket.upload(self._stamp.hex()).open(name, metadata=metadata)


def annexes_of(bucket: Bucket) -> Iterator[tuple[str | None, str, Annex]]:
    """Those of the data as it is now and of each snapshot, with its name and the prefix that it covers."""
    for found in bucket._access().call(ListAnnexes()):
        for snapshot, prefix in found.views:
            yield snapshot, prefix, Annex(bucket, found.stamp)
