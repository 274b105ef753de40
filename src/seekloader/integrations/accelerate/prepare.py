"""What `accelerator.prepare` does to one of our loaders, and how its passes are followed."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from types import FrameType
from typing import Any

import torch
from torch.utils.data import IterableDataset

from seekloader.integrations.accelerate.accelerator import attach
from seekloader.integrations.patching import missing
from seekloader.loader import control
from seekloader.loader.data_loader import DataLoader
from seekloader.objects.recognise import calls_from
from seekloader.ranks.topology import Topology

_NEEDED = (
    *("_dataloaders", "device_placement", "torch_device_mesh", "_models", "backward"),
    *("register_save_state_pre_hook", "register_load_state_pre_hook"),
    *("gradient_state._add_dataloader", "gradient_state._remove_dataloader"),
    *("gradient_state.active_dataloader", "gradient_state.dataloader_references"),
    "dataloader_config.split_batches",
    *(f"dataloader_config.{name}" for name in ("even_batches", "data_seed", "non_blocking")),
)


def check_seams(accelerator: Any) -> None:
    if lacking := missing(accelerator, _NEEDED):
        owner, _, name = lacking[0].rpartition(".")
        raise unsupported(f"its {owner or 'Accelerator'} has no {name}")


def unsupported(reason: str) -> RuntimeError:
    import accelerate

    return RuntimeError(
        f"seekloader cannot work with accelerate {accelerate.__version__}: {reason}. Install "
        "accelerate 1.10.1 to 1.16, which it is tested with, or upgrade seekloader."
    )


def check_backend(accelerator: Any) -> None:
    """Refuse the backends that need a loader of their own around ours."""
    if accelerator.distributed_type == "XLA":
        raise RuntimeError(
            "On XLA, Accelerate puts its loaders in an MpDeviceLoader, which ends each step's "
            "graph and reads ahead of training, so a saved place would lose batches. Leave the "
            "seekloader.DataLoader out of prepare(), give it a topology, and move each batch and "
            "call torch_xla.sync() in the loop. Or use torch's DataLoader."
        )


def check_sequence_parallelism(accelerator: Any) -> None:
    if getattr(getattr(accelerator, "parallelism_config", None), "sp_size", 1) > 1:
        raise RuntimeError(
            "DeepSpeed's sequence parallelism (Ulysses) makes several steps of one fetch, so a "
            "place saved between them would lose batches. Use torch's DataLoader with it."
        )


def refuse_megatron(what: str) -> RuntimeError:
    return RuntimeError(
        f"Under Megatron-LM, Accelerate builds a loader of its own around {what}, which would "
        "split the data over processes that must read the same rows, and keep no place. Prepare "
        "torch's DataLoader with one of torch's samplers."
    )


# Following the passes over a prepared loader, and which of them are trained on.


_events = count(1)


@dataclass
class Prepared:
    """Watches a prepared loader."""

    device: torch.device | None
    non_blocking: bool
    opened: int = 0
    """Among the events of all loaders: when the latest pass to give a batch was opened."""
    handed: int = 0
    """When it gave its latest batch."""
    batches: int = 0
    is_trained: bool = False
    """Whether any of the loader's passes has been trained on."""
    check: Callable[[DataLoader[Any]], None] | None = None
    """The next pass opens only once this has not raised."""

    def __call__(self, loader: DataLoader[Any]) -> control.PassHook:
        if self.check is not None:
            self.check(loader)
            self.check = None
        return _PreparedPass(self, loader)

    def to_device(self, batch: Any) -> Any:
        from accelerate.utils import send_to_device

        return send_to_device(batch, self.device, self.non_blocking) if self.device else batch


def prepared_of(loader: Any) -> Prepared | None:
    """None for anything but a prepared loader of ours."""
    watcher = control.watcher_of(loader) if isinstance(loader, DataLoader) else None
    return watcher if isinstance(watcher, Prepared) else None


def note_training(running: list[Any]) -> None:
    """A loss has been backpropagated while these loaders were in a pass."""
    ours = [(loader, passes) for loader in running if (passes := prepared_of(loader))]
    for loader, passes in ours:
        # Zipped passes are all opened first. A look whose iterator is kept was over by then.
        if passes.batches == 1 and any(passes.handed < other.opened for _, other in ours):
            continue
        passes.is_trained = True
        if passes.batches == 1 and loader.auto_commit:
            control.count_as_trained(loader)


class _PreparedPass:
    """Moves batches to the device, and tells `accumulate` and `gather_for_metrics` of the last."""

    def __init__(self, passes: Prepared, loader: DataLoader[Any]) -> None:
        from accelerate.state import GradientState

        self._passes, self._loader, self._gradients = passes, loader, GradientState()
        self._opened, self._is_running = next(_events), False

    def hand_over(self, batch: Any, step: control.BatchInfo) -> Any:
        passes, loader = self._passes, self._loader
        if not self._is_running:
            self._is_running, passes.opened, passes.batches = True, self._opened, 0
            self._gradients._remove_dataloader(loader)
            self._gradients._add_dataloader(loader)
        passes.handed, passes.batches = next(_events), passes.batches + 1
        loader.end_of_dataloader, loader.remainder = step.ends_pass, control.remainder(loader, step)
        return passes.to_device(batch)

    def close(self) -> None:
        was_running, self._is_running = self._is_running, False
        if was_running and self._opened == self._passes.opened and self._gradients.initialized:
            self._gradients._remove_dataloader(self._loader)


# What `accelerator.prepare` does to one of our loaders.


_DATA_DIMS = ("dp_replicate", "dp_shard")


def _preparing(*methods: str) -> FrameType | None:
    """The running call of an Accelerator's. It hands a loader nothing, not even itself."""
    calls = calls_from("accelerate.accelerator")
    return calls[0] if calls and calls[0].f_code.co_name in methods else None


def loader_offered(loader: DataLoader[Any]) -> None:
    """Somebody asks whether the loader is prepared. If it is an Accelerator, make that true."""
    if (call := _preparing("prepare_data_loader", "_prepare_one")) is None:
        return
    try:
        _prepare(loader, call.f_locals["self"], call.f_locals.get("device_placement"))
    except AttributeError as error:  # The caller's getattr would take it for a "no".
        raise RuntimeError(f"The loader could not be prepared: {error}") from error


def loader_prepared(loader: DataLoader[Any]) -> None:
    """`prepare` has finished with the loader."""
    if prepared_of(loader) is None and _preparing("prepare"):
        raise unsupported("prepare() did not ask the loader whether it was prepared")


def loader_epoch_set(loader: DataLoader[Any], epoch: int) -> None:
    """Accelerate's loaders tell their samplers at once, and scripts read the epoch or length."""
    if prepared_of(loader) and (loader.epoch, loader.position) == (epoch, 0):
        control.announce_epoch(loader, epoch)


def _prepare(loader: DataLoader[Any], accelerator: Any, device_placement: bool | None) -> None:
    check_sequence_parallelism(accelerator)
    adopt(loader, accelerator, device_placement)
    if not accelerator.dataloader_config.even_batches:
        control.stop_padding(loader)
    control.dealing(loader)  # It raises if the ranks cannot divide a batch.
    attach(accelerator)
    # As with Accelerate's own loader, several ranks draw their seed here, and the first's stands.
    control.settle_seed(loader)


def adopt(loader: DataLoader[Any], accelerator: Any, device_placement: bool | None = None) -> None:
    """Give the loader the Accelerator's ranks, seed and device. Talks to no other rank."""
    check_seams(accelerator)
    check_backend(accelerator)
    if accelerator.distributed_type == "MEGATRON_LM" and vars(loader)["topology"] is None:
        raise ValueError(
            "Only Megatron-LM knows its data ranks. Give the loader "
            "topology=megatron.core.mpu.get_data_parallel_group()."
        )
    config = accelerator.dataloader_config
    control.supply(loader, config.data_seed, data_ranks(accelerator))
    control.deal_stream(loader)
    control.ask_for_padding(loader)
    # What Accelerate gathers comes rank after rank, and it cuts the padding off the end.
    control.deal_in_blocks(loader, config.split_batches)
    control.read_ahead(loader)  # `end_of_dataloader` must hold even if a sampler's len is wrong.
    if device_placement is None:
        device_placement = accelerator.device_placement
    device = accelerator.device if device_placement else None
    control.watch(loader, Prepared(device, config.non_blocking))
    # Scripts read these from the loader that prepare() returns.
    facts = vars(loader)
    facts["device"] = device
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    ranks = 1 if config.split_batches else loader.topology.world_size
    facts["total_batch_size"] = batch_size and batch_size * ranks
    if not isinstance(loader.dataset, IterableDataset) and hasattr(loader.dataset, "__len__"):
        facts["total_dataset_length"] = len(loader.dataset)


def data_ranks(accelerator: Any) -> Topology:
    """Processes that hold parts of one replica, or of one sequence, are one data rank."""
    rank, world_size = accelerator.process_index, accelerator.num_processes
    if (peers := _deepspeed_peers(accelerator.state)) > 1:
        return Topology(rank // peers, world_size // peers)
    if (mesh := accelerator.torch_device_mesh) is not None:
        ranks = Topology.from_mesh(mesh, [dim for dim in _DATA_DIMS if dim in mesh.mesh_dim_names])
        rank, world_size = ranks.rank, ranks.world_size
    return Topology(rank, world_size)


def _deepspeed_peers(state: Any) -> int:
    """The size of DeepSpeed's tensor-parallel groups. Their mesh comes only with the model."""
    if (mesh := getattr(state, "ds_device_mesh", None)) is not None:
        return int(mesh.size())
    config = getattr(getattr(state, "deepspeed_plugin", None), "deepspeed_config", None) or {}
    return int(config.get("tensor_parallel", {}).get("autotp_size", 0))
