"""A step's rows from a state alone, and how a framework's steps relate to the loader's."""

import re
from typing import NamedTuple

from seekloader.cli.checkpoints import Found, top_of
from seekloader.core.catalog import rebuild_order
from seekloader.core.dealing import count_steps
from seekloader.core.epochs import PureEpoch
from seekloader.core.errors import MAX_COUNT
from seekloader.core.history import locate
from seekloader.core.orders import Order
from seekloader.core.state import State, damaged

_TORCH_SHUFFLE = "torch-distributed"
_MAX_TABLE = 2**28
_MAX_ROWS = 2**22


class Rows(NamedTuple):
    epoch: int
    position: int
    indices: list[int]


class Unknown(Exception):
    """The state is sound, but does not tell this step's rows."""


def check_place(state: State) -> None:
    """Refuse what `decode` cannot know to be wrong without the order."""
    order = rebuild_order(state)
    if order is None:
        return
    for position in (state.place.position, *(record.position for record in state.place.history)):
        if position > order.length:
            raise damaged(f"position {position} is not inside an epoch of {order.length}")
    if not order.batched and not all(record.layout.batch_size for record in state.place.history):
        raise damaged("a batch size in history is 0")


def rows_at(state: State, step: int) -> Rows:
    order, seed = _order(state, step), state.seed
    try:
        number, epoch, found = locate(state.place, step, lambda n: PureEpoch(order, seed, n))
    except ValueError as error:
        raise Unknown(str(error)) from None
    if found.stop - found.start > _MAX_ROWS:
        raise damaged(f"step {step} would hold {found.stop - found.start} samples")
    assert isinstance(epoch, PureEpoch)
    return Rows(number, found.start, epoch.compute(range(found.start, found.stop)))


def _order(state: State, step: int) -> Order:
    kind, size, _ = state.identity
    ask = f"Build the loader as in training, load the state, and call loader.indices_at({step})."
    order = rebuild_order(state)
    if (kind == _TORCH_SHUFFLE or state.borrowed is not None) and size > _MAX_TABLE:
        raise Unknown(f"Its order takes a table of all {size} rows, too large to build here. {ask}")
    # Only these two orders need torch.
    if kind == _TORCH_SHUFFLE:
        from seekloader.samplers.stock import TorchShuffleOrder

        seed = state.extra.get("seed") if isinstance(state.extra, dict) else None
        order = TorchShuffleOrder(size, seed).restored(state.extra, 0, 0)  # type: ignore[arg-type]
    if order is None:
        raise Unknown(f"Its order depends on data that a state does not hold. {ask}")
    if state.borrowed is not None:
        from seekloader.samplers.migration.borrowed import with_borrowed

        if order.length > _MAX_TABLE:
            raise Unknown(f"Its epochs are too long to draw again here. {ask}")
        order = with_borrowed(order, state.borrowed)
    return order


def optimizer_steps(found: Found, state: State) -> str:
    """How to get from the step in a training log to the loader's."""
    done, logged = state.place.step, _count(found.top.get("global_step"))
    name, first, accumulation = "Optimizer", 0, None
    if found.file.name == "trainer_state.json":
        arguments = top_of(found.file.with_name("training_args.bin"))
        name, first = "Trainer's", 1
        accumulation = _count(arguments.get("gradient_accumulation_steps")) or None
    elif "pytorch-lightning_version" in found.top:
        name = "Lightning's"
    elif verl := re.fullmatch(r"global_step_(\d{1,18})", found.file.absolute().parent.name):
        name, first, logged = "verl's", 1, int(verl[1])

    if not logged or not done:
        return (
            "Loader steps count batches, from 0. With gradient accumulation over A batches, "
            "optimizer step N (from 0) is loader steps N*A to N*A + A-1, less what a short last "
            "window of each earlier epoch lacked."
        )
    counted = f"{logged} optimizer steps took {done} loader steps, which count batches from 0."
    if done == logged:
        return f"{counted} {name} step N is loader step {'N-1' if first else 'N'}."
    window = accumulation or -(-done // logged)
    n = "(N-1)" if first else "N"
    # One layout all along is the only sign that the accumulation has not changed either.
    steady = len(state.place.history) == 1
    if done == logged * window and (steady or accumulation):
        rule = f"{name} step N is the {window} loader steps from {n}*{window} on."
    elif (batches := _steady_epoch(state)) and _updates(done, batches, window) == logged:
        updates = -(-batches // window)
        rule = (
            f"An epoch has {batches} batches and {updates} optimizer steps, the last one short, "
            f"so {name} step N is up to {window} loader steps from "
            f"{n}//{updates}*{batches} + {n}%{updates}*{window} on."
        )
    else:
        each = accumulation or "as many as are accumulated"
        rule = (
            f"{name} step {logged - 1 + first} ended with loader step {done - 1}. Count back from "
            f"there: each takes {each}, or fewer at an epoch's end."
        )
    return f"{counted} With gradient accumulation: {rule}"


def _steady_epoch(state: State) -> int | None:
    """The batches of each epoch, if the run has had one layout and no jump."""
    history, order = state.place.history, rebuild_order(state)
    if order is None or len(history) != 1 or history[0][:3] != (0, 0, 0):
        return None
    return count_steps(order.length, history[0].layout)


def _updates(steps: int, batches: int, window: int) -> int:
    epochs, rest = divmod(steps, batches)
    return epochs * -(-batches // window) + -(-rest // window)


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value <= MAX_COUNT else None
