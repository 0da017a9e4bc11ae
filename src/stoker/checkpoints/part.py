"""One rank's tensors on their way out: hashed, and then those pieces that fall to it written as its part."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from msgspec import Struct, structs

from stoker.checkpoints import codec
from stoker.checkpoints.manifest import PIECE_BYTES, Contents, Stored, Tensor
from stoker.checkpoints.pieces import PieceReader
from stoker.checkpoints.plan import Task
from stoker.client.process import this_process
from stoker.errors import Corrupt, InvalidInput, NotFound, listed
from stoker.format.checksum import crc32c

T = TypeVar("T")

# The bytes between two addresses, which do not change during the save. A range within a piece is one view.
Memory = Callable[[int, int], Sequence[memoryview] | Iterator[memoryview]]

_BATCH_PIECES = 32
_RUN_BYTES = 2**30


class Share(Struct):
    """What one rank holds. Its shards have no hashes yet."""

    contents: Contents
    addresses: list[list[int]]  # in its memory, by tensor and shard
    may_be_infinite: set[int] = set()  # tensors such as masks


class Part:
    def __init__(self, share: Share, memory: Memory) -> None:
        self.pieces: list[Stored] = []
        self.progress = 0  # which rises with each piece hashed and each chunk taken
        self._share, self._memory = share, memory
        self._crcs: dict[int, int] = {}  # by address

    def hashed(self, *, require_finite: bool) -> Contents:
        tensors, flaws = self._share.contents.tensors, {}

        def look(number: int, address: int, size: int) -> bytes:
            (data,) = self._memory(address, address + size)
            self._crcs[address] = crc32c(data)
            self.progress += 1
            flaw = require_finite and codec.non_finite(data, tensors[number].dtype)
            if flaw == "NaN" or (flaw and number not in self._share.may_be_infinite):
                flaws[number] = flaw
            return codec.hash_of(data)

        looks = [
            partial(look, number, address + at, size)
            for number, tensor in enumerate(tensors)
            for shard, address in zip(tensor.shards, self._share.addresses[number], strict=True)
            for at, size in tensor.sized_pieces(shard)
        ]
        hashes = iter(_in_parallel(looks))
        if flaws:
            problems = [f"{tensors[number].path} holds {flaw}" for number, flaw in sorted(flaws.items())]
            raise InvalidInput(f"{listed(problems, 5)}; go back to the last checkpoint, which is kept")
        for tensor in tensors:
            for shard in tensor.shards:
                shard.pieces = [next(hashes) for _ in tensor.sized_pieces(shard)]
        return self._share.contents

    def chunks(self, tasks: list[Task], compress: bool, bases: PieceReader) -> Iterator[memoryview]:
        """The part's bytes. Once they have all been taken, `pieces` says where each task's lie."""
        located = sorted((*self._locate(task), number) for number, task in enumerate(tasks))
        stored: dict[int, Stored] = {}
        offset = 0
        if compress:
            for first in range(0, len(located), _BATCH_PIECES):
                batch = located[first : first + _BATCH_PIECES]
                results = self._compressed([(address, size, tasks[number]) for address, size, number in batch], bases)
                for (_, _, number), (data, piece) in zip(batch, results, strict=True):
                    stored[number] = structs.replace(piece, offset=offset)
                    offset += len(data)
                    self.progress += 1
                    yield data
        else:
            runs: list[list[int]] = []  # long ones reach the nodes without being copied
            for address, size, number in located:
                stored[number] = Stored(0, offset, size, self._crcs[address])
                offset += size
                if not runs or runs[-1][1] != address or address - runs[-1][0] >= _RUN_BYTES:
                    runs.append([address, address])
                runs[-1][1] += size
            for chunk in itertools.chain.from_iterable(itertools.starmap(self._memory, runs)):
                self.progress += 1
                yield chunk
        self.pieces = [stored[number] for number in range(len(tasks))]

    def _locate(self, task: Task) -> tuple[int, int]:
        tensor, start = self._share.contents.tensors[task.tensor], task.piece * PIECE_BYTES
        size = tensor.shards[task.shard].box.elements * tensor.item_bytes
        return self._share.addresses[task.tensor][task.shard] + start, min(PIECE_BYTES, size - start)

    def _compressed(self, batch: list[tuple[int, int, Task]], bases: PieceReader) -> list[tuple[memoryview, Stored]]:
        with this_process().buffers.borrow(_BATCH_PIECES * PIECE_BYTES) as scratch:
            slots = [scratch[at * PIECE_BYTES :][:size] for at, (_, size, _) in enumerate(batch)]
            befores = [task.before for _, _, task in batch]
            try:
                bases.read([([(b.base or b, len(slot))], 0, slot) for b, slot in zip(befores, slots, strict=True) if b])
            except (Corrupt, NotFound):  # damage to an old checkpoint must not cost the new one
                befores = [None] * len(batch)
            tensors = self._share.contents.tensors
            return _in_parallel(
                [
                    partial(self._smallest, address, tensors[task.tensor], before, slot)
                    for (address, _, task), before, slot in zip(batch, befores, slots, strict=True)
                ]
            )

    def _smallest(self, address: int, of: Tensor, before: Stored | None, base: memoryview) -> tuple[memoryview, Stored]:
        (data,) = self._memory(address, address + len(base))
        planes = codec.planes_of(of.dtype, of.item_bytes)
        if before:
            # Deltas grow as training leaves the base behind. Once one costs as much as the average since the base,
            # which counts too, a new base is cheaper in the long run.
            versions, spent = (before.versions, before.spent) if before.base else (1, before.length)
            delta = codec.compress(data, planes, base)
            if len(delta) < 0.95 * spent / versions:
                history = before.base or before, versions + 1, spent + len(delta)
                return memoryview(delta), Stored(0, 0, len(delta), crc32c(delta), planes, *history)
        if len(packed := codec.compress(data, planes)) < len(data):
            return memoryview(packed), Stored(0, 0, len(packed), crc32c(packed), planes)
        return data, Stored(0, 0, len(data), self._crcs[address])


def _in_parallel(tasks: Sequence[Callable[[], T]]) -> list[T]:
    def run(number: int) -> tuple[int, T]:
        return number, tasks[number]()

    results = dict(this_process().workers.share([partial(run, number) for number in range(len(tasks))]))
    return [results[number] for number in range(len(tasks))]
