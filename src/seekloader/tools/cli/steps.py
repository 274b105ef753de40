"""A step's rows, from a state alone."""

import json
from typing import NamedTuple

from seekloader.errors import damaged
from seekloader.orders.edits import edited
from seekloader.orders.order import Order
from seekloader.samplers.editing import check_edits
from seekloader.state.catalog import rebuild_order
from seekloader.state.format import SHARDED, State
from seekloader.state.history import locate

_TORCH_SHUFFLE = "torch-distributed"
_MAX_TABLE = 2**28
_MAX_ROWS = 2**22
_MAX_CONTAINERS = 256


class Rows(NamedTuple):
    epoch: int
    position: int
    indices: list[int]


class Unknown(Exception):
    """The state is sound, but does not tell this step's rows."""


def check_place(state: State) -> None:
    """Refuse what `decode` cannot know to be wrong without the order."""
    if sum(map(json.dumps(state.identity.params).count, "[{")) > _MAX_CONTAINERS:
        raise damaged("params is nested absurdly")
    order = rebuild_order(state)
    if order is None:
        return
    for position in (state.place.position, *(record.position for record in state.place.history)):
        if position > order.length:
            raise damaged(f"position {position} is not inside an epoch of {order.length}")
    if not order.batched and not all(record.layout.batch_size for record in state.place.history):
        raise damaged("a batch size in history is 0")
    check_edits(state.place, order, order.batched)


def rows_at(state: State, step: int) -> Rows:
    order, seed, place = _order(state, step), state.seed, state.place
    try:
        found = locate(
            place, step, lambda n, revision: edited(order, seed, n, place.edits, revision)
        )
    except ValueError as error:
        raise Unknown(str(error)) from None
    if found.step.size > _MAX_ROWS:
        raise damaged(f"step {step} would hold {found.step.size} samples")
    return Rows(found.epoch, found.queue.cursor(found.step.start), found.indices())


def _order(state: State, step: int) -> Order:
    kind, size, _ = state.identity
    ask = f"Build the loader as in training, load the state, and call loader.indices_at({step})."
    if kind == SHARDED:
        raise Unknown(
            "A sharded stream's samples have no indices. Load a state from before the step, and "
            "call loader.skip() up to it."
        )
    order = rebuild_order(state)
    if (kind == _TORCH_SHUFFLE or state.borrowed is not None) and size > _MAX_TABLE:
        raise Unknown(f"Its order takes a table of all {size} rows, too large to build here. {ask}")
    # Only these two orders need torch.
    if kind == _TORCH_SHUFFLE:
        from seekloader.samplers.custom.stock import TorchShuffleOrder

        seed = state.extra.get("seed") if isinstance(state.extra, dict) else None
        order = TorchShuffleOrder(size, seed).restored(state.extra, 0, 0)  # type: ignore[arg-type]
    if order is None:
        raise Unknown(f"Its order depends on data that a state does not hold. {ask}")
    if state.borrowed is not None:
        from seekloader.samplers.inherited import with_inherited

        if order.length > _MAX_TABLE:
            raise Unknown(f"Its epochs are too long to draw again here. {ask}")
        order = with_inherited(order, state.borrowed)
    return order
