"""Serves a service on a socket, with a thread for each connection.

Nothing a peer sends can end the server, and until its token has been checked a peer cannot make it hold
more than a few kilobytes.
"""

import logging
import operator
import os
import socket
import struct
import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

from stoker.errors import AccessDenied, Failure, InvalidInput, StokerError
from stoker.format.checksum import crc32c
from stoker.format.tokens import Claims
from stoker.transport.buffers import BufferPool
from stoker.transport.service import (
    DIRECT_BYTES,
    NO_PAYLOAD,
    DirectFile,
    FileRange,
    OpenFile,
    Service,
    decode_request,
    read_range,
)
from stoker.transport.wire import HEADER_BYTES, Header, damaged, decode_header, encode_message, join_address

_log = logging.getLogger(__name__)

_MAX_CONNECTIONS = 8192
_MAX_PAYLOADS = 16  # large ones being received or handled at once; others wait in their sockets
_SILENCE_SECONDS = 120  # a peer that neither sends nor receives for this long is dropped
_STALLED_SECONDS = 5  # sooner, in the middle of a payload, since others may be waiting for its turn
_ANONYMOUS_BYTES = 4096
_SENDFILE_BYTES = 32 * 1024  # below this, gathering ranges into one send is cheaper
_GATHER_BYTES = 256 * 1024

_length = operator.itemgetter(2)


def _set_timeout(connection: socket.socket, option: int, seconds: int) -> None:
    """Unlike `settimeout`, this costs no poll before each call."""
    connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))


def _receive_into(connection: socket.socket, target: memoryview) -> None:
    while target:
        count = connection.recv_into(target, 0, socket.MSG_WAITALL)
        if not count:
            raise ConnectionResetError
        target = target[count:]


def _receive(connection: socket.socket, size: int) -> bytes:
    data = connection.recv(size, socket.MSG_WAITALL) if size else b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data), socket.MSG_WAITALL)):
            raise ConnectionResetError
        data += more
    return data


def _discard(connection: socket.socket, size: int) -> None:
    while size:
        size -= len(_receive(connection, min(size, _ANONYMOUS_BYTES * 16)))


def _send_file(connection: socket.socket, file: OpenFile, offset: int, length: int) -> int:
    """Send what can be read of a range, and return how much that was."""
    done = 0
    with suppress(OSError):  # if the fault is the socket's, the next send meets it too
        while done < length and (count := os.sendfile(connection.fileno(), file.fd, offset + done, length - done)):
            done += count
    return done


def _send_ranges(connection: socket.socket, message: bytes, ranges: Sequence[FileRange], buffer: memoryview) -> None:
    """Large ranges go straight from the page cache to the socket. Small ones are gathered in `buffer` first."""
    used, capacity = len(message), len(buffer)
    buffer[:used] = message
    for file, offset, length in ranges:
        if length < _SENDFILE_BYTES and used + length <= capacity:
            read_range(file, offset, buffer[used : (used := used + length)])
            continue
        done = 0
        if length >= _SENDFILE_BYTES and file:
            if used:
                connection.sendall(buffer[:used], socket.MSG_MORE)
            used, done = 0, _send_file(connection, file, offset, length)
        while done < length:
            if used == capacity:
                connection.sendall(buffer, socket.MSG_MORE)
                used = 0
            count = min(length - done, capacity - used)
            read_range(file, offset + done, buffer[used : used + count])
            used += count
            done += count
    if used:
        connection.sendall(buffer[:used])


def _send_direct(connection: socket.socket, message: bytes, ranges: Sequence[FileRange], buffer: memoryview) -> None:
    connection.sendall(message)
    for file, offset, length in ranges:
        if isinstance(file, DirectFile):
            for piece in file.pieces(offset, length, buffer):
                connection.sendall(piece)
        else:
            _send_ranges(connection, b"", [(file, offset, length)], buffer)


class Server:
    def __init__(self, service: Service, host: str, port: int) -> None:
        self._service = service
        self._buffers = BufferPool(idle_bytes=128 * 2**20)
        self._connections = threading.Semaphore(_MAX_CONNECTIONS)
        self._payloads = threading.Semaphore(_MAX_PAYLOADS)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._listener = socket.create_server((host, port), family=family, backlog=1024)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise InvalidInput(f"cannot listen on {host}:{port}: {reason}; choose another host or port") from error
        self.address = join_address(host, self._listener.getsockname()[1])

    def start(self) -> None:
        threading.Thread(target=self._accept, name="stoker-accept", daemon=True).start()

    def close(self) -> None:
        """Stop taking connections."""
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            self._connections.acquire()
            try:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors or threads, until a connection ends
                self._connections.release()
                time.sleep(0.05)

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            try:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                    _set_timeout(connection, option, _SILENCE_SECONDS)
                while True:
                    self._answer(connection, decode_header(_receive(connection, HEADER_BYTES)))
            except StokerError as error:  # not a header, so there is no telling where the next message starts
                connection.sendall(encode_message(Failure.of(error)))
            finally:
                self._connections.release()

    def _answer(self, connection: socket.socket, header: Header) -> None:
        try:
            reply, ranges = self._take_request(connection, header)
            payload_bytes = sum(map(_length, ranges))
            message = encode_message(reply, b"", payload_bytes)
        except StokerError as error:
            message, payload_bytes = encode_message(Failure.of(error)), 0
        if not payload_bytes:
            connection.sendall(message)
        elif any(type(file) is DirectFile for file, _, _ in ranges):
            with self._buffers.borrow(DIRECT_BYTES) as buffer:
                _send_direct(connection, message, ranges, buffer)
        elif payload_bytes < _SENDFILE_BYTES:  # too little to be worth a borrowed buffer
            _send_ranges(connection, message, ranges, memoryview(bytearray(len(message) + payload_bytes)))
        else:
            with self._buffers.borrow(max(_GATHER_BYTES, len(message))) as buffer:
                _send_ranges(connection, message, ranges, buffer)

    def _take_request(self, connection: socket.socket, header: Header) -> tuple[Any, Sequence[FileRange]]:
        """Read the rest of the message, whether or not it is refused, and act on it."""
        unread = max(0, header.body_bytes - _ANONYMOUS_BYTES)
        data = _receive(connection, header.token_bytes + header.body_bytes - unread)
        try:
            claims = self._service.authenticate(data[: header.token_bytes])
            if unread and not claims:
                raise AccessDenied("the request has no token; connect with a key")
            if header.payload_bytes and not (claims and claims.lease):
                raise AccessDenied("the request has no token with a lease, which sending data takes")
        except StokerError:
            _discard(connection, unread + header.payload_bytes)
            raise
        if unread:
            data += _receive(connection, unread)
        if not header.payload_bytes:
            return self._handle(header, data, claims, NO_PAYLOAD)
        turn = self._payloads if header.payload_bytes > _GATHER_BYTES else nullcontext()
        with turn, self._buffers.borrow(header.payload_bytes) as payload:
            _set_timeout(connection, socket.SO_RCVTIMEO, _STALLED_SECONDS)
            _receive_into(connection, payload)
            _set_timeout(connection, socket.SO_RCVTIMEO, _SILENCE_SECONDS)
            return self._handle(header, data, claims, payload)

    def _handle(
        self, header: Header, data: bytes, claims: Claims | None, payload: memoryview
    ) -> tuple[Any, Sequence[FileRange]]:
        if crc32c(data) != header.crc:
            raise damaged()
        try:
            return self._service.handle(decode_request(self._service, data[header.token_bytes :]), claims, payload)
        except StokerError:
            raise
        except Exception as error:
            _log.exception("a request failed unexpectedly")
            raise StokerError(f"the server failed unexpectedly ({error!r}); see its log") from error
