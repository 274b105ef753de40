"""Changes to the data under a run: reading rows to exclude, and fitting a state to longer data."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from seekloader.errors import START_OVER, StateError, damaged
from seekloader.orders.backlog import EpochRows, ListedRows, Part
from seekloader.orders.edits import MAX_EXCLUDED, Edits, Growth, excluded_rows
from seekloader.orders.keys import Indices
from seekloader.orders.order import NativeOrder, SubsetOrder
from seekloader.state.format import Identity, State, check_identity
from seekloader.state.history import Place

_TOO_MANY = (
    f"A run can exclude at most {MAX_EXCLUDED} rows, since its state lists them. To leave out "
    "more, give a new run a Subset of the dataset."
)
_AT_A_TIME = 2**16


def new_exclusions(indices: Any, size: int, edits: Edits) -> Indices:
    """Those of `indices` that are not excluded yet, rising. The dataset has `size` rows."""
    parts = [_as_rows(part, size) for part in _in_parts(indices)]
    rows, before = np.unique(np.concatenate(parts)), excluded_rows(edits)
    rows = rows[~before.hold(rows)]
    if len(rows) + len(before) > MAX_EXCLUDED:
        raise ValueError(_TOO_MANY)
    return rows


def _in_parts(indices: Any) -> Iterator[Any]:
    """An iterator may have no end, so it is read only up to the limit."""
    if hasattr(indices, "tolist") and not isinstance(indices, np.ndarray):
        indices = indices.tolist()
    if isinstance(indices, np.ndarray | list | tuple) or not isinstance(indices, Iterable):
        yield indices
        return
    if isinstance(indices, range) and indices[MAX_EXCLUDED:]:
        raise ValueError(_TOO_MANY)
    values = iter(indices)
    for _ in range(MAX_EXCLUDED // _AT_A_TIME + 1):
        yield (part := list(islice(values, _AT_A_TIME)))
        if len(part) < _AT_A_TIME:
            return
    raise ValueError(_TOO_MANY)


def _as_rows(indices: Any, size: int) -> Indices:
    rows = np.asarray(indices)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise TypeError(
            f"indices must be a flat sequence of integers, but got values of type {rows.dtype} in "
            f"shape {rows.shape}. For a mask, pass its nonzero positions."
        )
    if (outside := rows[(rows < 0) | (rows >= size)]).size:
        raise ValueError(f"Cannot exclude index {outside[0]}: the dataset has {size} rows.")
    return rows.astype(np.int64)


def over_appended(state: State, order: NativeOrder) -> State:
    """`state` as that of a run that has taken in the further rows of `order` at its cursor."""
    saved, place = state.identity, state.place
    here = Identity(order.kind, order.size, order.params())
    first = order.part(0, saved.size) if saved.size else None
    if first is not None and state.borrowed is None:
        check_identity(saved, Identity(first.kind, first.size, first.params()))
        growth = Growth(place.epoch, place.position, saved.size)
        return state._replace(identity=here, place=place.edited(growth))
    inherited = state.borrowed is not None and state.borrowed.get("epoch") == place.epoch
    # A draw owes nothing to those before it, and an inherited epoch that is over owes nothing.
    if first is not None and not inherited:
        return over_appended(state._replace(borrowed=None, place=place.forgetting()), order)
    if not (order.replacement and saved.params.get("replacement")) or inherited:
        need_epoch_start(state)
    return state._replace(identity=here, place=place.forgetting(), borrowed=None)


def need_epoch_start(state: State) -> None:
    if state.place.position:
        raise StateError(
            f"This state was saved in mid-epoch, in an order ({state.identity.kind}) that new "
            "rows change all through, so the unread rows cannot be told. Finish the epoch on the "
            f"old data: a state from between two epochs loads with appended=True. {START_OVER}"
        )


def check_edits(place: Place, order: NativeOrder | None, batched: bool) -> None:
    """Refuse edits and backlogs that this sampler cannot have had. A custom one has no order."""
    sizes = [edit.size for edit in place.edits if isinstance(edit, Growth)]
    if order is None:
        sound = not place.edits
    else:
        growths = (edit for edit in place.edits if isinstance(edit, Growth))
        sound = all(0 < one.size >= one.position for one in growths)
        sound &= [*sizes, order.size] == sorted({*sizes, order.size})
        sound &= not sizes or order.part(0, 1) is not None
    for backlog in (place.backlog, *(record.backlog for record in place.history)):
        sound &= all(_fits(part, order, batched) for part in backlog.parts)
    if not sound:
        raise damaged("its open, appended or excluded rows do not fit this sampler")


def _fits(part: Part, order: NativeOrder | None, batched: bool) -> bool:
    source, picks = part
    if isinstance(source, EpochRows):
        return order is not None and source.positions(picks[-1:])[0] < order.length_of(
            source.number
        )
    rows = part.rows if isinstance(source, ListedRows) else []
    in_range = order is None or all(_is_row(row, order) for row in rows)
    return in_range and bool(source.ends.size) == batched


def _is_row(row: Any, order: NativeOrder) -> bool:
    return type(row) is int and (isinstance(order, SubsetOrder) or 0 <= row < order.size)
