"""What followed what, in this run and in earlier ones. Two reads in a row find the place to go on from."""

import hashlib
import itertools
from collections.abc import Iterator
from typing import Annotated, Self

import msgspec

from stoker.client.learning.streams import Account, Ledger, Range, Stream
from stoker.errors import Corrupt
from stoker.format.checksum import crc32c

MAX_READS = 2**16  # of a run. Its first are kept, since that is where the next run starts.
NAMING_READS = 16
_MAX_KEY_CHARACTERS = 4 * 2**20
_MAX_EARLIER_READS = 2 * MAX_READS
_DENSE_READS, _SPARSE = 256, 4  # past a run's first reads, only every fourth is indexed
_STRAYS = 3  # reads in a row that a stream did not guess, before another may replace it
_VERSION = 1

_Offset = Annotated[int, msgspec.Meta(ge=0)]


class Run(msgspec.Struct, array_like=True):
    """One process's reads of one bucket, in order."""

    keys: list[str] = []
    starts: list[_Offset] = []
    stops: list[_Offset] = []

    def name(self) -> str:
        """The same for runs that begin alike."""
        beginning = self.keys[:NAMING_READS], self.starts[:NAMING_READS]
        return hashlib.blake2b(msgspec.msgpack.encode(beginning), digest_size=8).hexdigest()

    def encode(self) -> bytes:
        data = bytes([_VERSION]) + msgspec.msgpack.encode(self)
        return data + crc32c(data).to_bytes(4, "little")

    @classmethod
    def decode(cls, data: bytes) -> Self:
        if len(data) < 5 or data[0] != _VERSION or crc32c(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise Corrupt("a record of reads is damaged, or from another release")
        try:
            run = msgspec.msgpack.decode(data[1:-4], type=cls)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise Corrupt(f"a record of reads is damaged: {error}") from error
        if not len(run.keys) == len(run.starts) == len(run.stops) <= MAX_READS:
            raise Corrupt("a record of reads is damaged: its columns do not fit")
        return run

    def after(self, at: int) -> Iterator[Range]:
        while (at := at + 1) < len(self.keys):
            yield self.keys[at], self.starts[at], self.stops[at]


class History:
    def __init__(self, ledger: Ledger) -> None:
        self.run = Run()
        self.news = 0  # how many of the run's reads no run had foretold
        self._ledger = ledger
        self._account = Account()
        self._runs = [self.run]
        self._places: dict[int, int] = {}  # by the hash of two reads: the run's number and the place of the second
        self._earlier_reads = self._characters = self._strays = 0
        self._last: Range = ("", 0, 0)
        self._stream: Stream | None = None

    def recall(self, run: Run) -> None:
        """Add an earlier run, if there is room. Where runs disagree, the one that came first here is followed."""
        if self._earlier_reads + len(run.keys) > _MAX_EARLIER_READS:
            return
        self._earlier_reads += len(run.keys)
        base, (keys, starts, stops) = len(self._runs) * MAX_READS, (run.keys, run.starts, run.stops)
        self._runs.append(run)
        for at in itertools.chain(range(1, min(_DENSE_READS, len(keys))), range(_DENSE_READS, len(keys), _SPARSE)):
            pair = (keys[at - 1], starts[at - 1], stops[at - 1]), (keys[at], starts[at], stops[at])
            self._places.setdefault(hash(pair), base + at)

    def follow(self, read: Range) -> Stream | None:
        pair, self._last = hash((self._last, read)), read
        stream, run = self._stream, self.run
        if stream and stream.confirm(read):
            self._strays = 0
        else:
            self._strays += 1
            if (place := self._places.get(pair)) is not None and not (
                stream and stream.streak and self._strays < _STRAYS
            ):
                if stream:
                    stream.end()
                number, at = divmod(place, MAX_READS)
                self._stream = Stream(self._ledger, self._account, self._runs[number].after(at), lambda read: read)
            stream = None
        if (at := len(run.keys)) < MAX_READS and self._characters < _MAX_KEY_CHARACTERS:
            key, start, stop = read
            if at and key == run.keys[-1]:
                key = run.keys[-1]  # one string for them all
            run.keys.append(key)
            run.starts.append(start)
            run.stops.append(stop)
            self._characters += len(key)
            self.news += stream is None
            if at < _DENSE_READS or not at % _SPARSE:
                self._places[pair] = at
        return stream
