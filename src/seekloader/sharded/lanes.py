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

from seekloader.errors import MAX_COUNT
from seekloader.orders.dealing import Layout
from seekloader.orders.keys import Indices

_SHARDS_A_RANK, _SHARDS_A_LANE = 32, 4
_LONG_PADDING = 16  # steps


class Front(NamedTuple):
    """How many samples have been taken from each lane."""

    lanes: int
    total: int = 0
    uneven: bytes | None = None
    """The bytes of `counts`. None while the turns taken are exactly those below `total`."""

    def taken(self, lane: int) -> int:
        if self.uneven is not None:
            return memoryview(self.uneven).cast("q")[lane]
        return (self.total - lane - 1) // self.lanes + 1

    def counts(self, among: range | None = None) -> Indices:
        """`taken` for many lanes, by default for all. It is not to be written to."""
        among = among or range(self.lanes)
        if self.uneven is not None:
            return np.frombuffer(self.uneven, np.int64)[among.start :: among.step]
        each, more = divmod(self.total, self.lanes)
        return each + (np.arange(among.start, self.lanes, among.step) < more)

    def after(self, turns: Sequence[int]) -> "Front":
        lanes = np.array([turn % self.lanes for turn in turns], np.int64)
        return Front.of(self.counts() + np.bincount(lanes, minlength=self.lanes))

    @classmethod
    def of(cls, counts: Sequence[int] | Indices) -> "Front":
        array = np.asarray(counts, np.int64)
        even, uneven = cls(len(array), int(array.sum())), array.tobytes()
        return even if uneven == even.counts().tobytes() else even._replace(uneven=uneven)


class LaneEnds(dict[int, int]):
    """The lengths of the lanes that are known to end. They are entered with `add`."""

    def __init__(self, lanes: int) -> None:
        self.limits = np.full(lanes, MAX_COUNT)
        """By lane, for all of them."""
        self.first_gap = MAX_COUNT
        """The lowest turn that is known to have no sample."""

    def add(self, lane: int, length: int) -> None:
        self[lane] = self.limits[lane] = length
        self.first_gap = min(self.first_gap, length * len(self.limits) + lane)


class LaneStep(NamedTuple):
    """One step of all ranks, as one of them sees it."""

    after: Front
    turns: Sequence[int]
    """This rank's, rising."""
    size: int
    """The most that any rank gets."""


class LaneDealer:
    """Deals the lanes' samples to one rank.

    Once a partition has run short, all ranks share the lanes that are left, so that only the
    epoch's last step is padded. A run that `pads_apart`, over so many shards, pads a few steps
    first unless the shards are many.
    """

    keeps_even = True
    """Whether all lanes are equally far until one ends."""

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

    def step(self, front: Front, lengths: LaneEnds) -> LaneStep | None:
        """The step from `front` on, or None if the epoch has no more."""
        size, ranks = self.layout.batch_size, self.layout.world_size
        partitions, partition = self._partitions, self.rank % self._partitions
        stop = front.total + size * ranks
        if front.uneven is None and stop <= lengths.first_gap:
            turns = range(front.total + (partition - front.total) % partitions, stop, partitions)
            return LaneStep(Front(self.lanes, stop), self._even_block(turns), size)

        full, counts = size * self._members, front.counts()
        room = np.clip(lengths.limits - counts, 0, size * ranks)
        left = room.reshape(-1, partitions).sum(0)
        if self.apart and left[partition] < (full if self.layout.drop_last else 1):
            return None
        if self._shares_tail and left.min() < full and not self._pads(counts):
            # A partition has run short, so all ranks become one partition.
            partitions, full, left = 1, size * ranks, left.sum(keepdims=True)
            if left[0] < full and self.layout.drop_last:
                return None
        if not (most := min(int(left.max()), full)):
            return None
        gains, members = _lowest(counts, room, partitions, full), ranks // partitions
        member, partition = divmod(self.rank, partitions)
        own = _block(counts, gains, range(partition, self.lanes, partitions), member, members)
        return LaneStep(Front.of(counts + gains), own, -(-most // members))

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
        gains = _lowest(counts, np.clip(lengths.limits - counts, 0, most), 1, most)
        return Front.of(counts + gains) if gains.any() else None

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

    def reporter(self, lane: int) -> int:
        """The one rank that tells the others how long `lane` is. It is among its own."""
        n, partition = divmod(lane, self._partitions)
        return n * self._members // len(self.partition_lanes) * self._partitions + partition

    def worker(self, source: int, lane: int, workers: int) -> int:
        """The one that reads a lane of a source. This rank's lanes go to them in turn."""
        place, partition = divmod(lane, self._partitions)
        return (place + partition - self.rank % self._partitions + source) % workers

    def _even_block(self, turns: range) -> Sequence[int]:
        """`_block` for a range of a partition's turns, in a time that does not grow with it."""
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


def _lowest(counts: Indices, room: Indices, partitions: int, most: int) -> Indices:
    """How many of its partition's `most` lowest turns each lane has, if it has `room` for more.

    The lanes fill up to one level, as with water, and the first of them get what is left over.
    """
    counts, room = counts.reshape(-1, partitions), room.reshape(-1, partitions)

    def below(level: Indices) -> Indices:
        gains: Indices = np.minimum(np.maximum(level - counts, 0), room)
        return gains

    going = room > 0
    top = (counts * going).max(0)
    level = np.where(going, counts, top).min(0) + most // np.maximum(going.sum(0), 1)
    top += most // np.maximum((room >= most).sum(0), 1) + 1  # The level need be no higher.
    for bit in reversed(range(int(((top - level) * going.any(0)).max()).bit_length())):
        level += (below(level + 2**bit).sum(0) <= most) * 2**bit
    gains = below(level)
    more = below(level + 1) - gains
    gains += more * (more.cumsum(0) <= most - gains.sum(0))
    return gains.ravel()


def _block(counts: Indices, gains: Indices, among: range, member: int, members: int) -> list[int]:
    """With the turns laid out lane after lane, a rank shares few lanes with its neighbours."""
    stops = gains[among.start :: among.step].cumsum()
    each, more = divmod(int(stops[-1]), members)
    places = np.arange(each + (member < more)) + member * each + min(member, more)
    numbers = stops.searchsorted(places, "right")
    lanes = among.start + numbers * among.step
    indices = counts[lanes] + gains[lanes] + places - stops[numbers]
    return sorted((indices * len(counts) + lanes).tolist())
