"""Getting a batch to the accelerator before the step that needs it."""

import copy
import dataclasses
from collections.abc import Callable, Generator, Iterator, MutableMapping
from contextlib import nullcontext
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_FIELDS = 64  # a longer list that starts with a plain value is data, and not worth looking through


def map_tensors(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Change each tensor, and each object that, like a PackedSequence, knows how to move itself."""
    if isinstance(batch, MutableMapping):
        (changed := copy.copy(batch)).update({name: map_tensors(value, change) for name, value in batch.items()})
        return changed
    if hasattr(batch, "to") or hasattr(batch, "pin_memory"):
        return change(batch)
    if isinstance(batch, list | tuple) and not (
        len(batch) > _FIELDS and isinstance(batch[0], int | float | str | bytes)
    ):
        return getattr(batch, "_make", type(batch))([map_tensors(value, change) for value in batch])
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        fields = [field.name for field in dataclasses.fields(batch) if field.init]
        return dataclasses.replace(batch, **{name: map_tensors(getattr(batch, name), change) for name in fields})
    return batch


def is_dense(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested


def pinned(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value.pin_memory() if hasattr(value, "pin_memory") else value
    if not (is_dense(value) and value.is_cpu):
        return value
    return (value.contiguous() if 0 in value.stride() else value).pin_memory()  # which refuses an expanded view


def one_ahead(
    batches: Iterator[tuple[T, Any]], device: torch.device, make_room: Callable[[], bool] = lambda: False
) -> Generator[tuple[T, Any]]:
    """Start each batch's copy before the one before it is handed out. On CUDA it has a stream of its own.

    Only dense tensors go ahead, since only they can be handed from one stream to another. If memory runs out,
    `make_room` says whether it has freed some.
    """
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
    device = stream.device if stream else device  # with its index

    def send(value: Any) -> Any:
        try:
            return value.to(device, non_blocking=stream is not None) if is_dense(value) else value
        except torch.OutOfMemoryError:
            if not make_room():
                raise
        return send(value)

    def start() -> tuple[T, Any, Any] | None:
        if (item := next(batches, None)) is None:
            return None
        with torch.cuda.stream(stream) if stream else nullcontext():
            return item[0], map_tensors(item[1], send), stream.record_event() if stream else None

    def hand_over(value: Any) -> Any:
        if not is_dense(value):
            return value.to(device) if hasattr(value, "to") else value
        if stream:
            value.record_stream(torch.cuda.current_stream(device))  # or its memory could be reused too soon
        return value

    ahead = start()
    while ahead:
        (slot, batch, copied), failure = ahead, None
        try:
            ahead = start()
        except Exception as error:  # it belongs to the next batch
            failure = error
        if copied:
            torch.cuda.current_stream(device).wait_event(copied)
        yield slot, map_tensors(batch, hand_over)
        if failure:
            raise failure
