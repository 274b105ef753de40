"""How far a sharded stream has been read: the value that the ledger keeps for it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from seekloader.core.errors import StateError
from seekloader.core.history import Place
from seekloader.core.keys import Indices
from seekloader.core.lane_mixture import LaneMixture
from seekloader.core.lanes import Front
from seekloader.core.shards import Growth
from seekloader.loading.sources.sharded.lane import Anchor

Anchors = Mapping[tuple[int, int], Anchor]
"""By source and lane."""


class Reading(NamedTuple):
    """All ranks have the same, but for the anchors."""

    epoch: int
    front: Front
    origin: int
    """The epoch that seeds the shuffles. An endless stream keeps it, and goes on where it was."""
    offset: int
    """The turn at which `epoch` began."""
    growth: tuple[Growth, ...]
    counts: Indices | None
    """In a mixture, the samples taken, by source and lane."""
    anchors: Anchors

    @classmethod
    def blank(cls, epoch: int, lanes: int, sources: int, mixed: bool) -> "Reading":
        counts = np.zeros((sources, lanes), np.int64) if mixed else None
        return cls(epoch, Front(lanes), epoch, 0, ((),) * sources, counts, {})

    @property
    def position(self) -> int:
        return self.front.total - self.offset

    def taken(self, source: int, lane: int) -> int:
        return self.front.taken(lane) if self.counts is None else int(self.counts[source, lane])

    def anchor(self, source: int, lane: int) -> Anchor:
        return self.anchors.get((source, lane)) or Anchor(0, lane)

    def toward(
        self, place: Place, endless: bool, mixture: LaneMixture | None, seed: int
    ) -> "Reading":
        """The reading at `place`. For a stream that ends, the nearest that is known before it."""
        if place[:2] == (self.epoch, self.position):
            return self
        blank = self.blank(place.epoch, self.front.lanes, len(self.growth), mixture is not None)
        if not endless:
            if place.epoch != self.epoch:
                return blank
            return self if place.position > self.position else blank._replace(growth=self.growth)
        start = self if place.epoch >= self.epoch else blank
        offset = start.front.total if place.epoch > start.epoch else start.offset
        turn, counts = offset + place.position, start.counts
        if mixture is not None and counts is not None:
            if turn and turn < start.front.total and not mixture.knows(seed, turn):
                raise StateError(
                    f"The mixture cannot go back to position {place.position}: its weights there "
                    "are no longer on record. Load a checkpoint from before that position."
                )
            counts = mixture.moved(seed, counts, start.front.total, turn) if turn else blank.counts
        front = Front(self.front.lanes, turn)
        moved = start._replace(epoch=place.epoch, front=front, offset=offset, counts=counts)
        anchors = {key: a for key, a in start.anchors.items() if a.first <= moved.taken(*key)}
        return moved._replace(anchors=anchors)
