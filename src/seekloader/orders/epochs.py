"""One epoch of an order, in the form that dealing reads."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from seekloader.orders.order import Order

_LARGEST_CHUNK = 16384
_LONGEST_SPAN = 2**17  # of a chunk's positions, where the cost goes by that and not by their number
_NEAR = 1024  # Computing this many indices in vain costs about as much as one more call.


class Epoch(Protocol):
    """A sequence of samples whose end may be unknown until it is reached."""

    @property
    def length(self) -> int | None:
        """The number of samples, if any of them can be looked up at any time."""

    def reach(self, position: int) -> int:
        """Return `position`, or the epoch's length if that is less."""

    def batch_ends(self, position: int, count: int) -> Sequence[int]:
        """Where the next `count` of the order's own batches end, or as many as are left."""

    def take(self, positions: range) -> list[Any]:
        """The samples at `positions`, all of which have been reached."""


class PureEpoch:
    """An epoch of an `Order`. It computes indices a chunk at a time, for this rank alone."""

    def __init__(self, order: Order, seed: int, epoch: int) -> None:
        self.order, self.seed, self.epoch = order, seed, epoch
        self.length = order.length_of(epoch)
        self.ends = order.batch_ends(seed, epoch) if order.batched else np.empty(0, np.int64)
        self._chunk: tuple[range, list[int]] = range(0), []  # one value, in case of Ctrl-C

    def reach(self, position: int) -> int:
        return position if position < self.length else self.length

    def batch_ends(self, position: int, count: int) -> Sequence[int]:
        first = int(np.searchsorted(self.ends, position, side="right"))
        ends: list[int] = self.ends[first : first + count].tolist()
        return ends

    def take(self, positions: range) -> list[int]:
        count, (held, indices) = len(positions), self._chunk
        offset, misaligned = divmod(positions.start - held.start, held.step)
        if misaligned or positions.step != held.step or not 0 <= offset <= len(held) - count:
            # Chunks grow only while each leads on to the next, so a first batch costs its own rows.
            size = min(4 * len(held), _LARGEST_CHUNK) if 0 <= offset <= len(held) + _NEAR else 0
            if self.order.windowed:
                size = min(size, _LONGEST_SPAN // positions.step)
            ahead = range(positions.start, self.length, positions.step)
            held, offset = ahead[: max(count, size)], 0
            self._chunk = held, (indices := self.compute(held))
        return indices[offset : offset + count]

    def compute(self, positions: range) -> list[int]:
        """Like `take`, but with nothing computed ahead or kept."""
        if not positions:
            return []
        # np.arange(start, stop, step) works its length out in floating point.
        array = positions.start + positions.step * np.arange(len(positions), dtype=np.int64)
        indices: list[int] = self.order.indices(self.seed, self.epoch, array).tolist()
        return indices
