"""An order in which neighbours cost alike, so that no rank of a step waits for another."""

from typing import Any

import numpy as np

from seekloader.orders.keys import Indices, derive_key, hash_counters, permute
from seekloader.orders.lengths import LengthGroupedOrder

_BLUR = 80  # Rows may swap places if their costs differ by less than one part in this many.


class CostGroupedOrder(LengthGroupedOrder):
    """`LengthGroupedOrder` for large groups, and a window that may hold the whole dataset.

    With one row for each rank, no order beats steps that are cut from the sorted rows. This one
    keeps to those, also in the incomplete group and in a last step that is filled with the epoch's
    first rows. The sort is blurred, or every epoch would have the same steps.
    """

    kind = "cost-grouped"

    def __init__(self, costs: Indices, window: int, group: int, ranks: int) -> None:
        super().__init__(costs, window, group)
        self._slab, self.ranks = self.window, ranks

    def params(self) -> dict[str, Any]:
        return super().params() | {"ranks": self.ranks}

    def part(self, start: int, stop: int) -> "CostGroupedOrder":
        return CostGroupedOrder(self._between(start, stop), self.window, self.group, self.ranks)

    def _arrange(self, seed: int, epoch: int, slab: int) -> Indices:
        start = slab * self.window
        positions = np.arange(start, min(start + self.window, self.size), dtype=np.int64)
        rows = permute(positions, self.size, derive_key(seed, epoch, "shuffle", 0))
        costs = self._lengths[rows].astype(np.int64)
        blur = (costs // _BLUR + 1).astype(np.uint64)
        costs += (hash_counters(positions, derive_key(seed, epoch, "blur")) % blur).astype(np.int64)
        rows = rows[np.argsort(costs, kind="stable")]
        rows = rows[::-1] if derive_key(seed, epoch, "turn", slab) % 2 else rows

        # The incomplete group comes last, so that the others start at multiples of their size. The
        # group that follows it in cost comes first, since its rows fill the epoch's last step.
        size = self.group
        while size > len(rows):  # There must be such a group. Halves suit the same global batches.
            size //= 2
        count, spare = divmod(len(rows), size)
        first = derive_key(seed, epoch, "spare", slab) % count * size
        rest, others = np.split(np.roll(rows, -first), [spare])
        groups = others.reshape(count, size)
        lots = hash_counters(positions[::size][:count], derive_key(seed, epoch, "lots"))
        lots[0] = 0
        # Half of the groups run backwards, or the last rank would always get the dearest rows.
        backwards = lots % np.uint64(2) == 1
        groups[backwards] = groups[backwards, ::-1]
        groups = groups[np.argsort(lots, kind="stable")][:, self._folded(size)]
        return np.concatenate([groups.ravel(), rest[self._folded(spare)]])

    def _folded(self, size: int) -> Indices:
        """With every other run of `ranks` places reversed: a rank's dear row, then a cheap one."""
        places = np.arange(size, dtype=np.int64)
        runs = places[: size - size % self.ranks].reshape(-1, self.ranks)
        runs[1::2] = runs[1::2, ::-1]
        return places
