"""A mixture that ends, as Hugging Face's `interleave_datasets` does.

It is one stream that ends, whose lanes fall into a *group* for each source. So it is read, saved
and ended like any other, and only its dealer differs: each sample of the global order is due from
one source, and comes from one of that source's lanes. A source has run out only once all its lanes
have, however uneven its shards are.

Where sources that have run out are to start over, each has a second group of lanes for that. Those
never end, and are not read until then.
"""

import heapq
import math
from bisect import bisect_right
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np

from seekloader.errors import MAX_COUNT
from seekloader.orders.dealing import Layout
from seekloader.orders.keys import derive_key, hash_counters
from seekloader.orders.mixture import MixtureOrder, Shares
from seekloader.sharded.lanes import Front, LaneDealer, LaneEnds, LaneStep
from seekloader.sharded.shards import ShardList
from seekloader.sharded.slots import ShardOrder, ShardVisit

Stop = Literal["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"]
"""The epoch ends when a source is due that has run out. Or when all have, and until then those
start over, or are passed over."""

_CHUNK = 4096


class Interleaving(NamedTuple):
    """Which source each sample is due from, and when the epoch ends."""

    shares: Shares
    stop: Stop
    key: int

    def due(self, position: int, lanes: int) -> int:
        return _due(self, lanes > 1, position // _CHUNK)[position % _CHUNK]

    def instead(self, position: int, without: set[int]) -> int | None:
        """One of the other sources, by their shares. None if there is none."""
        others = [source for source in range(len(self.shares)) if source not in without]
        if len(others) < 2:
            return others[0] if others else None
        bounds = list(accumulate(self.shares[source] for source in others))
        draw = derive_key(self.key, position, len(others)) % 2**32 / 2**32
        return others[bisect_right(bounds, draw * bounds[-1])]


class PipelineShards(NamedTuple):
    """A Hugging Face pipeline, taken apart."""

    sources: list[ShardList]
    interleaving: Interleaving | None
    """None if there is only one."""


@lru_cache(maxsize=8)
def _due(interleaving: Interleaving, has_lanes: bool, chunk: int) -> list[int]:
    shares, key = interleaving.shares, interleaving.key
    positions, sources = np.arange(_CHUNK) + chunk * _CHUNK, np.empty(_CHUNK, np.int64)
    if len(set(shares)) == 1:
        # By turns. Unless each round began with any source, some lanes would never be due.
        firsts = hash_counters(positions // len(shares), key) % np.uint64(len(shares))
        sources = (positions + firsts.astype(np.int64) * has_lanes) % len(shares)
    else:
        order = MixtureOrder([1] * len(shares), MAX_COUNT // 2, shares)
        for source, own, _ in order.sources_of(key, positions):
            sources[own] = source
    found: list[int] = sources.tolist()
    return found


class GroupedOrder(ShardOrder):
    """The slots of all groups side by side. `firsts` says where each one's shards begin."""

    def __init__(self, orders: list[ShardOrder], firsts: list[int]) -> None:
        self._orders, self._firsts = orders, firsts
        *self._starts, self.lanes = accumulate((order.lanes for order in orders), initial=0)
        self.is_cut, self.endless = any(order.is_cut for order in orders), False

    def next_slot(self, slot: int) -> int | None:
        group, own = self._within(slot)
        order = self._orders[group]
        found = order.next_slot(own)
        return None if found is None else slot + (found - own) // order.lanes * self.lanes

    def visit(self, slot: int) -> ShardVisit:
        group, own = self._within(slot)
        visit = self._orders[group].visit(own)
        return visit._replace(shard=visit.shard + self._firsts[group])

    def _within(self, slot: int) -> tuple[int, int]:
        """Its group, and its number among the slots of that."""
        row, lane = divmod(slot, self.lanes)
        group = bisect_right(self._starts, lane) - 1
        return group, row * self._orders[group].lanes + lane - self._starts[group]


class _Taking:
    """The lanes' counts while a step is planned. A lane that is not known to end goes on."""

    def __init__(self, front: Front, lengths: LaneEnds) -> None:
        self.counts, self._lengths = [front.taken(lane) for lane in range(front.lanes)], lengths
        self._heaps: dict[range, list[tuple[int, int]]] = {}

    def least_taken(self, lanes: range) -> int | None:
        """Of those that go on. None if none does."""
        if (heap := self._heaps.get(lanes)) is None:
            heap = self._heaps[lanes] = sorted((self.counts[lane], lane) for lane in lanes)
        while heap:
            noted, lane = heap[0]
            if self.counts[lane] >= self._lengths.get(lane, MAX_COUNT):
                heapq.heappop(heap)
            elif noted < self.counts[lane]:
                heapq.heapreplace(heap, (self.counts[lane], lane))
            else:
                return lane
        return None


class _InterleavingDealer(LaneDealer):
    """Lanes of all groups with one remainder make a *column*, and ranks divide up the columns.

    The columns take turns, as the lanes of another stream do. So until a lane ends, a rank reads
    only its own, and the global order does not depend on the ranks.
    """

    keeps_even = False

    def __init__(
        self, interleaving: Interleaving, groups: tuple[int, ...], layout: Layout, rank: int
    ) -> None:
        super().__init__(sum(groups), layout, rank)
        self._mix, self._columns = interleaving, LaneDealer(math.gcd(*groups), layout, rank)
        starts = accumulate(groups, initial=0)
        self._groups = [range(at, at + size) for at, size in zip(starts, groups, strict=False)]
        self._first_laps = range(self._groups[len(interleaving.shares) - 1].stop)
        self._partitions = math.gcd(self._columns.lanes, layout.world_size)
        # Whether a source has run out depends on all lanes, so no rank can end by itself.
        self.partition_lanes = self.counted_lanes = range(self.lanes)
        self.apart, self.shares_lanes = False, layout.world_size > 1
        self.drifts = layout.tail == "exact" and self.shares_lanes

    @cached_property
    def own_lanes(self) -> tuple[int, ...]:
        columns = set(self._columns.own_lanes)
        return tuple(lane for lane in range(self.lanes) if lane % self._columns.lanes in columns)

    def reporter(self, lane: int) -> int:
        return self._columns.reporter(lane % self._columns.lanes)

    def step(self, front: Front, lengths: LaneEnds) -> LaneStep | None:
        full = self.layout.batch_size * self.layout.world_size
        turns = self._next_turns(front, lengths, full)
        if len(turns) < (full if self.layout.drop_last else 1):
            return None
        size = -(-len(turns) // self.layout.world_size)
        return LaneStep(front.after(turns), self._own(turns), size)

    def passed(self, front: Front, lengths: LaneEnds, most: int) -> Front | None:
        if most >= self.layout.batch_size * self.layout.world_size:
            return super().passed(front, lengths, most)
        return front.after(turns) if (turns := self._next_turns(front, lengths, most)) else None

    def relies_on(self, front: Front, lengths: LaneEnds) -> Front:
        """A source starts over only while another has a sample left that has not yet come."""
        if self._mix.stop != "all_exhausted":
            return front
        lane = _Taking(front, lengths).least_taken(self._first_laps)
        return front if lane is None else front.after([lane])

    def _next_turns(self, front: Front, lengths: LaneEnds, most: int) -> list[int]:
        taking, turns = _Taking(front, lengths), []
        for position in range(front.total, front.total + most):
            if (lane := self._lane_for(position, taking)) is None:
                break
            turns.append(taking.counts[lane] * self.lanes + lane)
            taking.counts[lane] += 1
        return turns

    def _lane_for(self, position: int, taking: _Taking) -> int | None:
        """None if the epoch ends here."""
        mix, gone = self._mix, set[int]()
        source: int | None = mix.due(position, self._columns.lanes)
        while source is not None:
            if (lane := self._nearest(source, position, taking)) is not None:
                return lane
            if mix.stop == "first_exhausted" or taking.least_taken(self._first_laps) is None:
                return None
            if mix.stop == "all_exhausted" and any(taking.counts[n] for n in self._groups[source]):
                return self._nearest(source + len(mix.shares), position, taking)
            gone.add(source)
            source = mix.instead(position, gone)
        return None

    def _nearest(self, group: int, position: int, taking: _Taking) -> int | None:
        """A lane of the column whose turn it is, or else of the same ranks, or else any."""
        lanes = self._groups[group]
        for stride in (self._columns.lanes, self._partitions, 1):
            if (lane := taking.least_taken(lanes[position % stride :: stride])) is not None:
                return lane
        return None

    def _own(self, turns: list[int]) -> list[int]:
        """Each partition keeps what it has room for, and those that are short share the rest."""
        ranks, partitions, columns = self.layout.world_size, self._partitions, self._columns.lanes
        each, more = divmod(len(turns), ranks)
        sizes = [each + (rank < more) for rank in range(ranks)]
        room = [sum(sizes[number::partitions]) for number in range(partitions)]
        member, partition = divmod(self.rank, partitions)
        kept, spare = [], []
        for turn in turns:
            if not room[home := turn % partitions]:
                spare.append(turn)
                continue
            room[home] -= 1
            if home == partition:
                kept.append(turn)
        spare.sort(key=lambda turn: turn % self.lanes)
        kept += spare[sum(room[:partition]) :][: room[partition]]
        kept.sort(key=lambda turn: turn % columns)
        return sorted(kept[sum(sizes[partition::partitions][:member]) :][: sizes[self.rank]])


interleaving_dealer = lru_cache(maxsize=8)(_InterleavingDealer)
