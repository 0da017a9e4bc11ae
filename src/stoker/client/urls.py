"""`stoker://bucket/key` and `stoker://bucket@snapshot/key`. The key is literal, never percent-decoded."""

from dataclasses import dataclass, replace
from typing import Self

from stoker.errors import InvalidInput
from stoker.format.limits import check_bucket_name, check_prefix, check_snapshot_name

SCHEME = "stoker://"


@dataclass(frozen=True)
class Url:
    bucket: str
    key: str = ""
    snapshot: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (isinstance(text, str) and text.startswith(SCHEME)):
            raise InvalidInput(f"{str(text)!r} is not a Stoker URL; write stoker://bucket/key")
        authority, _, key = text.removeprefix(SCHEME).partition("/")
        bucket, at, snapshot = authority.partition("@")
        check_bucket_name(bucket)
        if at:
            check_snapshot_name(snapshot)
        check_prefix(key, "key")
        return cls(bucket, key, snapshot if at else None)

    @property
    def folder(self) -> str:
        """The prefix of what is under this URL, so that `data` does not take in `data2/`."""
        return self.key if not self.key or self.key.endswith("/") else self.key + "/"

    def with_key(self, key: str) -> Self:
        return replace(self, key=key)

    def __str__(self) -> str:
        return f"{SCHEME}{self.bucket}{f'@{self.snapshot}' if self.snapshot else ''}/{self.key}"
