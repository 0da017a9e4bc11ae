"""What is done to the bytes of one piece: hashing, the look for NaN, and lossless compression."""

import threading
from typing import Literal

import zstandard
from blake3 import blake3

from stoker.checkpoints.manifest import HASH_BYTES
from stoker.errors import Corrupt, missing_extra

Compression = Literal["planes", "delta"]

# By type: the bytes of one float, and with its sign cleared, the bits of infinity and of the lowest NaN.
_FLOATS: dict[str, tuple[int, int | None, int]] = {
    "float8_e4m3fn": (1, None, 0x7F),
    "float8_e5m2": (1, 0x7C, 0x7D),
    "bfloat16": (2, 0x7F80, 0x7F81),
    "float16": (2, 0x7C00, 0x7C01),
    "float32": (4, 0x7F80 << 16, (0x7F80 << 16) + 1),
    "float64": (8, 0x7FF << 52, (0x7FF << 52) + 1),
}
_FLOATS |= {f"complex{2 * bits}": _FLOATS[f"float{bits}"] for bits in (16, 32, 64)}
_NAN_BYTES = {"float8_e4m3fnuz": 0x80, "float8_e5m2fnuz": 0x80, "float8_e8m0fnu": 0xFF}  # their only one

# A plane is close to noise with skewed odds. Short matches found in it by chance cost more than they save, so all
# is left to the entropy coder but long runs.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17, write_content_size=True
)


class _Coders(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor()


_coders = _Coders()


def hash_of(data: memoryview | bytes) -> bytes:
    return blake3(data).digest(HASH_BYTES)


def non_finite(data: memoryview, dtype: str) -> Literal["NaN", "infinity"] | None:
    if dtype not in _FLOATS:
        return "NaN" if dtype in _NAN_BYTES and _NAN_BYTES[dtype] in bytes(data) else None
    import numpy as np

    width, infinity, nan = _FLOATS[dtype]
    highest = int((np.frombuffer(data, f"<u{width}") & (1 << 8 * width - 1) - 1).max())
    return "NaN" if highest >= nan else "infinity" if highest == infinity else None


def planes_of(dtype: str, item_bytes: int) -> int:
    return _FLOATS[dtype][0] if dtype in _FLOATS else item_bytes


def compress(data: memoryview, planes: int, base: memoryview | None = None) -> bytes:
    import numpy as np

    array = np.frombuffer(data, np.uint8)
    if base is not None:
        array = array ^ np.frombuffer(base, np.uint8)
    stream = _coders.compressor.compressobj(len(data))
    blocks: list[bytes] = []
    for plane in range(planes):  # each ends a block, so that it has odds of its own
        blocks += stream.compress(array[plane::planes].copy().data), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    return b"".join([*blocks, stream.flush()])


def decompress(stored: memoryview, planes: int, target: memoryview, *, onto_base: bool = False) -> None:
    """With `onto_base`, the target holds the base."""
    try:
        import numpy as np
    except ModuleNotFoundError as error:
        raise missing_extra(error, "datasets") from error
    try:
        if zstandard.frame_content_size(stored) != len(target):
            raise zstandard.ZstdError("it has another size")
        split = np.frombuffer(_coders.decompressor.decompress(stored), np.uint8).reshape(planes, -1)
    except (zstandard.ZstdError, ValueError) as error:
        raise Corrupt(f"a piece cannot be decompressed ({error})") from error
    result = np.frombuffer(target, np.uint8)
    joined = np.empty_like(result) if onto_base else result
    for plane in range(planes):
        joined[plane::planes] = split[plane]
    if onto_base:
        result ^= joined
