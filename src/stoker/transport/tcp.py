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

from stoker.errors import InvalidInput, StokerError, Unavailable
from stoker.transport.service import Call, reply_decoder
from stoker.transport.wire import HEADER_BYTES, Failure, Header, encode_message, split_address

_IDLE_CONNECTIONS = 16  # kept per address
_BUFFERS_PER_SYSCALL = 512  # below IOV_MAX
_PATIENCES_PER_CALL = 20  # a service that trickles cannot hold a call for ever

# Each step yields the socket and event that it waits for.
_Steps = Generator[tuple[int, int], None, None]


class Silent(Unavailable):
    """The service took the connection, or seemed to, and then said nothing."""


def _advance(views: list[memoryview], first: int, count: int) -> int:
    """Drop `count` bytes from `views[first:]`, and return the index of the first view with any left."""
    while first < len(views) and count >= len(views[first]):
        count -= len(views[first])
        first += 1
    if count:
        views[first] = views[first][count:]
    return first


def _send(connection: socket.socket, views: list[memoryview]) -> _Steps:
    first = 0
    while True:
        try:
            count = connection.sendmsg(views[first : first + _BUFFERS_PER_SYSCALL], (), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            count = 0
        if (first := _advance(views, first, count)) == len(views):
            return
        yield connection.fileno(), select.POLLOUT


def _receive(connection: socket.socket, views: list[memoryview]) -> _Steps:
    first = _advance(views, 0, 0)
    while first < len(views):
        try:
            count = connection.recvmsg_into(views[first : first + _BUFFERS_PER_SYSCALL])[0]
        except BlockingIOError:
            pass
        else:
            if not count:
                raise ConnectionResetError(errno.ECONNRESET, "the connection was closed")
            if (first := _advance(views, first, count)) == len(views):
                return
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
        try:
            connection.recv(1)
        except BlockingIOError:
            return connection
        except OSError:
            pass
        connection.close()


def _exchange(connection: socket.socket, call: Call[Any], message: bytes) -> _Steps:
    call.sent = True
    yield from _send(connection, [memoryview(message), *(memoryview(part) for part in call.send)])
    yield connection.fileno(), select.POLLIN
    head = bytearray(HEADER_BYTES)
    yield from _receive(connection, [memoryview(head)])
    try:
        header = Header.decode(head)
    except InvalidInput as error:
        raise InvalidInput(f"{call.address}: {error}; check the address") from None
    if header.payload_bytes != (0 if header.failed else sum(map(len, call.receive))):
        raise Unavailable("the reply has the wrong length")
    body = bytearray(header.body_bytes)
    yield from _receive(connection, [memoryview(body), *(() if header.failed else call.receive)])
    header.verify(b"", body)
    try:
        if header.failed:
            call.error = msgspec.msgpack.decode(body, type=Failure).error()
        else:
            call.reply = reply_decoder(type(call.request)).decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Unavailable(f"the reply was not understood ({error}); run one release on both sides") from error


class TcpTransport:
    def __init__(self) -> None:
        self._idle: defaultdict[str, list[socket.socket]] = defaultdict(list)

    def run(self, calls: Sequence[Call[Any]], patience_seconds: float) -> None:
        poll = select.poll()
        waiting: dict[int, tuple[Call[Any], _Steps, float]] = {}  # by socket: call, steps, when to give up
        now = time.monotonic()
        deadline = now + patience_seconds * _PATIENCES_PER_CALL

        def resume(call: Call[Any], steps: _Steps) -> None:
            if awaited := next(steps, None):
                poll.register(*awaited)
                waiting[awaited[0]] = call, steps, min(time.monotonic() + patience_seconds, deadline)

        try:
            for call in calls:
                resume(call, self._perform(call))
            while waiting:
                soonest = min(entry[2] for entry in waiting.values())
                events = poll.poll(max(0.0, soonest - time.monotonic()) * 1000)
                now = time.monotonic()
                for fd, _ in events:
                    poll.unregister(fd)
                    resume(*waiting.pop(fd)[:2])
                if now >= soonest:  # only after reading what has arrived: a pause of ours is not their silence
                    for fd in [fd for fd, entry in waiting.items() if entry[2] <= now]:
                        poll.unregister(fd)
                        call, steps, _ = waiting.pop(fd)
                        steps.close()
                        call.error = Silent(f"{call.address} did not answer for {patience_seconds:.3g} s")
        finally:
            for _, steps, _ in waiting.values():
                steps.close()

    def _perform(self, call: Call[Any]) -> _Steps:
        idle = self._idle[call.address]
        connection = None
        try:
            message = encode_message(call.request, call.token, sum(map(len, call.send)))
            connection = _take_open(idle) or (yield from _connect(call.address))
            yield from _exchange(connection, call, message)
            if len(idle) < _IDLE_CONNECTIONS:
                kept, connection = connection, None
                idle.append(kept)
        except OSError as error:
            call.error = Unavailable(f"cannot reach {call.address}: {error.strerror or error}")
        except StokerError as error:
            call.error = error
        finally:
            if connection:
                connection.close()

    def close(self) -> None:
        for idle in list(self._idle.values()):
            while idle:
                idle.pop().close()

    def __del__(self) -> None:
        self.close()
