"""Engines turn a stream of jobs into a stream of batches."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader

from seekloader.loading.fetch import Fetcher, Job
from seekloader.loading.options import Options
from seekloader.rng import Borrowed


class Engine(Protocol):
    def run(self, jobs: Iterator[Job]) -> Iterator[tuple[Job, Any]]:
        """Fetch `jobs`, any distance ahead. What an earlier call fetched ahead is discarded."""

    def close(self) -> None:
        """Give up processes and memory. `run` may still be called afterwards."""


class InProcess:
    """Fetches each batch when it is asked for."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._fetch = Fetcher(options)

    def run(self, jobs: Iterator[Job]) -> Iterator[tuple[Job, Any]]:
        scope = nullcontext() if self._options.rng is None else Borrowed()
        if not self._options.pin_memory:
            for job in jobs:
                with scope:
                    batch = self._fetch(job)
                yield job, batch
            return
        slot = _Slot()
        pinned = iter(pinning_loader(slot))
        for job in jobs:
            with scope:
                slot.batch = self._fetch(job)
            yield job, next(pinned)

    def close(self) -> None:
        pass


class _Slot(torch.utils.data.IterableDataset[Any]):
    batch: Any = None

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self.__dict__.pop("batch")


def pinning_loader(batches: torch.utils.data.IterableDataset[Any]) -> DataLoader[Any]:
    """Torch's own pinning, and its warnings, through public API."""
    return DataLoader(
        batches, batch_size=None, collate_fn=unchanged, pin_memory=True, generator=torch.Generator()
    )


def unchanged(batch: Any) -> Any:
    return batch
