"""Brace patterns as a shell reads them: `shard-{000..009}.tar` and `{train,extra}.tar`."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence

from stoker.errors import InvalidInput

_MAX_NAMES = 1_000_000

_GROUP = re.compile(r"\{([0-9]{1,18}\.\.[0-9]{1,18}|[^{},]*(?:,[^{},]*)+)\}")


def fixed_start(pattern: str) -> str:
    """What all of its names start with. That is the whole pattern if it has no braces."""
    return _GROUP.split(pattern)[0]


def _choices(group: str) -> tuple[Sequence[object], int]:
    """Its values, and the width that they are padded to."""
    if "," in group:
        return group.split(","), 0
    ends = group.split("..")
    low, high = sorted(map(int, ends))
    return range(low, high + 1), max(map(len, ends)) if any(end != str(int(end)) for end in ends) else 0


def expand(pattern: str) -> Iterator[str]:
    parts = [_choices(part) if at % 2 else ([part], 0) for at, part in enumerate(_GROUP.split(pattern))]
    if math.prod(len(values) for values, _ in parts) > _MAX_NAMES:
        raise InvalidInput(f"{pattern!r} is past the limit of {_MAX_NAMES:,} names; give their folder instead")
    return map("".join, itertools.product(*([str(value).zfill(width) for value in values] for values, width in parts)))


def named_by(pattern: str, objects_among: Callable[[list[str]], set[str]]) -> tuple[str, list[str]]:
    """The folder that all of a pattern's names are in, and those in key order. One that is no object ends in "/".

    Braces are part of the name if there is such an object. Megatron's .bin brings along the .idx beside it.
    """
    start = pattern if objects_among([pattern]) else fixed_start(pattern)
    names = [pattern] if start == pattern else list(filter(None, expand(pattern)))
    keys = objects_among([name for name in names if not name.endswith("/")])
    keys |= {name.removesuffix("/") + "/" for name in names if name not in keys and start != pattern}
    keys |= objects_among([key[:-3] + end for key in keys if key.lower().endswith(".bin") for end in ("idx", "IDX")])
    outermost: list[str] = []
    for key in sorted(keys):
        if not (outermost and outermost[-1].endswith("/") and key.startswith(outermost[-1])):
            outermost.append(key)
    return start[: start.rfind("/") + 1], outermost
