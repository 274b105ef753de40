"""One epoch of an order, in the form that dealing reads."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from seekloader.core.orders import Order

_FIRST_CHUNK, _LARGEST_CHUNK = 1024, 16384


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
        self.length = order.length
        self.ends = order.batch_ends(seed, epoch) if order.batched else np.empty(0, np.int64)
        self._chunk_positions = range(0)
        self._chunk: list[int] = []
        self._chunk_size = _FIRST_CHUNK

    def reach(self, position: int) -> int:
        return position if position < self.length else self.length

    def batch_ends(self, position: int, count: int) -> Sequence[int]:
        first = int(np.searchsorted(self.ends, position, side="right"))
        ends: list[int] = self.ends[first : first + count].tolist()
        return ends

    def take(self, positions: range) -> list[int]:
        count, held = len(positions), self._chunk_positions
        offset, misaligned = divmod(positions.start - held.start, held.step)
        if misaligned or positions.step != held.step or not 0 <= offset <= len(held) - count:
            ahead = range(positions.start, self.length, positions.step)
            self._chunk_positions = ahead[: max(count, self._chunk_size)]
            self._chunk = self.compute(self._chunk_positions)
            self._chunk_size = min(2 * self._chunk_size, _LARGEST_CHUNK)
            offset = 0
        return self._chunk[offset : offset + count]

    def compute(self, positions: range) -> list[int]:
        """Like `take`, but with nothing computed ahead or kept."""
        if not positions:
            return []
        # np.arange(start, stop, step) works its length out in floating point.
        array = positions.start + positions.step * np.arange(len(positions), dtype=np.int64)
        indices: list[int] = self.order.indices(self.seed, self.epoch, array).tolist()
        return indices
