"""Reed-Solomon coding with ISA-L's Cauchy matrix, into the caller's buffers.

Chunks 0 to k-1 hold the data as it is, and the rest are parity. With k = 1 every chunk is a copy.
"""

from collections.abc import Mapping
from functools import lru_cache

from stoker.format import _kernel

PATHS = tuple(_kernel.paths())

_POWERS = [1]
for _ in range(254):
    _POWERS.append(_POWERS[-1] << 1 ^ (0x11D if _POWERS[-1] & 0x80 else 0))
_LOGS = {power: log for log, power in enumerate(_POWERS)}


def _times(a: int, b: int) -> int:
    return _POWERS[(_LOGS[a] + _LOGS[b]) % 255] if a and b else 0


def _inverse(a: int) -> int:
    return _POWERS[-_LOGS[a] % 255]


def _row(k: int, index: int) -> list[int]:
    """How chunk `index` is made from the data chunks."""
    if k == 1:
        return [1]
    return [int(index == column) if index < k else _inverse(index ^ column) for column in range(k)]


@lru_cache(maxsize=1024)
def _matrix(sources: tuple[int, ...], targets: tuple[int, ...]) -> bytes:
    """The rows that make `targets` from `sources`.

    Column operations that turn the sources' rows into the identity turn the targets' rows into the answer.
    """
    k = len(sources)
    columns = [list(column) for column in zip(*(_row(k, index) for index in sources + targets), strict=True)]
    for i in range(k):
        pivot = next(j for j in range(i, k) if columns[j][i])
        columns[i], columns[pivot] = columns[pivot], columns[i]
        scale = _inverse(columns[i][i])
        columns[i] = [_times(scale, cell) for cell in columns[i]]
        for j in range(k):
            if j != i and (factor := columns[j][i]):
                columns[j] = [a ^ _times(factor, b) for a, b in zip(columns[j], columns[i], strict=True)]
    return b"".join(map(bytes, zip(*columns, strict=True)))[k * k :]


def solve(sources: Mapping[int, memoryview], targets: Mapping[int, memoryview], path: str = PATHS[0]) -> None:
    """Fill `targets` from exactly k `sources`; both map a chunk's index to the same range of that chunk.

    Encoding and rebuilding are both this. A view may end early, as a block's last data chunk does:
    the rest of a source counts as zeros.
    """
    _kernel.multiply(_matrix(tuple(sources), tuple(targets)), list(sources.values()), list(targets.values()), path)
