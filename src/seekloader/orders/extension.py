"""The extension point for a new order. samplers/of_order.py checks one, and makes it a sampler."""

from abc import ABC, abstractmethod
from functools import cached_property
from types import MemberDescriptorType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from seekloader.errors import whole_number
from seekloader.orders.keys import Indices, derive_key, permute


class Order(ABC):
    """Which row stands at each position of an epoch. Subclass it to add a sampler.

    Write `indices`, and pass an instance as a `DataLoader`'s `sampler`. The loader then splits it
    over the ranks, resumes it on any layout, and supports `exclude` and `indices_at`. Rows may
    repeat or be left out. The loader works with a copy, so the order cannot be changed afterwards.

    Args:
        size: The rows of the dataset.
        length: The samples of an epoch, on all ranks together. By default `size`.

    Example::

        >>> class Backwards(seekloader.Order):
        ...     def indices(self, seed, epoch, positions):
        ...         return self.size - 1 - positions
        >>> list(seekloader.DataLoader(range(4), batch_size=2, sampler=Backwards(4)))
        [tensor([3, 2]), tensor([1, 0])]
    """

    size: int
    length: int

    def __init__(self, size: int, length: int | None = None) -> None:
        self.size = whole_number("size", size)
        self.length = self.size if length is None else whole_number("length", length)

    @abstractmethod
    def indices(self, seed: int, epoch: int, positions: Indices) -> ArrayLike:
        """The dataset index at each of `positions`.

        Each must depend only on the seed, the epoch, its own position and the order's settings: not
        on the other positions, earlier calls or a global generator. The loader refuses an order
        for which it finds that this does not hold.

        Args:
            seed: The run's seed, of up to 64 bits.
            epoch: Counted from 0.
            positions: A NumPy vector of any numbers in `range(self.length)`, in any order.

        Returns:
            An array, tensor or list of as many integers, each in `range(self.size)`.
        """

    def params(self) -> dict[str, Any]:
        """The settings, by name, that must be the same for a saved state to load.

        Override it if an attribute has no say in the order and may differ between runs or ranks.

        Returns:
            By default all attributes of the instance and its class. The loader passes over those
            that `indices` itself changes, such as caches.
        """
        found = {}
        for kind in reversed([kind for kind in type(self).__mro__ if kind not in Order.__mro__]):
            for name, value in vars(kind).items():
                if isinstance(value, MemberDescriptorType) or not hasattr(value, "__get__"):
                    found[name] = getattr(self, name, None)
        return {
            name: value
            for name, value in (found | vars(self)).items()
            if not name.startswith(("__", "_abc_"))
            and not isinstance(getattr(type(self), name, None), cached_property)
        }

    @staticmethod
    def permute(positions: ArrayLike, size: int, *key: int | str) -> Indices:
        """Look `positions` up in a shuffle of `range(size)`, which takes no table.

        Args:
            positions: Integers in `range(size)`, in any shape.
            size: Up to 2**62.
            *key: Integers and strings that choose the shuffle, such as the seed and the epoch. It
                is the same for them on every machine and in every release.

        Returns:
            The shuffle's values there, in the same shape.

        Raises:
            TypeError: If a position is no integer, or a part of the key no integer or string.
            ValueError: If a position is outside `range(size)`.

        Example::

            >>> sorted(seekloader.Order.permute([0, 1, 2], 3, "seed", 7).tolist())
            [0, 1, 2]
        """
        size, asked = whole_number("size", size), np.asarray(positions)
        if asked.size and asked.dtype.kind not in "iu":
            raise TypeError(f"positions must be integers, but are of type {asked.dtype}.")
        if (outside := asked[(asked < 0) | (asked >= size)]).size:
            raise ValueError(f"Position {outside[0]} is outside a shuffle of size {size}.")
        if odd := [part for part in key if not isinstance(part, int | np.integer | str)]:
            raise TypeError(f"A key is made of integers and strings, but got {odd[0]!r}.")
        flat = asked.astype(np.int64).ravel()
        return permute(flat, size, derive_key("order", *key)).reshape(asked.shape)
