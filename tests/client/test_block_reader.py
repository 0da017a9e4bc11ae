"""Reading blocks from simulated nodes that are late, busy, dead or wrong, on a simulated clock."""

import math
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from stoker import Unavailable
from stoker.client import block_reader, race
from stoker.client.hedging import Hedging
from stoker.format import erasure
from stoker.format.checksum import PAGE_BYTES, crc32c, page_table
from stoker.format.chunk import ChunkHeader, is_parity
from stoker.format.ids import new_id
from stoker.format.layout import Layout, chunk_range, fitting_k
from tests.support.stores import noise

NODES = [bytes([number]) * 16 for number in range(6)]
DATA = noise(16 * PAGE_BYTES)
FAST, NEVER = 0.0005, math.inf


class World:
    """The nodes, as the client's `Nodes` and its flight show them."""

    count = len(NODES)

    def __init__(self, monkeypatch):
        self.now, self.asked_bytes = 100.0, 0
        self.files, self.running = {}, {}
        self.dead, self.busy, self.limited, self.shunned = set(), set(), False, frozenset()
        self.latency = lambda number: FAST
        self.reads, self.counted = Hedging(0.002, 0.05), Counter()
        for module in (race, block_reader):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))

    def store(self, data, k=4, m=2, nodes=NODES, wrong_parity=False):
        k, block, table = fitting_k(len(data), k), new_id(), page_table(data)
        ranges = [chunk_range(len(data), k, index) for index in range(k + m)]
        contents = [memoryview(bytearray(data[start : start + length])) for start, length in ranges]
        if k > 1:
            erasure.solve(dict(enumerate(contents[:k])), dict(enumerate(contents[k:], k)))
            if wrong_parity:
                contents[k][:] = noise(len(contents[k]), 1)
        chunks = tuple(new_id() for _ in contents)
        for index, (chunk, content) in enumerate(zip(chunks, contents, strict=True)):
            own = page_table(content) if is_parity(k, index) else b""
            header = ChunkHeader(index, k, m, block, block, block, chunk, len(data), table, own)
            self.files[chunk] = bytearray(header.encode()) + content
        return Layout(block, len(data), crc32c(table), k, chunks, tuple(nodes[: k + m]))

    def read(self, ranges):
        """Returns the buffers, and the blocks that failed."""
        counters = SimpleNamespace(add=lambda name, amount=1: self.counted.update({name: amount}))
        session = SimpleNamespace(timeout_seconds=30, counters=counters)
        misses, token = SimpleNamespace(moved={}, note=lambda *_: None), SimpleNamespace(get=bytes)
        access = SimpleNamespace(nodes=self, hedges=True, session=session, misses=misses, token=token)
        buffers, began, self.asked_bytes = [bytearray(length) for _, _, length in ranges], self.now, 0
        spans = [(layout, at, memoryview(buffer)) for (layout, at, _), buffer in zip(ranges, buffers, strict=True)]
        failures = block_reader.read_spans(access, spans, verify=True)
        self.seconds = self.now - began
        return buffers, failures

    def avoided(self):
        return self.shunned

    def address(self, *arguments):
        pass

    note = address

    def flight(self, patience_seconds):
        self._patience = patience_seconds
        return self

    def start(self, call):
        number = call.request.node[0]
        call.started, call.busy, call.limited = self.now, number in self.busy, self.limited
        self.running[call] = self.now + min(self.latency(number), self._patience)
        for target in call.receive:
            self.asked_bytes += len(target)
            target[:] = b"\xee" * len(target)

    def wait(self, until=math.inf):
        self.now = max(self.now, min(until, *self.running.values()))
        ended = [call for call, end in self.running.items() if end <= self.now]
        for call in ended:
            call.seconds, call.busy, call.reply = self.running.pop(call) - call.started, False, {}
            if call.seconds > 0.999 * self._patience or call.request.node[0] in self.dead:
                call.error, call.reply = Unavailable("it is away"), None
                continue
            for (chunk, offset, length), target in zip(call.request.ranges, call.receive, strict=True):
                if chunk in self.files:
                    target[:] = self.files[chunk][offset : offset + length]
                else:
                    call.reply[chunk] = "missing"
        return ended

    def abandon(self):
        self.running = {}


@pytest.fixture
def world(monkeypatch):
    return World(monkeypatch)


def learnt(world, ranges):
    """Reads these ranges of one block until their latency is known. Returns what reads them again, and checks."""
    layout = world.store(DATA)

    def read():
        buffers, failures = world.read([(layout, at, length) for at, length in ranges])
        assert not failures and buffers == [DATA[at : at + length] for at, length in ranges]
        return world.asked_bytes

    return read, [read() for _ in range(40)][-1]


@pytest.mark.parametrize(
    ("pages", "latencies"),
    [(16, [NEVER, 0.003, 0.003]), (16, [0.003, 0.003, FAST, NEVER]), (8, [NEVER, NEVER]), (1, [NEVER, NEVER])],
)
@pytest.mark.parametrize("budget", [True, False])
def test_frozen_nodes_are_not_waited_for_whatever_the_rest_do(world, pages, latencies, budget):
    read, _ = learnt(world, [(0, pages * PAGE_BYTES)])
    world.reads.spend(0 if budget else 10**12)
    world.latency = lambda number: [*latencies, *[FAST] * 6][number]
    read()
    assert world.counted["hedges"] and world.seconds < (0.02 if budget else 0.2)


def test_nodes_that_are_all_slow_or_held_to_a_rate_get_little_extra_load(world):
    read, usual = learnt(world, [(5 * page * PAGE_BYTES, PAGE_BYTES) for page in range(4)])
    world.latency = lambda number: 0.003 + number * 1e-6
    world.reads.spend(10**12)
    assert read() == usual
    world.busy, world.limited, world.latency = {1}, True, lambda number: 4 if number == 1 else FAST
    assert read() == usual and world.seconds > 3


def test_a_queue_that_goes_on_after_the_others_have_answered_is_hedged(world):
    read, _ = learnt(world, [(0, len(DATA))])
    world.busy, world.latency = {1}, lambda number: NEVER if number == 1 else FAST
    read()
    assert 0.1 < world.seconds < 0.5


def test_no_mix_of_faults_gives_wrong_bytes_or_fails_a_block_that_can_be_read(monkeypatch):
    counted = Counter()
    for seed in range(1200):
        rng, world, blocks = random.Random(seed), World(monkeypatch), {}
        (k, m), wrong = rng.choice([(4, 2), (2, 1), (1, 2), (3, 2), (2, 3)]), rng.random() < 0.5
        world.dead = set(rng.sample(range(6), rng.choice([0, 0, 1, 2])))
        world.shunned = frozenset(rng.sample(NODES, rng.choice([0, 0, 1, 2])))
        world.latency = lambda _, rng=rng: rng.choice([FAST, FAST, 0.003, 0.01, 0.1, 1]) * rng.uniform(0.5, 2)
        for node in NODES:
            world.reads.record(node, PAGE_BYTES, FAST)
        readable = True
        for _ in range(rng.randint(1, 3)):
            data = DATA[: rng.choice([rng.randint(1, 9 * PAGE_BYTES), 8 * PAGE_BYTES])]
            blocks[layout := world.store(data, k, m, rng.sample(NODES, 6), wrong)] = data
            bad = {
                index
                for index, node in enumerate(layout.nodes)
                if node[0] in world.dead or (wrong and index == layout.k)
            }
            for index, chunk in enumerate(layout.chunks):
                if rng.random() < 0.14:
                    bad.add(index)
                    world.files[chunk][-1] ^= 1
                    if rng.random() < 0.5:
                        del world.files[chunk]
            readable &= len(bad) <= m
        starts = [(layout, rng.randrange(layout.length)) for layout in rng.choices(list(blocks), k=rng.randint(1, 5))]
        ranges = [(layout, at, rng.randint(1, layout.length - at)) for layout, at in starts]
        buffers, failures = world.read(ranges)
        assert not (failures and readable), seed
        for (layout, at, length), buffer in zip(ranges, buffers, strict=True):
            assert layout.block in failures or buffer == blocks[layout][at : at + length], seed
        counted += world.counted + Counter(failures=len(failures))
    assert min(counted["hedges"], counted["rebuilds"], counted["failures"]) > 50
