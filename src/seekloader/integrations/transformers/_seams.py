"""The parts of transformers.Trainer that the mixin uses, and how its versions differ in them."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from transformers import trainer as trainer_module

from seekloader.integrations._patching import Patches
from seekloader.objects.recognise import is_a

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
    "get_batch_samples": (),
    "_track_num_input_tokens": (),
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
    if not (_has_resume_method() or hasattr(trainer_module, "skip_first_batches")):
        raise unsupported("Trainer has no method get_resumed_dataloader")


def by_name(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of one of Trainer's methods, all as keywords."""
    _, *names = inspect.signature(getattr(transformers.Trainer, method)).parameters
    return {**dict(zip(names[: len(args)], args, strict=True)), **kwargs}


def worker_options(args: Any) -> dict[str, Any]:
    """The loader's arguments that older TrainingArguments have no word for."""
    return {
        "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
        "in_order": getattr(args, "dataloader_in_order", True) or not args.dataloader_num_workers,
    }


def balances_ranks(sampler: Any) -> bool:
    """Whether this is the batch sampler of newer versions that gives each rank its own batches."""
    return is_a(sampler, "BatchRebalanceSampler", of=("transformers",))


@contextmanager
def never_skipping(loader: Any) -> Iterator[None]:
    """Up to 5.17, Trainer resumes through a function of its module, which no subclass replaces."""
    patches = Patches()
    if not _has_resume_method():
        stock = trainer_module.skip_first_batches

        def skip(dataloader: Any, num_batches: int = 0) -> Any:
            return loader if dataloader is loader else stock(dataloader, num_batches)

        patches.set(trainer_module, "skip_first_batches", skip)
    try:
        yield
    finally:
        patches.undo()


class EpochLength(int):
    """`steps_in_epoch`, which also equals the number of the batch at which the data has run out.

    Older versions take a short optimizer step only at `steps_in_epoch`. At the end of a stream they
    would carry its gradients into the next epoch, and a checkpoint in between would lose them.
    """

    taken, ran_out = 0, False
    __hash__ = int.__hash__

    def __eq__(self, number: object) -> bool:
        return int(self) == number or (self.ran_out and self.taken == number)

    def note(self, taken: int, wanted: int) -> None:
        self.taken, self.ran_out = self.taken + taken, taken < wanted


def _has_resume_method() -> bool:
    return hasattr(transformers.Trainer, "get_resumed_dataloader")


def unsupported(reason: str) -> RuntimeError:
    return RuntimeError(
        f"seekloader cannot keep its place with transformers {transformers.__version__}: {reason}. "
        "Install transformers 5.3 to 5.27, upgrade seekloader, or use transformers.Trainer."
    )
