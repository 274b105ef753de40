"""An epoch without its excluded rows. The positions that held them are its holes."""

import numpy as np

from seekloader.orders.epochs import PureEpoch
from seekloader.orders.keys import Indices, derive_key, draw_below
from seekloader.orders.order import Order, SubsetOrder, among

_MAX_MISSES = 30_000  # draws in a row


class ThinnedOrder(Order):
    """One epoch of `whole` with the holes closed up, so that dealing needs to know nothing of them.

    A cursor counts the whole order's positions, which no later exclusion shifts. `thinned` and
    `whole_position` translate.
    """

    def __init__(self, whole: Order, seed: int, epoch: int, holes: Indices, rows: Indices) -> None:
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


class RedrawnOrder(Order):
    """An epoch that is too long to search. Another of its samples stands in for an excluded one."""

    def __init__(self, whole: Order, epoch: int, rows: Indices) -> None:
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


def without_rows(order: Order, seed: int, epoch: int, rows: Indices) -> PureEpoch:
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
