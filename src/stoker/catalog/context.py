"""What every request's function is handed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stoker.catalog.database import Connection
from stoker.catalog.vault import Vault
from stoker.errors import StaleToken
from stoker.format.tokens import Claims

_LIST_SIZES = (1, 8, 64, 256)


@dataclass(slots=True)
class Context:
    db: Connection  # inside the request's transaction
    claims: Claims
    now: float
    vault: Vault
    embedded_nodes: frozenset[bytes] | None  # in an embedded store, the nodes that this process could open

    def row(self, sql: str, *parameters: object) -> Any:
        return self.db.execute(sql, parameters).fetchone()

    def rows(self, sql: str, *parameters: object) -> list[Any]:
        return self.db.execute(sql, parameters).fetchall()

    def run(self, sql: str, *parameters: object) -> int:
        """Returns how many rows were changed."""
        return self.db.execute(sql, parameters).rowcount

    def rows_in(self, sql: str, values: Sequence[object], *parameters: object) -> Iterator[Any]:
        """The rows of a query whose last parameter is `IN ({})`, for any number of distinct `values`."""
        for at in range(0, len(values), _LIST_SIZES[-1]):
            some = values[at : at + _LIST_SIZES[-1]]
            # Padded to one of a few sizes, because preparing a statement costs more than running it.
            size = next(size for size in _LIST_SIZES if size >= len(some))
            padding = (some[-1],) * (size - len(some))
            yield from self.rows(sql.format("?," * (size - 1) + "?"), *parameters, *some, *padding)

    def sequence(self) -> int:
        """The latest sequence number of the token's bucket."""
        row = self.row("SELECT sequence FROM buckets WHERE id = ? AND name IS NOT NULL", self.claims.bucket)
        if row is None:
            raise StaleToken("the bucket has been deleted")
        return int(row[0])
