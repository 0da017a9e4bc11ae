"""The node service: who it is, and what a token lets a caller do with its chunks."""

import functools
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from stoker.errors import AccessDenied, Corrupt, InvalidInput, NotFound, Unavailable, from_os_error
from stoker.format.checksum import page_table
from stoker.format.chunk import HEADER_BYTES, ChunkHeader
from stoker.format.ids import new_id
from stoker.format.tokens import Claims, Right, Verifier, digest_of
from stoker.node.chunks import ChunkFiles
from stoker.node.disk import Disk
from stoker.node.messages import DeleteChunks, ListChunks, ReadChunks, ReadHeaders, WriteChunk
from stoker.node.prefetch import prefetch
from stoker.transport.service import FileRange, OpenFile

FORMAT = 1

_Request = WriteChunk | ReadChunks | ListChunks | ReadHeaders | DeleteChunks


class _Identity(msgspec.Struct):
    format: int
    store: str = ""
    node: str = ""


def _identify(path: Path, store: bytes, disk: Disk) -> bytes:
    """The id of the node that lives in `path`. An empty directory is a new node."""
    file, unsynced = path / "node.json", path / "node.json.creating"
    try:
        if path.is_symlink() and not path.exists():
            raise Unavailable(f"{path} is a link to {path.readlink()}, which is missing; mount that disk")
        if not file.exists():
            if any(path.glob("chunks/*/*")):
                raise InvalidInput(f"{path} holds chunks but no node.json; put it back, or empty the directory")
            disk.make_directory(path)
            disk.make_directory(path / "chunks")
            disk.sync_directory(path.parent)
            with suppress(FileExistsError):
                disk.create(unsynced)
            disk.replace(file, msgspec.json.encode(_Identity(FORMAT, store.hex(), new_id().hex())))
            disk.remove(unsynced)
        elif unsynced.exists():  # its maker was stopped, so a power cut could still take the id that we report
            disk.sync_directory(path)
            disk.remove(unsynced)
        identity = msgspec.json.decode(file.read_bytes(), type=_Identity)
        node = bytes.fromhex(identity.node)
    except OSError as error:
        raise from_os_error(error, f"open the node in {path}") from error
    except (msgspec.DecodeError, ValueError) as error:
        raise Corrupt(f"{file} is damaged ({error}); put it back, or empty the directory") from error
    if identity.format != FORMAT:
        raise InvalidInput(f"{path} has format {identity.format}, but this release reads {FORMAT}; upgrade Stoker")
    if identity.store != store.hex():
        raise InvalidInput(f"{path} is a node of another store; move it away")
    return node


def store_of(path: Path) -> str | None:
    """The store that the node in `path` belongs to, if there is a node and it can say."""
    with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode((path / "node.json").read_bytes(), type=_Identity).store
    return None


class Node:
    requests = msgspec.msgpack.Decoder(_Request)

    def __init__(
        self,
        path: Path,
        store: bytes,
        public_key: bytes,
        *,
        sharing: int = 1,
        disk: Disk | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.path = path
        self._disk = disk or Disk()
        self.id = _identify(path, store, self._disk)
        self.files = ChunkFiles(path / "chunks", self._disk, sharing)
        self._verifier = Verifier(store, public_key)
        self._clock = clock

    def space(self) -> tuple[int, int]:
        """Free and total bytes. Raises if the directory has been emptied or swapped, which ends this node."""
        try:
            if self.id.hex().encode() not in (self.path / "node.json").read_bytes():
                raise NotFound(f"{self.path} now holds another node")
            return self._disk.space(self.path / "node.json")
        except OSError as error:
            raise from_os_error(error, f"find the node in {self.path}") from error

    def authenticate(self, token: bytes) -> Claims:
        if not token:
            raise AccessDenied("this is the address of a node; connect to the catalog's")
        return self._verifier.verify(token, self._clock())

    def handle(self, request: _Request, claims: Claims | None, payload: memoryview) -> tuple[Any, Sequence[FileRange]]:
        assert claims
        if request.node != self.id:
            raise Unavailable("another node has taken over its address")
        self.files.close_stale()
        match request:
            case ReadChunks() if claims.right.grants(Right.READ):
                return self._read(request, claims)
            case WriteChunk() if claims.right.grants(Right.WRITE):
                self._write(claims, payload)
            case ListChunks() if claims.right is Right.ADMIN:
                return self.files.sizes(range(request.first, request.stop)), ()
            case ReadHeaders() if claims.right is Right.ADMIN:
                return self._headers(request.chunks), ()
            case DeleteChunks() if claims.right is Right.DELETE and claims.digest == digest_of(self.id, request.chunks):
                self.files.delete(request.chunks)
            case _:
                raise AccessDenied(f"the token does not allow {type(request).__name__} on this node")
        return None, ()

    def _read(self, request: ReadChunks, claims: Claims) -> tuple[dict[bytes, str], list[FileRange]]:
        problems: dict[bytes, str] = {}
        ranges: list[FileRange] = []
        open_chunk = functools.cache(self._open_fresh) if request.fresh else self.files.open
        for chunk, offset, length in request.ranges:
            try:
                file, bucket = open_chunk(chunk)
            except (NotFound, Corrupt) as error:
                problems[chunk] = str(error)
                ranges.append((None, 0, length))
                continue
            if bucket != claims.bucket:
                raise AccessDenied("the chunk belongs to another bucket than the token")
            ranges.append((file, offset, length))
        if len(ranges) > 2 and not request.fresh:  # more than one range and its chunk's header
            prefetch(ranges)
        return problems, ranges

    def _open_fresh(self, chunk: bytes) -> tuple[OpenFile, bytes]:
        file, header = self.files.check(chunk)
        return file, header.bucket

    def _headers(self, chunks: list[bytes]) -> list[ChunkHeader]:
        headers = []
        for chunk in chunks:
            with suppress(NotFound, Corrupt):
                headers.append(self.files.check(chunk)[1])
        return headers

    def _write(self, claims: Claims, payload: memoryview) -> None:
        header = ChunkHeader.decode(payload[:HEADER_BYTES])
        if not (claims.lease and header.chunk.startswith(claims.lease)):
            raise AccessDenied("the chunk is not under the token's lease")
        if (header.store, header.bucket) != (claims.store, claims.bucket):
            raise AccessDenied("the chunk belongs to another bucket than the token")
        data = payload[HEADER_BYTES:]
        if len(data) != header.chunk_length or page_table(data) != header.own_table:
            raise Corrupt("the chunk changed on its way to the node; do not change a buffer while it is written")
        self.files.write(header.chunk, payload)
