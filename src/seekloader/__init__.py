"""A PyTorch DataLoader that keeps its place, splits the data once and tells the truth."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from seekloader.errors import DataWarning, StateError
    from seekloader.loader.data_loader import DataLoader
    from seekloader.loader.driver import Driver
    from seekloader.loader.gathered_state import GatheredState
    from seekloader.orders.extension import Order
    from seekloader.packing.balance import BalancedPackSampler
    from seekloader.packing.batches import collate_packs
    from seekloader.packing.packs import PackedDataset, pack
    from seekloader.ranks.topology import Topology
    from seekloader.samplers.basic import (
        BlockShuffleSampler,
        RandomSampler,
        SequentialSampler,
        SubsetRandomSampler,
        WeightedRandomSampler,
    )
    from seekloader.samplers.lengths import LengthGroupedSampler, TokenBudgetBatchSampler
    from seekloader.samplers.mixture import MixtureSampler
    from seekloader.sharded.stream import ShardedStream
    from seekloader.tools.audit.check import check_loader
    from seekloader.tools.audit.describe import describe

__all__ = [
    "BalancedPackSampler",
    "BlockShuffleSampler",
    "DataLoader",
    "DataWarning",
    "Driver",
    "GatheredState",
    "LengthGroupedSampler",
    "MixtureSampler",
    "Order",
    "PackedDataset",
    "RandomSampler",
    "SequentialSampler",
    "ShardedStream",
    "StateError",
    "SubsetRandomSampler",
    "TokenBudgetBatchSampler",
    "Topology",
    "WeightedRandomSampler",
    "check_loader",
    "collate_packs",
    "describe",
    "pack",
]

# Names are imported on first use, so that the command line starts without torch.
_HOMES = {
    "BalancedPackSampler": "packing.balance",
    "BlockShuffleSampler": "samplers.basic",
    "DataLoader": "loader.data_loader",
    "DataWarning": "errors",
    "Driver": "loader.driver",
    "GatheredState": "loader.gathered_state",
    "LengthGroupedSampler": "samplers.lengths",
    "MixtureSampler": "samplers.mixture",
    "Order": "orders.extension",
    "PackedDataset": "packing.packs",
    "RandomSampler": "samplers.basic",
    "SequentialSampler": "samplers.basic",
    "ShardedStream": "sharded.stream",
    "StateError": "errors",
    "SubsetRandomSampler": "samplers.basic",
    "TokenBudgetBatchSampler": "samplers.lengths",
    "Topology": "ranks.topology",
    "WeightedRandomSampler": "samplers.basic",
    "check_loader": "tools.audit.check",
    "collate_packs": "packing.batches",
    "describe": "tools.audit.describe",
    "pack": "packing.packs",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'seekloader' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"seekloader.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
