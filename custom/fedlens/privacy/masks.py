"""Secure aggregation with pairwise masks and self-masks (after Bonawitz et al. 2017).

Pairwise masks cancel in the sum over the whole roster. Self-masks stay on until a site is told that every reply
has arrived, so a reply that comes after its round was voided opens nothing. They derive from a secret that the
sites share and the server never sees. Any one site can therefore open a complete round, and a site that dies
just after replying cannot force a round to be repeated whose total the server could still come to learn.
"""

import secrets
from collections.abc import Iterable, Mapping

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.keywrap import aes_key_unwrap, aes_key_wrap

from fedlens.arrays import Array, pack
from fedlens.errors import Refusal
from fedlens.privacy import ring


def _derive(secret: bytes, *purpose: str | int) -> bytes:
    return HKDF(SHA256(), length=32, salt=None, info=pack(["fedlens", *purpose])).derive(secret)


def _stream(key: bytes, like: Array) -> Array:
    # The nonce is fixed because each key makes one stream.
    cipher = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()
    return np.frombuffer(cipher.update(bytes(like.nbytes)), "<u8").reshape(like.shape)


class Masker:
    """One site's keys for one roster. They come from the site's own entropy and are never stored."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._key = X25519PrivateKey.generate()
        self._pairs: dict[str, bytes] = {}
        self._shared = b""
        self._last_ticket = -1
        self.roster: list[str] = []

    @property
    def public_key(self) -> bytes:
        return self._key.public_key().public_bytes_raw()

    def _agree(self, keys: Mapping[str, bytes]) -> dict[str, bytes]:
        if keys.get(self._name) != self.public_key or len(set(keys.values())) != len(keys):
            raise Refusal("protocol", "a roster with a wrong or repeated key")
        peers = {name: X25519PublicKey.from_public_bytes(key) for name, key in keys.items() if name != self._name}
        return {name: self._key.exchange(key) for name, key in peers.items()}

    def deal(self, keys: Mapping[str, bytes]) -> dict[str, bytes]:
        """At the roster's first site: draw the shared secret, and wrap it for each other site."""
        self._shared = secrets.token_bytes(32)
        return {name: aes_key_wrap(_derive(pair, "wrap"), self._shared) for name, pair in self._agree(keys).items()}

    def join(self, keys: Mapping[str, bytes], wrapped: Mapping[str, bytes]) -> None:
        self._pairs, self.roster = self._agree(keys), sorted(keys)
        if self._name != self.roster[0]:
            self._shared = aes_key_unwrap(_derive(self._pairs[self.roster[0]], "wrap"), wrapped[self._name])

    def mask(self, encoded: Array, ticket: int) -> Array:
        """Hide `encoded`. Tickets must rise, so that no mask is used twice."""
        if not self._shared or not self.roster or ticket <= self._last_ticket:
            raise Refusal("protocol", "a mask would be missing or reused")
        self._last_ticket = ticket
        masked = ring.add(encoded, _stream(_derive(self._shared, "self", self._name, ticket), encoded))
        for name, pair in self._pairs.items():
            stream = _stream(_derive(pair, "pair", ticket), encoded)
            masked = (ring.add if self._name < name else ring.subtract)(masked, stream)
        return masked

    def open(self, ticket: int, arrived: Iterable[str]) -> list[bytes]:
        """Return the self-masks' seeds for the latest sum, if the whole roster has replied to it."""
        if ticket != self._last_ticket or sorted(arrived) != self.roster:
            raise Refusal("protocol", "a void round cannot be opened")
        return [_derive(self._shared, "self", name, ticket) for name in self.roster]


def unmask(total: Array, seeds: Iterable[bytes]) -> Array:
    for seed in seeds:
        total = ring.subtract(total, _stream(seed, total))
    return total
