"""Getting a batch to the accelerator before the step that needs it."""

import copy
import dataclasses
from collections.abc import Callable, Generator, Iterator, MutableMapping
from contextlib import nullcontext
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def map_tensors(batch: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(batch, torch.Tensor):
        return change(batch)
    if isinstance(batch, MutableMapping):
        (changed := copy.copy(batch)).update({name: map_tensors(value, change) for name, value in batch.items()})
        return changed
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))([map_tensors(value, change) for value in batch])
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        fields = [field.name for field in dataclasses.fields(batch) if field.init]
        return dataclasses.replace(batch, **{name: map_tensors(getattr(batch, name), change) for name in fields})
    return batch


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory() if tensor.is_cpu and tensor.layout is torch.strided else tensor


def one_ahead(batches: Iterator[tuple[T, Any]], device: torch.device) -> Generator[tuple[T, Any]]:
    """Start each batch's copy before the one before it is handed out. On CUDA it has a stream of its own."""
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def start() -> tuple[T, Any, Any] | None:
        if (item := next(batches, None)) is None:
            return None
        with torch.cuda.stream(stream) if stream else nullcontext():
            moved = map_tensors(item[1], lambda tensor: tensor.to(device, non_blocking=bool(stream)))
        return item[0], moved, stream.record_event() if stream else None

    def hand_over(tensor: torch.Tensor) -> torch.Tensor:
        tensor.record_stream(torch.cuda.current_stream(device))  # or the copy stream could reuse its memory too soon
        return tensor

    ahead = start()
    while ahead:
        (slot, batch, copied), failure = ahead, None
        try:
            ahead = start()
        except Exception as error:  # it belongs to the next batch
            failure = error
        if copied:
            torch.cuda.current_stream(device).wait_event(copied)
            map_tensors(batch, hand_over)
        yield slot, batch
        if failure:
            raise failure
