"""Making one checkpoint's contents of what each rank holds, or saying why they are not one state."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from stoker.checkpoints.boxes import Box
from stoker.checkpoints.manifest import Contents, Manifest, Shard, Tensor
from stoker.checkpoints.tree import DECLARED, MAPPINGS, RANDOM, Node, from_tree
from stoker.errors import InvalidInput, listed

Holder = tuple[int, int, int]  # a rank, and the numbers of a tensor in its contents and of a shard in that

_encode = msgspec.msgpack.encode


class Merge:
    """A tensor or plain value is replicated, and must then be equal; or sharded, and must be covered once; or the
    rank's own. A dict has the keys of all ranks, as the stages of a pipeline need."""

    def __init__(self, offers: Sequence[Contents]) -> None:
        self.holders: list[list[list[Holder]]] = []  # by tensor and shard
        self._offers = offers
        self._tensors: list[Tensor] = []
        self._numbers: dict[tuple[tuple[int, int], ...], int] = {}  # so that tied tensors stay one
        self._partial: list[str] = []
        self._problems: list[str] = []
        state = self._merge({rank: offer.state for rank, offer in enumerate(offers)}, "state")
        random = self._merge({rank: offer.random for rank, offer in enumerate(offers)}, "the random state")
        if problems := self._problems:
            raise InvalidInput(
                f"the ranks do not hold one state: {listed(problems)}. "
                "Make each value the same on all ranks, or wrap it in PerRank"
            )
        self.manifest = Manifest(
            state=state,
            random=random,
            tensors=self._tensors,
            optimizers={path: each for offer in reversed(offers) for path, each in offer.optimizers.items()},
            data=sorted({each for offer in offers for each in offer.data}),
            ranks=len(offers),
            partial=self._partial,
        )

    def _merge(self, nodes: dict[int, Node], path: str) -> Node:
        first = next(iter(nodes.values()))
        kind = _kind(first)
        if all(_kind(node) == kind for node in nodes.values()):
            if kind == "tensor":
                return ["tensor", self._tensor({rank: node[1] for rank, node in nodes.items()}, path)]
            if kind == "own" and all(node[1] == first[1] for node in nodes.values()):
                return self._own(first[1], {rank: node[2] for rank, node in nodes.items()}, path)
            if kind in MAPPINGS:
                return self._mapping(kind, nodes, path)
            if kind in ("list", "tuple") and all(len(node[1]) == len(first[1]) for node in nodes.values()):
                if not any(isinstance(item, list) for item in first[1]):
                    return self._equal(nodes, path)
                items = ({rank: node[1][at] for rank, node in nodes.items()} for at in range(len(first[1])))
                return [kind, [self._merge(item, f"{path}[{at}]") for at, item in enumerate(items)]]
        return self._equal(nodes, path)

    def _equal(self, nodes: dict[int, Node], path: str) -> Node:
        (rank, first), *others = nodes.items()
        encoded = others and _encode(first)  # which tells 1 from True, and takes NaN for itself
        if differing := [other for other, node in others if _encode(node) != encoded]:
            self._differs(path, rank, differing[0])
        return first

    def _differs(self, path: str, rank: int, other: int) -> None:
        self._problems.append(f"{path} differs between ranks {rank} and {other}")

    def _mapping(self, kind: str, nodes: dict[int, Node], path: str) -> Node:
        keys: dict[bytes, Node] = {}
        values: dict[bytes, dict[int, Node]] = defaultdict(dict)
        for rank, node in nodes.items():
            for key, value in node[1]:
                keys.setdefault(name := _encode(key), key)
                values[name][rank] = value
        items = []
        for name, key in keys.items():
            inner = f"{path}[{from_tree(key, str)!r}]"
            if len(values[name]) < len(nodes):
                self._partial.append(inner)
            items.append([self._merge({min(values[name]): key}, inner), self._merge(values[name], inner)])
        metadata = {rank: node[2] for rank, node in nodes.items() if node[2] is not None}
        known = len(self._partial)
        merged = self._merge(metadata, path) if metadata else None
        del self._partial[known:]
        return [kind, items, merged]

    def _own(self, why: str, nodes: dict[int, Node], path: str) -> Node:
        if why != DECLARED and not (why == RANDOM and len(nodes) == 1):
            tensors, problems, partial = len(self._tensors), len(self._problems), len(self._partial)
            merged = self._merge(nodes, path)
            if (len(self._problems), len(self._partial)) == (problems, partial):
                return merged
            del self._tensors[tensors:], self.holders[tensors:], self._problems[problems:], self._partial[partial:]
            while len(self._numbers) > tensors:
                self._numbers.popitem()
        own = [[rank, self._merge({rank: node}, f"{path} of rank {rank}")] for rank, node in nodes.items()]
        return ["by rank", why, own]

    def _tensor(self, numbers: dict[int, int], path: str) -> int:
        if (known := self._numbers.get(identity := tuple(numbers.items()))) is not None:
            return known
        rank = min(numbers)
        first = self._offers[rank].tensors[numbers[rank]]
        shards: dict[Box, Shard] = {}
        holders: dict[Box, list[Holder]] = defaultdict(list)
        differing = []
        for other, number in numbers.items():
            tensor = self._offers[other].tensors[number]
            if (tensor.dtype, tensor.shape) != (first.dtype, first.shape):
                differing.append((rank, other))
            for index, shard in enumerate(tensor.shards):
                holders[shard.box].append((other, number, index))
                if shards.setdefault(shard.box, shard) != shard:
                    differing.append((holders[shard.box][0][0], other))
        if differing:
            self._differs(path, *differing[0])
        elif not Box.whole(first.shape).is_tiled_by(list(shards)):
            raise InvalidInput(
                f"the shards of {path} on ranks {list(numbers)!s:.60} do not cover it exactly once; "
                "save on all the ranks that hold one"
            )
        self._numbers[identity] = len(self._tensors)
        self._tensors.append(Tensor(path, first.dtype, first.item_bytes, first.shape, list(shards.values())))
        self.holders.append(list(holders.values()))
        return self._numbers[identity]


def _kind(node: Node) -> str | None:
    return node[0] if isinstance(node, list) else None
