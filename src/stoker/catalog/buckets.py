"""Creating, opening, listing and deleting buckets."""

from stoker.catalog.context import Context
from stoker.catalog.keys import grant, require_key
from stoker.catalog.messages import BucketInfo, CreateBucket, DeleteBucket, Grant, ListBuckets, OpenBucket
from stoker.catalog.nodes import all_nodes
from stoker.catalog.placement import count_domains
from stoker.errors import AccessDenied, Conflict, InvalidInput, NotFound
from stoker.format.limits import check_bucket_name
from stoker.format.tokens import Right


def create_bucket(context: Context, request: CreateBucket) -> None:
    check_bucket_name(request.name)
    if context.row("SELECT 1 FROM buckets WHERE id = ?", request.id):
        return
    if context.row("SELECT 1 FROM buckets WHERE name = ?", request.name):
        raise Conflict(f"the bucket {request.name!r} exists; choose another name")
    code = request.code
    if code and code.m >= (domains := count_domains(all_nodes(context))):
        raise InvalidInput(
            f"the code {code} needs at least {code.m + 1} failure domains, but the store has {domains}; "
            "add nodes, or ask for less parity"
        )
    row = request.id, request.name, context.now, code and str(code)
    context.run("INSERT INTO buckets VALUES (?, ?, ?, ?, 0, 0, 0)", *row)


def open_bucket(context: Context, request: OpenBucket) -> Grant:
    require_key(context)
    access_key = context.claims.access_key
    row = context.row(
        "SELECT id, access FROM buckets LEFT JOIN grants ON bucket = id AND access_key = ? WHERE name = ?",
        access_key,
        request.name,
    )
    if row is None:
        raise NotFound(f"there is no bucket {request.name!r}; check the name, or create it with `stoker mb`")
    bucket, access = row
    if context.claims.right is Right.ADMIN:
        access = Right.WRITE
    if access is None:
        raise AccessDenied(f"the key {access_key} has no access to the bucket {request.name!r}; use another key")
    return grant(context, access_key, Right(access), bucket)


def list_buckets(context: Context, request: ListBuckets) -> list[BucketInfo]:
    rows = context.rows(
        """SELECT name, created, code, objects, bytes FROM buckets
        WHERE name IS NOT NULL AND (? OR id IN (SELECT bucket FROM grants WHERE access_key = ?)) ORDER BY name""",
        context.claims.right is Right.ADMIN,
        context.claims.access_key,
    )
    return [BucketInfo(*row) for row in rows]


def delete_bucket(context: Context, request: DeleteBucket) -> None:
    row = context.row("SELECT name, objects FROM buckets WHERE id = ? AND name IS NOT NULL", request.id)
    if row is None:
        return
    name, objects = row
    (snapshots,) = context.row("SELECT count(name) FROM holds WHERE bucket = ?", request.id)
    if (objects or snapshots) and not request.force:
        raise Conflict(
            f"the bucket {name!r} is not empty (objects: {objects:,}, snapshots: {snapshots:,}); "
            "delete them first, or force it"
        )
    context.run("UPDATE buckets SET name = NULL WHERE id = ?", request.id)
    for table in ("holds", "grants"):
        context.run(f"DELETE FROM {table} WHERE bucket = ?", request.id)
