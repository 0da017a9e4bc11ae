"""A pinned view with a stamp, by which any process can find the same data again for as long as something holds it."""

from typing import Self, cast

from stoker.catalog.messages import CreateSnapshot, ListObjects
from stoker.client.arguments import parse_id
from stoker.client.bucket import Bucket
from stoker.client.pin import Pin
from stoker.client.view import View
from stoker.format.ids import new_id
from stoker.format.limits import check_snapshot_name
from stoker.format.plan import ObjectInfo


def first_keys(view: View, prefix: str, limit: int) -> list[str]:
    listing = view._access().call(ListObjects(prefix, "", "", limit, view._hold))
    return [cast(ObjectInfo, entry).key for entry in listing.entries]


class Stamped(View):
    def __init__(self, view: View, prefix: str, stamp: bytes | None = None) -> None:
        pin = Pin(view._access, prefix, view._hold, stamp=stamp or True)
        super().__init__(view.name, view._access, pin.hold.id, pin)
        assert pin.hold.stamp
        self.stamp = pin.hold.stamp
        self._prefix = pin.hold.prefix

    @classmethod
    def at(cls, bucket: Bucket, stamp: str, prefix: str) -> Self:
        return cls(bucket, prefix, parse_id(stamp, "a dataset's version"))

    def snapshot(self, name: str) -> None:
        check_snapshot_name(name)
        self._access().call(CreateSnapshot(new_id(), name, self._prefix, self.stamp))

    def pin_for(self, bucket: Bucket, key: str) -> Pin | None:
        """A pin that outlasts its release while `key` has a version. Another store's object cannot have one."""
        grant = bucket._access().token.grant
        if grant.store != self._access().token.grant.store:
            return None
        return Pin(self._access, self._prefix, None, stamp=self.stamp, owner=(grant.bucket, key))
