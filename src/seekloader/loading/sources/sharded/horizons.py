"""How far the lanes of a stream that ends are known to go, and how the ranks tell each other.

A rank plans a step only when it knows that every lane has the samples for it. So all ranks plan the
same steps, and end together. What a rank is not told, it finds out by reading the lane itself:
talking saves work, and nothing else depends on it.
"""

import json
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress

from seekloader.core.errors import MAX_COUNT
from seekloader.core.lanes import Dealer, Front
from seekloader.loading.ranks.store import Board
from seekloader.loading.sources.sharded.lane import Anchor
from seekloader.loading.sources.sharded.reading import Anchors

logger = logging.getLogger("seekloader")

GRACE = 5.0
"""Seconds to wait for a rank that is not reading this epoch."""
PATIENCE = 300.0
"""Seconds to wait for one that is."""
_KEPT = 64  # anchors of each lane, for when this rank takes it over
_PEEK = 3  # how often a peek on one rank may read another's lane
_UNHEARD = (
    "Rank %d has not heard from rank %d, and reads its shards too for now, to know when the epoch "
    'ends. For a loader that only some ranks run, pass tail="exact".'
)


class Horizons:
    """`board` gives the board once the ranks have met. It is None if they have no store."""

    def __init__(
        self, dealer: Dealer, front: Front, board: Callable[[], Board | None] | None, name: str
    ) -> None:
        self._dealer, self._board, self._name = dealer, board, name
        lanes = dealer.counted_lanes
        self._known = {lane: front.taken(lane) for lane in lanes}  # of those not known to end
        self._sure = 0  # No lane ends below this turn.
        self.lengths: dict[int, int] = {}
        self._anchors: dict[int, deque[Anchor]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self._kept = [lane for lane in dealer.team_lanes if dealer.keeper(lane) == dealer.rank]
        own = dealer.team_lanes if len(dealer.team_lanes) == 1 else self._kept
        self.followed = set(lanes if board is None else own)
        """The lanes that this rank reads whether or not it is dealt samples of them."""
        self._told = ""
        self._present: set[int] = set()
        self._given_up: set[int] = set()
        self._stand_ins, self._complained = Counter[int](), False

    def learn(self, lane: int, known: int, ended: bool) -> None:
        if lane not in self._known:
            return
        if ended:
            self.lengths[lane] = max(known, self._known.pop(lane))
        else:
            self._known[lane] = max(known, self._known[lane])

    def unsure(self, front: Front) -> list[int]:
        """The lanes that may not have the samples before `front`."""
        if front.uneven is None and front.total <= self._sure:
            return []
        turns = (count * front.lanes + lane for lane, count in self._known.items())
        self._sure = min(turns, default=MAX_COUNT)
        return [lane for lane, count in self._known.items() if count < front.taken(lane)]

    def tell(self, anchors: Anchors, present: bool = True) -> None:
        """Post what is known of the lanes that this rank keeps, if there is any news."""
        if self._board is None or not self._kept:
            return
        lanes = [
            [lane, self._known.get(lane), self.lengths.get(lane), anchors.get((0, lane))]
            for lane in self._kept
        ]
        if (news := json.dumps([present, lanes])) != self._told:
            with suppress(RuntimeError):  # The process that served the store may have ended.
                if (board := self._board()) is not None:
                    board.store.set(f"{self._name}/{self._dealer.rank}", news)
                    self._told = news

    def listen(self, lanes: list[int]) -> None:
        """Read what the keepers of `lanes` have posted."""
        keepers = {self._dealer.keeper(lane) for lane in lanes if lane not in self.followed}
        try:
            board = self._board() if self._board is not None and keepers else None
            posts = {rank: board and board.read(f"{self._name}/{rank}") for rank in keepers}
        except RuntimeError:
            self._given_up |= keepers
            return
        for rank, post in posts.items():
            present, rows = json.loads(post) if isinstance(post, str) else (False, [])
            if present and rank not in self._present:
                self._given_up.discard(rank)
            (self._present.add if present else self._present.discard)(rank)
            for lane, known, length, anchor in rows:
                self.learn(lane, length if known is None else known, known is None)
                told = self._anchors[lane]
                if anchor is not None and not (told and told[-1].first >= anchor[0]):
                    told.append(Anchor(*anchor))

    def anchor(self, lane: int, floor: int) -> Anchor | None:
        """The latest before `floor` that the lane's keeper has told. It may be ahead of us."""
        return next((a for a in reversed(self._anchors.get(lane, ())) if a.first <= floor), None)

    def to_read(self, lanes: list[int], waited: float) -> list[int]:
        """Those of the unsure `lanes` to read now. If there are none, it pauses for a moment."""
        if own := [lane for lane in lanes if lane in self.followed]:
            return own
        for lane in lanes:  # One at a time, in case that the others turn up meanwhile.
            rank = self._dealer.keeper(lane)
            if rank in self._given_up or waited > (PATIENCE if rank in self._present else GRACE):
                self._stand_ins[lane] += 1
                if self._stand_ins[lane] == _PEEK + 1 and not self._complained:
                    self._complained = True
                    logger.warning(_UNHEARD, self._dealer.rank, rank)
                self._given_up.add(rank)
                return [lane]
        time.sleep(min(1e-4 + waited / 20, 0.05))
        return []
