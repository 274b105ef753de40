"""TRL's online trainers, whose loader gives each batch of prompts several times in a row.

They generate from the first of these, and train on a slice of the completions at each. How many
there are follows from the batch size and the ranks, so it is part of what a checkpoint must hold.
"""

from typing import Any

from seekloader.core.errors import StateError
from seekloader.integrations._patching import Patches
from seekloader.integrations.accelerate._adoption import adopt
from seekloader.integrations.transformers._record import RESTART_EPOCH, Saved
from seekloader.loading import control
from seekloader.loading.loader import DataLoader
from seekloader.recognise import is_a


def repeats_of(trainer: Any) -> int | None:
    """The batches that one generation lasts. None for any other trainer."""
    if not is_a(trainer, "GRPOTrainer", "RLOOTrainer", of=("trl",)):
        return None
    return int(trainer.num_iterations * trainer.args.steps_per_generation)


def with_todays_repeats(saved: Saved, trainer: Any, loader: DataLoader[Any]) -> Saved:
    """The checkpoint as today's trainer would have saved it, at the same generation."""
    record, now = saved.record, repeats_of(trainer)
    then = record.repeats
    if not (then and now) or then == now or record.loader is None or trainer.args.ignore_data_skip:
        return saved
    earlier = _loader_with(then, trainer, loader)
    try:
        earlier.load_state_dict(record.loader)
        epoch, position = earlier.epoch, earlier.position
        if position % (then * trainer.args.generation_batch_size):
            raise StateError(
                f"It was saved inside a generation that lasts {then} batches, and here one lasts "
                f"{now}. Resume with the saved generation_batch_size, steps_per_generation and "
                "num_iterations, or from the end of a generation."
            )
        next(iter(earlier), None)  # The order is compared with the saved one as it is read.
    except StateError as error:
        raise StateError(f"{saved.path}: {error} {RESTART_EPOCH}") from error
    # A state from inside the epoch holds the sampler's generator as that epoch found it.
    loader.load_state_dict(record.loader if position else earlier.state_dict())
    loader.seek(epoch, position // then * now)
    return saved._replace(record=record._replace(loader=loader.state_dict(), repeats=now))


def align(trainer: Any, loader: DataLoader[Any]) -> None:
    """As a run starts or resumes: have the trainer generate where the loader's prompts change."""
    if (repeats := repeats_of(trainer)) is None:
        return
    args = trainer.args
    if control.dealing(loader) is None and control.per_rank(loader):
        control.tell(
            loader,
            "own prompts",
            "The trainer repeats each prompt for all ranks together, so they need the same stream "
            "of prompts. Here each rank has its own, so prompts are lost and groups may be mixed. "
            "Leave split_dataset_by_node() and shard=False out.",
        )
    elif loader.position // args.generation_batch_size % repeats:
        control.tell(
            loader,
            "inside a generation",
            f"This checkpoint was saved inside a generation, which lasts {repeats} batches. Its "
            "completions were not saved, so its prompts are generated from again, and the run "
            "differs from an unbroken one. Make save_steps x gradient_accumulation_steps a "
            f"multiple of {repeats}.",
        )
    elif trainer.state.global_step * args.gradient_accumulation_steps % repeats:
        # With nothing buffered, TRL goes by this product, which holds for one batch size only.
        trainer._step, trainer._buffered_inputs = 0, []


def _loader_with(repeats: int, trainer: Any, today: DataLoader[Any]) -> DataLoader[Any]:
    """The loader of the saved run, on today's ranks."""
    patches = Patches()
    patches.set(trainer, "num_iterations", 1)
    patches.set(trainer.args, "steps_per_generation", repeats)
    try:
        arguments = control.arguments_of(trainer.get_train_dataloader(), DataLoader)
    finally:
        patches.undo()
    arguments["batch_size"] = today.batch_size  # TRL has multiplied it by the changed setting.
    loader: DataLoader[Any] = DataLoader(**arguments)
    adopt(loader, trainer.accelerator)
    control.watch(loader, None)
    return loader
