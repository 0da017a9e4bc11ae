"""Describing objects: by key, or in key order."""

from collections.abc import Iterable
from contextlib import closing
from typing import Any

import msgspec
from msgspec.structs import astuple

from stoker.catalog.buckets import policy_of
from stoker.catalog.context import Context
from stoker.catalog.holds import scope
from stoker.catalog.messages import MAX_BATCH_KEYS, History, Listing, ListObjects, ListVersions, Stat
from stoker.catalog.schema import NO_CRC, PAST
from stoker.catalog.uploads import space_of
from stoker.format.plan import Attributes, ObjectInfo, VersionInfo

_COLUMNS = f"key, size, id, modified, nullif(crc32c, {NO_CRC}), attributes, validator"
_SELECT = f"""SELECT {_COLUMNS} FROM versions
    WHERE space = ? AND died > ? AND born <= ? AND size IS NOT NULL"""

_decode_attributes = msgspec.msgpack.Decoder(Attributes).decode


def _infos(rows: Iterable[Any]) -> list[ObjectInfo]:
    return [
        ObjectInfo(key.decode(), size, id.hex(), modified, crc, _decode_attributes(rest).metadata if rest else {}, tag)
        for key, size, id, modified, crc, rest, tag in rows
    ]


def stat(context: Context, request: Stat) -> list[ObjectInfo | None]:
    sequence, prefix = scope(context, request.hold)
    keys = [key for key in map(str.encode, set(request.keys)) if key.startswith(prefix)]
    rows = context.rows_in(_SELECT + " AND key IN ({})", keys, context.claims.bucket, sequence, sequence)
    found = {info.key: info for info in _infos(rows)}
    return [found.get(key) for key in request.keys]


def list_objects(context: Context, request: ListObjects) -> Listing:
    sequence, held = scope(context, request.hold)
    space = space_of(context, request.upload)
    prefix, delimiter, after = request.prefix.encode(), request.delimiter.encode(), request.after.encode()

    def common_prefix(key: bytes) -> bytes | None:
        at = key.find(delimiter, len(prefix)) if delimiter and key.startswith(prefix) else -1
        return key[: at + len(delimiter)] if at >= 0 else None

    def rows_from(low: bytes, limit: int) -> Any:
        bounds = max(low, prefix, held), min(prefix + PAST, held + PAST)
        sql = _SELECT + " AND key >= ? AND key < ? ORDER BY key LIMIT ?"
        return closing(context.db.execute(sql, (space, sequence, sequence, *bounds, limit)))

    entries: list[ObjectInfo | str] = []
    low: bytes | None = common + PAST if (common := common_prefix(after)) else after + b"\0"
    while low and len(entries) <= request.limit:
        with rows_from(low, request.limit + 1 - len(entries)) as rows:
            low = None
            if not delimiter:
                entries += _infos(rows)
            for row in rows:
                if common := common_prefix(row[0]):  # seek past it, however many keys are under it
                    entries.append(common.decode())
                    low = common + PAST
                    break
                entries += _infos([row])
    return Listing(entries[: request.limit], len(entries) > request.limit, context.sequence())


def list_versions(context: Context, request: ListVersions) -> History:
    bucket, prefix, after = context.claims.bucket, request.prefix.encode(), request.after[0].encode()
    history = policy_of(context.row("SELECT policy FROM buckets WHERE id = ?", bucket)[0]).history_seconds
    rows = context.rows(
        f"""SELECT {_COLUMNS}, ended, born FROM versions
        WHERE space = ? AND key >= ? AND key < ? AND (key > ? OR born > ?) AND size IS NOT NULL
        AND (ended IS NULL OR (? AND ended > ?)) ORDER BY key, died LIMIT ?""",
        *(bucket, max(prefix, after), prefix + (b"\0" if request.whole_key else PAST), after, request.after[1]),
        *(history > 0, context.now - history, MAX_BATCH_KEYS),
    )
    infos = _infos(row[:7] for row in rows)
    versions = [VersionInfo(*astuple(info), row[7]) for info, row in zip(infos, rows, strict=True)]  # type: ignore[call-arg]
    return History(versions, (infos[-1].key, rows[-1][8]) if len(rows) == MAX_BATCH_KEYS else None)
