"""How the step in a framework's training log relates to the loader's steps."""

import re
from typing import Any, NamedTuple

from seekloader.errors import MAX_COUNT
from seekloader.orders.dealing import count_steps
from seekloader.state.catalog import rebuild_order
from seekloader.state.format import State
from seekloader.tools.cli.checkpoints import StoredState, fields_of, read_fields

_WIDEST_WINDOW = 4096
_IN_GENERAL = (
    "Loader steps count batches, from 0. With gradient accumulation over A batches, optimizer step "
    "N (from 0) is the A loader steps from N*A on, less what the short last window of each earlier "
    "epoch lacked."
)


class _Log(NamedTuple):
    """What a checkpoint shows of its framework's own count."""

    owner: str
    first: int
    """The number that the log gives to the first optimizer step."""
    taken: int | None
    window: int | None = None
    """The batches that are accumulated for one."""


def optimizer_steps(found: StoredState, state: State) -> str:
    """A rule for N, if the checkpoint's own counts bear it out; else a point to count from."""
    (owner, first, taken, window), done = _read_log(found), state.place.step
    if not taken or not done:
        return _IN_GENERAL
    counts = f"{taken} optimizer steps took {done} loader steps, which count batches from 0."
    n = "(N-1)" if first else "N"
    if done == taken:
        return f"{counts} With no accumulation, {owner} step N is loader step {n.strip('()')}."
    batches = _steady_epoch(state)
    if window is None and batches:
        windows = range(1, min(batches, _WIDEST_WINDOW) + 1)
        fitting = [
            size
            for size in windows
            if _updates(done, batches, size) == taken and done % batches % size == 0
        ]
        window = fitting[0] if len(fitting) == 1 else None
    if window and done == taken * window:
        rule = f"{owner} step N is the {window} loader steps from {n}*{window} on."
    elif window and batches and state.place.epoch and _updates(done, batches, window) == taken:
        updates = -(-batches // window)
        rule = (
            f"{owner} step N is the {window} loader steps from {n}//{updates}*{batches} + "
            f"{n}%{updates}*{window} on, or fewer at the end of an epoch of {batches}."
        )
    else:
        rule = (
            f"{owner} step {taken - 1 + first} ended with loader step {done - 1}. Count back from "
            f"there: each takes {window or 'the batches accumulated'}, or fewer at an epoch's end."
        )
    return f"{counts} With gradient accumulation, {rule}"


def _read_log(found: StoredState) -> _Log:
    checkpoint, file = found.checkpoint, found.file
    if file.name == "trainer_state.json":
        window = _count(
            read_fields(file.with_name("training_args.bin")), "gradient_accumulation_steps"
        )
        taken = _count(checkpoint, "stateful_callbacks", "seekloader", "global_step")
        return _Log("Trainer's", 1, taken, window)
    if "pytorch-lightning_version" in checkpoint:
        # global_step counts each of several optimizers, but the loggers' step does not.
        taken = _count(checkpoint, "seekloader", "logged") or _count(checkpoint, "global_step")
        return _Log("Lightning's", 0, taken)
    if verl := re.fullmatch(r"global_step_(\d{1,18})", file.absolute().parent.name):
        return _Log("verl's", 1, int(verl[1]))
    return _Log("optimizer", 0, None)


def _steady_epoch(state: State) -> int | None:
    """The batches of each epoch, if the run has had one layout and no jump."""
    history, order = state.place.history, rebuild_order(state)
    if len(history) != 1 or history[0][:3] != (0, 0, 0) or not history[0].layout.batch_size:
        return None
    if state.place.epoch == 0:
        return MAX_COUNT  # No epoch has ended, so its length plays no part.
    return (
        None if order is None or state.place.edits else count_steps(order.length, history[0].layout)
    )


def _updates(steps: int, batches: int, window: int) -> int:
    epochs, rest = divmod(steps, batches)
    return epochs * -(-batches // window) + -(-rest // window)


def _count(value: Any, *keys: str) -> int | None:
    for key in keys:
        value = fields_of(value).get(key)
    return value if type(value) is int and 0 < value <= MAX_COUNT else None
