"""Messages on a socket: a fixed header, a token, a MessagePack body and a raw payload."""

import struct
from typing import Any, NamedTuple, Self

import msgspec

from stoker import errors
from stoker.errors import InvalidInput, StokerError, Unavailable
from stoker.format.checksum import crc32c
from stoker.format.limits import check_message_size

VERSION = 1

_MAGIC = b"STKR"
_HEADER = struct.Struct("<4sB?HIII")
HEADER_BYTES = _HEADER.size


class Header(NamedTuple):
    failed: bool  # the body is a Failure
    token_bytes: int
    body_bytes: int
    payload_bytes: int
    crc: int  # of the token and the body; a payload has checksums of its own

    @classmethod
    def decode(cls, data: bytes | bytearray) -> Self:
        magic, version, failed, token_bytes, body_bytes, payload_bytes, crc = _HEADER.unpack(data)
        if magic != _MAGIC:
            raise InvalidInput(f"the other side does not speak Stoker's protocol (it sent {bytes(data)!r})")
        if version != VERSION:
            raise InvalidInput(f"wire formats {version} and {VERSION} do not match; upgrade the older side")
        check_message_size(body_bytes + payload_bytes)
        return cls(failed, token_bytes, body_bytes, payload_bytes, crc)

    def verify(self, token: bytes, body: bytes | bytearray) -> None:
        if crc32c(body, crc32c(token)) != self.crc:
            raise Unavailable("a message was damaged on its way; check the network")


class Failure(msgspec.Struct, array_like=True, frozen=True):
    """An error, as a value that can be sent or stored."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: StokerError) -> Self:
        return cls(type(error).__name__, str(error))

    def error(self) -> StokerError:
        kind = getattr(errors, self.kind, None)
        return (kind if isinstance(kind, type) and issubclass(kind, StokerError) else StokerError)(self.message)


def encode_body(message: Any, payload_bytes: int = 0) -> bytes:
    try:
        body = msgspec.msgpack.encode(message)
    except (TypeError, OverflowError, UnicodeEncodeError) as error:
        raise InvalidInput(f"an argument cannot be sent: {error}") from error
    check_message_size(len(body) + payload_bytes)
    return body


def encode_message(message: Any, token: bytes = b"", payload_bytes: int = 0) -> bytes:
    """All of a message but its payload."""
    body = encode_body(message, payload_bytes)
    sizes = len(token), len(body), payload_bytes
    return (
        _HEADER.pack(_MAGIC, VERSION, isinstance(message, Failure), *sizes, crc32c(body, crc32c(token))) + token + body
    )


def split_address(address: str) -> tuple[str, int]:
    """The host and port of "host:port" or "[v6]:port"."""
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 65536):
        raise InvalidInput(f"{address!r} is not an address; write host:port")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
