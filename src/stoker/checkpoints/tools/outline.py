"""What a checkpoint holds, from its manifest alone."""

from collections.abc import Iterator

from msgspec import Struct

from stoker.checkpoints.boxes import Box
from stoker.checkpoints.manifest import Manifest, Tensor
from stoker.checkpoints.tools.leaves import is_under, leaves_of_all_ranks, name_of


class TensorItem(Struct, tag="tensor", tag_field="kind"):
    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    shards: list[Box]
    tied_to: str | None  # an earlier name of the same tensor


class ValueItem(Struct, tag="value", tag_field="kind"):
    name: str
    value: object


def outline(manifest: Manifest, only: str | None = None) -> Iterator[TensorItem | ValueItem]:
    first_names: dict[int, str] = {}
    for keys, value in leaves_of_all_ranks(manifest).items():
        name = name_of(keys)
        item: TensorItem | ValueItem = ValueItem(name, value)
        if isinstance(value, Tensor):
            boxes = [shard.box for shard in value.shards]
            item = TensorItem(name, value.dtype, value.shape, value.bytes, boxes, first_names.get(id(value)))
            first_names.setdefault(id(value), name)
        if is_under(keys, only):
            yield item
