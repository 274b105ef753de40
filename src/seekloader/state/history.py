"""A run's place, and the records that let any of its steps be found again."""

import zlib
from bisect import bisect_left
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from seekloader.orders.backlog import Backlog, EpochRows
from seekloader.orders.dealing import NO_BACKLOG, Layout, Step
from seekloader.orders.edits import (
    Edits,
    Exclusion,
    Growth,
    compacted,
    excluded,
    revisions_with,
    with_edit,
)
from seekloader.orders.keys import digest

MAX_RECORDS = 64
MAX_EDITED_RECORDS = 1024
"""Each edit adds a record, and a loop may exclude rows at every step."""
MAX_RAMP_RECORDS = 4096
"""Each change of layout makes room for itself and for one jump, up to this many records."""
_COMPARED_ROWS = 8192  # of a backlog, spread evenly: one for each step that can have been open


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
        return self.epoch, self.position, self.backlog.size

    def records_before(self, step: int) -> tuple[Record, ...]:
        return self.history[: bisect_left(self.history, step, key=attrgetter("step"))]

    def moved(self, epoch: int, position: int = 0, backlog: Backlog | None = None) -> "Place":
        """The place after a jump. The backlog comes along unless another is given."""
        place = self._replace(epoch=epoch, position=position, backlog=backlog or self.backlog)
        return self if place.ahead == self.ahead else place.recorded()

    def after(self, step: Step, count: int = 1) -> "Place":
        """The place after `step`, which may stand for `count` steps in a row."""
        epoch, _, number, history, backlog, edits = self
        epoch, stop = (epoch + 1, 0) if step.last else (epoch, step.stop)
        backlog = backlog.after(step.backlog) if step.backlog else backlog
        return tuple.__new__(Place, (epoch, stop, number + count, history, backlog, edits))

    def forgetting(self) -> "Place":
        """The same place in another order, in which earlier steps cannot be looked up."""
        exclusions = tuple(edit for edit in self.edits if isinstance(edit, Exclusion))
        backlog = Backlog(part.listed() for part in self.backlog.parts)
        return self._replace(history=(), backlog=backlog, edits=exclusions)

    def recorded(self) -> "Place":
        """The same place, on record as one that the steps before it do not lead to."""
        return self.dealt_in(self.history[-1].layout, jumped=True) if self.history else self

    def dealt_in(self, layout: Layout, jumped: bool = False) -> "Place":
        """The same place, with `layout` on record for the steps from here on."""
        if self.history and self.history[-1].layout == layout and not jumped:
            return self
        record = Record(self.step, self.epoch, self.position, layout, self.backlog, len(self.edits))
        history = (*self.records_before(self.step), record)
        room = MAX_EDITED_RECORDS if self.edits else MAX_RECORDS
        if len(history) > room:
            room += 2 * sum(one.layout != other.layout for one, other in pairwise(history))
        return self._replace(history=history[-min(room, MAX_RAMP_RECORDS) :])

    def edited(self, edit: Exclusion | Growth) -> "Place":
        """The same place with the data changed. Edits that no record tells apart are merged."""
        backlog = self.backlog.without(edit.rows) if isinstance(edit, Exclusion) else self.backlog
        # A state names the backlog's rows by their positions at these revisions.
        counts = {one.version.excluded for one, _ in backlog.parts if isinstance(one, EpochRows)}
        needed = [revision for count in counts for revision in revisions_with(count, self.edits)]
        recorded = [record.revision for record in self.records_before(self.step)[-1:]]
        edits = with_edit(self.edits, edit, max(needed + recorded, default=0))
        place = self._replace(edits=edits, backlog=backlog).recorded()
        past = place.history[0].revision if place.history else len(place.edits)
        if needed or past <= len(place.history) // 16:  # Too few pay for renumbering all records.
            return place
        first_epoch = min([place.epoch, *(record.epoch for record in place.history)])
        merged = compacted(place.edits[:past], first_epoch)
        if (fewer := past - len(merged)) <= 0:
            return place
        history = (record._replace(revision=record.revision - fewer) for record in place.history)
        return place._replace(history=tuple(history), edits=merged + place.edits[past:])


def fingerprint(place: Place) -> int:
    """Equal on ranks that have the same edits and backlog."""
    if not (place.edits or place.backlog.size):
        return 0
    growths = [edit for edit in place.edits if isinstance(edit, Growth)]
    backlog = place.backlog
    rows = backlog.size, backlog.take(range(0, backlog.size, 1 + backlog.size // _COMPARED_ROWS))
    return zlib.crc32(repr((growths, digest(excluded(place.edits)), rows)).encode())
