"""A shuffle that keeps to a few runs of neighbouring rows at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from seekloader.orders.keys import Indices, derive_key
from seekloader.orders.order import Order, grouped
from seekloader.orders.permutation import permute, unpermute


class _Line(NamedTuple):
    """An epoch's shuffled blocks, in a line of equal slots.

    The data's last block may be short. That leaves a gap in the line, which moves the start of
    every later window.
    """

    block: int
    blocks: int
    span: int
    """The places in a window."""
    last_slot: int
    gap: int
    key: int
    """Shuffles all blocks but the last."""

    def with_gap(self, positions: Indices) -> Indices:
        return positions + self.gap * (positions >= (self.last_slot + 1) * self.block - self.gap)

    def without_gap(self, places: Indices) -> Indices:
        return places - self.gap * (places >= (self.last_slot + 1) * self.block)

    def places(self, rows: Indices) -> Indices:
        """Where the rows stand before the windows are shuffled."""
        numbers, offsets = np.divmod(rows, self.block)
        slots, others = np.full_like(rows, self.last_slot), numbers != self.blocks - 1
        found = unpermute(numbers[others], self.blocks - 1, self.key)
        slots[others] = found + (found >= self.last_slot)
        places: Indices = slots * self.block + offsets
        return places


class BlockOrder(Order):
    """Shuffle the blocks, take `window` of them at a time, and shuffle the rows of those."""

    kind = "blocks"
    windowed = True

    def __init__(self, size: int, block_size: int, window: int) -> None:
        super().__init__(size)
        self.block_size, self.window = block_size, window

    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        if not positions.size:
            return positions
        line = self._line(seed, epoch)
        mixed = self._in_windows(permute, positions, line, seed, epoch)
        slots, rows = np.divmod(line.with_gap(mixed), line.block)
        found, others = np.full_like(slots, line.blocks - 1), slots != line.last_slot
        found[others] = permute(
            (slots - (slots > line.last_slot))[others], line.blocks - 1, line.key
        )
        indices: Indices = found * line.block + rows
        return indices

    def positions_of(self, seed: int, epoch: int, rows: Indices) -> Indices:
        line = self._line(seed, epoch)
        return self._in_windows(unpermute, line.without_gap(line.places(rows)), line, seed, epoch)

    def windows_of(self, seed: int, epoch: int, rows: Indices) -> tuple[Indices, Indices]:
        line = self._line(seed, epoch)
        return line.without_gap(line.places(rows) // line.span * line.span), rows

    def part(self, start: int, stop: int) -> Order:
        return BlockOrder(stop - start, self.block_size, self.window)

    def params(self) -> dict[str, Any]:
        return {"block_size": self.block_size, "window": self.window}

    def _line(self, seed: int, epoch: int) -> _Line:
        block = min(self.block_size, self.size)
        blocks = -(-self.size // block)
        last_slot = derive_key(seed, epoch, "last block") % blocks
        span, gap = min(self.window, blocks) * block, blocks * block - self.size
        return _Line(block, blocks, span, last_slot, gap, derive_key(seed, epoch, "blocks"))

    def _in_windows(
        self,
        shuffle: Callable[[Indices, int, int], Indices],
        positions: Indices,
        line: _Line,
        seed: int,
        epoch: int,
    ) -> Indices:
        mixed = np.empty_like(positions)
        for number, members in grouped(line.with_gap(positions) // line.span):
            edges = line.without_gap(np.array([number, number + 1]) * line.span)
            start, stop = np.minimum(edges, self.size).tolist()
            key = derive_key(seed, epoch, "window", number)
            mixed[members] = start + shuffle(positions[members] - start, stop - start, key)
        return mixed
