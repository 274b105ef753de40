"""Whose turn it is: an endless interleaving of sources in given shares, with random access.

The sources are the leaves of a binary tree (see forks.py). Each fork splits the turns that reach it
between its sides, so that after any number of them each is less than one turn off its share. Where
the lighter side's turns fall within that limit is random, and every turn is equally likely to be
one. A fixed pattern would not do: ranks take every n-th turn, and would each see their own mixture.

Floating point is limited to single operations that IEEE 754 makes equal everywhere.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from seekloader.core.forks import Fork, plan_forks
from seekloader.core.keys import Indices, Words, derive_key, draw_fractions

_ONE = 2**64  # Shares are fixed-point numbers of 64 bits.
_HALF, _LOW = np.uint64(32), np.uint64(2**32 - 1)


class _Split(NamedTuple):
    light: range
    heavy: range
    share: int
    """The light side's, in fixed point."""
    head_start: int
    """Turns that the light side is owed from the outset, in fixed point. May be negative."""
    leeway: float

    def light_turns(self, turns: Indices, key: int) -> Indices:
        """How many of the first `turns` go to the light side."""
        # Its n-th turn comes when its due, which grows by `share` a turn, passes n + a random lot.
        whole, part = _multiply_add(turns.astype(np.uint64), self.share, self.head_start % _ONE)
        laps = whole.astype(np.int64) + self.head_start // _ONE
        lot, last_lot = (
            (1 - self.leeway) + (2 * self.leeway - 1) * draw_fractions(lap, key)
            for lap in (laps, laps - 1)
        )

        # The turn during which the due passes n can serve lap n or the one before, but not both.
        # So lap n does without it if it is taken, and makes up for that when it is free.
        step = np.uint64(self.share)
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
        counts: Indices = np.clip(laps + taken, 0, turns)
        return counts


class Interleaving:
    """`owed` is how many turns each source should get on top of its share. It sums to zero."""

    def __init__(self, weights: Sequence[float], owed: Sequence[float]) -> None:
        self._count = len(weights)
        active = (source for source, weight in enumerate(weights) if weight)
        self._sources = sorted(active, key=lambda source: -weights[source])
        forks = plan_forks([weights[source] for source in self._sources])
        debts = [0, *accumulate(round(owed[source] * _ONE) for source in self._sources)]
        self._splits = {side: _split(side, fork, debts) for side, fork in forks.items()}

    def turns(self, turns: Indices, key: int) -> Iterator[tuple[int, Indices, Indices]]:
        """For each source: which of `turns` are its own, and how many it had before each."""
        pending = [(range(len(self._sources)), np.arange(len(turns)), turns)]
        while pending:
            side, members, turns = pending.pop()
            if not members.size:
                continue
            if len(side) == 1:
                yield self._sources[side.start], members, turns
                continue
            split = self._splits[side]
            counts = split.light_turns(np.stack([turns, turns + 1]), _key_of(side, key))
            before, light = counts[0], counts[1] > counts[0]
            pending.append((split.light, members[light], before[light]))
            pending.append((split.heavy, members[~light], (turns - before)[~light]))

    def counts(self, turns: int, key: int) -> list[int]:
        """How many of the first `turns` each source gets."""
        counts, pending = [0] * self._count, [(range(len(self._sources)), turns)]
        while pending:
            side, turns = pending.pop()
            if len(side) == 1:
                counts[self._sources[side.start]] = turns
            elif turns:
                split = self._splits[side]
                light = int(split.light_turns(np.array([turns]), _key_of(side, key))[0])
                pending += [(split.light, light), (split.heavy, turns - light)]
        return counts


def _split(side: range, fork: Fork, debts: list[int]) -> _Split:
    """`debts` are the running sums of what the sources are owed."""
    share = max(int(fork.share * _ONE), 1)
    light_debt, debt = (debts[part.stop] - debts[part.start] for part in (fork.light, side))
    head_start = light_debt - debt * share // _ONE
    if fork.period:  # The error must stay a multiple of 1 / period.
        head_start = (head_start * fork.period + _ONE // 2) // _ONE * _ONE // fork.period
    return _Split(fork.light, fork.heavy, share, head_start, fork.leeway)


def _key_of(side: range, key: int) -> int:
    return derive_key(key, side.start, side.stop)


def _multiply_add(values: Words, factor: int, term: int) -> tuple[Words, Words]:
    """The upper and lower 64 bits of `values * factor + term`."""
    high, low = values >> _HALF, values & _LOW
    factor_high, factor_low = (np.uint64(half) for half in divmod(factor, 2**32))
    middle = high * factor_low + (low * factor_low >> _HALF)
    upper = high * factor_high + (middle >> _HALF) + (low * factor_high + (middle & _LOW) >> _HALF)
    lower = values * np.uint64(factor) + np.uint64(term)
    return upper + (lower < np.uint64(term)), lower
