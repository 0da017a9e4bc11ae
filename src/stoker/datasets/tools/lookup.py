"""Finding what a store knows: its indexed datasets, and the loader that a checkpoint saved."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from stoker.checkpoints.places import open_place
from stoker.checkpoints.run import Run
from stoker.client.annex import annexes_of
from stoker.client.store import Store
from stoker.client.urls import Url
from stoker.datasets.loader import Loader
from stoker.datasets.state import is_state, parse_state, reopen
from stoker.errors import InvalidInput, NotFound


class Indexed(Struct):
    url: str
    format: str
    samples: int
    bytes: int
    indexed: float


def indexed_datasets(store: Store, under: Url | None) -> Iterator[Indexed]:
    """Those whose index fits the data as it is now, or as it is in a snapshot."""
    for name in [under.bucket] if under else [info.name for info in store.buckets()]:
        for snapshot, covered, annex in annexes_of(store.bucket(name)):
            for part in annex.parts():
                url = Url(name, (about := part.metadata).get("key", ""), snapshot)
                if under and not (url.key.startswith(under.key.rstrip("/")) and under.snapshot in (None, snapshot)):
                    continue
                if "samples" in about and _sees_the_same(url, covered, about["prefix"]):
                    yield Indexed(
                        str(url), about["identity"], int(about["samples"]), int(about["bytes"]), part.modified
                    )


def _sees_the_same(url: Url, covered: str, indexed: str) -> bool:
    """Whether the URL, in a view that covers one prefix, is what was indexed under another."""
    asked = url.folder if indexed.startswith(url.folder) else indexed
    return indexed == (asked if asked.startswith(covered) else covered)


def _loader_states(value: Any, path: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if is_state(value):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _loader_states(item, f"{path}.{name}" if path else str(name))


def saved_loader(run: str, name: str | None) -> Loader:
    """As the run's latest checkpoint has it, on the version of the data that it read."""
    with Run(open_place(run, None)).open_existing(None) as checkpoint:
        states = dict(_loader_states(checkpoint.values(), ""))
    if not states:
        raise NotFound(f"the checkpoints of {run} hold no loader; give the dataset's URL and the loader's options")
    if name not in states and (name or len(states) > 1):
        raise InvalidInput(f"the checkpoints of {run} hold the loaders {', '.join(states)}; pick one with --loader")
    state = parse_state(saved := states[name or next(iter(states))])
    data, era = reopen(state), state.eras[-1]
    loader = Loader(data, era.size, None, state.seed, state.shuffle, era.drop_last)
    loader.load_state_dict(saved)
    return loader
