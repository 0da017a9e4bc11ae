"""Writing a folder that PyTorch's own `FileSystemReader` loads.

Such a folder is files of `torch.save` archives, end to end, one for each chunk of a tensor and each other value; and
`.metadata`, a pickle that says where each lies.
"""

import io
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.utils._pytree import tree_map_only

from stoker.checkpoints.boxes import Box
from stoker.checkpoints.checkpoint import Checkpoint
from stoker.checkpoints.manifest import Tensor
from stoker.checkpoints.tools import Progress, files, unwatched
from stoker.checkpoints.tools.leaves import entry
from stoker.checkpoints.tools.sources import DCP_METADATA, DCP_SUFFIX
from stoker.errors import InvalidInput
from stoker.torch.shards import dtype_named, fill
from stoker.torch.state import framework_value

_CHUNK_BYTES = 32 * 2**20


def export_dcp(
    checkpoint: Checkpoint, url: str, only: str | None, file_bytes: int, progress: Progress = unwatched
) -> files.Exported:
    """All of the state, or what is in one entry, under the names that `dcp.save` would give it."""
    state = checkpoint.values(framework_value)
    writer = _Writer(checkpoint, dict(entry(checkpoint, state, only)) if only else state)
    sizes = {name: value.bytes if isinstance(value, Tensor) else 0 for name, value in writer.items.items()}
    groups = {f"__0_{at}{DCP_SUFFIX}": group for at, group in enumerate(files.in_groups(sizes, file_bytes))}
    contents = {file: writer.data(file, names) for file, names in groups.items()} | {DCP_METADATA: writer.metadata()}
    files.publish(url, contents, r"[^/]*\.distcp", progress)
    tensors = {id(value): value.bytes for value in writer.items.values() if isinstance(value, Tensor)}
    return files.Exported(checkpoint.step, only, list(contents), len(tensors), sum(tensors.values()))


class _Writer:
    def __init__(self, checkpoint: Checkpoint, state: dict[str, Any]) -> None:
        self._checkpoint = checkpoint
        self._described: dict[str, Any] = {}
        self._locations: dict[dcp.MetadataIndex, filesystem._StorageInfo] = {}
        self._chunks: dict[tuple[int, Box], filesystem._StorageInfo] = {}  # so that a tied tensor is written once
        # DCP decides by what is a torch.Tensor how far it opens a list, so each of ours has a stand-in meanwhile.
        saved: dict[int, Tensor] = {}

        def stand_in(tensor: Tensor) -> torch.Tensor:
            saved[id(empty := torch.empty(0))] = tensor
            return empty

        try:
            flat, self._paths = flatten_state_dict(tree_map_only(Tensor, stand_in, state))
        except ValueError as error:
            raise InvalidInput(f"DCP cannot name all of this state ({error}); export a part with --only") from error
        self.items: dict[str, Any] = tree_map_only(torch.Tensor, lambda empty: saved[id(empty)], flat)

    def data(self, file: str, names: list[str]) -> Iterator[memoryview]:
        at = 0

        def archive(value: object) -> tuple[filesystem._StorageInfo, memoryview]:
            nonlocal at
            torch.save(value, buffer := io.BytesIO())
            start, at = at, at + buffer.tell()
            return filesystem._StorageInfo(file, start, at - start), buffer.getbuffer()

        for name in names:
            if not isinstance(tensor := self.items[name], Tensor):
                self._described[name] = dcp.BytesStorageMetadata()
                value = tree_map_only(Tensor, lambda inner: self._read(inner, Box.whole(inner.shape)), tensor)
                self._locations[dcp.MetadataIndex(name)], data = archive(value)
                yield data
                continue
            whole = Box.whole(tensor.shape)
            boxes = list(whole.slabs(_CHUNK_BYTES // tensor.item_bytes)) or [whole]
            self._described[name] = dcp.TensorStorageMetadata(
                dcp.TensorProperties(dtype_named(tensor.dtype)),
                torch.Size(tensor.shape),
                [dcp.ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape)) for box in boxes],
            )
            for number, box in enumerate(boxes):
                if (id(tensor), box) not in self._chunks:
                    self._chunks[id(tensor), box], data = archive(self._read(tensor, box))
                    yield data
                self._locations[dcp.MetadataIndex(name, box.offset, number)] = self._chunks[id(tensor), box]

    def metadata(self) -> Iterator[memoryview]:
        """A generator, since it is complete only once all the data has been taken."""
        metadata = dcp.Metadata(self._described, self._paths, self._locations)
        vars(metadata)["version"] = getattr(filesystem, "CURRENT_DCP_VERSION", None)  # which older releases lack
        yield memoryview(pickle.dumps(metadata))

    def _read(self, tensor: Tensor, box: Box) -> torch.Tensor:
        chunk = torch.empty(box.shape, dtype=dtype_named(tensor.dtype))
        fill([(tensor, box, chunk)] if box.elements else [], self._checkpoint.read)
        return chunk
