"""Frames: up to 64 KiB of one object, compressed and then sealed, each without regard to its neighbours.

A frame's bytes depend on its number in the write that made it and never on where it is stored,
so frames can be repacked, repaired and cached by parts that hold no key.
"""

import threading
from collections.abc import Iterator

import zstandard
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from stoker.errors import AccessDenied, Corrupt
from stoker.format.extents import FRAME_BYTES, Codec, FrameExtent, Seal

_RAW, _COMPRESSED = b"\0", b"\1"
_NONCE_BYTES = 12


class _Contexts(threading.local):
    """Making one costs more than a small frame does, and none may be shared between threads."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor(
            max_window_size=2 * FRAME_BYTES
        )  # or a frame may ask for 128 MiB


_zstd = _Contexts()


def _cipher(seal: Seal | None, key: bytes | None) -> AESGCM | None:
    if seal is None:
        return None
    if key is None:
        raise AccessDenied(f"the object is sealed with key {seal.key_id.hex()}, which this client does not hold")
    return AESGCM(HKDF(SHA256(), 32, seal.salt, b"stoker frames 1").derive(key))


def encode_frames(
    data: memoryview, codec: Codec, seal: Seal | None = None, key: bytes | None = None, first: int = 0
) -> Iterator[bytes]:
    """The stored form of each frame of `data`. Under one seal, no frame number may be used twice."""
    cipher = _cipher(seal, key)
    for number, at in enumerate(range(0, len(data), FRAME_BYTES), first):
        plain = data[at : at + FRAME_BYTES]
        frame = _RAW + plain
        if codec == "zstd":
            frame = min(frame, _COMPRESSED + _zstd.compressor.compress(plain), key=len)
        yield cipher.encrypt(number.to_bytes(_NONCE_BYTES), frame, None) if cipher else frame


def decode_frames(extent: FrameExtent, stored: memoryview, target: memoryview, key: bytes | None = None) -> None:
    """Fill `target` with the extent's bytes, given the stored bytes of its frames."""
    cipher = _cipher(extent.seal, key)
    skip = extent.skip
    for number, size in enumerate(extent.sizes, extent.first):
        frame, stored = stored[:size], stored[size:]
        wanted = min(len(target), FRAME_BYTES - skip)
        try:
            if cipher:
                frame = memoryview(cipher.decrypt(number.to_bytes(_NONCE_BYTES), frame, None))
            plain = frame[1:]
            if frame[:1] != _RAW:  # a bounded read, since a frame may claim any size
                plain = memoryview(_zstd.decompressor.stream_reader(plain).read(FRAME_BYTES))
        except (InvalidTag, zstandard.ZstdError) as error:
            raise Corrupt(f"frame {number} of block {extent.block.hex()} cannot be decoded") from error
        if len(plain) < skip + wanted:
            raise Corrupt(f"frame {number} of block {extent.block.hex()} is too short")
        target[:wanted] = plain[skip : skip + wanted]
        target, skip = target[wanted:], 0
