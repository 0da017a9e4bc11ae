"""Reading what `torch.save` wrote, with `weights_only`, so that no code in it runs."""

import copy
import io
import pickle
import re
import zipfile
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from stoker.checkpoints.tools.importing import Encoded, Foreign
from stoker.errors import Corrupt, InvalidInput
from stoker.torch.shards import bytes_between, identity, name_of, sharded
from stoker.torch.state import plain_name


def read_saved(path: Path, name: str) -> object:
    """The file is mapped, not read, unless it has the format of before PyTorch 1.6."""
    return as_foreign(load_weights(path, name, mmap=zipfile.is_zipfile(path)), name)


def load_weights(file: Path | io.RawIOBase, name: str, device: str = "cpu", *, mmap: bool = False) -> Any:
    try:
        return torch.load(cast(Any, file), map_location=device, weights_only=True, mmap=mmap)
    except Exception as error:  # damaged bytes raise all kinds
        if isinstance(error, pickle.UnpicklingError) and (refused := re.search(r"GLOBAL (\S+)", str(error))):
            raise InvalidInput(
                f"{name} holds a {refused[1]:.100}, and loading that could run code; "
                "save it again with only tensors and plain values"
            ) from error
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise Corrupt(f"PyTorch cannot read {name} ({type(error).__name__}: {cause:.200}); copy it again") from error


def as_foreign(loaded: object, name: str) -> object:
    """Tensors that share their memory stay tied. Their names lose what torch.compile added, as in a save."""
    known: dict[object, Foreign] = {}

    def convert(value: Any, path: str) -> object:
        if isinstance(value, torch.Tensor):
            held = sharded(value, path)
            shards = [(box, partial(bytes_between, tensor)) for box, tensor in held.boxes]
            foreign = Foreign(name_of(held.dtype), held.dtype.itemsize, held.shape, list(shards))
            return known.setdefault(identity(held), foreign) if shards else foreign
        if isinstance(value, dict):
            (result := copy.copy(value)).clear()  # which keeps a module's versions
            for key, item in value.items():
                result[plain_name(key) if isinstance(key, str) else key] = convert(item, f"{path}[{key!r}]")
            return result
        if isinstance(value, list | tuple):
            items = [convert(item, f"{path}[{at}]") for at, item in enumerate(value)]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, torch.dtype):
            return Encoded(["dtype", name_of(value)])
        return Encoded(["device", str(value)]) if isinstance(value, torch.device) else value

    try:
        return convert(loaded, name)
    except RecursionError:
        raise InvalidInput(f"what {name} holds contains itself; break the cycle and save it again") from None
