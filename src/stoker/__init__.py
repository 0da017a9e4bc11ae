"""Stoker: storage for AI training. Start with `connect`, or with `stoker.torch`."""

from stoker.client.bucket import Bucket
from stoker.client.store import Store, connect
from stoker.client.transaction import Transaction
from stoker.client.upload import Upload
from stoker.client.view import Prefix, View
from stoker.errors import (
    AccessDenied,
    Conflict,
    Corrupt,
    InvalidInput,
    NoSpace,
    NotFound,
    OutcomeUnknown,
    StokerError,
    Unavailable,
)
from stoker.format.plan import ObjectInfo

__all__ = [
    "AccessDenied",
    "Bucket",
    "Conflict",
    "Corrupt",
    "InvalidInput",
    "NoSpace",
    "NotFound",
    "ObjectInfo",
    "OutcomeUnknown",
    "Prefix",
    "StokerError",
    "Store",
    "Transaction",
    "Unavailable",
    "Upload",
    "View",
    "connect",
]
