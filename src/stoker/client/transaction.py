"""Changes to many objects that happen together or not at all."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NoReturn, Self

from stoker.client.arguments import Buffer, attributes_of, conditions_of, readable
from stoker.client.draft import Draft
from stoker.client.view import View
from stoker.errors import InvalidInput, NotFound
from stoker.format.limits import check_key
from stoker.format.plan import ObjectInfo


class Transaction:
    """Commits when its `with` block ends without an exception, and is then durable.

    Bytes stream to the nodes as they are put, so a buffer may be changed as soon as `put` returns.
    Conditions are about the bucket as the commit finds it. Any thread may add changes.
    """

    def __init__(self, bucket: View, draft: Draft) -> None:
        self._bucket = bucket
        self._draft: Draft | None = draft
        self._owner: int | None = None
        self._lock = threading.Lock()
        self._pinned: list[View] = []

    def put(
        self,
        key: str,
        data: Buffer,
        if_absent: bool = False,
        if_version: str | None = None,
        *,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        check_key(key)
        conditions, view, attributes = (
            conditions_of(key, if_absent, if_version),
            readable(data),
            attributes_of(metadata),
        )
        with self._open() as draft:
            draft.require(conditions)
            draft.put(key, view, attributes, stable=type(data) is bytes)

    def delete(self, key: str, if_version: str | None = None) -> None:
        check_key(key)
        with self._open() as draft:
            draft.require(conditions_of(key, False, if_version))
            draft.delete(key)

    def require(self, key: str, version: str | None) -> None:
        """Commit only if `key` is at `version`, or absent for None."""
        check_key(key)
        with self._open() as draft:
            draft.require(conditions_of(key, version is None, version))

    def copy(self, src: str | ObjectInfo, dst: str) -> None:
        """Give `dst` the bytes and metadata of a key, or of the version that an info describes. No bytes move."""
        with self._open() as draft:
            self._copy(draft, src, dst, moving=False)

    def rename(self, src: str | ObjectInfo, dst: str) -> None:
        """Copy and delete. The commit fails with Conflict if `src` has changed by then."""
        with self._open() as draft:
            self._copy(draft, src, dst, moving=True)

    def _copy(self, draft: Draft, src: str | ObjectInfo, dst: str, *, moving: bool) -> None:
        check_key(dst)
        check_key(key := src.key if isinstance(src, ObjectInfo) else src)
        if isinstance(src, str) and src in draft:
            draft.copy_own(src, dst)
        else:
            info = src if isinstance(src, ObjectInfo) else self._bucket.stat(src) if moving else self._hold(src)
            if moving or src == dst:  # or a write that came in between would be lost
                draft.require(conditions_of(key, False, info.version))
            draft.copy(info, dst)
            if moving and key in draft and isinstance(src, ObjectInfo):
                return  # the transaction has already given that key new contents
        if moving and key != dst:
            draft.delete(key)

    def _hold(self, key: str) -> ObjectInfo:
        """The current version, kept from being collected before the commit. One pin serves all that it covers."""
        info = self._bucket.stat(key)
        with suppress(NotFound):
            if self._pinned and self._pinned[-1].stat(key) == info:
                return info
        self._pinned.append(self._bucket._pin_recorded(""))
        return self._pinned[-1].stat(key)

    @contextmanager
    def _open(self) -> Iterator[Draft]:
        if self._owner != os.getpid():
            raise InvalidInput("the transaction is not open; use it inside `with bucket.transaction() as tx:`")
        with self._lock:
            if self._draft is None:
                raise InvalidInput("the transaction has ended; start another")
            yield self._draft

    def __enter__(self) -> Self:
        self._owner = os.getpid()
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind and self._owner != os.getpid():
            return
        with self._open() as draft:
            self._draft = None
            try:
                if kind is None:
                    draft.commit()
                else:
                    draft.packer.abandon()
            finally:
                for view in self._pinned:
                    view.close()

    def __reduce__(self) -> NoReturn:
        raise InvalidInput("a transaction cannot be pickled; to write from many processes, use an upload")
