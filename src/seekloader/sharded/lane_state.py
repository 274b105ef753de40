"""How far a sharded stream has been read: the value that the ledger keeps for it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from seekloader.errors import MAX_COUNT, StateError
from seekloader.orders.keys import Indices
from seekloader.sharded.lane import Anchor
from seekloader.sharded.lanes import Appends, Front
from seekloader.sharded.mixture import LaneMixture
from seekloader.state.history import Place

Anchors = Mapping[tuple[int, int], Anchor]
"""By source and lane."""

_NO_ANCHORS: Anchors = {}
_KEPT_EPOCHS = 64
_PAST_ALL_SHARDS = MAX_COUNT // 4  # a slot
_EARLIER = "Load a checkpoint from before that place."


class PastStep(NamedTuple):
    """What one rank got of a step, and where that step began."""

    position: int
    turns: list[int]
    anchors: Anchors


class LaneState(NamedTuple):
    """All ranks have the same, but for the anchors and the lead."""

    epoch: int
    front: Front
    origin: int
    """The epoch that seeds the shuffles. An endless stream keeps it, and goes on where it was."""
    offset: int
    """The turn at which `epoch` began."""
    appends: tuple[Appends, ...]
    counts: Indices | None
    """In a mixture, the samples taken, by source and lane."""
    anchors: Anchors
    offsets: tuple[tuple[int, int], ...] = ()
    """Other epochs of an endless stream, each with its `offset`."""
    lead: tuple[PastStep, ...] = ()
    """This rank's latest steps, as many as it may be ahead of the ranks that share its lanes.

    With tail="exact", it gains one with each step that has no batch for it. The epoch's last counts
    too, since a loop cannot tell whether the others had one there.
    """
    given: frozenset[int] = frozenset()
    """Turns beyond the front that a rank with a lead was handed before the resume."""
    reached: int = 0
    """The turn that an earlier pass over this epoch came to. The next epoch begins no sooner."""
    pads_apart: bool = False
    """See `LaneDealer`. It holds for the whole run."""
    opening: Anchors = _NO_ANCHORS
    """The anchors when an endless stream's epoch began, for another pass over it."""

    @classmethod
    def blank(cls, epoch: int, lanes: int, sources: int, mixed: bool) -> "LaneState":
        counts = np.zeros((sources, lanes), np.int64) if mixed else None
        return cls(epoch, Front(lanes), epoch, 0, ((),) * sources, counts, {})

    @property
    def position(self) -> int:
        return self.front.total - self.offset

    @property
    def consumed(self) -> list[int]:
        """The samples taken of each source of a mixture."""
        assert self.counts is not None
        return [int(count) for count in self.counts.sum(axis=1)]

    def taken(self, source: int, lane: int) -> int:
        return self.front.taken(lane) if self.counts is None else int(self.counts[source, lane])

    def anchor(self, source: int, lane: int) -> Anchor:
        return self.anchors.get((source, lane)) or Anchor(0, lane)

    @property
    def spent(self) -> list[int]:
        """The lanes that are read to their end, though nothing says how many samples they had."""
        return sorted(key[1] for key, at in self.anchors.items() if at.slot >= _PAST_ALL_SHARDS)

    def with_spent(self, lanes: Iterable[int]) -> "LaneState":
        past_all = -(-_PAST_ALL_SHARDS // self.front.lanes) * self.front.lanes
        ends = {(0, lane): Anchor(self.taken(0, lane), past_all + lane) for lane in lanes}
        return self._replace(anchors={**self.anchors, **ends})

    def at_start(self) -> "LaneState":
        """That of the same epoch, with nothing taken. For a stream that ends."""
        return self._blank(self.epoch)._replace(appends=self.appends)

    def _blank(self, epoch: int) -> "LaneState":
        blank = self.blank(epoch, self.front.lanes, len(self.appends), self.counts is not None)
        return blank._replace(pads_apart=self.pads_apart)

    def toward(
        self, place: Place, endless: bool, mixture: LaneMixture | None, seed: int
    ) -> "LaneState":
        """The state at `place`. For a stream that ends, the nearest that is known before it."""
        if (place.epoch, place.position) == (self.epoch, self.position):
            return self
        blank = self._blank(place.epoch)
        if not endless:
            if place.epoch != self.epoch:
                return blank
            return self if place.position > self.position else self.at_start()
        if place.epoch < self.origin or not (self.front.total or self.offsets or self.reached):
            # As a run that begins with that epoch.
            moved = blank
        else:
            moved = self.in_epoch(place.epoch) if place.epoch != self.epoch else self
        turn, counts = moved.offset + place.position, self.counts
        if mixture is not None and counts is not None:
            if turn < min(self.front.total, mixture.known_from):
                raise StateError(
                    f"The mixture cannot go back to position {place.position} of epoch "
                    f"{place.epoch}: its weights there are no longer on record. {_EARLIER}"
                )
            counts = mixture.moved(seed, counts, self.front.total, turn) if turn else blank.counts
        moved = moved._replace(front=Front(self.front.lanes, turn), counts=counts)
        known = (*moved.opening.items(), *moved.anchors.items())
        return moved._replace(anchors={key: a for key, a in known if a.first <= moved.taken(*key)})

    def unchecked(self) -> "LaneState":
        """Without what was seen of the open shards, which may then have changed."""
        anchors = {key: Anchor(anchor.first, anchor.slot) for key, anchor in self.anchors.items()}
        return self._replace(anchors=anchors, opening={}, reached=0)

    def in_epoch(self, epoch: int, as_before: bool = False) -> "LaneState":
        """The same turn of an endless stream, counted from the start of `epoch`.

        A later epoch begins here, unless it has run already and is wanted `as_before`.
        """
        offsets = {self.origin: 0, **dict(self.offsets), self.epoch: self.offset}
        if epoch > self.epoch and not (as_before and epoch in offsets):
            offsets = {n: turn for n, turn in offsets.items() if n <= self.epoch}
            offsets[epoch] = max(self.front.total, self.reached)
        if epoch not in offsets:
            raise StateError(
                f"An endless stream cannot go back to epoch {epoch}: it knows only where its first "
                f"epoch began, and the last {_KEPT_EPOCHS} that it has run. {_EARLIER}"
            )
        offset = offsets.pop(epoch)
        offsets.pop(self.origin, None)
        kept = tuple(sorted(offsets.items())[-_KEPT_EPOCHS:])
        return self._replace(epoch=epoch, offset=offset, offsets=kept, reached=0)

    def handed(self, since: "LaneState", turns: list[int], gains: bool) -> "LaneState":
        """With the step from `since` as the latest of the `lead`, which `gains` one or none."""
        lead = (*since.lead, PastStep(since.position, turns, since.anchors))
        return self._replace(lead=lead if gains else lead[1:])
