"""What Trainer and Fabric share: finding our loaders, and giving them a seed and data ranks."""

import inspect
import os
import warnings
from typing import Any

from torch.utils import data

from seekloader.loading.loader import DataLoader
from seekloader.samplers.chain import chain_of
from seekloader.samplers.native import NativeSampler
from seekloader.topology import ALONE, Topology, has_process_group

_ARGUMENTS = tuple(inspect.signature(DataLoader).parameters)
_KWARGS = "distributed_sampler_kwargs"
_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")


def native_samplers(loader: Any) -> list[NativeSampler[Any]]:
    """The native samplers at or beneath a loader's sampler or batch sampler."""
    if not isinstance(loader, data.DataLoader):
        return []
    top = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return [sampler for sampler in chain_of(top) if isinstance(sampler, NativeSampler)]


def concerns_us(loader: Any) -> bool:
    return isinstance(loader, DataLoader) or bool(native_samplers(loader))


def adopt(loader: Any, strategy: Any, collective: bool = True) -> Any:
    """Bind a loader that `concerns_us`, and return the one to use in its place."""
    if type(loader) is data.DataLoader:
        # Torch's loader has no state, and its workers pull the sampler ahead of training.
        loader = DataLoader(**arguments_of(loader), rng=None)
    seed = int(os.environ["PL_GLOBAL_SEED"]) if "PL_GLOBAL_SEED" in os.environ else None
    if collective:  # Rank 0's seed holds, since `seed_everything(seed + rank)` is common.
        (seed,) = strategy.broadcast([seed]) or [seed]
    ranks = data_ranks(strategy)
    if isinstance(loader, DataLoader):
        loader._feed.supply(seed, ranks)
    else:
        for sampler in native_samplers(loader):
            sampler._settled().supply(seed, ranks)
    return loader


def arguments_of(loader: data.DataLoader[Any]) -> dict[str, Any]:
    """What builds a loader like this one, around the same dataset and sampler."""
    found = {name: value for name, value in vars(loader).items() if name in _ARGUMENTS}
    found["multiprocessing_context"] = loader.multiprocessing_context
    if isinstance(loader.dataset, data.IterableDataset):
        derived = ["sampler", "batch_sampler"]
    elif loader.batch_size is None and loader.batch_sampler is not None:
        derived = ["sampler", "batch_size", "drop_last"]
    else:
        derived = ["batch_sampler"]
    return {name: value for name, value in found.items() if name not in derived}


def data_ranks(strategy: Any) -> Topology | None:
    """None if the strategy does not know, which leaves it to the default process group."""
    owner = next((c for c in type(strategy).__mro__ if _KWARGS in vars(c)), None)
    # The base class counts only this node's devices, or else says what `world_size` says.
    if owner is None or not _is_lightnings(owner, "ParallelStrategy"):
        named = getattr(strategy, _KWARGS, None) or {}
        if "rank" in named and "num_replicas" in named:
            return Topology(named["rank"], named["num_replicas"])
    if (world_size := getattr(strategy, "world_size", 1)) > 1:
        return Topology(strategy.global_rank, world_size)
    return ALONE if _works_alone(strategy) else None


def ranks_can_talk(strategy: Any) -> bool:
    """Whether there is a process group, all of which takes part in this run."""
    return has_process_group() and not _works_alone(strategy)


def warn_if_split_unasked(loader: Any) -> None:
    """For `use_distributed_sampler=False`, which may or may not mean "leave the data whole"."""
    if not isinstance(loader, DataLoader) or loader.topology.world_size == 1:
        return
    said = loader.shard is not None or vars(loader)["topology"] is not None
    foreign = (s for s in chain_of(loader.sampler) if not isinstance(s, NativeSampler))
    if not said and not any(isinstance(s, data.DistributedSampler) for s in foreign):
        warnings.warn(
            "use_distributed_sampler=False does not stop a seekloader.DataLoader from splitting "
            "the data over the ranks. Pass the loader shard=False if it should not, or shard=True "
            "to silence this warning.",
            stacklevel=2,
        )


def _works_alone(strategy: Any) -> bool:
    """As when one rank goes on to test with devices=1, while the fit's process group lives on."""
    names = ("SingleDeviceStrategy", "DataParallelStrategy")
    single = any(_is_lightnings(kind, *names) for kind in type(strategy).__mro__)
    return single and getattr(strategy, "world_size", 1) == 1


def _is_lightnings(kind: type, *names: str) -> bool:
    package = kind.__module__.partition(".")[0]
    return kind.__name__ in names and package in _PACKAGES
