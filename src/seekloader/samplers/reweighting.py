"""Keeping a mixture's changes of weight in step with its cursor and with the record of steps."""

import operator
from bisect import bisect_left
from typing import Any, cast

import numpy as np

from seekloader.core.catalog import rebuild_order
from seekloader.core.commits import Commits
from seekloader.core.edits import Exclusion
from seekloader.core.errors import MAX_COUNT, StateError
from seekloader.core.history import Place, Record, locate
from seekloader.core.listing import with_rows
from seekloader.core.mixture import DROPPED_WEIGHTS, MixtureOrder, Shares, same_shares
from seekloader.core.state import START_OVER, State
from seekloader.samplers.binding import Binding
from seekloader.samplers.editing import check_edits
from seekloader.samplers.sampling import OrderSampling
from seekloader.samplers.tracker import Tracker


class MixtureTracker(Tracker):
    """A change belongs to a place in the order, and so is replayed after a move back.

    The exception is one that no batch has come from yet. It was promised for the next batch, so it
    moves back with the cursor.
    """

    sampling: OrderSampling

    def __init__(self, sampling: OrderSampling, binding: Binding) -> None:
        super().__init__(sampling)
        self.binding = binding
        self._wish: tuple[int, Shares] | None = None  # the latest `set_weights`, and its step

    @property
    def _order(self) -> MixtureOrder:
        return cast(MixtureOrder, self.sampling.order)

    def shares(self) -> Shares:
        return self._order.shares_at(self._turn(self._next_place()))

    def counts(self) -> list[int]:
        return list(self._order.counts_at(self.binding.seed, self._turn(self._next_place())))

    def set_weights(self, shares: Shares) -> bool:
        """Change the mixture from the next batch on, and say whether that made a difference."""
        changed = self._set_shares(shares)
        self._wish = self._next_place().step, shares
        return changed

    def _set_shares(self, shares: Shares) -> bool:
        ledger, seed, place = self.ledger, self.binding.seed, self._next_place()
        order, differing = self._order.changed(seed, self._turn(place), place.step, shares)
        if not differing:
            return False
        history = place.history
        try:
            for turns in differing:
                history = _records_after(self._order, seed, place._replace(history=history), turns)
        except ValueError:  # A loaded history names steps that this order cannot have had.
            history = ()
        if history != place.history:
            if place is not ledger.progress.cursor:
                ledger.progress = ledger.progress.sought(place.epoch, place.position)
            cursor = ledger.progress.cursor._replace(history=history)
            ledger.progress = ledger.progress._replace(cursor=cursor)
        self.sampling.order = order
        ledger.progress = ledger.progress.replanned()
        return True

    def begin(self, peek_steps: int = 1) -> bool:
        has_batches = super().begin(peek_steps)
        self._bring_back_unused_change()
        return has_batches

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._bring_back_unused_change()

    def seek(self, epoch: int, position: int) -> None:
        super().seek(epoch, position)
        self._bring_back_unused_change()

    def state(self, commits: Commits | None = None) -> State:
        state = super().state(commits)
        if not (self.ledger.commits or commits):
            return state
        # A change that was made behind open steps has to stay there, and so must not look unused.
        step, turn = state.place.step, self._turn(state.place)
        changes = [
            one._replace(step=min(one.step, step - 1))
            if one.step > step or one.turn > turn
            else one
            for one in self._order.changes
        ]
        return state._replace(extra=self._order.but(changes=changes).extra())

    def appended(self, state: State) -> State:
        now, seed, place = self._order, state.seed, state.place
        then = rebuild_order(state) if state.identity.kind == now.kind else None
        if not isinstance(then, MixtureOrder) or then.sizes == now.sizes:
            return state
        shrunk = len(now.sizes) < len(then.sizes) or any(map(operator.lt, now.sizes, then.sizes))
        if shrunk or now.length < then.length:
            raise StateError(
                f"A mixture can only grow, but its sizes were {list(then.sizes)} with num_samples="
                f"{then.length}, and are now {list(now.sizes)} with num_samples={now.length}. Keep "
                f"every source in its place, and add new ones at the end. {START_OVER}"
            )
        check_edits(place, then, batched=False)
        ahead = range(then.turn_at(place.epoch, place.position), MAX_COUNT)
        place = place._replace(history=_records_after(then, seed, place, ahead)).recorded()
        order = then.grown(seed, place.epoch, place.position, now.sizes, now.length)
        return state._replace(
            identity=self.sampling.identity(),
            place=_renumbered(place, then, order),
            extra=order.extra(),
        )

    def restore(self, state: State) -> None:
        built, step = self._order.built, self._next_place().step
        super().restore(state)
        if not same_shares(built, (saved := self._order).built):
            self.sampling.order = saved.but(built=built)
            self._set_shares(built)
        wish, self._wish = self._wish, None
        if wish and wish[0] >= step and saved.drops(wish[1], built, self._turn(state.place)):
            self.ledger.notices.tell("dropped weights", DROPPED_WEIGHTS)

    def _next_place(self) -> Place:
        """The cursor, without a peek that is over. A pass that was left may yet be resumed."""
        progress = self.ledger.progress
        return progress.origin if progress.origin != progress.place else progress.cursor

    def _turn(self, place: Place) -> int:
        return self._order.turn_at(place.epoch, place.position)

    def _bring_back_unused_change(self) -> None:
        change, place = self._order.changes[-1], self._next_place()
        if change.step >= place.step and change.turn > self._turn(place):
            self._set_shares(change.shares)


def _records_after(
    order: MixtureOrder, seed: int, place: Place, turns: range
) -> tuple[Record, ...]:
    """The history from after the last step that had any of `turns`.

    Those turns are about to change, and `indices_at` must refuse rather than misreport.
    """
    looker = OrderSampling(order).looker(seed, place.edits)

    def turns_of(step: int) -> range:
        found = locate(place, step, looker)
        move, first = found.course.as_move(found.step), order.turn_at(found.epoch, 0)
        return range(first + move.start, first + move.stop)

    end = place.step
    for number, record in reversed(list(enumerate(place.history))):
        steps, later = range(record.step, end), place.history[number + 1 :]
        end = record.step
        if not steps or turns_of(steps[-1]).stop <= turns.start:
            continue
        before = bisect_left(steps, turns.stop, key=lambda step: turns_of(step).start)
        if not before or turns_of(steps[before - 1]).stop <= turns.start:
            continue
        if before < len(steps):
            epoch, course, step, _ = locate(place, steps[before], looker)
            backlog = course.backlog.after(step.start - course.start)
            first = Record(steps[before], epoch, course.cursor(step.start), record.layout, backlog)
            return (first._replace(revision=record.revision), *later)
        return later or place._replace(history=()).dealt_in(record.layout).history
    return place.history


def _renumbered(place: Place, before: MixtureOrder, after: MixtureOrder) -> Place:
    """When a source grows, the rows behind it move."""
    shifts = np.array(after.starts[: len(before.starts)]) - before.starts

    def moved(rows: Any) -> Any:
        return rows + shifts[np.searchsorted(before.starts, rows, side="right") - 1]

    place, _ = with_rows(place, None, lambda rows: moved(rows).tolist())
    edits = (Exclusion(moved(e.rows)) if isinstance(e, Exclusion) else e for e in place.edits)
    return place._replace(edits=tuple(edits))
