"""Keys and hashes: the only source of randomness in any order.

These functions are part of the state format. They use no NumPy or torch random stream, since those
may change between releases.
"""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Words = NDArray[np.uint64]
Floats = NDArray[np.float64]

MIN_SEED, MAX_SEED = -(2**63), 2**64 - 1  # what torch.Generator accepts

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
MIX_1 = np.uint64(0xBF58476D1CE4E5B9)
MIX_2 = np.uint64(0x94D049BB133111EB)


def derive_key(*parts: int | str) -> int:
    """Hash a seed, an epoch, a purpose and so on into a 64-bit key.

    Adding them instead would make seed 1's first epoch equal to seed 0's second.
    """
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def hash_counters(counters: NDArray[np.integer[Any]], key: int | Words) -> Words:
    """Give each counter 64 random bits (SplitMix64). Distinct counters get distinct words."""
    words: Words = counters.astype(np.uint64) * _GOLDEN + np.asarray(key, np.uint64)
    words ^= words >> np.uint64(30)
    words *= MIX_1
    words ^= words >> np.uint64(27)
    words *= MIX_2
    words ^= words >> np.uint64(31)
    return words


def draw_below(counters: Indices, bound: int, key: int) -> Indices:
    """Give each counter a uniform draw from `range(bound)`."""
    words = hash_counters(counters, key)
    # The top words would favour the low values, so they are drawn again.
    largest_fair = np.uint64(2**64 // bound * bound - 1)
    while (unfair := np.flatnonzero(words > largest_fair)).size:
        key = derive_key(key, "again")
        words[unfair] = hash_counters(counters[unfair], key)
    return (words % np.uint64(bound)).astype(np.int64)


def draw_fractions(counters: Indices, key: int | Words) -> Floats:
    """Give each counter a uniform draw from between 0 and 1, which is never either of them."""
    odd = hash_counters(counters, key) >> np.uint64(11) | np.uint64(1)
    return odd.astype(np.int64).astype(np.float64) * 2.0**-53


def digest(values: NDArray[Any]) -> str:
    """A short fingerprint of an array's values, the same on any byte order."""
    little = np.ascontiguousarray(values, dtype=values.dtype.newbyteorder("<"))
    return hashlib.sha256(little.data).hexdigest()[:16]
