"""What a service is, and what a call to one is, however it travels."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, Generic, Protocol, TypeVar, cast, get_args

import msgspec

from stoker.errors import InvalidInput, StokerError
from stoker.format.tokens import Claims

R = TypeVar("R")

NO_PAYLOAD = memoryview(b"")
DIRECT_BYTES = 2 * 2**20  # a good size for the buffer of a DirectFile

SECTOR_BYTES = 4096
# What decoding a body can raise. InvalidInput comes from a struct that checks itself.
UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, InvalidInput)


class Request(msgspec.Struct, Generic[R], array_like=True, tag=True):
    """A request whose reply is an `R`. Every request must be safe to repeat."""


@cache
def reply_decoder(request_type: type[Request[Any]]) -> msgspec.msgpack.Decoder[Any]:
    (reply_type,) = get_args(request_type.__orig_bases__[0])  # type: ignore[attr-defined]
    return msgspec.msgpack.Decoder(reply_type)


class OpenFile:
    """A file descriptor that stays open for as long as any reply refers to it."""

    __slots__ = ("fd",)

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # bound now: at exit `os` may be gone
        close(self.fd)


class DirectFile(OpenFile):
    """One that is read around the page cache, and so only in whole sectors and into aligned memory."""

    __slots__ = ()

    def pieces(self, offset: int, length: int, buffer: memoryview) -> Iterator[memoryview]:
        """A range, a piece at a time. Each lies in `buffer`, which must be page-aligned, until the next is wanted."""
        while length:
            skip = offset % SECTOR_BYTES
            count = min(length, len(buffer) - skip)
            read_range(self, offset - skip, buffer[: -(-(skip + count) // SECTOR_BYTES) * SECTOR_BYTES])
            yield buffer[skip : skip + count]
            offset, length = offset + count, length - count


# Part of a reply's payload, as (file, offset, length). What cannot be read, or has no file, is sent as
# zeros: a payload keeps the length the caller expects, and the caller's checksums reject the zeros.
FileRange = tuple[OpenFile | None, int, int]


def read_range(file: OpenFile | None, offset: int, target: memoryview) -> None:
    try:
        count = os.preadv(file.fd, (target,), offset) if file else 0
    except OSError:
        count = 0
    if count < len(target):
        target[count:] = bytes(len(target) - count)


class Service(Protocol):
    requests: msgspec.msgpack.Decoder[Any]

    def authenticate(self, token: bytes) -> Claims | None:
        """The token's claims, or None for no token."""

    def handle(self, request: Any, claims: Claims | None, payload: memoryview) -> tuple[Any, Sequence[FileRange]]:
        """The reply and its payload. `payload` is page-aligned, and valid only until this returns."""


def decode_request(service: Service, body: bytes | bytearray) -> Any:
    try:
        return service.requests.decode(body)
    except UNDECODABLE as error:
        raise InvalidInput(
            f"the request was not understood ({error}); check the address, and that both sides run one release"
        ) from error


class Call(msgspec.Struct, Generic[R], eq=False):
    """One request, with the buffers that its payload comes from and that its reply's payload lands in."""

    address: str
    token: bytes
    request: Request[R]
    send: Sequence[bytes | memoryview] = ()
    receive: Sequence[memoryview] = ()
    reply: R | None = None
    error: StokerError | None = None
    sent: bool = False  # whether the service may have seen it

    def result(self) -> R:
        if self.error:
            raise self.error
        return cast(R, self.reply)


class Transport(Protocol):
    def run(self, calls: Sequence[Call[Any]], patience_seconds: float) -> None:
        """Give every call its reply or its error. Once this returns or raises, no buffer is touched again.

        A call fails when its service has been silent for `patience_seconds`.
        """

    def close(self) -> None: ...
