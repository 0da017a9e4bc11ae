"""The processes that use the store while it is being broken. Any error or wrong byte ends one, and the run."""

import itertools
import random
import struct
import time
import zlib
from contextlib import suppress

import stoker
from tests.support.stores import eventually

BUCKETS = {"plain": None, "compressed": "zstd"}
WRITERS, SLOTS = 3, 8
SIZES = [0, 100, 4096, 70_000, 300_000, 1_200_000, 1_200_000, 5_000_000]

_STAMP = struct.Struct("<QQ")


def value(serial, size):
    """Bytes that say which write made them, so that any reader can check them. Some compress."""
    chance = random.Random(serial)
    body = chance.randbytes(size) if serial % 2 else (chance.randbytes(97) * (size // 97 + 1))[:size]
    return _STAMP.pack(serial, size) + body


def serial_of(data):
    serial, size = _STAMP.unpack_from(data)
    assert data == value(serial, size), f"the bytes of write {serial} have changed"
    return serial


def fingerprint(data):
    return len(data), zlib.crc32(data)


def contents(view, prefix):
    keys = [info.key for info in view.list(prefix)]
    return dict(zip(keys, map(fingerprint, view.get_many(keys)), strict=True))


class Writer:
    """Owns a prefix, and so knows exactly what must be under it. It also publishes pairs for the readers."""

    def __init__(self, store, number, chance, acknowledged):
        self.bucket = store.bucket(list(BUCKETS)[number % 2])
        self.number, self.chance, self.acknowledged = number, chance, acknowledged
        self.prefix = f"own/{number}/"
        self.model, self.snapshot = {}, None
        self.serials = itertools.count(1)

    def step(self):
        steps = [self.put, self.put, self.put_many, self.stream, self.abort, self.pair, self.pair, self.delete]
        self.chance.choice([*steps, self.rename, self.read, self.read, self.travel])()

    def key(self):
        return f"{self.prefix}{self.chance.randrange(24)}"

    def value(self, sizes=SIZES):
        return value(next(self.serials), self.chance.choice(sizes))

    def put(self):
        self.bucket.put(key := self.key(), data := self.value())
        self.model[key] = fingerprint(data)

    def put_many(self):
        pairs = {f"{self.key()}/{self.chance.randrange(8)}": self.value(SIZES[:4]) for _ in range(30)}
        self.bucket.put_many(pairs)
        self.model |= {key: fingerprint(data) for key, data in pairs.items()}

    def stream(self):
        pieces = [self.value() for _ in range(self.chance.choice([2, 2, 12]))]
        with self.bucket.open(key := self.key(), "wb") as file:
            for piece in pieces:
                file.write(piece)
        self.model[key] = fingerprint(b"".join(pieces))

    def abort(self):
        try:
            self.bucket.put(self.key(), self.value(), if_version="00" * 16)
        except stoker.Conflict:
            return
        raise AssertionError("a write landed although its condition failed")

    def pair(self):
        slot, serial = self.chance.randrange(SLOTS), next(self.serials)
        with self.bucket.transaction() as transaction:
            for half in "ab":
                transaction.put(f"pairs/{self.number}/{slot}/{half}", value(serial, self.chance.choice(SIZES)))
        self.acknowledged[self.number * SLOTS + slot] = serial

    def delete(self):
        for key in self.chance.sample(sorted(self.model), min(len(self.model), 6)):
            self.bucket.delete(key)
            del self.model[key]

    def rename(self):
        if self.model:
            self.bucket.rename(source := self.chance.choice(sorted(self.model)), target := self.key())
            self.model[target] = self.model.pop(source)

    def read(self):
        keys = self.chance.sample(sorted(self.model), min(len(self.model), 8))
        assert list(map(fingerprint, self.bucket.get_many(keys))) == [self.model[key] for key in keys]

    def travel(self):
        name = f"of-{self.number}"
        if self.snapshot is None:
            self.bucket.snapshot(name, self.prefix)
            self.snapshot = dict(self.model)
        elif self.chance.random() < 0.3:
            self.bucket.restore(name)
            self.model, self.snapshot = self.snapshot, None
            self.bucket.delete_snapshot(name)
            assert contents(self.bucket, self.prefix) == self.model

    def result(self):
        return self.bucket.name, self.prefix, self.model


class Reader:
    """Reads what others write: never older than what was acknowledged, never half a transaction."""

    def __init__(self, store, number, chance, acknowledged):
        self.buckets = [store.bucket(name) for name in BUCKETS]
        self.chance, self.acknowledged = chance, acknowledged
        self.view, self.pinned = None, {}

    def step(self):
        self.chance.choice([self.pair] * 6 + [self.old_plan] * 3 + [self.victims])()

    def pair(self):
        writer, slot = divmod(at := self.chance.randrange(WRITERS * SLOTS), SLOTS)
        if least := self.acknowledged[at]:
            a, b = map(serial_of, self.buckets[writer % 2].get_many([f"pairs/{writer}/{slot}/{h}" for h in "ab"]))
            assert a == b >= least, f"read writes {a} and {b} after {least} was acknowledged"

    def old_plan(self):
        """A pin's cached plans go stale as the keeper repairs and compacts."""
        if not self.pinned or self.chance.random() < 0.003:
            if self.view:
                self.view.close()
            self.view = self.chance.choice(self.buckets).pin("own/")
            self.pinned = contents(self.view, "own/")
            return
        data = self.view.get(key := self.chance.choice(sorted(self.pinned)))
        assert fingerprint(data) == self.pinned[key]
        start = self.chance.randrange(len(data))
        assert self.view.get(key, start, start + 100_000) == data[start : start + 100_000]

    def victims(self):
        if self.buckets[0].exists("victim"):
            serial_of(self.buckets[0].get("victim"))

    def result(self):
        return None


class Victim:
    """A writer that is there to be killed. Its key must only ever hold a whole value."""

    def __init__(self, store, number, chance, acknowledged):
        self.bucket, self.chance = store.bucket("plain"), chance

    def step(self):
        self.bucket.put("victim", value(self.chance.randrange(2**32), self.chance.choice(SIZES)))

    def result(self):
        return None


def connected(path):
    """A first contact gives up after three seconds, and a new victim may start while the catalog is being restarted."""
    with suppress(stoker.Unavailable):
        return stoker.connect(path)
    return None


def work(kind, path, number, seed, acknowledged, steps, stopping, results):
    store = eventually(lambda: connected(path), 120)
    client = kind(store, number, random.Random(f"{seed} {number}"), acknowledged)
    pause = random.Random(seed)
    while not stopping.value:
        client.step()
        steps[number] += 1
        time.sleep(pause.uniform(0, 0.06))  # leaves the servers some of the CPU
    results.send((client.result(), store.stats()))
