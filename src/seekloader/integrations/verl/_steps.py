"""verl counts its steps and epochs as if all of a run's batches had had today's size."""

from typing import Any

from seekloader.errors import StateError
from seekloader.integrations.verl._loader import DataLoader


def check_step_count(trainer: Any, loader: DataLoader[Any], step: int, counts_passes: bool) -> None:
    """The batch size has changed. Raise unless the run still ends where its settings say.

    The learning rate's schedule has been built from those by now, so they cannot be put right.

    Args:
        counts_passes: Whether the trainer ends an epoch with the loader, and not by its steps.
    """
    settings, each, left = trainer.config.trainer, len(loader), loader.remaining
    if not counts_passes:  # A step may take several batches.
        each, left = trainer.steps_per_epoch, left * trainer.steps_per_epoch // each
    epochs, steps = settings.total_epochs, settings.total_training_steps

    def verls_end(epochs: int) -> int:
        first = step // each
        return step + left + (epochs - first - 1) * each if counts_passes else epochs * each

    end = max(step + left + (epochs - loader.epoch - 1) * each, step)
    if steps is None and end == epochs * each:
        return
    if steps is not None and min(steps, max(verls_end(epochs), step)) == (end := min(steps, end)):
        return
    needed = epochs + max(-((verls_end(epochs) - end) // each), 0)
    raise StateError(
        f"The global batch has changed, and verl would end the run as if all {step} steps so far "
        f"had had today's size, so rows would be lost or trained on once more. Epoch "
        f"{loader.epoch} has {left} steps left, and each later one has {each}. Resume with "
        f"trainer.total_training_steps={end} trainer.total_epochs={needed}."
    )
