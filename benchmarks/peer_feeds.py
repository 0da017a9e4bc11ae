"""The peers' loaders on MinIO. Each is imported where it is used, so that no side's process carries another's."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any

import boto3
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.feeds import Epoch, Job, as_batch, collate
from benchmarks.samples import SHARD_SAMPLES, Batch, Samples
from benchmarks.servers import ACCESS_KEY, BUCKET, SECRET_KEY, boto3_options


def _workers(job: Job) -> dict[str, Any]:
    return {"num_workers": job.workers, "persistent_workers": job.workers > 0}


@contextmanager
def s3_connector(job: Job) -> Iterator[Epoch]:
    from s3torchconnector import S3ClientConfig, S3MapDataset

    os.environ.update(AWS_ACCESS_KEY_ID=ACCESS_KEY, AWS_SECRET_ACCESS_KEY=SECRET_KEY)
    # By name: MinIO keeps small objects inside their metadata, so a listing would warm a cold cache.
    dataset = S3MapDataset.from_objects(
        [f"s3://{BUCKET}/{key}" for key in job.samples.file_keys()],
        region="us-east-1",
        endpoint=job.location,
        transform=lambda reader: reader.read(),
        s3client_config=S3ClientConfig(force_path_style=True),
    )
    sampler = DistributedSampler(dataset, job.ranks, job.rank, shuffle=True, drop_last=True)
    loader = DataLoader(dataset, job.batch_size, sampler=sampler, collate_fn=collate, **_workers(job))

    def epoch() -> Iterator[Batch]:
        sampler.set_epoch(sampler.epoch + 1)
        return map(as_batch, loader)

    yield epoch


@contextmanager
def web_dataset(job: Job) -> Iterator[Epoch]:
    import webdataset

    client = boto3.client("s3", **boto3_options(job.location))
    urls = [
        client.generate_presigned_url("get_object", {"Bucket": BUCKET, "Key": key}) for key in job.samples.tar_keys()
    ]
    dataset = webdataset.WebDataset(urls, shardshuffle=100, empty_check=False).shuffle(1000).map(itemgetter("jpg"))
    loader = DataLoader(dataset, job.batch_size, collate_fn=collate, **_workers(job))
    yield lambda: map(as_batch, loader)


def litdata_chunks(samples: Samples, parent: Path) -> Iterator[tuple[str, bytes]]:
    from litdata.streaming import Cache

    with tempfile.TemporaryDirectory(dir=parent) as folder:
        # Near its advised 64 MB, but by count: a chunk that two workers share is read over ten times more slowly.
        writer = Cache(folder, chunk_size=SHARD_SAMPLES)
        for serial in range(samples.count):
            writer[serial] = samples.data(serial)
        writer.done()
        writer.merge()
        for path in Path(folder).iterdir():
            yield f"litdata/{path.name}", path.read_bytes()


@contextmanager
def lit_data(job: Job) -> Iterator[Epoch]:
    """Its cache is in memory, and is emptied before each epoch's clock starts."""
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no setting for an endpoint without TLS
    with tempfile.TemporaryDirectory(dir="/dev/shm") as cache:
        dataset = StreamingDataset(
            f"s3://{BUCKET}/litdata",
            cache_dir=cache,
            shuffle=True,
            batch_decode=0,  # as it chooses for JPEGs; for plain bytes its default is a third slower
            max_cache_size="100GB",
            max_pre_download=8,
            storage_options=boto3_options(job.location),
        )
        loader = StreamingDataLoader(dataset, batch_size=job.batch_size, collate_fn=collate, **_workers(job))

        def epoch() -> Iterator[Batch]:
            for chunk in Path(cache).rglob("*.bin"):
                chunk.unlink()
            return batches()

        def batches() -> Iterator[Batch]:
            yield from map(as_batch, loader)
            fetched = sum(chunk.stat().st_size for chunk in Path(cache).rglob("*.bin"))
            assert fetched >= job.samples.count * job.samples.sample_bytes, "the cache was not cold"

        yield epoch
