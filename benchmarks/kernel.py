"""The erasure kernel beside ISA-L, on one core, with the same buffers."""

import ctypes
import os
import statistics
import time
from collections.abc import Callable

from benchmarks.report import number, print_table, verdict
from benchmarks.servers import peer_file
from stoker.format import erasure
from stoker.transport.buffers import BufferPool

ROUNDS = 101  # short ones, so that both sides of a ratio meet the same noise
CASES = [(4, 2, 4 * 2**20), (4, 2, 64 * 2**10), (2, 1, 4 * 2**20), (10, 4, 4 * 2**20)]


def isal_encoder(k: int, m: int, chunks: list[memoryview]) -> Callable[[], None]:
    isal = ctypes.CDLL(peer_file("lib/libisal.so.2"))
    matrix, tables = ctypes.create_string_buffer((k + m) * k), ctypes.create_string_buffer(32 * k * m)
    isal.gf_gen_cauchy1_matrix(matrix, k + m, k)
    isal.ec_init_tables(k, m, ctypes.byref(matrix, k * k), tables)
    addresses = [ctypes.addressof(ctypes.c_char.from_buffer(chunk)) for chunk in chunks]
    data, parity = (ctypes.c_void_p * k)(*addresses[:k]), (ctypes.c_void_p * m)(*addresses[k:])
    return lambda: isal.ec_encode_data(len(chunks[0]), k, m, tables, data, parity)


def gigabytes_a_second(encode: Callable[[], None], size: int) -> float:
    repeats = 2**27 // size
    started = time.perf_counter()
    for _ in range(repeats):
        encode()
    return repeats * size / 1e9 / (time.perf_counter() - started)


def compare(k: int, m: int, chunk_bytes: int) -> list[str]:
    memory = BufferPool(0).take((k + m) * chunk_bytes)
    memory[: k * chunk_bytes] = os.urandom(k * chunk_bytes)
    chunks = [memory[index * chunk_bytes :][:chunk_bytes] for index in range(k + m)]
    data, parity = dict(enumerate(chunks[:k])), dict(enumerate(chunks[k:], k))
    encoders = [lambda: erasure.solve(data, parity), isal_encoder(k, m, chunks)]
    outputs = set()
    for encode in encoders:
        memory[k * chunk_bytes :] = bytes(len(memory) - k * chunk_bytes)
        encode()
        outputs.add(bytes(memory))
    assert len(outputs) == 1, "the two disagree"
    rounds = [[gigabytes_a_second(encode, k * chunk_bytes) for encode in encoders] for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(first / second for first, second in rounds)
    work = f"{k}+{m}, {chunk_bytes // 1024:,} KiB chunks"
    return [work, number(ours), number(theirs), f"{ratio:.2f}x", verdict("0.9x", ratio >= 0.9)]


if __name__ == "__main__":
    header = ["Encode, GB/s of data", f"Stoker ({erasure.PATHS[0]})", "ISA-L", "Ratio", "Target"]
    print_table(header, [compare(*case) for case in CASES])
