"""The catalog's secrets: the master key that wraps the others, and the key that signs tokens."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from stoker.errors import AccessDenied
from stoker.format.tokens import Signer, Verifier

KEY_BYTES = 32
_NONCE_BYTES = 12


def wrap(master_key: bytes, secret: bytes, owner: bytes) -> bytes:
    """Seal a secret so that it opens only for the row that it belongs to."""
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + AESGCM(master_key).encrypt(nonce, secret, owner)


def unwrap(master_key: bytes, wrapped: bytes, owner: bytes) -> bytes:
    try:
        return AESGCM(master_key).decrypt(wrapped[:_NONCE_BYTES], wrapped[_NONCE_BYTES:], owner)
    except (InvalidTag, ValueError):
        raise AccessDenied("the master key does not open this catalog; put the store's own master.key back") from None


class Vault:
    def __init__(self, store: bytes, master_key: bytes, wrapped_signing_key: bytes) -> None:
        self.store = store
        self.master_key = master_key
        self.signer = Signer(unwrap(master_key, wrapped_signing_key, store))
        self.verifier = Verifier(store, self.signer.public_key)
