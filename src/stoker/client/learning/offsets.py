"""Patterns within an object: reads that go straight on, whatever their sizes, and bursts that are evenly spaced.

A burst is reads that go straight on from one another, such as a batch of samples or a column's chunk.
"""

import itertools
import math
from collections import deque

from stoker.client.learning.streams import Account, Ledger, Range, Stream

_MAX_OBJECTS = 256
_CURSORS = 4  # places in one object from which reading may go straight on
_GAP_BYTES = 16 * 2**10  # that a reader may skip and still be going straight on; or a quarter of its read
_LEAST_PIECE_BYTES, _MAX_PIECE_BYTES = 64 * 2**10, 16 * 2**20
_BURSTS = 8  # from which their spacing and length are judged


class Visit:
    """One pass over an object. It began by reading from `start` to `stop`, and went straight on to `reached`."""

    __slots__ = ("reached", "size", "start", "stop")

    def __init__(self, start: int, stop: int, size: int) -> None:
        self.start, self.stop, self.reached, self.size = start, stop, stop, size


class _Cursor:
    """Guesses pieces of one size, by their numbers."""

    __slots__ = ("piece", "piece_bytes", "stream")

    def __init__(self, ledger: Ledger, account: Account, key: str, start: int, stop: int, size: int, streak: int):
        self.piece_bytes = length = min(max(stop - start, _LEAST_PIECE_BYTES), _MAX_PIECE_BYTES)
        self.piece = stop // length  # which holds the next byte
        pieces = iter(range(self.piece, -(-size // length)))
        self.stream = Stream(
            ledger, account, pieces, lambda n: (key, max(n * length, stop), min((n + 1) * length, size)), streak
        )


class _Bursts:
    """Guesses bursts, by their numbers. Where their spacing varies it leaves a margin, and looks less far ahead."""

    __slots__ = ("_key", "_lengths", "_number", "_size", "_start", "_steps", "_stream", "stop")

    def __init__(self, key: str, start: int, stop: int, size: int) -> None:
        self._key, self._start, self.stop, self._size = key, start, stop, size
        self._number = 0
        self._steps: deque[int] = deque(maxlen=_BURSTS)
        self._lengths: deque[int] = deque(maxlen=_BURSTS)
        self._stream: Stream | None = None

    def begin(self, ledger: Ledger, account: Account, start: int, stop: int) -> Stream | None:
        """Returns the stream if it guessed this burst."""
        step, length, steps, stream = start - self._start, self.stop - self._start, self._steps, self._stream
        self._start, self.stop = start, stop
        self._number += 1
        if not (step and steps and abs(step - steps[-1]) <= min(length, abs(step) // 2)):
            if stream:
                stream.end()
            self._stream = stream = None
            steps.clear()
            self._lengths.clear()
        steps.append(step)
        self._lengths.append(length)
        if stream and stream.confirm(self._number):
            return stream
        if len(steps) > 1:
            self._stream = Stream(ledger, account, itertools.count(self._number + 1), self._locate)
        return None

    def _locate(self, number: int) -> Range | None:
        ahead, steps, length = number - self._number, self._steps, max(self._lengths)
        # The steps' own errors add up as a random walk, and that of their mean in a straight line.
        margin = int((max(steps) - min(steps)) * math.sqrt(ahead + ahead**2 / len(steps)) / 2)
        start = self._start + ahead * sum(steps) // len(steps)
        if 2 * margin > length or not 0 <= start < self._size:
            return None
        return self._key, max(0, start - margin), min(start + length + margin, self._size)


class _Object:
    __slots__ = ("bursts", "cursors", "recent", "visit")

    def __init__(self, key: str, visit: Visit) -> None:
        self.visit = visit
        self.recent = deque([(visit.start, visit.stop)], _CURSORS)
        self.cursors: list[_Cursor] = []
        self.bursts = _Bursts(key, visit.start, visit.stop, visit.size)


class Offsets:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._straight, self._spaced = Account(), Account()
        self._objects: dict[str, _Object] = {}
        self._finished = 0  # the streak of a stream that has just reached its object's end

    def follow(self, key: str, start: int, stop: int, size: int) -> tuple[Stream | None, Visit | None]:
        """Returns the stream that guessed the read, and the visit if the read begins one."""
        if stop - start == size:
            return None, Visit(start, stop, size)
        known = self._objects.get(key)
        if known is None or (start == known.visit.start and start != known.recent[-1][0]):
            return self._begin(key, start, stop, size)
        if start <= known.visit.reached + _GAP_BYTES and stop > known.visit.reached:
            known.visit.reached = stop
        behind, spaced = 0, None  # how many reads ago the one was that this goes straight on from
        for count, (before, reached) in enumerate(reversed(known.recent), 1):
            if before < start <= reached + max(_GAP_BYTES, (reached - before) // 4) and stop > reached:
                behind = count
                break
        known.recent.append((start, stop))
        if behind == 1:
            known.bursts.stop = stop
        else:
            spaced = known.bursts.begin(self._ledger, self._spaced, start, stop)
        for cursor in known.cursors:
            first, last = start // cursor.piece_bytes, (stop - 1) // cursor.piece_bytes
            if cursor.piece - 1 <= first <= cursor.piece + 1 and not cursor.stream.ended:
                return self._advance(cursor, first, last, stop == size) or spaced, None
        if behind:
            self._add_cursor(known, key, start, stop, size, 0)
        return spaced, None

    def _begin(self, key: str, start: int, stop: int, size: int) -> tuple[Stream | None, Visit]:
        if self._objects.pop(key, None) is None and len(self._objects) >= _MAX_OBJECTS:
            del self._objects[next(iter(self._objects))]
        self._objects[key] = known = _Object(key, Visit(start, stop, size))
        if start or not self._finished:
            return None, known.visit
        streak, self._finished = self._finished, 0  # who has read one object through will read the next through
        return self._add_cursor(known, key, start, stop, size, streak).stream, known.visit

    def _add_cursor(self, known: _Object, key: str, start: int, stop: int, size: int, streak: int) -> _Cursor:
        if len(known.cursors) >= _CURSORS:
            known.cursors.remove(stale := min(known.cursors, key=lambda cursor: cursor.stream.due))
            stale.stream.end()
        known.cursors.append(cursor := _Cursor(self._ledger, self._straight, key, start, stop, size, streak))
        return cursor

    def _advance(self, cursor: _Cursor, first: int, last: int, at_end: bool) -> Stream | None:
        stream, right = cursor.stream, False
        stream.keep()
        for piece in range(min(first, cursor.piece), last + 1):
            right |= stream.confirm(piece)
        cursor.piece = max(cursor.piece, last + 1)
        if at_end:
            self._finished = stream.streak
            stream.end()
        return stream if right else None
