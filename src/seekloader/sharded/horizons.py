"""How far the lanes of a stream that ends are known to go, and how the ranks tell each other.

A rank plans a step only when it knows that every lane has the samples for it. So all ranks plan the
same steps, and end together. What a rank does not hear, it finds out by reading the lane itself:
the timers here choose between those two ways to the same answer.
"""

import json
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal

from seekloader.errors import MAX_COUNT
from seekloader.sharded.boards import LOOK, PassBoard, other_samples
from seekloader.sharded.lane import Anchor
from seekloader.sharded.lanes import Dealer, Front
from seekloader.sharded.reading import Reading

Doing = Literal["reading", "training", "gone"]

PATIENCE = {"reading": 300.0, "training": 1.0, "gone": 0.0, "starting": 0.5, "resuming": 5.0}
"""Seconds to wait for a rank, by what it last said that it was doing, or else by the place.

One that is reading will have news when it is done. One that has gone back to its loop may be
waiting there for this rank. One that is silent may never come, if this pass is a look at the data:
to stand in for it is cheap at an epoch's start, but elsewhere may replay a lane.
"""
_KEPT = 64  # anchors of each lane, for when this rank takes it over


class Horizons:
    """`board` is None if the ranks cannot talk."""

    def __init__(self, dealer: Dealer, front: Front, board: PassBoard | None) -> None:
        self._dealer, self._board, self._start = dealer, board, front
        lanes = dealer.counted_lanes
        self._known = {lane: front.taken(lane) for lane in lanes}  # of those not known to end
        self._sure = 0  # No lane ends below this turn.
        self._planned = front  # the furthest that the lanes have been said to reach
        self.lengths: dict[int, int] = {}
        self._anchors: dict[int, deque[Anchor]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self._kept = [lane for lane in dealer.team_lanes if dealer.keeper(lane) == dealer.rank]
        own = dealer.team_lanes if len(dealer.team_lanes) == 1 else self._kept
        self.followed = set(lanes if board is None else own)
        """The lanes that this rank reads whether or not it is dealt samples of them."""
        self._told = ""
        self._doing: dict[int, str | None] = {}
        self._given_up: set[int] = set()
        step = dealer.layout.batch_size * dealer.layout.world_size
        self._look = LOOK * step
        # What may be a look at another stream is believed for one step more than a look takes, and
        # the one after that. Its word that a lane goes on is taken, and `learn` raises if it was
        # wrong. Its word that a lane ends is not.
        self._opening = self._look + 2 * step
        self._said: dict[int, int] = {}
        self._said_to_end: set[int] = set()

    def learn(self, lane: int, known: int, ended: bool) -> None:
        if lane not in self._known:
            return
        if not ended:
            self._known[lane] = max(known, self._known[lane])
            return
        length = max(known, self._start.taken(lane))  # `seek` goes on in a shard that has shrunk.
        if length < self._planned.taken(lane):
            raise other_samples(lane)
        del self._known[lane]
        self.lengths[lane], self._sure = length, 0

    def unsure(self, front: Front) -> list[int]:
        """The lanes that may not reach `front`. If there are none, a step will rely on that."""
        lanes = []
        if front.uneven is not None or front.total > self._sure:
            turns = (count * front.lanes + lane for lane, count in self._known.items())
            self._sure = min(turns, default=MAX_COUNT)
            lanes = [lane for lane, count in self._known.items() if count < front.taken(lane)]
            if front.total <= self._opening:
                lanes = [lane for lane in lanes if self._said.get(lane, 0) < front.taken(lane)]
        if not lanes:
            self._planned = front
        return lanes

    def must_read(self, reach: Mapping[int, int]) -> bool:
        """Whether to `reach` so far in some lanes will bring news of one that this rank keeps."""
        return any(reach.get(lane, 0) > self._known.get(lane, MAX_COUNT) for lane in self._kept)

    def tell(self, reading: Reading, doing: Doing = "training") -> None:
        """Post what is known of the lanes that this rank keeps, if there is any news."""
        if self._board is None or not self._kept:
            return
        past_look, anchors = reading.front.total > self._look, reading.anchors
        lanes = [
            [lane, self._known.get(lane), self.lengths.get(lane), anchors.get((0, lane))]
            for lane in (self._kept if past_look or doing != "gone" else ())
        ]
        if (news := json.dumps([doing, past_look, lanes])) != self._told:
            with suppress(RuntimeError):  # The process that served the store may have ended.
                if (board := self._board.board()) is not None:
                    board.store.set(str(self._dealer.rank), news)
                    self._told = news

    def listen(self, lanes: list[int]) -> None:
        """Read what the keepers of `lanes` have posted."""
        keepers = {self._dealer.keeper(lane) for lane in lanes if lane not in self.followed}
        try:
            board = self._board.board() if self._board is not None and keepers else None
            posts = {rank: board and board.read(str(rank)) for rank in keepers}
        except RuntimeError:
            self._doing |= dict.fromkeys(keepers, "gone")
            return
        for rank, post in posts.items():
            doing, past_look, rows = json.loads(post) if isinstance(post, str) else (None, 0, ())
            if self._doing.get(rank) is None and doing is not None:
                self._given_up.discard(rank)
            self._doing[rank] = doing
            for lane, known, length, anchor in rows:
                count = length if known is None else known
                self._said_to_end.discard(lane)
                if past_look:
                    self.learn(lane, count, known is None)
                    self._remember(lane, anchor)
                    continue
                self._said[lane] = count
                if known is None and count < self._opening:
                    self._said_to_end.add(lane)

    def _remember(self, lane: int, anchor: list[int] | None) -> None:
        told = self._anchors[lane]
        if anchor is not None and not (told and told[-1].first > anchor[0]):
            if told and told[-1].first == anchor[0]:
                told.pop()
            told.append(Anchor(*anchor))

    def anchor(self, lane: int, floor: int) -> Anchor | None:
        """The latest before `floor` that the lane's keeper has posted. It may be ahead of us."""
        return next((a for a in reversed(self._anchors.get(lane, ())) if a.first <= floor), None)

    def to_read(self, lanes: list[int], waited: float) -> list[int]:
        """Those of the unsure `lanes` to read now. If there are none, it pauses for a moment."""
        if own := [lane for lane in lanes if lane in self.followed or lane in self._said_to_end]:
            return own
        silent = "resuming" if self._start.total else "starting"
        for lane in lanes:  # One at a time, in case that the others turn up meanwhile.
            rank = self._dealer.keeper(lane)
            doing = self._doing.get(rank)
            if waited >= PATIENCE[doing or silent] or (
                rank in self._given_up and doing != "reading"
            ):
                if doing != "gone":
                    self._given_up.add(rank)
                return [lane]
        time.sleep(min(1e-4 + waited / 20, 0.05))
        return []
