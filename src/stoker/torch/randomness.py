"""The global random number generators of Python, NumPy and PyTorch, taken together."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def get_state(*, devices: bool) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "torch": torch.get_rng_state()}
    if devices and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


def seed(value: int) -> None:
    random.seed(value)
    np.random.seed([value >> 32, value & 0xFFFFFFFF])
    torch.default_generator.manual_seed(value)


@contextmanager
def preserved() -> Iterator[None]:
    """Leave the host's generators as they were, so that loading data does not disturb the model's draws."""
    state = get_state(devices=False)
    try:
        yield
    finally:
        set_state(state)
