"""Runs one target under atheris, for scripts/fuzz.

python -m tests.fuzz.run seed FOLDER                      Writes a corpus for each target to FOLDER/TARGET.
python -m tests.fuzz.run fuzz KERNEL TARGET [OPTION...]   Fuzzes with that build of the C module.
"""

import hashlib
import importlib.util
import random
import sys
from pathlib import Path

# The most that one allocation may take, in MiB. A header may announce a whole message.
_ALLOCATION_MIB = {"wire": 65}


def seed(folder):
    from hypothesis import HealthCheck, given, settings

    from tests.fuzz.inputs import VALID

    def write(corpus, strategy, count):
        @settings(max_examples=count, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
        @given(strategy)
        def save(data):
            (corpus / hashlib.sha1(data).hexdigest()).write_bytes(data)

        save()

    for name, strategies in VALID.items():
        Path(folder, name).mkdir(parents=True)
        for strategy in strategies:
            write(Path(folder, name), strategy, max(10, 100 // len(strategies)))


def fuzz(kernel, name, *options):
    import atheris

    spec = importlib.util.spec_from_file_location("stoker.format._kernel", kernel)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with atheris.instrument_imports(include=["stoker"], enable_loader_override=False):
        from tests.fuzz import inputs, targets
    assert targets._kernel.__file__ == kernel
    target = targets.TARGETS[name]

    def run(data):
        target(data)

    def mutate(data, max_size, seed):
        changed = inputs.mutate_value(data, random.Random(seed)) if seed % 2 else None
        return changed[:max_size] if changed else atheris.Mutate(data, max_size)

    limits = [f"-malloc_limit_mb={_ALLOCATION_MIB.get(name, 16)}", "-timeout=20", "-max_len=8192"]
    atheris.Setup([name, *limits, *options], run, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    {"seed": seed, "fuzz": fuzz}[sys.argv[1]](*sys.argv[2:])
