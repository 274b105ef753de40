"""The parts of Accelerate that the adapter relies on."""

from typing import Any

from seekloader.integrations._patching import missing

_NEEDED = (
    *("_dataloaders", "device_placement", "torch_device_mesh", "_models", "skip_first_batches"),
    *("register_save_state_pre_hook", "register_load_state_pre_hook"),
    *("gradient_state._add_dataloader", "gradient_state._remove_dataloader"),
    *("gradient_state.active_dataloader", "dataloader_config.split_batches"),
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
        "accelerate 1.16, which it is tested with, or upgrade seekloader."
    )
