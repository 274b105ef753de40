"""A shuffle that keeps to a few runs of neighbouring rows at a time."""

from typing import Any

import numpy as np

from seekloader.core.keys import Indices, derive_key
from seekloader.core.orders import Order, grouped
from seekloader.core.permutation import permute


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
        block = min(self.block_size, self.size)
        blocks = -(-self.size // block)
        span = min(self.window, blocks) * block

        # The shuffled blocks stand in a line of equal slots. The data's last block may be short,
        # which leaves a gap in the line, and moves the start of every later window.
        last_slot = derive_key(seed, epoch, "last block") % blocks
        gap = blocks * block - self.size
        gap_start = (last_slot + 1) * block - gap
        windows = (positions + gap * (positions >= gap_start)) // span

        mixed = np.empty_like(positions)
        for number, members in grouped(windows):
            start, stop = (
                min(edge - gap * (edge > gap_start), self.size)
                for edge in (number * span, (number + 1) * span)
            )
            key = derive_key(seed, epoch, "window", number)
            mixed[members] = start + permute(positions[members] - start, stop - start, key)

        slots, rows = np.divmod(mixed + gap * (mixed >= gap_start), block)
        found, others = np.full_like(slots, blocks - 1), slots != last_slot
        found[others] = permute(
            (slots - (slots > last_slot))[others], blocks - 1, derive_key(seed, epoch, "blocks")
        )
        indices: Indices = found * block + rows
        return indices

    def params(self) -> dict[str, Any]:
        return {"block_size": self.block_size, "window": self.window}
