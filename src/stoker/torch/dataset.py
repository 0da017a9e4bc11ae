"""A dataset in a store, as PyTorch's map-style dataset."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from stoker.client.store import Store
from stoker.datasets.formats.choose import Options
from stoker.datasets.samples import Samples


class Dataset(torch.utils.data.Dataset[Any]):
    """The samples under `url`, pinned as they are now: later writes and deletes do not change them.

    With format "files" a sample is {"__key__": the key below `url`, "data": bytes}, and `labels` adds a "label"
    that numbers its folder among `classes`. With "tar" it is {"__key__", field: bytes}, and with "jsonl" a line's
    object. With "tokens" it is {"tokens": an int64 tensor of `seq_len`}; raw files need their `dtype`.
    `store` defaults to `stoker.connect()`.
    """

    def __init__(
        self,
        url: str,
        format: str | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        *,
        seq_len: int | None = None,
        dtype: object = None,
        labels: bool = False,
        store: Store | None = None,
    ) -> None:
        self.url = url
        self.transform = transform
        self._samples = Samples(url, Options(format, seq_len, dtype, bool(labels)), store)
        self.classes = self._samples.classes
        self.litter = self._samples.litter  # how many objects, such as .DS_Store, are not samples

    def __repr__(self) -> str:
        return f"<stoker.torch.Dataset {self.url!r} of {len(self):,} samples>"

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, number: int) -> Any:
        return self.__getitems__([number])[0]

    def __getitems__(self, numbers: Sequence[int]) -> list[Any]:
        samples = self._read(numbers)
        return list(map(self.transform, samples)) if self.transform else samples

    def close(self) -> None:
        """Release the pin. Otherwise it lapses an hour after the dataset has been dropped."""
        self._samples.close()

    def _read(self, numbers: Sequence[int]) -> list[dict[str, Any]]:
        return [
            {
                name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value
                for name, value in sample.items()
            }
            for sample in self._samples.read(numbers)
        ]
