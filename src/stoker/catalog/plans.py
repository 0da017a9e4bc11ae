"""Plans: all that a client needs to read versions straight from the nodes."""

import msgspec

from stoker.catalog.blocks import decode_layout
from stoker.catalog.context import Context
from stoker.catalog.holds import scope
from stoker.catalog.messages import GetPlanPage, GetPlans, Plans
from stoker.catalog.schema import NO_CRC
from stoker.catalog.uploads import is_open
from stoker.format.extents import Extent
from stoker.format.layout import Layout
from stoker.format.plan import PLAN_PAGE_BYTES, Plan

_decode_extent = msgspec.msgpack.Decoder(Extent).decode


def get_plans(context: Context, request: GetPlans) -> Plans:
    sequence, prefix = scope(context, request.hold)
    keys = list(map(str.encode, request.keys))
    plans: dict[bytes, Plan] = {}
    blocks = set()
    for key, version, size, crc, validator, encoded in context.rows_in(
        f"""SELECT key, id, size, nullif(crc32c, {NO_CRC}), validator, extent
        FROM versions LEFT JOIN extents ON version = id AND position < ?
        WHERE space = ? AND died > ? AND born <= ? AND size IS NOT NULL AND key IN ({{}})
        ORDER BY key, died, position""",
        [key for key in set(keys) if key.startswith(prefix)] if prefix else sorted(set(keys)),
        min(request.stop, PLAN_PAGE_BYTES),
        context.claims.bucket,
        sequence,
        sequence,
    ):
        extent = encoded and _decode_extent(encoded)
        if key in plans:
            plans[key].extents.append(extent)
        else:
            plans[key] = Plan(version, size, crc, 0, [extent] if extent else [], validator)
        blocks.add(getattr(extent, "block", None))
    return Plans(list(map(plans.get, keys)), _layouts(context, blocks))


def get_plan_page(context: Context, request: GetPlanPage) -> Plans:
    start = request.page * PLAN_PAGE_BYTES
    plan = plan_range(context, request.version, start, start + PLAN_PAGE_BYTES)
    return Plans([plan], _layouts(context, {getattr(e, "block", None) for e in plan.extents} if plan else set()))


def plan_range(context: Context, version: bytes, start: int, stop: int) -> Plan | None:
    """A range of a version in the token's bucket or its open uploads, replaced or not, if it is still kept."""
    sql = f"SELECT space, size, nullif(crc32c, {NO_CRC}), validator FROM versions WHERE id = ? AND size IS NOT NULL"
    row = context.row(sql, version)
    if row is None or not (row[0] == context.claims.bucket or is_open(context, row[0])):
        return None
    rows = context.rows(
        """SELECT position, extent FROM extents WHERE version = ? AND position < ?
        AND position >= (SELECT max(position) FROM extents WHERE version = ? AND position <= ?) ORDER BY position""",
        version,
        stop,
        version,
        start,
    )
    return Plan(
        version, row[1], row[2], rows[0][0] if rows else 0, [_decode_extent(extent) for _, extent in rows], row[3]
    )


def _layouts(context: Context, blocks: set[bytes | None]) -> dict[bytes, Layout]:
    rows = context.rows_in("SELECT id, layout FROM blocks WHERE id IN ({})", list(filter(None, blocks)))
    return {block: decode_layout(layout) for block, layout in rows}
