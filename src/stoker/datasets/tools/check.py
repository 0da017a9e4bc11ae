"""Reading every sample once, to find those that training would be better without."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, get_args

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from stoker.datasets.formats.base import Sample
from stoker.datasets.formats.files import Files
from stoker.datasets.formats.tokens import Tokens
from stoker.datasets.samples import Samples
from stoker.datasets.tools import contents
from stoker.errors import InvalidInput

Kind = Literal["empty", "undecodable", "out_of_range", "overlap", "duplicate"]  # a sample is counted as the first

_SUFFIXES = 100
_PRINT = "S16"


class Finding(Struct):
    kind: Kind
    sample: str
    detail: str


class Report(Struct):
    samples: int
    counts: dict[Kind, int]
    findings: list[Finding]  # the first few of each kind
    not_decoded: dict[str, int]  # by suffix, the files of kinds that there is no decoder for


def _each(samples: Samples) -> Iterator[Sample | InvalidInput]:
    for batch in samples.format.batches(range(len(samples))):
        yield from _read(samples, batch)


def _read(samples: Samples, numbers: list[int]) -> Sequence[Sample | InvalidInput]:
    try:
        return samples.read(numbers)
    except InvalidInput as error:
        half = len(numbers) // 2
        return [*_read(samples, numbers[:half]), *_read(samples, numbers[half:])] if half else [error]


class Check:
    """`fields` are those that say whether a sample is empty, or equals another; by default all are."""

    def __init__(
        self,
        samples: Samples,
        *,
        against: Samples | None = None,
        fields: Sequence[str] = (),
        vocab_size: int | None = None,
        listed: int = 20,
    ) -> None:
        if against is not None and type(against.format) is not type(samples.format) and not fields:
            raise InvalidInput(f"{against.storage.url} has another format; name the field to compare with --field")
        if vocab_size and isinstance(samples.format, Tokens) and vocab_size - 1 > np.iinfo(samples.format.dtype).max:
            raise InvalidInput(f"{samples.format.dtype.name} cannot hold {vocab_size:,} token ids; check the options")
        self._samples, self._against, self._fields = samples, against, fields
        self._vocab_size, self._listed = vocab_size, listed
        self.dropped = np.zeros(len(samples), np.bool_)
        self.done = 0
        self._counts: Counter[Kind] = Counter(dict.fromkeys(get_args(Kind), 0))
        self._findings: list[Finding] = []
        self._not_decoded: Counter[str] = Counter()
        self._has_tokens = False

    def run(self) -> Report:
        prints = np.zeros(len(self._samples), _PRINT)
        for number, sample, compared in self._visit(self._samples):
            if found := self._fault(sample, compared):
                self._note(number, *found)
            else:
                prints[number] = contents.fingerprint(compared)
        if self._vocab_size and not self._has_tokens:
            raise InvalidInput("no sample has `tokens` or `input_ids`; leave out --vocab-size")
        if self._against is not None:
            theirs = np.zeros(len(self._against), _PRINT)
            for number, _, compared in self._visit(self._against):
                theirs[number] = contents.fingerprint(compared)
            self._note_equals("overlap", _first_equals(prints, theirs), self._against)
        firsts = _first_equals(prints, prints)
        firsts[firsts == np.arange(len(firsts))] = -1
        self._note_equals("duplicate", firsts, self._samples)
        return Report(len(self._samples), dict(self._counts), self._findings, dict(self._not_decoded))

    def _visit(self, samples: Samples) -> Iterator[tuple[int, Sample | InvalidInput, Sample]]:
        """Each sample, and those of its fields that are compared."""
        whole = isinstance(samples.format, Files)
        unseen = set(() if whole else self._fields)
        for number, sample in enumerate(_each(samples)):
            fields = {} if isinstance(sample, InvalidInput) else sample
            names = ["data"] if whole else self._fields or fields.keys() - {"__key__"}
            unseen -= fields.keys()
            yield number, sample, {name: fields[name] for name in names if name in fields}
            self.done += 1
        if unseen:
            raise InvalidInput(f"no sample of {samples.storage.url} has the field {min(unseen)!r}; check --field")

    def _fault(self, sample: Sample | InvalidInput, compared: Sample) -> tuple[Kind, str] | None:
        if isinstance(sample, InvalidInput):
            return "undecodable", str(sample).rpartition("; ")[0]
        self._has_tokens = self._has_tokens or contents.has_tokens(sample)
        if contents.is_empty(compared):
            return "empty", ""
        key = sample["__key__"] if isinstance(self._samples.format, Files) else None
        for suffix, data in contents.encoded_parts(sample, key):
            if not contents.can_decode(suffix):
                known = suffix in self._not_decoded or len(self._not_decoded) < _SUFFIXES
                self._not_decoded[suffix if known else ""] += 1
            elif cause := contents.why_undecodable(suffix, data):
                return "undecodable", cause
        token = contents.stray_token(sample, self._vocab_size)
        return None if token is None else ("out_of_range", f"token {token}")

    def _note(self, number: int, kind: Kind, detail: str) -> None:
        self.dropped[number] = True
        self._counts[kind] += 1
        if self._counts[kind] <= self._listed:
            self._findings.append(Finding(kind, self._samples.name(number), detail))

    def _note_equals(self, kind: Kind, equals: NDArray[np.intp], others: Samples) -> None:
        numbers = np.flatnonzero((equals >= 0) & ~self.dropped)
        for number in numbers[: self._listed].tolist():
            self._note(number, kind, f"equals {others.name(int(equals[number]))}")
        self.dropped[numbers] = True
        self._counts[kind] = len(numbers)


def _first_equals(prints: NDArray[np.bytes_], among: NDArray[np.bytes_]) -> NDArray[np.intp]:
    """For each fingerprint, the first of `among` that equals it, or -1."""
    order = np.argsort(among, kind="stable")
    firsts = order[np.minimum(np.searchsorted(among, prints, sorter=order), len(among) - 1)]
    firsts[among[firsts] != prints] = -1
    return firsts
