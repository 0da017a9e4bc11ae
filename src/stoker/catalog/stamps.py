"""Stamps, which say in constant time that what is under a prefix is as it was.

A prefix gets a stamp when a hold asks for one, and loses it with the next commit under it. Holds keep theirs. So
wherever a stamp is met, the versions under the prefix are the same, and so is all that was worked out from them.
That is kept in the stamp's annex: an upload under the same id, which ends when nothing has the stamp any more.
"""

import bisect
from collections.abc import Iterable

from stoker.catalog.context import Context
from stoker.catalog.messages import Annex, ListAnnexes
from stoker.catalog.schema import PAST
from stoker.errors import NotFound
from stoker.format.ids import new_id

MAX_STAMPS = 1024  # in a bucket, since each commit may look at them all; the least used go first

UNSTAMPED = "NOT EXISTS (SELECT 1 FROM stamps WHERE id = {0}) AND NOT EXISTS (SELECT 1 FROM holds WHERE stamp = {0})"


def stamp_now(context: Context, prefix: bytes) -> bytes:
    bucket = context.claims.bucket
    context.run(
        "INSERT INTO stamps VALUES (?, ?, ?, ?, ?) ON CONFLICT (bucket, prefix) DO UPDATE SET used = excluded.used",
        *(bucket, prefix, prefix + PAST, new_id(), context.now),
    )
    (stamp,) = context.row("SELECT id FROM stamps WHERE bucket = ? AND prefix = ?", bucket, prefix)
    sql = "SELECT id FROM stamps WHERE bucket = ? AND id != ? ORDER BY used DESC LIMIT ? OFFSET ?"
    _drop(context, context.rows(sql, bucket, stamp, MAX_STAMPS, MAX_STAMPS - 1))
    return bytes(stamp)


def sequence_of(context: Context, stamp: bytes, prefix: bytes) -> int:
    """A sequence number at which all that was under the prefix at the stamp can still be read."""
    wanted = context.claims.bucket, stamp
    holds = context.rows("SELECT prefix, sequence FROM holds WHERE bucket = ? AND stamp = ?", *wanted)
    unchanged = context.rows("SELECT prefix FROM stamps WHERE bucket = ? AND id = ?", *wanted)
    for covered, sequence in [*holds, *((covered, context.sequence()) for (covered,) in unchanged)]:
        if prefix.startswith(covered):
            return int(sequence)
    raise NotFound(f"what is under {prefix.decode()!r} has changed since, and nothing has kept it as it was")


def drop_changed(context: Context, changed: list[bytes]) -> None:
    if not changed:
        return
    sql = "SELECT id, prefix, past FROM stamps WHERE bucket = ? AND prefix <= ? AND past > ?"
    if near := context.rows(sql, context.claims.bucket, max(changed), min(changed)):
        keys = sorted(changed)
        _drop(context, [(id,) for id, prefix, past in near if keys[bisect.bisect_left(keys, prefix)] < past])


def _drop(context: Context, ids: Iterable[tuple[bytes]]) -> None:
    context.db.executemany("DELETE FROM stamps WHERE id = ?", ids)


def list_annexes(context: Context, request: ListAnnexes) -> list[Annex]:
    bucket, annexes = context.claims.bucket, []
    for (stamp,) in context.rows(
        "SELECT id FROM uploads WHERE bucket = ? AND annex AND NOT ended ORDER BY created", bucket
    ):
        views = context.rows(
            """SELECT NULL, prefix FROM stamps WHERE id = ?
            UNION ALL SELECT name, prefix FROM holds WHERE stamp = ? AND name IS NOT NULL""",
            *(stamp, stamp),
        )
        annexes.append(Annex(stamp, [(name, prefix.decode()) for name, prefix in views]))
    return annexes
