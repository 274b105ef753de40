"""Drawing rows by weight."""

import numpy as np

from seekloader.errors import whole_number
from seekloader.orders.keys import Floats
from seekloader.orders.weighted import WeightedOrder
from seekloader.ranks.topology import TopologyLike
from seekloader.samplers.columns import Column, read_weights
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.sampling import OrderSampling


class WeightedRandomSampler(NativeSampler[int]):
    """Draws rows with chances in proportion to their weights, anew each epoch.

    Args:
        weights: One for each row, in any number. They are copied, and need not sum to 1.
        num_samples: The length of an epoch on all ranks together.
        replacement: If False, no row comes twice in an epoch, on any rank.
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
