"""A tensor's bytes as numbers, with NumPy alone."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_NATIVE = {"bool", "float16", "float32", "float64", "complex64", "complex128"}
_NATIVE |= {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_TRUNCATED = {"bfloat16": ("<u2", "<u4", "<f4"), "float8_e5m2": ("u1", "<u2", "<f2")}  # the top half of a wider float

NUMERIC = _NATIVE | _TRUNCATED.keys()  # the types that can be read here


def numbers(data: memoryview, dtype: str) -> NDArray[Any]:
    if dtype in _TRUNCATED:
        half, whole, wider = _TRUNCATED[dtype]
        bits = np.frombuffer(data, half).astype(whole)
        bits <<= 8 * np.dtype(half).itemsize
        return bits.view(wider)
    return np.frombuffer(data, dtype)


def converted(data: memoryview, dtype: str, to: str) -> memoryview:
    """Floats as another kind of float, rounded to the nearest even as PyTorch does."""
    values = numbers(data, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype("float32" if to == "bfloat16" else to)
    if to == "bfloat16":
        bits = result.view("<u4")
        result = np.where(np.isnan(result), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2")
    return result.view("u1").data
