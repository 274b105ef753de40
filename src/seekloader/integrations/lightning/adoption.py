"""What Trainer and Fabric share: finding our loaders, and giving them a seed and data ranks."""

import os
from collections.abc import Iterable
from typing import Any

from torch.utils import data

from seekloader import DataLoader, Driver, Topology
from seekloader.integrations.common import has_process_group, sampler_of, samplers_in
from seekloader.integrations.patching import missing
from seekloader.loader.driver import NativeSampler
from seekloader.objects.recognise import is_a

PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
TRAINERS = ("lightning.pytorch", "pytorch_lightning")
FABRICS = ("lightning.fabric", "lightning_fabric")
SEED_STRIDE = 2**32
_KWARGS = "distributed_sampler_kwargs"
_BASE_STRATEGIES = tuple(f"{name}.strategies.parallel" for name in (*TRAINERS, *FABRICS))


def samplers_of(loader: Any) -> list[NativeSampler[Any]]:
    """The native samplers at or beneath a loader's sampler or batch sampler."""
    return samplers_in(sampler_of(loader)) if isinstance(loader, data.DataLoader) else []


def concerns_us(loader: Any) -> bool:
    return isinstance(loader, DataLoader) or bool(samplers_of(loader))


def framework_seed() -> int | None:
    """What this process gave to `seed_everything`."""
    return int(os.environ["PL_GLOBAL_SEED"]) if "PL_GLOBAL_SEED" in os.environ else None


def nth_seed(seed: int, number: int) -> int:
    """A seed for each loader of a run. `seed_everything` takes 32 bits, so no two runs meet."""
    return (seed + number * SEED_STRIDE) % 2**63 if number else seed


def seed_of(loader: Any) -> int:
    """The seed in effect for a loader that `concerns_us`."""
    return loader.seed if isinstance(loader, DataLoader) else samplers_of(loader)[0].seed


def replacement(loader: Any, strategy: Any) -> Any:
    """What to use in place of a loader that `concerns_us`."""
    if is_a(strategy, "XLAStrategy", "XLAFSDPStrategy"):
        raise RuntimeError(
            f"{type(strategy).__name__} puts each loader in an MpDeviceLoader, which reads ahead "
            "of training, so a saved place would lose batches. Use torch's DataLoader and samplers "
            "with it."
        )
    if type(loader) is data.DataLoader:
        # Torch's loader has no state, and its workers pull the sampler ahead of training.
        return DataLoader.from_torch(loader, rng=None)
    return loader


def adopt(loader: Any, strategy: Any, split: bool, seed: int | None) -> bool:
    """Bind a loader. If the ranks share its order, this is collective, and returns True.

    `split` is `use_distributed_sampler`. The loader's own arguments win.
    """
    ours, ranks = isinstance(loader, DataLoader), data_ranks(strategy)
    parts: list[Any] = [loader] if ours else samplers_of(loader)
    for part in parts:
        Driver(part).bind(topology=ranks, shard=split)
    if ours:
        is_split = bool(Driver(loader).info.is_split)
        is_shared = is_split and (split or loader.topology.world_size > 1)
    else:
        is_shared = split or any(sampler.num_replicas > 1 for sampler in parts)
    if is_shared:  # Rank 0's seed holds, since `seed_everything(seed + rank)` is common.
        (seed,) = strategy.broadcast([seed]) or [seed]
    for part in parts:
        Driver(part).bind(seed=seed)
    if is_shared and ours:
        Driver(loader).agree("seed")
    return is_shared


def verify(loader: Any, strategy: Any) -> None:
    """Collective: compare the ranks' loaders, if they share one order."""
    if isinstance(loader, DataLoader) and Driver(loader).info.is_split and ranks_can_talk(strategy):
        Driver(loader).agree()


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
    return Topology(0, 1) if _works_alone(strategy) else None


def ranks_can_talk(strategy: Any) -> bool:
    """Whether there is a process group, all of which takes part in this run."""
    return has_process_group() and not _works_alone(strategy)


def _works_alone(strategy: Any) -> bool:
    """As when one rank goes on to test with devices=1, while the fit's process group lives on."""
    single = is_a(strategy, "SingleDeviceStrategy", "DataParallelStrategy", of=PACKAGES)
    return single and getattr(strategy, "world_size", 1) == 1


# The private parts of Lightning that the adapter stands on.


_EPOCH_LOOP = (
    *("advance", "on_run_start", "on_advance_end", "update_lr_schedulers", "restarting"),
    *("_should_check_val_fx", "_batches_that_stepped", "batch_progress.is_last_batch"),
    *("batch_progress.total.processed", "batch_progress.current.increment_by"),
    *("reset", "scheduler_progress", "automatic_optimization.optim_progress"),
    "_results.update_metrics",
)
_FIT_LOOP = (
    *("setup_data", "is_resuming", "max_batches", "_restarting", "epoch_progress.current.started"),
    *("_combined_loader", "_data_fetcher", "_last_train_dl_reload_epoch"),
    *("_combined_loader_states_to_load", "reset"),
    *(f"epoch_loop.{name}" for name in _EPOCH_LOOP),
)
_EVALUATION_LOOP = (
    *("setup_data", "reset", "_evaluation_step", "_max_batches", "_combined_loader"),
    "_results.update_metrics",
)
_PREDICT_LOOP = (
    *("setup_data", "reset", "_predict_step", "max_batches", "_combined_loader"),
    *("_get_batch_indices", "_predictions"),
)
OF_TRAINER = (
    "_data_connector._prepare_dataloader",
    "_accelerator_connector",
    *(f"predict_loop.{name}" for name in _PREDICT_LOOP),
    *(f"fit_loop.epoch_loop.val_loop.{name}" for name in _EVALUATION_LOOP),
    *(f"fit_loop.{name}" for name in _FIT_LOOP),
)
OF_FIT_DATA = (
    *(f"_data_fetcher.{name}" for name in ("fetched", "done", "length")),
    *(f"_combined_loader.{name}" for name in ("_mode", "_iterator")),
)
"""Of the fit loop, once it has set its data up."""


def require(root: Any, paths: Iterable[str]) -> None:
    if lacking := missing(root, paths):
        raise RuntimeError(
            f"This version of Lightning has no {type(root).__name__}.{lacking[0]}, which "
            "seekloader needs to split the data once and resume it exactly. Upgrade seekloader, "
            "or install Lightning 2.5.6 to 2.6.6, which it is tested with."
        )
