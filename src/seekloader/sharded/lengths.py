"""How far the lanes of a stream that ends are known to go, and how the ranks tell each other.

A rank plans a step only when it knows that every lane has the samples for it. So all ranks plan the
same steps, and end together. There are three ways to know, each dearer than the one before:

1. Every half window there is a *milestone*, with a counter in the store. Each rank adds itself once
   its lanes reach that far, so that one request tells of all lanes, however many ranks there are.
2. Each rank also posts the lengths of its lanes. These are read once a lane has ended, or if a
   counter is long in filling.
3. What a rank is not told, it finds out by reading the lane itself.

The timers here only choose among these ways to the same answer.
"""

import json
import time
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Literal

import numpy as np

from seekloader.errors import MAX_COUNT
from seekloader.ranks.store import SharedKeys
from seekloader.sharded.lane_state import LaneState
from seekloader.sharded.lanes import Front, LaneDealer, LaneEnds
from seekloader.sharded.pass_store import LOOK, PassStore, other_samples

Doing = Literal["reading", "training", "gone"]

PATIENCE = {"reading": 300.0, "training": 1.0, "gone": 0.0, "starting": 0.5, "resuming": 5.0}
"""Seconds to wait for a rank, by what it last said that it was doing, or else by the place.

One that is reading will have news when it is done. One that has gone back to its loop may be
waiting there for this rank. One that is silent may never come, if this pass is a look at the data:
to stand in for it is cheap at an epoch's start, but elsewhere may replay a lane.
"""
_ENDS_BEFORE = 2**32  # what a rank adds to a counter if one of its lanes does not reach so far


class _Milestones:
    """The counters. Milestone 0 is the `opening`, and milestone n is at n times `stride` turns."""

    def __init__(self, rank: int, start: int, opening: int, stride: int) -> None:
        self._rank, self._opening, self._stride = rank, opening, stride
        self._next = start // stride + 1  # the first that this rank has yet to add itself to
        self._wanted = 0
        self._claim, self._token = "", uuid.uuid4().hex[:8]
        self._at_opening: bool | None = None  # whether it has said that its lanes reach it

    def turn_after(self, turn: int) -> int:
        """That of the first milestone that `turn` is not beyond."""
        return self._opening if turn <= self._opening else turn + -turn % self._stride

    def want(self, turn: int) -> None:
        self._wanted = max(self._wanted, self.turn_after(turn))

    def count(self, keys: SharedKeys, turn: int) -> int:
        return keys.count(self._key(self.turn_after(turn)))

    def has_news(self, reached: int, end: int, is_look: bool) -> bool:
        """This rank's lanes that go on have the turns below `reached`. One lacks turn `end`."""
        if self._at_opening is None and (reached >= self._opening or end < self._opening):
            return True
        return not is_look and self._last(reached, end) >= self._next

    def add(self, keys: SharedKeys, reached: int, end: int, is_look: bool) -> None:
        if self._at_opening is None and end < self._opening:
            self._at_opening = False
            keys.add(self._key(self._opening), _ENDS_BEFORE)
        elif self._at_opening is None and reached >= self._opening:
            self._at_opening = True
            keys.attend(self._key(self._opening))
        while not is_look and (last := self._last(reached, end)) >= self._next:
            # Processes that share a data rank, and a pass that is planned anew, must count once.
            own = f"{last} {self._token}"
            key = f"{self._stride}/rank {self._rank}"
            self._claim, before = (
                keys.store.compare_set(key, self._claim, own).decode(),
                self._claim,
            )
            if self._claim == own:
                for turn in range(self._next * self._stride, last * self._stride + 1, self._stride):
                    if turn > self._opening:
                        keys.add(self._key(turn), 1 if turn <= end else _ENDS_BEFORE)
            elif self._claim == before:  # The store lacks the key: it is that of a new start.
                self._claim = ""
                continue
            self._next = max(self._next, int(self._claim.split()[0]) + 1)

    def withdraw(self, keys: SharedKeys) -> None:
        """The pass was a look, and the next with its keys may be over another stream."""
        if self._at_opening:
            self._at_opening = False
            keys.attend(self._key(self._opening), here=False)

    def _last(self, reached: int, end: int) -> int:
        """The last milestone to answer for now. Lanes may be known to go on for very long."""
        wanted = self._wanted // self._stride + 1
        is_up_to_end = reached // self._stride >= end // self._stride
        return wanted if is_up_to_end else min(reached // self._stride, wanted)

    def _key(self, turn: int) -> str:
        return f"{self._stride}/{'opening ' * (turn == self._opening)}{turn}"


class LaneLengths:
    """What one rank knows of the lanes' lengths.

    Args:
        store: None if the ranks cannot talk.
        held: The samples in one window of every lane.
    """

    def __init__(
        self, dealer: LaneDealer, state: LaneState, store: PassStore | None, held: int
    ) -> None:
        front = state.front
        self._dealer, self._store, self._start = dealer, store, front
        self.ended = LaneEnds(front.lanes)
        self._known = front.counts().copy()  # the samples that each lane is known to have
        self._sure = 0  # No lane ends below this turn.
        self._planned = front  # the furthest that the lanes have been said to reach
        partition = dealer.partition_lanes
        self._reported = [lane for lane in dealer.own_lanes if dealer.reporter(lane) == dealer.rank]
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

        self._milestones = _Milestones(
            dealer.rank, front.total, self._opening, max(held // 2, step)
        )
        self._may_count = dealer.keeps_even and not dealer.apart
        self._counts = store is not None and self._may_count and front.uneven is None
        self._counted = 0  # the turn of the latest milestone that all ranks have reached
        self._reads_posts = not self._counts

        self._has_news = True
        self._posted: tuple[Doing, bool] = "training", True
        self._doing: dict[int, str | None] = {}
        self._given_up: set[int] = set()
        # So a resume hands its first batch over before it has replayed the lanes of later ones.
        for lane in self.followed:
            anchor = state.anchor(0, lane)
            self.learn(lane, anchor.first + anchor.seen, ended=False)

    def learn(self, lane: int, known: int, ended: bool) -> None:
        if lane in self.ended or lane not in self._dealer.counted_lanes:
            return
        if ended:
            # `seek` goes on in a shard that has shrunk.
            length = max(known, self._start.taken(lane))
            if length < self._planned.taken(lane):
                raise other_samples(lane)
            self.ended.add(lane, length)
            self._known[lane], self._sure = length, 0
        elif known > self._count(lane):
            self._known[lane] = known
        else:
            return
        self._has_news |= lane in self.followed

    def reach(self, front: Front) -> bool:
        """Whether all lanes are known to reach `front`. If so, a step will rely on that."""
        self._milestones.want(front.total)
        is_even = front.uneven is None
        if not (is_even and front.total <= max(self._counted, self._sure)) and (
            (is_even and not self._reads_posts) or self._unsure(front)
        ):
            return False
        self._planned = front
        return True

    def rounded(self, lane: int, count: int) -> int:
        """How far to read a lane so that the others learn that it has `count` samples."""
        if not self._counts:
            return count
        turn = self._milestones.turn_after(count * self._dealer.lanes)
        return Front(self._dealer.lanes, turn).taken(lane)

    def must_read(self, reach: Mapping[int, int]) -> bool:
        """Whether to `reach` so far in some lanes will bring news of one that this rank reports."""
        going_on = (lane for lane in self._reported if lane not in self.ended)
        return any(reach.get(lane, 0) > self._count(lane) for lane in going_on)

    def to_read(self, front: Front, waited: float) -> dict[int, int]:
        """The lanes to read now, and how far. If there are none, it pauses for a moment."""
        if self._reads_posts:
            lanes = self._stand_in_for(self._unsure(front), waited)
        else:
            front = Front(front.lanes, self._milestones.turn_after(front.total))
            lanes = self._short(self._reported, front)
        if not lanes:
            time.sleep(min(1e-4 + waited / 20, 0.05))
        return {lane: front.taken(lane) for lane in lanes}

    # Telling.

    def post(self, state: LaneState, doing: Doing = "training") -> None:
        """Tell what is known of the lanes that this rank reports, if there is any news."""
        if self._store is None or not self._reported:
            return
        is_look, lanes = state.front.total <= self._look, self._dealer.lanes
        going_on = (lane for lane in self._reported if lane not in self.ended)
        ending = (lane for lane in self._reported if lane in self.ended)
        reached = min((self._count(lane) * lanes + lane for lane in going_on), default=MAX_COUNT)
        end = min((self.ended[lane] * lanes + lane for lane in ending), default=MAX_COUNT)
        counts = state.front.uneven is None and self._may_count
        adds = counts and self._milestones.has_news(reached, end, is_look)
        before, self._posted = self._posted, (doing, is_look)
        if not (adds or self._has_news or self._posted != before):
            return
        rows = [
            [lane, self._count(lane), lane in self.ended]
            for lane in (() if is_look and doing == "gone" else self._reported)
        ]
        self._has_news = False
        with suppress(RuntimeError):  # The process that served the store may have ended.
            if (keys := self._store.keys()) is not None:
                keys.store.set(str(self._dealer.rank), json.dumps([doing, is_look, rows]))
                if adds:
                    self._milestones.add(keys, reached, end, is_look)
                if is_look and doing == "gone":
                    self._milestones.withdraw(keys)
                if change := (doing == "reading") - (before[0] == "reading"):
                    keys.add("reading", change)

    # Asking.

    def enquire(self, front: Front, waited: float) -> None:
        """Ask the store whether the lanes reach `front`, for which this rank has `waited`."""
        self._counts &= front.uneven is None
        if self._counts:
            self._ask_counter(front.total, waited)
        self._reads_posts |= not self._counts
        if self._reads_posts:
            self._read_posts(self._unsure(front))

    def _ask_counter(self, turn: int, waited: float) -> None:
        assert self._store is not None
        patience = 0 if self._given_up else PATIENCE["training" if self._counted else self._silent]
        try:
            keys = self._store.keys()
            count = _ENDS_BEFORE if keys is None else self._milestones.count(keys, turn)
            if count == self._dealer.reporters:
                self._counted, self._reads_posts = self._milestones.turn_after(turn), False
            elif count >= _ENDS_BEFORE:  # In the opening, that may have been a look's word.
                self._counts, self._reads_posts = turn <= self._opening, True
            elif keys is not None and waited >= patience and not self._reads_posts:
                self._reads_posts = waited >= PATIENCE["reading"] or not keys.count("reading")
        except RuntimeError:
            self._counts = False

    def _read_posts(self, lanes: Iterable[int]) -> None:
        ranks = sorted({self._dealer.reporter(lane) for lane in lanes if lane not in self.followed})
        try:
            keys = self._store.keys() if self._store is not None and ranks else None
            posts = [None] * len(ranks) if keys is None else _read_all(keys, [*map(str, ranks)])
        except RuntimeError:
            self._doing |= dict.fromkeys(ranks, "gone")
            return
        for rank, post in zip(ranks, posts, strict=True):
            doing, is_look, rows = (None, True, ()) if post is None else json.loads(post)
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
        return int(self._known[lane])

    def _short(self, lanes: Iterable[int], front: Front) -> list[int]:
        return [n for n in lanes if n not in self.ended and self._count(n) < front.taken(n)]

    def _unsure(self, front: Front) -> list[int]:
        """The lanes that may not reach `front`. It goes through all of them."""
        among = self._dealer.counted_lanes
        counted = slice(among.start, None, among.step)
        known = np.where(self.ended.limits[counted] < MAX_COUNT, MAX_COUNT, self._known[counted])
        least = int(known.argmin())
        self._sure = int(known[least]) * front.lanes + among[least]
        lanes = [among[n] for n in np.flatnonzero(known < front.counts(among)).tolist()]
        # A step of uneven lanes may rely on one sample beyond it.
        if front.total <= self._opening + (not self._dealer.keeps_even):
            return [lane for lane in lanes if self._said.get(lane, 0) < front.taken(lane)]
        return lanes


def _read_all(keys: SharedKeys, names: list[str]) -> list[str | None]:
    """In two requests, unless some are missing."""
    if keys.store.check(names):
        return [value.decode() for value in keys.store.multi_get(names)]
    return [keys.read(name) for name in names]
