"""An epoch during which rows were appended to the data."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from seekloader.orders.keys import Indices, derive_key
from seekloader.orders.order import Order, grouped
from seekloader.orders.permutation import permute, unpermute


class Cut(NamedTuple):
    """With the cursor at `position`, the data grew from `before` rows to `after`."""

    position: int
    before: int
    after: int


def mixed_back(positions: Indices, cuts: Sequence[Cut], key: int) -> Indices:
    """Where `positions` stood before the cuts, each of which shuffled all that lay ahead of it.

    An appended row counts as standing at its own index.
    """
    positions = positions.copy()
    for cut in reversed(cuts):
        ahead = np.flatnonzero((positions >= cut.position) & (positions < cut.after))
        if ahead.size:
            moved = permute(positions[ahead] - cut.position, *_shuffle(cut, key))
            positions[ahead] = cut.position + moved
    return positions


def mixed_forth(positions: Indices, cuts: Sequence[Cut], key: int) -> Indices:
    """Undo `mixed_back`."""
    positions = positions.copy()
    for cut in cuts:
        ahead = np.flatnonzero((positions >= cut.position) & (positions < cut.after))
        if ahead.size:
            moved = unpermute(positions[ahead] - cut.position, *_shuffle(cut, key))
            positions[ahead] = cut.position + moved
    return positions


def _shuffle(cut: Cut, key: int) -> tuple[int, int]:
    return cut.after - cut.position, derive_key(key, *cut)


class ShuffledGrowth(Order):
    """`first` up to the first cut. From each cut on, the unread rows are mixed with the new."""

    def __init__(self, first: Order, cuts: Sequence[Cut]) -> None:
        super().__init__(cuts[-1].after)
        self._first, self._cuts = first, cuts

    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        indices = mixed_back(positions, self._cuts, derive_key(seed, epoch, "growth"))
        old = indices < self._first.size
        indices[old] = self._first.indices(seed, epoch, indices[old])
        return indices

    def positions_of(self, seed: int, epoch: int, rows: Indices) -> Indices:
        old, new = np.split(rows, [np.searchsorted(rows, self._first.size)])
        found = self._first.positions_of(seed, epoch, old) if old.size else old
        assert found is not None
        key = derive_key(seed, epoch, "growth")
        return mixed_forth(np.concatenate([found, new]), self._cuts, key)


class JoinedOrder(Order):
    """One order after another, over rows that lie end to end, for orders that group their rows."""

    def __init__(self, parts: Sequence[Order]) -> None:
        self._starts = np.cumsum([0, *(part.size for part in parts)])
        super().__init__(int(self._starts[-1]))
        self._parts, self.batched, self.windowed = parts, parts[0].batched, parts[0].windowed

    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        indices = np.empty_like(positions)
        for part, start, members in self._split(positions):
            indices[members] = start + part.indices(seed, epoch, positions[members] - start)
        return indices

    def batch_ends(self, seed: int, epoch: int) -> Indices:
        parts = zip(self._parts, self._starts, strict=False)
        return np.concatenate([start + part.batch_ends(seed, epoch) for part, start in parts])

    def positions_of(self, seed: int, epoch: int, rows: Indices) -> Indices:
        positions = np.empty_like(rows)
        for part, start, members in self._split(rows):
            found = part.positions_of(seed, epoch, rows[members] - start)
            assert found is not None
            positions[members] = start + found
        return positions

    def windows_of(self, seed: int, epoch: int, rows: Indices) -> tuple[Indices, Indices] | None:
        windows = np.empty_like(rows)
        for part, start, members in self._split(rows):
            if (found := part.windows_of(seed, epoch, rows[members] - start)) is None:
                return None
            windows[members] = start + found[0]
        return windows, rows

    def _split(self, values: Indices) -> Iterator[tuple[Order, int, Indices]]:
        for number, members in grouped(np.searchsorted(self._starts, values, side="right") - 1):
            yield self._parts[number], int(self._starts[number]), members


def grown(order: Order, size: int, cuts: Sequence[Cut]) -> Order:
    """An epoch of `order` as it was when the data had `size` rows, the last of them from `cuts`."""

    def part(start: int, stop: int) -> Order:
        found = order if (start, stop) == (0, order.size) else order.part(start, stop)
        assert found is not None
        return found

    if not cuts:
        return part(0, size)
    if order.mixes:
        return ShuffledGrowth(part(0, cuts[0].before), cuts)
    return JoinedOrder([part(0, cuts[0].before), *(part(cut.before, cut.after) for cut in cuts)])
