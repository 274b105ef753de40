"""Putting batches in pinned memory."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset


class Pinner:
    """Pins batches with torch's own loader, which warns if there is no accelerator."""

    def __init__(self) -> None:
        self._slot = _Slot()
        arguments: Any = {"collate_fn": _unchanged, "generator": torch.Generator()}
        with torch.device("cpu"):  # Torch draws a seed here, on the default device.
            self._pinned = iter(DataLoader(self._slot, None, pin_memory=True, **arguments))

    def __call__(self, batch: Any) -> Any:
        self._slot.batch = batch
        return next(self._pinned)


class _Slot(IterableDataset[Any]):
    batch: Any = None

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self.__dict__.pop("batch")


def _unchanged(batch: Any) -> Any:
    return batch
