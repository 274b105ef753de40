"""A sampler that gives the ranks of a step packs of like attention cost."""

from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from seekloader.errors import whole_number
from seekloader.orders.costs import CostGroupedOrder
from seekloader.orders.dealing import MAX_RANKS
from seekloader.orders.keys import Indices
from seekloader.packing.packs import PackedDataset
from seekloader.ranks.topology import TopologyLike
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.sampling import OrderSampling


class BalancedPackSampler(NativeSampler[int]):
    """A shuffle of packs in which the ranks of a step get like attention costs.

    Packs have equally many tokens, but attention costs the sum of their pieces' squared lengths,
    and a step waits for its slowest rank. This is `LengthGroupedSampler`'s order over those costs.
    It does not depend on the ranks that it runs on, so a run may resume on others.

    Args:
        packs: A `PackedDataset`, or a `Subset` or `ConcatDataset` of them. No document is read.
        window: Packs sorted at a time, rounded down to whole groups.
        group: Packs of like cost that stay together when a window is shuffled. It is best a
            multiple of the global batch, or many times as large. A smaller one mixes long and
            short documents sooner.
        ranks: On this many ranks, each rank's dear packs alternate with its cheap ones, which
            evens out batches of several packs. The order suits any other number too.
        seed: The same on all ranks. By default the loader's, else one drawn from torch's generator.
        topology: The data-parallel ranks. By default the loader's, else the default process group.

    Raises:
        TypeError: If `packs` is any other dataset.
        ValueError: If it is empty.

    Example::

        >>> packs = seekloader.PackedDataset([[1] * size for size in (4, 2, 2, 4, 2, 2)], 4)
        >>> sampler = seekloader.BalancedPackSampler(packs, group=2)
        >>> loader = seekloader.DataLoader(packs, batch_size=2, sampler=sampler)
        >>> sorted(batch["cu_seq_lens_q"].tolist() for batch in loader)
        [[0, 2, 4, 6, 8], [0, 4, 8]]
    """

    def __init__(
        self,
        packs: Dataset[Any],
        window: int = 49152,
        group: int = 1536,  # whole steps of up to 512 packs, by powers of two or three times those
        *,
        ranks: int = 64,
        seed: int | None = None,
        topology: "TopologyLike | None" = None,
    ) -> None:
        window, group = whole_number("window", window, 1), whole_number("group", group, 1)
        ranks = whole_number("ranks", ranks, 1, MAX_RANKS)
        if not len(costs := _costs_of(packs)):
            raise ValueError("There are no packs to sample. Pack at least one document.")
        order = CostGroupedOrder(costs, window, group, ranks)
        super().__init__(OrderSampling(order), seed, topology)


def _costs_of(packs: Dataset[Any]) -> Indices:
    if isinstance(packs, PackedDataset):
        return packs.attention_costs()
    if isinstance(packs, Subset):
        return _costs_of(packs.dataset)[np.asarray(packs.indices, np.int64)]
    if isinstance(packs, ConcatDataset):
        return np.concatenate([_costs_of(part) for part in packs.datasets])
    raise TypeError(
        f"packs must be a PackedDataset, or a Subset or ConcatDataset of them, but got a "
        f"{type(packs).__name__}. For a wrapper, pass the PackedDataset inside it."
    )
