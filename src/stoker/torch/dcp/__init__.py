"""Stoker's checkpoints through `torch.distributed.checkpoint`: a writer for `save` and `async_save`, and a reader."""

from stoker.torch.dcp.reader import StorageReader
from stoker.torch.dcp.writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
