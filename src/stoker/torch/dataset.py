"""Datasets as PyTorch's map-style ones, with tensors in place of arrays."""

from typing import Any

import numpy as np
import torch

from stoker import datasets


class Dataset(datasets.Dataset, torch.utils.data.Dataset[Any]):
    __doc__ = datasets.Dataset.__doc__

    def _convert(self, sample: dict[str, Any]) -> dict[str, Any]:
        if isinstance(tokens := sample.get("tokens"), np.ndarray):
            sample["tokens"] = torch.from_numpy(tokens)
        return sample


class Mixture(datasets.Mixture, torch.utils.data.Dataset[Any]):
    __doc__ = datasets.Mixture.__doc__
