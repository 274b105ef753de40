"""What has been done to the data under a run: rows excluded, and rows appended.

Edits are only ever added, so a count of them, a "revision", names the data as it was at some step.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from seekloader.orders.keys import Indices, derive_key, draw_below, permute, unpermute
from seekloader.orders.order import MAX_FOUND, NativeOrder, PureEpoch, SubsetOrder, among, grouped

MAX_EXCLUDED = MAX_FOUND


@dataclass(frozen=True, eq=False)
class Exclusion:
    rows: Indices
    """Rising, and in no earlier exclusion."""


class Growth(NamedTuple):
    """The data had `size` rows until it grew, with the cursor at (epoch, position)."""

    epoch: int
    position: int
    size: int


Edits = tuple[Exclusion | Growth, ...]


def excluded(edits: Edits) -> Indices:
    """All excluded rows, rising."""
    parts = [edit.rows for edit in edits if isinstance(edit, Exclusion)]
    return np.sort(np.concatenate([np.empty(0, np.int64), *parts]), kind="stable")


def edited(order: NativeOrder, seed: int, epoch: int, edits: Edits, revision: int) -> PureEpoch:
    """An epoch as it was after `revision` of the edits. `order` is over the data of today."""
    if not edits:
        return PureEpoch(order, seed, epoch)
    later = (edit.size for edit in edits[revision:] if isinstance(edit, Growth))
    size = next(later, order.size)
    cuts: list[Cut] = []
    for edit in reversed(edits[:revision]):
        if isinstance(edit, Growth):
            if edit.epoch != epoch or not edit.position:
                break
            cuts.insert(0, Cut(edit.position, edit.size, cuts[0].before if cuts else size))
    return without_rows(grown(order, size, cuts), seed, epoch, excluded(edits[:revision]))


def compacted(edits: Edits, first_epoch: int) -> Edits:
    """As few edits as have the same effect on `first_epoch` and the epochs after it."""
    growths = [edit for edit in edits if isinstance(edit, Growth)]
    over = [n for n, edit in enumerate(growths) if edit.epoch < first_epoch or not edit.position]
    rows = excluded(edits)
    return (*growths[max(over, default=-1) + 1 :], *([Exclusion(rows)] if rows.size else ()))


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


class ShuffledGrowth(NativeOrder):
    """`first` up to the first cut. From each cut on, the unread rows are mixed with the new."""

    def __init__(self, first: NativeOrder, cuts: Sequence[Cut]) -> None:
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


class JoinedOrder(NativeOrder):
    """One order after another, over rows that lie end to end, for orders that group their rows."""

    def __init__(self, parts: Sequence[NativeOrder]) -> None:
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

    def _split(self, values: Indices) -> Iterator[tuple[NativeOrder, int, Indices]]:
        for number, members in grouped(np.searchsorted(self._starts, values, side="right") - 1):
            yield self._parts[number], int(self._starts[number]), members


def grown(order: NativeOrder, size: int, cuts: Sequence[Cut]) -> NativeOrder:
    """An epoch of `order` as it was when the data had `size` rows, the last of them from `cuts`."""

    def part(start: int, stop: int) -> NativeOrder:
        found = order if (start, stop) == (0, order.size) else order.part(start, stop)
        assert found is not None
        return found

    if not cuts:
        return part(0, size)
    if order.mixes:
        return ShuffledGrowth(part(0, cuts[0].before), cuts)
    return JoinedOrder([part(0, cuts[0].before), *(part(cut.before, cut.after) for cut in cuts)])


_MAX_MISSES = 30_000  # draws in a row


class ThinnedOrder(NativeOrder):
    """One epoch of `whole` with the holes closed up, so that dealing needs to know nothing of them.

    A cursor counts the whole order's positions, which no later exclusion shifts. `thinned` and
    `whole_position` translate.
    """

    def __init__(
        self, whole: NativeOrder, seed: int, epoch: int, holes: Indices, rows: Indices
    ) -> None:
        """If `rows` is not empty, `holes` are the starts of the windows that those rows are in."""
        super().__init__(whole.size, whole.length_of(epoch) - len(holes))
        self.batched, self.windowed = whole.batched, whole.windowed
        self._whole, self._seed, self._epoch = whole, seed, epoch
        rising = np.argsort(holes, kind="stable")
        self._holes, self._rows = holes[rising], rows[rising] if rows.size else rows
        # Until a window is looked at, its holes are put at its start. That leaves every position
        # in the right window.
        self._windows, firsts, counts = np.unique(
            self._holes[: rows.size], return_index=True, return_counts=True
        )
        self._holes[: rows.size] += np.arange(rows.size) - np.repeat(firsts, counts)
        self._edges = np.append(firsts, rows.size)
        self._rough = np.ones(len(firsts), dtype=np.bool_)
        self._kept_before = self._holes - np.arange(len(holes))

    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        return self._whole.indices(seed, epoch, self._spread(positions))

    def batch_ends(self, seed: int, epoch: int) -> Indices:
        """A batch is smaller by its holes, and gone if it has nothing else."""
        ends = self._whole.batch_ends(seed, epoch)
        ends = np.unique(ends - np.searchsorted(self._holes, ends))
        return ends[ends > 0]

    def steady_from(self, epoch: int) -> bool:
        return self._whole.each_once

    def thinned(self, position: int) -> int:
        """How many samples are left before a position of the whole order."""
        self._refine(np.array([position]))
        return position - int(np.searchsorted(self._holes, position))

    def whole_position(self, count: int) -> int:
        """The position of the whole order just after `count` of the samples that are left."""
        return int(self._spread(np.array([count - 1]))[0]) + 1 if count else 0

    def _spread(self, positions: Indices) -> Indices:
        if self._windows.size:
            self._refine(positions + np.searchsorted(self._kept_before, positions, side="right"))
        spread: Indices = positions + np.searchsorted(self._kept_before, positions, side="right")
        return spread

    def _refine(self, positions: Indices) -> None:
        """Find where exactly the holes are in the windows of these positions."""
        windows = np.unique(np.searchsorted(self._windows, positions, side="right")) - 1
        windows = windows[windows >= 0]
        for window in windows[self._rough[windows]]:
            first, stop = self._edges[window : window + 2]
            rows = np.unique(self._rows[first:stop])
            found = self._whole.positions_of(self._seed, self._epoch, rows)
            assert found is not None
            # These rows may come in other windows too.
            self._holes[first:stop] = np.sort(found[found >= self._windows[window]])[: stop - first]
            self._kept_before[first:stop] = self._holes[first:stop] - np.arange(first, stop)
            self._rough[window] = False


class RedrawnOrder(NativeOrder):
    """An epoch that is too long to search. Another of its samples stands in for an excluded one."""

    def __init__(self, whole: NativeOrder, epoch: int, rows: Indices) -> None:
        super().__init__(whole.size, whole.length_of(epoch))
        self._whole, self._rows = whole, rows

    def steady_from(self, epoch: int) -> bool:
        return self._whole.steady_from(epoch)

    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        indices = self._whole.indices(seed, epoch, positions)
        bad = np.flatnonzero(among(indices, self._rows))
        attempt = misses = 0
        while bad.size:
            if misses > _MAX_MISSES:
                raise ValueError(
                    "Nearly all that this sampler draws has been excluded, so no other rows can "
                    "be found. Build a sampler over the rows that are left."
                )
            key = derive_key(seed, epoch, "redraw", attempt)
            others = draw_below(positions[bad], self.length, key)
            indices[bad] = self._whole.indices(seed, epoch, others)
            missed = among(indices[bad], self._rows)
            misses = misses + len(bad) if missed.all() else 0
            bad, attempt = bad[missed], attempt + 1
        return indices


def without_rows(order: NativeOrder, seed: int, epoch: int, rows: Indices) -> PureEpoch:
    """An epoch of `order` in which none of the rising `rows` comes."""
    if not isinstance(order, SubsetOrder):  # Its size counts its indices, which may be any.
        rows = rows[: np.searchsorted(rows, order.size)]
    if not rows.size:
        return PureEpoch(order, seed, epoch)
    if (windows := order.windows_of(seed, epoch, rows)) is not None:
        return PureEpoch(ThinnedOrder(order, seed, epoch, *windows), seed, epoch)
    if (holes := order.positions_of(seed, epoch, rows)) is not None:
        return PureEpoch(ThinnedOrder(order, seed, epoch, holes, rows[:0]), seed, epoch)
    return PureEpoch(RedrawnOrder(order, epoch, rows), seed, epoch)
