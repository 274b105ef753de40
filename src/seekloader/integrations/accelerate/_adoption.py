"""What `accelerator.prepare` does to one of our loaders."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from seekloader.integrations.accelerate._checkpoints import Checkpoints, verify_if_split
from seekloader.integrations.accelerate._metrics import GatherForMetrics, remainder
from seekloader.integrations.accelerate._seams import check_seams, is_a, unsupported
from seekloader.integrations.accelerate._skipping import SkipFirstBatches
from seekloader.loading.indexed import IndexedFeed
from seekloader.loading.loader import DataLoader
from seekloader.topology import Topology

_DATA_DIMS = ("dp_replicate", "dp_shard")


def loader_offered(loader: DataLoader[Any], caller: FrameType) -> None:
    """Somebody asks whether the loader is prepared. If it is an Accelerator, make that true."""
    accelerator = caller.f_locals.get("self")
    if not is_a(accelerator, "Accelerator"):
        return
    try:
        _prepare(loader, accelerator, caller.f_locals.get("device_placement"))
    except AttributeError as error:  # The caller's getattr would take it for a "no".
        raise RuntimeError(f"The loader could not be prepared: {error}") from error


def loader_prepared(loader: DataLoader[Any], callers: list[Any]) -> None:
    """`prepare` has finished with the loader."""
    adopted = isinstance(loader._pass_wrapper, Passes)
    if not adopted and any(is_a(caller, "Accelerator") for caller in callers):
        raise unsupported("prepare() did not ask the loader whether it was prepared")


def _prepare(loader: DataLoader[Any], accelerator: Any, device_placement: bool | None) -> None:
    adopt(loader, accelerator, device_placement)
    feed = loader._feed
    if not accelerator.dataloader_config.even_batches and isinstance(feed, IndexedFeed):
        vars(loader)["tail"] = "exact"
        if feed.adopted.tail == "pad":
            feed.adopted.tail = "exact"
    if not isinstance(vars(accelerator).get("gather_for_metrics"), GatherForMetrics):
        accelerator.gather_for_metrics = GatherForMetrics(accelerator)
        accelerator.skip_first_batches = SkipFirstBatches(accelerator)
        checkpoints = Checkpoints(accelerator)
        accelerator.register_save_state_pre_hook(checkpoints.save)
        accelerator.register_load_state_pre_hook(checkpoints.load)
    verify_if_split(loader, accelerator)


def adopt(loader: DataLoader[Any], accelerator: Any, device_placement: bool | None = None) -> None:
    """Give the loader the Accelerator's ranks, seed and device. Talks to no other rank."""
    check_seams(accelerator)
    config, feed = accelerator.dataloader_config, loader._feed
    feed.supply(config.data_seed, data_ranks(accelerator))
    # What Accelerate gathers comes rank after rank, and it cuts the padding off the end.
    feed.deal_in_blocks()
    feed.divide_batch(config.split_batches)
    if device_placement is None:
        device_placement = accelerator.device_placement
    device = accelerator.device if device_placement else None
    loader._pass_wrapper = Passes(device, config.non_blocking)
    # Scripts read these from the loader that prepare() returns.
    facts = vars(loader)
    facts["device"] = device
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    ranks = 1 if config.split_batches else loader.topology.world_size
    facts["total_batch_size"] = batch_size and batch_size * ranks
    if isinstance(feed, IndexedFeed) and hasattr(loader.dataset, "__len__"):
        facts["total_dataset_length"] = len(loader.dataset)


def data_ranks(accelerator: Any) -> Topology:
    """Processes that hold parts of one replica, or of one sequence, are one data rank."""
    rank, world_size = accelerator.process_index, accelerator.num_processes
    if (mesh := getattr(accelerator.state, "ds_device_mesh", None)) is not None:
        return Topology(rank // mesh.size(), world_size // mesh.size())  # DeepSpeed's "tp" alone
    if (mesh := accelerator.torch_device_mesh) is not None:
        ranks = Topology.from_mesh(mesh, [dim for dim in _DATA_DIMS if dim in mesh.mesh_dim_names])
        rank, world_size = ranks.rank, ranks.world_size
    return Topology(rank, world_size)


@dataclass
class Passes:
    """The loader's `_pass_wrapper`."""

    device: torch.device | None
    non_blocking: bool
    latest: int = 0
    """Counts the passes that have begun."""
    before_first: Callable[[], None] | None = None
    """Called once, before the next pass takes a batch."""

    def __call__(self, loader: DataLoader[Any], batches: Iterator[Any]) -> Iterator[Any]:
        return _Pass(self, loader, batches)


class _Pass:
    """Moves batches to the device, and tells `accumulate` and `gather_for_metrics` of the last.

    It is no generator, because a pass can be advanced again after an error.
    """

    _number: int | None = None

    def __init__(self, passes: Passes, loader: DataLoader[Any], batches: Iterator[Any]) -> None:
        from accelerate.state import GradientState
        from accelerate.utils import send_to_device

        self._passes, self._loader, self._batches = passes, loader, batches
        self._gradients, self._send = GradientState(), send_to_device

    def __iter__(self) -> "_Pass":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        passes, loader = self._passes, self._loader
        if (before_first := passes.before_first) is not None:
            passes.before_first = None
            before_first()
        try:
            batch = next(self._batches)
        except StopIteration:
            self._leave()
            raise
        if self._number is None:
            self._number = passes.latest = passes.latest + 1
            self._gradients._remove_dataloader(loader)
            self._gradients._add_dataloader(loader)
        loader.end_of_dataloader = loader._feed.ends_epoch
        loader.remainder = remainder(loader) if loader.end_of_dataloader else -1
        if passes.device is None:
            return batch
        return self._send(batch, passes.device, non_blocking=passes.non_blocking)

    def __del__(self) -> None:
        self._leave()

    def _leave(self) -> None:
        number, self._number = self._number, None
        if number is not None and number == self._passes.latest and self._gradients.initialized:
            self._gradients._remove_dataloader(self._loader)
