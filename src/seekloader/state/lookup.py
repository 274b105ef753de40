"""Finding a past or future step from a run's history, and its order from a state alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

from seekloader.orders.dealing import (
    Epoch,
    Layout,
    SampleQueue,
    Step,
    count_steps,
    next_step,
)
from seekloader.orders.order import NativeOrder, PureEpoch
from seekloader.state.format import State
from seekloader.state.history import MAX_RAMP_RECORDS, MAX_RECORDS, Place
from seekloader.state.rebuilding import rebuilt

MAX_COUNTED_EPOCHS = 2**16

EpochLookup = Callable[[int, int], Epoch]
"""Gives an epoch by its number, as it was at a revision of the data."""


class LocatedStep(NamedTuple):
    """A step that has been looked up."""

    epoch: int
    queue: SampleQueue
    step: Step
    """In the queue's positions."""
    layout: Layout

    def indices(self) -> list[Any]:
        """The samples of all ranks together, without padding."""
        return self.queue.take(range(self.step.start, self.step.stop))


def locate(place: Place, step: int, epochs: EpochLookup) -> LocatedStep:
    """Find a past or future step."""
    if not place.history:
        raise ValueError("No step has been taken yet, so the batch size is not on record.")
    if not (earlier := place.records_before(step + 1)):
        raise ValueError(
            f"Step {step} is older than the oldest record, at step {place.history[0].step}. A "
            f"state keeps the last {MAX_RECORDS} jumps, up to {MAX_RAMP_RECORDS} changes of layout "
            "and a mixture's latest changes of weights, but nothing from before a change of the "
            "dataset's length; look the step up in an earlier checkpoint."
        )
    first, number, position, layout, backlog, revision = earlier[-1]
    ahead = step - first
    while True:
        epoch = epochs(number, revision)
        queue = SampleQueue(epoch, position, backlog)
        if isinstance(epoch, PureEpoch):
            steps = queue.count(layout)
            if not (position or backlog.size) and ahead >= steps > 0:
                if layout.batch_size and epoch.order.steady_from(number):
                    whole_epochs, ahead = divmod(ahead, steps)  # All have this many steps.
                    number += whole_epochs
                    continue
                if not (layout.batch_size and epoch.order.steady_from(number + MAX_COUNTED_EPOCHS)):
                    need_few_epochs(ahead // steps, f"Step {step}")
            found = queue.step(layout, ahead) if ahead < steps else None
        else:
            found, steps = _walk(queue, layout, ahead)
            need_few_epochs(ahead // steps if steps and not position else 0, f"Step {step}")
        if found is not None:
            return LocatedStep(number, queue, found, layout)
        if position == 0 and steps == 0:
            raise ValueError(f"There is no step {step}: epoch {number} has no batches.")
        if backlog.size and steps:  # What makes no whole step waits for the next epoch.
            last = queue.step(layout, steps - 1)
            assert last is not None
            backlog = backlog.after(last.stop - queue.start)
        ahead, number, position = ahead - steps, number + 1, 0


def need_few_epochs(epochs: int, goal: str) -> None:
    """For the way to `goal`, through epochs whose lengths may differ."""
    if epochs > MAX_COUNTED_EPOCHS:
        raise ValueError(
            f"{goal} lies about {epochs} epochs on. These may differ in length, so each has to be "
            f"counted, and the limit is {MAX_COUNTED_EPOCHS}. To go that far, call seek(epoch)."
        )


def _walk(queue: SampleQueue, layout: Layout, ahead: int) -> tuple[Step | None, int]:
    steps, at = 0, queue.start
    while (found := next_step(queue, at, layout)) is not None and steps < ahead:
        at, steps = found.stop, steps + 1
    return found, steps


def contradicts_history(place: Place, length: int | None) -> bool:
    """Whether the last record cannot lead to `place`, in epochs of `length` if that is known."""
    if not place.history or place.edits or (last := place.history[-1]).backlog.size:
        return False
    layout, position = last.layout, last.position
    steps, stride = place.step - last.step, layout.batch_size * layout.world_size
    if length is not None and stride and not count_steps(length, layout):
        return False  # No step fits this record, so it says nothing about the position.
    if epochs := place.epoch - last.epoch:
        if epochs < 0 or length is None or not stride:
            return epochs < 0 or steps < epochs
        steps -= count_steps(max(length - position, 0), layout)
        steps, position = steps - (epochs - 1) * count_steps(length, layout), 0
    moved = place.position - position
    if not stride:
        return not 0 <= steps <= moved or (moved > 0 and not steps)
    # Where the length is not known, a short step may not have been known for the last.
    return moved != steps * stride if length is not None else -(-moved // stride) != steps


def rebuild_order(state: State) -> NativeOrder | None:
    """The saved run's order, or None if it takes data such as weights or a custom sampler."""
    return rebuilt(state.identity, state.extra, state.place.epoch, state.place.position)
