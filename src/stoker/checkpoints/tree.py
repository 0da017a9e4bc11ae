"""A state as a tree of plain values. Nothing is pickled, so loading a checkpoint runs no code."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

from stoker.errors import InvalidInput

# None, a bool, int, float, str or bytes stands for itself. Anything else is a list that starts with its kind.
Node = Any

_SCALARS = {type(None), bool, float, str, bytes}
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
MAPPINGS = {kind.__name__: kind for kind in (Counter, OrderedDict, dict)}

# Why a value may differ from rank to rank, which says what a rank gets that was not there when it was saved.
DECLARED = "declared"  # nothing: the ranks must be the same
RANDOM = "random"  # it keeps its own, or two ranks would draw the same numbers
LOCAL = "local"  # the first rank's, as for the running statistics of a batch norm


def to_tree(value: object, path: str, special: Callable[[object, str], Node | None]) -> Node:
    """Copy a value into a tree. `special` gives the node for a framework's own kinds, and None for others."""
    if type(value) in _SCALARS:
        return value
    if type(value) is int:
        return value if -(2**63) <= value < 2**64 else ["int", hex(value)]
    if (node := special(value, path)) is not None:
        return node
    if isinstance(value, Mapping):
        name = "Counter" if isinstance(value, Counter) else "OrderedDict" if isinstance(value, OrderedDict) else "dict"
        items = [[to_tree(k, path, special), to_tree(v, f"{path}[{k!r}]", special)] for k, v in value.items()]
        return [name, items, to_tree(getattr(value, "_metadata", None), path, special)]  # a module's versions
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            nodes = [
                item if type(item) is int and 0 <= item < 2**64 else to_tree(item, f"{path}[{at}]", special)
                for at, item in enumerate(value)
            ]
            return [name, sorted(nodes, key=repr) if name.endswith("set") else nodes]  # the same on every rank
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
        case [str(name), list(items), metadata] if name in MAPPINGS:
            mapping = MAPPINGS[name]({from_tree(k, special): from_tree(v, special) for k, v in items})
            if metadata is not None and name != "dict":
                vars(mapping)["_metadata"] = from_tree(metadata, special)
            return mapping
        case list():
            return special(node)
        case _:
            return node
