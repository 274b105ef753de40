"""An epoch that has more batches than `len(loader)`, where Trainer ends it.

Each worker ends a stream with a short batch of its own, which no length can foresee. Trainer has
planned its steps and learning rates by then, so the epoch's last step takes those batches in too.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from seekloader.integrations._patching import Patches
from seekloader.loader.data_loader import DataLoader

_MOST = 16  # batches, besides one for each worker


def beyond_length(loader: DataLoader[Any], batches: Iterator[Any]) -> list[Any]:
    """What is left of a pass once its last step has been taken."""
    most = _MOST + loader.num_workers
    if len(extra := list(islice(batches, most + 1))) > most:
        raise ValueError(
            f"Trainer ends an epoch after len(loader) batches, and the loader has more than {most} "
            "beyond that, which would go unread. Correct the __len__ of the sampler or the stream, "
            "or remove it and pass max_steps."
        )
    return extra


def train_on_too(trainer: Any, planned: int, extra: list[Any], patches: Patches) -> None:
    """Have the last of the next `planned` calls of `training_step` go through `extra` as well."""
    total, gradients = planned + len(extra), trainer.accelerator.gradient_state

    def training_step(stock: Callable[..., Any], model: Any, inputs: Any, *args: Any) -> Any:
        nonlocal planned
        planned, trainer.current_gradient_accumulation_steps = planned - 1, total
        if planned:
            return stock(model, inputs, *args)
        patches.undo()
        gradients._set_sync_gradients(False)  # DeepSpeed would take an optimizer step.
        losses = [stock(model, batch, *args) for batch in (inputs, *extra[:-1])]
        gradients._set_sync_gradients(True)
        losses.append(stock(model, extra[-1], *args))
        for batch in extra:
            trainer.current_flos += float(trainer.floating_point_ops(batch))
            trainer._track_num_input_tokens(batch)
        return sum(losses)

    patches.around(trainer, "training_step", training_step)
