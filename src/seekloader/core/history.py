"""A run's place, and the records that let any of its steps be found again."""

from collections.abc import Callable
from typing import NamedTuple

from seekloader.core.dealing import Layout, Step, next_step, steps_left
from seekloader.core.epochs import Epoch, PureEpoch

MAX_RECORDS = 64


class Record(NamedTuple):
    """From `step` on, the run went on from (epoch, position) in this layout."""

    step: int
    epoch: int
    position: int
    layout: Layout


class Place(NamedTuple):
    """Where the next batch comes from, and how the run got there.

    The last record, if any, always leads to (epoch, position) at `step`.
    """

    epoch: int = 0
    position: int = 0
    step: int = 0
    history: tuple[Record, ...] = ()

    def moved(self, epoch: int, position: int = 0) -> "Place":
        """The place after a jump."""
        if (epoch, position) == self[:2]:
            return self
        place = self._replace(epoch=epoch, position=position)
        return place.dealt_in(self.history[-1].layout, jumped=True) if self.history else place

    def dealt_in(self, layout: Layout, jumped: bool = False) -> "Place":
        """The same place, with `layout` on record for the steps from here on."""
        if self.history and self.history[-1].layout == layout and not jumped:
            return self
        earlier = [record for record in self.history if record.step < self.step]
        record = Record(self.step, self.epoch, self.position, layout)
        return self._replace(history=(*earlier[1 - MAX_RECORDS :], record))


def indices_at(place: Place, step: int, open_epoch: Callable[[int], Epoch]) -> list[object]:
    """The samples that all ranks together get at `step`, without padding."""
    _, epoch, found = locate(place, step, open_epoch)
    return epoch.take(range(found.start, found.stop))


def locate(place: Place, step: int, open_epoch: Callable[[int], Epoch]) -> tuple[int, Epoch, Step]:
    """Find a past or future step: its epoch's number, that epoch, and its positions there."""
    record = next((record for record in reversed(place.history) if record.step <= step), None)
    if record is None:
        if not place.history:
            raise ValueError("No step has been taken yet, so the batch size is not on record.")
        raise ValueError(
            f"Step {step} is older than the oldest record, at step {place.history[0].step}. A "
            f"state keeps the last {MAX_RECORDS} jumps and changes of layout or dataset length, "
            "and a mixture's latest changes of weights; look the step up in an earlier checkpoint."
        )
    ahead, number, position, layout = step - record.step, *record[1:]
    while True:
        epoch = open_epoch(number)
        if isinstance(epoch, PureEpoch):
            steps = steps_left(epoch, position, layout)
            if position == 0 and steps and layout.batch_size and ahead >= steps:
                whole_epochs, ahead = divmod(ahead, steps)  # All epochs have this many steps.
                number += whole_epochs
                continue
            found = _jump(epoch, position, layout, ahead) if ahead < steps else None
        else:
            found, steps = _walk(epoch, position, layout, ahead)
        if found is not None:
            return number, epoch, found
        if position == 0 and steps == 0:
            raise ValueError(f"There is no step {step}: epoch {number} has no batches.")
        ahead, number, position = ahead - steps, number + 1, 0


def _jump(epoch: PureEpoch, position: int, layout: Layout, ahead: int) -> Step | None:
    if layout.batch_size:
        position += ahead * layout.batch_size * layout.world_size
    elif ahead:
        position = epoch.batch_ends(position, ahead * layout.world_size)[-1]
    return next_step(epoch, position, layout)


def _walk(epoch: Epoch, position: int, layout: Layout, ahead: int) -> tuple[Step | None, int]:
    steps = 0
    while (found := next_step(epoch, position, layout)) is not None and steps < ahead:
        position, steps = found.stop, steps + 1
    return found, steps
