"""Deletes objects that a bucket's rules say are too old. They then go the way of any deleted object."""

import itertools
from collections.abc import Iterator

from msgspec.structs import replace

from stoker.catalog.keeper_messages import KeptBucket, ListKeptBuckets
from stoker.catalog.messages import MAX_BATCH_KEYS, Commit, ConfigureBucket, Delete, ListObjects, Policy, PolicyChange
from stoker.client.commit import send_commits
from stoker.client.store import Store
from stoker.client.view import list_pages
from stoker.format.ids import new_stem
from stoker.format.plan import ObjectInfo
from stoker.keeper.site import Site

_BATCH_OBJECTS = 512


def expired(site: Site, bucket: KeptBucket) -> Iterator[ObjectInfo]:
    """Where rules overlap, the one with the longest prefix counts, so an inner one can make an exception."""
    rules = {} if bucket.policy.mirrors else bucket.policy.expire_seconds  # or they would delete at the origin
    for prefix, age in rules.items():
        inner = tuple(other for other in rules if other != prefix and other.startswith(prefix))
        request = ListObjects(prefix, "", "", MAX_BATCH_KEYS, None)
        for info in list_pages(lambda: site.leases(bucket.id).access, request):
            if not isinstance(info, ObjectInfo) or info.validator is not None:  # what the origin has is its own affair
                continue
            if info.modified <= bucket.now - age and not info.key.startswith(inner):
                yield info


def expire(site: Site, bucket: KeptBucket) -> int:
    """Each delete is a commit of its own, on the condition that the object has not been written again."""
    infos, deleted = expired(site, bucket), 0
    while batch := list(itertools.islice(infos, _BATCH_OBJECTS)):
        commits = [
            Commit(new_stem(), [Delete(info.key, hides=False)], {info.key: bytes.fromhex(info.version)})
            for info in batch
        ]
        deleted += sum(not receipt.failure for receipt in send_commits(site.leases(bucket.id).access, [], commits))
    return deleted


def preview(store: Store, name: str, change: PolicyChange) -> tuple[Policy, int]:
    """The policy that a change would give a bucket, and how many objects it would expire now."""
    site = Site(store)
    policy = site.call(ConfigureBucket(name, change, dry_run=True))
    buckets = [replace(bucket, policy=policy) for bucket in site.call(ListKeptBuckets()) if bucket.name == name]
    return policy, sum(1 for bucket in buckets for _ in expired(site, bucket))
