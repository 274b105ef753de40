"""`auto_commit=False`: the steps that are handed over and not yet committed."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from seekloader.errors import Notices, whole_number
from seekloader.orders.backlog import Backlog
from seekloader.orders.dealing import Layout, SampleQueue, Step
from seekloader.orders.order import PureEpoch
from seekloader.state.backlogs import (
    StepRows,
    TakenOver,
)
from seekloader.state.history import Place

MAX_OPEN_STEPS, MAX_OPEN_ROWS = 8192, 2**21
_PATIENCE, _LEAST_PATIENCE = 2500, 64  # steps without a commit
_PADDED_STEPS = 64
_FEW_ROWS = 1024  # A custom sampler is not run again to find a step of up to this many.
_REMEDY = "Call loader.commit() for every batch once it is trained on, or leave auto_commit out."


class SavePoint(NamedTuple):
    """A place, and whatever else the source needs to write the state there."""

    place: Place
    kept: Any = None


class DealtStep:
    """A table's step. Its rows are looked up only when a state needs them, and only those."""

    def __init__(self, queue: SampleQueue, step: Step, layout: Layout) -> None:
        """`step` is in the queue's positions."""
        self.is_pure = is_pure = isinstance(queue.epoch, PureEpoch)
        self._queue, self._step = (queue, step) if is_pure else queue.holding(step)
        self._slices: dict[int, list[Any]] = {}
        self.layout, self.is_last = layout, step.last
        self.is_found_again = is_pure or step.size > _FEW_ROWS
        """Whether a state may leave it to a look-up to find the other ranks' rows."""

    def own_rows(self, rank: int) -> list[Any]:
        if rank not in self._slices:
            self._slices[rank] = self._queue.aside().real_rows(self._step, self.layout, rank)
        return self._slices[rank]

    @cached_property
    def all_rows(self) -> StepRows:
        """A native order's are named by their positions, and a custom sampler's are listed."""
        queue, step, layout = self._queue, self._step, self.layout
        if self.is_pure:
            return StepRows.of([], layout, queue.rows_of(step))
        ranks = range(layout.world_size)
        return StepRows.of([queue.real_rows(step, layout, rank) for rank in ranks], layout)


class OpenStep(NamedTuple):
    number: int
    before: SavePoint
    size: int
    """The places in this rank's batch, padding included."""
    dealt: DealtStep | None
    """None if rows cannot be read again by index, so that steps must be committed in order."""
    rows: int
    """What it costs to keep: the rows of all ranks, or as many as would take the same memory."""
    rank: int = 0
    done: bytes = b""
    """For each place in the batch, whether it is committed. Empty if none is."""
    epoch_end: SavePoint | None = None
    """If it begins an epoch: the end of the one before, as a place inside that one."""


class _Landing(NamedTuple):
    """Where the step before `step` left the cursor."""

    step: int
    ahead: tuple[int, int, int]
    epoch_end: SavePoint | None


class CommitLog(NamedTuple):
    """A value, so that a signal handler or another thread always reads a whole one."""

    first: int = 0
    """The first step of this run, which may have been resumed."""
    open: tuple[OpenStep, ...] = ()
    newest: int = -1
    """The latest step of which anything is committed."""
    jump: int = -1
    """The latest step that did not go on where the one before it stopped."""
    landings: tuple[_Landing, ...] = ()
    """The last two: a step is on record a moment before the loop has it, if it ever does."""
    rows: int = 0
    lost: int | None = None
    """The first step that there was no room for."""
    padding: tuple[tuple[int, bytes], ...] = ()
    """Recent steps that are closed but for places that hold padding, each with its `done`."""
    largest: int = 0
    """The most places that a batch has had."""
    waited: int = 0
    """Steps since the last commit."""
    by_rows: bool = False
    """Whether a part of a batch has ever been committed."""
    taken_over: TakenOver = TakenOver(0, 0, Backlog())

    def open_before(self, step: int) -> tuple[OpenStep, ...]:
        return self.open[: bisect_left(self.open, step, key=lambda one: one.number)]

    def landing(self, step: int) -> _Landing | None:
        return next((landing for landing in self.landings if landing.step == step), None)

    def last_jump(self, place: Place) -> int:
        """`jump`, for a run that now stands at `place`."""
        landing = self.landing(place.step)
        if landing is not None and landing.ahead != place.ahead:
            return place.step
        return min(self.jump, place.step)


class Commits:
    """Keeps the `log`. Any thread may call it."""

    def __init__(self, notices: Notices) -> None:
        self.log = CommitLog()
        self._notices = notices
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.RLock())

    def restart(self, place: Place) -> None:
        with self._lock:
            self.log = CommitLog(place.step, newest=place.step - 1, taken_over=TakenOver.at(place))

    def record(self, step: OpenStep, after: Place, epoch_end: SavePoint | None = None) -> None:
        """`step` is about to be handed over. If this rank has no part in it, its size is 0."""
        self.check_use()
        with self._lock:
            log, number = self.log, step.number
            if log.lost is not None and log.lost < number:
                return
            kept = log.open_before(number)  # A peek's step is handed over again.
            rows = log.rows - sum(one.rows for one in log.open[len(kept) :])
            log = log._replace(
                open=kept,
                newest=min(log.newest, number - 1),
                jump=log.last_jump(step.before.place),
                rows=rows,
                lost=None,
                waited=log.waited + 1,
                largest=max(log.largest, step.size),
            )
            landing = log.landing(number)
            if landing is not None and log.jump < number:
                step = step._replace(epoch_end=landing.epoch_end)
            # The step that finds the log full is still kept, as the place to go on from.
            full = len(kept) >= MAX_OPEN_STEPS or (
                len(kept) >= _LEAST_PATIENCE and rows > MAX_OPEN_ROWS
            )
            self.log = log._replace(
                open=(*kept, step) if step.size or full else kept,
                rows=rows + (step.rows if step.size else 0),
                lost=number if full else None,
                landings=(*filter(None, [landing]), _Landing(number + 1, after.ahead, epoch_end)),
            )

    def commit(
        self, handed: int, step: Any, rows: Iterable[Any] | None, why: Callable[[], str | None]
    ) -> None:
        """`handed` steps have been handed over. `why` says why only in order, where that is so."""
        number = None if step is None else whole_number("step", step)
        places = None if rows is None else _places(rows, self.log.largest)
        with self._lock:
            log = self.log
            steps = log.open_before(handed)
            if number is None:
                if not steps:
                    raise ValueError("There is nothing to commit: no step is open.")
                number = steps[0].number
            if log.lost is not None and log.lost <= number < handed:
                raise RuntimeError(
                    f"Step {number} cannot be committed: too many steps were open before it, so "
                    f"it was not put on record. {_REMEDY} The state is still right; load it to "
                    "go on."
                )
            at = len(log.open_before(number))
            if at < len(steps) and steps[at].number == number:
                self.log = _with_commit(log, at, places, why)
            else:
                self.log = _with_padding_committed(log, number, places, handed)

    def check_use(self, saving: bool = False) -> None:
        """Tell a loop that does not commit, but not one that is still filling a deep pool."""
        if not (log := self.log).open:
            return
        epochs = log.open[-1].before.place.epoch - log.open[0].before.place.epoch
        suspect = log.newest < log.first and (saving or epochs > 1)
        if log.waited >= (_LEAST_PATIENCE if suspect else _PATIENCE) or log.lost is not None:
            self._notices.warn_once(
                "uncommitted",
                f"This loader has auto_commit=False, and {len(log.open)} steps are open, the "
                f"oldest being step {log.open[0].number}. A state counts only what is committed, "
                f"so a resume would repeat them all. {_REMEDY}",
            )


def _places(rows: Any, most: int) -> list[int]:
    """Of more than `most`, one is named twice or is not in the batch, so the rest is not read."""
    values = rows.tolist() if hasattr(rows, "tolist") else rows
    if not isinstance(values, Iterable):
        raise TypeError(f"rows must be a sequence of places in the batch, but got {rows!r}.")
    return [whole_number("a place in rows", value) for value in islice(values, most + 1)]


def _with_commit(
    log: CommitLog, at: int, places: list[int] | None, why: Callable[[], str | None]
) -> CommitLog:
    step = log.open[at]
    done = bytearray(step.done or step.size)
    for place in places or ():
        if place >= step.size:
            raise ValueError(
                f"The batch of step {step.number} has {step.size} rows, so there is no row "
                f"{place}. rows are places in the batch, counted from 0, and not dataset indices."
            )
        if done[place]:
            raise ValueError(f"Row {place} of step {step.number} is committed twice.")
        done[place] = True
    if places == []:
        return log
    first_open = -1 if places is None else done.find(0)
    if step.dealt is None and (at or first_open >= 0):
        raise ValueError(
            f"Only whole steps can be committed here, oldest first, which is step "
            f"{log.open[0].number}: {why()}"
        )
    log = log._replace(newest=max(log.newest, step.number), waited=0)
    if first_open >= 0 and step.dealt is not None:
        # Only an epoch's last step can have padding.
        if not step.dealt.is_last or first_open < len(step.dealt.own_rows(step.rank)):
            step = step._replace(done=bytes(done))
            return log._replace(open=(*log.open[:at], step, *log.open[at + 1 :]), by_rows=True)
        log = log._replace(padding=(*log.padding[1 - _PADDED_STEPS :], (step.number, bytes(done))))
    return log._replace(open=log.open[:at] + log.open[at + 1 :], rows=log.rows - step.rows)


def _with_padding_committed(
    log: CommitLog, number: int, places: list[int] | None, handed: int
) -> CommitLog:
    """A loop need not commit padding, but it may, even after the step's last real row."""
    if number >= handed:
        raise ValueError(
            f"Step {number} has not been handed over; the next batch is step {handed}. Pass the "
            "loader.last_batch.step that was read right after the batch came."
        )
    if number < log.first:
        raise ValueError(
            f"Step {number} is from before the state was loaded. Its open rows come again under "
            "new step numbers; commit those."
        )
    padding = dict(log.padding)
    done = padding.pop(number, b"")
    left = {place for place, is_done in enumerate(done) if not is_done}
    named = left if places is None else set(places)
    if not left or not named <= left or len(named) < len(places or ()):
        raise ValueError(f"Step {number} is committed already.")
    done = bytes(is_done or place in named for place, is_done in enumerate(done))
    return log._replace(padding=(*padding.items(), (number, done)))
