"""Work on many objects at once, in as few commits and calls as it can be done in."""

import errno
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from stoker.client.bucket import Bucket
from stoker.client.history import COMMIT_OBJECTS
from stoker.client.stamped import first_keys
from stoker.client.urls import SCHEME, Url
from stoker.client.view import View
from stoker.errors import InvalidInput, NotFound

COPY_BYTES = 16 * 2**20


def os_error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), SCHEME + path)


def delete(bucket: Bucket, keys: Iterable[str]) -> None:
    for batch in _batches(sorted(keys)):
        with bucket.transaction() as transaction:
            for key in batch:
                transaction.delete(key)


def transfer(
    view_of: Callable[[Url], View],
    bucket_of: Callable[[Url], Bucket],
    urls: list[tuple[Url, Url]],
    *,
    moving: bool,
    strict: bool = True,
) -> None:
    """Within a bucket no bytes move, and each batch is one commit."""
    routes = defaultdict(list)
    origins: dict[Url, Url] = {}
    for source, target in urls:
        if not (source.key and target.key):
            raise os_error(errno.EISDIR, (target if source.key else source).bucket)
        if moving and origins.setdefault(target, source) != source:
            raise InvalidInput(f"{origins[target]} and {source} would both become {target}; move them apart")
        routes[source.with_key(""), target.with_key("")].append((source.key, target.key))
    one_commit = len(urls) <= COMMIT_OBJECTS and [s.bucket == t.bucket for s, t in routes] == [True]
    if not one_commit and (clash := next((source for source, _ in urls if source in origins), None)):
        raise InvalidInput(f"{clash} would be replaced before it has moved; go by way of another name")
    for (source, target), keys in routes.items():
        origin, bucket = bucket_of(source) if moving else view_of(source), bucket_of(target)
        for batch in _batches(keys):
            found = []
            for (key, to), info in zip(batch, origin._look_up([key for key, _ in batch]), strict=True):
                if info:
                    found.append((info, to))
                elif strict and (moving or not first_keys(origin, f"{key}/", 1)):
                    raise os_error(errno.ENOENT, str(source.with_key(key)).removeprefix(SCHEME))
            if source.bucket == target.bucket:
                with bucket.transaction() as transaction:
                    for info, key in found:
                        (transaction.rename if moving else transaction.copy)(info, key)
                continue
            for info, key in found:
                with origin.open(info.key) as old, bucket.open(key, "wb", metadata=info.metadata) as new:
                    shutil.copyfileobj(old, new, COPY_BYTES)
                if moving:
                    bucket_of(source).delete(info.key, if_version=old.version)


def _batches(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (items[at : at + COMMIT_OBJECTS] for at in range(0, len(items), COMMIT_OBJECTS))


def read_ranges(view: View, wanted: dict[int, tuple[str, int, int | None]]) -> Iterable[tuple[int, bytes]]:
    """Those of objects that exist. Ranges are slices, so some can be understood only with the object's size."""
    with suppress(NotFound, InvalidInput):
        return zip(wanted, view.get_ranges(wanted.values()), strict=True)
    keys = [key for key, _, _ in wanted.values()]
    view._check(keys)
    with suppress(NotFound), view._pin_recorded(os.path.commonprefix(keys)) as pinned:  # noqa: RUF071 (keys are not paths)
        ranges = {}
        for (at, (key, start, stop)), info in zip(wanted.items(), pinned._look_up(keys), strict=True):
            if info:
                part = range(info.size)[start:stop]
                ranges[at] = key, part.start, part.start + len(part)
        return zip(ranges, pinned.get_ranges(ranges.values()), strict=True)
    return ()
