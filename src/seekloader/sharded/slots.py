"""Which shards each lane reads, and which rows of them.

A *lap* is one shuffled pass over all shards. Laps lie end to end in numbered *slots*, and lane `n`
reads every slot that leaves the remainder `n`. A stream that ends has one lap in each epoch. Where
shards are too few to go round, a slot holds a *part* of one.
"""

import math
from bisect import bisect_right
from itertools import count
from typing import NamedTuple

import numpy as np

from seekloader.orders.keys import Indices, derive_key, permute, sort_keys

NEARLY_ALL = 20  # An endless stream may begin to repeat with one in so many shards left.
_READ_AT_ONCE = 128  # rows of a part


class Part(NamedTuple):
    """One lane's part of a shard: from `start` to `stop` of its `period` equal shares."""

    start: int
    stop: int
    period: int
    stride: int
    """The shares that a lane has in all. To step by it gives each lane evenly spaced rows."""

    def among(self, start: int, stop: int) -> Indices:
        """Its rows from `start` to `stop`. Row `n` is of the share `n * stride % period`."""
        period = self.period
        offsets = np.arange(self.start, self.stop) * pow(self.stride, -1, period) - start
        rows = (np.arange(start, stop, period)[:, None] + np.sort(offsets % period)).ravel()
        own: Indices = rows[rows < stop]
        return own

    def span(self, window: int) -> int:
        """The rows to read at a time: whole windows, with enough of its own to repay the work.

        To fill a large window would hold up the first batch for as many as lanes share the shard.
        """
        wanted = min(window, _READ_AT_ONCE) * self.period // (self.stop - self.start)
        return max(wanted // window, 1) * window

    def within(self, size: int) -> range:
        """For a shard whose size is known. Without shuffling, lanes in turn keep its order."""
        if self.stride == 1:
            return range(self.start, size, self.period)
        return range(size * self.start // self.period, size * self.stop // self.period)


class ShardVisit(NamedTuple):
    """One reading of one shard."""

    shard: int
    key: int
    """Decides all that is random about it, and is the same for all its parts."""
    shuffle: bool
    part: Part | None
    in_first_lap: bool

    def window(self, start: int, size: int, each: int | None = None) -> list[int]:
        """This lane's rows among the `size` from `start` on, in the order to give them.

        For a part, they may be several windows of `each` rows. Its rows come as in the whole shard.
        """
        if self.part is None:
            rows = np.arange(size)
            if self.shuffle and size > 1:
                rows = permute(rows, size, derive_key(self.key, start))
            rows += start
        else:
            rows = self.part.among(start, start + size)
            if self.shuffle and len(rows) > 1:
                rows = self._shuffled(rows, start, start + size, min(each or size, size))
        order: list[int] = rows.tolist()
        return order

    def rows(self, places: range, size: int) -> list[int]:
        """The rows at some places of a sequence of `size`, which is shuffled whole."""
        rows: Indices = np.arange(places.start, places.stop, places.step)
        order: list[int] = (permute(rows, size, self.key) if self.shuffle else rows).tolist()
        return order

    def _shuffled(self, rows: Indices, start: int, stop: int, each: int) -> Indices:
        firsts = rows - (rows - start) % each
        windows, which = np.unique(firsts, return_inverse=True)
        keys = np.array([derive_key(self.key, first) for first in windows.tolist()], np.uint64)
        places = sort_keys(rows - firsts, np.minimum(stop - firsts, each), keys[which])
        return rows[np.lexsort((places, firsts))]


Appends = tuple[tuple[int, int], ...]
"""For each time that shards were appended: the first slot with them, and how many came before."""


class _Lap(NamedTuple):
    """How the shards of a lap lie in its slots.

    After the `whole` ones, the rest lie in a line that is cut into one equal stretch for each lane.
    A stretch takes up to three slots. Neighbouring lanes are in different shards.
    """

    shards: int
    whole: int
    slots: int

    @classmethod
    def of(cls, shards: int, lanes: int, endless: bool, has_parts: bool) -> "_Lap":
        # In an endless stream, lanes without one of the last shards would begin to repeat.
        leaves_many = endless and shards % lanes * NEARLY_ALL > shards
        if not (has_parts and (shards < lanes or leaves_many)):
            return cls(shards, shards, shards)
        whole = max(shards // lanes - 1, 0) * lanes
        return cls(shards, whole, whole + lanes * (2 + (shards > lanes)))

    def at(self, slot: int, lanes: int) -> tuple[int, Part | None] | None:
        """The place in the lap's shuffle that a slot holds, and which part. None if vacant."""
        if slot < self.whole:
            return slot, None
        if slot >= self.slots:
            return None
        common = math.gcd(self.shards - self.whole, lanes)
        period, stride = lanes // common, (self.shards - self.whole) // common
        piece, stretch = divmod(slot - self.whole, lanes)
        if self.shards < lanes:  # A step may take from only a few lanes, which are neighbours.
            number, shard = divmod(stretch, self.shards)
            if number == lanes // self.shards:  # Only some shards begin one stretch more.
                shard = shard * self.shards // (lanes % self.shards)
            stretch = -(-shard * lanes // self.shards) + number
        shard = stretch * stride // period + piece
        first = stretch * stride - shard * period
        start, stop = max(first, 0), min(first + stride, period)
        part = None if stop - start == period else Part(start, stop, period, stride)
        return (self.whole + shard, part) if start < stop else None


class ShardOrder:
    """The slots of one source. `key` stands for the seed, the epoch and the source."""

    def __init__(
        self,
        shards: int,
        lanes: int,
        shuffle: bool,
        endless: bool,
        key: int,
        appends: Appends = (),
        has_parts: bool = True,
    ) -> None:
        self.lanes, self.endless, self._key, self._shuffle = lanes, endless, key, shuffle
        self._starts = [0, *(slot for slot, _ in appends)]
        sizes = [*(size for _, size in appends), shards]
        self._laps = [_Lap.of(size, lanes, endless, has_parts) for size in sizes]
        self.is_cut = any(lap.whole < lap.shards for lap in self._laps)
        """Whether lanes share any shard."""
        # Vacant slots after each lap move the lanes on. Without them, and without shuffling, a
        # lane would keep the same shards for ever, and short lanes would repeat theirs more often.
        self._spans = [
            next(n for n in count(lap.slots) if math.gcd(n, lanes) == 1) for lap in self._laps
        ]

    def next_slot(self, slot: int) -> int | None:
        """The first slot of a lane, from `slot` on, that holds a shard. None if it has no more."""
        while self.endless or slot < self._laps[0].slots:
            start = self.lap(slot).start
            if self._laps[self._era(slot)].at(slot - start, self.lanes) is not None:
                return slot
            slot += self.lanes
        return None

    def lap(self, slot: int) -> range:
        """The slots of the lap that `slot` is in, vacant ones included."""
        era = self._era(slot)
        start = slot - (slot - self._starts[era]) % self._spans[era]
        return range(start, start + self._spans[era])

    def visit(self, slot: int) -> ShardVisit:
        start, lap = self.lap(slot).start, self._laps[self._era(slot)]
        found = lap.at(slot - start, self.lanes)
        assert found is not None
        shard, part = found
        if self._shuffle:
            key = derive_key(self._key, start, "shards")
            shard = int(permute(np.array([shard]), lap.shards, key)[0])
        key = derive_key(self._key, start, shard)
        return ShardVisit(shard, key, self._shuffle, part, in_first_lap=not start)

    def _era(self, slot: int) -> int:
        """How many times shards had been appended by then."""
        return bisect_right(self._starts, slot) - 1
