"""Watching which random numbers each worker draws, without changing what the loader gives.

A probe is copied into each worker along with the dataset. There it notes where the generators
stand after each of a few reads, and writes that to a file for the parent to compare.
"""

import json
import os
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from seekloader.objects.generators import get_state
from seekloader.tools.audit.exactness import advance, owned_generators
from seekloader.tools.audit.tags import StandIn, digest, real_dataset
from seekloader.tools.audit.wrappers import Anatomy, reread_settings

READS = 2
"""A trace is this many reads long. Two show that a generator goes on, and is not seeded anew."""
_MOST_ROUNDS = 16  # A transform may leave most reads as they are.
_PYTHON: Any = random.random
_NUMPY: Any = np.random.random
GLOBAL = {
    "the global generator of random": _PYTHON.__self__,
    "NumPy's global generator": _NUMPY.__self__,
    "torch's global generator": torch.default_generator,
}


class Trace(NamedTuple):
    """What one process saw of its first reads."""

    rank: int
    epoch: int
    worker: int | None
    moved: dict[str, list[str]]
    """For each generator that went on from read to read, its states."""
    values: list[str] | None
    """What the same rows held in each read. None for a stream, which has no row twice."""
    error: str | None = None


class Probe:
    """`batches` are the indices to read. `jolted` names a generator to put off its course."""

    def __init__(self, folder: str, batches: list[Any], jolted: str | None) -> None:
        self.epoch, self._rank = 0, dist.get_rank()
        self._folder, self._batches, self._jolted = folder, batches, jolted
        self._states: list[dict[str, str]] = []

    def attach(self, anatomy: Anatomy, collate: Callable[[Any], Any]) -> None:
        """`collate` is the user's own."""
        base = anatomy.base
        self._dataset, self._collate = real_dataset(base.dataset), collate
        self._batching = base.batch_sampler is not None
        if anatomy.is_stream:
            self._then, base.collate_fn = base.collate_fn, self.collate
        else:
            vars(base)["dataset"] = _Probed(base.dataset, self)
        reread_settings(anatomy)

    def collate(self, samples: Any) -> Any:
        """Stands in for a stream's `collate_fn`."""
        batch = self._then(samples)
        if self._jolted is not None:
            advance(self._generators().get(self._jolted))
        elif len(self._states) < READS:
            self._note_states()
            if len(self._states) == READS:
                self._write(None)
        return batch

    def read_in_rounds(self, asked: Any) -> None:
        """Before a process's first fetch, read the same rows again and again.

        Only noise can then differ between rounds and between workers, and draws that depend on
        the row cannot put two copies of a generator out of step.
        """
        if self._states:
            return
        batches, values = self._batches or [asked], list[str]()
        try:
            while len(values) < READS or (
                self._moved() and len(set(values)) == 1 and len(values) < _MOST_ROUNDS
            ):
                values.append(digest([self._read(indices) for indices in batches]).hex())
                if len(self._states) < READS:
                    self._note_states()
        except Exception as error:
            self._states = [{}] * READS
            self._write(None, f"{type(error).__name__}: {error}")
        else:
            self._write(values)

    def _read(self, indices: Any) -> bytes:
        dataset = self._dataset
        if not self._batching:
            return digest(self._collate(dataset[indices]))
        read_many = getattr(dataset, "__getitems__", None)
        samples = read_many(list(indices)) if read_many else [dataset[i] for i in indices]
        return digest(self._collate(samples))

    def _generators(self) -> dict[str, Any]:
        # Looked for each time, since a read may put a new generator in an old one's place.
        return owned_generators(self._dataset, self._collate) | GLOBAL

    def _note_states(self) -> None:
        found = self._generators().items()
        self._states.append({name: digest(get_state(one)).hex() for name, one in found})

    def _moved(self) -> dict[str, list[str]]:
        first, last = self._states
        return {
            name: [state, last[name]]
            for name, state in first.items()
            if last.get(name, state) != state
        }

    def _write(self, values: list[str] | None, error: str | None = None) -> None:
        worker = None if (info := get_worker_info()) is None else info.id
        trace = Trace(self._rank, self.epoch, worker, self._moved(), values, error)
        path = Path(self._folder, f"{self._rank}-{self.epoch}-{worker}.{os.getpid()}")
        path.write_text(json.dumps(trace))
        path.replace(path.with_suffix(".json"))  # A worker may be ended at any moment.


def read_traces(folder: str) -> list[Trace]:
    return [Trace(*json.loads(path.read_text())) for path in sorted(Path(folder).glob("*.json"))]


class _Probed(StandIn):
    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        self._own.read_in_rounds([index] if self._own._batching else index)
        return self._real[index]

    def __getitems__(self, indices: list[Any]) -> Any:
        self._own.read_in_rounds(indices)
        return super().__getitems__(indices)
