"""Engines turn a stream of jobs into a stream of batches."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader

from seekloader.loading.collate import select_rows
from seekloader.loading.fetch import Fetcher, Request
from seekloader.loading.jobs import Job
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
        options, fetch = self._options, self._fetch
        scope = nullcontext() if options.rng is None else Borrowed()
        pin = Pinner() if options.pin_memory else unchanged

        def fetched(job: Job) -> tuple[Job, Any]:
            # A table draws no random numbers, so there is nothing to seed or to put back.
            if fetch.reads_table and (batch := select_rows(fetch.dataset, job.hand.indices)):
                return job, pin(batch)
            with scope:
                batch, replaced = fetch(Request.of(job))
            return job.with_substitutes(replaced) if replaced else job, pin(batch)

        # A generator turns a stray StopIteration into an error. It keeps no batch alive.
        return (fetched(job) for job in jobs)

    def close(self) -> None:
        pass


class Pinner:
    """Pins batches as torch's loader does, or warns as it does that it cannot."""

    def __init__(self) -> None:
        self._slot = _Slot()
        self._pinned = iter(pinning_loader(self._slot))

    def __call__(self, batch: Any) -> Any:
        self._slot.batch = batch
        return next(self._pinned)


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
