"""Which cache keeps a piece of a block for them all: the one whose id hashes highest with the piece's.

So when a cache comes or goes, only its own share changes hands. Pieces are grouped into partitions first, which
spares hashing each with every id.
"""

import hashlib
import zlib
from collections.abc import Mapping

PIECE_BYTES = 2**20

_PARTITIONS = 2**16


class Ring:
    def __init__(self, own: bytes, peers: Mapping[bytes, str]) -> None:
        self.peers = peers
        self._addresses = {**peers, own: ""}
        self._owners: dict[int, str] = {}

    def owner(self, block: bytes, piece: int) -> str:
        """A peer's address, or "" for this cache."""
        partition = (zlib.crc32(block) + piece) % _PARTITIONS
        if (owner := self._owners.get(partition)) is None:
            salt = partition.to_bytes(4)
            highest = max(self._addresses, key=lambda id: hashlib.blake2b(id + salt, digest_size=8).digest())
            owner = self._owners[partition] = self._addresses[highest]
        return owner


class Peers:
    """A peer that has failed keeps nothing for this cache until it has answered a probe."""

    def __init__(self, own: bytes) -> None:
        self._own = own
        self._listed: Mapping[bytes, str] = {}
        self.shunned: frozenset[str] = frozenset()
        self.ring = Ring(own, {})

    def list(self, peers: Mapping[bytes, str]) -> None:
        self._listed = {id: address for id, address in peers.items() if id != self._own}
        self.shun(self.shunned.intersection(peers.values()))

    def shun(self, addresses: frozenset[str]) -> None:
        self.shunned = addresses
        if (peers := {id: at for id, at in self._listed.items() if at not in addresses}) != self.ring.peers:
            self.ring = Ring(self._own, peers)
