"""Torch's own samplers whose order is a pure function, and so needs no replay."""

import json
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from seekloader.core.keys import MAX_SEED, MIN_SEED, Indices
from seekloader.core.orders import Order, SequentialOrder
from seekloader.core.state import State, damaged
from seekloader.samplers.binding import warn_of_seed
from seekloader.samplers.sampling import OrderSampling


class TorchShuffleOrder(Order):
    """The order that torch's DistributedSampler deals from. The loader's seed plays no part."""

    kind = "torch-distributed"
    mixes = True

    def __init__(self, size: int, seed: int) -> None:
        super().__init__(size)
        self.seed = seed
        self._table: tuple[int, Indices] | None = None

    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        if (table := self._table) is None or table[0] != epoch:
            generator = torch.Generator().manual_seed(self.seed + epoch)
            rows = torch.randperm(self.size, generator=generator, device="cpu")
            table = self._table = epoch, rows.numpy()
        return table[1][positions]

    def part(self, start: int, stop: int) -> Order:
        return TorchShuffleOrder(stop - start, self.seed)

    def extra(self) -> Any:
        return {"seed": self.seed}

    def restored(self, extra: Any, epoch: int, position: int) -> Order:
        seed = extra.get("seed") if isinstance(extra, dict) else None
        if type(seed) is not int or not MIN_SEED <= seed <= MAX_SEED:
            raise damaged(f"the DistributedSampler's seed is {json.dumps(seed)[:40]}")
        if seed == self.seed:
            return self
        warn_of_seed(seed, self.seed)
        return TorchShuffleOrder(self.size, seed)


class DistributedSampling(OrderSampling):
    """The whole order behind a DistributedSampler, so that it can be dealt to other ranks."""

    resume = "exact"

    def __init__(self, sampler: DistributedSampler[Any]) -> None:
        self._sampler = sampler
        super().__init__(self._order(), self._order)

    def restore(self, state: State, saved: Any, own: bool) -> None:
        super().restore(state, saved, own)
        if isinstance(self.order, TorchShuffleOrder):
            self._sampler.seed = self.order.seed

    def _order(self) -> Order:
        sampler = self._sampler
        size = len(sampler.dataset)  # type: ignore[arg-type]
        return TorchShuffleOrder(size, sampler.seed) if sampler.shuffle else SequentialOrder(size)


def is_stock_distributed(sampler: Any) -> bool:
    kind = type(sampler)
    return kind is DistributedSampler or (
        kind.__name__ == "StatefulDistributedSampler" and kind.__module__.startswith("torchdata.")
    )
