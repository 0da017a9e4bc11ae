"""A network namespace with no name. A child process holds it, so it cannot outlive its maker, however that ends.

Making one takes root, or `unshare --net --map-root-user`.
"""

import ctypes
import multiprocessing
import os
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

R = TypeVar("R")

_CLONE_NEWNET = 0x40000000


def received_bytes(device: str, pid: int | str = "self") -> int:
    """By a device of the namespace that a process is in."""
    lines = (line.partition(":") for line in Path(f"/proc/{pid}/net/dev").read_text().splitlines())
    return next(int(counts.split()[0]) for name, _, counts in lines if name.strip() == device)


@dataclass(frozen=True)
class Namespace:
    pid: int

    def command(self, *words: str) -> list[str]:
        """The command line that runs `words` in here, as the same process."""
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net", *words]

    def run(self, *words: str, input: str = "") -> str:
        done = subprocess.run(self.command(*words), input=input, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"`{' '.join(words)}` failed: {done.stderr.strip()}")
        return done.stdout

    def enter(self) -> None:
        """Move the calling thread in here, and with it the threads and processes that it starts."""
        with open(f"/proc/{self.pid}/ns/net") as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def process(self) -> ProcessPoolExecutor:
        """A new Python process in here, which keeps its state between the functions that are submitted to it."""
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), self.enter)

    def call(self, function: Callable[..., R], *arguments: object) -> R:
        """In a new process, so the function must be one that can be imported."""
        with self.process() as process:
            return process.submit(function, *arguments).result()


@contextmanager
def namespace() -> Iterator[Namespace]:
    command = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo ready && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        try:
            if not (holder.stdout and holder.stdout.readline()):
                raise RuntimeError("cannot make a network namespace; run under `unshare --net --map-root-user`")
            yield Namespace(holder.pid)
        finally:
            holder.kill()
