"""Restoring and undeleting what a URL covers: the object that it names, and all that is under it as a folder."""

from collections.abc import Iterable, Iterator

from stoker.client.bucket import Bucket
from stoker.client.history import Change, apply_changes, deleted_objects
from stoker.client.store import Store, bucket_of
from stoker.client.urls import Url
from stoker.errors import InvalidInput, NotFound
from stoker.format.limits import check_key
from stoker.format.plan import VersionInfo
from stoker.transfer.objects import select
from stoker.transfer.place import Summary


def covers(url: Url, key: str) -> bool:
    return key == url.key or key.startswith(url.folder)


def versions(bucket: Bucket, url: Url) -> Iterator[VersionInfo]:
    return (version for version in bucket.versions(url.key) if covers(url, version.key))


def _apply(
    bucket: Bucket, changes: Iterable[Change], summary: Summary, *, dry_run: bool, if_absent: bool = False
) -> int:
    """Returns how many of the changes were deletes."""
    deleted = 0

    def counted() -> Iterator[Change]:
        nonlocal deleted
        for change in changes:
            check_key(change.key)
            deleted += change.after is None
            name = str(Url(bucket.name, change.key))
            summary.done(name if change.after else f"{name}, by deleting it", change.after.size if change.after else 0)
            yield change

    if dry_run:
        for _ in counted():
            pass
    else:
        apply_changes(bucket._channel, counted(), if_absent=if_absent)
    return deleted


def restore(store: Store, url: Url, summary: Summary, *, dry_run: bool) -> int:
    """Returns how many objects were deleted for it."""
    assert url.snapshot
    bucket = store.bucket(url.bucket)
    with bucket._restoring(url.snapshot, url.key) as changes:
        if url.key:  # raises for a mistyped folder, and for one that a restore would only delete
            next(select(bucket.at(url.snapshot), url, "/"))
        return _apply(bucket, (change for change in changes if covers(url, change.key)), summary, dry_run=dry_run)


def clone(store: Store, url: Url, to: Url, summary: Summary, *, dry_run: bool) -> None:
    assert url.snapshot
    if to.bucket != url.bucket:
        raise InvalidInput(f"a clone stays in its bucket; to copy the bytes, run `stoker cp -r {url} {to}`")
    bucket = bucket_of(store, to)
    with bucket._cloning(url.snapshot, url.folder, to.folder) as changes:
        _apply(bucket, changes, summary, dry_run=dry_run)
    if not summary.objects:
        raise NotFound(f"there is nothing under {url}; check the key, or for one object use `stoker cp`")


def undelete(store: Store, url: Url, summary: Summary, *, since: float, dry_run: bool) -> None:
    """All that was deleted after the time `since`, and is still in the history."""
    bucket = bucket_of(store, url)
    recent = (last for last in deleted_objects(versions(bucket, url)) if (last.ended or 0) >= since)
    _apply(bucket, (Change(last.key, None, last) for last in recent), summary, dry_run=dry_run, if_absent=True)
    if not summary.objects:
        raise NotFound(f"the history has nothing deleted at {url}; see `stoker ls --versions` and `stoker bucket show`")
