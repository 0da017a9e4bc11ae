"""The objects that scripts keep their settings in, as plain values and back.

Going back imports nothing and calls no constructor of the script's: it finds only enums and dataclasses that the
process has loaded. One that it does not find stays the plain value that it was saved as.
"""

import copy
import dataclasses
import enum
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from stoker.torch.state import is_stateful

_KIND = "__stoker_kind__"
_BAGS: dict[str, type] = {"Namespace": Namespace, "SimpleNamespace": SimpleNamespace}
_SAVED = type(None), bool, int, float, str, bytes
_ALSO_SAVED = PurePath, torch.Tensor, torch.dtype, torch.device, np.ndarray, np.generic, set, frozenset


def to_plain(value: Any, path: str, *, or_text: bool = False) -> Any:
    """With `or_text`, what a checkpoint cannot hold becomes its repr, with a warning."""

    def inner(item: Any, key: object) -> Any:
        return to_plain(item, f"{path}[{key!r}]", or_text=or_text)

    if type(value) in _SAVED or isinstance(value, _ALSO_SAVED):
        return value
    if isinstance(value, enum.Enum):
        return _marked("enum", value, inner(value.value, "value"))
    if isinstance(value, timedelta):
        return _marked("timedelta", value, [value.days, value.seconds, value.microseconds])
    if type(value) in _BAGS.values():
        return _marked(type(value).__name__, value, _each(vars(value), inner))
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and not is_stateful(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _marked("dataclass", value, _each(getattr(value, "__dict__", {}) | fields, inner))
    if (omegaconf := sys.modules.get("omegaconf")) and omegaconf.OmegaConf.is_config(value):  # Hydra's
        return _marked("OmegaConf", value, inner(omegaconf.OmegaConf.to_container(value), "config"))
    if isinstance(value, Mapping | list | tuple):
        items = _each(value, inner)
        return _marked("AttributeDict", value, dict(items)) if type(value).__name__ == "AttributeDict" else items
    if or_text:
        warnings.warn(
            f"{path} is a {type(value).__name__}, so only its repr is saved; make it a plain value, or name it in "
            "save_hyperparameters(ignore=...)",
            stacklevel=1,
        )
        return repr(value)
    return value


def from_plain(value: Any, attribute_dict: Callable[[Any], object]) -> Any:
    if not isinstance(value, dict | list | tuple):
        return value
    value = _each(value, lambda item, _: from_plain(item, attribute_dict))
    if not (isinstance(value, dict) and _KIND in value):
        return value
    kind, plain, found = value[_KIND], value["value"], _loaded_class(value["class"])
    if kind in _BAGS:
        return _BAGS[kind](**plain)
    if kind == "AttributeDict":
        return attribute_dict(plain)
    if kind == "OmegaConf" and (omegaconf := sys.modules.get("omegaconf")):
        return omegaconf.OmegaConf.create(plain)
    if kind == "timedelta":
        return timedelta(*plain)
    if found and kind == "enum" and issubclass(found, enum.Enum):
        return next((member for member in found if member.value == plain), plain)
    if found and kind == "dataclass" and dataclasses.is_dataclass(found):
        if not plain.keys() >= {field.name for field in dataclasses.fields(found)}:
            return plain
        instance = object.__new__(found)
        for name, item in plain.items():
            object.__setattr__(instance, name, item)
        return instance
    return plain


def _each(collection: Any, change: Callable[[Any, object], Any]) -> Any:
    if not isinstance(collection, Mapping):
        items = [change(item, at) for at, item in enumerate(collection)]
        return items if isinstance(collection, list) else tuple(items)
    changed = copy.copy(collection) if isinstance(collection, dict) else {}  # a copy keeps a module's versions
    for key, item in collection.items():
        changed[key] = change(item, key)
    return changed


def _marked(kind: str, value: object, plain: object) -> dict[str, object]:
    return {_KIND: kind, "class": f"{type(value).__module__}:{type(value).__qualname__}", "value": plain}


def _loaded_class(name: str) -> type | None:
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # not getattr, with which a lazy module would import
    return found if isinstance(found, type) else None
