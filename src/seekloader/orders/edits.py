"""What has been done to the data under a run: rows excluded, and rows appended.

Edits are only ever added, so a count of them, a "revision", names the data as it was at some step.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from seekloader.orders.epochs import PureEpoch
from seekloader.orders.growth import Cut, grown
from seekloader.orders.holes import without_rows
from seekloader.orders.keys import Indices
from seekloader.orders.order import MAX_FOUND, Order

MAX_EXCLUDED = MAX_FOUND


@dataclass(frozen=True, eq=False)
class Exclusion:
    rows: Indices
    """Rising, and in no earlier exclusion."""


class Growth(NamedTuple):
    """The data had `size` rows until it grew, with the cursor at (epoch, position)."""

    epoch: int
    position: int
    size: int


Edits = tuple[Exclusion | Growth, ...]


def excluded(edits: Edits) -> Indices:
    """All excluded rows, rising."""
    parts = [edit.rows for edit in edits if isinstance(edit, Exclusion)]
    return np.sort(np.concatenate([np.empty(0, np.int64), *parts]), kind="stable")


def edited(order: Order, seed: int, epoch: int, edits: Edits, revision: int) -> PureEpoch:
    """An epoch as it was after `revision` of the edits. `order` is over the data of today."""
    if not edits:
        return PureEpoch(order, seed, epoch)
    later = (edit.size for edit in edits[revision:] if isinstance(edit, Growth))
    size = next(later, order.size)
    cuts: list[Cut] = []
    for edit in reversed(edits[:revision]):
        if isinstance(edit, Growth):
            if edit.epoch != epoch or not edit.position:
                break
            cuts.insert(0, Cut(edit.position, edit.size, cuts[0].before if cuts else size))
    return without_rows(grown(order, size, cuts), seed, epoch, excluded(edits[:revision]))


def compacted(edits: Edits, first_epoch: int) -> Edits:
    """As few edits as have the same effect on `first_epoch` and the epochs after it."""
    growths = [edit for edit in edits if isinstance(edit, Growth)]
    over = [n for n, edit in enumerate(growths) if edit.epoch < first_epoch or not edit.position]
    rows = excluded(edits)
    return (*growths[max(over, default=-1) + 1 :], *([Exclusion(rows)] if rows.size else ()))
