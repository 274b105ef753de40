"""What Trainer and Fabric share: finding our loaders, and giving them a seed and data ranks."""

import os
from typing import Any

from torch.utils import data

from seekloader.integrations._base import native_samplers
from seekloader.integrations.lightning._seams import FABRICS, PACKAGES, TRAINERS
from seekloader.loading import control
from seekloader.loading.loader import DataLoader
from seekloader.recognise import is_a
from seekloader.samplers.native import NativeSampler
from seekloader.topology import ALONE, Topology, has_process_group

_KWARGS = "distributed_sampler_kwargs"
_BASE_STRATEGIES = tuple(f"{name}.strategies.parallel" for name in (*TRAINERS, *FABRICS))


def samplers_of(loader: Any) -> list[NativeSampler[Any]]:
    """The native samplers at or beneath a loader's sampler or batch sampler."""
    if not isinstance(loader, data.DataLoader):
        return []
    return native_samplers(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)


def concerns_us(loader: Any) -> bool:
    return isinstance(loader, DataLoader) or bool(samplers_of(loader))


def adopt(loader: Any, strategy: Any, collective: bool = True) -> Any:
    """Bind a loader that `concerns_us`, and return the one to use in its place."""
    if is_a(strategy, "XLAStrategy", "XLAFSDPStrategy"):
        raise RuntimeError(
            f"{type(strategy).__name__} puts each loader in an MpDeviceLoader, which reads ahead "
            "of training, so a saved place would lose batches. Use torch's DataLoader and samplers "
            "with it."
        )
    if type(loader) is data.DataLoader:
        # Torch's loader has no state, and its workers pull the sampler ahead of training.
        loader = DataLoader(**control.arguments_of(loader), rng=None)
    seed = int(os.environ["PL_GLOBAL_SEED"]) if "PL_GLOBAL_SEED" in os.environ else None
    if collective:  # Rank 0's seed holds, since `seed_everything(seed + rank)` is common.
        (seed,) = strategy.broadcast([seed]) or [seed]
    for part in [loader] if isinstance(loader, DataLoader) else samplers_of(loader):
        control.supply(part, seed, data_ranks(strategy))
    return loader


def data_ranks(strategy: Any) -> Topology | None:
    """None if the strategy does not know, which leaves it to the default process group."""
    owner = next((c for c in type(strategy).__mro__ if _KWARGS in vars(c)), None)
    # The base class counts only this node's devices, or else says what `world_size` says.
    if owner is None or owner.__module__ not in _BASE_STRATEGIES:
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
    foreign = (s for s in control.chain_of(loader.sampler) if not isinstance(s, NativeSampler))
    if not said and not any(isinstance(s, data.DistributedSampler) for s in foreign):
        control.tell(
            loader,
            "split unasked",
            "use_distributed_sampler=False does not stop a seekloader.DataLoader from splitting "
            "the data over the ranks. Pass the loader shard=False if it should not, or shard=True "
            "to silence this warning.",
        )


def _works_alone(strategy: Any) -> bool:
    """As when one rank goes on to test with devices=1, while the fit's process group lives on."""
    single = is_a(strategy, "SingleDeviceStrategy", "DataParallelStrategy", of=PACKAGES)
    return single and getattr(strategy, "world_size", 1) == 1
