"""How far the lanes of a stream that ends are known to go, and how the ranks tell each other.

A rank plans a step only when it knows that every lane has the samples for it. So all ranks plan the
same steps, and end together. What a rank is not told, it finds out by reading the lane itself:
the timers here choose between those two ways to the same answer.
"""

import json
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from typing import Literal

from seekloader.errors import MAX_COUNT
from seekloader.ranks.store import Board, board_of
from seekloader.ranks.topology import Topology
from seekloader.sharded.lane import Anchor, Extent
from seekloader.sharded.lane_state import LaneState
from seekloader.sharded.lanes import Front, LaneDealer

Doing = Literal["reading", "training", "gone"]

PATIENCE = {"reading": 300.0, "training": 1.0, "gone": 0.0, "starting": 0.5, "resuming": 5.0}
"""Seconds to wait for a rank, by what it last said that it was doing, or else by the place.

One that is reading will have news when it is done. One that has gone back to its loop may be
waiting there for this rank. One that is silent may never come, if this pass is a look at the data:
to stand in for it is cheap at an epoch's start, but elsewhere may replay a lane.
"""
_KEPT = 64  # anchors of each lane, for when this rank takes it over
LOOK = 3
"""Batches that one rank may take by itself."""


def other_samples(lane: int) -> RuntimeError:
    return RuntimeError(
        f"read() has given the ranks different numbers of samples in the shards of lane {lane}, "
        "which they share, so samples would be lost and repeated. It must give the same samples of "
        "a shard on every rank, and a shard that is passed over must fail on all of them. Retry a "
        "read that may fail by chance inside read(), and resume from the last checkpoint."
    )


class _Passes:
    """One process's passes of one name."""

    def __init__(self) -> None:
        self.kept = 0
        self.open: weakref.WeakValueDictionary[int, PassStore] = weakref.WeakValueDictionary()
        """Those that may yet turn out to be looks."""


_passes: "weakref.WeakKeyDictionary[Board, dict[int, _Passes]]" = weakref.WeakKeyDictionary()


class PassStore:
    """The keys under which the ranks of one pass over one stream talk.

    `name` stands for the stream, its seed and the place at which the pass begins. Nothing tells two
    streams with the same shard names apart, so passes are paired by their order: the n-th of a name
    meets the other ranks' n-th. A look at the data, which one rank may take by itself, gives its
    number back. So what is posted during a pass's first steps may be of another stream.
    """

    def __init__(self, ranks: Topology, board: Board, name: int) -> None:
        self._ranks = ranks
        self._passes = passes = _passes.setdefault(board, defaultdict(_Passes))[name]
        self._seat = next(number for number in count() if number not in passes.open)
        self._name = f"lanes/{name:x}/{passes.kept}.{self._seat}"
        passes.open[self._seat] = self
        self._steps, self._is_kept = 0, False
        self._extents: dict[tuple[int, int], Extent] = {}
        self._unchecked: set[tuple[int, int]] = set()
        self._standing: dict[tuple[int, int], Extent] = {}

    def board(self) -> Board | None:
        """It is looked up anew, since the first may have been that of an earlier start."""
        board = board_of(self._ranks)
        return board and board.under(self._name)

    def leave(self) -> None:
        if self._passes.open.get(self._seat) is self:
            del self._passes.open[self._seat]

    def note(self, source: int, lane: int, extent: Extent) -> None:
        """This rank has read so far in a lane that others may read too."""
        if self._extents.get((source, lane)) != extent:
            self._extents[source, lane] = extent
            self._unchecked.add((source, lane))

    def step(self, last: bool) -> None:
        """Before a batch is handed over. Raise if another rank has read other samples."""
        self._steps += 1
        if not self._is_kept and self._steps > (1 if last else LOOK):
            self.leave()
            self._passes.kept += 1
            self._is_kept = True
        if self._is_kept and self._unchecked:
            for key in sorted(self._unchecked):
                if not self._agrees(key):
                    raise other_samples(key[1])
                self._unchecked.discard(key)

    def _agrees(self, key: tuple[int, int]) -> bool:
        """The furthest extent stands, and each rank holds its own against that."""
        own, name = self._extents[key], f"read/{key[0]}/{key[1]}"
        with suppress(RuntimeError):  # The process that served the store has ended.
            while (board := self.board()) is not None:
                seen = self._standing.get(key)
                if seen is not None and not own.fits(seen):
                    return False
                furthest, expected = max(own, seen or own), json.dumps(seen) if seen else ""
                found = board.store.compare_set(name, expected, json.dumps(furthest))
                self._standing[key] = Extent(*json.loads(found))
                # A store that lacks the key answers with what was expected.
                if self._standing[key] in (furthest, seen):
                    break
        return True


class LaneLengths:
    """What one rank knows of the lanes' lengths. `store` is None if the ranks cannot talk."""

    def __init__(self, dealer: LaneDealer, front: Front, store: PassStore | None) -> None:
        self._dealer, self._store, self._start = dealer, store, front
        lanes = dealer.counted_lanes
        self._known = {lane: front.taken(lane) for lane in lanes}  # of those not known to end
        self._sure = 0  # No lane ends below this turn.
        self._planned = front  # the furthest that the lanes have been said to reach
        self.ended: dict[int, int] = {}
        """The length of each lane that is known to end."""
        self._anchors: dict[int, deque[Anchor]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self._reported = [
            lane for lane in dealer.partition_lanes if dealer.reporter(lane) == dealer.rank
        ]
        own = dealer.partition_lanes if len(dealer.partition_lanes) == 1 else self._reported
        self.followed = set(lanes if store is None else own)
        """The lanes that this rank reads whether or not it is dealt samples of them."""
        self._posted = ""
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
        self.ended[lane], self._sure = length, 0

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
        """Whether to `reach` so far in some lanes will bring news of one that this rank reports."""
        return any(reach.get(lane, 0) > self._known.get(lane, MAX_COUNT) for lane in self._reported)

    def post(self, state: LaneState, doing: Doing = "training") -> None:
        """Post what is known of the lanes that this rank reports, if there is any news."""
        if self._store is None or not self._reported:
            return
        past_look, anchors = state.front.total > self._look, state.anchors
        lanes = [
            [lane, self._known.get(lane), self.ended.get(lane), anchors.get((0, lane))]
            for lane in (self._reported if past_look or doing != "gone" else ())
        ]
        if (news := json.dumps([doing, past_look, lanes])) != self._posted:
            with suppress(RuntimeError):  # The process that served the store may have ended.
                if (board := self._store.board()) is not None:
                    board.store.set(str(self._dealer.rank), news)
                    self._posted = news

    def read_posts(self, lanes: list[int]) -> None:
        """Read what the reporters of `lanes` have posted."""
        reporters = {self._dealer.reporter(lane) for lane in lanes if lane not in self.followed}
        try:
            board = self._store.board() if self._store is not None and reporters else None
            posts = {rank: board and board.read(str(rank)) for rank in reporters}
        except RuntimeError:
            self._doing |= dict.fromkeys(reporters, "gone")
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
        posted = self._anchors[lane]
        if anchor is not None and not (posted and posted[-1].first > anchor[0]):
            if posted and posted[-1].first == anchor[0]:
                posted.pop()
            posted.append(Anchor(*anchor))

    def anchor(self, lane: int, floor: int) -> Anchor | None:
        """The latest before `floor` that the lane's reporter, who may be ahead, has posted."""
        return next((a for a in reversed(self._anchors.get(lane, ())) if a.first <= floor), None)

    def to_read(self, lanes: list[int], waited: float) -> list[int]:
        """Those of the unsure `lanes` to read now. If there are none, it pauses for a moment."""
        if own := [lane for lane in lanes if lane in self.followed or lane in self._said_to_end]:
            return own
        silent = "resuming" if self._start.total else "starting"
        for lane in lanes:  # One at a time, in case that the others turn up meanwhile.
            rank = self._dealer.reporter(lane)
            doing = self._doing.get(rank)
            if waited >= PATIENCE[doing or silent] or (
                rank in self._given_up and doing != "reading"
            ):
                if doing != "gone":
                    self._given_up.add(rank)
                return [lane]
        time.sleep(min(1e-4 + waited / 20, 0.05))
        return []
