"""Lengths of time as people write them."""

import math
import re
from datetime import timedelta

from stoker.errors import InvalidInput

Duration = str | float | timedelta

_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_WORDS = {"0": 0.0, "off": 0.0, "forever": math.inf}


def parse_duration(duration: Duration, what: str) -> float:
    """The seconds in "90s", "10m", "2h", "30d", "off" or "forever", in a timedelta, or in a number of them."""
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    if isinstance(duration, str):
        if (text := duration.strip()) in _WORDS:
            return _WORDS[text]
        if match := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,12})?) ?([dhms])", text):
            return float(match[1]) * _UNIT_SECONDS[match[2]]
    elif isinstance(duration, int | float) and not isinstance(duration, bool) and duration >= 0:
        return float(duration) if duration < 1e18 else math.inf
    raise InvalidInput(f"{what} must be a time with its unit, such as 90s, 10m, 2h or 30d; not {duration!r:.60}")


def format_duration(seconds: float) -> str:
    if math.isinf(seconds):
        return "forever"
    unit = next((unit for unit, size in _UNIT_SECONDS.items() if seconds >= size), "s")
    return f"{round(seconds / _UNIT_SECONDS[unit], 1):g}{unit}"
