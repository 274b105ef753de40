"""Lanes: which shards each reads, which samples make the next step, and which rank gets which.

A *lap* is one shuffled pass over all shards. Laps lie end to end in numbered *slots*, and lane `n`
reads every slot that leaves the remainder `n`. A stream that ends has one lap in each epoch.

Sample `index` of lane `lane` has the *turn* `index * lanes + lane`, and a step takes the lowest
turns that have not been taken. So, until a lane ends, a step is a range of turns, whatever the
number of ranks.

Ranks and lanes fall into as many *partitions* as their greatest common divisor. A partition's ranks
read only its lanes. If the ranks divide the lanes, each rank is a partition by itself.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from seekloader.errors import MAX_COUNT
from seekloader.orders.dealing import Layout
from seekloader.orders.keys import derive_key, permute

MAX_LANES = 2**20
_SHARDS_A_RANK, _SHARDS_A_LANE = 32, 4
_LONG_PADDING = 16  # steps


class ShardVisit(NamedTuple):
    """One reading of one shard."""

    shard: int
    key: int
    """Decides all that is random about it."""


Appends = tuple[tuple[int, int], ...]
"""For each time that shards were appended: the first slot with them, and how many came before."""


class ShardOrder:
    """The slots of one source. `key` stands for the seed, the epoch and the source."""

    def __init__(
        self, shards: int, lanes: int, shuffle: bool, endless: bool, key: int, appends: Appends = ()
    ) -> None:
        self.lanes, self._key, self._shuffle, self._endless = lanes, key, shuffle, endless
        self._starts = [0, *(slot for slot, _ in appends)]
        self._sizes = [*(size for _, size in appends), shards]
        # Vacant slots after each lap move the lanes on. Without them, and without shuffling, a
        # lane would keep the same shards for ever, and short lanes would repeat theirs more often.
        self._spans = [next(n for n in count(s) if math.gcd(n, lanes) == 1) for s in self._sizes]

    def next_slot(self, slot: int) -> int | None:
        """The first slot of a lane, from `slot` on, that holds a shard. None if it has no more."""
        if not self._endless:
            return slot if slot < self._sizes[0] else None
        while slot >= (lap := self.lap(slot)).start + self._size(lap):
            slot += self.lanes
        return slot

    def lap(self, slot: int) -> range:
        """The slots of the lap that `slot` is in, vacant ones included."""
        era = bisect_right(self._starts, slot) - 1
        start = slot - (slot - self._starts[era]) % self._spans[era]
        return range(start, start + self._spans[era])

    def visit(self, slot: int) -> ShardVisit:
        lap = self.lap(slot)
        shard = slot - lap.start
        if self._shuffle:
            key = derive_key(self._key, lap.start, "shards")
            shard = int(permute(np.array([shard]), self._size(lap), key)[0])
        return ShardVisit(shard, derive_key(self._key, lap.start, shard))

    def window(self, visit: ShardVisit, start: int, size: int) -> list[int]:
        """The order in which to give the `size` samples of a shard from its `start`-th on."""
        if not self._shuffle or size == 1:
            return list(range(size))
        order: list[int] = permute(np.arange(size), size, derive_key(visit.key, start)).tolist()
        return order

    def _size(self, lap: range) -> int:
        return self._sizes[bisect_right(self._starts, lap.start) - 1]


class Front(NamedTuple):
    """How many samples have been taken from each lane."""

    lanes: int
    total: int = 0
    uneven: tuple[int, ...] | None = None
    """Each lane's count. None while the turns taken are exactly those below `total`."""

    def taken(self, lane: int) -> int:
        if self.uneven is not None:
            return self.uneven[lane]
        return (self.total - lane - 1) // self.lanes + 1

    def after(self, turns: Iterable[int]) -> "Front":
        counts = [self.taken(lane) for lane in range(self.lanes)]
        for turn in turns:
            counts[turn % self.lanes] += 1
        return Front.of(counts)

    @classmethod
    def of(cls, counts: Sequence[int]) -> "Front":
        even = cls(len(counts), sum(counts))
        if all(count == even.taken(lane) for lane, count in enumerate(counts)):
            return even
        return even._replace(uneven=tuple(counts))


class LaneStep(NamedTuple):
    """One step of all ranks, as one of them sees it."""

    after: Front
    turns: Sequence[int]
    """This rank's, rising."""
    size: int
    """The most that any rank gets."""


class LaneDealer:
    """Deals the lanes' samples to one rank. `lengths` are those of the lanes known to end.

    Once a partition has run short, all ranks share the lanes that are left, so that only the
    epoch's last step is padded. A run that `pads_apart`, over so many shards, pads a few steps
    first unless the shards are many.
    """

    def __init__(self, lanes: int, layout: Layout, rank: int, pads_apart: int = 0) -> None:
        self.lanes, self.layout, self.rank = lanes, layout, rank
        self._partitions = math.gcd(lanes, layout.world_size)
        self._members = layout.world_size // self._partitions
        self.partition_lanes = range(rank % self._partitions, lanes, self._partitions)
        self.apart = layout.tail == "exact" and self._partitions > 1
        """Whether each partition ends by itself. It takes the others' lanes for endless."""
        self.counted_lanes = self.partition_lanes if self.apart else range(lanes)
        """The lanes of which this rank knows how many samples have been taken."""
        self.shares_lanes = self._members > 1
        self.drifts = layout.tail == "exact" and self.shares_lanes
        """Whether ranks share lanes, with no padding to keep them at the same step."""
        self._shares_tail = layout.drop_last or layout.tail == "pad"
        few = 0 < pads_apart < layout.world_size * max(_SHARDS_A_RANK, _SHARDS_A_LANE * lanes)
        self._patient = few and not layout.drop_last

    def step(self, front: Front, lengths: Mapping[int, int]) -> LaneStep | None:
        """The step from `front` on, or None if the epoch has no more."""
        size, ranks = self.layout.batch_size, self.layout.world_size
        partitions, partition = self._partitions, self.rank % self._partitions
        stop = front.total + size * ranks
        first_gap = min((n * self.lanes + lane for lane, n in lengths.items()), default=stop)
        if front.uneven is None and stop <= first_gap:
            turns = range(front.total + (partition - front.total) % partitions, stop, partitions)
            own = self._block(turns, self.rank // partitions, self._members)
            return LaneStep(Front(self.lanes, stop), own, size)

        full = size * self._members
        parts = [
            _lowest(front, range(t, self.lanes, partitions), lengths, full)
            for t in range(partitions)
        ]
        mine = parts[partition]
        if self.apart and len(mine) < (full if self.layout.drop_last else 1):
            return None
        if self._shares_tail and any(len(part) < full for part in parts) and not self._pads(front):
            # A partition has run short, so all ranks become one partition.
            everyone = _lowest(front, range(self.lanes), lengths, size * ranks)
            if len(everyone) < (size * ranks if self.layout.drop_last else 1):
                return None
            own = self._block(everyone, self.rank, ranks)
            return LaneStep(front.after(everyone), own, -(-len(everyone) // ranks))
        if not any(parts):
            return None
        after = front.after(turn for part in parts for turn in part)
        own = self._block(mine, self.rank // partitions, self._members)
        return LaneStep(after, own, -(-max(map(len, parts)) // self._members))

    def _pads(self, front: Front) -> bool:
        """Whether a partition that has run short is still to pad its batches."""
        if not self._patient:
            return False
        partitions = (
            range(partition, self.lanes, self._partitions) for partition in range(self._partitions)
        )
        taken = [sum(map(front.taken, lanes)) for lanes in partitions]
        return max(taken) - min(taken) < _LONG_PADDING * self.layout.batch_size * self._members

    def passed(self, front: Front, lengths: Mapping[int, int], most: int) -> Front | None:
        """The front after a step of `most` samples or fewer. None if the epoch has no more."""
        if most >= self.layout.batch_size * self.layout.world_size:
            step = self.step(front, lengths)
            return None if step is None else step.after
        turns = _lowest(front, range(self.lanes), lengths, most)
        return front.after(turns) if turns else None

    def own_lanes(self) -> list[int]:
        """The lanes that this rank may be dealt samples of, until a lane ends."""
        size, count = self.layout.batch_size, len(self.partition_lanes)
        each, more = divmod(size * self._members, count)
        start = self.rank // self._partitions * size
        # In any step, `more` of the partition's lanes give one sample more than the others.
        return [
            lane
            for n, lane in enumerate(self.partition_lanes)
            if each * n + max(0, more - (count - n)) < start + size
            and each * (n + 1) + min(more, n + 1) > start
        ]

    def reporter(self, lane: int) -> int:
        """The one rank that tells the others how long `lane` is. It is among its own."""
        n, partition = divmod(lane, self._partitions)
        return n * self._members // len(self.partition_lanes) * self._partitions + partition

    def _block(self, turns: Sequence[int], member: int, members: int) -> Sequence[int]:
        """With the turns laid out lane after lane, a rank shares few lanes with its neighbours."""
        if members == 1:
            return turns
        each, more = divmod(len(turns), members)
        first = member * each + min(member, more)
        by_lane = sorted(turns, key=lambda turn: turn % self.lanes)
        return sorted(by_lane[first : first + each + (member < more)])


def _lowest(front: Front, among: range, lengths: Mapping[int, int], count: int) -> list[int]:
    lanes = front.lanes
    left = (
        range(front.taken(lane) * lanes + lane, lengths.get(lane, MAX_COUNT) * lanes + lane, lanes)
        for lane in among
    )
    return list(islice(heapq.merge(*left), count))


def default_lanes(shards: int, world_size: int, num_workers: int) -> int:
    """One for each process that reads, or fewer so that every lane has a shard."""
    if shards < world_size:
        return shards
    return world_size * min(max(num_workers, 1), shards // world_size)
