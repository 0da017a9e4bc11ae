"""Who writes which piece of a save, which are there already, and the parts that come of it. No I/O."""

from collections.abc import Sequence

from msgspec import Struct, structs

from stoker.checkpoints.manifest import Manifest, Stored
from stoker.checkpoints.merge import Holder, Merge
from stoker.checkpoints.places.base import Composition
from stoker.format.checksum import combine
from stoker.format.plan import Source

_RUN_BYTES = 8 * 2**20  # of a replicated tensor that one rank takes at a time
_LEAST_REUSED_BYTES = 8192  # a smaller piece is not worth keeping an old block for
_PIECES_PER_PART = 16_384  # of those reused, which keeps a part within the limit on extents


class Task(Struct, array_like=True, gc=False):
    """A piece to write, as the rank's own contents number it."""

    tensor: int
    shard: int
    piece: int
    before: Stored | None  # what the previous checkpoint has in its position, if a delta is wanted


class Written(Struct, array_like=True):
    """A rank's part. Its pieces are in the order of its tasks, and their bases still in the previous checkpoint."""

    pieces: list[Stored] = []
    source: Source | None = None  # in a bucket


class Plan:
    def __init__(self, merge: Merge, previous: Manifest | None, *, delta: bool) -> None:
        self.manifest = manifest = merge.manifest
        self.tasks: list[list[Task]] = [[] for _ in range(manifest.ranks)]
        self.bytes_reused = 0
        self._hashes: list[list[bytes]] = [[] for _ in range(manifest.ranks)]
        self._reused: dict[bytes, Stored] = {}
        self._loads = [0] * manifest.ranks
        self._taken: set[bytes] = set()
        self._stored = previous.pieces if previous else {}
        self._before = {
            (tensor.path, tensor.dtype, shard.box): shard.pieces
            for tensor in (previous.tensors if previous and delta else ())
            for shard in tensor.shards
        }
        shards = [(n, s, each) for n, holders in enumerate(merge.holders) for s, each in enumerate(holders)]
        for number, index, holders in sorted(shards, key=lambda shard: len(shard[2])):  # the choices come last
            self._share_out(number, index, holders)

    def _share_out(self, number: int, index: int, holders: list[Holder]) -> None:
        tensor = self.manifest.tensors[number]
        shard = tensor.shards[index]
        before = self._before.get((tensor.path, tensor.dtype, shard.box))
        run = _RUN_BYTES
        for piece, (hash, (_, size)) in enumerate(zip(shard.pieces, tensor.sized_pieces(shard), strict=True)):
            if hash in self._stored and size >= _LEAST_REUSED_BYTES:
                self._reused[hash] = self._stored[hash]
                self.bytes_reused += size
            elif hash not in self._taken:
                if run >= _RUN_BYTES:
                    run, (rank, *own) = 0, min(holders, key=lambda holder: self._loads[holder[0]])
                self._taken.add(hash)
                self._hashes[rank].append(hash)
                self.tasks[rank].append(Task(own[0], own[1], piece, self._stored[before[piece]] if before else None))
                self._loads[rank] += size
                run += size

    def reused(self) -> list[Stored]:
        """With their bases."""
        return list({each for stored in self._reused.values() for each in (stored, stored.base) if each})

    def finish(self, written: Sequence[Written], versions: Sequence[bytes]) -> dict[str, Composition | None]:
        """Complete the manifest, and return its parts by name. `versions` are of the previous checkpoint's parts."""
        manifest = self.manifest
        pieces = dict(self._reused)
        for hashes, own in zip(self._hashes, written, strict=True):
            pieces.update(zip(hashes, own.pieces, strict=True))
        borrowed = {*self._reused.values(), *(stored.base for stored in pieces.values() if stored.base)}
        parts: dict[str, Composition | None] = {}
        moved: dict[tuple[int, int], tuple[int, int]] = {}
        ranges = sorted({(stored.part, stored.offset, stored.length, stored.crc32c) for stored in borrowed})
        for first in range(0, len(ranges), _PIECES_PER_PART):
            sources: list[Source] = []
            size = crc = 0
            for part, offset, length, own_crc in ranges[first : first + _PIECES_PER_PART]:
                moved[part, offset] = len(parts), size
                size, crc = size + length, combine(crc, own_crc, length)
                if sources and (sources[-1].version, sources[-1].offset + sources[-1].length) == (
                    versions[part],
                    offset,
                ):
                    offset, length = sources[-1].offset, sources.pop().length + length
                sources.append(Source(length, versions[part], offset))
            manifest.parts.append((name := f"reused-{len(parts):05}", size))
            parts[name] = Composition(sources, crc)

        def move(stored: Stored, to: tuple[int, int] | None = None) -> Stored:
            part, offset = to or moved[stored.part, stored.offset]
            return structs.replace(stored, part=part, offset=offset, base=stored.base and move(stored.base))

        manifest.pieces = {hash: move(stored) for hash, stored in self._reused.items()}
        for rank, (hashes, own) in enumerate(zip(self._hashes, written, strict=True)):
            if hashes:
                crc = 0
                for hash, stored in zip(hashes, own.pieces, strict=True):
                    manifest.pieces[hash] = move(stored, (len(parts), stored.offset))
                for stored in sorted(own.pieces, key=lambda stored: stored.offset) if own.source else ():
                    crc = combine(crc, stored.crc32c, stored.length)
                manifest.parts.append((part_name(rank), sum(stored.length for stored in own.pieces)))
                parts[part_name(rank)] = Composition([own.source], crc) if own.source else None
        return parts


def part_name(rank: int) -> str:
    return f"part-{rank:05}"
