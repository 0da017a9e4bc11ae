"""Changing what versions are made of, and taking them away. Blocks that lose a reference are left for review."""

from collections.abc import Iterable

from stoker.catalog.context import Context


def drop_extents(context: Context, versions: list[bytes]) -> None:
    blocks = context.rows_in("SELECT DISTINCT block FROM extents WHERE version IN ({})", versions)
    context.rows_in("DELETE FROM extents WHERE version IN ({})", versions)
    context.rows_in("DELETE FROM borrowings WHERE version IN ({})", versions)
    context.db.executemany("UPDATE blocks SET review = TRUE WHERE id = ?", set(blocks))


def drop_versions(context: Context, versions: list[bytes]) -> None:
    drop_extents(context, versions)
    context.rows_in("DELETE FROM versions WHERE id IN ({})", versions)


def add_borrowings(context: Context, borrowings: Iterable[tuple[str, bytes]]) -> None:
    """Each version has been composed from the object that the origin has under that key."""
    rows = [(context.claims.bucket, key.encode(), version) for key, version in borrowings]
    context.db.executemany("INSERT INTO borrowings VALUES (?, ?, ?)", rows)
