"""Shuffling data that is cheap to read in runs."""

from collections.abc import Sized

from seekloader.errors import whole_number
from seekloader.orders.order import BlockOrder
from seekloader.ranks.topology import TopologyLike
from seekloader.samplers.basic import count_rows
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.sampling import OrderSampling


class BlockShuffleSampler(NativeSampler[int]):
    """Shuffles the blocks of the data, and then the rows within a few blocks at a time.

    Args:
        data_source: The dataset.
        block_size: Rows in a block, such as a Parquet row group. The last block may be shorter.
        window: Blocks mixed at a time. A cache of this many never reads a block twice in an epoch.
    """

    def __init__(
        self,
        data_source: Sized,
        block_size: int,
        window: int = 8,
        *,
        seed: int | None = None,
        topology: "TopologyLike | None" = None,
    ) -> None:
        self.data_source = data_source
        self._block_size = whole_number("block_size", block_size, 1)
        self._window = whole_number("window", window, 1)
        super().__init__(OrderSampling(self._order(), self._order), seed, topology)

    @property
    def block_size(self) -> int:
        return self._block_size

    @property
    def window(self) -> int:
        return self._window

    def _order(self) -> BlockOrder:
        return BlockOrder(count_rows(self.data_source), self._block_size, self._window)
