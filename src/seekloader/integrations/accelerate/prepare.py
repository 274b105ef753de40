"""Binding one of our loaders to an Accelerator, and following its passes."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from seekloader import DataLoader, Driver, Topology
from seekloader.integrations.common import Loader
from seekloader.integrations.patching import missing
from seekloader.loader.driver import BatchInfo, PassHook

_NEEDED = (
    *("_dataloaders", "device_placement", "torch_device_mesh", "_models", "backward"),
    *("register_save_state_pre_hook", "register_load_state_pre_hook"),
    *("gradient_state._add_dataloader", "gradient_state._remove_dataloader"),
    *("gradient_state.active_dataloader", "gradient_state.dataloader_references"),
    "dataloader_config.split_batches",
    *(f"dataloader_config.{name}" for name in ("even_batches", "data_seed", "non_blocking")),
)
_DATA_DIMS = ("dp_replicate", "dp_shard")
_events = count(1)


def adopt(loader: Loader, accelerator: Any, device_placement: bool | None = None) -> None:
    """Give the loader the Accelerator's ranks, seed and device. Talks to no other rank."""
    if lacking := missing(accelerator, _NEEDED):
        owner, _, name = lacking[0].rpartition(".")
        raise unsupported(f"its {owner or 'Accelerator'} has no {name}")
    if accelerator.distributed_type == "XLA":
        raise RuntimeError(
            "On XLA, Accelerate puts its loaders in an MpDeviceLoader, which ends each step's "
            "graph and reads ahead of training, so a saved place would lose batches. Leave the "
            "seekloader.DataLoader out of prepare(), give it a topology, and move each batch and "
            "call torch_xla.sync() in the loop. Or use torch's DataLoader."
        )
    if accelerator.distributed_type == "MEGATRON_LM" and vars(loader)["topology"] is None:
        raise ValueError(
            "Only Megatron-LM knows its data ranks. Give the loader "
            "topology=megatron.core.mpu.get_data_parallel_group()."
        )
    config, driver = accelerator.dataloader_config, Driver(loader)
    driver.bind(
        seed=config.data_seed,
        topology=data_ranks(accelerator),
        shard=True,
        deal_streams=True,
        pad_streams=True,
        # What Accelerate gathers comes rank after rank, and it cuts the padding off the end.
        blocks="global" if config.split_batches else "rank",
        read_ahead=True,  # `end_of_dataloader` must hold even if a sampler's length is wrong.
    )
    if device_placement is None:
        device_placement = accelerator.device_placement
    device = accelerator.device if device_placement else None
    driver.on_pass(Prepared(device, config.non_blocking))
    # Scripts read these, and `total_batch_size`, from the loader that prepare() returns.
    ranks = 1 if config.split_batches else loader.topology.world_size
    vars(loader).update(device=device, ranks_in_batch=ranks)
    if not driver.info.is_stream and hasattr(loader.dataset, "__len__"):
        vars(loader)["total_dataset_length"] = len(loader.dataset)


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


def unsupported(reason: str) -> RuntimeError:
    import accelerate

    return RuntimeError(
        f"seekloader cannot work with accelerate {accelerate.__version__}: {reason}. Install "
        "accelerate 1.10.1 to 1.16, which it is tested with, or upgrade seekloader."
    )


def loader_epoch_set(loader: Loader, epoch: int) -> None:
    """Accelerate's loaders tell their samplers at once, and scripts read the epoch or length."""
    if prepared_of(loader) and (loader.epoch, loader.position) == (epoch, 0):
        Driver(loader).announce(epoch)


@dataclass
class Prepared:
    """The `on_pass` callback of a prepared loader."""

    device: torch.device | None
    non_blocking: bool
    opened: int = 0
    """Among the events of all loaders: when the latest pass to give a batch was opened."""
    handed: int = 0
    """When it gave its latest batch."""
    batches: int = 0
    is_trained: bool = False
    """Whether any of the loader's passes has been trained on."""
    check: Callable[[Loader], None] | None = None
    """The next pass opens only once this has not raised."""

    def __call__(self, loader: Loader) -> PassHook:
        if self.check is not None:
            self.check(loader)
            self.check = None
        return _PreparedPass(self, loader)

    def to_device(self, batch: Any) -> Any:
        from accelerate.utils import send_to_device

        return send_to_device(batch, self.device, self.non_blocking) if self.device else batch


def prepared_of(loader: Any) -> Prepared | None:
    """None for anything but a prepared loader of ours."""
    callback = Driver(loader).info.on_pass if isinstance(loader, DataLoader) else None
    return callback if isinstance(callback, Prepared) else None


def note_training(running: list[Any]) -> None:
    """A loss has been backpropagated while these loaders were in a pass."""
    ours = [(loader, prepared) for loader in running if (prepared := prepared_of(loader))]
    for loader, prepared in ours:
        # Zipped passes are all opened first. A look whose iterator is kept was over by then.
        if prepared.batches == 1 and any(prepared.handed < other.opened for _, other in ours):
            continue
        prepared.is_trained = True
        if prepared.batches == 1 and loader.auto_commit:
            Driver(loader).mark_trained()


class _PreparedPass:
    """Moves batches to the device, and tells `accumulate` and `gather_for_metrics` of the last."""

    def __init__(self, prepared: Prepared, loader: Loader) -> None:
        from accelerate.state import GradientState

        self._prepared, self._loader, self._gradients = prepared, loader, GradientState()
        self._opened, self._is_running = next(_events), False

    def hand_over(self, batch: Any, step: BatchInfo) -> Any:
        prepared, loader = self._prepared, self._loader
        if not self._is_running:
            self._is_running, prepared.opened, prepared.batches = True, self._opened, 0
            self._gradients._remove_dataloader(loader)
            self._gradients._add_dataloader(loader)
        prepared.handed, prepared.batches = next(_events), prepared.batches + 1
        loader.end_of_dataloader, loader.remainder = step.ends_pass, -1
        if step.ends_pass and not (info := Driver(loader).info).is_stream and info.source.splits:
            is_full = step.span.size == step.layout.batch_size * step.layout.world_size
            loader.remainder = 0 if is_full else step.span.size
        return prepared.to_device(batch)

    def close(self) -> None:
        was_running, self._is_running = self._is_running, False
        if was_running and self._opened == self._prepared.opened and self._gradients.initialized:
            self._gradients._remove_dataloader(self._loader)
