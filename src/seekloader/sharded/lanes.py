"""Which samples of the lanes make the next step, and which rank gets which.

Sample `index` of lane `lane` has the *turn* `index * lanes + lane`, and a step takes the lowest
turns that have not been taken. So, until a lane ends, a step is a range of turns, whatever the
number of ranks.

Ranks and lanes fall into as many *partitions* as their greatest common divisor. A partition's ranks
read only its lanes. If the ranks divide the lanes, each rank is a partition by itself.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from seekloader.orders.dealing import Layout
from seekloader.orders.keys import Indices
from seekloader.sharded.filling import by_partition, lend, lowest, turns_in
from seekloader.sharded.front import Front, LaneEnds

_SHARDS_A_RANK, _SHARDS_A_LANE = 32, 4
_LONG_PADDING = 16  # steps


class LaneStep(NamedTuple):
    """One step of all ranks, as one of them sees it."""

    after: Front
    turns: Sequence[int]
    """This rank's, rising."""
    size: int
    """The most that any rank gets."""


class LaneDealer:
    """Deals the lanes' samples to one rank.

    Once a partition has run short, its ranks take from the lanes that are left, so that only the
    epoch's last step is padded. In a wide run they join other partitions, and otherwise all ranks
    become one. A run that `pads_apart`, over so many shards, pads a few steps first unless the
    shards are many.
    """

    looks_beyond = 0
    """How many samples beyond a step that step may rely on."""

    def __init__(self, lanes: int, layout: Layout, rank: int, pads_apart: int = 0) -> None:
        self.lanes, self.layout, self.rank = lanes, layout, rank
        self._partitions = math.gcd(lanes, layout.world_size)
        self._members = layout.world_size // self._partitions
        self.partition_lanes = range(rank % self._partitions, lanes, self._partitions)
        self.apart = layout.tail == "exact" and self._partitions > 1
        """Whether each partition ends by itself. It takes the others' lanes for endless."""
        self.counted_lanes = self.partition_lanes if self.apart else range(lanes)
        """The lanes of which this rank knows how many samples have been taken."""
        self.reporters = self._partitions * min(self._members, len(self.partition_lanes))
        """How many ranks are the `reporter` of some lane."""
        self.shares_lanes = self._members > 1
        self.drifts = layout.tail == "exact" and self.shares_lanes
        """Whether ranks share lanes, with no padding to keep them at the same step."""
        self._shares_tail = layout.drop_last or layout.tail == "pad"
        few = 0 < pads_apart < layout.world_size * max(_SHARDS_A_RANK, _SHARDS_A_LANE * lanes)
        self._patient = few and not layout.drop_last

    def start(self, is_wide: bool) -> Front:
        return Front(self.lanes, is_wide=is_wide)

    def stays_even(self, front: Front, lengths: LaneEnds, samples: int) -> bool:
        """Whether `front` is even, and no lane is known to end within so many more samples."""
        return front.uneven is None and front.total + samples <= lengths.first_gap

    def step(self, front: Front, lengths: LaneEnds) -> LaneStep | None:
        """The step from `front` on, or None if the epoch has no more."""
        size, ranks = self.layout.batch_size, self.layout.world_size
        if self.stays_even(front, lengths, size * ranks):
            return LaneStep(
                front.at(front.total + size * ranks), self.even_turns(front.total), size
            )
        if self.apart:
            return self._step_apart(front, lengths)
        partitions, full, counts = self._partitions, size * self._members, front.counts()
        room = np.minimum(lengths.limits - counts, size * ranks)
        left = by_partition(room, partitions)
        if self._shares_tail and left.min() < full and not self._pads(counts):
            most = min(int(left.sum()), size * ranks)
            if most < (size * ranks if self.layout.drop_last else 1):
                return None
            if front.is_wide:
                wants = Front(ranks, most).counts()
                gains, own = self._lent(wants, counts, room, range(self.lanes))
                return LaneStep(front.after(gains, self.layout), sorted(own), -(-most // ranks))
            partitions, full = 1, most
        elif not (most := min(int(left.max()), full)):
            return None
        gains, (member, first) = (
            lowest(counts, room, partitions, full),
            divmod(self.rank, partitions),
        )
        among, members = range(first, self.lanes, partitions), ranks // partitions
        own = self._block(
            counts[first::partitions], gains[first::partitions], among, member, members
        )
        return LaneStep(front.after(gains, self.layout), own, -(-most // members))

    def _step_apart(self, front: Front, lengths: LaneEnds) -> LaneStep | None:
        among, size = self.partition_lanes, self.layout.batch_size
        full, counts = size * self._members, front.counts(among)
        room = np.minimum(lengths.limits[among.start :: among.step] - counts, full)
        if (most := min(int(room.sum()), full)) < (full if self.layout.drop_last else 1):
            return None
        gains = lowest(counts, room, 1, most)
        own = self._block(counts, gains, among, self.rank // self._partitions, self._members)
        after = front.at(front.total + most + full * (self._partitions - 1))
        return LaneStep(after._replace(uneven=(counts + gains).tobytes(), among=among), own, size)

    def _block(
        self, counts: Indices, gains: Indices, among: range, member: int, members: int
    ) -> list[int]:
        """The turns of one of the `members` that divide the gains of some lanes evenly."""
        each, more = divmod(int(gains.sum()), members)
        places = range(*(n * each + min(n, more) for n in (member, member + 1)))
        return sorted(turns_in(counts, gains, among, places, self.lanes))

    def _lent(
        self, wants: Indices, counts: Indices, room: Indices, lanes: range
    ) -> tuple[Indices, list[int]]:
        """The gains of some `lanes` from which each rank `wants` so many, and this rank's turns."""
        partitions, own = self._partitions, list[int]()
        given, portions = lend(wants, by_partition(room, partitions), self.rank)
        gains = lowest(counts, room, partitions, given)
        for first, places in portions:
            part = slice(first, None, partitions)
            own += turns_in(counts[part], gains[part], lanes[part], places, self.lanes)
        return gains, own

    def _pads(self, counts: Indices) -> bool:
        """Whether a partition that has run short is still to pad its batches."""
        if not self._patient:
            return False
        lead = int(np.ptp(counts.reshape(-1, self._partitions).sum(0)))
        return lead < _LONG_PADDING * self.layout.batch_size * self._members

    def passed(self, front: Front, lengths: LaneEnds, most: int) -> Front | None:
        """The front after a step of `most` samples or fewer. None if the epoch has no more."""
        if most >= self.layout.batch_size * self.layout.world_size:
            step = self.step(front, lengths)
            return None if step is None else step.after
        counts = front.counts()
        gains = lowest(counts, np.minimum(lengths.limits - counts, most), 1, most)
        if not gains.any():
            return None
        if (among := front.among) is None:
            return front.after(gains, self.layout)
        own = (counts + gains)[among.start :: among.step]
        return front._replace(total=front.total + int(gains.sum()), uneven=own.tobytes())

    def relies_on(self, front: Front, lengths: LaneEnds) -> Front:
        """How far the lanes must reach for the step to `front` to stand."""
        return front

    @cached_property
    def own_lanes(self) -> tuple[int, ...]:
        """The lanes that this rank may be dealt samples of, until a lane ends."""
        size, count = self.layout.batch_size, len(self.partition_lanes)
        each, more = divmod(size * self._members, count)
        start = self.rank // self._partitions * size
        # In any step, `more` of the partition's lanes give one sample more than the others.
        return tuple(
            lane
            for n, lane in enumerate(self.partition_lanes)
            if each * n + max(0, more - (count - n)) < start + size
            and each * (n + 1) + min(more, n + 1) > start
        )

    @cached_property
    def reported_lanes(self) -> tuple[int, ...]:
        return tuple(lane for lane in self.own_lanes if self.reporter(lane) == self.rank)

    def reporter(self, lane: int) -> int:
        """The one rank that tells the others how long `lane` is. It is among its own."""
        n, partition = divmod(lane, self._partitions)
        return n * self._members // len(self.partition_lanes) * self._partitions + partition

    def worker(self, source: int, lane: int, workers: int) -> int:
        """The one that reads a lane of a source. This rank's lanes go to them in turn."""
        place, partition = divmod(lane, self._partitions)
        return (place + partition - self.rank % self._partitions + source) % workers

    def even_turns(self, start: int) -> Sequence[int]:
        """`_block` for a step from an even front, in a time that does not grow with the ranks."""
        stop = start + self.layout.batch_size * self.layout.world_size
        turns = range(start + (self.rank - start) % self._partitions, stop, self._partitions)
        if self._members == 1:
            return turns
        count, first = len(self.partition_lanes), turns.start % self.lanes // self._partitions
        each, more = divmod(len(turns), count)

        def before(n: int) -> int:
            """The turns in the partition's first `n` lanes. `more` from `first` on are longer."""
            wrapped = min(n, max(first + more - count, 0))
            return each * n + max(min(n, first + more) - first, 0) + wrapped

        own, size = list[int](), self.layout.batch_size
        start = self.rank // self._partitions * size
        while len(own) < size:
            n = bisect_right(range(count), start + len(own), key=before) - 1
            own += turns[(n - first) % count :: count][start + len(own) - before(n) :][
                : size - len(own)
            ]
        return sorted(own)
