"""Keys, hashes and a keyed permutation with random access: all the randomness of any order.

These functions are part of the state format. They use no NumPy or torch random stream, since those
may change between releases.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Words = NDArray[np.uint64]
Floats = NDArray[np.float64]

MIN_SEED, MAX_SEED = -(2**63), 2**64 - 1  # what torch.Generator accepts

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIX_1 = np.uint64(0xBF58476D1CE4E5B9)
_MIX_2 = np.uint64(0x94D049BB133111EB)
_SORT_UP_TO = 4096  # A Feistel network has too few distinct keys to be uniform on small sizes.
_ROUNDS = 8
_CHUNK = 8192  # The working arrays of one chunk stay in the processor's cache.
_HALF = np.uint64(32)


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
    words *= _MIX_1
    words ^= words >> np.uint64(27)
    words *= _MIX_2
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


def permute(positions: Indices, size: int, key: int) -> Indices:
    """Return the values at `positions` (one-dimensional, each below `size`) of the permutation."""
    if size <= _SORT_UP_TO:
        return _table(size, key)[positions]
    return _walk(positions, size, key, _feistel)


def unpermute(values: Indices, size: int, key: int) -> Indices:
    """Return the positions at which `permute` has `values`."""
    if size <= _SORT_UP_TO:
        positions = np.empty(size, dtype=np.int64)
        positions[_table(size, key)] = np.arange(size)
        return positions[values]
    return _walk(values, size, key, _feistel_backwards)


def sort_keys(values: Indices, sizes: Indices, keys: Words) -> Words:
    """Return words that put values in the order in which `permute` has them.

    Each value has the size and the key of its own permutation. The other values cost nothing.
    """
    words = hash_counters(values, keys)
    for key in set(keys[sizes > _SORT_UP_TO].tolist()):
        own = keys == np.uint64(key)
        words[own] = unpermute(values[own], int(sizes[own][0]), key)
    return words


def _table(size: int, key: int) -> Indices:
    return np.argsort(hash_counters(np.arange(size), key)).astype(np.int64, copy=False)


def _walk(
    positions: Indices, size: int, key: int, network: Callable[[Words, int, Words], Words]
) -> Indices:
    round_keys = hash_counters(np.arange(_ROUNDS), key)
    values = np.empty(len(positions), dtype=np.int64)
    for start in range(0, len(positions), _CHUNK):
        chunk = network(positions[start : start + _CHUNK].astype(np.uint64), size, round_keys)
        # Cycle walking: a value past the end is mapped again until it lands inside.
        while (outside := np.flatnonzero(chunk >= size)).size:
            chunk[outside] = network(chunk[outside], size, round_keys)
        values[start : start + _CHUNK] = chunk
    return values


def _feistel(values: Words, size: int, round_keys: Words) -> Words:
    """Permute a grid of `rows` x 2**bits cells, which exceeds `size` by less than one row."""
    bits = (size - 1).bit_length() // 2
    rows = np.uint64(-(-size >> bits))
    row, column = values >> np.uint64(bits), values & np.uint64((1 << bits) - 1)
    noise, spare = np.empty_like(values), np.empty_like(values)
    for column_key, row_key in round_keys.reshape(-1, 2):
        _scramble(row, column_key, noise, spare)
        noise >>= np.uint64(64 - bits)
        column ^= noise

        _scramble(column, row_key, noise, spare)
        noise >>= _HALF
        noise *= rows
        noise >>= _HALF  # now below `rows`
        row += noise
        # Modulo `rows` without a division: an unsigned difference below zero is huge.
        np.minimum(row, np.subtract(row, rows, out=spare), out=row)
    row <<= np.uint64(bits)
    row |= column
    return row


def _feistel_backwards(values: Words, size: int, round_keys: Words) -> Words:
    bits = (size - 1).bit_length() // 2
    rows = np.uint64(-(-size >> bits))
    row, column = values >> np.uint64(bits), values & np.uint64((1 << bits) - 1)
    noise, spare = np.empty_like(values), np.empty_like(values)
    for column_key, row_key in round_keys.reshape(-1, 2)[::-1]:
        _scramble(column, row_key, noise, spare)
        row = (row + rows - ((noise >> _HALF) * rows >> _HALF)) % rows
        _scramble(row, column_key, noise, spare)
        column ^= noise >> np.uint64(64 - bits)
    row <<= np.uint64(bits)
    row |= column
    return row


def _scramble(half: Words, key: np.uint64, out: Words, spare: Words) -> None:
    """The non-linear round function. Its top bits are the good ones."""
    np.add(half, key, out=out)
    out *= _MIX_1
    out ^= np.right_shift(out, _HALF, out=spare)
    out *= _MIX_2
