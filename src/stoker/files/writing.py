"""Files that are open for writing, and fsspec's transactions. Only a clean close, or a clean end, commits."""

import io
import os
from contextlib import suppress
from typing import Any, Self

import fsspec.transaction

from stoker.client.arguments import conditions_of
from stoker.client.bucket import Bucket
from stoker.client.files import ObjectWriter
from stoker.client.upload import Upload
from stoker.errors import InvalidInput, StokerError


class Transaction(fsspec.transaction.Transaction):  # type: ignore[misc]
    """The files are parts of an upload, which one commit publishes. After a kill it ends with its lease."""

    def __init__(self, fs: Any, **options: Any) -> None:
        super().__init__(fs, **options)
        self._bucket = ""
        self._upload: Upload | None = None
        self._conditions: dict[str, bytes | None] = {}
        self._writers: dict[str, ObjectWriter] = {}
        self._depth = 0  # an inner one is part of the outer
        self._failed = False
        self.pid = os.getpid()

    def __enter__(self) -> Self:
        if not self._depth:
            self.start()
        self._depth += 1
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        self._depth -= 1
        self._failed |= kind is not None
        if not self._depth and self.pid == os.getpid():
            self.complete(not self._failed)
            if self._failed and not kind:
                raise InvalidInput("a transaction inside this one failed, so nothing was written; run it all again")

    def open(self, bucket: Bucket, key: str, if_absent: bool, if_version: str | None) -> ObjectWriter:
        if self._upload is None:
            self._bucket, self._upload = bucket.name, bucket._leased_upload()
        if bucket.name != self._bucket:
            raise InvalidInput(f"a transaction covers one bucket, and this is of {self._bucket!r}; use one for each")
        if (earlier := self._writers.get(key)) and (if_absent or if_version or not earlier.closed):
            raise InvalidInput(f"{key!r} has been opened in this transaction already; write all of it through one file")
        self._conditions |= conditions_of(key, if_absent, if_version)
        self._writers[key] = writer = self._upload.open(key)
        return writer

    def complete(self, commit: bool = True) -> None:
        upload, self._upload = self._upload, None
        unfinished = [writer for writer in self._writers.values() if not writer.closed]
        self.files.clear()
        super().complete(commit)
        if upload is None:
            return
        try:
            if commit and unfinished:
                raise InvalidInput(f"{unfinished[0].name!r} is still open, so nothing was written; close it first")
            if commit:
                upload._publish_if(self._conditions)
                upload = None
        finally:
            for writer in unfinished:
                writer.abort()
            if upload:
                with suppress(StokerError):
                    upload.abort()


class Compressed(io.BufferedIOBase):
    """Some compressors leave their file open, counting on its finalizer to commit; others close it from their own."""

    def __init__(self, compressor: Any, file: ObjectWriter) -> None:
        self._compressor, self._file = compressor, file

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._compressor.write(data)
        return memoryview(data).nbytes

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._compressor.close()
            self._file.close()

    def _dealloc_warn(self, wrapper: object) -> None:
        self.__del__()

    def __del__(self) -> None:
        self._file._discard()
        with suppress(ValueError, OSError):
            self.close()
