"""Fetching in torch's worker processes, through a stock DataLoader whose "indices" are jobs."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from seekloader.core.keys import derive_key
from seekloader.loading.engine import unchanged
from seekloader.loading.fetch import Fetcher, Job
from seekloader.loading.options import Options


class Workers:
    """`identity` is (seed, epoch, rank). It seeds the workers themselves, at their start."""

    def __init__(self, options: Options, identity: tuple[int, int, int]) -> None:
        self._options, self._identity = options, identity
        self._jobs = _Jobs()
        self._loader: DataLoader[Any] | None = None

    def run(self, jobs: Iterator[Job]) -> Iterator[tuple[Job, Any]]:
        if self._loader is None:
            self._loader = self._start()
        self._jobs.jobs = jobs
        try:
            yield from self._loader
        except Exception:
            self.close()
            raise

    def close(self) -> None:
        self._loader = None  # Torch ends the workers when their iterator is dropped.

    def _start(self) -> DataLoader[Any]:
        options, generator = self._options, self._options.generator
        if options.rng is not None:
            # Without a generator, torch would draw the workers' seeds from the loop's stream.
            generator = torch.Generator().manual_seed(derive_key(*self._identity, "workers"))
        return DataLoader(
            _Host(Fetcher(options), options.worker_init_fn),
            batch_size=None,
            sampler=self._jobs,
            collate_fn=unchanged,
            num_workers=options.num_workers,
            prefetch_factor=options.prefetch_factor,
            persistent_workers=True,
            worker_init_fn=_init_worker,
            multiprocessing_context=options.multiprocessing_context,
            generator=generator,
            timeout=options.timeout,
            pin_memory=options.pin_memory,
            in_order=options.in_order,
        )


class _Jobs:
    jobs: Iterator[Job]

    def __iter__(self) -> Iterator[Job]:
        return self.jobs


class _Host(Dataset[Any]):
    def __init__(self, fetch: Fetcher, init: Callable[[int], None] | None) -> None:
        self.fetch, self.init = fetch, init

    def __getitem__(self, job: Job) -> tuple[Job, Any]:
        return job, self.fetch(job)


def _init_worker(worker_id: int) -> None:
    info = get_worker_info()
    assert info is not None and isinstance(info.dataset, _Host)
    host = info.dataset
    object.__setattr__(info, "dataset", host.fetch.dataset)  # User code must find its own dataset.
    if host.init is not None:
        host.init(worker_id)
