"""Starts and stops the stores under test, each in a folder of its own on the same disk."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions
import psutil

import stoker

BUCKET = "bench"
ACCESS_KEY, SECRET_KEY = "benchmark", "benchmark-secret"


def peer_file(name: str) -> str:
    return str(Path(os.environ["STOKER_BENCH_PEERS"], name))


@dataclass
class Server:
    process: psutil.Process
    location: str

    def cpu_seconds(self) -> float:
        """Of the server's processes and of this one, its client."""
        family = [self.process, *self.process.children(recursive=True)]
        return time.process_time() + sum(sum(member.cpu_times()[:2]) for member in family)


def evict(folder: Path) -> None:
    os.sync()  # dirty pages would stay
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                fd = os.open(os.path.join(parent, name), os.O_RDONLY)
            except FileNotFoundError:
                continue
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(fd)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(command: list[str], folder: Path, **environment: str) -> Iterator[psutil.Process]:
    with folder.with_suffix(".log").open("w") as log:
        process = psutil.Popen(command, env=os.environ | environment, stdout=log, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        process.terminate()
        with suppress(psutil.TimeoutExpired):
            process.wait(3)
        with suppress(psutil.NoSuchProcess):
            process.kill()


def boto3_options(endpoint: str) -> dict[str, str]:
    return {
        "endpoint_url": endpoint,
        "aws_access_key_id": ACCESS_KEY,
        "aws_secret_access_key": SECRET_KEY,
        "region_name": "us-east-1",
    }


def create_s3_bucket(endpoint: str) -> None:
    config = botocore.config.Config(retries={"total_max_attempts": 1})
    client = boto3.client("s3", config=config, **boto3_options(endpoint))
    for _ in range(240):
        with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            client.create_bucket(Bucket=BUCKET)
            return
        time.sleep(0.25)
    sys.exit(f"nothing came up at {endpoint}")


def minio_process(
    folder: Path, address: str, drives: Sequence[str], *, parity: bool = True
) -> AbstractContextManager[psutil.Process]:
    return running(
        [peer_file("bin/minio"), "server", "--quiet", "--address", address, *drives],
        folder,
        MINIO_ROOT_USER=ACCESS_KEY,
        MINIO_ROOT_PASSWORD=SECRET_KEY,
        MINIO_STORAGE_CLASS_STANDARD="EC:2" if parity else "EC:0",
        MINIO_CI_CD="1",
        MINIO_BROWSER="off",
    )


@contextmanager
def minio(folder: Path) -> Iterator[Server]:
    address = f"127.0.0.1:{_free_port()}"
    with minio_process(folder, address, [f"{folder}/{{1...6}}"]) as process:
        create_s3_bucket(f"http://{address}")
        yield Server(process, f"http://{address}")


@contextmanager
def seaweedfs(folder: Path) -> Iterator[Server]:
    folder.mkdir()
    options = [f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-volume.max=100", "-s3", "-s3.port=8333"]
    with running(
        [peer_file("bin/weed"), "server", "-master.volumeSizeLimitMB=4096", *options],
        folder,
        AWS_ACCESS_KEY_ID=ACCESS_KEY,
        AWS_SECRET_ACCESS_KEY=SECRET_KEY,
    ) as process:
        create_s3_bucket("http://127.0.0.1:8333")
        yield Server(process, "http://127.0.0.1:8333")


@contextmanager
def serving_stoker(folder: Path, *options: str, through: Sequence[str] = (), **environment: str) -> Iterator[Server]:
    """With no bucket. `through` is a command that runs it, such as `nsenter`."""
    command = [*through, sys.executable, "-m", "stoker", "serve", str(folder), "--nodes", "6", "--port", "0", *options]
    with running(command, folder, **environment) as process:
        while not (folder / "env").exists():
            if process.poll() is not None:
                sys.exit(folder.with_suffix(".log").read_text())
            time.sleep(0.1)
        yield Server(process, str(folder))


@contextmanager
def served_stoker(folder: Path) -> Iterator[Server]:
    with serving_stoker(folder) as server:
        stoker.connect(folder).create_bucket(BUCKET)
        yield server
