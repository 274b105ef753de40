"""Mixing several datasets in exact ratios."""

from typing import Any

from torch.utils.data import ConcatDataset

from seekloader.errors import whole_number
from seekloader.orders.mixture import MixtureOrder, Shares, as_shares
from seekloader.ranks.topology import TopologyLike
from seekloader.samplers.columns import Column, read_weights
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.reweighting import MixtureTraversal
from seekloader.samplers.sampling import OrderSampling
from seekloader.samplers.scope import SCOPE
from seekloader.state.history import Place


class MixtureSampler(NativeSampler[int]):
    """Interleaves the sources of a `ConcatDataset`, each always within 2 samples of its share.

    Each source goes through one shuffled pass after another, regardless of where epochs end. After
    an epoch that is left early, the sources go on from where they were left.

    Args:
        concat_dataset: The sources. Their lengths are read once, here.
        weights: One for each source: its share of the samples, whatever its length. They need not
            sum to 1. If they differ from those that a loaded state's run was built with, they are
            set at the restored place.
        num_samples: The length of an epoch on all ranks together. By default, the dataset's.
        seed: The same on all ranks. By default the loader's, else one drawn from torch's generator.
        topology: The data-parallel ranks. By default the loader's, else the default process group.

    Raises:
        ValueError: If the weights do not match the sources, or an empty source has weight.

    Example::

        >>> sources = torch.utils.data.ConcatDataset([["web"] * 900, ["code"] * 100])
        >>> sampler = seekloader.MixtureSampler(sources, [3, 1], num_samples=40)
        >>> [sources[index] for index in sampler].count("code")
        10
    """

    _traversal: MixtureTraversal
    _traversal_type = MixtureTraversal

    def __init__(
        self,
        concat_dataset: ConcatDataset[Any],
        weights: Column,
        num_samples: int | None = None,
        *,
        seed: int | None = None,
        topology: "TopologyLike | None" = None,
    ) -> None:
        if not isinstance(concat_dataset, ConcatDataset):
            raise TypeError(
                f"concat_dataset must be a torch.utils.data.ConcatDataset, but got a "
                f"{type(concat_dataset).__name__}. Build ConcatDataset([first, second]), and give "
                "it to both the sampler and the loader."
            )
        self.concat_dataset = concat_dataset
        ends = [int(end) for end in concat_dataset.cumulative_sizes]
        self._sizes = [end - start for start, end in zip([0, *ends[:-1]], ends, strict=True)]
        shares = self._read_shares(weights)
        length = whole_number("num_samples", ends[-1] if num_samples is None else num_samples, 1)
        super().__init__(OrderSampling(MixtureOrder(self._sizes, length, shares)), seed, topology)
        self._wrapped = False

    @property
    def weights(self) -> Shares:
        """The sources' shares of the next batch. They sum to 1."""
        self._settled()
        return self._traversal.shares()

    @property
    def consumed(self) -> list[int]:
        """Samples of each source that lie before the cursor, over all epochs and ranks."""
        self._need_cursor("consumed")
        return self._traversal.counts()

    def set_weights(self, weights: Column) -> None:
        """Mix in these weights from the next batch on. Call it on all ranks, at the same step.

        Args:
            weights: One for each source. A state holds them, so a resume need not set them again.

        Raises:
            RuntimeError: If the next batch is out of this sampler's hands, because a loader has
                pulled its indices ahead or runs another sampler around it.

        Example::

            >>> sources = torch.utils.data.ConcatDataset([["web"] * 9, ["code"] * 9])
            >>> sampler = seekloader.MixtureSampler(sources, [1, 0], num_samples=4)
            >>> for batch in seekloader.DataLoader(sources, 2, sampler=sampler):
            ...     print(batch)
            ...     sampler.set_weights([0, 1])
            ['web', 'web']
            ['code', 'code']
        """
        shares = self._read_shares(weights)
        self._need_cursor("set_weights()")
        if shares != self._traversal.shares():
            self._refuse_if_pulled_ahead("The next batches would still come in the old weights")
        self._traversal.set_weights(shares)

    def _sampling_at(self, place: Place) -> OrderSampling:
        if SCOPE.get() is None:
            return OrderSampling(self._traversal.order_at(place))
        self._wrapped = True
        return self._sampling

    def _need_cursor(self, what: str) -> None:
        if self._wrapped:
            raise RuntimeError(
                f"{what} needs to know which samples have been trained on, but this MixtureSampler "
                "is wrapped in another sampler, which may hold them back or reorder them. Give it "
                "to the loader itself, as sampler=."
            )
        self._settled()

    def _read_shares(self, weights: Column) -> Shares:
        values = read_weights(weights).tolist()
        if len(values) != len(self._sizes):
            raise ValueError(
                f"weights has {len(values)} entries, but the dataset has {len(self._sizes)} "
                "sources. Pass one weight for each source."
            )
        for source, (weight, size) in enumerate(zip(values, self._sizes, strict=True)):
            if weight and not size:
                raise ValueError(
                    f"weights[{source}] is {weight}, but source {source} is empty. Give it a "
                    "weight of 0, or leave it out."
                )
        return as_shares(values)
