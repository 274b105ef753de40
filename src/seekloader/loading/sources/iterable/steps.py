"""A stream's steps: take each batch, and learn whether it is the last, here and on other ranks."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from seekloader.core.dealing import Layout, Step
from seekloader.core.ledger import Entry, Ledger
from seekloader.loading.executors.reader import Result
from seekloader.loading.ranks.ending import Ending
from seekloader.loading.sources.iterable.checks import Checks
from seekloader.loading.sources.iterable.kinds import Setup
from seekloader.loading.sources.iterable.marks import Trail, position_of
from seekloader.loading.sources.iterable.turns import Turns
from seekloader.loading.sources.source import Handout, Offer
from seekloader.loading.values import copy_of

_LONGEST_RUN_OUT = 256


class Trails(NamedTuple):
    """A stream's readers in the ledger."""

    latest: Trail | None = None
    before_peek: Trail | None = None


class Steps:
    """The steps from the cursor to the epoch's end."""

    def __init__(
        self,
        ledger: Ledger,
        setup: Setup,
        turns: Turns,
        ending: Ending | None,
        checks: Checks,
        again: Callable[[int], Iterator[tuple[Any, range]]],
    ) -> None:
        self._ledger, self._setup, self._turns = ledger, setup, turns
        self._ending, self._checks = ending, checks
        self._epoch = ledger.progress.cursor.epoch
        self._filler: tuple[Any, range] | None = None  # to pad with, once this stream has ended
        self._again = again
        self._padding: Iterator[tuple[Any, range]] | None = None

    def __iter__(self) -> Iterator[Offer]:
        ledger, turns, ending, checks = self._ledger, self._turns, self._ending, self._checks
        layout, shape, stride = self._setup.layout, self._setup.shape, self._setup.stride
        start, count = self._reach_cursor(), 0
        while True:
            progress, trails, latest = ledger.entry
            result = turns.take()
            more = result is not None and turns.more()
            if result is not None and (result.note.warnings or result.state.mark.batches == 1):
                checks.inspect(result, turns.marks)
            if count == 1:
                checks.compare_ranks(ending, turns.marks[0], self._epoch)
            happens, last = result is not None, not more
            if ending is not None:
                happens, last = self._agree(ending, happens, more, first=not count)
            if not happens:
                trails = trails._replace(latest=self._next_epoch())
                ledger.entry = Entry(ledger.progress.rolled_over(), trails, latest)
                return
            tray, positions, padding = self._batch(result, keep=not (more or last))
            if shape.streams > 1:
                start, stop = progress.cursor.position, progress.cursor.position + stride
            else:
                stop = position_of(turns.marks, shape)
            # Before padding, the marks stay before this batch, so that a resume reads it again.
            trail = Trail(self._epoch, shape, tuple(turns.marks)) if more else trails.latest
            trails = Trails(self._next_epoch() if last else trail, None if count else trails[1])
            positions = _in_epoch(positions, start, layout, self._setup)
            span, number = Step(start, stop, last), progress.cursor.step
            step = Handout(self._epoch, number, positions, padding, positions, span, layout, last)
            yield tray, step, trails
            start, count = stop, count + 1

    def _reach_cursor(self) -> int:
        """Take what the readers send of the batches before the cursor, and say how far."""
        turns, shape, passed = self._turns, self._setup.shape, None
        position = self._ledger.progress.cursor.position
        while position_of(turns.marks, shape) < position and (result := turns.take()):
            self._checks.inspect(result, ())
            if passed is None or result.state.mark.batches >= passed.state.mark.batches:
                passed = result
        if self._ending is not None and passed is not None and not turns.more():
            self._filler = passed.tray[0], passed.note.positions
        return position_of(turns.marks, shape)

    def _agree(self, ending: Ending, has: bool, more: bool, first: bool) -> tuple[bool, bool]:
        """Whether the ranks take this step, and whether it is their last."""
        progress = self._ledger.progress
        step = progress.cursor.position // self._setup.stride
        if first:
            can_step = has or not (ending.shortest or self._filler is None)
            ending.open(has + more, can_step, progress.peeking)
        if not ending.takes_place(step, has):
            return False, True
        return True, not ending.takes_place(step + 1, more, ask=step != ending.base)

    def _batch(self, result: Result | None, keep: bool) -> tuple[list[Any], range, int]:
        """A tray, its rows' places in their chunk, and how many of them are padding."""
        if result is None:
            assert self._filler is not None
            batch, positions = self._pad(self._filler[1]) or copy_of(self._filler)
            return [batch], positions, len(positions)
        if keep:
            self._filler = copy_of(result.tray[0]), result.note.positions
        return result.tray, result.note.positions, result.note.padding

    def _pad(self, last: range) -> tuple[Any, range] | None:
        """After one step with the last batch, padding goes through the rank's rows in turn."""
        step = self._ledger.progress.cursor.position // self._setup.stride
        if not (earlier := step - sum(mark.batches for mark in self._turns.marks)):
            return None
        if self._padding is None:
            self._checks.padding()
            self._padding = islice(self._again(len(last)), earlier - 1, None)
        return next(self._padding, None)

    def _next_epoch(self) -> Trail:
        turns = self._turns
        if self._checks.is_left_midway(turns.marks):
            # Another rank ended first. This dataset, too, may do something at the end of a pass.
            with suppress(Exception):
                for _ in range(_LONGEST_RUN_OUT):
                    if turns.take() is None:
                        break
        trail = Trail(self._epoch, self._setup.shape, tuple(turns.marks))
        return trail.followed_by(self._epoch + 1)


def _in_epoch(positions: range, start: int, layout: Layout, setup: Setup) -> range:
    """Where a batch's rows stand in the epoch, as if the ranks' streams had been dealt from one."""
    first, stride, streams = positions.start, positions.step, setup.shape.streams
    if streams > 1:
        blocks = layout.split == "block"
        first = setup.topology.rank * (layout.batch_size if blocks else 1)
        stride = 1 if blocks else streams
    return range(start + first, start + first + len(positions) * stride, stride)
