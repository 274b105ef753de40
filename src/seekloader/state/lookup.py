"""Finding a past or future step from a run's history, and its order from a state alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

from seekloader.errors import StateError, damaged, whole_number
from seekloader.orders.dealing import (
    NO_BACKLOG,
    Epoch,
    Layout,
    SampleQueue,
    Step,
    count_steps,
    next_step,
)
from seekloader.orders.mixture import MixtureOrder
from seekloader.orders.order import BlockOrder, NativeOrder, PureEpoch, RandomOrder, SequentialOrder
from seekloader.state.format import State
from seekloader.state.history import MAX_RECORDS, Place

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


def locate(place: Place, step: int, open_epoch: EpochLookup) -> LocatedStep:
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
            return LocatedStep(number, queue, found, layout)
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


_MAX_SOURCES = 2**16


def rebuild_order(state: State) -> NativeOrder | None:
    """The saved run's order, or None if it takes data such as weights or a custom sampler."""
    kind, size, params = state.identity
    try:
        if kind == SequentialOrder.kind:
            return SequentialOrder(size)
        if kind == RandomOrder.kind:
            length = whole_number("num_samples", params["num_samples"]) if size else 0
            return RandomOrder(size, length, bool(params["replacement"]))
        if kind == BlockOrder.kind:
            block_size = whole_number("block_size", params["block_size"], 1)
            return BlockOrder(size, block_size, whole_number("window", params["window"], 1))
        if kind == MixtureOrder.kind:
            return _rebuild_mixture(state)
    except StateError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(f"its parameters do not describe a {kind!r} order") from error
    return None


def _rebuild_mixture(state: State) -> NativeOrder:
    _, size, params = state.identity
    if not 0 < len(params["sizes"]) <= _MAX_SOURCES:
        raise ValueError("There are no sources, or too many.")
    sizes = [whole_number("a source's size", rows) for rows in params["sizes"]]
    if sum(sizes) != size:
        raise ValueError("The sources do not add up to the dataset.")
    blank = MixtureOrder(sizes, whole_number("num_samples", params["num_samples"], 1), ())
    return blank.restored(state.extra, *state.place[:2])
