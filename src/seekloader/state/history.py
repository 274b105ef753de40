"""A run's place, and the records that let any of its steps be found again."""

from collections.abc import Callable
from typing import Any, NamedTuple

from seekloader.orders.dealing import Layout, Step, count_steps, next_step
from seekloader.orders.edits import Edits, Exclusion, Growth, compacted
from seekloader.orders.epochs import Epoch, PureEpoch
from seekloader.orders.queue import NO_BACKLOG, Backlog, SampleQueue

MAX_RECORDS = 64
MAX_EDITED_RECORDS = 1024
"""Each edit adds a record, and a loop may exclude rows at every step."""

OpenEpoch = Callable[[int, int], Epoch]
"""Gives an epoch by its number, as it was at a revision of the data."""


class Record(NamedTuple):
    """From `step` on, the run went on from (epoch, position) in this layout."""

    step: int
    epoch: int
    position: int
    layout: Layout
    backlog: Backlog = NO_BACKLOG
    revision: int = 0
    """How many of the place's edits had been made."""


class Place(NamedTuple):
    """Where the next batch comes from, and how the run got there.

    The last record, if any, always leads to (epoch, position) at `step`.
    """

    epoch: int = 0
    position: int = 0
    step: int = 0
    history: tuple[Record, ...] = ()
    backlog: Backlog = NO_BACKLOG
    edits: Edits = ()

    @property
    def point(self) -> tuple[int, int, int]:
        """Its epoch, position and step."""
        return self.epoch, self.position, self.step

    @property
    def ahead(self) -> tuple[int, int, int]:
        """What tells two places of one run apart, if other rows come next."""
        return self.epoch, self.position, len(self.backlog.rows)

    def moved(self, epoch: int, position: int = 0, backlog: Backlog | None = None) -> "Place":
        """The place after a jump. The backlog comes along unless another is given."""
        place = self._replace(epoch=epoch, position=position, backlog=backlog or self.backlog)
        return self if place.ahead == self.ahead else place.recorded()

    def after(self, step: Step, count: int = 1) -> "Place":
        """The place after `step`, which may stand for `count` steps in a row."""
        epoch, _, number, history, backlog, edits = self
        epoch, stop = (epoch + 1, 0) if step.last else (epoch, step.stop)
        backlog = backlog.after(step.backlog) if step.backlog else backlog
        return Place(epoch, stop, number + count, history, backlog, edits)

    def forgetting(self) -> "Place":
        """The same place in another order, in which earlier steps cannot be looked up."""
        exclusions = tuple(edit for edit in self.edits if isinstance(edit, Exclusion))
        return self._replace(history=(), edits=exclusions)

    def recorded(self) -> "Place":
        """The same place, on record as one that the steps before it do not lead to."""
        return self.dealt_in(self.history[-1].layout, jumped=True) if self.history else self

    def dealt_in(self, layout: Layout, jumped: bool = False) -> "Place":
        """The same place, with `layout` on record for the steps from here on."""
        if self.history and self.history[-1].layout == layout and not jumped:
            return self
        earlier = [record for record in self.history if record.step < self.step]
        record = Record(self.step, self.epoch, self.position, layout, self.backlog, len(self.edits))
        most = MAX_EDITED_RECORDS if self.edits else MAX_RECORDS
        return self._replace(history=(*earlier[1 - most :], record))

    def edited(self, edit: Exclusion | Growth) -> "Place":
        """The same place with the data changed. Edits that no record tells apart are merged."""
        backlog = self.backlog.without(edit.rows) if isinstance(edit, Exclusion) else self.backlog
        place = self._replace(edits=(*self.edits, edit), backlog=backlog).recorded()
        past = place.history[0].revision if place.history else len(place.edits)
        first_epoch = min([place.epoch, *(record.epoch for record in place.history)])
        merged = compacted(place.edits[:past], first_epoch)
        if not (fewer := past - len(merged)):
            return place
        history = (record._replace(revision=record.revision - fewer) for record in place.history)
        return place._replace(history=tuple(history), edits=merged + place.edits[past:])


class Found(NamedTuple):
    """A step that has been looked up."""

    epoch: int
    queue: SampleQueue
    step: Step
    """In the queue's positions."""
    layout: Layout

    def indices(self) -> list[Any]:
        """The samples of all ranks together, without padding."""
        return self.queue.take(range(self.step.start, self.step.stop))


def contradicts_history(place: Place, length: int | None) -> bool:
    """Whether the last record cannot lead to `place`, in epochs of `length` if that is known."""
    if not place.history or place.edits or place.history[-1].backlog != NO_BACKLOG:
        return False
    step, epoch, position, layout = place.history[-1][:4]
    steps, stride = place.step - step, layout.batch_size * layout.world_size
    if length is not None and stride and not count_steps(length, layout):
        return False  # No step fits this record, so it says nothing about the position.
    if place.epoch != epoch:
        if place.epoch < epoch or length is None or not stride:
            return steps < max(place.epoch - epoch, 0) or place.epoch < epoch
        steps -= count_steps(max(length - position, 0), layout)
        steps, position = steps - (place.epoch - epoch - 1) * count_steps(length, layout), 0
    moved = place.position - position
    if not stride:
        return not 0 <= steps <= moved or (moved > 0 and not steps)
    # Where the length is not known, a short step may not have been known for the last.
    return moved != steps * stride if length is not None else -(-moved // stride) != steps


def locate(place: Place, step: int, open_epoch: OpenEpoch) -> Found:
    """Find a past or future step."""
    record = next((record for record in reversed(place.history) if record.step <= step), None)
    if record is None:
        if not place.history:
            raise ValueError("No step has been taken yet, so the batch size is not on record.")
        raise ValueError(
            f"Step {step} is older than the oldest record, at step {place.history[0].step}. A "
            f"state keeps the last {MAX_RECORDS} jumps and changes of layout or dataset length, "
            "and a mixture's latest changes of weights; look the step up in an earlier checkpoint."
        )
    ahead, (number, position, layout, backlog, revision) = step - record.step, record[1:]
    while True:
        epoch = open_epoch(number, revision)
        queue = SampleQueue(epoch, position, backlog)
        if isinstance(epoch, PureEpoch):
            steps = queue.count(layout)
            plain = not (position or backlog.rows) and epoch.order.steady_from(number)
            if plain and steps and layout.batch_size and ahead >= steps:
                whole_epochs, ahead = divmod(ahead, steps)  # All epochs have this many steps.
                number += whole_epochs
                continue
            found = queue.step(layout, ahead) if ahead < steps else None
        else:
            found, steps = _walk(queue, layout, ahead)
        if found is not None:
            return Found(number, queue, found, layout)
        if position == 0 and steps == 0:
            raise ValueError(f"There is no step {step}: epoch {number} has no batches.")
        if backlog.rows and steps:  # What makes no whole step waits for the next epoch.
            last = queue.step(layout, steps - 1)
            assert last is not None
            backlog = backlog.after(last.stop - queue.start)
        ahead, number, position = ahead - steps, number + 1, 0


def _walk(queue: SampleQueue, layout: Layout, ahead: int) -> tuple[Step | None, int]:
    steps, at = 0, queue.start
    while (found := next_step(queue, at, layout)) is not None and steps < ahead:
        at, steps = found.stop, steps + 1
    return found, steps
