"""Streams whose batches are not those that Trainer has planned for."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from itertools import islice, pairwise
from math import ceil
from typing import Any

import torch
from accelerate.utils import pad_across_processes, recursively_apply

from seekloader import Driver
from seekloader.integrations.common import Loader, exchange, leave_uncollated, seeded
from seekloader.integrations.patching import Patches


class Rebatcher:
    """For a stream that is resumed on another split of the global batch into size and accumulation.

    Workers take turns by the batch, so another size would bring other rows into each optimizer
    step. So the saved epoch is read to its end in the saved batches, uncollated, and each step's
    rows are cut into today's. The next epoch is read in today's batches.
    """

    def __init__(self, loader: Loader, ratio: Fraction, accumulation: int) -> None:
        """One saved batch holds the rows of `ratio` of today's."""
        self._loader, self._ratio, self._taken = loader, ratio, int(accumulation / ratio)
        self._driver, self._collate = Driver(loader), loader.collate_fn
        self._prepared = self._driver.info.on_pass
        self._size: int = loader.batch_size or 1
        self._rank_size = self._size * vars(loader)["ranks_in_batch"] // loader.topology.world_size
        self._patches = Patches()

    @classmethod
    def of(cls, loader: Loader, state: Any, accumulation: int) -> "Rebatcher | None":
        """None if the state needs none, or if its batches do not add up to today's steps."""
        ratio = Driver(loader).info.batch_ratio(state)
        if ratio is None or ratio == 1 or (accumulation / ratio).denominator > 1:
            return None
        return cls(loader, ratio, accumulation)

    def __enter__(self) -> None:
        self.begin()

    def __exit__(self, *error: object) -> None:
        self.end()

    def begin(self) -> None:
        """Have the loader give lists of rows, as many as in the saved run."""
        self._patches.enter(self._driver.override(batch_size=int(self._size * self._ratio)))
        leave_uncollated(self._loader, self._patches)
        self._patches.set(self._prepared, "device", None)  # Trainer moves the batches as well.

    def end(self) -> None:
        self._patches.undo()

    def step(self, batches: Iterator[list[Any]]) -> list[Any]:
        """Collective: the batches of the next optimizer step."""
        loader = self._loader
        epoch, position = loader.epoch, loader.position
        taken = list(islice(batches, self._taken))
        rows, count = [row for batch in taken for row in batch], ceil(len(taken) * self._ratio)
        # Ranks must take equally many batches, and only an epoch's last step may have fewer. Each
        # worker may end with a short batch before that, whose step then takes in the next one.
        while count and (fewest := self._fewest(rows)) < count:
            if not (more := next(batches, [])):
                count = fewest
            rows += more
        if loader.epoch > epoch and not self._driver.info.source.per_rank:
            # Trainer ends an epoch by `len(loader)`, so a batch more would be a step of its own.
            count = min(count, ceil(len(rows) / self._rank_size))
        cuts = [len(rows) * index // count for index in range(count + 1)] if count else []
        with seeded(loader, epoch, f"recut {loader.topology.rank}", position):
            return [self._collate(rows[start:stop]) for start, stop in pairwise(cuts)]

    def _fewest(self, rows: list[Any]) -> int:
        """Collective: how many rows the rank with the fewest has."""
        per_rank = self._driver.info.source.per_rank
        sizes: list[int] = exchange(len(rows)) if per_rank else [len(rows)]
        return min(sizes)


# An epoch that has more batches than `len(loader)`, where Trainer ends it.
#
# Each worker ends a stream with a short batch of its own, which no length can foresee. Trainer has
# planned its steps and learning rates by then, so the epoch's last step takes those batches in too.


_MOST = 16  # batches, besides one for each worker


def beyond_length(loader: Loader, batches: Iterator[Any]) -> list[Any]:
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


# Gathering per-sample values when each rank has a stream of its own.
#
# Such streams end on batches of different sizes, which Accelerate's loaders never give. Subclasses
# rely on that: TRL's DPOTrainer gathers a reward for each sample, and would crash or hang.


def allow_uneven_gathers(trainer: Any, loader: Loader, patches: Patches) -> None:
    """Have `accelerator.gather` take tensors of unequal length while the model trains."""

    def gather(stock: Callable[[Any], Any], tensor: Any) -> Any:
        if not trainer.model.training:
            return stock(tensor)
        return recursively_apply(partial(_joined, stock), tensor, error_on_other_type=True)

    if (info := Driver(loader).info).is_stream and info.source.per_rank:
        patches.around(trainer.accelerator, "gather", gather)


def _joined(gather: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.ndim:
        return gather(tensor)
    sizes = gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
    if len(set(sizes)) == 1:
        return gather(tensor)
    parts = gather(pad_across_processes(tensor)).chunk(len(sizes))
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
