"""What every side's loader has in common, and Stoker's. A feed opens a loader and yields a way to run one epoch."""

import multiprocessing
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate, get_worker_info

import stoker
from benchmarks.samples import Batch, Samples
from benchmarks.servers import BUCKET
from stoker.torch import Dataset, Loader

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__])


@dataclass(frozen=True)
class Job:
    location: str
    samples: Samples
    batch_size: int
    workers: int
    rank: int = 0
    ranks: int = 1


Epoch = Callable[[], Iterator[Batch]]
Feed = Callable[[Job], AbstractContextManager[Epoch]]


def trainers(count: int) -> ProcessPoolExecutor:
    """New processes that are like a training script: torch is imported, and a DataLoader's workers are forked."""
    return ProcessPoolExecutor(count, CONTEXT, _prepare)


def _prepare() -> None:
    multiprocessing.set_start_method("fork", force=True)
    warnings.filterwarnings("ignore", "The given buffer is not writable|This DataLoader will create")
    bytes(31 * 2**20)  # Stoker's client does this so that glibc keeps freed batches; the peers get the same help


def collate(samples: list[bytes]) -> list[bytes] | torch.Tensor:
    """The cheapest form: as they are in the training process, and from a worker one tensor in shared memory."""
    if get_worker_info() is None:
        return samples
    return default_collate([torch.frombuffer(sample, dtype=torch.uint8) for sample in samples])


def as_batch(collated: list[bytes] | torch.Tensor) -> Batch:
    return collated.numpy() if isinstance(collated, torch.Tensor) else collated


def _collate_field(samples: list[dict[str, Any]]) -> dict[str, Any]:
    (field,) = samples[0].keys() - {"__key__"}
    return {field: collate([sample[field] for sample in samples])}


@contextmanager
def _stoker(job: Job, folder: str, field: str) -> Iterator[Epoch]:
    with closing(Dataset(f"stoker://{BUCKET}/{folder}", store=stoker.connect(job.location))) as dataset:
        loader = Loader(
            dataset,
            global_batch_size=job.batch_size * job.ranks,
            num_workers=job.workers,
            dp_rank=job.rank,
            dp_size=job.ranks,
            collate_fn=_collate_field if job.workers else None,
        )
        yield lambda: (as_batch(batch[field]) for batch in loader)


def stoker_files(job: Job) -> AbstractContextManager[Epoch]:
    return _stoker(job, "files", "data")


def stoker_tars(job: Job) -> AbstractContextManager[Epoch]:
    return _stoker(job, "tars", "jpg")
