"""How far the lanes of a stream that ends are known to go, and how the ranks tell each other.

A rank plans a step only when it knows that every lane has the samples for it. So all ranks plan the
same steps, and end together. There are three ways to know, each dearer than the one before:

1. Every half window there is a *milestone*, with a counter in the store. Each rank adds itself once
   its lanes reach that far, so that one request tells of all lanes, however many ranks there are.
   Once lanes have ended, a wide run goes on so, with `Targets`.
2. Each rank also posts the lengths of its lanes. These are read where no counter tells, or if one
   is long in filling.
3. What a rank is not told, it finds out by reading the lane itself.

The timers here only choose among these ways to the same answer.
"""

import json
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal

import numpy as np

from seekloader.errors import MAX_COUNT
from seekloader.orders.keys import Indices
from seekloader.ranks.store import SharedKeys
from seekloader.sharded.columns import Columns
from seekloader.sharded.front import Front, LaneEnds
from seekloader.sharded.lane_state import LaneState
from seekloader.sharded.lanes import LaneDealer
from seekloader.sharded.milestones import ENDS_BEFORE, Milestones, Targets
from seekloader.sharded.pass_store import LOOK, PassStore, other_samples, read_all

Doing = Literal["reading", "training", "gone"]

PATIENCE = {"reading": 300.0, "training": 1.0, "gone": 0.0, "starting": 0.5, "resuming": 5.0}
"""Seconds to wait for a rank, by what it last said that it was doing, or else by the place.

One that is reading will have news when it is done. One that has gone back to its loop may be
waiting there for this rank. One that is silent may never come, if this pass is a look at the data:
to stand in for it is cheap at an epoch's start, but elsewhere may replay a lane.
"""
_SOON_COUNTED = 2**17  # turns of a mixture, for which no rank is worth waiting


def pause(waited: float) -> None:
    time.sleep(min(1e-4 + waited / 20, 0.05))


class LaneLengths:
    """What one rank knows of the lanes' lengths.

    Args:
        store: None if the ranks cannot talk.
        held: The samples in one window of every lane.
        depth: The steps that are planned ahead. None if the others may not be at this place.
    """

    def __init__(
        self,
        dealer: LaneDealer,
        state: LaneState,
        store: PassStore | None,
        held: int,
        depth: int | None,
    ) -> None:
        front = state.front
        self._dealer, self._store, self._start, self._state = dealer, store, front, state
        self.ended = LaneEnds(front.lanes)
        # The samples that each lane is known to have, or MAX_COUNT if it is among those.
        self._known = np.zeros(front.lanes, np.int64)
        self._sure = front.total  # No lane of an even front ends below this turn.
        self._planned = front  # the furthest that the lanes have been said to reach
        self._lags = True  # whether `_known` may be behind that
        partition = dealer.partition_lanes
        self._reported = dealer.reported_lanes
        own = partition if len(partition) == 1 else self._reported
        self.followed = set(dealer.counted_lanes if store is None else own)
        """The lanes that this rank reads whether or not it is dealt samples of them."""

        step = dealer.layout.batch_size * dealer.layout.world_size
        self._look = LOOK * step
        # What may be a look at another stream is believed for one step more than a look takes, and
        # the one after that. Its word that a lane goes on is taken, and `learn` raises if it was
        # wrong. Its word that a lane ends is not.
        self._opening = self._look + 2 * step
        self._said: dict[int, int] = {}
        self._said_to_end: set[int] = set()

        stride = max(held // 2, step)
        self._milestones = Milestones(dealer.rank, front.total, self._opening, stride)
        self._may_count = store is not None and depth is not None and not dealer.apart
        self._counts = self._may_count and front.is_even
        self._targets: Targets | None = None
        if self._may_count and front.is_wide:
            self._targets = Targets(dealer, stride, state.arrangement.windows[0], depth or 0)
        self._awaits_targets = True
        self._gaps = -1, MAX_COUNT, MAX_COUNT  # a horizon, and `_first_gaps` as of that
        self._counted = 0  # the turn of the latest milestone that all ranks have reached
        self._reads_posts = not self._counts

        self._has_news = True
        self._last_even = 0, list[int]()  # a total and the counts at that, for `_learn_columns`
        self._posted: tuple[Doing, bool] = "training", True
        self._doing: dict[int, str | None] = {}
        self._given_up: set[int] = set()
        # So a resume hands its first batch over before it has replayed the lanes of later ones.
        followed = front.counts() if store is None else {n: front.taken(n) for n in self.followed}
        for lane in self.followed:
            anchor = state.anchor(0, lane)
            self.learn(lane, max(anchor.first + anchor.seen, int(followed[lane])), ended=False)

    def learn(self, lane: int, known: int, ended: bool) -> None:
        if lane in self.ended or lane not in self._dealer.counted_lanes:
            return
        if ended:
            if known < (planned := self._planned.taken(lane)):
                known = self._start.taken(lane)  # `seek` goes on in a shard that has shrunk.
                if known < planned:
                    raise other_samples(lane)
            self.ended.add(lane, known)
            self._known[lane], self._sure = MAX_COUNT, 0
        elif known > self._count(lane):
            self._known[lane] = known
        else:
            return
        self._has_news |= lane in self.followed

    def prepare(self, front: Front, samples: int) -> None:
        """Before so many are dealt from `front`, which takes all lanes' counts if one ends."""
        may_lack = self._lags and front.columns is not None and self.ended
        if may_lack and not self._dealer.stays_even(front, self.ended, samples):
            self._catch_up()

    def reach(self, front: Front) -> bool:
        """Whether all lanes are known to reach `front`. If so, a step will rely on that."""
        self._milestones.want(front.total)
        if not (front.is_even and front.total <= max(self._counted, self._sure)) and (
            (front.is_even and not self._reads_posts) or self._unsure(front).size
        ):
            return False
        self._planned = front
        return True

    def note_step(self, before: Front, after: Front) -> None:
        """All ranks plan this step."""
        if self._targets is not None and not before.is_even and before.total > self._opening:
            self._targets.note_step(before, after)

    def rounded(self, lane: int, count: int) -> int:
        """How far to read a lane so that the others learn that it has `count` samples."""
        if not self._counts or self._start.columns is not None:
            return count
        return self._start.at(self._milestones.turn_after(count * self._dealer.lanes)).taken(lane)

    def due(self, front: Front, steps: int) -> dict[int, int]:
        """Likewise for lanes that keep no one pace, if so many `steps` may follow `front`."""
        if self._counts and front.is_even and front.columns is not None:
            layout = self._dealer.layout
            turn = front.total + steps * layout.batch_size * layout.world_size
            return self._short_of(front.at(self._milestones.turn_after(turn)))
        return self._lacking(self._targets.due()) if self._targets is not None else {}

    def must_read(self, reach: Mapping[int, int]) -> bool:
        """Whether to `reach` so far in some lanes will bring news of one that this rank reports."""
        going_on = (lane for lane in self._reported if lane not in self.ended)
        return any(reach.get(lane, 0) > self._count(lane) for lane in going_on)

    def to_read(self, front: Front, waited: float) -> dict[int, int]:
        """The lanes to read now, and how far. If there are none, it pauses for a moment."""
        if not self._reads_posts:
            found = self._short_of(front.at(self._milestones.turn_after(front.total)))
        elif not (found := self.due(front, 0) if self._targets and not self._counts else {}):
            lanes = self._stand_in_for(self._to_ask_about(front), waited)
            found = {lane: front.taken(lane) for lane in lanes}
        if not found:
            pause(waited)
        return found

    # Telling.

    def post(self, state: LaneState, doing: Doing = "training") -> None:
        """Tell what is known of the lanes that this rank reports, if there is any news."""
        self._state, front = state, state.front
        if self._store is None or not self._reported:
            return
        is_look, targets = front.total <= self._look, self._targets
        gaps = self._first_gaps(front) if front.is_even and self._may_count else None
        adds = gaps is not None and self._milestones.has_news(*gaps, is_look)
        meets = targets is not None and targets.has_news(self._known)
        before, self._posted = self._posted, (doing, is_look)
        if not (adds or meets or self._has_news or self._posted != before):
            return
        rows = [
            [lane, self._count(lane), lane in self.ended]
            for lane in (() if is_look and doing == "gone" else self._reported)
        ]
        if front.columns is not None and front.is_even:
            self._last_even = front.total, [*map(front.taken, self._reported)]
        post, self._has_news = json.dumps([doing, is_look, rows, *self._last_even]), False
        with suppress(RuntimeError):  # The process that served the store may have ended.
            if (keys := self._store.keys()) is not None:
                keys.store.set(str(self._dealer.rank), post)
                if adds and gaps is not None:
                    self._milestones.add(keys, *gaps, is_look)
                if meets and targets is not None:
                    targets.add(keys, self._known, self.ended)
                if is_look and doing == "gone":
                    self._milestones.withdraw(keys)
                if change := (doing == "reading") - (before[0] == "reading"):
                    keys.add("reading", change)

    def _first_gaps(self, front: Front) -> tuple[int, int]:
        """The first turn that the reported lanes may lack: of those that go on, and that end."""
        if self._has_news or self._gaps[0] != self._milestones.horizon:
            horizon, gaps = self._milestones.horizon, [MAX_COUNT, MAX_COUNT]
            for lane in self._reported:
                ends, turn = lane in self.ended, front.turn_of(lane, self._count(lane), horizon)
                gaps[ends] = min(gaps[ends], turn)
            self._gaps = horizon, gaps[False], gaps[True]
        return self._gaps[1:]

    # Asking.

    def enquire(self, front: Front, waited: float) -> None:
        """Ask the store whether the lanes reach `front`, for which this rank has `waited`."""
        self._counts &= front.is_even
        if self._counts:
            self._ask_counter(front.total, waited)
        elif self._targets is not None:
            self._ask_targets(self._targets, waited)
        self._reads_posts |= not self._counts
        if self._reads_posts:
            self._read_posts(self._to_ask_about(front))

    def _keys(self) -> SharedKeys | None:
        return None if self._store is None else self._store.keys()

    def _ask_counter(self, turn: int, waited: float) -> None:
        try:
            keys = self._keys()
            count = ENDS_BEFORE if keys is None else self._milestones.count(keys, turn)
            if count == self._dealer.reporters:
                self._counted, self._reads_posts = self._milestones.turn_after(turn), False
                self._lags = True
            elif count >= ENDS_BEFORE:  # In the opening, that may have been a look's word.
                self._counts, self._reads_posts = turn <= self._opening, True
            elif keys is not None and not self._reads_posts:
                self._reads_posts = self._is_overdue(keys, waited, self._counted > 0)
        except RuntimeError:
            self._counts = False

    def _ask_targets(self, targets: Targets, waited: float) -> None:
        try:
            keys = self._keys()
            met = None if keys is None else targets.met(keys)
            if met is None and self._awaits_targets:
                self._awaits_targets = keys is not None and not self._is_overdue(keys, waited, True)
        except RuntimeError:
            met = self._targets = None
        if met is not None:
            for lane, length in met.ends:
                self.learn(lane, length, ended=True)
            np.maximum(self._known, met.counts, out=self._known)
            self._awaits_targets = True

    def _is_overdue(self, keys: SharedKeys, waited: float, have_met: bool) -> bool:
        """Whether to wait no longer for a counter."""
        patience = 0 if self._given_up else PATIENCE["training" if have_met else self._silent]
        return waited >= patience and (waited >= PATIENCE["reading"] or not keys.count("reading"))

    def _to_ask_about(self, front: Front) -> list[int]:
        """The unsure lanes, but for those of which a target is soon to tell."""
        lanes = self._unsure(front)
        if self._targets is not None and self._awaits_targets and not front.is_even:
            lanes = self._targets.uncovered(lanes, front)
        listed: list[int] = lanes.tolist()
        return listed

    def _posts_of(self, ranks: list[int]) -> list[Any]:
        keys = self._keys() if ranks else None
        posts = [None] * len(ranks) if keys is None else read_all(keys, [*map(str, ranks)])
        parsed: list[Any] = json.loads(f"[{','.join(post or 'null' for post in posts)}]")
        return parsed

    def _read_posts(self, lanes: Iterable[int]) -> None:
        ranks = sorted({self._dealer.reporter(lane) for lane in lanes if lane not in self.followed})
        try:
            posts = self._posts_of(ranks)
        except RuntimeError:
            self._doing |= dict.fromkeys(ranks, "gone")
            return
        if ranks and self._planned.columns is not None:
            self._planned.counts()  # For `learn`. It is far quicker for all lanes at once.
        for rank, post in zip(ranks, posts, strict=True):
            doing, is_look, rows, *_ = post or (None, True, ())
            if self._doing.get(rank) is None and doing is not None:
                self._given_up.discard(rank)
            self._doing[rank] = doing
            for lane, count, ends in rows:
                self._said_to_end.discard(lane)
                if not is_look:
                    self.learn(lane, count, ends)
                    continue
                self._said[lane] = count
                if ends and count < self._opening:
                    self._said_to_end.add(lane)

    def _catch_up(self) -> None:
        """Enter what the lanes are known to have from the steps that have been planned."""
        front, self._lags = self._planned, False
        if front.columns is not None and front.is_even and front.total > _SOON_COUNTED:
            with suppress(RuntimeError):  # The process that served the store has ended.
                self._learn_columns(front.columns)
        np.maximum(self._known, front.counts(), out=self._known)

    def _learn_columns(self, columns: Columns) -> None:
        """To count in the other ranks' columns would take a time that grows with the run."""
        self.post(self._state)
        ranks = sorted({*map(self._dealer.reporter, range(columns.count))} - {self._dealer.rank})
        if not ranks or (keys := self._keys()) is None:
            return
        names, since = [*map(str, ranks)], time.monotonic()
        patience = 0 if self._given_up else PATIENCE[self._silent]
        while not keys.store.check(names) and (waited := time.monotonic() - since) < patience:
            pause(waited)
        for _, _, rows, total, taken in filter(None, self._posts_of(ranks)):
            columns.learn(total, {row[0]: count for row, count in zip(rows, taken, strict=False)})

    def _stand_in_for(self, lanes: list[int], waited: float) -> list[int]:
        """Those of the unsure `lanes` that this rank is to read itself."""
        if own := [lane for lane in lanes if lane in self.followed or lane in self._said_to_end]:
            return own
        for lane in lanes:  # One at a time, in case that the others turn up meanwhile.
            rank = self._dealer.reporter(lane)
            doing = self._doing.get(rank)
            is_given_up = rank in self._given_up and doing != "reading"
            if is_given_up or waited >= PATIENCE[doing or self._silent]:
                if doing != "gone":
                    self._given_up.add(rank)
                return [lane]
        return []

    @property
    def _silent(self) -> str:
        return "resuming" if self._start.total else "starting"

    def _count(self, lane: int) -> int:
        """How many samples it is known to have."""
        return self.ended[lane] if lane in self.ended else int(self._known[lane])

    def _lacking(self, counts: Mapping[int, int]) -> dict[int, int]:
        return {lane: count for lane, count in counts.items() if self._known[lane] < count}

    def _short_of(self, front: Front) -> dict[int, int]:
        return self._lacking({lane: front.taken(lane) for lane in self._reported})

    def _unsure(self, front: Front) -> Indices:
        """The lanes that may not reach `front`. It goes through all of them."""
        if self._lags:
            self._catch_up()
        among = self._dealer.counted_lanes
        known = self._known[among.start :: among.step]
        if front.is_even and front.columns is None:
            least = int(known.argmin())
            self._sure = int(known[least]) * front.lanes + among[least]
        lanes: Indices = among.start + np.flatnonzero(known < front.counts(among)) * among.step
        if front.total <= self._opening + self._dealer.looks_beyond:
            is_unsure = [self._said.get(lane, 0) < front.taken(lane) for lane in lanes.tolist()]
            lanes = lanes[np.array(is_unsure, bool)]
        return lanes
