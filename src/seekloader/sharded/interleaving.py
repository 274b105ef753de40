"""A mixture that ends, as Hugging Face's `interleave_datasets` does.

It is one stream that ends, whose lanes fall into a *group* for each source. So it is read, saved
and ended like any other, and only its dealer differs: each sample of the global order is due from
one source, and comes from one of that source's lanes. A source has run out only once all its lanes
have, however uneven its shards are.

Where sources that have run out are to start over, each has a second group of lanes for that. Those
never end, and are not read until then.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np

from seekloader.errors import MAX_COUNT
from seekloader.orders.dealing import Layout
from seekloader.orders.keys import Indices, derive_key, hash_counters
from seekloader.orders.mixture import MixtureOrder, Shares
from seekloader.sharded.columns import Columns
from seekloader.sharded.front import Front, LaneEnds
from seekloader.sharded.lanes import LaneDealer, LaneStep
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
        return int(_due(self, lanes > 1, position // _CHUNK)[position % _CHUNK])

    def sources(self, has_lanes: bool, positions: Indices) -> Indices:
        """`due` for many positions."""
        if len(set(self.shares)) == 1:
            # By turns. Unless each round began with any source, some lanes would never be due.
            count = len(self.shares)
            firsts = hash_counters(positions // count, self.key) % np.uint64(count)
            return (positions + firsts.astype(np.int64) * has_lanes) % count
        sources = np.empty(len(positions), np.int64)
        for source, own, _ in _order(self.shares).sources_of(self.key, positions):
            sources[own] = source
        return sources

    def amounts(self, has_lanes: bool, start: int, stop: int) -> Indices:
        """How many of the positions from `start` to `stop` each source is due at."""
        if (chunk := start // _CHUNK) == (stop - 1) // _CHUNK and stop - start < _CHUNK // 8:
            sources = _due(self, has_lanes, chunk)[start % _CHUNK :][: stop - start]
            return np.bincount(sources, minlength=len(self.shares))
        return _due_before(self, has_lanes, stop) - _due_before(self, has_lanes, start)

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


@lru_cache(maxsize=16)
def _order(shares: Shares) -> MixtureOrder:
    return MixtureOrder([1] * len(shares), MAX_COUNT // 2, shares)


@lru_cache(maxsize=16)
def _due(mix: Interleaving, has_lanes: bool, chunk: int) -> Indices:
    return mix.sources(has_lanes, np.arange(_CHUNK) + chunk * _CHUNK)


@lru_cache(maxsize=16)
def _due_before(mix: Interleaving, has_lanes: bool, position: int) -> Indices:
    if len(set(mix.shares)) > 1:
        return np.array(_order(mix.shares).counts_at(mix.key, position))
    rounds, more = divmod(position, len(mix.shares))
    last = mix.sources(has_lanes, np.arange(position - more, position))
    return rounds + np.bincount(last, minlength=len(mix.shares))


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


class _InterleavingDealer(LaneDealer):
    """Ranks divide up the columns, of which `columns.py` tells.

    So until a lane ends, a rank reads only its own, and the global order does not depend on the
    ranks. After that, a step still has the same amount of each source, and the ranks share each
    amount evenly.
    """

    looks_beyond = 1

    def __init__(
        self, interleaving: Interleaving, groups: tuple[int, ...], layout: Layout, rank: int
    ) -> None:
        super().__init__(sum(groups), layout, rank)
        self._mix, self._columns = interleaving, LaneDealer(math.gcd(*groups), layout, rank)
        self._starts = [*accumulate(groups[:-1], initial=0)]
        self._groups = [range(at, at + size) for at, size in zip(self._starts, groups, strict=True)]
        self._first_laps = self._groups[len(interleaving.shares) - 1].stop
        self._partitions = math.gcd(self._columns.lanes, layout.world_size)
        self.reporters = self._columns.reporters
        # Whether a source has run out depends on all lanes, so no rank can end by itself.
        self.partition_lanes = self.counted_lanes = range(self.lanes)
        self.apart, self.shares_lanes = False, layout.world_size > 1
        self.drifts = layout.tail == "exact" and self.shares_lanes

    @cached_property
    def own_lanes(self) -> tuple[int, ...]:
        firsts = range(0, self.lanes, self._columns.lanes)
        return tuple(first + column for first in firsts for column in self._columns.own_lanes)

    def reporter(self, lane: int) -> int:
        return self._columns.reporter(lane % self._columns.lanes)

    def start(self, is_wide: bool) -> Front:
        due = partial(self._mix.sources, self._columns.lanes > 1)
        columns = Columns([*map(len, self._groups)], due)
        return Front(self.lanes, columns=columns, is_wide=is_wide)

    def stays_even(self, front: Front, lengths: LaneEnds, samples: int) -> bool:
        if front.uneven is not None or not lengths:
            return front.uneven is None
        assert front.columns is not None
        lanes = np.fromiter(lengths, np.int64, len(lengths))
        taken = front.columns.counts(front.total + samples, lanes)
        return bool((taken <= lengths.limits[lanes]).all())

    def step(self, front: Front, lengths: LaneEnds) -> LaneStep | None:
        size, ranks = self.layout.batch_size, self.layout.world_size
        if self.stays_even(front, lengths, size * ranks):
            assert front.columns is not None
            turns = map(front.columns.lane_turn, self._columns.even_turns(front.total))
            return LaneStep(front.at(front.total + size * ranks), sorted(turns), size)
        return self._uneven_step(front, lengths, size * ranks, self.layout.drop_last)

    def passed(self, front: Front, lengths: LaneEnds, most: int) -> Front | None:
        if most >= self.layout.batch_size * self.layout.world_size:
            return super().passed(front, lengths, most)
        if self.stays_even(front, lengths, most):
            return front.at(front.total + most)
        step = self._uneven_step(front, lengths, most, drop_last=False)
        return None if step is None else step.after

    def relies_on(self, front: Front, lengths: LaneEnds) -> Front:
        """A source starts over only while another has a sample left that has not yet come."""
        if self._mix.stop != "all_exhausted" or front.is_even:
            return front
        counts = front.counts().copy()
        goes_on = (counts < lengths.limits)[: self._first_laps]
        if not goes_on.any():
            return front
        counts[goes_on.argmax()] += 1
        return front.with_counts(counts)

    def _uneven_step(
        self, front: Front, lengths: LaneEnds, most: int, drop_last: bool
    ) -> LaneStep | None:
        ranks, counts = self.layout.world_size, front.counts()
        room = np.minimum(lengths.limits - counts, most + 1)
        left, taken = (np.add.reduceat(values, self._starts) for values in (room, counts))
        amounts = self._amounts(front.total, most, left, taken).tolist()
        if sum(amounts) < (most if drop_last else 1):
            return None
        # They are dealt round the ranks, and from another rank on each time.
        gains, own = np.zeros_like(counts), list[int]()
        dealt = derive_key(front.total, "first rank") % ranks
        for lanes, amount in zip(self._groups, amounts, strict=True):
            if amount:
                wants = Front(ranks, dealt + amount).counts() - Front(ranks, dealt).counts()
                part, dealt = slice(lanes.start, lanes.stop), dealt + amount
                gains[part], turns = self._lent(wants, counts[part], room[part], lanes)
                own += turns
        return LaneStep(front.after(gains, self.layout), sorted(own), -(-sum(amounts) // ranks))

    def _amounts(self, start: int, most: int, left: Indices, taken: Indices) -> Indices:
        """What each group gives of the next `most` samples, or of those until the epoch ends."""
        mix, sources = self._mix, len(self._mix.shares)
        left, has_lanes = left[:sources], self._columns.lanes > 1
        starts_over = (left + taken[:sources] > 0) & (mix.stop == "all_exhausted")

        def due(count: int) -> Indices:
            """A source that lacks some of its share leaves them to the others, if it may."""
            amounts, is_out = mix.amounts(has_lanes, start, start + count), np.zeros(sources, bool)
            while mix.stop != "first_exhausted" and (over := (amounts > left) & ~starts_over).any():
                spare, is_out = int((amounts - left)[over].sum()), is_out | over
                amounts = np.where(over, left, amounts)
                if others := np.flatnonzero(~is_out).tolist():
                    rest = mix._replace(shares=_only(mix.shares, others))
                    amounts[others] += rest.amounts(has_lanes, start, start + spare)
            return amounts

        def is_past_end(count: int) -> bool:
            if mix.stop == "first_exhausted":
                return bool((due(count) > left).any())
            return bool((due(count - 1) >= left).all())

        amounts = due(most)
        if (amounts > left).any() if mix.stop == "first_exhausted" else (amounts >= left).all():
            amounts = due(bisect_left(range(1, most + 1), True, key=is_past_end))
        again = np.maximum(amounts - left, 0)
        return np.concatenate([amounts - again, again])[: len(self._groups)]


def _only(shares: Shares, sources: Sequence[int]) -> Shares:
    whole = math.fsum(shares[source] for source in sources)
    return tuple(shares[source] / whole for source in sources)


interleaving_dealer = lru_cache(maxsize=8)(_InterleavingDealer)
