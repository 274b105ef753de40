"""The tree behind an interleaving: which sources share a fork, and how loose each fork may be.

A source is off its share by the sum, over the forks above it, of the fork's error times the
source's part in that side. No fork's error exceeds 1. The tree is shaped to keep the sum low, and
where it could still reach 2, the forks get less leeway. The shape is part of the state format.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

_MAX_ERROR = 1.999
_SHORT = 8  # Up to this many sources, every cut is tried.
_MAX_PERIOD = 64


class Fork(NamedTuple):
    light: range
    heavy: range
    """The sources on each side, as places in the list of weights."""
    share: Fraction
    """The light side's, at most a half."""
    period: int
    """The share's denominator if that is small, else 0. The error is a multiple of its inverse."""
    leeway: float
    """How far either side may be off, from 0.5 to 1."""


def plan_forks(weights: Sequence[float]) -> dict[range, Fork]:
    """The fork of each run of sources that has one. `weights` are positive and never rise."""
    tree = _Tree(weights)
    tree.grow(0, len(weights), [])
    return tree.forks


class _Tree:
    def __init__(self, weights: Sequence[float]) -> None:
        unit = Fraction(weights[0]) / 2**96
        self._units = [math.ceil(Fraction(weight) / unit) for weight in weights]
        self._sums = [0, *accumulate(self._units)]
        self.forks: dict[range, Fork] = {}

    def grow(self, start: int, stop: int, above: list[tuple[float, int]]) -> float:
        """Add the forks of a run of sources, and return the leeway that these can bear.

        `above` has each higher fork's largest error, and the weight of the side that was taken.
        """
        if stop - start == 1:
            return _bearable([(error, self._units[start] / weight) for error, weight in above])
        exposure = math.fsum(error / weight for error, weight in above)
        cut = self._choose_cut(start, stop, exposure)
        light, heavy = sorted([range(start, cut), range(cut, stop)], key=self._weight)
        share = Fraction(self._weight(light), self._weight(range(start, stop)))
        simple, period = share.limit_denominator(_MAX_PERIOD), 0
        if simple and abs(simple - share) * 2**48 < 1:  # 0.1 and 0.2 are not quite 1 to 2
            share, period = simple, simple.denominator
        error = 1 - 1 / period + 2.0**-16 if period else 1.0
        leeway = min(
            self.grow(side.start, side.stop, [*above, (error, self._weight(side))])
            for side in (light, heavy)
        )
        self.forks[range(start, stop)] = Fork(
            light, heavy, share, period, leeway if leeway < error else 1.0
        )
        return leeway

    def _weight(self, side: range) -> int:
        return self._sums[side.stop] - self._sums[side.start]

    def _choose_cut(self, start: int, stop: int, exposure: float) -> int:
        even = self._even_cut(start, stop)
        best = (self._worst(start, even, stop, exposure), 0, even)
        if best[0] <= _MAX_ERROR:
            return even
        cuts = list(range(start + 1, stop))
        if stop - start > _SHORT:
            # Much lighter sources are best split off early, where many share their error.
            cuts.sort(key=lambda cut: self._units[cut] / self._units[cut - 1])
            cuts = [*cuts[:3], max(even - 1, start + 1), min(even + 1, stop - 1)]
        for cut in set(cuts) - {even}:
            best = min(
                best, (self._worst(start, cut, stop, exposure, best[0]), abs(cut - even), cut)
            )
        return best[2]

    def _even_cut(self, start: int, stop: int) -> int:
        sums, both = self._sums, self._sums[start] + self._sums[stop]
        cut = bisect_left(sums, both // 2, start + 1, stop - 1)
        return cut - (cut > start + 1 and sums[cut - 1] + sums[cut] > both)

    def _worst(
        self, start: int, cut: int, stop: int, exposure: float, enough: float = math.inf
    ) -> float:
        """The largest error of any source, if all later cuts are even.

        `exposure` is the error, per unit of weight, that the forks above can cause. The search
        ends at the first error over `enough`.
        """
        worst = 0.0
        for first, end in ((start, cut), (cut, stop)):
            below = exposure + 1 / (self._sums[end] - self._sums[first])
            if end - first == 1:
                worst = max(worst, below * self._units[first])
            else:
                worst = max(
                    worst, self._worst(first, self._even_cut(first, end), end, below, enough)
                )
            if worst > enough:
                break
        return worst


def _bearable(forks: list[tuple[float, float]]) -> float:
    """The highest cap on errors at which their sum, each times its part, is within the limit."""
    forks.sort()
    best, left = 0.0, _MAX_ERROR
    for number, (error, part) in enumerate(forks):
        best = max(best, left / math.fsum(part for _, part in forks[number:]))
        left -= error * part
    return 1.0 if left >= 0 else best
