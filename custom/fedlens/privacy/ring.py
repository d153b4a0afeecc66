"""Fixed-point integers modulo 2^(64·words): the form in which every sum leaves a site."""

from dataclasses import dataclass

import numpy as np

from fedlens.arrays import Array

MAX_SITES = 1024
_HEADROOM_BITS = 12  # ten for the sum over MAX_SITES, one for the limit itself, one for the sign


@dataclass(frozen=True)
class Ring:
    """Holds values up to ±2^`bits` from each site. Encoded arrays are uint64 `(values, words)`, low word first."""

    bits: int
    words: int

    @property
    def limit(self) -> float:
        return 2.0**self.bits

    @property
    def resolution(self) -> float:
        return 2.0 ** (self.bits + _HEADROOM_BITS - 64 * self.words)

    def encode(self, values: Array) -> Array:
        if not np.all(np.abs(values) <= self.limit):
            raise OverflowError("A value is outside the ring's range.")
        if self.words == 1:  # weights, of which there are many
            return np.rint(values / self.resolution).astype(np.int64).view(np.uint64)[:, None]
        rest = np.rint(np.abs(values, dtype=np.float64) / self.resolution)
        encoded = np.empty((len(values), self.words), np.uint64)
        for word in reversed(range(self.words)):
            digit = np.floor(rest / 2.0 ** (64 * word))
            rest -= digit * 2.0 ** (64 * word)
            encoded[:, word] = digit
        return np.where((values < 0)[:, None], negate(encoded), encoded)

    def decode(self, encoded: Array) -> Array:
        if self.words == 1:
            return np.asarray(encoded[:, 0].view(np.int64) * self.resolution)
        negative = encoded[:, -1] >> np.uint64(63) == 1
        size = np.where(negative[:, None], negate(encoded), encoded).astype(np.float64)
        scaled = (size * (self.resolution * 2.0 ** (64 * np.arange(self.words)))).sum(axis=1)
        return np.asarray(np.where(negative, -scaled, scaled))


COUNTS = Ring(bits=36, words=1)
WEIGHTS = Ring(bits=28, words=1)
SUMS = Ring(bits=52, words=2)
MOMENTS = Ring(bits=180, words=5)  # squares of unscaled values from 1e-15 to 1e22, over a billion rows


def add(a: Array, b: Array) -> Array:
    total: Array = a + b
    carry = None
    for word in range(1, a.shape[1]):
        carry = total[:, 0] < a[:, 0] if carry is None else carry
        overflowed = total[:, word] < a[:, word]
        total[:, word] += carry
        carry = overflowed | (carry & (total[:, word] == 0))
    return total


def subtract(a: Array, b: Array) -> Array:
    return np.asarray(a - b) if a.shape[1] == 1 else ~add(~a, b)


def negate(a: Array) -> Array:
    return subtract(np.zeros_like(a), a)
