"""Dealing: which samples of an epoch make the next step, and which rank gets which.

The samplers, the loader, the adapters and all look-ups call these functions; nothing else splits
an order.
"""

import copy
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from seekloader.orders.backlog import Backlog, EpochRows, Part
from seekloader.orders.edits import ThinnedOrder
from seekloader.orders.order import PureEpoch, SequentialOrder

MAX_RANKS = 2**24
MAX_BATCH_ROWS = 2**26
"""The most rows that one rank's batch may really have."""

Tail = Literal["pad", "exact", "trim", "alone"]
Split = Literal["stride", "block", "whole"]
_PADDED = ("pad", "alone")


class Epoch(Protocol):
    """A sequence of samples whose end may be unknown until it is reached."""

    @property
    def length(self) -> int | None:
        """The number of samples, if any of them can be looked up at any time."""

    def reach(self, position: int) -> int:
        """Return `position`, or the epoch's length if that is less."""

    def batch_ends(self, position: int, count: int) -> Sequence[int]:
        """Where the next `count` of the order's own batches end, or as many as are left."""

    def take(self, positions: range) -> list[Any]:
        """The samples at `positions`, all of which have been reached."""


class Layout(NamedTuple):
    """How an order is cut into steps."""

    batch_size: int
    """Samples for each rank in a step. 0 if the order makes its own batches."""
    world_size: int = 1
    tail: Tail = "pad"
    """What becomes of an end that the ranks cannot share equally: it is filled with repeats, left
    uneven, or cut off (as torch's `DistributedSampler(drop_last=True)` does). "alone" pads too, in
    a step of its own, so that no batch mixes real rows and repeats."""
    drop_last: bool = False
    """Whether a step that is still incomplete after that is dropped."""
    split: Split = "stride"
    """Rank r takes every `world_size`-th sample from r on, the r-th equal block of the step, or
    the r-th whole batch."""


class Step(NamedTuple):
    """The positions `start` to `stop` of an epoch, which all ranks together train on."""

    start: int
    stop: int
    last: bool
    ends: Sequence[int] = ()
    """Where each batch ends, if batches are dealt whole."""
    backlog: int = 0
    """How many rows of the backlog come before those positions."""
    excluded: int = 0
    """How many of those positions hold an excluded row."""

    @property
    def size(self) -> int:
        """Its samples, without padding."""
        return self.backlog + self.stop - self.start - self.excluded


class RankSlice(NamedTuple):
    """One rank's part of a step."""

    indices: list[Any]
    positions: range
    """Where each sample stands in the epoch. Padding stands past the epoch's end."""
    padding: int


class Steerable:
    """An epoch that the loop may change as it goes. Reading ahead would delay the change."""

    def goes_on(self, position: int, layout: Layout) -> bool:
        """Whether it is known, without reading on, that a step starts at `position`."""
        raise NotImplementedError


def next_step(epoch: Epoch, position: int, layout: Layout) -> Step | None:
    """The step that starts at `position`, or None if the epoch has no more."""
    if layout.split == "whole":
        ends = _whole_batches(epoch, position, layout)
        if not ends:
            return None
        more = _goes_on(epoch, ends[-1], layout) or bool(_whole_batches(epoch, ends[-1], layout))
        return Step(position, ends[-1], not more, ends)
    stop = _stop(epoch, position, layout)
    if stop == position:
        return None
    more = _goes_on(epoch, stop, layout) or _stop(epoch, stop, layout) != stop
    return Step(position, stop, not more)


def _goes_on(epoch: Epoch, position: int, layout: Layout) -> bool:
    return isinstance(epoch, Steerable) and epoch.goes_on(position, layout)


def _stop(epoch: Epoch, position: int, layout: Layout) -> int:
    full = position + layout.batch_size * layout.world_size
    stop = epoch.reach(full)
    if stop == full:
        return stop
    left = max(stop - position, 0)
    apart = layout.tail == "alone" and (left > layout.world_size or layout.drop_last)
    if layout.tail == "trim" or apart:
        left -= left % layout.world_size
    padding = -left % layout.world_size if layout.tail == "pad" else 0
    if layout.drop_last and position + left + padding < full:
        return position
    return position + left


def _whole_batches(epoch: Epoch, position: int, layout: Layout) -> Sequence[int]:
    size, ranks = layout.batch_size, layout.world_size
    if not size:
        ends = epoch.batch_ends(position, ranks)
        return () if layout.drop_last and len(ends) < ranks else ends
    stop = epoch.reach(position + size * ranks)
    if stop <= position or (layout.drop_last and stop < position + size * ranks):
        return ()
    ends = range(position + size, stop + 1, size)  # A list would cost by the number of ranks.
    return [*ends, stop] if (stop - position) % size else ends


def deal(epoch: Epoch, step: Step, layout: Layout, rank: int) -> RankSlice | None:
    """This rank's part of `step`. None if it has none, which only `tail="exact"` allows."""
    if layout.split == "whole":
        return _deal_whole(epoch, step, layout, rank)
    start, stop, ranks = step.start, step.stop, layout.world_size
    padded = stop + (start - stop) % ranks if layout.tail in _PADDED else stop
    if layout.split == "stride":
        positions = range(start + rank, padded, ranks)
    else:
        each, more = divmod(padded - start, ranks)
        first = start + rank * each + min(rank, more)
        positions = range(first, first + each + (rank < more))
    if not positions:
        return None
    if padded == stop:
        return RankSlice(epoch.take(positions), positions, 0)
    indices = epoch.take(range(positions.start, min(positions.stop, stop), positions.step))
    repeats = positions[len(indices) :]
    # Repeats come from the epoch's start, as in torch, or else from the one step still at hand.
    source = range(start, stop) if epoch.length is None else range(epoch.length)
    for position in repeats:
        repeated = source[(position - stop) % len(source)]
        indices += epoch.take(range(repeated, repeated + 1))
    return RankSlice(indices, positions, len(repeats))


def _deal_whole(epoch: Epoch, step: Step, layout: Layout, rank: int) -> RankSlice | None:
    repeat, batch = divmod(rank, len(step.ends))
    if repeat and layout.tail not in _PADDED:
        return None
    first, end = step.ends[batch - 1] if batch else step.start, step.ends[batch]
    shift = repeat * (step.stop - step.start)
    indices = epoch.take(range(first, end))
    return RankSlice(indices, range(first + shift, end + shift), len(indices) if repeat else 0)


def count_steps(left: int, layout: Layout, rank: int = 0) -> int:
    """How many steps `rank` takes over `left` samples, or batches if the order makes its own.

    Rank 0 takes part in every step.
    """
    size, ranks = layout.batch_size or 1, layout.world_size
    if layout.split == "whole":
        left, size = left // size if layout.drop_last else -(-left // size), 1
    elif layout.tail == "alone":
        shared = count_steps(left, layout._replace(tail="trim"), rank)
        return shared + bool(left % ranks and not layout.drop_last)
    elif layout.tail == "pad":
        left += -left % ranks
    elif layout.tail == "trim":
        left -= left % ranks
    full, rest = divmod(left, size * ranks)
    if layout.drop_last or not rest:
        return full
    return full + (layout.tail in _PADDED or rank < rest)


def steps_left(epoch: PureEpoch, position: int, layout: Layout, rank: int = 0) -> int:
    """How many steps `rank` takes from `position` to the epoch's end."""
    if layout.batch_size:
        return count_steps(max(epoch.length - position, 0), layout, rank)
    done = int(np.searchsorted(epoch.ends, position, side="right"))
    return count_steps(len(epoch.ends) - done, layout, rank)


NO_BACKLOG = Backlog()
_NO_EPOCH = PureEpoch(SequentialOrder(0), 0, 0)


class SampleQueue:
    """The samples from a cursor to its epoch's end: first the backlog, then the rows that are left.

    Dealing sees one plain sequence: it is an `Epoch` itself. The backlog stands just before the
    cursor, at positions that may be negative, and the gaps of excluded rows are closed up.
    """

    length = None

    def __init__(self, epoch: Epoch, position: int, backlog: Backlog = NO_BACKLOG) -> None:
        self.epoch, self.backlog, self._position = epoch, backlog, position
        order = epoch.order if isinstance(epoch, PureEpoch) else None
        self._thinned = order if isinstance(order, ThinnedOrder) else None
        self._joint = self._thinned.thinned(position) if self._thinned else position
        self.start = self._joint - backlog.size

    def reach(self, position: int) -> int:
        return position if position <= self._joint else max(self.epoch.reach(position), self._joint)

    def batch_ends(self, position: int, count: int) -> Sequence[int]:
        if position >= self._joint:
            return self.epoch.batch_ends(position, count)
        first = int(np.searchsorted(self.backlog.ends, position - self.start, side="right"))
        ends = array("q", (self.start + self.backlog.ends[first : first + count]).tobytes())
        if len(ends) < count:
            ends.extend(self.epoch.batch_ends(self._joint, count - len(ends)))
        return ends

    def take(self, positions: range) -> list[Any]:
        stop = min(positions.stop, self._joint)
        rows = self.backlog.take(
            range(positions.start - self.start, stop - self.start, positions.step)
        )
        return rows + self.epoch.take(rest) if (rest := positions[len(rows) :]) else rows

    def rows_of(self, step: Step) -> Backlog:
        """A step's rows, none of which is looked up. The epoch must be a pure one."""
        assert isinstance(self.epoch, PureEpoch)
        fresh = Part(EpochRows.of(self.epoch), range(max(step.start, self._joint), step.stop))
        return self.backlog.cut(step.start - self.start, step.stop - self.start) + Backlog([fresh])

    def steps(self, layout: Layout, rank: int) -> Iterator[tuple[Step, RankSlice | None]]:
        """Each step as it moves the cursor, with this rank's part of it."""
        at, plain = self.start, not (self._thinned or self.backlog.size)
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

    def real_rows(self, step: Step, layout: Layout, rank: int) -> list[Any]:
        """A rank's rows of one of `step`'s steps, without padding."""
        own = deal(self, step, layout, rank)
        return own.indices[: len(own.indices) - own.padding] if own else []

    def holding(self, step: Step) -> tuple["SampleQueue", Step]:
        """A queue that holds the rows of `step` itself, and the step in that queue's positions."""
        rows = self.take(range(step.start, step.stop))
        queue = SampleQueue(_NO_EPOCH, 0, Backlog.of(rows))
        return queue, Step(queue.start, 0, True, [end - step.stop for end in step.ends])

    def aside(self) -> "SampleQueue":
        """The same queue, for a look that leaves alone what the epoch has computed ahead."""
        queue = copy.copy(self)
        queue.epoch = copy.copy(self.epoch)
        return queue

    def count(self, layout: Layout, rank: int = 0) -> int:
        """The steps that `rank` takes. The epoch must be a pure one."""
        assert isinstance(self.epoch, PureEpoch)
        if layout.batch_size:
            return steps_left(self.epoch, self.start, layout, rank)
        batches = steps_left(self.epoch, self._joint, Layout(0, split="whole"))
        return count_steps(len(self.backlog.ends) + batches, layout, rank)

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


def rank_slices(rows: Backlog, layout: Layout) -> list[list[Any]]:
    """Each rank's rows, without padding, of a step that had these."""
    queue = SampleQueue(_NO_EPOCH, 0, Backlog.of(rows.rows, rows.sizes))
    step = queue.step(layout._replace(drop_last=False))
    if step is None or step.size != rows.size:
        raise ValueError("Its rows do not make one step.")
    return [queue.real_rows(step, layout, rank) for rank in range(layout.world_size)]
