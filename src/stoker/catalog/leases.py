"""Leases. A lease lets its holder create chunks, and keeps them until they are committed."""

import random

from stoker.catalog.context import Context
from stoker.catalog.keys import grant
from stoker.catalog.messages import LeaseGrant, TakeLease
from stoker.catalog.nodes import all_nodes
from stoker.catalog.placement import count_domains, place
from stoker.errors import Conflict
from stoker.format.layout import Code
from stoker.format.tokens import Right

LEASE_SECONDS = 3600

_ENDED = "the write's lease has ended (its bucket was deleted, or it went unrenewed for an hour); write again"


def take_lease(context: Context, request: TakeLease) -> LeaseGrant:
    claims = context.claims
    row = context.now + LEASE_SECONDS, request.lease, claims.bucket, claims.access_key
    # A lease that is late but still here has lost no chunk, so it may be renewed.
    if not context.run("UPDATE leases SET expires = ? WHERE id = ? AND bucket = ? AND access_key = ?", *row):
        if request.renewing:
            raise Conflict(_ENDED)
        context.run("INSERT INTO leases (expires, id, bucket, access_key) VALUES (?, ?, ?, ?)", *row)
    nodes = all_nodes(context)
    (chosen,) = context.row("SELECT code FROM buckets WHERE id = ?", claims.bucket)
    code = Code.parse(chosen) if chosen else Code.default(count_domains(nodes))
    token = grant(context, claims.access_key, Right.WRITE, claims.bucket, request.lease).token
    return LeaseGrant(token, code, place(nodes, code, random.Random()))


def require_lease(context: Context, lease: bytes) -> None:
    row = lease, context.claims.bucket, context.claims.access_key, context.now
    if not context.row("SELECT 1 FROM leases WHERE id = ? AND bucket = ? AND access_key = ? AND expires > ?", *row):
        raise Conflict(_ENDED)
