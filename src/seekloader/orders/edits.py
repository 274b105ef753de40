"""What has been done to the data under a run, rows excluded and appended, and the epochs then.

Edits are only ever added, so a count of them, a "revision", names the data as it was at some step.

A loop may exclude rows at every step, so nothing here may cost by all the rows excluded before.
They are kept in a few sorted arrays, each much longer than the next, and only arrays of about one
length are merged. The positions that they leave empty in an epoch are kept likewise.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seekloader.orders.keys import Indices, derive_key, draw_below
from seekloader.orders.order import MAX_FOUND, NativeOrder, PureEpoch, SubsetOrder, among, grouped
from seekloader.orders.shuffle_chain import Cut, mixed_back, mixed_forth

MAX_EXCLUDED = MAX_FOUND
_MAX_MISSES = 30_000  # draws in a row
_SHORT, _RATIO = 256, 4


@dataclass(frozen=True, eq=False)
class ExcludedRows:
    """A set of rows that is cheap to add to."""

    parts: tuple[Indices, ...] = ()
    """Each is rising and not empty, and they share no row."""

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def hold(self, values: Indices) -> NDArray[np.bool_]:
        found = np.zeros(len(values), np.bool_)
        for part in self.parts:
            found |= among(values, part)
        return found

    def plus(self, rows: Indices) -> "ExcludedRows":
        parts = list(self.parts)
        while parts and _are_alike(parts[-1], rows):
            rows = _merged([parts.pop(), rows])
        return ExcludedRows((*parts, rows))

    def since(self, earlier: "ExcludedRows") -> Indices | None:
        """The rows that `earlier` lacks, rising. None if it has any that this set has not."""
        shared = {*map(id, self.parts)} & {*map(id, earlier.parts)}
        now, then = (
            _merged(part for part in one.parts if id(part) not in shared) for one in (self, earlier)
        )
        added = now[~among(now, then)] if then.size else now
        return added if len(added) + len(then) == len(now) else None


@dataclass(frozen=True, eq=False)
class Exclusion:
    rows: Indices
    """Rising, and in no earlier exclusion."""
    so_far: ExcludedRows | None = None
    """These and the rows of all earlier ones, unless that is yet to be worked out."""


class Growth(NamedTuple):
    """The data had `size` rows until it grew, with the cursor at (epoch, position)."""

    epoch: int
    position: int
    size: int


Edits = tuple[Exclusion | Growth, ...]


def excluded_rows(edits: Edits) -> ExcludedRows:
    last = next((edit for edit in reversed(edits) if isinstance(edit, Exclusion)), None)
    if last is None:
        return ExcludedRows()
    return last.so_far or ExcludedRows(
        (_merged(e.rows for e in edits if isinstance(e, Exclusion)),)
    )


def excluded(edits: Edits) -> Indices:
    """All excluded rows, rising."""
    return _merged(excluded_rows(edits).parts)


def with_edit(edits: Edits, edit: Exclusion | Growth, revision: int) -> Edits:
    """Exclusions after the first `revision` edits may be merged with it."""
    if isinstance(edit, Growth):
        return (*edits, edit)
    rows, so_far = edit.rows, excluded_rows(edits).plus(edit.rows)
    while len(edits) > revision and isinstance(last := edits[-1], Exclusion):
        if not _are_alike(last.rows, rows):
            break
        edits, rows = edits[:-1], _merged([last.rows, rows])
    return (*edits, Exclusion(rows, so_far))


def compacted(edits: Edits, first_epoch: int) -> Edits:
    """A few edits that have the same effect on `first_epoch` and the epochs after it."""
    growths = [edit for edit in edits if isinstance(edit, Growth)]
    over = [n for n, edit in enumerate(growths) if edit.epoch < first_epoch or not edit.position]
    parts = excluded_rows(edits).parts
    exclusions = (Exclusion(part, ExcludedRows(parts[: n + 1])) for n, part in enumerate(parts))
    return (*growths[max(over, default=-1) + 1 :], *exclusions)


def _are_alike(earlier: Indices, later: Indices) -> bool:
    return len(earlier) <= max(_RATIO * len(later), _SHORT)


def _merged(parts: Iterable[Indices]) -> Indices:
    return np.sort(np.concatenate([np.empty(0, np.int64), *parts]), kind="stable")


def count_excluded(edits: Edits) -> int:
    return sum(len(edit.rows) for edit in edits if isinstance(edit, Exclusion))


def revisions_with(count: int, edits: Edits) -> list[int]:
    """Those at which `count` rows were excluded."""
    counts = accumulate((len(e.rows) if isinstance(e, Exclusion) else 0 for e in edits), initial=0)
    return [revision for revision, so_far in enumerate(counts) if so_far == count]


class Version(NamedTuple):
    """What edits had made of an epoch. Unlike a revision, it holds when edits are merged."""

    size: int
    cuts: tuple[Cut, ...]
    excluded: int


def version_of(size: int, epoch: int, edits: Edits, revision: int) -> Version:
    """The data has `size` rows today."""
    size = next((edit.size for edit in edits[revision:] if isinstance(edit, Growth)), size)
    cuts: list[Cut] = []
    for edit in reversed([edit for edit in edits[:revision] if isinstance(edit, Growth)]):
        if edit.epoch != epoch or not edit.position:
            break
        cuts.insert(0, Cut(edit.position, edit.size, cuts[0].before if cuts else size))
    return Version(size, tuple(cuts), count_excluded(edits[:revision]))


def revision_of(version: Version, size: int, epoch: int, edits: Edits) -> int | None:
    """Undo `version_of`, if `edits` still tell that version apart."""
    revisions = revisions_with(version.excluded, edits)
    return next((one for one in revisions if version_of(size, epoch, edits, one) == version), None)


def edited(
    order: NativeOrder,
    seed: int,
    epoch: int,
    edits: Edits,
    revision: int,
    at_hand: Iterable[PureEpoch] = (),
) -> PureEpoch:
    """An epoch as it was after `revision` of the edits. `order` is over the data of today.

    If the same epoch with fewer rows excluded is `at_hand`, only the further rows are looked for.
    """
    if not edits:
        return PureEpoch(order, seed, epoch)
    size, cuts, _ = version_of(order.size, epoch, edits, revision)
    origin, rows = (order, seed, epoch, size, cuts), excluded_rows(edits[:revision])
    for known in at_hand:
        if isinstance(known, _EpochWithout) and known.origin == origin:
            added = rows.since(known.rows)
            if added is not None and (found := _without_more(known, added, rows)) is not None:
                return _EpochWithout(found, origin, rows)
    return _EpochWithout(_without(_grown(order, size, cuts), seed, epoch, rows), origin, rows)


# Excluded rows.

_Origin = tuple[NativeOrder, int, int, int, tuple[Cut, ...]]
"""An order, the seed and the epoch, and how many rows the data had then, and since when."""


class _EpochWithout(PureEpoch):
    """It tells what it was made of, so that a further exclusion can go on from it."""

    def __init__(self, order: NativeOrder, origin: _Origin, rows: ExcludedRows) -> None:
        _, seed, epoch, _, _ = origin
        super().__init__(order, seed, epoch)
        self.origin, self.rows = origin, rows


def origin_of(epoch: PureEpoch) -> tuple[NativeOrder, Version]:
    """What `edited` has made it of."""
    if not isinstance(epoch, _EpochWithout):
        return epoch.order, Version(epoch.order.size, (), 0)
    order, _, _, size, cuts = epoch.origin
    return order, Version(size, cuts, len(epoch.rows))


def thinned_range(epoch: PureEpoch, positions: range, later: PureEpoch) -> range | None:
    """What is left of these positions, if `later` is the same epoch with more rows taken out."""
    (order, version), then, now = origin_of(epoch), epoch.order, later.order
    origin = order, epoch.seed, epoch.epoch, version.size, version.cuts
    if not (isinstance(later, _EpochWithout) and later.origin == origin):
        return None
    if isinstance(then, RedrawnOrder) or not isinstance(now, ThinnedOrder):
        return None
    edges = [positions.start, positions.stop]
    whole = map(then.whole_position, edges) if isinstance(then, ThinnedOrder) else edges
    return range(*map(now.thinned, whole))


def _without(order: NativeOrder, seed: int, epoch: int, gone: ExcludedRows) -> NativeOrder:
    """One epoch of `order`, in which none of these rows comes."""
    if not (rows := _rows_of(order, _merged(gone.parts))).size:
        return order
    if (windows := order.windows_of(seed, epoch, rows)) is not None:
        gaps: _Gaps = _GapsInWindows(order, seed, epoch, *windows)
    elif (positions := order.positions_of(seed, epoch, rows)) is not None:
        gaps = _Gaps(np.sort(positions))
    else:
        return RedrawnOrder(order, epoch, gone)
    return ThinnedOrder(order, epoch, [gaps], order.places_to_try(seed, epoch, rows))


def _without_more(known: PureEpoch, added: Indices, gone: ExcludedRows) -> NativeOrder | None:
    """What `_without` would give for all that are `gone`, or None if only that can tell."""
    order, seed, epoch = known.order, known.seed, known.epoch
    if isinstance(order, RedrawnOrder):
        return RedrawnOrder(order.whole, epoch, gone)
    if not isinstance(order, ThinnedOrder):
        return None
    if not (rows := _rows_of(order.whole, added)).size:
        return order
    tried = order.tried + order.whole.places_to_try(seed, epoch, rows)
    if tried > MAX_FOUND or (positions := order.whole.positions_of(seed, epoch, rows)) is None:
        return None
    positions, layers = order.closed_up(np.sort(positions)), list(order.layers)
    while layers and type(below := layers[-1]) is _Gaps and _are_alike(below.positions, positions):
        positions = _merged([layers.pop().positions, below.spread(positions)])
    return ThinnedOrder(order.whole, epoch, [*layers, _Gaps(positions)], tried)


def _rows_of(order: NativeOrder, rows: Indices) -> Indices:
    """A subset's size counts its indices, which may be any."""
    return rows if isinstance(order, SubsetOrder) else rows[: np.searchsorted(rows, order.size)]


class _Gaps:
    """Rising positions that are taken out of a sequence, which closes up behind them."""

    def __init__(self, positions: Indices) -> None:
        self.positions = positions
        self._kept_before = positions - np.arange(len(positions))

    def closed_up(self, positions: Indices) -> Indices:
        return positions - np.searchsorted(self.positions, positions)

    def spread(self, positions: Indices) -> Indices:
        """Undo `closed_up`."""
        return positions + np.searchsorted(self._kept_before, positions, side="right")


class _GapsInWindows(_Gaps):
    """Until a window is looked at, its gaps are put at its start.

    That leaves every position in the right window.
    """

    def __init__(
        self, whole: NativeOrder, seed: int, epoch: int, windows: Indices, rows: Indices
    ) -> None:
        """Each of `rows` comes in the window that starts at its entry of `windows`."""
        self._whole, self._seed, self._epoch = whole, seed, epoch
        rising = np.argsort(windows, kind="stable")
        starts, self._rows = windows[rising], rows[rising]
        self._windows, firsts, counts = np.unique(starts, return_index=True, return_counts=True)
        self._edges = np.append(firsts, len(rows))
        self._rough = np.ones(len(firsts), dtype=np.bool_)
        super().__init__(starts + np.arange(len(rows)) - np.repeat(firsts, counts))

    def closed_up(self, positions: Indices) -> Indices:
        self._refine(positions)
        return super().closed_up(positions)

    def spread(self, positions: Indices) -> Indices:
        self._refine(super().spread(positions))
        return super().spread(positions)

    def _refine(self, positions: Indices) -> None:
        """Find where exactly the gaps are in the windows of these positions."""
        windows = np.unique(np.searchsorted(self._windows, positions, side="right")) - 1
        windows = windows[windows >= 0]
        for window in windows[self._rough[windows]]:
            first, stop = self._edges[window : window + 2]
            rows = np.unique(self._rows[first:stop])
            found = self._whole.positions_of(self._seed, self._epoch, rows)
            assert found is not None
            # These rows may come in other windows too.
            found = np.sort(found[found >= self._windows[window]])[: stop - first]
            self.positions[first:stop] = found
            self._kept_before[first:stop] = found - np.arange(first, stop)
            self._rough[window] = False


class ThinnedOrder(NativeOrder):
    """One epoch of `whole` with the gaps closed up, so that dealing needs to know nothing of them.

    A cursor counts the whole order's positions, which no later exclusion shifts. `thinned` and
    `whole_position` translate.
    """

    def __init__(self, whole: NativeOrder, epoch: int, layers: Sequence[_Gaps], tried: int) -> None:
        """Each of `layers` is in the positions that those before it leave."""
        gaps = sum(len(layer.positions) for layer in layers)
        super().__init__(whole.size, whole.length_of(epoch) - gaps)
        self.batched, self.windowed = whole.batched, whole.windowed
        self.whole, self.layers = whole, layers
        self.tried = tried
        """See `places_to_try`."""

    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        return self.whole.indices(seed, epoch, self._spread(positions))

    def batch_ends(self, seed: int, epoch: int) -> Indices:
        """A batch is smaller by its gaps, and gone if it has nothing else."""
        ends = np.unique(self.closed_up(self.whole.batch_ends(seed, epoch)))
        return ends[ends > 0]

    def steady_from(self, epoch: int) -> bool:
        return self.whole.each_once

    def thinned(self, position: int) -> int:
        """How many samples are left before a position of the whole order."""
        return int(self.closed_up(np.array([position]))[0])

    def whole_position(self, count: int) -> int:
        """The position of the whole order just after `count` of the samples that are left."""
        return int(self._spread(np.array([count - 1]))[0]) + 1 if count else 0

    def closed_up(self, positions: Indices) -> Indices:
        for layer in self.layers:
            positions = layer.closed_up(positions)
        return positions

    def _spread(self, positions: Indices) -> Indices:
        for layer in reversed(self.layers):
            positions = layer.spread(positions)
        return positions


class RedrawnOrder(NativeOrder):
    """An epoch that is too long to search. Another of its samples stands in for an excluded one."""

    def __init__(self, whole: NativeOrder, epoch: int, rows: ExcludedRows) -> None:
        super().__init__(whole.size, whole.length_of(epoch))
        self.whole, self._rows = whole, rows

    def steady_from(self, epoch: int) -> bool:
        return self.whole.steady_from(epoch)

    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        indices = self.whole.indices(seed, epoch, positions)
        bad = np.flatnonzero(self._rows.hold(indices))
        attempt = misses = 0
        while bad.size:
            if misses > _MAX_MISSES:
                raise ValueError(
                    "Nearly all that this sampler draws has been excluded, so no other rows can "
                    "be found. Build a sampler over the rows that are left."
                )
            key = derive_key(seed, epoch, "redraw", attempt)
            others = draw_below(positions[bad], self.length, key)
            indices[bad] = self.whole.indices(seed, epoch, others)
            missed = self._rows.hold(indices[bad])
            misses = misses + len(bad) if missed.all() else 0
            bad, attempt = bad[missed], attempt + 1
        return indices


# Appended rows.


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


def _grown(order: NativeOrder, size: int, cuts: Sequence[Cut]) -> NativeOrder:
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
