"""What checkpoints of a real fine-tuning run take, as a share of their tensors' bytes."""

import argparse
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import stoker
from benchmarks.report import print_table, verdict
from stoker.torch import Checkpointer

MODEL = "distilbert/distilgpt2"
BATCH, CONTEXT = 4, 128
HALF, FULL, FROZEN = "bf16 weights", "fp32 weights and moments", "The same, all but the last block frozen"
AT_MOST = {(HALF, "planes"): 0.70, (HALF, "delta"): 0.25, (FULL, "delta"): 0.80}


def fine_tuning(options: argparse.Namespace, *, frozen: bool) -> Iterator[tuple[int, dict[str, Any]]]:
    """The state at each save. The text is Python's language reference, which every interpreter carries."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    if frozen:
        model.requires_grad_(False).transformer.h[-1].requires_grad_(True)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-5, fused=True)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)("".join(topics.values()), verbose=False).input_ids)
    for step in range(1, options.saves * options.between + 1):
        batch = torch.stack([tokens[at : at + CONTEXT] for at in torch.randint(len(tokens) - CONTEXT, (BATCH,))])
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % options.between == 0:
            print(f"step {step}: loss {loss.item():.2f}", file=sys.stderr)
            yield step, {"model": model, "optimizer": optimizer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--saves", type=int, default=4)
    parser.add_argument("--between", type=int, default=50, help="steps")
    options = parser.parse_args()
    shares: dict[tuple[str, str | None], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="stoker-bench-") as folder, ExitStack() as stack:
        store, runs = stack.enter_context(stoker.connect(folder)), {}

        def save(what: str, compression: Any, step: int, state: dict[str, Any]) -> tuple[int, int]:
            if (run := (what, compression)) not in runs:
                checkpointer = Checkpointer(f"stoker://runs/{len(runs)}", 1, compression=compression, store=store)
                runs[run] = stack.enter_context(checkpointer)
            saved = runs[run].save(step, state).wait()
            weights = state["model"] if what == HALF else state["model"].state_dict()
            assert all(torch.equal(tensor, weights[name]) for name, tensor in runs[run].load()["model"].items())
            shares[run].append(saved.bytes_written / saved.bytes)
            return saved.bytes_written, saved.bytes

        for step, state in fine_tuning(options, frozen=False):
            half = {name: parameter.detach().bfloat16() for name, parameter in state["model"].named_parameters()}
            for compression in (None, "planes", "delta"):
                save(HALF, compression, step, {"model": half})
                save(FULL, compression, step, state)
        for step, state in fine_tuning(options, frozen=True):
            written, _ = save(FROZEN, None, step, state)
    rows = []
    for run, values in sorted(shares.items(), key=lambda item: (HALF, FULL, FROZEN).index(item[0][0])):
        target = verdict(f"{AT_MOST[run]:.2f}x", values[1] <= AT_MOST[run]) if run in AT_MOST else ""
        rows.append([run[0], run[1] or "none", *(f"{value:.3f}" for value in values), target])
    steps = [f"Step {(number + 1) * options.between}" for number in range(options.saves)]
    print_table(["State", "Compression", *steps, "Target, for the second"], rows)
    trained = 3 * sum(p.nbytes for p in state["model"].parameters() if p.requires_grad)
    print(f"Frozen, a later save writes {written:,} bytes: {written / trained:.3f}x the last block and its moments.")


if __name__ == "__main__":
    main()
