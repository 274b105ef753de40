"""The parts of Accelerate that the adapter relies on."""

from typing import Any

from seekloader.integrations._patching import missing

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
