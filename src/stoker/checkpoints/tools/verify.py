"""Reading all of a checkpoint, and comparing each piece with the hash that it had in the trainer's memory."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from stoker.checkpoints import codec
from stoker.checkpoints.checkpoint import Checkpoint
from stoker.checkpoints.manifest import PIECE_BYTES, Tensor
from stoker.checkpoints.pieces import PieceReader
from stoker.checkpoints.run import Run
from stoker.checkpoints.tools import Progress, unwatched
from stoker.checkpoints.tools.leaves import leaves_of_all_ranks, name_of
from stoker.errors import Corrupt, NotFound

_BATCH_PIECES = 32


class Finding(Struct):
    name: str  # of a tensor, or "manifest"
    kind: Literal["damaged", "not finite"]
    cause: str


class Verdict(Struct):
    step: int
    tensors: int
    bytes: int
    findings: list[Finding]


class _Piece(NamedTuple):
    hash: bytes
    size: int
    dtype: str


def verify(run: Run, steps: list[int], *, finite: bool = False, progress: Progress = unwatched) -> Iterator[Verdict]:
    """A step that retention drops meanwhile is passed over. An outage raises, since it says nothing of the bytes."""
    for step in steps:
        try:
            with run.open_existing(step) as checkpoint:
                verdict = _verdict(checkpoint, finite, progress)
        except (Corrupt, NotFound) as error:
            if step not in run.steps():
                continue
            verdict = Verdict(step, 0, 0, [Finding("manifest", "damaged", str(error))])
        yield verdict


def _verdict(checkpoint: Checkpoint, finite: bool, progress: Progress) -> Verdict:
    tensors = checkpoint.manifest.tensors
    pieces = list(dict.fromkeys(piece for tensor in tensors for piece in _pieces_of(tensor)))
    scratch = memoryview(bytearray(_BATCH_PIECES * PIECE_BYTES))
    flaws: dict[_Piece, Finding] = {}
    for first in range(0, len(pieces), _BATCH_PIECES):
        batch = pieces[first : first + _BATCH_PIECES]
        flaws.update(_flaws(checkpoint, batch, scratch, finite))
        progress(sum(piece.size for piece in batch))
    names = {id(value): name_of(keys) for keys, value in reversed(leaves_of_all_ranks(checkpoint.manifest).items())}
    findings = []
    for tensor in tensors:
        if own := [flaws[piece] for piece in _pieces_of(tensor) if piece in flaws]:
            worst = min(own, key=lambda flaw: flaw.kind != "damaged")
            findings.append(Finding(names.get(id(tensor), tensor.path), worst.kind, worst.cause))
    return Verdict(checkpoint.step, len(tensors), sum(tensor.bytes for tensor in tensors), findings)


def _pieces_of(tensor: Tensor) -> Iterator[_Piece]:
    for shard in tensor.shards:
        for hash, (_, size) in zip(shard.pieces, tensor.sized_pieces(shard), strict=True):
            yield _Piece(hash, size, tensor.dtype)


def _flaws(
    checkpoint: Checkpoint, batch: list[_Piece], scratch: memoryview, finite: bool
) -> Iterator[tuple[_Piece, Finding]]:
    slots = {piece: scratch[at * PIECE_BYTES :][: piece.size] for at, piece in enumerate(batch)}
    runs = [([(checkpoint.manifest.pieces[piece.hash], piece.size)], 0, slot) for piece, slot in slots.items()]
    try:
        PieceReader(checkpoint.place, checkpoint.parts).read(runs)
    except (Corrupt, NotFound) as error:
        if len(batch) == 1:
            yield batch[0], Finding("", "damaged", str(error))
        else:
            for piece in batch:
                yield from _flaws(checkpoint, [piece], scratch, finite)
        return
    for piece, data in slots.items():
        if codec.hash_of(data) != piece.hash:
            yield piece, Finding("", "damaged", "a piece passes its checksum but is not what was saved")
        elif finite and (flaw := codec.non_finite(data, piece.dtype)):
            yield piece, Finding("", "not finite", f"it holds {flaw}")
