"""The samples that loaders are measured on: noise with a serial number at each end, as objects or in tars."""

import io
import random
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

SHARD_SAMPLES = 512
SERIAL_BYTES = 8

Batch = list[bytes] | np.ndarray


@cache
def _noise() -> bytes:
    return random.Random(0).randbytes(8 * 2**20)


@dataclass(frozen=True)
class Samples:
    count: int
    sample_bytes: int

    def data(self, serial: int) -> bytes:
        start, stamp = serial * 997 % (len(_noise()) - self.sample_bytes), serial.to_bytes(SERIAL_BYTES)
        return stamp + _noise()[start : start + self.sample_bytes - 2 * SERIAL_BYTES] + stamp

    def file_keys(self) -> list[str]:
        return [f"files/{serial:08d}.jpg" for serial in range(self.count)]

    def files(self) -> Iterator[tuple[str, bytes]]:
        return zip(self.file_keys(), map(self.data, range(self.count)), strict=True)

    def tar_keys(self) -> list[str]:
        return [f"tars/{first:08d}.tar" for first in range(0, self.count, SHARD_SAMPLES)]

    def tars(self) -> Iterator[tuple[str, bytes]]:
        for shard, key in enumerate(self.tar_keys()):
            stream = io.BytesIO()
            with tarfile.open(fileobj=stream, mode="w", format=tarfile.USTAR_FORMAT) as tar:
                for serial in range(self.count)[shard * SHARD_SAMPLES :][:SHARD_SAMPLES]:
                    member = tarfile.TarInfo(f"{serial:08d}.jpg")
                    member.size = self.sample_bytes
                    tar.addfile(member, io.BytesIO(self.data(serial)))
            yield key, stream.getvalue()

    def check(self, batch: Batch, every_byte: bool = False) -> list[int]:
        """Checks each sample's length and both its ends, and returns the serial numbers."""
        serials = []
        for sample in map(memoryview, batch):
            serials.append(int.from_bytes(sample[:SERIAL_BYTES]))
            assert len(sample) == self.sample_bytes and sample[:SERIAL_BYTES] == sample[-SERIAL_BYTES:]
            assert not every_byte or bytes(sample) == self.data(serials[-1])
        return serials
