"""A checkpoint's manifest: the state as a tree of plain values, and where each tensor's bytes are.

Nothing is pickled, so loading a checkpoint runs no code.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import msgspec

from stoker.errors import Corrupt, InvalidInput

FORMAT = 1

# None, a bool, int, float, str or bytes stands for itself. Anything else is a list that starts with its kind.
Node = Any

_SCALARS = (type(None), bool, float, str, bytes)
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (Counter, OrderedDict, dict)}


class TensorEntry(msgspec.Struct, array_like=True, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    offset: int
    length: int


class Manifest(msgspec.Struct):
    state: dict[str, Node]
    random: Node  # the state of the random number generators
    tensors: list[TensorEntry]
    optimizers: dict[str, str]  # the class of each, by its path in the state


def decode_manifest(data: bytes, key: str) -> Manifest:
    try:
        return msgspec.msgpack.decode(data, type=Manifest)
    except msgspec.DecodeError as error:
        raise Corrupt(f"{key!r} is not a checkpoint's manifest ({error}); restore another step") from error


def to_tree(value: object, path: str, special: Callable[[object, str], Node | None]) -> Node:
    """Copy a value into a tree. `special` gives the node for a framework's own kinds, and None for others."""
    if type(value) in _SCALARS:
        return value
    if type(value) is int:
        return value if -(2**63) <= value < 2**64 else ["int", hex(value)]
    if (node := special(value, path)) is not None:
        return node
    if isinstance(value, Mapping):
        name = next((name for name, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict")
        items = [[to_tree(k, path, special), to_tree(v, f"{path}[{k!r}]", special)] for k, v in value.items()]
        return [name, items, to_tree(getattr(value, "_metadata", None), path, special)]  # a module's versions
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, [to_tree(item, f"{path}[{at}]", special) for at, item in enumerate(value)]]
    if isinstance(value, PurePath):
        return ["path", str(value)]
    raise InvalidInput(
        f"{path} is of type {type(value).__name__}, which cannot be saved; make it tensors and plain values, "
        "or give it state_dict and load_state_dict"
    )


def from_tree(node: Node, special: Callable[[Node], object]) -> Any:
    match node:
        case ["int", str(digits)]:
            return int(digits, 16)
        case ["path", str(text)]:
            return Path(text)
        case [str(name), list(items)] if name in _COLLECTIONS:
            return _COLLECTIONS[name](from_tree(item, special) for item in items)
        case [str(name), list(items), metadata] if name in _MAPPINGS:
            mapping = _MAPPINGS[name]({from_tree(k, special): from_tree(v, special) for k, v in items})
            if metadata is not None and name != "dict":
                vars(mapping)["_metadata"] = from_tree(metadata, special)
            return mapping
        case list():
            return special(node)
        case _:
            return node
