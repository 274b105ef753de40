"""Keeping a mixture's changes of weight in step with its cursor and with the record of steps."""

from bisect import bisect_left
from typing import cast

from seekloader.core.history import Place, Record, locate
from seekloader.core.mixture import MixtureOrder, Shares, same_shares
from seekloader.core.state import State
from seekloader.samplers.binding import Binding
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

    @property
    def _order(self) -> MixtureOrder:
        return cast(MixtureOrder, self.sampling.order)

    def shares(self) -> Shares:
        return self._order.shares_at(self._turn(self._next_place()))

    def counts(self) -> list[int]:
        return list(self._order.counts_at(self.binding.seed, self._turn(self._next_place())))

    def set_shares(self, shares: Shares) -> bool:
        """Change the mixture from the next batch on, and say whether that made a difference."""
        ledger, place = self.ledger, self._next_place()
        order, differing = self._order.changed(
            self.binding.seed, self._turn(place), place.step, shares
        )
        if not differing:
            return False
        history = place.history
        try:
            for turns in differing:
                history = self._records_after(place._replace(history=history), turns)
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

    def restore(self, state: State) -> None:
        built = self._order.built
        super().restore(state)
        if not same_shares(built, (saved := self._order).built):
            self.sampling.order = MixtureOrder(saved.sizes, saved.length, built, saved.changes)
            self.set_shares(built)

    def _next_place(self) -> Place:
        """The cursor, without a peek that is over. A pass that was left may yet be resumed."""
        progress = self.ledger.progress
        return progress.origin if progress.origin != progress.place else progress.cursor

    def _turn(self, place: Place) -> int:
        return self._order.turn_at(place.epoch, place.position)

    def _bring_back_unused_change(self) -> None:
        change, place = self._order.changes[-1], self._next_place()
        if change.step >= place.step and change.turn > self._turn(place):
            self.set_shares(change.shares)

    def _records_after(self, place: Place, turns: range) -> tuple[Record, ...]:
        """The history from after the last step that had any of `turns`.

        Those turns are about to change, and `indices_at` must refuse rather than misreport.
        """

        def turns_of(step: int) -> range:
            epoch, _, found = locate(
                place, step, lambda n: self.sampling.look(self.binding.seed, n)
            )
            first = self._order.turn_at(epoch, 0)
            return range(first + found.start, first + found.stop)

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
                epoch, position = divmod(turns_of(steps[before]).start, self._order.length)
                return (Record(steps[before], epoch, position, record.layout), *later)
            return later or (Record(place.step, place.epoch, place.position, record.layout),)
        return place.history
