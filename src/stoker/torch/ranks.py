"""Which share of each batch is this process's, and having all ranks read one version of the data."""

from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import torch.distributed as dist

from stoker.client.urls import SCHEME
from stoker.datasets.dataset import Data
from stoker.datasets.state import Sources, adopt, sources_of
from stoker.errors import InvalidInput, Unavailable

_turns: WeakKeyDictionary[Any, Counter[str]] = WeakKeyDictionary()  # how many loaders a group has had on each URL


def in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def ranks_of_mesh(mesh: Any) -> tuple[int, int]:
    if getattr(mesh, "ndim", None) != 1:
        raise InvalidInput("mesh must be the one data-parallel dimension of a DeviceMesh, such as mesh['dp']")
    return mesh.get_local_rank(), mesh.size()


def agree(data: Data, *, everyone: bool) -> None:
    """Take rank 0's version; or, where rank 0 may have no such loader, that of the first rank to get here.

    It goes through the group's key-value store, so it is no collective and cannot cross one of the script's.
    """
    ours, store = sources_of(data), dist.distributed_c10d._get_default_store()
    name = " ".join(source.url for source in ours.sources if source.url.startswith(SCHEME))  # paths differ by host
    turns = _turns.setdefault(dist.group.WORLD, Counter())
    turns[name] += 1
    key = f"stoker/loader/{turns[name]}/{name}"
    try:
        if everyone and dist.get_rank():
            message = store.get(key)
        else:
            message = store.compare_set(key, "", msgspec.json.encode(ours).decode())
    except RuntimeError as error:
        raise Unavailable(
            f"rank 0 has made no loader for {data.url}; make it on every rank, or pass dp_rank and dp_size"
        ) from error
    if cause := adopt(data, theirs := msgspec.json.decode(message, type=Sources)):
        raise InvalidInput(
            f"rank {dist.get_rank()} has the dataset {ours.dataset:.200} ({ours.url}), but another has "
            f"{theirs.dataset:.200} ({theirs.url}); {cause} on every rank"
        )
