"""The native counterparts of torch's plain samplers."""

from collections.abc import Sequence, Sized
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from seekloader.errors import whole_number
from seekloader.objects.sized import length_of
from seekloader.orders.order import NativeOrder, RandomOrder, SequentialOrder, SubsetOrder
from seekloader.ranks.topology import TopologyLike
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.sampling import OrderSampling


class SequentialSampler(NativeSampler[int]):
    """The rows in order."""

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
        return SequentialOrder(count_rows(self.data_source))


class RandomSampler(NativeSampler[int]):
    """A new shuffle each epoch, or uniform draws with `replacement`.

    `num_samples` is the length of an epoch on all ranks together. Without replacement, an epoch
    longer than the data goes through one whole shuffle after another.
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
        size = count_rows(self.data_source)
        if self._num_samples is None:
            return RandomOrder(size, size, self.replacement)
        length = whole_number("num_samples", self._num_samples, 1)
        if not size:
            raise ValueError(f"Cannot draw num_samples={length} from an empty data_source.")
        return RandomOrder(size, length, self.replacement)


class SubsetRandomSampler(NativeSampler[int]):
    """A new shuffle of the given indices each epoch.

    They are copied, and read again between epochs if `indices` was replaced or changed its length.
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


def count_rows(data_source: Sized) -> int:
    if not isinstance(data_source, Sized):
        raise TypeError(
            f"{type(data_source).__name__} has no __len__, so its rows cannot be counted. Give it "
            "one, or pass the loader a sampler of its keys."
        )
    return whole_number("len(data_source)", len(data_source))
