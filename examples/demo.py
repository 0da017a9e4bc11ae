"""Loads text into a new store, trains on it twice, kills the second run midway, and compares the losses."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import stoker

TRAIN = Path(__file__).with_name("train_gpt.py")
LEAST_BYTES = 4096


def text_files(folder: Path | None) -> Iterator[tuple[str, bytes]]:
    root = folder or Path(sysconfig.get_path("stdlib"))
    for parent, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in ("site-packages", "__pycache__"))
        for path in (Path(parent, name) for name in sorted(names) if name[0] != "."):
            if (folder or path.suffix == ".py") and path.is_file() and os.access(path, os.R_OK):
                with path.open("rb") as file:
                    if b"\0" not in (start := file.read(8192)):  # as git tells text from the rest
                        key = os.fsencode(path.relative_to(root)).decode(errors="backslashreplace")
                        yield f"text/{key}", start + file.read()


def load(store: stoker.Store, folder: Path | None) -> None:
    """Store each file as an object, and all of them again as one stream of tokens: here a token is a byte."""
    started = time.perf_counter()
    bucket = store.create_bucket("data")
    count = bucket.put_many(text_files(folder))
    keys = [info.key for info in bucket.list("text/")]
    with bucket.open("tokens.bin", "wb") as tokens:
        for at in range(0, len(keys), 256):
            tokens.writelines(bucket.get_many(keys[at : at + 256]))
    size = bucket.stat("tokens.bin").size
    if size < LEAST_BYTES:
        sys.exit(f"demo: {folder} holds {size:,} bytes of text; give a folder with at least {LEAST_BYTES:,}")
    source = folder or "the Python standard library"
    print(f"Loaded {count:,} files ({size / 1e6:.1f} MB) from {source} in {time.perf_counter() - started:.1f} s")


def train(
    run: str, steps: int, on_step: Callable[[int, subprocess.Popen[str]], None] | None = None
) -> dict[int, float]:
    """Run the training script until it ends or is killed. Returns the loss of each step that it took."""
    every = max(1, steps // 12)
    command = [sys.executable, str(TRAIN), "stoker://data/tokens.bin", f"stoker://runs/{run}"]
    records = []
    with subprocess.Popen([*command, f"--steps={steps}", f"--every={every}"], stdout=subprocess.PIPE, text=True) as job:
        for record in map(json.loads, job.stdout):
            records.append(record | {"time": time.perf_counter()})
            if len(records) == 1 or record["step"] % (2 * every) == 0:
                print(f"  step {record['step']:4}  loss {record['loss']:.4f}")
            if on_step:
                on_step(record["step"], job)
    if job.returncode != (-signal.SIGKILL if on_step else 0):
        sys.exit(f"demo: training ended with status {job.returncode}")
    last = records[-1]
    print(
        f"  {len(records)} steps in {last['time'] - records[0]['time']:.1f} s; "
        f"waiting for data {last['data_seconds']:.2f} s, checkpoint stall {last['stall_seconds']:.3f} s"
    )
    return {record["step"]: record["loss"] for record in records}


def destroy_two_nodes(store: stoker.Store) -> None:
    """Their disks go too, or `serve` would simply restart them and nothing would need rebuilding."""
    for node in store.status().nodes[:2]:
        os.kill(node.pid, signal.SIGSTOP)
        shutil.rmtree(node.path)
        os.kill(node.pid, signal.SIGKILL)
        print(f"  killed node {node.id[:8]} (pid {node.pid}) and erased its disk")


@contextmanager
def cluster(directory: Path) -> Iterator[None]:
    command = [sys.executable, "-m", "stoker", "serve", str(directory), "--nodes=6", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not server.stdout.readline():
                sys.exit("demo: the cluster did not start")
            yield
        finally:
            server.terminate()


def demonstrate(store: stoker.Store, folder: Path | None, steps: int, on_cluster: bool) -> None:
    print(f"A new store: {'six nodes' if on_cluster else 'embedded'}, code {store.status().code}")
    load(store, folder)
    print("\nAn uninterrupted run")
    expected = train("uninterrupted", steps)

    def interfere(step: int, job: subprocess.Popen[str]) -> None:
        if on_cluster and step == steps // 4:
            destroy_two_nodes(store)
        if step == steps * 11 // 20:
            job.kill()
            print(f"  kill -9 at step {step}")

    print("\nThe same run, killed midway")
    before = train("interrupted", steps, interfere)
    print("\nStarted again")
    after = train("interrupted", steps)

    if on_cluster:
        blocks = store.status().blocks
        print(f"\nOf {blocks.total} blocks, {blocks.degraded} lack a chunk and {blocks.lost} are lost")
    differing = [step for losses in (before, after) for step, loss in losses.items() if loss != expected[step]]
    if differing or before | after != expected:
        sys.exit(f"demo: the runs differ, at steps {differing[:5]}")
    print(f"\nResumed from step {min(after) - 1}. All {steps} losses equal the uninterrupted run's, bit for bit.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="of text; the default is Python's standard library")
    parser.add_argument("--cluster", action="store_true", help="use six nodes, and destroy two during training")
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    if options.folder and not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    if options.steps < 60:
        parser.error("--steps must be at least 60, to leave room for the kill")
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    with tempfile.TemporaryDirectory(prefix="stoker-demo-") as scratch:
        os.environ["STOKER_STORE"] = str(directory := Path(scratch, "store"))
        try:
            with cluster(directory) if options.cluster else nullcontext(), stoker.connect() as store:
                demonstrate(store, options.folder, options.steps, options.cluster)
        except stoker.StokerError as error:
            sys.exit(f"demo: {error}")


if __name__ == "__main__":
    main()
