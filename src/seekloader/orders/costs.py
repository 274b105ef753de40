"""An order in which neighbours cost alike, so that no rank of a step waits for another."""

import numpy as np

from seekloader.orders.keys import Indices, derive_key, hash_counters, permute
from seekloader.orders.lengths import LengthGroupedOrder

_BLUR = 200  # A row strays from its sorted place by up to one part in this many of a window.


class CostGroupedOrder(LengthGroupedOrder):
    """`LengthGroupedOrder` for large groups, and a window that may hold the whole dataset.

    The incomplete group has like costs too, or its steps would be most of what a small dataset
    waits for. And the sort is blurred, or every epoch would have the same steps.
    """

    kind = "cost-grouped"

    def __init__(self, costs: Indices, window: int, group: int) -> None:
        super().__init__(costs, window, group)
        self._slab = self.window

    def part(self, start: int, stop: int) -> "CostGroupedOrder":
        return CostGroupedOrder(self._between(start, stop), self.window, self.group)

    def _arrange(self, seed: int, epoch: int, slab: int) -> Indices:
        start = slab * self.window
        positions = np.arange(start, min(start + self.window, self.size), dtype=np.int64)
        rows = permute(positions, self.size, derive_key(seed, epoch, "shuffle", 0))
        rows = rows[np.argsort(self._lengths[rows], kind="stable")]
        blur = np.uint64(len(rows) // _BLUR + 1)
        strays = hash_counters(positions, derive_key(seed, epoch, "blur")) % blur
        rows = rows[np.argsort(positions + strays.astype(np.int64), kind="stable")]

        # The incomplete group comes last, so that the others start at multiples of their size.
        count, spare = divmod(len(rows), self.group)
        first = derive_key(seed, epoch, "spare") % (count + 1) * self.group
        before, rest, after = np.split(rows, [first, first + spare])
        groups = np.concatenate([before, after]).reshape(count, self.group)
        lots = hash_counters(positions[:: self.group][:count], derive_key(seed, epoch, "lots"))
        # Half of the groups run backwards, or the last rank would always get the dearest rows.
        backwards = lots % np.uint64(2) == 1
        groups[backwards] = groups[backwards, ::-1]
        rest = rest[::-1] if derive_key(seed, epoch, "turn") % 2 else rest
        return np.concatenate([groups[np.argsort(lots, kind="stable")].ravel(), rest])
