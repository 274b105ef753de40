"""Keeping a mixture in step with its cursor: changes of weight, and epochs that are left early."""

import operator
from bisect import bisect_left
from typing import Any, cast

import numpy as np

from seekloader.errors import MAX_COUNT, START_OVER, StateError
from seekloader.orders.backlog import EpochRows, Part
from seekloader.orders.dealing import Layout
from seekloader.orders.edits import Exclusion
from seekloader.orders.mixture import MAX_CHANGES, MixtureOrder, Shares, same_shares
from seekloader.ranks.binding import Binding
from seekloader.samplers.editing import check_edits
from seekloader.samplers.sampling import OrderSampling
from seekloader.samplers.traversal import Traversal
from seekloader.state.backlogs import epoch_finder, with_parts, with_rows
from seekloader.state.commits import Commits
from seekloader.state.format import State
from seekloader.state.history import Place, Record
from seekloader.state.lookup import locate, rebuild_order
from seekloader.state.progress import Progress


class MixtureTraversal(Traversal):
    """A change belongs to a place in the order, and so is replayed after a move back.

    The exception is one that no batch has come from yet. It was promised for the next batch, so it
    moves back with the cursor.

    The sources go on from where an epoch was left. The order learns of that as the cursor moves on,
    and whatever is asked of the coming epoch before then is answered by `order_at`.
    """

    sampling: OrderSampling

    def __init__(self, sampling: OrderSampling, binding: Binding) -> None:
        super().__init__(sampling, binding)
        self._wish: tuple[int, Shares] | None = None  # the latest `set_weights`, and its step
        self._wished_at: tuple[int, ...] | None = None  # the restored place, if it was made there

    @property
    def _order(self) -> MixtureOrder:
        return cast(MixtureOrder, self.sampling.order)

    def shares(self) -> Shares:
        order = self.order_at(place := self._next_place())
        return order.shares_at(order.next_turn(place.epoch, place.position))

    def counts(self) -> list[int]:
        order = self.order_at(place := self._next_place())
        return list(
            order.counts_at(self.binding.seed, order.next_turn(place.epoch, place.position))
        )

    def set_weights(self, shares: Shares) -> bool:
        """Change the mixture from the next batch on, and say whether that made a difference."""
        self._take(self.order_at(self._next_place()))
        changed, place = self._set_shares(shares), self._next_place()
        self._wish = place.step, shares
        self._wished_at = place.point if self.ledger.progress.is_restored else None
        return changed

    def order_at(self, place: Place, before: Progress | None = None) -> MixtureOrder:
        """The order, once the cursor has gone to `place` from where it is, or was `before`."""
        progress, order = before or self.ledger.progress, self._order
        stood = progress.cursor
        if progress.peek is not None and place.step == progress.peek.before.place.step:
            stood = progress.peek.before.place
        if not stood.history or place.step != stood.step:
            return order
        last = stood.history[-1]
        oldest = min(record.epoch for record in stood.history)
        if not stood.position:
            at_end = (last.epoch, last.position) == (stood.epoch - 1, order.length_of(last.epoch))
            if last.epoch == stood.epoch or at_end:
                return order  # No step has led here, or only open rows have.
            epoch, position = stood.epoch - 1, order.length_of(stood.epoch - 1)
        elif _in_order(place) == _in_order(stood) or stood.position == order.length_of(stood.epoch):
            return order
        else:
            epoch, position, ranks = stood.epoch, stood.position, last.layout.world_size
            # The other ranks may have taken the last step, or a new layout may have dropped it.
            least = max(ranks if last.layout.tail == "exact" else 1, self._smallest_step())
            queue = self.queue(stood) if least > 1 else None
            if queue and queue.reach(queue.start + least) < queue.start + least:
                position = order.length_of(epoch)
        is_whole = position == order.length_of(epoch) and place.epoch > epoch
        if is_whole and order.turn_at(epoch, position) == order.turn_at(epoch + 1, 0):
            return order
        return order.left(epoch, position, oldest)

    def _smallest_step(self) -> int:
        return self.smallest_step(self.dealt_to().world_size) if self.smallest_step else 1

    def _take(self, order: MixtureOrder) -> None:
        """Go on in an order that has other openings."""
        old, progress = self._order, self.ledger.progress
        if order is old:
            return
        cursor = progress.cursor
        history = _records_kept(old, order, self.binding.seed, cursor)
        self.sampling.order = order
        self.ledger.replan(history)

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
        is_cut = history != place.history
        if is_cut and place is not ledger.progress.cursor:
            ledger.jump(place.epoch, place.position)
        self.sampling.order = order
        ledger.replan(history if is_cut else None)
        return True

    def begin(self, peek_steps: int = 1) -> bool:
        before = self.ledger.progress
        has_batches = super().begin(peek_steps)
        self._take(self.order_at(self.ledger.progress.cursor, before))
        self._bring_back_unused_change()
        return has_batches

    def leave_spent_epoch(self, layout: Layout) -> None:
        epoch, position = _in_order(self.ledger.progress.cursor)
        if self._order.has_forgotten(self.binding.seed, self._order.turn_at(epoch, position)):
            raise ValueError(
                f"The weights at epoch {epoch}, position {position} are no longer known: a mixture "
                f"keeps its last {MAX_CHANGES} changes. Load a checkpoint from then, or call "
                "set_weights() to say which hold from here on."
            )
        super().leave_spent_epoch(layout)
        if self.ledger.progress.cursor.epoch != epoch and position < self._order.length_of(epoch):
            self._take(self._order.until(epoch))

    def set_epoch(self, epoch: int) -> None:
        before = self.ledger.progress
        super().set_epoch(epoch)
        self._take(self.order_at(self.ledger.progress.cursor, before))
        self._bring_back_unused_change()

    def seek(self, epoch: int, position: int) -> None:
        before, stood = self.ledger.progress, self.ledger.progress.place_to_move_from
        super().seek(epoch, position)
        place = self.ledger.progress.cursor
        # A pass that has been dropped is over. From any other place, a seek passes samples over.
        is_over = not before.open and _in_order(before.place_of_next_pass) != _in_order(stood)
        order = self.order_at(place if is_over or not stood.position else stood, before)
        self._take(order.until(place.epoch) if _in_order(place) <= _in_order(stood) else order)
        self._bring_back_unused_change()

    def skip(self, samples: int) -> None:
        self._take(self.order_at(self.ledger.progress.place_to_move_from))
        super().skip(samples)

    def count(self, layout: Layout, rank: int, place: Place) -> int:
        upcoming = self.ledger.progress.place_of_next_batch
        if place.edits and (order := self.order_at(upcoming)) is not self._order:
            return OrderSampling(order).queue(self.binding.seed, place).count(layout, rank)
        return super().count(layout, rank, place)

    def indices_at(self, step: int, layout: Layout) -> list[Any]:
        self._take(self.order_at(self.ledger.progress.place))
        return super().indices_at(step, layout)

    def state(self, commits: Commits | None = None) -> State:
        while True:
            progress, old = self.ledger.progress, self._order
            state, order = super().state(commits), self.order_at(progress.place, progress)
            if progress is self.ledger.progress:  # Else another thread has moved it.
                break
        if order is not old:
            place = state.place._replace(history=_records_kept(old, order, state.seed, state.place))
            place, listing = self.for_order((place, state.open_rows), order.extra())
            state = state._replace(place=place, extra=order.extra(), open_rows=listing)
        if not (self.ledger.commits or commits):
            return state
        # A change that was made behind open steps has to stay there, and so must not look unused.
        step, turn = state.place.step, order.next_turn(state.place.epoch, state.place.position)
        changes = [
            one._replace(step=min(one.step, step - 1))
            if one.step > step or one.turn > turn
            else one
            for one in order.changes
        ]
        return state._replace(extra=order.but(changes=changes).extra())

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
        ahead = range(then.next_turn(place.epoch, place.position), MAX_COUNT)
        place = place._replace(history=_records_after(then, seed, place, ahead)).recorded()
        order = then.grown(seed, place.epoch, place.position, now.sizes, now.length)
        return state._replace(
            identity=self.sampling.identity(),
            place=_renumbered(place, then, order, seed),
            extra=order.extra(),
        )

    def restore(self, state: State) -> None:
        built, wish = self._order.built, self._wish_at(state)
        super().restore(state)
        if not same_shares(built, (saved := self._order).built):
            self.sampling.order = saved.but(built=built)
            self._set_shares(built)
        self._wish = None
        if wish is not None:
            self.set_weights(wish)

    def _wish_at(self, state: State) -> Shares | None:
        """The weights that no batch has come from, or that were set when this state was loaded."""
        if self._wish is None:
            return None
        (step, wish), built, place = self._wish, self._order.built, state.place
        if self._wished_at == place.point:
            return wish
        if step < self._next_place().step or state.identity != self.sampling.identity():
            return None
        saved = self._order.restored(state.extra, place.epoch, place.position)
        if not saved.drops(wish, built, saved.next_turn(place.epoch, place.position)):
            return None
        if not step and same_shares(wish, built) and same_shares(wish, saved.changes[0].shares):
            raise StateError(
                "set_weights() has just given the weights that the saved run began with, and that "
                "run has changed them since. To go on with the state's weights, leave the call out "
                "when resuming. To go back to these, call it after load_state_dict()."
            )
        return wish

    def _next_place(self) -> Place:
        """The cursor, without a peek that is over. A pass that was left may yet be resumed."""
        progress = self.ledger.progress
        origin = progress.place_to_move_from
        return progress.cursor if origin == progress.place else origin

    def _turn(self, place: Place) -> int:
        return self._order.next_turn(place.epoch, place.position)

    def _bring_back_unused_change(self) -> None:
        change, place = self._order.changes[-1], self._next_place()
        if change.step >= place.step and change.turn > self._turn(place):
            self._set_shares(change.shares)


def _in_order(place: Place) -> tuple[int, int]:
    """Where a place lies in the order, whatever its step."""
    return place.epoch, place.position


def _records_kept(
    old: MixtureOrder, new: MixtureOrder, seed: int, place: Place
) -> tuple[Record, ...]:
    """The history from after the last step in an epoch that now opens elsewhere."""
    epochs = {epoch for epoch, _ in (*old.openings, *new.openings)}
    oldest = min((record.epoch for record in place.history), default=0)
    moved = [n for n in epochs if n >= oldest and old.turn_at(n, 0) != new.turn_at(n, 0)]
    looker, end = OrderSampling(old).looker(seed, place.edits), place.step
    for number, record in reversed([*enumerate(place.history)] if moved else []):
        if record.step < end and record.epoch + end - record.step > min(moved):
            try:
                is_moved = locate(place, end - 1, looker).epoch >= min(moved)
            except ValueError:  # A loaded history names steps that this order cannot have had.
                is_moved = True
            if is_moved:
                anew = place._replace(history=()).dealt_in(record.layout)
                return place.history[number + 1 :] or anew.history
        end = record.step
    return place.history


def _records_after(
    order: MixtureOrder, seed: int, place: Place, turns: range
) -> tuple[Record, ...]:
    """The history from after the last step that had any of `turns`.

    Those turns are about to change, and `indices_at` must refuse rather than misreport.
    """
    looker = OrderSampling(order).looker(seed, place.edits)

    def turns_of(step: int) -> range:
        found = locate(place, step, looker)
        move = found.queue.as_move(found.step)
        first = order.next_turn(found.epoch, move.start)
        return range(first, first + move.stop - move.start)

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
            epoch, queue, step, _ = locate(place, steps[before], looker)
            backlog = queue.backlog.after(step.start - queue.start)
            first = Record(steps[before], epoch, queue.cursor(step.start), record.layout, backlog)
            return (first._replace(revision=record.revision), *later)
        return later or place._replace(history=()).dealt_in(record.layout).history
    return place.history


def _renumbered(place: Place, before: MixtureOrder, after: MixtureOrder, seed: int) -> Place:
    """When a source grows, the rows behind it move."""
    shifts = np.array(after.starts[: len(before.starts)]) - before.starts

    def moved(rows: Any) -> Any:
        return rows + shifts[np.searchsorted(before.starts, rows, side="right") - 1]

    edits = tuple(Exclusion(moved(e.rows)) if isinstance(e, Exclusion) else e for e in place.edits)

    def renumbered(source: EpochRows, picks: range) -> list[Part]:
        """The past has mostly stayed where it was, and then needs no list."""
        listed = Part(source, picks).listed(lambda rows: moved(rows).tolist())
        found = find(source)
        return [Part(found, picks) if found and found.take(picks) == listed.rows else listed]

    find = epoch_finder(after, seed, edits, before.size)
    saved = with_rows(place._replace(edits=edits), None, lambda rows: moved(rows).tolist())
    return with_parts(saved, EpochRows, renumbered)[0]
