"""Every native sampler, built over any number of rows, for the suites that hold for them all."""

import numpy as np
from torch.utils.data import ConcatDataset

import seekloader
from seekloader import DataLoader, Topology
from tests.support.data import Rows


def lengths_of(size):
    return np.arange(size) * 7919 % 23 + 1


def sources_of(*sizes):
    """A ConcatDataset whose every row is its own index."""
    ends = np.cumsum(sizes).tolist()
    return ConcatDataset([range(end - size, end) for size, end in zip(sizes, ends, strict=True)])


def _mixture(size, **arguments):
    sizes = (size // 4, size - size // 4 - size // 3, size // 3)
    weights = [weight * bool(rows) for weight, rows in zip((5, 3, 2), sizes, strict=True)]
    return seekloader.MixtureSampler(sources_of(*sizes), weights, **arguments)


def _balanced_packs(size, **arguments):
    """Each document is over half a pack, and so has one to itself."""
    documents = [[1] * (24 + length) for length in lengths_of(size)]
    return seekloader.BalancedPackSampler(
        seekloader.PackedDataset(documents, 48), 24, 4, **arguments
    )


NATIVES = {
    "sequential": lambda n, **k: seekloader.SequentialSampler(range(n), **k),
    "random": lambda n, **k: seekloader.RandomSampler(range(n), **k),
    "random-long": lambda n, **k: seekloader.RandomSampler(range(n), False, 2 * n + 1, **k),
    "random-replacement": lambda n, **k: seekloader.RandomSampler(range(n), True, **k),
    "subset": lambda n, **k: seekloader.SubsetRandomSampler(range(0, n, 2), **k),
    "weighted": lambda n, **k: seekloader.WeightedRandomSampler(lengths_of(n), n + 3, **k),
    "weighted-distinct": lambda n, **k: seekloader.WeightedRandomSampler(
        lengths_of(n), n, False, **k
    ),
    "mixture": _mixture,
    "blocks": lambda n, **k: seekloader.BlockShuffleSampler(range(n), 5, 3, **k),
    "length-grouped": lambda n, **k: seekloader.LengthGroupedSampler(lengths_of(n), 24, 4, **k),
    "token-budget": lambda n, **k: seekloader.TokenBudgetBatchSampler(lengths_of(n), 64, **k),
}
# The golden files of these suites lack this one. Its order is pinned beside the packs' tests.
ALL = NATIVES | {"balanced-packs": _balanced_packs}
EACH_ROW_ONCE = (
    *("sequential", "random", "weighted-distinct"),
    *("blocks", "length-grouped", "token-budget"),
)


def is_batched(sampler):
    return isinstance(sampler, seekloader.TokenBudgetBatchSampler)


def loader_around(sampler, size, batch_size=4, loader=DataLoader, **arguments):
    if is_batched(sampler):
        return loader(Rows(size), batch_sampler=sampler, **arguments)
    return loader(Rows(size), batch_size, sampler=sampler, **arguments)


def ranks_of(name, size, world_size, batch_size=4, **arguments):
    """One loader for each rank, all in this process."""
    return [
        loader_around(
            ALL[name](size), size, batch_size, topology=Topology(rank, world_size), **arguments
        )
        for rank in range(world_size)
    ]


def rows_of(sampler):
    """The rows of the sampler's next pass, whether it yields indices or batches."""
    return [row for item in sampler for row in (item if is_batched(sampler) else [item])]
