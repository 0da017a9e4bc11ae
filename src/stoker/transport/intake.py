"""What a server does with a request however it came: check who sent it, wait for its turn, and carry it out.

Until its token has been checked, a peer cannot make the server hold more than a few kilobytes.
"""

import logging
import socket
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from stoker.errors import AccessDenied, StokerError
from stoker.format.checksum import crc32c
from stoker.format.tokens import Claims
from stoker.transport.buffers import BufferPool
from stoker.transport.connection import discard, receive, receive_payload
from stoker.transport.service import (
    NO_PAYLOAD,
    NOTICE_SECONDS,
    FileRange,
    Gate,
    Leave,
    Request,
    Service,
    decode_request,
)
from stoker.transport.wire import BUSY, GO, SMALL_BYTES, TAKEN, Header, damaged, frame

_log = logging.getLogger(__name__)

_MAX_PAYLOADS = 32  # large ones in memory at once, whatever a gate lets in
_ANONYMOUS_BYTES = 4096


class Turn(list[Leave]):
    """What a request holds while it is served. It costs a small read less than an ExitStack would."""

    def close(self) -> None:
        while self:
            self.pop()()


class Intake:
    def __init__(self, service: Service, gate: Gate | None) -> None:
        self.service = service
        self.buffers = BufferPool(idle_bytes=128 * 2**20)
        self._gate = gate
        self._payloads = threading.Semaphore(_MAX_PAYLOADS)

    def read(self, connection: socket.socket, header: Header) -> tuple[Claims | None, bytes]:
        """A message's claims and body. If it is refused, all of it that was sent is read."""
        unread = max(0, header.body_bytes - _ANONYMOUS_BYTES)
        data = receive(connection, header.token_bytes + header.body_bytes - unread)
        try:
            claims = self.service.authenticate(data[: header.token_bytes])
            if unread:
                if not claims:
                    raise AccessDenied("the request has no token; connect with a key")
                data, unread = data + receive(connection, unread), 0
            if crc32c(data) != header.crc:
                raise damaged()
        except StokerError:
            discard(connection, unread)
            self.skip_payload(connection, header)
            raise
        return claims, data[header.token_bytes :]

    def skip_payload(self, connection: socket.socket, header: Header) -> None:
        """A large one is not sent until it has been asked for."""
        discard(connection, header.payload_bytes if header.payload_bytes <= SMALL_BYTES else 0)

    def admit(
        self,
        connection: socket.socket,
        header: Header,
        body: bytes,
        claims: Claims | None,
        turn: Turn,
        announced: int = 0,
    ) -> tuple[Request[Any], memoryview]:
        """Decode a request, wait until it is its turn, and receive its payload. Both last until `turn` is closed.

        For a payload that is only `announced`, this returns the buffer that it is to fill.
        """
        size = announced or header.payload_bytes
        try:
            if size and not (claims and claims.lease):
                raise AccessDenied("the request has no token with a lease, which sending data takes")
            request = decode_request(self.service, body)
        except StokerError:
            self.skip_payload(connection, header)
            raise
        if claims and (cost := size or request.reply_bytes()):
            self._wait(connection, claims, cost, bool(size), turn)
        if not size:
            return request, NO_PAYLOAD
        payload = self.buffers.take(size)[:size]
        turn.append(partial(self.buffers.give, payload))
        if not announced:
            receive_payload(connection, payload)
            if size > SMALL_BYTES:
                connection.sendall(frame(TAKEN))
        return request, payload

    def _wait(self, connection: socket.socket, claims: Claims, size: int, writing: bool, turn: Turn) -> None:
        """The sender of a large payload is told when to go on, and so is any who has been told that we are busy."""
        told = False

        def on_busy() -> None:
            nonlocal told
            told = True
            connection.sendall(frame(BUSY))

        if self._gate and (leave := self._gate.enter(claims, size, writing, on_busy)):
            turn.append(leave)
        if large := writing and size > SMALL_BYTES:
            while not self._payloads.acquire(timeout=NOTICE_SECONDS):
                on_busy()
            turn.append(self._payloads.release)
        if told or large:
            connection.sendall(frame(GO))

    def handle(self, request: Any, claims: Claims | None, payload: memoryview) -> tuple[Any, Sequence[FileRange]]:
        try:
            return self.service.handle(request, claims, payload)
        except StokerError:
            raise
        except Exception as error:
            _log.exception("a request failed unexpectedly")
            raise StokerError(f"the server failed unexpectedly ({error!r}); see its log") from error
