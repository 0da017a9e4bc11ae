"""The hosts' caches, and which of them work together.

A cache is shown the tokens that its peers are shown, so a group is those that were started with one key. One that
listens on loopback can be reached only from its own host, and so has no peers elsewhere.
"""

import ipaddress

import msgspec

from stoker.catalog.cache_messages import BEAT_SECONDS, CacheBeat, CacheInfo, GetPublicKey, ListCaches
from stoker.catalog.context import Context
from stoker.format.tokens import Right
from stoker.transport.wire import split_address

_DOWN_SECONDS = 5 * BEAT_SECONDS
_FORGOTTEN_SECONDS = 3600


def _is_loopback(address: str) -> bool:
    host = split_address(address)[0]
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def cache_beat(context: Context, request: CacheBeat) -> dict[bytes, str]:
    key, reach = context.claims.access_key, request.host if _is_loopback(request.address) else ""
    context.run(
        "DELETE FROM caches WHERE seen < ? OR (access_key = ? AND (id = ? OR (reach = ? AND address = ?)))",
        *(context.now - _FORGOTTEN_SECONDS, key, request.id, reach, request.address),
    )
    row = key, request.id, reach, request.address, context.now, msgspec.msgpack.encode(request)
    context.run("INSERT INTO caches VALUES (?, ?, ?, ?, ?, ?)", *row)
    sql = "SELECT id, address FROM caches WHERE access_key = ? AND reach = ? AND seen > ?"
    return dict(context.rows(sql, key, reach, context.now - _DOWN_SECONDS))


def list_caches(context: Context, request: ListCaches) -> list[CacheInfo]:
    sql, caches = "SELECT seen, beat FROM caches WHERE ? OR access_key = ? ORDER BY address", []
    for seen, encoded in context.rows(sql, context.claims.right is Right.ADMIN, context.claims.access_key):
        beat, is_up = msgspec.msgpack.decode(encoded, type=CacheBeat), seen > context.now - _DOWN_SECONDS
        details = beat.address, beat.host, beat.peers, beat.tiers, beat.counts
        caches.append(CacheInfo(beat.id.hex(), "up" if is_up else "down", *details))
    return caches


def get_public_key(context: Context, request: GetPublicKey) -> bytes:
    return context.vault.signer.public_key
