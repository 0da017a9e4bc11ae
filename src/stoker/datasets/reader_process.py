"""The process that reads ahead, and its parent's handle on it.

A request and its bytes lie in their shared memory; the socket says only where, and when.
"""

import mmap
import os
import socket
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from stoker.client.helper import Helper, is_readable
from stoker.datasets.storage.base import Piece, Storage
from stoker.errors import StokerError

_MERGED_BYTES = 16 * 2**20
_FIRST_FAR_BYTES, _GROWTH = 4 * 2**20, 1.125  # the loop has no lead yet, and would wait for all of a large read
_MESSAGE_BYTES = 4096


class Request(msgspec.Struct, array_like=True):
    storage: int
    offset: int  # of the pieces' bytes, one after another
    size: int
    list_bytes: int  # of the list of pieces, which follows them


class Reply(msgspec.Struct, array_like=True):
    """One for each request, in order, after one that says that the process is ready."""

    filled: bool
    counts: dict[str, int] = {}


class ReaderProcess:
    """Any failure is an OSError, after which it can only be closed."""

    def __init__(self, storages: Sequence[Storage], memory_bytes: int) -> None:
        with open(os.memfd_create("stoker-read-ahead"), "rb+") as file:
            file.truncate(memory_bytes)
            self.memory = memoryview(mmap.mmap(file.fileno(), memory_bytes))
            self._helper = Helper(_serve, storages, file.fileno(), socket.SOCK_SEQPACKET)
        self._socket = self._helper.line

    def send(self, request: Request) -> None:
        self._socket.send(msgspec.msgpack.encode(request), socket.MSG_NOSIGNAL)

    def receive(self, within_seconds: float) -> Reply | None:
        if not is_readable(self._socket, within_seconds):
            return None
        if not (message := self._socket.recv(_MESSAGE_BYTES)):
            raise ConnectionError("it has ended")
        return msgspec.msgpack.decode(message, type=Reply)

    def hang_up(self) -> None:
        """From any thread: have `receive` fail at once."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._helper.close()


def _serve(storages: list[Storage], line: socket.socket, memory_fd: int) -> None:
    memory = memoryview(mmap.mmap(memory_fd, 0))
    with suppress(StokerError):
        for storage in storages:
            storage.read_range(0, 0, 1)  # maps its index, and connects
        line.send(msgspec.msgpack.encode(Reply(True)))
        merged_bytes = _FIRST_FAR_BYTES if any(storage.is_far for storage in storages) else _MERGED_BYTES
        while True:
            requests: list[Request] = []
            while sum(r.size for r in requests) < merged_bytes and is_readable(line, 0 if requests else None):
                if not (message := line.recv(_MESSAGE_BYTES)):
                    return
                requests.append(msgspec.msgpack.decode(message, type=Request))
            for reply in _fill(storages, memory, requests):
                line.send(msgspec.msgpack.encode(reply))
            merged_bytes = min(int(_GROWTH * merged_bytes), _MERGED_BYTES)


def _fill(storages: list[Storage], memory: memoryview, requests: list[Request]) -> list[Reply]:
    """Read all that is wanted of each storage at once, and in the order that it lies in."""
    replies = [Reply(False) for _ in requests]
    for number in {request.storage for request in requests}:
        own = [(request, reply) for request, reply in zip(requests, replies, strict=True) if request.storage == number]
        reads = []
        for request, _ in own:
            at, end = request.offset, request.offset + request.size
            for piece in msgspec.msgpack.decode(memory[end : end + request.list_bytes], type=list[Piece]):
                reads.append((piece, memory[at : (at := at + piece[2] - piece[1])]))
        reads.sort(key=lambda read: read[0][:2])
        before = (counters := storages[number].counters()).totals()
        with suppress(StokerError):  # the parent meets it again, at the batch that it belongs to
            storages[number].read_into([piece for piece, _ in reads], [target for _, target in reads])
            for _, reply in own:
                reply.filled = True
        own[0][1].counts = {name: total - before[name] for name, total in counters.totals().items()}
    return replies
