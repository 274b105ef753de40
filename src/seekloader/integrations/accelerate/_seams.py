"""The parts of Accelerate that the adapter relies on."""

from typing import Any

_NEEDED = {
    "": (
        *("_dataloaders", "dataloader_config", "device_placement", "torch_device_mesh"),
        *("_models", "skip_first_batches"),
        *("register_save_state_pre_hook", "register_load_state_pre_hook"),
    ),
    "gradient_state": ("_add_dataloader", "_remove_dataloader", "active_dataloader"),
    "dataloader_config": ("split_batches", "even_batches", "data_seed", "non_blocking"),
}


def check_seams(accelerator: Any) -> None:
    for owner, names in _NEEDED.items():
        holder = getattr(accelerator, owner, None) if owner else accelerator
        for name in names:
            if not hasattr(holder, name):
                raise unsupported(f"its {owner or 'Accelerator'} has no {name}")


def unsupported(reason: str) -> RuntimeError:
    import accelerate

    return RuntimeError(
        f"seekloader cannot work with accelerate {accelerate.__version__}: {reason}. Install "
        "accelerate 1.16, which it is tested with, or upgrade seekloader."
    )


def is_a(value: Any, name: str, package: str = "accelerate") -> bool:
    """isinstance for a class that may not be installed, or not exist in this version."""
    return any(
        kind.__name__ == name and kind.__module__.startswith(f"{package}.")
        for kind in type(value).__mro__
    )
