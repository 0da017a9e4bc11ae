"""Calls across sockets: many at once, non-blocking, polled in the calling thread.

A connection carries one call at a time. It is used again only after a complete reply,
so a late reply can never land in a buffer that has been handed back.
"""

import errno
import os
import select
import socket
import time
from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import Any

import msgspec

from stoker.errors import Failure, InvalidInput, StokerError, Unavailable
from stoker.format.checksum import crc32c
from stoker.transport.service import UNDECODABLE, Call, reply_decoder
from stoker.transport.wire import HEADER_BYTES, damaged, decode_header, encode_message, split_address

_IDLE_CONNECTIONS = 16  # kept per address
_BUFFERS_PER_SYSCALL = 512  # below IOV_MAX
_PATIENCES_PER_CALL = 20  # a service that trickles cannot hold a call for ever

_Buffer = Any  # bytes, a bytearray or a view of bytes
# Each step yields the socket and event that it waits for.
_Steps = Generator[tuple[int, int], None, None]


class Silent(Unavailable):
    """The service took the connection, or seemed to, and then said nothing."""


def _rest(views: Sequence[_Buffer], count: int) -> list[_Buffer]:
    """What is left of `views` after their first `count` bytes."""
    for at, view in enumerate(views):
        if count < len(view):
            return [memoryview(view)[count:], *views[at + 1 :]]
        count -= len(view)
    return []


def _send(connection: socket.socket, views: Sequence[_Buffer], size: int) -> _Steps:
    while True:
        try:
            count = connection.sendmsg(views, (), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            count = 0
        if not (size := size - count):
            return
        views = _rest(views, count)
        yield connection.fileno(), select.POLLOUT


def _receive(connection: socket.socket, views: Sequence[_Buffer], size: int) -> _Steps:
    while size:
        try:
            count = connection.recvmsg_into(views[:_BUFFERS_PER_SYSCALL])[0]
        except BlockingIOError:
            pass
        else:
            if not count:
                raise ConnectionResetError(errno.ECONNRESET, "the connection was closed")
            if not (size := size - count):
                return
            views = _rest(views, count)
        yield connection.fileno(), select.POLLIN


def _connect(address: str) -> Generator[tuple[int, int], None, socket.socket]:
    code = errno.EADDRNOTAVAIL
    try:
        candidates = socket.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise InvalidInput(f"{address!r} is not a host name; check the address") from error
    for family, kind, protocol, _, target in candidates:
        connection = socket.socket(family, kind, protocol)
        try:
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if (code := connection.connect_ex(target)) == errno.EINPROGRESS:
                yield connection.fileno(), select.POLLOUT
                code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        finally:
            if code:
                connection.close()
        if not code:
            return connection
    raise OSError(code, os.strerror(code))


def _take_open(idle: list[socket.socket]) -> socket.socket | None:
    """An idle connection that the service has not closed. Sending on a closed one would count as sent."""
    while True:
        try:
            connection = idle.pop()
        except IndexError:
            return None
        poll = select.poll()
        poll.register(connection, select.POLLIN)
        if not poll.poll(0):
            return connection
        connection.close()


def _exchange(connection: socket.socket, call: Call[Any], message: bytes, payload_bytes: int) -> _Steps:
    call.sent = True
    yield from _send(connection, (message, *call.send), len(message) + payload_bytes)
    yield connection.fileno(), select.POLLIN
    head = bytearray(HEADER_BYTES)
    yield from _receive(connection, (head,), HEADER_BYTES)
    try:
        header = decode_header(head)
    except InvalidInput as error:
        # A caller with a token has been understood before. Its request may have been carried out, so it must try again.
        kind = Unavailable if call.token else InvalidInput
        raise kind(f"{call.address}: {error}; check the address") from None
    targets = () if header.failed else call.receive
    if header.payload_bytes != sum(map(len, targets)):
        raise Unavailable("the reply has the wrong length")
    body = bytearray(header.body_bytes)
    yield from _receive(connection, (body, *targets), header.body_bytes + header.payload_bytes)
    if crc32c(body) != header.crc:
        raise damaged()
    try:
        if header.failed:
            call.error = msgspec.msgpack.decode(body, type=Failure).error()
        else:
            call.reply = reply_decoder(type(call.request)).decode(body)
    except UNDECODABLE as error:
        raise Unavailable(f"the reply was not understood ({error}); run one release on both sides") from error


class TcpTransport:
    def __init__(self) -> None:
        self._idle: defaultdict[str, list[socket.socket]] = defaultdict(list)

    def run(self, calls: Sequence[Call[Any]], patience_seconds: float) -> None:
        poll = select.poll()
        waiting: dict[int, tuple[float, int, Call[Any], _Steps]] = {}  # by socket, with when to give up first
        deadline = time.monotonic() + patience_seconds * _PATIENCES_PER_CALL
        ready = [(call, self._perform(call)) for call in calls]
        try:
            while True:
                for call, steps in ready:
                    if awaited := next(steps, None):
                        fd, event = awaited
                        poll.register(fd, event)
                        waiting[fd] = min(time.monotonic() + patience_seconds, deadline), fd, call, steps
                if not waiting:
                    return
                give_up, quietest, call, steps = min(waiting.values())
                remaining = give_up - time.monotonic()
                ready = []
                # Even when late, look first: a pause of ours is not their silence.
                for fd, _ in poll.poll(max(remaining, 0) * 1000):
                    if give_up < deadline or remaining > 0:
                        poll.unregister(fd)
                        ready.append(waiting.pop(fd)[2:])
                if remaining <= 0 and quietest in waiting:
                    del waiting[quietest]
                    poll.unregister(quietest)
                    steps.close()
                    call.error = Silent(f"{call.address} did not answer for {patience_seconds:.3g} s")
        except BaseException:
            for _, steps in [*ready, *(entry[2:] for entry in waiting.values())]:
                steps.close()
            raise

    def _perform(self, call: Call[Any]) -> _Steps:
        idle = self._idle[call.address]
        connection = None
        try:
            payload_bytes = sum(map(len, call.send))
            message = encode_message(call.request, call.token, payload_bytes)
            connection = _take_open(idle) or (yield from _connect(call.address))
            yield from _exchange(connection, call, message, payload_bytes)
            if len(idle) < _IDLE_CONNECTIONS:
                kept, connection = connection, None
                idle.append(kept)
        except OSError as error:
            call.error = Unavailable(f"cannot reach {call.address}: {error.strerror or error}")
        except StokerError as error:
            call.error = Failure.of(error).error()  # with no traceback, whose frames would keep buffers exported
        finally:
            if connection:
                connection.close()

    def close(self) -> None:
        for idle in list(self._idle.values()):
            while idle:
                idle.pop().close()

    def __del__(self) -> None:
        self.close()
