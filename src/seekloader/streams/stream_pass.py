"""A stream's steps: take each batch, and learn whether it is the last, here and on other ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from seekloader.objects.values import copy_of
from seekloader.orders.dealing import Layout, Step
from seekloader.sources.source import Offer
from seekloader.state.history import Place
from seekloader.state.ledger import BatchInfo, Ledger
from seekloader.streams.checks import Checks
from seekloader.streams.ending import EndAgreement
from seekloader.streams.state import ReaderState, StreamState, position_of
from seekloader.streams.traits import Sharing
from seekloader.streams.turns import RoundRobin
from seekloader.workers.reader import Result

_LONGEST_RUN_OUT = 256


class Trails(NamedTuple):
    """A stream's readers in the ledger."""

    latest: StreamState | None = None
    before_peek: StreamState | None = None
    step: int = 0
    """The run's step at `before_peek`."""

    def at(self, place: Place) -> StreamState | None:
        """The one that counts when the run stands at `place`."""
        return self.before_peek if self.before_peek and place.step <= self.step else self.latest


class Padding(NamedTuple):
    """How a rank whose stream has run out keeps up."""

    rows: Callable[[int], Iterator[tuple[Any, range]]]
    """Its rows over and over, in batches of a given size."""
    warn: Callable[[], None]


class Steps:
    """The steps from the cursor to the epoch's end."""

    def __init__(
        self,
        ledger: Ledger,
        setup: Sharing,
        turns: RoundRobin,
        ending: EndAgreement | None,
        checks: Checks,
        again: Padding,
        remembers: Callable[[Sequence[ReaderState]], bool],
    ) -> None:
        """`remembers` tells whether a dataset that outlives the pass stands in the middle of it."""
        self._ledger, self._setup, self._turns = ledger, setup, turns
        self._ending, self._checks = ending, checks
        self._epoch = ledger.progress.cursor.epoch
        self._filler: tuple[Any, range] | None = None  # to pad with, once this stream has ended
        self._again, self._remembers = again, remembers
        self._pads = ending is not None and ending.rule == "longest"
        self._padding: Iterator[tuple[Any, range]] | None = None

    def __iter__(self) -> Iterator[Offer]:
        ledger, turns, ending, checks = self._ledger, self._turns, self._ending, self._checks
        layout, shape, stride = self._setup.layout, self._setup.shape, self._setup.stride
        start, count = self._reach_cursor(), 0
        while True:
            progress, trails = ledger.progress, ledger.entry.readers
            result = turns.take()
            more = result is not None and turns.more()
            if result is not None and (
                result.note.warnings or result.state.mark.batches == 1 or result.note.census
            ):
                checks.inspect(result, turns.marks)
            happens, last = result is not None, not more
            if ending is not None:
                can_step = happens or (self._pads and any(mark.batches for mark in turns.marks))
                step_in_epoch = progress.cursor.position // stride
                happens, last = ending.agree(step_in_epoch, happens, more, can_step)
            if not happens:
                ledger.roll_over(Trails(self._next_epoch()))
                return
            holder, positions, padding = self._batch(result, self._pads and not (more or last))
            if shape.streams > 1:
                start, stop = progress.cursor.position, progress.cursor.position + stride
            else:
                stop = position_of(turns.marks, shape)
            # Before padding, the marks stay before this batch, so that a resume reads it again.
            trail = StreamState(self._epoch, shape, tuple(turns.marks)) if more else trails.latest
            trail = self._next_epoch() if last else trail
            trails = Trails(trail) if count else trails._replace(latest=trail)
            positions = _in_epoch(positions, start, layout, self._setup)
            span, number = Step(start, stop, last), progress.cursor.step
            step = BatchInfo(self._epoch, number, positions, padding, positions, span, layout, last)
            yield Offer(holder, step, trails)
            start, count = stop, count + 1

    def _reach_cursor(self) -> int:
        """Take what the readers send of the batches before the cursor, and say how far."""
        turns, shape, passed = self._turns, self._setup.shape, None
        position = self._ledger.progress.cursor.position
        while position_of(turns.marks, shape) < position and (result := turns.take()):
            self._checks.inspect(result, ())
            if passed is None or result.state.mark.batches >= passed.state.mark.batches:
                passed = result
        if self._pads and passed is not None and not turns.more():
            self._filler = passed.holder[0], passed.note.positions
        return position_of(turns.marks, shape)

    def _batch(self, result: Result | None, keep: bool) -> tuple[list[Any], range, int]:
        """A tray, its rows' places in their chunk, and how many of them are padding."""
        if result is None:
            batch, positions = self._pad() or copy_of(self._filler)
            return [batch], positions, len(positions)
        if keep:
            self._filler = copy_of(result.holder[0]), result.note.positions
        return result.holder, result.note.positions, result.note.padding

    def _pad(self) -> tuple[Any, range] | None:
        """After one step with the last batch, padding goes through the rank's rows in turn."""
        step, filler = self._ledger.progress.cursor.position // self._setup.stride, self._filler
        earlier = step - sum(mark.batches for mark in self._turns.marks)
        if filler is not None and not earlier:
            return None
        if self._padding is None:
            self._again.warn()
            # An error may have ended the stream, which then has no last batch at hand.
            size = len(filler[1]) if filler else self._setup.layout.batch_size
            self._padding = islice(self._again.rows(size), max(earlier - 1, 0), None)
        return next(self._padding, None)

    def _next_epoch(self) -> StreamState:
        turns = self._turns
        if self._remembers(turns.marks):
            # Another rank ended first. This dataset, too, may do something at the end of a pass.
            with suppress(Exception):
                for _ in range(_LONGEST_RUN_OUT):
                    if turns.take() is None:
                        break
        trail = StreamState(self._epoch, self._setup.shape, tuple(turns.marks))
        return trail.followed_by(self._epoch + 1)


def _in_epoch(positions: range, start: int, layout: Layout, setup: Sharing) -> range:
    """Where a batch's rows stand in the epoch, as if the ranks' streams had been dealt from one."""
    first, stride, streams = positions.start, positions.step, setup.shape.streams
    if streams > 1:
        blocks = layout.split == "block"
        first = setup.topology.rank * (layout.batch_size if blocks else 1)
        stride = 1 if blocks else streams
    return range(start + first, start + first + len(positions) * stride, stride)
