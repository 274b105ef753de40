"""Which shards a lane of a sharded stream reads, and in which order it gives their samples.

A *lap* is one shuffled pass over all shards. Laps lie end to end in numbered *slots*, and lane `n`
reads every slot that leaves the remainder `n`. A stream that ends has one lap in each epoch.
"""

import math
from bisect import bisect_right
from itertools import count
from typing import NamedTuple

import numpy as np

from seekloader.orders.keys import derive_key, permute


class Visit(NamedTuple):
    """One reading of one shard."""

    shard: int
    key: int
    """Decides all that is random about it."""


Growth = tuple[tuple[int, int], ...]
"""For each time that shards were appended: the first slot with them, and how many came before."""


class ShardOrder:
    """The slots of one source. `key` stands for the seed, the epoch and the source."""

    def __init__(
        self, shards: int, lanes: int, shuffle: bool, endless: bool, key: int, growth: Growth = ()
    ) -> None:
        self.lanes, self._key, self._shuffle, self._endless = lanes, key, shuffle, endless
        self._starts = [0, *(slot for slot, _ in growth)]
        self._sizes = [*(size for _, size in growth), shards]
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

    def visit(self, slot: int) -> Visit:
        lap = self.lap(slot)
        shard = slot - lap.start
        if self._shuffle:
            key = derive_key(self._key, lap.start, "shards")
            shard = int(permute(np.array([shard]), self._size(lap), key)[0])
        return Visit(shard, derive_key(self._key, lap.start, shard))

    def window(self, visit: Visit, start: int, size: int) -> list[int]:
        """The order in which to give the `size` samples of a shard from its `start`-th on."""
        if not self._shuffle or size == 1:
            return list(range(size))
        order: list[int] = permute(np.arange(size), size, derive_key(visit.key, start)).tolist()
        return order

    def _size(self, lap: range) -> int:
        return self._sizes[bisect_right(self._starts, lap.start) - 1]
