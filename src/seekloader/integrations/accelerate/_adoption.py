"""What `accelerator.prepare` does to one of our loaders."""

from types import FrameType
from typing import Any

from torch.utils.data import IterableDataset

from seekloader.integrations.accelerate._attachment import attach
from seekloader.integrations.accelerate._passes import Passes, passes_of
from seekloader.integrations.accelerate._seams import (
    check_backend,
    check_seams,
    check_sequence_parallelism,
    unsupported,
)
from seekloader.loader import control
from seekloader.loader.data_loader import DataLoader
from seekloader.objects.recognise import calls_from
from seekloader.ranks.topology import Topology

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
    if passes_of(loader) is None and _preparing("prepare"):
        raise unsupported("prepare() did not ask the loader whether it was prepared")


def loader_epoch_set(loader: DataLoader[Any], epoch: int) -> None:
    """Accelerate's loaders tell their samplers at once, and scripts read the epoch or length."""
    if passes_of(loader) and (loader.epoch, loader.position) == (epoch, 0):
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
    control.watch(loader, Passes(device, config.non_blocking))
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
