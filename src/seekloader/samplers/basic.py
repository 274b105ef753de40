"""The native counterparts of torch's samplers, and a shuffle for data that is read in blocks."""

from collections.abc import Sequence, Sized
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from seekloader.errors import whole_number
from seekloader.objects.recognise import length_of
from seekloader.orders.keys import Floats
from seekloader.orders.order import (
    BlockOrder,
    NativeOrder,
    RandomOrder,
    SequentialOrder,
    SubsetOrder,
)
from seekloader.orders.weighted import WeightedOrder
from seekloader.ranks.topology import TopologyLike
from seekloader.samplers.columns import Column, read_weights
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.sampling import OrderSampling


class SequentialSampler(NativeSampler[int]):
    """The rows in order, which the ranks take in turn.

    Args:
        data_source: The dataset. A change in its length is followed between epochs.
        seed: The same on all ranks. By default the loader's, else one drawn from torch's generator.
        topology: The data-parallel ranks. By default the loader's, else the default process group.

    Example::

        >>> list(seekloader.SequentialSampler(range(6), topology=seekloader.Topology(1, 2)))
        [1, 3, 5]
    """

    shuffle = False

    def __init__(
        self,
        data_source: Sized,
        *,
        seed: int | None = None,
        topology: "TopologyLike | None" = None,
    ) -> None:
        self.data_source = data_source
        order: NativeOrder = SequentialOrder(0)
        with suppress(Exception):  # As in torch, a length is needed only once rows are counted.
            order = self._order()
        super().__init__(OrderSampling(order, self._order), seed, topology)

    def _order(self) -> NativeOrder:
        return SequentialOrder(_count_rows(self.data_source))


class RandomSampler(NativeSampler[int]):
    """A new shuffle each epoch, split over the ranks.

    Args:
        data_source: The dataset. A change in its length is followed between epochs.
        replacement: If True, each sample is a uniform draw.
        num_samples: The length of an epoch on all ranks together. Without replacement, an epoch
            longer than the data goes through one whole shuffle after another.
        seed: The same on all ranks. By default the loader's, else one drawn from torch's generator.
        topology: The data-parallel ranks. By default the loader's, else the default process group.

    Raises:
        ValueError: If `num_samples` are to be drawn from no rows.

    Example::

        >>> sampler = seekloader.RandomSampler(range(100), seed=0)
        >>> first, second = list(sampler), list(sampler)
        >>> first != second and sorted(first) == sorted(second)
        True
    """

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        *,
        seed: int | None = None,
        topology: "TopologyLike | None" = None,
    ) -> None:
        if not isinstance(replacement, bool):
            raise TypeError(f"replacement must be True or False, but got {replacement!r}.")
        self.data_source, self.replacement = data_source, replacement
        self._num_samples = num_samples
        size = length_of(data_source)
        is_ready = size or (size == 0 and num_samples) or not isinstance(data_source, Sized)
        if num_samples is not None:
            whole_number("num_samples", num_samples, 1)
        # A dataset may have no length until it has been set up.
        order = self._order() if is_ready else RandomOrder(0, 0, replacement)
        super().__init__(OrderSampling(order, self._order), seed, topology)

    def _order(self) -> NativeOrder:
        size = _count_rows(self.data_source)
        if self._num_samples is None:
            return RandomOrder(size, size, self.replacement)
        length = whole_number("num_samples", self._num_samples, 1)
        if not size:
            raise ValueError(f"Cannot draw num_samples={length} from an empty data_source.")
        return RandomOrder(size, length, self.replacement)


class SubsetRandomSampler(NativeSampler[int]):
    """A new shuffle of the given indices each epoch, split over the ranks.

    Args:
        indices: They are copied, and read again between epochs if the attribute `indices` was
            replaced or has changed its length.
        seed: The same on all ranks. By default the loader's, else one drawn from torch's generator.
        topology: The data-parallel ranks. By default the loader's, else the default process group.

    Raises:
        TypeError: If `indices` is not a flat sequence of integers.

    Example::

        >>> sorted(seekloader.SubsetRandomSampler([8, 2, 5]))
        [2, 5, 8]
    """

    def __init__(
        self,
        indices: Sequence[int] | NDArray[Any] | torch.Tensor,
        *,
        seed: int | None = None,
        topology: "TopologyLike | None" = None,
    ) -> None:
        self.indices = indices
        super().__init__(_SubsetSampling(self), seed, topology)


class _SubsetSampling(OrderSampling):
    def __init__(self, sampler: SubsetRandomSampler) -> None:
        self._sampler = sampler
        super().__init__(self._read())

    def refresh(self) -> bool:
        if self._sampler.indices is self._indices and len(self._indices) == self.order.size:
            return False
        order = self._read()
        if order.params() == self.order.params():
            return False
        self.order = order
        return True

    def _read(self) -> NativeOrder:
        indices = self._sampler.indices
        array = np.array(indices.tolist() if isinstance(indices, torch.Tensor) else indices)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(
                "indices must be a flat sequence of integers, but got values of type "
                f"{array.dtype} in shape {array.shape}. For a mask, pass its nonzero positions."
            )
        self._indices = indices
        return SubsetOrder(array.astype(np.int64))


class WeightedRandomSampler(NativeSampler[int]):
    """Draws rows with chances in proportion to their weights, anew each epoch.

    Args:
        weights: One for each row, in any number. They are copied, and need not sum to 1.
        num_samples: The length of an epoch on all ranks together.
        replacement: If False, no row comes twice in an epoch, on any rank.
        seed: The same on all ranks. By default the loader's, else one drawn from torch's generator.
        topology: The data-parallel ranks. By default the loader's, else the default process group.

    Raises:
        ValueError: If a weight is negative or not finite, or too few are positive.

    Example::

        >>> sorted(seekloader.WeightedRandomSampler([0, 3, 0, 1], 2, replacement=False))
        [1, 3]
    """

    def __init__(
        self,
        weights: Column,
        num_samples: int,
        replacement: bool = True,
        *,
        seed: int | None = None,
        topology: "TopologyLike | None" = None,
    ) -> None:
        if not isinstance(replacement, bool):
            raise TypeError(f"replacement must be True or False, but got {replacement!r}.")
        length = whole_number("num_samples", num_samples, 1)
        array = read_weights(weights)
        if not replacement and length > (available := np.count_nonzero(array)):
            raise ValueError(
                f"Cannot draw num_samples={length} without replacement: only {available} of the "
                f"{len(array)} weights are positive. Draw fewer, or pass replacement=True."
            )
        self._order = WeightedOrder(array, length, replacement)
        super().__init__(OrderSampling(self._order), seed, topology)

    @property
    def replacement(self) -> bool:
        return self._order.replacement

    @property
    def weights(self) -> Floats:
        """The weights, as a read-only array."""
        view = self._order.weights.view()
        view.flags.writeable = False  # Copying a sampler does not keep this flag.
        return view

    @weights.setter
    def weights(self, weights: Column) -> None:
        raise AttributeError(
            "The weights are part of the order that a state names, so they cannot be changed. "
            "Build a new sampler and loader, and call set_epoch on it; or use MixtureSampler, "
            "which has set_weights."
        )


class BlockShuffleSampler(NativeSampler[int]):
    """Shuffles the blocks of the data, and then the rows within a few blocks at a time.

    Args:
        data_source: The dataset.
        block_size: Rows in a block, such as a Parquet row group. The last block may be shorter.
        window: Blocks mixed at a time. A cache of this many never reads a block twice in an epoch.
        seed: The same on all ranks. By default the loader's, else one drawn from torch's generator.
        topology: The data-parallel ranks. By default the loader's, else the default process group.

    Example::

        >>> rows = list(seekloader.BlockShuffleSampler(range(1000), block_size=10, window=2))
        >>> len({row // 10 for row in rows[:20]})
        2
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
        return BlockOrder(_count_rows(self.data_source), self._block_size, self._window)


def _count_rows(data_source: Sized) -> int:
    if not isinstance(data_source, Sized):
        raise TypeError(
            f"{type(data_source).__name__} has no __len__, so its rows cannot be counted. Give it "
            "one, or pass the loader a sampler of its keys."
        )
    return whole_number("len(data_source)", len(data_source))
