"""Saving and restoring a training state: Stoker beside s3torchconnector on MinIO, and beside DCP on one disk."""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import stoker
from benchmarks import servers
from benchmarks.peers import disk_allows
from benchmarks.report import number, print_table, verdict
from stoker.torch import Checkpointer

Figures = dict[str, float]  # seconds

FOLDER = "STOKER_BENCH_FOLDER"  # the variable that says where all the sides keep their files
WIDTH = 768
BLOCK_BYTES = 3 * 4 * 7_087_872  # weights and two moments


class Training:
    """Transformer blocks under AdamW. Each step changes every byte, so no piece is ever reused."""

    def __init__(self, size: int) -> None:
        blocks, rest = divmod(size, BLOCK_BYTES)
        layers = [nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, batch_first=True) for _ in range(blocks)]
        self.model = nn.Sequential(*layers, nn.Linear(WIDTH, max(1, rest // (3 * 4 * WIDTH)), bias=False))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.steps = 0
        self.step()

    def step(self) -> None:
        self.optimizer.zero_grad(set_to_none=False)
        self.model(torch.randn(1, 128, WIDTH)).square().mean().backward()
        self.optimizer.step()
        self.steps += 1

    def tensors(self) -> list[torch.Tensor]:
        return [t.detach() for p in self.model.parameters() for t in (p, *self.optimizer.state[p].values())]

    def restored_by(self, restore: Callable[[], object]) -> Figures:
        """From the disk, and then from the page cache."""
        figures, sums = {}, [tensor.sum() for tensor in self.tensors()]
        servers.evict(Path(os.environ[FOLDER]))
        for work in ("cold restore", "warm restore"):
            for tensor in self.tensors():
                tensor.zero_()
            figures[work] = timed(restore)
            assert all(map(torch.equal, sums, (tensor.sum() for tensor in self.tensors())))
        return figures


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


training_of = cache(Training)  # each side has a process, and so a state, of its own


@cache
def checkpointer_of(location: str, overlap: bool = False) -> Checkpointer:
    return Checkpointer(
        f"stoker://{servers.BUCKET}/{os.getpid()}-{overlap}", overlap=overlap, store=stoker.connect(location)
    )


@cache
def copies_of(training: Training) -> list[torch.Tensor]:
    return [tensor.clone() for tensor in training.tensors()]


def ours(training: Training, location: str) -> Figures:
    checkpointer, copies, tensors = checkpointer_of(location), copies_of(training), training.tensors()
    copy = timed(lambda: [target.copy_(source) for target, source in zip(copies, tensors, strict=True)])
    started = time.perf_counter()
    save = checkpointer.save(training.steps, training.state)
    stall = time.perf_counter() - started
    assert not save.wait().bytes_reused
    durable = time.perf_counter() - started
    return {
        "copy": copy,
        "stall": stall,
        "durable": durable,
        **training.restored_by(lambda: checkpointer.restore(training.state)),
    }


def _by_dcp(training: Training, writer: Any, reader: Callable[[], Any]) -> Figures:
    durable = timed(lambda: dcp.save(training.state, storage_writer=writer))
    return {
        "durable": durable,
        **training.restored_by(lambda: dcp.load(training.state, storage_reader=reader())),
    }


def _s3_options(location: str) -> dict[str, Any]:
    from s3torchconnector import S3ClientConfig

    os.environ.update(
        AWS_ACCESS_KEY_ID=servers.ACCESS_KEY, AWS_SECRET_ACCESS_KEY=servers.SECRET_KEY, AWS_ENDPOINT_URL=location
    )
    return {"region": "us-east-1", "s3client_config": S3ClientConfig(force_path_style=True)}


def the_disk(training: Training, folder: str) -> Figures:
    """The least that a save at 4+2 could take."""
    size = sum(tensor.nbytes for tensor in training.tensors())
    return {"durable": size / 1e6 / disk_allows(Path(folder), size)}


def connector(training: Training, location: str) -> Figures:
    from s3torchconnector import S3Checkpoint

    checkpoint, url = (
        S3Checkpoint(endpoint=location, **_s3_options(location)),
        f"s3://{servers.BUCKET}/{training.steps}.pt",
    )

    def save() -> None:
        with checkpoint.writer(url) as file:
            torch.save({name: part.state_dict() for name, part in training.state.items()}, file)

    def restore() -> None:
        with checkpoint.reader(url) as file:
            for name, saved in torch.load(file).items():
                training.state[name].load_state_dict(saved)

    return {"durable": timed(save), **training.restored_by(restore)}


def connector_dcp(training: Training, location: str) -> Figures:
    from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

    options = _s3_options(location) | {"path": f"s3://{servers.BUCKET}/dcp-{training.steps}/"}
    return _by_dcp(training, S3StorageWriter(**options), lambda: S3StorageReader(**options))


def stock_dcp(training: Training, folder: str) -> Figures:
    path = f"{folder}/{training.steps}"
    figures = _by_dcp(training, dcp.FileSystemWriter(path), lambda: dcp.FileSystemReader(path))
    started = time.perf_counter()
    future: Any = dcp.async_save(training.state, checkpoint_id=f"{path}-async")
    figures["stall"] = time.perf_counter() - started
    future.result()
    return figures


def through_fsspec(training: Training, location: str) -> Figures:
    os.environ["STOKER_STORE"], url = location, f"stoker://{servers.BUCKET}/fsspec-{training.steps}"
    durable = timed(lambda: dcp.save(training.state, checkpoint_id=url))
    return {"durable": durable, **training.restored_by(lambda: dcp.load(training.state, checkpoint_id=url))}


def beside_training(training: Training, location: str, folder: str) -> Figures:
    """The wall time that one save adds to some steps, until it is durable; and for how much of it the loop waits."""

    def steps() -> None:
        for _ in range(6):
            training.step()

    figures = {"step": (alone := timed(steps)) / 6}
    for name, overlap in (("plain", False), ("overlap", True)):
        started = time.perf_counter()
        save = checkpointer_of(location, overlap).save(training.steps, training.state)
        steps()
        figures |= {
            f"{name} blocked": save.wait().stall_seconds,
            f"{name} added": time.perf_counter() - started - alone,
        }
    started = time.perf_counter()
    future: Any = dcp.async_save(training.state, checkpoint_id=f"{folder}/beside-{training.steps}")
    steps()
    future.result()
    return figures | {"dcp added": time.perf_counter() - started - alone}


def first_saves(training: Training, location: str) -> Figures:
    figures = {}
    for name in ("prepared", "unprepared"):
        url = f"stoker://{servers.BUCKET}/{name}-{training.steps}"
        with Checkpointer(url, store=stoker.connect(location)) as checkpointer:
            if name == "prepared":
                checkpointer.restore(training.state)  # as a job begins
            for _ in range(6):
                training.step()
            figures[name] = checkpointer.save(1, training.state).stall_seconds
    return figures


def turn(side: Callable[..., Figures], size: int, *where: str) -> Figures:
    warnings.simplefilter("ignore")  # DCP's, about running in one process
    (training := training_of(size)).step()
    os.sync()  # so that nobody pays for what another left unwritten
    return side(training, *where)


GROUPS: list[dict[str, tuple[Any, ...]]] = [  # of sides that take turns, each with the places that it needs
    {
        "served": (ours, "stoker"),
        "disk": (the_disk, "folder"),
        "connector": (connector, "minio"),
        "connector dcp": (connector_dcp, "minio"),
    },
    {"embedded": (ours, "embedded"), "dcp": (stock_dcp, "folder"), "fsspec": (through_fsspec, "stoker")},
    {"beside": (beside_training, "stoker", "folder"), "first": (first_saves, "stoker")},
]


def measure(sides: dict[str, tuple[Any, ...]], options: argparse.Namespace) -> dict[str, Figures]:
    """Nothing is deleted until all rounds are over, since a deleted file's blocks would be cheaper to write again."""
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        os.environ[FOLDER] = folder = stack.enter_context(tempfile.TemporaryDirectory(None, "stoker-", options.folder))
        places = {"folder": folder, "embedded": f"{folder}/embedded"}
        for name, start in (("stoker", servers.served_stoker), ("minio", servers.minio)):
            places[name] = stack.enter_context(start(Path(folder, name))).location
        spawn, names = multiprocessing.get_context("spawn"), list(sides)
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        for round in range(options.rounds + 1):  # the first is not counted, on any side
            for name in names[round % len(names) :] + names[: round % len(names)]:
                side, *where = sides[name]
                figures = processes[name].submit(turn, side, options.bytes, *map(places.get, where)).result()
                print(f"round {round}: {name}:", {k: f"{v:.3f}" for k, v in figures.items()}, file=sys.stderr)
                for work, seconds in figures.items() if round else ():
                    results[name][work].append(seconds)
    return {name: {work: statistics.median(each) for work, each in works.items()} for name, works in results.items()}


def report(results: dict[str, Figures]) -> None:
    served, beside, copy = results["served"], results["beside"], results["served"]["copy"]
    stalls = [
        ("A plain copy into reused buffers", copy, None),
        ("`save`, from the second on", served["stall"], 1.3),
        (f"With `overlap=True`, and a step of {beside['step']:.2f} s", beside["overlap blocked"], 0.2),
        ("The first `save`, after `restore` or `prepare`", results["first"]["prepared"], None),
        ("The first `save`, with neither", results["first"]["unprepared"], None),
        ("`dcp.async_save`", results["dcp"]["stall"], None),
    ]
    print_table(
        ["The loop waits", "ms", "To the copy", "Target"],
        [
            [name, number(s * 1000), f"{number(s / copy)}x", verdict(f"{most}x", s <= most * copy) if most else ""]
            for name, s, most in stalls
        ],
    )
    added = {"`save`": "plain", "With `overlap=True`": "overlap", "`dcp.async_save` to a folder": "dcp"}
    print_table(["Added to training", "s"], [[name, number(beside[f"{side} added"])] for name, side in added.items()])
    names = {
        "served": "Stoker, six nodes",
        "connector": "s3torchconnector, `torch.save`",
        "connector dcp": "s3torchconnector, DCP",
        "fsspec": "DCP through Stoker's fsspec, six nodes",
        "embedded": "Stoker, embedded",
        "dcp": "DCP, in a folder",
    }
    works = "durable", "cold restore", "warm restore"
    print_table(["Seconds", *works], [[names[s], *(number(results[s][work]) for work in works)] for s in names])
    print(f"The disk alone takes {results['disk']['durable']:.2f} s to write and sync so many bytes at 4+2.")
    for side, peers, least in (("served", ("connector", "connector dcp"), 3), ("embedded", ("dcp",), 1)):
        for work in works:
            ratio = min(results[peer][work] for peer in peers) / results[side][work]
            print(f"{names[side]}, {work}: {ratio:.2f}x the better peer; {verdict(f'{least}x', ratio >= least)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="each takes 7 times the state's size of disk")
    parser.add_argument("--bytes", type=int, default=2**30)
    parser.add_argument("--folder", help="on the disk to measure; the default is the temporary folder")
    options = parser.parse_args()
    report({name: figures for sides in GROUPS for name, figures in measure(sides, options).items()})


if __name__ == "__main__":
    main()
