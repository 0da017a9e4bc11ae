"""The process that reads ahead, and its parent's handle on it.

In a thread, reading would wait for the training loop's turn at the interpreter after each system call. The process
runs none of the user's code and ends with its parent. The two share one piece of memory that has no name, so a
kill leaves nothing behind. A request and its bytes lie there; the socket says only where, and when.
"""

import mmap
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from stoker.datasets.storage.base import Piece, Storage
from stoker.errors import StokerError

_MERGED_BYTES = 16 * 2**20
_MESSAGE_BYTES = 4096
_PARENT_SECONDS = 1.0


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
        setup, self._parent = pickle.dumps(storages), os.getpid()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, open(os.memfd_create("stoker-read-ahead"), "rb+") as file:
            file.write(setup)
            file.truncate(max(memory_bytes, len(setup)))
            self.memory = memoryview(mmap.mmap(file.fileno(), memory_bytes))
            descriptors = theirs.fileno(), file.fileno()
            program = f"import sys; sys.path += {list(map(str, sys.path))!r}; import {__name__} as m; m.serve"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"{program}{(self._parent, *descriptors)}"],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                process_group=0,
            )

    def send(self, request: Request) -> None:
        self._socket.send(msgspec.msgpack.encode(request), socket.MSG_NOSIGNAL)

    def receive(self, within_seconds: float) -> Reply | None:
        if not _readable(self._socket, within_seconds):
            return None
        if not (message := self._socket.recv(_MESSAGE_BYTES)):
            raise ConnectionError("it has ended")
        return msgspec.msgpack.decode(message, type=Reply)

    def hang_up(self) -> None:
        """From any thread: have `receive` fail at once."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
        if os.getpid() == self._parent:
            self._process.kill()
            self._process.wait()


def _readable(line: socket.socket, within_seconds: float) -> bool:
    (poll := select.poll()).register(line, select.POLLIN)
    return bool(poll.poll(within_seconds * 1000))


def serve(parent: int, socket_fd: int, memory_fd: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # a scheduler's notice is for the parent
        signal.signal(number, signal.SIG_IGN)
    line, memory = socket.socket(fileno=socket_fd), memoryview(mmap.mmap(memory_fd, 0))
    with suppress(ConnectionError, StokerError):
        storages: list[Storage] = pickle.loads(memory)
        for storage in storages:
            storage.read_range(0, 0, 1)  # maps its index, and connects
        line.send(msgspec.msgpack.encode(Reply(True)))
        while os.getppid() == parent:  # its other children may hold the socket open
            requests: list[Request] = []
            while sum(r.size for r in requests) < _MERGED_BYTES and _readable(line, 0 if requests else _PARENT_SECONDS):
                if not (message := line.recv(_MESSAGE_BYTES)):
                    return
                requests.append(msgspec.msgpack.decode(message, type=Request))
            for reply in _fill(storages, memory, requests):
                line.send(msgspec.msgpack.encode(reply))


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
