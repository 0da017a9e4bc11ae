"""The kernel's paths for CPUs that the test machine may not have, in emulation."""

import platform
import subprocess
from pathlib import Path

import pytest

from stoker.format import erasure
from tests.format.test_erasure import oracle
from tests.support.stores import noise

pytestmark = pytest.mark.system

KERNEL = Path(erasure.__file__).with_name("kernel")
BUILDS = {"neon": (["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"])}
if platform.machine() == "x86_64":
    BUILDS["gfni-avx512"] = (["gcc", "-DEMULATE_X86", "-Wno-psabi"], [])


@pytest.mark.parametrize("path", BUILDS)
def test_parity_equals_isal_byte_for_byte(path, tmp_path):
    compiler, emulator = BUILDS[path]
    program = tmp_path / "one_path"
    subprocess.run([*compiler, "-O2", f"-I{KERNEL}", Path(__file__).with_name("one_path.c"), "-o", program], check=True)
    for k, m, length in [(2, 1, 64), (4, 2, 4097), (6, 3, 1000), (10, 4, 333), (24, 8, 40_001)]:
        data = noise(k * length)
        matrix = erasure._matrix(tuple(range(k)), tuple(range(k, k + m)))
        parity = subprocess.check_output([*emulator, program, path, *map(str, (k, m, length))], input=matrix + data)
        assert parity == b"".join(oracle(k, m, data)[k:])
