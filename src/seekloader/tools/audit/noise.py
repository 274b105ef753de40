"""`same-noise`: which random numbers each worker draws, and whether two draw the same.

A probe is copied into each worker along with the dataset. There it notes where the generators
stand after each of a few reads, and writes that to a file for the parent to compare. It does not
change what the loader gives.
"""

import json
import os
import random
import tempfile
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from seekloader.objects.generators import get_state
from seekloader.tools.audit.baseline import Baseline, examples
from seekloader.tools.audit.describe import (
    LEAVE_RNG,
    advance,
    listed,
    owned_generators,
    seeding_fix,
)
from seekloader.tools.audit.launch import Heartbeat, Launcher
from seekloader.tools.audit.parts import LoaderParts
from seekloader.tools.audit.report import Finding
from seekloader.tools.audit.row_ids import (
    DatasetProxy,
    RowId,
    awaited,
    digest,
    read_samples,
    real_dataset,
    stand_in,
)
from seekloader.tools.audit.runs import CheckedLoader, CheckOptions, RecordedPass, rows_of

_READS = 2
"""A trace is this many reads long. Two show that a generator goes on, and is not seeded anew."""
_OPENING, _PROBED_BATCHES, _MOST_PERTURBED = 8, 3, 4
_MOST_ROUNDS = 16  # A transform may leave most reads as they are.
_PYTHON: Any = random.random
_NUMPY: Any = np.random.random
_GLOBAL_GENERATORS = {
    "the global generator of random": _PYTHON.__self__,
    "NumPy's global generator": _NUMPY.__self__,
    "torch's global generator": torch.default_generator,
}


class NoiseTrace(NamedTuple):
    """What one process saw of its first reads."""

    rank: int
    epoch: int
    worker: int | None
    moved: dict[str, list[str]]
    """For each generator that went on from read to read, its states."""
    values: list[str] | None
    """What the same rows held in each read. None for a stream, which has no row twice."""
    error: str | None = None


_Pair = tuple[NoiseTrace, NoiseTrace]


def check_noise(launcher: Launcher, options: CheckOptions, baseline: Baseline) -> list[Finding]:
    """Start the loader again under a probe. That also shows whether a stream replays."""
    facts = baseline.facts
    if not facts.is_dataloader or not (facts.workers or facts.stream or options.ranks > 1):
        return []
    seen = baseline.runs[0].epochs[0].batches if baseline.by_index else []
    batches = [batch.rows for batch in seen[:: len(seen) // _PROBED_BATCHES + 1]]
    if not all(type(row) is int for batch in batches for row in batch):
        batches = []  # Only a number's id is the index itself.

    def probe(perturbed: str | None) -> tuple[list[RecordedPass], list[NoiseTrace]]:
        with tempfile.TemporaryDirectory(prefix="seekloader-check-") as folder:
            job = partial(_run_probed, options, folder, batches, perturbed)
            results, failure = launcher.run(options.ranks, job)
            if failure is None:
                files = sorted(Path(folder).glob("*.json"))
                return results[0], [NoiseTrace(*json.loads(file.read_text())) for file in files]
        baseline.notes.append(f"`same-noise` was not checked: {failure.what}")
        return [], []

    def makes_noise(generator: str) -> bool:
        perturbed, _ = probe(generator)
        alike = all(map(_begin_alike, openings, perturbed))
        return bool(perturbed) and alike and perturbed != openings

    openings, traces = probe(None)
    if openings and facts.stream and facts.in_order:
        firsts = (run.epochs[0] for run in baseline.processes)
        baseline.replays = all(map(_begin_alike, firsts, openings))
    finding = _judge(baseline, traces, makes_noise)
    return [] if finding is None else [finding]


def _begin_alike(one: RecordedPass, other: RecordedPass) -> bool:
    return all(a.rows == b.rows for a, b in zip(one.batches, other.batches, strict=False))


def _judge(
    baseline: Baseline, traces: list[NoiseTrace], makes_noise: Callable[[str], bool]
) -> Finding | None:
    """Find processes in which a generator went through the same states, and changed values.

    `makes_noise` tries that for a stream's generator, which may decide the order and no more.
    """
    if error := next((trace.error for trace in traces if trace.error), None):
        baseline.notes.append(f"`same-noise` was not checked. Reading a batch again raised {error}")
        return None
    facts, ranks = baseline.facts, {run.rank for run in baseline.runs}
    traces = [t for t in traces if t.rank in ranks and (t.values is None or len(set(t.values)) > 1)]
    within = list(_pairs(traces, lambda trace: trace.rank))
    names = _shared(baseline, within)
    if facts.stream:
        names = [name for name in names[:_MOST_PERTURBED] if makes_noise(name)]
    if not names:
        baseline.notes += _doubts(baseline, traces, within)
        return None

    alike = [pair for pair in within if set(_shared(baseline, [pair])) & set(names)]
    workers = {t.worker for pair in alike if pair[0].epoch == pair[1].epoch for t in pair}
    by_epoch = any(one.epoch != other.epoch for one, other in alike)
    harms = [f"{len(workers)} workers repeat each other's noise"] * bool(workers)
    harms += ["the new workers of epoch 1 repeat the noise of epoch 0"] * by_epoch
    summary = f"{', and '.join(harms)}: they draw the same random numbers."
    if owned := [name for name in names if name not in _GLOBAL_GENERATORS]:
        cause = f"Workers start with equal copies of a generator: {listed(owned)}."
        is_off = facts.is_ours and not facts.seeds_noise
        fix = LEAVE_RNG if is_off else seeding_fix(facts.is_ours, facts.stream)
    else:
        cause = f"Workers seed {' and '.join(names)} alike, most often in worker_init_fn."
        fix = "Remove that seeding, or seed from get_worker_info().seed, which always differs."
    counts = {"workers": len(workers), "epochs": 1 + by_epoch, "generators": len(names)}
    rows = examples(rows_of(baseline.runs[0].epochs[0]))
    return Finding("same-noise", summary[0].upper() + summary[1:], counts, rows, cause, fix)


def _doubts(baseline: Baseline, traces: list[NoiseTrace], within: list[_Pair]) -> Iterator[str]:
    """Repeats that may well be meant."""
    if baseline.facts.stream:
        return
    if any(one.values == other.values and not one.moved for one, other in within):
        yield (
            "Rows change from one read to the next, and alike in all workers, but no generator of "
            "random, NumPy or torch moves. If that is noise, workers repeat it: seed its source."
        )
    if names := _shared(baseline, list(_pairs(traces, lambda trace: (trace.epoch, trace.worker)))):
        owned = [name for name in names if name not in _GLOBAL_GENERATORS]
        fix = "Add the rank to its seed."
        if owned and baseline.facts.is_ours:
            fix = LEAVE_RNG
        yield f"The ranks draw the same noise, each for its own rows, from {listed(names)}. {fix}"


def _pairs(traces: list[NoiseTrace], group: Callable[[NoiseTrace], Hashable]) -> Iterator[_Pair]:
    return ((one, other) for one, other in combinations(traces, 2) if group(one) == group(other))


def _shared(baseline: Baseline, pairs: list[_Pair]) -> list[str]:
    """The generators that went the same way in both traces of some pair."""
    # The probe runs in a first reading, which our loader discards if it draws from any of these.
    seeded = baseline.facts.seeds_noise and not baseline.facts.stream
    found = (
        name
        for one, other in pairs
        for name, states in one.moved.items()
        if other.moved.get(name) == states and (name in _GLOBAL_GENERATORS or not seeded)
    )
    return list(dict.fromkeys(found))


def _run_probed(
    options: CheckOptions,
    folder: str,
    batches: list[list[RowId]],
    perturbed: str | None,
    heartbeat: Heartbeat,
) -> Iterator[RecordedPass]:
    """Start a new loader under a `NoiseProbe`, which reads `batches`. Yields how epoch 0 begins."""
    run = CheckedLoader(options, heartbeat)
    batching = run.parts.innermost.batch_sampler is not None
    indices = [b if batching or len(b) > 1 else b[0] for b in batches]
    probe = NoiseProbe(folder, indices, perturbed)
    probe.attach(run.parts, run.collate)
    steps = max((_READS + 1) * run.facts.workers, _OPENING if run.facts.stream else _READS)
    run.set_epoch(0)
    # Where nobody names the epoch, only a whole pass is sure to bring the next.
    first = run.take("epoch 0 for its noise", steps if options.set_epoch else None)
    if run.facts.workers and perturbed is None:
        probe.epoch = 1
        run.set_epoch(1)
        run.take("epoch 1 for its noise", steps)
    yield RecordedPass(first.batches[:steps], whole=False)


class NoiseProbe:
    """`batches` are the indices to read. `perturbed` names a generator to put off its course."""

    def __init__(self, folder: str, batches: list[Any], perturbed: str | None) -> None:
        self.epoch, self._rank = 0, dist.get_rank()
        self._folder, self._batches, self._perturbed = folder, batches, perturbed
        self._states: list[dict[str, str]] = []

    def attach(self, parts: LoaderParts, collate: Callable[[Any], Any]) -> None:
        """`collate` is the user's own."""
        loader = parts.innermost
        self._dataset, self._collate = real_dataset(loader.dataset), collate
        self._batching = loader.batch_sampler is not None
        if parts.is_stream:
            self._then, loader.collate_fn = loader.collate_fn, self.collate
        else:
            stand_in(parts, _Probed(loader.dataset, self))
        parts.reread_settings()

    def collate(self, samples: Any) -> Any:
        """Stands in for a stream's `collate_fn`."""
        batch = self._then(samples)
        if self._perturbed is not None:
            advance(self._generators().get(self._perturbed))
        elif len(self._states) < _READS:
            self._note_states()
            if len(self._states) == _READS:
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
            while len(values) < _READS or (
                self._moved() and len(set(values)) == 1 and len(values) < _MOST_ROUNDS
            ):
                values.append(digest([self._read(indices) for indices in batches]).hex())
                if len(self._states) < _READS:
                    self._note_states()
        except Exception as error:
            self._states = [{}] * _READS
            self._write(None, f"{type(error).__name__}: {error}")
        else:
            self._write(values)

    def _read(self, indices: Any) -> bytes:
        dataset = self._dataset
        samples = (
            read_samples(dataset, list(indices)) if self._batching else awaited(dataset[indices])
        )
        return digest(self._collate(samples))

    def _generators(self) -> dict[str, Any]:
        # Looked for each time, since a read may put a new generator in an old one's place.
        return owned_generators(self._dataset, self._collate) | _GLOBAL_GENERATORS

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
        trace = NoiseTrace(self._rank, self.epoch, worker, self._moved(), values, error)
        path = Path(self._folder, f"{self._rank}-{self.epoch}-{worker}.{os.getpid()}")
        path.write_text(json.dumps(trace))
        path.replace(path.with_suffix(".json"))  # A worker may be ended at any moment.


class _Probed(DatasetProxy):
    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        self._own.read_in_rounds([index] if self._own._batching else index)
        return awaited(self._real[index])

    def __getitems__(self, indices: list[Any]) -> Any:
        self._own.read_in_rounds(indices)
        return super().__getitems__(indices)
