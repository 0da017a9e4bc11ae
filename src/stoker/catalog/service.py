"""The catalog service: which function answers each request, and who may send it."""

import functools
import operator
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from stoker.catalog import (
    buckets,
    commits,
    holds,
    keys,
    leases,
    listing,
    messages,
    nodes,
    plans,
    status,
    uploads,
)
from stoker.catalog.context import Context
from stoker.catalog.database import Connection, Database
from stoker.catalog.schema import MIGRATIONS
from stoker.catalog.vault import KEY_BYTES, Vault, wrap
from stoker.errors import AccessDenied, NoSpace
from stoker.format.ids import new_id
from stoker.format.tokens import Claims, Right, new_access_key

_ROUTES: dict[type, tuple[Callable[[Context, Any], Any], Right | None, Literal["reads", "writes"]]] = {
    messages.GetChallenge: (keys.get_challenge, None, "reads"),
    messages.LogIn: (keys.log_in, None, "reads"),
    messages.Heartbeat: (nodes.heartbeat, Right.NODE, "writes"),
    messages.CreateKey: (keys.create_key, Right.ADMIN, "writes"),
    messages.RevokeKey: (keys.revoke_key, Right.ADMIN, "writes"),
    messages.CreateBucket: (buckets.create_bucket, Right.ADMIN, "writes"),
    messages.DeleteBucket: (buckets.delete_bucket, Right.ADMIN, "writes"),
    messages.GetStatus: (status.get_status, Right.ADMIN, "reads"),
    messages.OpenBucket: (buckets.open_bucket, Right.MEMBER, "reads"),
    messages.ListBuckets: (buckets.list_buckets, Right.MEMBER, "reads"),
    messages.ListNodes: (nodes.list_nodes, Right.MEMBER, "reads"),
    messages.GetPlans: (plans.get_plans, Right.READ, "reads"),
    messages.GetPlanPage: (plans.get_plan_page, Right.READ, "reads"),
    messages.Stat: (listing.stat, Right.READ, "reads"),
    messages.ListObjects: (listing.list_objects, Right.READ, "reads"),
    messages.ListUploads: (uploads.list_uploads, Right.READ, "reads"),
    messages.FindSnapshot: (holds.find_snapshot, Right.READ, "reads"),
    messages.ListSnapshots: (holds.list_snapshots, Right.READ, "reads"),
    messages.CreatePin: (holds.create_pin, Right.READ, "writes"),
    messages.RenewPin: (holds.renew_pin, Right.READ, "writes"),
    messages.ReleasePin: (holds.release_pin, Right.READ, "writes"),
    messages.CreateSnapshot: (holds.create_snapshot, Right.WRITE, "writes"),
    messages.DeleteSnapshot: (holds.delete_snapshot, Right.WRITE, "writes"),
    messages.TakeLease: (leases.take_lease, Right.WRITE, "writes"),
    messages.CreateUpload: (uploads.create_upload, Right.WRITE, "writes"),
    messages.CommitGroup: (commits.commit_group, Right.WRITE, "writes"),
}


class Catalog:
    requests: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(functools.reduce(operator.or_, _ROUTES))

    def __init__(self, path: Path, master_key: bytes, *, clock: Callable[[], float] = time.time) -> None:
        self._database = Database(path, MIGRATIONS)
        self._clock = clock
        self.store, signing_key = self._database.read(
            lambda db: db.execute("SELECT id, signing_key FROM store").fetchone()
        )
        self._vault = Vault(self.store, master_key, signing_key)
        self._nobody = Claims(self.store, Right.CHALLENGE, 0)
        self.public_key = self._vault.signer.public_key
        self._embedded_nodes: frozenset[bytes] | None = None

    @staticmethod
    def create(path: Path, master_key: bytes) -> None:
        """Make an empty catalog, with an administrator's key and a key for nodes."""
        store = new_id()
        signing_key = wrap(master_key, os.urandom(KEY_BYTES), store)

        def fill(db: Connection) -> None:
            db.execute("INSERT INTO store VALUES (?, 1, ?)", (store, signing_key))
            context = Context(db, Claims(store, Right.ADMIN, 0), 0, Vault(store, master_key, signing_key), None)
            for role in (Right.ADMIN, Right.NODE):
                keys.add_key(context, new_access_key(), role, builtin=True)

        database = Database(path, MIGRATIONS, create=True)
        database.write(fill)
        database.close()

    def builtin_key(self, role: Right) -> messages.Key:
        """The store's own key for a role. Whoever can open the directory may have it."""
        return self._database.read(lambda db: keys.builtin_key(self._context(db, self._nobody), role))

    def embed(self, present: list[messages.Heartbeat]) -> None:
        """Take these nodes, which are in this process, as the ones that are up."""
        self._embedded_nodes = frozenset(beat.node for beat in present)

        def register(db: Connection) -> None:
            for beat in present:
                nodes.heartbeat(self._context(db, self._nobody), beat)

        with suppress(NoSpace):  # a full disk must still be readable
            self._database.write(register)

    def authenticate(self, token: bytes) -> Claims | None:
        claims = self._vault.verifier.verify(token, self._clock()) if token else None
        return claims if claims and claims.access_key else None  # anyone can get a challenge

    def handle(self, request: Any, claims: Claims | None, payload: memoryview) -> tuple[Any, tuple[()]]:
        function, needed, effect = _ROUTES[type(request)]
        claims = claims or self._nobody
        if needed and not claims.right.grants(needed):
            raise AccessDenied(f"that takes the {needed} right, which this key lacks; use another key")

        def work(db: Connection) -> Any:
            context = self._context(db, claims)
            if effect == "writes":
                keys.require_key(context)
            if claims.bucket:
                context.sequence()  # raises if the bucket has been deleted
            return function(context, request)

        return (self._database.write if effect == "writes" else self._database.read)(work), ()

    def close(self) -> None:
        self._database.close()

    def _context(self, db: Connection, claims: Claims) -> Context:
        return Context(db, claims, self._clock(), self._vault, self._embedded_nodes)
