"""Trains a small GPT, forks the run with a lower learning rate, trains both on, and compares them.

    stoker mb stoker://data && stoker cp book.txt stoker://data/book.bin
    python examples/fork_run.py stoker://data/book.bin stoker://runs/book

The fork copies no data. It resumes with the same batches and random numbers, so only the learning rate differs.
"""

import argparse
import itertools
import statistics
import subprocess
import sys

import torch
from gpt import GPT

from stoker.torch import Checkpointer, Dataset, Loader

CONTEXT = 64


def train(data: str, run: str, until: int, learning_rate: float) -> float:
    """Carry a run on from its latest checkpoint. Returns the mean loss of the last steps."""
    torch.manual_seed(0)
    model = GPT(CONTEXT)
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)
    loader = Loader(Dataset(data, "tokens", seq_len=CONTEXT + 1, dtype="uint8"), global_batch_size=16)
    state = {"model": model, "optimizer": optimizer, "loader": loader}

    with Checkpointer(run) as checkpointer:
        step = checkpointer.restore(state) or 0
        if step >= until:
            sys.exit(f"{run} is at step {step} already; give a new URL")
        # The restore has brought back the saved learning rate with the rest of the optimizer, so set ours after it.
        for group in optimizer.param_groups:
            group["lr"] = learning_rate

        losses = []
        for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), until - step):
            loss = model(batch["tokens"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        checkpointer.save(until, state, {"loss": (mean := statistics.fmean(losses[-10:]))})
    return mean


def checkpoint(*arguments: str) -> None:
    print("$ stoker checkpoint", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "stoker", "checkpoint", *arguments], check=True)


def main(data: str, runs: str, steps: int, rate: float, fork_rate: float) -> None:
    base, fork = f"{runs}/base", f"{runs}/fork"
    train(data, base, steps, rate)
    checkpoint("fork", base, fork)
    losses = train(data, base, 2 * steps, rate), train(data, fork, 2 * steps, fork_rate)
    checkpoint("ls", fork)
    checkpoint("diff", base, fork, "--only", "optimizer.param_groups")
    checkpoint("diff", base, fork, "--only", "model.head")
    print(f"Loss at step {2 * steps}: {losses[0]:.4f} with learning rate {rate}, {losses[1]:.4f} with {fork_rate}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="the URL of a file of bytes, or of a folder of .bin files")
    parser.add_argument("runs", help="the URL to keep both runs under")
    parser.add_argument("--steps", type=int, default=100, help="before the fork, and again after it")
    parser.add_argument("--rate", type=float, default=3e-3, help="the learning rate")
    parser.add_argument("--fork-rate", type=float, default=3e-4, help="that of the fork")
    main(**vars(parser.parse_args()))
