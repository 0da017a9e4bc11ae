"""Messages on a socket: a fixed header, a token, a MessagePack body and a raw payload."""

import struct
from typing import Any

import msgspec

from stoker.errors import Failure, InvalidInput, Unavailable
from stoker.format.checksum import crc32c
from stoker.format.limits import check_message_size

VERSION = 1

_MAGIC = b"STKR"
_HEADER = struct.Struct("<4sB?HIII")
HEADER_BYTES = _HEADER.size


def _plain(value: object) -> str:
    if isinstance(value, str):  # such as NumPy's
        return str.__str__(value)
    raise TypeError(f"{value!r:.60} is not a plain value")


_encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode


class Header(msgspec.Struct, gc=False):
    magic: bytes
    version: int
    failed: bool  # the body is a Failure
    token_bytes: int
    body_bytes: int
    payload_bytes: int
    crc: int  # of the token and the body; a payload has checksums of its own


def decode_header(data: bytes | bytearray) -> Header:
    header = Header(*_HEADER.unpack(data))
    if header.magic != _MAGIC:
        raise InvalidInput(f"the other side does not speak Stoker's protocol (it sent {bytes(data)!r})")
    if header.version != VERSION:
        raise InvalidInput(f"wire formats {header.version} and {VERSION} do not match; upgrade the older side")
    check_message_size(header.body_bytes + header.payload_bytes)
    return header


def damaged() -> Unavailable:
    return Unavailable("a message was damaged on its way; check the network")


def encode_message(message: Any, token: bytes = b"", payload_bytes: int = 0) -> bytes:
    """All of a message but its payload."""
    try:
        body = _encode(message)
    except (TypeError, OverflowError, UnicodeEncodeError) as error:
        raise InvalidInput(f"an argument cannot be sent: {error}") from error
    check_message_size(len(body) + payload_bytes)
    rest = token + body
    failed = type(message) is Failure
    return _HEADER.pack(_MAGIC, VERSION, failed, len(token), len(body), payload_bytes, crc32c(rest)) + rest


def split_address(address: str) -> tuple[str, int]:
    """The host and port of "host:port" or "[v6]:port"."""
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 65536):
        raise InvalidInput(f"{address!r} is not an address; write host:port")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
