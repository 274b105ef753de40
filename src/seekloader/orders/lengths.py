"""Orders that put rows of similar length together, so that batches need little padding."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from seekloader.orders.keys import Indices, derive_key, digest, hash_counters, permute
from seekloader.orders.order import NativeOrder, ResultCache, grouped

_SLAB = 16384  # Small windows are sorted together, about this many rows at a time.
_SPREAD = 25  # The lengths in a bucket differ by one part in this many, where rows are plenty.


class _ByLength(NativeOrder):
    describes_rows = "lengths"

    def __init__(self, lengths: Indices) -> None:
        super().__init__(len(lengths))
        self._digest = digest(lengths)
        self._lengths = _narrowed(lengths)
        self._tables: ResultCache[Indices] = ResultCache()

    def _between(self, start: int, stop: int) -> Indices:
        return self._lengths[start:stop].astype(np.int64)


class LengthGroupedOrder(_ByLength):
    """Shuffle the rows, sort each window of them, cut it into groups, and shuffle those."""

    kind = "length-grouped"
    windowed = True

    def __init__(self, lengths: Indices, window: int, group: int) -> None:
        super().__init__(lengths)
        self.group = min(group, window)
        self.window = window - window % self.group  # Every group starts at a multiple of its size.
        self._slab = self.window * max(_SLAB // self.window, 1)

    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        slabs, offsets = np.divmod(positions, self._slab)
        indices = np.empty_like(positions)
        for slab, members in grouped(slabs):
            indices[members] = self._tables.get(self._arrange, seed, epoch, slab)[offsets[members]]
        return indices

    def params(self) -> dict[str, Any]:
        return {"lengths": self._digest, "window": self.window, "group": self.group}

    def part(self, start: int, stop: int) -> NativeOrder:
        return LengthGroupedOrder(self._between(start, stop), self.window, self.group)

    def _arrange(self, seed: int, epoch: int, slab: int) -> Indices:
        start = slab * self._slab
        positions = np.arange(start, min(start + self._slab, self.size), dtype=np.int64)
        rows = permute(positions, self.size, derive_key(seed, epoch, "shuffle", 0))
        rows, rest = np.split(rows, [len(rows) - len(rows) % self.group])
        if rows.size:
            windows = _narrowed((positions[: len(rows)] - start) // self.window)
            groups = rows[np.lexsort((self._lengths[rows], windows))].reshape(-1, self.group)
            lots = hash_counters(
                positions[: len(rows) : self.group], derive_key(seed, epoch, "lots")
            )
            # Half of the groups run backwards, or the last rank would always get the longest rows.
            backwards = lots % np.uint64(2) == 1
            groups[backwards] = groups[backwards, ::-1]
            rows = groups[np.lexsort((lots, windows[:: self.group]))].ravel()
        if rest.size:
            # The epoch's incomplete group is turned round, or drop_last would drop the longest.
            turn = derive_key(seed, epoch, "turn") % len(rest)
            rest = np.roll(rest[np.argsort(self._lengths[rest], kind="stable")], turn)
        return np.concatenate([rows, rest])


class TokenBudgetOrder(_ByLength):
    """Batches whose rows times longest row stay within `max_tokens`. No row may exceed it.

    The rows, longest first, are cut into buckets of similar length, each with a batch size of its
    own. An epoch shuffles the rows within each bucket, and then all the batches. The batches'
    sizes are the same in every epoch, and so is their number, which schedules rely on.
    """

    kind = "token-budget"
    batched = True

    def __init__(self, lengths: Indices, max_tokens: int) -> None:
        super().__init__(lengths)
        self.max_tokens = max_tokens
        buckets = _buckets(np.sort(np.maximum(lengths, 1)), max_tokens)
        self._bucket_sizes = [bucket.stop - bucket.start for bucket in buckets]
        starts = [np.arange(b.start, b.stop, b.step, dtype=np.int64) for b in buckets]
        self._edges = np.concatenate([*starts, [self.size]])
        self._plans: ResultCache[tuple[Indices, Indices]] = ResultCache()

    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        ends, shifts = self._plans.get(self._plan, seed, epoch)
        slots: Indices = positions + shifts[np.searchsorted(ends, positions, side="right")]
        return self._tables.get(self._fill_buckets, seed, epoch)[slots]

    def batch_ends(self, seed: int, epoch: int) -> Indices:
        return self._plans.get(self._plan, seed, epoch)[0]

    def params(self) -> dict[str, Any]:
        return {"lengths": self._digest, "max_tokens": self.max_tokens}

    def part(self, start: int, stop: int) -> NativeOrder:
        return TokenBudgetOrder(self._between(start, stop), self.max_tokens)

    def _plan(self, seed: int, epoch: int) -> tuple[Indices, Indices]:
        """Where each of the epoch's batches ends, and how far from there it lies in the buckets."""
        batches = _shuffled(len(self._edges) - 1, derive_key(seed, epoch, "batches"))
        ends = np.cumsum(np.diff(self._edges)[batches])
        return ends, self._edges[batches + 1] - ends

    def _fill_buckets(self, seed: int, epoch: int) -> Indices:
        """All rows, bucket by bucket. Rows of one length may fall on either side of an edge."""
        rows = _shuffled(self.size, derive_key(seed, epoch, "shuffle", 0))
        numbers = _narrowed(np.arange(len(self._bucket_sizes), dtype=np.int64))
        buckets = np.empty(self.size, dtype=numbers.dtype)
        longest_first = np.argsort(self._lengths[rows], kind="stable")[::-1]
        buckets[longest_first] = np.repeat(numbers, self._bucket_sizes)
        return rows[np.argsort(buckets, kind="stable")]


def _buckets(rising: Indices, max_tokens: int) -> list[range]:
    """For each bucket, where its batches start among the rows taken longest first."""
    total, buckets, start = len(rising), [], 0
    while start < total:
        longest = int(rising[total - 1 - start])
        size = min(max_tokens // longest, total)
        similar, tolerable = (
            total - start - int(np.searchsorted(rising, shortest))
            for shortest in (longest - longest // _SPREAD, longest - longest // 2)
        )
        # It takes two batches for a row's neighbours to change. An incomplete batch is still
        # better than to scatter rows that would be mostly padding over the bucket.
        rows = max(size, min(max(-(-similar // size), 2) * size, tolerable))
        buckets.append(range(start, min(start + rows, total), size))
        start += rows
    return buckets


def _shuffled(count: int, key: int) -> Indices:
    return permute(np.arange(count, dtype=np.int64), count, key)


def _narrowed(values: Indices) -> NDArray[np.integer[Any]]:
    """The same values in the smallest type. NumPy sorts those of 16 bits in linear time."""
    return values.astype(np.min_scalar_type(int(values.max())))
