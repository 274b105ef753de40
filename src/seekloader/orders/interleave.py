"""Whose turn it is: an endless interleaving of sources in given shares, with random access.

The sources are the leaves of a binary tree. Each branch divides the turns that reach it between
its sides, so that after any number of them each is less than one turn off its share. Where the
lighter side's turns fall within that limit is random, and every turn is equally likely to be one.
A fixed pattern would not do: ranks take every n-th turn, and would each see their own mixture.

A source is off its share by the sum, over the branches above it, of the branch's error times the
source's part in that side. No branch's error exceeds 1. The tree is shaped to keep the sum low, and
where it could still reach 2, the branches get less leeway. The shape is part of the state format.

Floating point is limited to single operations that IEEE 754 makes equal everywhere.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seekloader.errors import MAX_COUNT
from seekloader.orders.keys import Floats, Indices, Words, derive_key, draw_fractions
from seekloader.orders.order import ResultCache, grouped

_MAX_ERROR = 1.999
_SHORT = 8  # Up to this many sources, every cut is tried.
_MAX_PERIOD = 64
_ONE = 2**64  # Shares are fixed-point numbers of 64 bits.
_CHUNK = 8192  # The working arrays of one chunk stay in the processor's cache.
_HALF, _LOW = np.uint64(32), np.uint64(2**32 - 1)


class _Branch(NamedTuple):
    light: range
    heavy: range
    """The sources on each side, as places in the list of weights."""
    share: Fraction
    """The light side's, at most a half."""
    period: int
    """The share's denominator if that is small, else 0. The error is a multiple of its inverse."""
    leeway: float
    """How far either side may be off, from 0.5 to 1."""


def _plan_branches(weights: Sequence[float]) -> dict[range, _Branch]:
    """The branch of each run of sources that has one. `weights` are positive and never rise."""
    tree = _Tree(weights)
    tree.grow(0, len(weights), [])
    return tree.branches


class _Tree:
    def __init__(self, weights: Sequence[float]) -> None:
        unit = Fraction(weights[0]) / 2**96
        self._units = [math.ceil(Fraction(weight) / unit) for weight in weights]
        self._sums = [0, *accumulate(self._units)]
        self.branches: dict[range, _Branch] = {}

    def grow(self, start: int, stop: int, above: list[tuple[float, int]]) -> float:
        """Add the branches of a run of sources, and return the leeway that these can bear.

        `above` has each higher branch's largest error, and the weight of the side that was taken.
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
        self.branches[range(start, stop)] = _Branch(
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

        `exposure` is the error, per unit of weight, that the branches above can cause. The search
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


def _bearable(branches: list[tuple[float, float]]) -> float:
    """The highest cap on errors at which their sum, each times its part, is within the limit."""
    branches.sort()
    best, left = 0.0, _MAX_ERROR
    for number, (error, part) in enumerate(branches):
        best = max(best, left / math.fsum(part for _, part in branches[number:]))
        left -= error * part
    return 1.0 if left >= 0 else best


class _Branches(NamedTuple):
    """Branches in columns, so that all those at one depth of the tree are passed at once."""

    light: Indices
    heavy: Indices
    """The branch that each side leads to, or `~source`."""
    share: Words
    """The light side's, in fixed point."""
    whole_start: Indices
    part_start: Words
    """Turns that the light side is owed from the outset: whole ones, which may be negative, and
    the rest in fixed point."""
    leeway: Floats

    def light_turns(self, turns: Indices, key: Words) -> Indices:
        """How many of the first `turns` go to the light side."""
        # Its n-th turn comes when its due, which grows by `share` a turn, passes n + a random lot.
        whole, part = _multiply_add(turns.astype(np.uint64), self.share, self.part_start)
        dues = whole.astype(np.int64) + self.whole_start
        lot, last_lot = (
            (1 - self.leeway) + (2 * self.leeway - 1) * draw_fractions(number, key)
            for number in (dues, dues - 1)
        )

        # The turn during which the due passes n can serve lot n or the one before, but not both.
        # So lot n does without it if it is taken, and makes up for that when it is free.
        step = self.share
        first = part % step
        final = first + ~first // step * step
        due, first_due, final_due, last_due = (
            (fixed >> np.uint64(11)).astype(np.int64) * 2.0**-53
            for fixed in (part, first, final, first - step)
        )
        free = last_lot < last_due
        first_chance = free * first_due / last_due
        ahead = (final_due - due) / (final_due - first_due)
        chance = np.where(part == first, first_chance, due + ahead * (first_chance - first_due))
        chance = np.where(part == final, final_due, chance)

        taken = ((lot < chance) | (due > self.leeway)) & (due >= 1 - self.leeway)
        counts: Indices = np.clip(dues + taken, 0, turns)
        return counts

    def turns_of(self, counts: Indices, light: NDArray[np.bool_], key: Words) -> Indices:
        """The turns that a side, the `light` one or not, gets after having had `counts`."""
        # A side is always within one turn of its due, which leaves a short stretch to bisect.
        share, start = self.share / _ONE, self.whole_start + self.part_start / _ONE
        share, start = np.where(light, share, 1 - share), np.where(light, start, -start)
        due = counts - start
        slack = 1.001 + np.abs(due) * 2.0**-48
        low, high = (
            np.maximum(np.clip(bound / share, 0, MAX_COUNT).astype(np.int64), counts)
            for bound in (due - slack, due + 1 + slack)
        )
        while (left := np.flatnonzero(low < high)).size:
            middle = low[left] + (high[left] - low[left]) // 2
            had = _Branches._make(column[left] for column in self).light_turns(
                middle + 1, key[left]
            )
            reached = np.where(light[left], had, middle + 1 - had) > counts[left]
            high[left[reached]], low[left[~reached]] = middle[reached], middle[~reached] + 1
        turns: Indices = low
        return turns


class Interleaving:
    """`owed` is how many turns each source should get on top of its share. It sums to zero."""

    def __init__(self, weights: Sequence[float], owed: Sequence[float]) -> None:
        self._count = len(weights)
        active = (source for source, weight in enumerate(weights) if weight)
        sources = sorted(active, key=lambda source: -weights[source])
        branches = _plan_branches([weights[source] for source in sources])
        debts = [0, *accumulate(round(owed[source] * _ONE) for source in sources)]
        nodes = {range(place, place + 1): ~source for place, source in enumerate(sources)}
        nodes |= {side: number for number, side in enumerate(branches)}
        rows = [
            (
                nodes[branch.light],
                nodes[branch.heavy],
                *_share_and_start(side, branch, debts),
                branch.leeway,
            )
            for side, branch in branches.items()
        ]
        self._table = np.array(rows, dtype="i8,i8,u8,i8,u8,f8")
        self._root, self._sides = nodes[range(len(sources))], list(branches)
        self._keys: ResultCache[Words] = ResultCache()

    def turns(self, turns: Indices, key: int) -> Iterator[tuple[int, Indices, Indices]]:
        """For each source: which of `turns` are its own, and how many it had before each."""
        nodes, before = np.full(len(turns), self._root), turns.copy()
        while (members := np.flatnonzero(nodes >= 0)).size:
            branches, keys = self._columns_of(nodes[members], key)
            reached = before[members]
            counts = branches.light_turns(np.stack([reached, reached + 1]), keys)
            light = counts[1] > counts[0]
            nodes[members] = np.where(light, branches.light, branches.heavy)
            before[members] = np.where(light, counts[0], reached - counts[0])
        return ((source, members, before[members]) for source, members in grouped(~nodes))

    def turns_of(self, sources: Indices, before: Indices, key: int) -> Indices:
        """Undo `turns`: when each of `sources` has its turn after having had `before`."""
        # A source is the node `~source`, and so has its place at the array's end.
        parents = np.empty(len(self._table) + self._count, np.int64)
        parents[self._table["f0"]] = parents[self._table["f1"]] = np.arange(len(self._table))
        nodes, turns = ~sources, before.copy()
        while (members := np.flatnonzero(nodes != self._root)).size:
            for part in np.array_split(members, -(-len(members) // _CHUNK)):
                branches, keys = self._columns_of(parents[nodes[part]], key)
                turns[part] = branches.turns_of(turns[part], branches.light == nodes[part], keys)
            nodes[members] = parents[nodes[members]]
        return turns

    def counts(self, turns: int, key: int) -> list[int]:
        """How many of the first `turns` each source gets."""
        counts = np.zeros(self._count, np.int64)
        nodes, reached = np.array([self._root]), np.array([turns])
        while nodes.size:
            leaf = nodes < 0
            counts[~nodes[leaf]] = reached[leaf]
            branches, keys = self._columns_of(nodes[~leaf], key)
            light = branches.light_turns(reached[~leaf], keys)
            nodes = np.concatenate([branches.light, branches.heavy])
            reached = np.concatenate([light, reached[~leaf] - light])
        return [int(count) for count in counts]

    def _columns_of(self, numbers: Indices, key: int) -> tuple[_Branches, Words]:
        columns = (self._table[f"f{column}"][numbers] for column in range(len(_Branches._fields)))
        return _Branches._make(columns), self._keys.get(self._derive_keys, key)[numbers]

    def _derive_keys(self, key: int) -> Words:
        return np.array([derive_key(key, side.start, side.stop) for side in self._sides], np.uint64)


def _share_and_start(side: range, branch: _Branch, debts: list[int]) -> tuple[int, int, int]:
    """`debts` are the running sums of what the sources are owed."""
    share = max(int(branch.share * _ONE), 1)
    light_debt, debt = (debts[part.stop] - debts[part.start] for part in (branch.light, side))
    head_start = light_debt - debt * share // _ONE
    if branch.period:  # The error must stay a multiple of 1 / period.
        head_start = (head_start * branch.period + _ONE // 2) // _ONE * _ONE // branch.period
    return share, *divmod(head_start, _ONE)


def _multiply_add(values: Words, factor: Words, term: Words) -> tuple[Words, Words]:
    """The upper and lower 64 bits of `values * factor + term`."""
    high, low = values >> _HALF, values & _LOW
    factor_high, factor_low = factor >> _HALF, factor & _LOW
    middle = high * factor_low + (low * factor_low >> _HALF)
    upper = high * factor_high + (middle >> _HALF) + (low * factor_high + (middle & _LOW) >> _HALF)
    lower = values * factor + term
    return upper + (lower < term), lower
