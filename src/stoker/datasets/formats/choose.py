"""Which format a dataset is in. It is detected only where nothing else could be meant."""

import re
from collections import Counter
from dataclasses import dataclass

from stoker.datasets.formats.base import COMPRESSED, Format
from stoker.datasets.formats.files import Files
from stoker.datasets.formats.jsonl import JsonLines
from stoker.datasets.formats.tar import Tars
from stoker.datasets.formats.tokens import Tokens
from stoker.datasets.index import Index, Storage
from stoker.errors import InvalidInput

_KINDS = {"tar": "tar", "tgz": "tar", "jsonl": "jsonl", "ndjson": "jsonl", "parquet": "parquet", "bin": "tokens"}
_CONTAINER = re.compile(rf"\.({'|'.join(_KINDS)})(?:{'|'.join(map(re.escape, COMPRESSED))})?\Z")
_NOTE = re.compile(r"(\A|/)(readme|licen[cs]e|_success|\.)[^/]*\Z|\.(json|md|ya?ml)\Z")
_FEW_NOTES = 4  # beyond one for each container, so many may be samples themselves


@dataclass(frozen=True)
class Options:
    format: str | None = None
    seq_len: int | None = None
    dtype: object = None
    labels: bool = False


def _detect(index: Index) -> str:
    kinds: Counter[str] = Counter()
    example = None
    for number in range(len(index)):
        name = index.name(number).lower()
        if match := _CONTAINER.search(name):
            example = example or index.name(number)
        kinds[_KINDS[match[1]] if match else "notes" if _NOTE.search(name) else "files"] += 1
    if example is None:
        return "files"
    notes = kinds.pop("notes", 0)
    if len(kinds) == 1 and "tokens" not in kinds and notes <= kinds.total() + _FEW_NOTES:
        return next(iter(kinds))
    raise InvalidInput(
        f"{example!r} may hold many samples; pass format='files' to take each object as one, "
        "'tar' or 'jsonl' to read only such objects, or seq_len for tokens"
    )


def open_format(storage: Storage, index: Index, options: Options) -> Format:
    for_tokens = options.seq_len is not None or options.dtype is not None
    format = options.format
    if format is None:
        format = "tokens" if for_tokens else _detect(index)
    if for_tokens and format != "tokens":
        raise InvalidInput("seq_len and dtype are for tokens; leave them out, or pass format='tokens'")
    if options.labels and format != "files":
        raise InvalidInput("labels come from the names of folders, so they are only for format='files'")
    match format:
        case "files":
            return Files(storage, index, labels=options.labels)
        case "tar":
            return Tars(storage, index)
        case "tokens":
            return Tokens(storage, index, options.seq_len, options.dtype)
        case "jsonl":
            return JsonLines(storage, index)
    raise InvalidInput(f"this release does not read the format {format!r}; use 'files', 'tar', 'tokens' or 'jsonl'")
