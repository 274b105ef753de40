"""Batching rows of similar length."""

from seekloader.errors import whole_number
from seekloader.orders.lengths import LengthGroupedOrder, TokenBudgetOrder
from seekloader.ranks.topology import TopologyLike
from seekloader.samplers.columns import Column, read_lengths
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.sampling import OrderSampling


class LengthGroupedSampler(NativeSampler[int]):
    """A shuffle in which neighbours have similar lengths, for a fixed batch size.

    Args:
        lengths: One for each row. They are copied.
        window: Rows sorted at a time, rounded down to whole groups. Padding falls as it grows;
            128 global batches is a good size.
        group: Rows of a sorted window that stay together when it is shuffled. It is best a
            multiple of the global batch, which is the batch size times the number of ranks.
        seed: The same on all ranks. By default the loader's, else one drawn from torch's generator.
        topology: The data-parallel ranks. By default the loader's, else the default process group.

    Raises:
        ValueError: If a length is negative or not whole, or all are zero.

    Example::

        >>> lengths = [90, 5, 91, 6]
        >>> sampler = seekloader.LengthGroupedSampler(lengths, group=2)
        >>> loader = seekloader.DataLoader(lengths, 2, sampler=sampler, collate_fn=sorted)
        >>> sorted(loader)
        [[5, 6], [90, 91]]
    """

    def __init__(
        self,
        lengths: Column,
        window: int = 4096,
        group: int = 256,
        *,
        seed: int | None = None,
        topology: "TopologyLike | None" = None,
    ) -> None:
        window, group = whole_number("window", window, 1), whole_number("group", group, 1)
        self._order = LengthGroupedOrder(read_lengths(lengths), window, group)
        super().__init__(OrderSampling(self._order), seed, topology)

    @property
    def window(self) -> int:
        return self._order.window

    @property
    def group(self) -> int:
        return self._order.group


class TokenBudgetBatchSampler(NativeSampler[list[int]]):
    """Batches of similar rows, as many as fit in a budget. Pass it as `batch_sampler=`.

    Every epoch has the same number of batches, with other neighbours and in a new order. They do
    not depend on the number of ranks, which take them in turn.

    Args:
        lengths: One for each row. They are copied.
        max_tokens: The limit on one rank's batch: its rows times its longest row.
        seed: The same on all ranks. By default the loader's, else one drawn from torch's generator.
        topology: The data-parallel ranks. By default the loader's, else the default process group.

    Raises:
        ValueError: If a row is longer than `max_tokens`.

    Example::

        >>> lengths = [10, 30, 10, 10]
        >>> sampler = seekloader.TokenBudgetBatchSampler(lengths, max_tokens=30)
        >>> sorted(seekloader.DataLoader(lengths, batch_sampler=sampler, collate_fn=list))
        [[10, 10, 10], [30]]
    """

    batch_size = None

    def __init__(
        self,
        lengths: Column,
        max_tokens: int,
        *,
        seed: int | None = None,
        topology: "TopologyLike | None" = None,
    ) -> None:
        budget, array = whole_number("max_tokens", max_tokens, 1), read_lengths(lengths)
        if (over := array > budget).any():
            row = int(over.argmax())
            raise ValueError(
                f"Row {row} has length {array[row]}, which is over max_tokens={budget}. Truncate "
                f"or filter out the {over.sum()} row(s) that do not fit, or raise max_tokens to "
                f"{array.max()}."
            )
        self._order = TokenBudgetOrder(array, budget)
        super().__init__(OrderSampling(self._order), seed, topology)

    @property
    def max_tokens(self) -> int:
        return self._order.max_tokens
