"""Counters in the store, by which one request tells how far the lanes of all ranks go."""

import json
import uuid
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple
from zlib import crc32

import numpy as np

from seekloader.orders.keys import Indices
from seekloader.ranks.store import SharedKeys
from seekloader.sharded.front import Front
from seekloader.sharded.lanes import LaneDealer

ENDS_BEFORE = 2**32  # what a rank adds to a counter if one of its lanes does not reach so far
_MOST_STEPS = 8  # between two targets


class _Claim:
    """Processes that share a data rank, and a pass that is planned anew, must count once."""

    def __init__(self, key: str) -> None:
        self._key, self._seen, self._token = key, "", uuid.uuid4().hex[:8]
        self.last = -1
        """The highest number that any of them is known to have claimed."""

    def take(self, keys: SharedKeys, number: int) -> bool:
        """Whether this process is the one to count from the earlier `last` up to `number`."""
        own, before = f"{number} {self._token}", self._seen
        self._seen = keys.store.compare_set(self._key, before, own).decode()
        if self._seen == before:  # The store lacks the key: it is that of a new start.
            self._seen = ""
        else:
            self.last = int(self._seen.split()[0])
        return self._seen == own


class Milestones:
    """The counters. Milestone 0 is the `opening`, and milestone n is at n times `stride` turns."""

    def __init__(self, rank: int, start: int, opening: int, stride: int) -> None:
        self._opening, self._stride = opening, stride
        self._next = start // stride + 1  # the first that this rank has yet to add itself to
        self._wanted = 0
        self._claim = _Claim(f"{stride}/rank {rank}")
        self._at_opening: bool | None = None  # whether it has said that its lanes reach it

    def turn_after(self, turn: int) -> int:
        """That of the first milestone that `turn` is not beyond."""
        return self._opening if turn <= self._opening else turn + -turn % self._stride

    @property
    def horizon(self) -> int:
        """A turn beyond every milestone that this rank is to answer for now."""
        return max(self._wanted, self._opening) + 2 * self._stride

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
            keys.add(self._key(self._opening), ENDS_BEFORE)
        elif self._at_opening is None and reached >= self._opening:
            self._at_opening = True
            keys.attend(self._key(self._opening))
        while not is_look and (last := self._last(reached, end)) >= self._next:
            if self._claim.take(keys, last):
                for turn in range(self._next * self._stride, last * self._stride + 1, self._stride):
                    if turn > self._opening:
                        keys.add(self._key(turn), 1 if turn <= end else ENDS_BEFORE)
            self._next = max(self._next, self._claim.last + 1)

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


class _Target(NamedTuple):
    total: int
    key: str
    counts: Indices


class Met(NamedTuple):
    """Each lane has its `counts`, unless it is among these `ends` or earlier ones."""

    counts: Indices
    ends: list[tuple[int, int]]


class Targets:
    """Milestones for an uneven front, whose lanes each go at a pace of their own.

    Every few steps, all ranks work out the same *target* from the step that they have planned: a
    count for each lane, some steps further on at its pace. A rank adds itself to the target's
    counter once each lane that it reports has so many samples, or has its end in a common log. A
    lane that outruns its target is asked about by itself.

    Args:
        stride: The turns between two milestones of an even front.
        depth: The steps that are planned ahead.
    """

    def __init__(self, dealer: LaneDealer, stride: int, window: int, depth: int) -> None:
        step = dealer.layout.batch_size * dealer.layout.world_size
        self._steps = min(max(stride // step // 2, 1), _MOST_STEPS)
        self._dealer, self._stride = dealer, self._steps * step
        self._window, self._depth = window, depth
        self._open: deque[_Target] = deque(maxlen=depth + 4)  # that not all are known to have met
        self._unmet: deque[_Target] = deque(maxlen=depth + 4)  # that this rank has not
        self._claim, self._has_begun = _Claim(f"targets/rank {dealer.rank}"), False
        self._logged: set[int] = set()
        self._entries_read = 0

    def note_step(self, before: Front, after: Front) -> None:
        if self._has_begun and before.total // self._stride == after.total // self._stride:
            return
        counts, self._has_begun = after.counts(), True
        pace = counts - before.counts()
        # By chance, a lane may give nothing in one step.
        usual = -(-(after.total - before.total) // np.count_nonzero(pace))
        pace = np.maximum(pace, usual * (counts > 0))
        most = np.maximum(2 * self._window, (self._depth + 2) * pace)  # It is held in memory.
        counts = counts + np.minimum((2 * self._steps + self._depth) * pace, most)
        target = _Target(after.total, f"targets/{after.total} {crc32(counts.data):x}", counts)
        self._open.append(target)
        if self._dealer.reported_lanes:
            self._unmet.append(target)

    def due(self) -> dict[int, int]:
        """How far this rank has yet to read the lanes that it reports."""
        lanes = self._dealer.reported_lanes if self._unmet else ()
        return {lane: int(max(target.counts[lane] for target in self._unmet)) for lane in lanes}

    def uncovered(self, lanes: Indices, front: Front) -> Indices:
        """Those of `lanes` of which no open target will tell that they reach `front`."""
        if self._open:
            lanes = lanes[self._open[-1].counts[lanes] < front.counts()[lanes]]
        return lanes

    def has_news(self, known: Indices) -> bool:
        """`known` is by lane, and beyond any count for one that has ended."""
        lanes = self._dealer.reported_lanes
        return bool(self._unmet) and all(known[n] >= self._unmet[0].counts[n] for n in lanes)

    def add(self, keys: SharedKeys, known: Indices, ended: Mapping[int, int]) -> None:
        lanes = (lane for lane in self._dealer.reported_lanes if lane not in self._logged)
        if ends := [(lane, ended[lane]) for lane in lanes if lane in ended]:
            keys.store.set(f"ends/{keys.add('ends', 1) - 1}", json.dumps(ends)[1:-1])
            self._logged.update(lane for lane, _ in ends)
        while self.has_news(known):
            target = self._unmet.popleft()
            while self._claim.last < target.total:
                if self._claim.take(keys, target.total):
                    keys.add(target.key, 1)

    def met(self, keys: SharedKeys) -> Met | None:
        """The next target, if all ranks have met it."""
        if not self._open or (self._unmet and self._unmet[0] is self._open[0]):
            return None
        if keys.count(self._open[0].key) < self._dealer.reporters:
            return None
        names = [f"ends/{number}" for number in range(self._entries_read, keys.count("ends"))]
        if names and not keys.store.check(names):  # One has its number, and is being written.
            return None
        entries = b",".join(keys.store.multi_get(names)) if names else b""
        self._entries_read += len(names)
        return Met(self._open.popleft().counts, json.loads(b"[%s]" % entries))
