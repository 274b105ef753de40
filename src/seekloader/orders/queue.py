"""The samples from a cursor to its epoch's end: first the backlog, then the rows that are left.

Dealing sees one plain sequence. The backlog stands just before the cursor, at positions that may be
negative, and the holes of excluded rows are closed up.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from seekloader.orders.dealing import (
    Layout,
    RankSlice,
    Step,
    count_steps,
    deal,
    next_step,
    steps_left,
)
from seekloader.orders.epochs import Epoch, PureEpoch
from seekloader.orders.holes import ThinnedOrder
from seekloader.orders.keys import Indices
from seekloader.orders.order import among


class Backlog(NamedTuple):
    """Rows that an earlier run was handed and did not commit. They come before all others.

    They are kept as indices and not as positions, so that nothing that happens to the order later
    can change them.
    """

    rows: tuple[Any, ...] = ()
    sizes: tuple[int, ...] = ()
    """The sizes of their batches, if the sampler makes its own."""

    def after(self, count: int) -> "Backlog":
        if not count:
            return self
        left = (
            min(size, end - count)
            for size, end in zip(self.sizes, accumulate(self.sizes), strict=True)
        )
        return Backlog(self.rows[count:], tuple(size for size in left if size > 0))

    def without(self, excluded: Indices) -> "Backlog":
        if not (self.rows and excluded.size):
            return self
        rows = np.array(self.rows, dtype=np.int64)
        kept = ~among(rows, excluded)
        starts = [0, *accumulate(self.sizes)][:-1]
        sizes = np.add.reduceat(kept, starts, dtype=np.int64).tolist() if starts else []
        return Backlog(tuple(rows[kept].tolist()), tuple(filter(None, sizes)))


NO_BACKLOG = Backlog()


class SampleQueue:
    """It is an `Epoch` itself, for the steps that have a part of the backlog."""

    length = None

    def __init__(self, epoch: Epoch, position: int, backlog: Backlog = NO_BACKLOG) -> None:
        self.epoch, self.backlog, self._position = epoch, backlog, position
        order = epoch.order if isinstance(epoch, PureEpoch) else None
        self._thinned = order if isinstance(order, ThinnedOrder) else None
        self._joint = self._thinned.thinned(position) if self._thinned else position
        self.start = self._joint - len(backlog.rows)
        self._ends = [self.start + end for end in accumulate(backlog.sizes)]

    def reach(self, position: int) -> int:
        return position if position <= self._joint else max(self.epoch.reach(position), self._joint)

    def batch_ends(self, position: int, count: int) -> Sequence[int]:
        first = bisect_right(self._ends, position)
        ends = self._ends[first : first + count]
        if len(ends) < count:
            ends += self.epoch.batch_ends(max(position, self._joint), count - len(ends))
        return ends

    def take(self, positions: range) -> list[Any]:
        count = len(range(positions.start, min(positions.stop, self._joint), positions.step))
        rows = [self.backlog.rows[position - self.start] for position in positions[:count]]
        return rows + self.epoch.take(positions[count:]) if positions[count:] else rows

    def steps(self, layout: Layout, rank: int) -> Iterator[tuple[Step, RankSlice | None]]:
        """Each step as it moves the cursor, with this rank's part of it."""
        at, plain = self.start, not (self._thinned or self.backlog.rows)
        while step := next_step(rows := self.epoch if plain else self.epoch_at(at), at, layout):
            yield step if plain else self.as_move(step), deal(rows, step, layout, rank)
            if step.last:
                return
            at = step.stop

    def step(self, layout: Layout, ahead: int = 0) -> Step | None:
        """The step that follows `ahead` others, in the positions that `take` takes."""
        at = self.start
        if layout.batch_size:
            at += ahead * layout.batch_size * layout.world_size
        elif ahead:
            ends = self.batch_ends(at, ahead * layout.world_size)
            at = ends[-1] if ends else at
        return next_step(self.epoch_at(at), at, layout)

    def rank_slices(self, step: Step, layout: Layout) -> list[list[Any]]:
        """Every rank's rows of one of `step`'s steps, without padding."""
        rows = self.take(range(step.start, step.stop))
        # As a backlog, the rows are looked up once for all ranks.
        listed = SampleQueue(self.epoch, 0, Backlog(tuple(rows)))
        within = Step(listed.start, 0, True, [end - step.stop for end in step.ends])
        rank_slices = (deal(listed, within, layout, rank) for rank in range(layout.world_size))
        return [
            rank_slice.indices[: len(rank_slice.indices) - rank_slice.padding] if rank_slice else []
            for rank_slice in rank_slices
        ]

    def count(self, layout: Layout, rank: int = 0) -> int:
        """The steps that `rank` takes. The epoch must be a pure one."""
        assert isinstance(self.epoch, PureEpoch)
        if layout.batch_size:
            return steps_left(self.epoch, self.start, layout, rank)
        batches = steps_left(self.epoch, self._joint, Layout(0, split="whole"))
        return count_steps(len(self._ends) + batches, layout, rank)

    def as_move(self, step: Step) -> Step:
        """A step in the cursor's terms: positions of the whole order, and rows of the backlog."""
        if self._thinned is None and step.start >= self._joint:
            return step
        taken = min(step.stop, self._joint) - min(step.start, self._joint)
        start, stop = self.cursor(step.start), self.cursor(step.stop)
        return Step(start, stop, step.last, step.ends, taken, taken + stop - start - step.size)

    def cursor(self, at: int) -> int:
        """The cursor's position once everything before `at` has been taken."""
        if at <= self._joint:
            return self._position
        return self._thinned.whole_position(at) if self._thinned else at

    def epoch_at(self, at: int) -> Epoch:
        """What to deal a step from. Padding depends on it, and must be the same after a resume."""
        return self if at < self._joint else self.epoch
