"""Misses with and without the learned prefetcher, and what it wastes, on traces that are recorded as this runs."""

import argparse
import importlib
import os
import tempfile
import time
import warnings

import stoker
from benchmarks.prefetcher.replay import replay
from benchmarks.prefetcher.traces import Case
from benchmarks.report import print_table, verdict
from stoker.client.learning.predictor import Predictor


def row(case: Case, sizes: dict[str, int]) -> list[str]:
    without = replay(case.trace, sizes, None)
    learned = replay(case.trace, sizes, replay(case.earlier, sizes, []).runs)
    wasted = learned.wasted_bytes / learned.read_bytes
    target = verdict("half", 2 * learned.misses <= without.misses) if case.pattern else verdict("5%", wasted < 0.05)
    counts = (f"{count:,}" for count in (learned.reads, without.misses, learned.misses))
    return [case.name, "yes" if case.pattern else "no", *counts, f"{wasted:.1%}", target]


def microseconds_a_read(cases: list[Case]) -> float:
    reads, started = 0, time.process_time()
    for calls in (calls for case in cases for calls in case.trace):
        predictor = Predictor()
        for call in calls:
            for read in call:
                predictor.observe(*read)
            predictor.take()
            reads += len(call)
    return (time.process_time() - started) / reads * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["tuning", "held_out"], help="one set of traces; tune on the first alone")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"STOKER_STORE": f"{folder}/store", "STOKER_CACHE": f"{folder}/cache"}
        with stoker.connect() as store:
            for name in [options.only] if options.only else ["tuning", "held_out"]:
                cases = list(importlib.import_module(f"benchmarks.prefetcher.{name}").cases(store))
                buckets = {case.bucket for case in cases}
                sizes = {bucket: {info.key: info.size for info in store.bucket(bucket).list()} for bucket in buckets}
                title = name.replace("_", " ").capitalize()
                header = [title, "Pattern", "Reads", "Misses without", "Misses with", "Wasted", "Target"]
                print_table(header, [row(case, sizes[case.bucket]) for case in cases])
                print(f"The model took {microseconds_a_read(cases):.1f} us a read.")


if __name__ == "__main__":
    main()
