"""Gathering per-sample values when each rank has a stream of its own.

Such streams end on batches of different sizes, which Accelerate's loaders never give. Subclasses
rely on that: TRL's DPOTrainer gathers a reward for each sample, and would crash or hang.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accelerate.utils import pad_across_processes, recursively_apply
from torch.utils.data import IterableDataset

from seekloader.integrations._patching import Patches
from seekloader.loader import control
from seekloader.loader.data_loader import DataLoader


def allow_uneven_gathers(trainer: Any, loader: DataLoader[Any], patches: Patches) -> None:
    """Have `accelerator.gather` take tensors of unequal length while the model trains."""

    def gather(stock: Callable[[Any], Any], tensor: Any) -> Any:
        if not trainer.model.training:
            return stock(tensor)
        return recursively_apply(partial(_joined, stock), tensor, error_on_other_type=True)

    if isinstance(loader.dataset, IterableDataset) and control.per_rank(loader):
        patches.around(trainer.accelerator, "gather", gather)


def _joined(gather: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.ndim:
        return gather(tensor)
    sizes = gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
    if len(set(sizes)) == 1:
        return gather(tensor)
    parts = gather(pad_across_processes(tensor)).chunk(len(sizes))
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
