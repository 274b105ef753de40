"""A run's place, and the records that let any of its steps be found again."""

import zlib
from typing import Any, NamedTuple

import numpy as np

from seekloader.orders.dealing import (
    NO_BACKLOG,
    Backlog,
    Layout,
    Step,
)
from seekloader.orders.edits import Edits, Exclusion, Growth, compacted

MAX_RECORDS = 64
MAX_EDITED_RECORDS = 1024
"""Each edit adds a record, and a loop may exclude rows at every step."""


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


def fingerprint(place: Place) -> int:
    """Equal on ranks that have the same edits and backlog."""
    parts = [_write_edit(edit) for edit in place.edits]
    return zlib.crc32(repr((parts, place.backlog)).encode()) if parts or place.backlog.rows else 0


def _write_edit(edit: Exclusion | Growth) -> dict[str, Any]:
    if isinstance(edit, Growth):
        return {"appended": edit}
    return {"excluded": np.diff(edit.rows, prepend=0).tolist()}
