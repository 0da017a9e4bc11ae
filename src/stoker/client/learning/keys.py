"""Patterns from one object to the next: in the numbers in their names, and in their places in a listing."""

import re
from collections import deque
from collections.abc import Iterator, Sequence

from stoker.client.learning.offsets import Visit
from stoker.client.learning.streams import Account, Ledger, Range, Stream
from stoker.client.learning.strides import Stride

LISTING_KEYS = 2048  # that are asked for at a time

_split = re.compile(r"([0-9]{1,18})").split
_MAX_FAMILIES = 64
_HEAD_BYTES = 8 * 2**20  # of an object that will be read bit by bit; the pattern within it takes over from there
_RISING_KEYS = 4  # in a row, before a listing is asked for; twice as many after each that did not help
_LISTED_KEYS = 4 * LISTING_KEYS


def _folder_of(key: str) -> str:
    return key[: key.rfind("/") + 1]


def _like(visits: Sequence[Visit], key: str, size: int | None) -> Range | None:
    """What a visit to `key` will begin with, going by the last two. The later may have only just begun."""
    visit = visits[0]
    if visit.start and visit.stop == visit.size:  # a footer
        return None if size is None else (key, max(0, size - visit.stop + visit.start), size)
    if visit.start != visits[-1].start:
        return None
    stop = visit.reached if visit.reached < visit.size else size or 2 * max(visit.size, visits[-1].size)
    if visit.stop < visit.size:
        stop = min(stop, max(visit.stop, visit.start + _HEAD_BYTES))
    return key, visit.start, stop


class _Family:
    """Keys that differ only in their numbers."""

    __slots__ = ("field", "parts", "stride", "visits")

    def __init__(self, parts: list[str], visit: Visit) -> None:
        self.parts = parts  # of the last key: text and numbers by turns
        self.field = 0  # the part that counts
        self.stride = Stride(0)
        self.visits = deque([visit], 2)


class Numbered:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._account = Account()
        self._families: dict[tuple[str, ...], _Family] = {}

    def follow(self, key: str, visit: Visit) -> Stream | None:
        parts = _split(key)
        if len(parts) == 1 or (visit.start and visit.stop == visit.size):  # only a listing says where footers are
            return None
        if (family := self._families.get(text := tuple(parts[::2]))) is None:
            if len(self._families) >= _MAX_FAMILIES:
                del self._families[next(iter(self._families))]
            self._families[text] = _Family(parts, visit)
            return None
        before, family.parts, field = family.parts, parts, len(parts) - 2
        while field > 0 and parts[field] == before[field]:
            field -= 2
        if field < 0:
            return None
        if field != family.field:
            family.field, family.stride = field, Stride(int(before[field]))
        family.visits.append(visit)

        def numbered(numbers: Iterator[int]) -> Stream:
            head, tail, digits = "".join(parts[:field]), "".join(parts[field + 1 :]), parts[field]
            width = len(digits) if digits[0] == "0" else 0
            keys = (f"{head}{number:0{width}}{tail}" for number in numbers)
            return Stream(self._ledger, self._account, keys, lambda key: _like(family.visits, key, None))

        return family.stride.follow(int(parts[field]), key, numbered)


class Listed:
    """Asks for a listing when keys keep rising, so it does not matter where the reader got them from."""

    def __init__(self, ledger: Ledger) -> None:
        self.wanted: str | None = None  # the key after which to list
        self._ledger = ledger
        self._account = Account()
        self._entries: list[tuple[str, int]] = []
        self._first = 0  # the place of the first entry
        self._places: dict[str, int] = {}
        self._asked: str | None = None
        self._more = False
        self._last = ""
        self._folder = ""  # which the reader has not left so far; what lies beyond may be quite another kind of data
        self._rising, self._patience = 0, _RISING_KEYS
        self._stride = Stride(0)
        self._visits: deque[Visit] = deque(maxlen=2)

    def follow(self, key: str, visit: Visit, *, explained: bool) -> Stream | None:
        """A key that another pattern has `explained` is no reason to ask for a listing."""
        self._rising, self._last = self._rising + (not explained) if key > self._last else 0, key
        if (place := self._places.get(key)) is None:
            if self._rising >= self._patience:
                self._rising, self._patience = 0, 2 * self._patience
                self.wanted = self._asked = key
                self._folder = _folder_of(key)
            return None
        self._visits.append(visit)
        while not key.startswith(self._folder):
            self._folder = _folder_of(self._folder[:-1])
        if stream := self._stride.follow(place, place, self._start):
            if stream.streak > self._patience:
                self._patience = _RISING_KEYS
            if self._more and self._first + len(self._entries) - place < 2 * LISTING_KEYS:
                self._more = False
                self.wanted = self._asked = self._entries[-1][0]
        return stream

    def add(self, after: str, entries: Sequence[tuple[str, int]], more: bool) -> None:
        if after != self._asked:
            return
        goes_on = bool(self._entries) and after == self._entries[-1][0]
        dropped = max(0, len(self._entries) + len(entries) - _LISTED_KEYS) if goes_on else len(self._entries)
        for key, _ in self._entries[:dropped]:
            del self._places[key]
        self._first += dropped
        del self._entries[:dropped]
        self._places.update((key, at) for at, (key, _) in enumerate(entries, self._first + len(self._entries)))
        self._entries += entries
        self._asked, self._more = None, more and bool(entries)

    def _start(self, places: Iterator[int]) -> Stream:
        return Stream(self._ledger, self._account, places, self._locate)

    def _locate(self, place: int) -> Range | None:
        if not 0 <= place - self._first < len(self._entries):
            return None
        key, size = self._entries[place - self._first]
        return _like(self._visits, key, size) if key.startswith(self._folder) else None
