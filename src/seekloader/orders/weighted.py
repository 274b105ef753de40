"""Draws by weight, with and without replacement.

Floating point is limited to single additions, multiplications and divisions, which IEEE 754 makes
equal everywhere. `np.log` and `np.sum` are not: their last bit depends on the processor.
"""

from typing import Any

import numpy as np

from seekloader.orders.keys import Floats, Indices, derive_key, digest, draw_below, draw_fractions
from seekloader.orders.order import NativeOrder, ResultCache

_CHUNK = 16384  # The working arrays of one chunk stay in the processor's cache.
_LIGHTEST = 2.0**-900  # of the heaviest weight. Dividing by less could overflow.
_LN_2, _SQRT_HALF = 0.6931471805599453, 0.7071067811865476


class WeightedOrder(NativeOrder):
    """`length` draws an epoch. `weights` are finite, not negative and not all zero."""

    kind = "weighted"
    describes_rows = "weights"

    def __init__(self, weights: Floats, length: int, replacement: bool) -> None:
        super().__init__(len(weights), length)
        self.weights, self.replacement = weights, replacement
        self._digest = digest(weights)
        self._heaviest = float(weights.max())
        self._ticket_ends = self._count_tickets() if replacement else None
        self._races: ResultCache[Indices] = ResultCache()

    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        if self._ticket_ends is None:
            return self._races.get(self._race, seed, epoch)[positions]
        key = derive_key(seed, epoch, "tickets")
        tickets = draw_below(positions, int(self._ticket_ends[-1]), key)
        return np.searchsorted(self._ticket_ends, tickets, side="right").astype(np.int64)

    def params(self) -> dict[str, Any]:
        return {
            "weights": self._digest,
            "num_samples": self.length,
            "replacement": self.replacement,
        }

    def _relative(self, rows: slice) -> Floats:
        """Weights as parts of the heaviest. Only a zero gives zero."""
        weights = self.weights[rows]
        with np.errstate(under="ignore"):
            relative: Floats = np.maximum(weights / self._heaviest, (weights > 0) * _LIGHTEST)
        return relative

    def _count_tickets(self) -> Indices:
        """Share up to 2**62 tickets out by weight, and return where each row's tickets end."""
        chunks = [slice(start, start + _CHUNK) for start in range(0, self.size, _CHUNK)]
        tickets = np.empty(self.size, dtype=np.int64)

        def share_out(bits: int) -> int:
            for rows in chunks:
                tickets[rows] = np.ceil(self._relative(rows) * float(1 << bits))
            return int(tickets.sum())

        # The first round cannot overflow, and its total tells how much finer the second may be.
        bits = 62 - self.size.bit_length()
        share_out(bits + 62 - share_out(bits).bit_length())
        return np.cumsum(tickets, out=tickets)

    def _race(self, seed: int, epoch: int) -> Indices:
        """The first rows to finish, if each takes an exponential time at the rate of its weight.

        That is the same as drawing one row after another from those that are left.
        """
        key, row_bits = derive_key(seed, epoch, "race"), np.uint64(self.size.bit_length())
        finishes = np.empty(self.size, dtype=np.uint64)
        for start in range(0, self.size, _CHUNK):
            chunk = slice(start, min(start + _CHUNK, self.size))
            rows = np.arange(chunk.start, chunk.stop, dtype=np.int64)
            with np.errstate(divide="ignore"):
                times = negative_log(draw_fractions(rows, key)) / self._relative(chunk)
            # Positive floats sort as their bits do. With the row in the lowest bits there are no
            # ties, so every sorting algorithm gives the same result.
            leading = times.view(np.uint64) >> (row_bits - np.uint64(1))
            finishes[chunk] = leading << row_bits | rows.astype(np.uint64)
        if self.length < self.size:
            finishes.partition(self.length)
            finishes = finishes[: self.length].copy()
        finishes.sort()
        finishes &= (np.uint64(1) << row_bits) - np.uint64(1)
        return finishes.view(np.int64)


def negative_log(values: Floats) -> Floats:
    """-ln(values) to ten digits, and to the same bits on every platform."""
    mantissas, exponents = np.frexp(values)
    low = mantissas < _SQRT_HALF
    mantissas *= 1.0 + low
    ratio = (mantissas - 1.0) / (mantissas + 1.0)  # ln(m) = 2 (r + r^3 / 3 + r^5 / 5 + ...)
    square, series = ratio * ratio, np.full_like(ratio, 2 / 11)
    for odd in (9, 7, 5, 3, 1):
        series *= square
        series += 2 / odd
    logs: Floats = (low - exponents) * _LN_2 - series * ratio
    return logs
