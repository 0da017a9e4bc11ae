"""Where a caching bucket's data really lives: S3, Azure, GCS, a directory or another store.

A URL never holds a secret. Each process takes credentials from its own environment or config file.
"""

import os
from urllib.parse import unquote

from stoker.client.named_stores import NAMED
from stoker.client.origins.base import Entry, Origin
from stoker.client.origins.folder import FolderOrigin
from stoker.errors import InvalidInput, missing_extra

__all__ = ["CLOUDS", "Entry", "Origin", "open_origin"]

CLOUDS = "s3://", "az://", "gs://"


def open_origin(url: str | os.PathLike[str], mounted: bool = False) -> Origin:
    """Contacts nothing. The origin's `url` is the same for every way of writing it."""
    text = os.fspath(url) if isinstance(url, os.PathLike) else url
    if isinstance(text, str) and "\0" not in text:
        if text.startswith(CLOUDS):
            try:
                from stoker.client.origins.cloud import CloudOrigin
            except ModuleNotFoundError as error:
                raise missing_extra(error, "cloud") from error
            return CloudOrigin(text)
        if text.startswith(NAMED):
            from stoker.client.origins.store import StoreOrigin  # only now, since a store's buckets import this

            return StoreOrigin(text)
        if text.startswith("/"):
            return FolderOrigin(text, mounted)
        if text.startswith("file:///"):
            return FolderOrigin(unquote(text.removeprefix("file://")))
    raise InvalidInput(
        f"{text!r:.200} is no origin; give an absolute directory, or a URL that starts with {', '.join(CLOUDS)} or "
        "stoker+NAME://"
    )
