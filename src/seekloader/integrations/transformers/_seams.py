"""The parts of transformers.Trainer that the mixin overrides or calls."""

import inspect
from typing import Any

import transformers

NEEDED = {
    "_get_dataloader": ("dataset", "description", "batch_size", "sampler_fn", "is_training"),
    "_get_train_sampler": (),
    "_remove_unused_columns": ("dataset", "description"),
    "_get_collator_with_removed_columns": ("data_collator", "description"),
    "_inner_training_loop": ("batch_size", "resume_from_checkpoint"),
    "set_initial_training_values": ("args", "dataloader"),
    "_init_training_state": ("max_steps", "num_update_steps_per_epoch"),
    "_run_epoch": (
        *("epoch", "steps_in_epoch", "num_update_steps_per_epoch", "resume_from_checkpoint"),
        *("epochs_trained", "steps_trained_in_current_epoch", "train_dataloader"),
    ),
    "get_resumed_dataloader": ("dataloader", "num_batches"),
    "get_batch_samples": (),
    "_load_rng_state": ("checkpoint",),
    "_load_callback_state": (),
    "_save_checkpoint": (),
}


def check_seams() -> None:
    for name, needed in NEEDED.items():
        method = getattr(transformers.Trainer, name, None)
        if method is None:
            raise unsupported(f"Trainer has no method {name}")
        parameters = inspect.signature(method).parameters
        if missing := [parameter for parameter in needed if parameter not in parameters]:
            raise unsupported(f"Trainer.{name} has no parameter {missing[0]}")


def by_name(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of one of Trainer's methods, all as keywords."""
    _, *names = inspect.signature(getattr(transformers.Trainer, method)).parameters
    return {**dict(zip(names[: len(args)], args, strict=True)), **kwargs}


def unsupported(reason: str) -> RuntimeError:
    return RuntimeError(
        f"seekloader cannot keep its place with transformers {transformers.__version__}: {reason}. "
        "Install transformers 5.27, which it is tested with, upgrade seekloader, or use "
        "transformers.Trainer."
    )
