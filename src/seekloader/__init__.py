"""A PyTorch DataLoader that keeps its place, splits the data once and tells the truth."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from seekloader.audit.check import check_loader
    from seekloader.audit.describe import describe
    from seekloader.core.errors import DataWarning, StateError
    from seekloader.data.packing import PackedDataset, pack
    from seekloader.data.sharded import ShardedStream
    from seekloader.loading.loader import DataLoader
    from seekloader.samplers.basic import RandomSampler, SequentialSampler, SubsetRandomSampler
    from seekloader.samplers.blocks import BlockShuffleSampler
    from seekloader.samplers.lengths import LengthGroupedSampler, TokenBudgetBatchSampler
    from seekloader.samplers.mixture import MixtureSampler
    from seekloader.samplers.weighted import WeightedRandomSampler
    from seekloader.topology import Topology

__all__ = [
    "BlockShuffleSampler",
    "DataLoader",
    "DataWarning",
    "LengthGroupedSampler",
    "MixtureSampler",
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
    "describe",
    "pack",
]

# Names are imported on first use, so that the command line starts without torch.
_HOMES = {
    "BlockShuffleSampler": "samplers.blocks",
    "DataLoader": "loading.loader",
    "DataWarning": "core.errors",
    "LengthGroupedSampler": "samplers.lengths",
    "MixtureSampler": "samplers.mixture",
    "PackedDataset": "data.packing",
    "RandomSampler": "samplers.basic",
    "SequentialSampler": "samplers.basic",
    "ShardedStream": "data.sharded",
    "StateError": "core.errors",
    "SubsetRandomSampler": "samplers.basic",
    "TokenBudgetBatchSampler": "samplers.lengths",
    "Topology": "topology",
    "WeightedRandomSampler": "samplers.weighted",
    "check_loader": "audit.check",
    "describe": "audit.describe",
    "pack": "data.packing",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'seekloader' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"seekloader.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
