"""How far a sharded stream has been read: the value that the ledger keeps for it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from seekloader.errors import MAX_COUNT, StateError
from seekloader.sharded.arrangement import Arrangement
from seekloader.sharded.front import Front
from seekloader.sharded.mixture import LaneMixture, SourceCounts
from seekloader.sharded.slots import Appends
from seekloader.sharded.windows import Anchor
from seekloader.state.history import Place

Anchors = Mapping[tuple[int, int], Anchor]
"""By source, and by that source's own lane."""

_NO_ANCHORS: Anchors = {}
_KEPT_EPOCHS = 64
FEW_LANES = 32  # Each rank keeps track of all, so that its state always resumes on other ranks.
_PAST_ALL_SHARDS = MAX_COUNT // 4  # a slot
_EARLIER = "Load a checkpoint from before that place."


class PastStep(NamedTuple):
    """What one rank got of a step, and where that step began."""

    position: int
    turns: list[int]
    anchors: Anchors


class LaneState(NamedTuple):
    """All ranks have the same, but for the anchors, the counts and the lead."""

    arrangement: Arrangement
    epoch: int
    front: Front
    origin: int
    """The epoch that seeds the shuffles. An endless stream keeps it, and goes on where it was."""
    offset: int
    """The turn at which `epoch` began."""
    appends: tuple[Appends, ...]
    counts: SourceCounts | None
    """None unless it is a mixture."""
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
    spent: tuple[int, ...] = ()
    """The lanes that are read to their end, though nothing says how many samples they had."""
    own: Sequence[int] = ()
    """The lanes of the rank that it has been `taken_over` for."""
    opening: Anchors = _NO_ANCHORS
    """The anchors when an endless stream's epoch began, for another pass over it."""

    @classmethod
    def blank(cls, arrangement: Arrangement, front: Front, epoch: int, mixed: bool) -> "LaneState":
        lanes, sources = arrangement.lanes, len(arrangement.widths)
        counts = SourceCounts.zeros(arrangement, range(lanes)) if mixed else None
        return cls(arrangement, epoch, front, epoch, 0, ((),) * sources, counts, {})

    @property
    def position(self) -> int:
        return self.front.total - self.offset

    def knows(self, lane: int) -> bool:
        """Whether `taken` can be asked of it."""
        if self.front.partial is not None:
            return lane in self.front.partial.taken
        return self.counts is None or self.counts.has(lane % self.front.lanes)

    def taken(self, source: int, lane: int) -> int:
        if self.counts is None:
            return self.front.taken(lane)
        n, lane = divmod(lane, self.front.lanes)
        return Front(self.arrangement.widths[source], int(self.counts.of(lane)[source])).taken(n)

    def anchor(self, source: int, lane: int) -> Anchor:
        return self.anchors.get((source, lane)) or Anchor(0, lane)

    def with_anchors(
        self, found: Iterable[tuple[tuple[int, int], Anchor]], are_behind: bool = False
    ) -> "LaneState":
        """With the latest of `found` for each lane, of those that it has come to.

        A partial front keeps all until it is whole.
        """
        anchors: dict[tuple[int, int], Anchor] = {}
        are_behind |= self.front.partial is not None
        for (source, lane), anchor in found:
            if are_behind or (self.knows(lane) and anchor.first <= self.taken(source, lane)):
                anchors[source, lane] = max(anchor, anchors.get((source, lane), anchor))
        return self._replace(anchors=anchors)

    def with_spent(self, lanes: Iterable[int]) -> "LaneState":
        spent = tuple(sorted(lanes))
        past_all = -(-_PAST_ALL_SHARDS // self.front.lanes) * self.front.lanes
        ends = {(0, lane): Anchor(self.taken(0, lane), past_all + lane) for lane in spent}
        return self._replace(anchors={**self.anchors, **ends}, spent=spent)

    def taken_over(
        self,
        own: Sequence[int],
        endless: bool,
        mixture: LaneMixture | None,
        seed: int,
        joined: "JoinedLanes | None",
    ) -> "LaneState":
        """For a rank that reads the lanes `own`. It takes what it lacks from `joined`.

        Of many endless lanes it keeps only those, so that a step costs the same on any ranks.
        """
        state, lanes = self, self.front.lanes
        kept = own if endless and lanes > FEW_LANES else range(lanes)
        joined = joined if joined is not None and joined.is_of(self, seed) else None
        if mixture is not None:
            state = self._replace(counts=self._counts_in(kept, mixture, seed, joined))
        known = [self.anchors, *([joined.lanes.anchors] if joined else [])]
        keys = self.arrangement.within(kept)
        found = ((key, anchors[key]) for anchors in known for key in keys if key in anchors)
        # To check them would mean to count in all columns.
        has_columns = self.front.columns is not None and self.front.is_even
        are_behind = has_columns and not (joined and joined.lanes.front.total > self.front.total)
        return state.with_anchors(found, are_behind)._replace(own=own)

    def _counts_in(
        self, lanes: Sequence[int], mixture: LaneMixture, seed: int, joined: "JoinedLanes | None"
    ) -> SourceCounts:
        assert self.counts is not None
        if all(map(self.counts.has, lanes)):
            return self.counts.only(lanes)
        if joined and joined.mixture and (earlier := joined.lanes.counts) is not None:
            turn = joined.lanes.front.total
            is_known = mixture.has_past_of(joined.mixture, turn) and turn <= self.front.total
            if is_known and all(map(earlier.has, lanes)):
                return mixture.moved(seed, earlier.only(lanes), turn, self.front.total)
        if mixture.known_from:
            raise StateError(
                "This rank is to read lanes of the mixture that others have read so far, and "
                "cannot work out their places: the weights have changed too often for all to be on "
                "record. Load a state from loader.gather_state()."
            )
        zeros = SourceCounts.zeros(self.arrangement, lanes)
        return mixture.moved(seed, zeros, 0, self.front.total)

    def at_start(self) -> "LaneState":
        """That of the same epoch, with nothing taken. For a stream that ends."""
        return self._blank(self.epoch)._replace(appends=self.appends)

    def _blank(self, epoch: int) -> "LaneState":
        counts = self.counts and self.counts._replace(table=np.zeros_like(self.counts.table))
        blank = self.blank(self.arrangement, self.front.at(0), epoch, mixed=False)
        return blank._replace(counts=counts, own=self.own)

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
        return moved.with_anchors((*moved.opening.items(), *moved.anchors.items()))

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


class JoinedLanes(NamedTuple):
    """The lanes of a state that was loaded or gathered. A rank that takes over starts there."""

    lanes: LaneState
    mixture: LaneMixture | None
    seed: int
    is_whole: bool
    """Whether it has every rank's."""

    def is_of(self, state: LaneState, seed: int) -> bool:
        """Whether its lanes have the same samples."""
        ours = self.lanes
        same = (ours.arrangement, ours.origin, ours.appends, self.seed)
        return same == (state.arrangement, state.origin, state.appends, seed) and not ours.spent
