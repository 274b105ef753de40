"""An evaluation's pass over a loader, in which each batch is all real or all padding.

A metric cannot be told to leave out one row of a batch, but a whole step can be undone. All ranks
still take the same steps with batches of one size, which a collective in the step needs.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import islice, pairwise
from math import inf
from typing import Any, NamedTuple

import torch
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from seekloader import Driver
from seekloader.integrations.common import Loader, exchange, leave_uncollated, seeded
from seekloader.integrations.lightning.loaders import FitPasses, batches_of, limited
from seekloader.integrations.patching import Patches
from seekloader.loader.driver import BatchInfo


def is_padding(step: BatchInfo | None) -> bool:
    """Whether every row of a batch is a repeat."""
    return step is not None and 0 < len(step.indices) <= step.padding


class ReadBatch(NamedTuple):
    """What is known of a batch that Lightning has read."""

    loader: Loader
    step: BatchInfo
    is_uneven: bool
    """Whether this rank's batch is padding, or another's is known to be."""
    is_first: bool


class EvaluationPass:
    """What Lightning iterates in place of the loader. It is the hook of its own pass."""

    def __init__(self, loader: Loader, epoch: int, can_talk: bool, pads: bool) -> None:
        """Without `pads`, a loader with tail="exact" keeps that."""
        self.loader, self._epoch, self._can_talk = loader, epoch, can_talk
        self.waiting: deque[ReadBatch] = deque()
        self.on_batch: Callable[[ReadBatch], None] = self.waiting.append
        self.repeats: str | None = None
        """If the loader has been given before: whether it is read "after" or "beside" that."""
        self._pads = pads or loader.tail != "exact"
        self._cuts = _may_mix_padding(loader)
        self._count = 0
        self._uncut: BatchInfo | None = None
        on_pass = Driver(loader).info.on_pass  # The fit may train on it too.
        self._passes = on_pass if isinstance(on_pass, FitPasses) else None
        if self._passes is None:  # An evaluation never depends on how many came before it.
            loader.set_epoch(epoch)

    def __len__(self) -> int:
        if self._cuts:
            raise TypeError("It is not known how many of a stream's steps will be cut in two.")
        with self._dealing():
            return len(self.loader)

    def limited(self, limit: float) -> float:
        """The number of steps under one of Trainer's `limit_*_batches`."""
        if self._cuts and isinstance(limit, float):
            return inf if limit == 1 else limited(batches_of(self.loader), limit)
        return limited(batches_of(self), limit)

    def __iter__(self) -> Iterator[Any]:
        loader = self.loader
        if self.repeats == "after" and self._passes is None:
            loader.set_epoch(self._epoch)
        with self._dealing(), Patches() as patches:  # A pass reads its settings as it begins.
            collate = leave_uncollated(loader, patches) if self._cuts else loader.collate_fn
            patches.on_pass(loader, lambda _: self._open(collate))
            batches = iter(loader)
            first = list(islice(batches, 1))
        if first:
            yield first.pop()
            yield from batches

    def hand_over(self, batch: Any, step: BatchInfo) -> Any:
        if self._cuts:
            self._uncut = step
        else:
            dealt = len(step.span.ends) or step.span.size
            self._note(step, step.layout.tail == "alone" and dealt < step.layout.world_size)
        return batch

    def close(self) -> None:
        pass

    def _dealing(self) -> Any:
        return Driver(self.loader).override(pad_alone=self._pads)

    def _note(self, step: BatchInfo, is_uneven: bool) -> None:
        self._count += 1
        self.on_batch(ReadBatch(self.loader, step, is_uneven or is_padding(step), self._count == 1))

    def _open(self, collate: Callable[[Any], Any]) -> Iterator[Any]:
        batches = None
        if self.repeats == "beside":
            batches = Driver(self.loader).open_pass(self, side_epoch=self._epoch)
        elif self._passes is not None:
            batches = self._passes.open(self.loader, self._epoch, self)
        if batches is None:
            batches = Driver(self.loader).open_pass(self)
        return self._cut(batches, collate) if self._cuts else batches

    def _cut(self, batches: Iterator[Any], collate: Callable[[Any], Any]) -> Iterator[Any]:
        """A stream cannot be dealt anew, so its rows arrive as lists and are collated here."""
        loader = self.loader
        for rows in batches:
            step = self._uncut
            assert step is not None
            own = len(rows) - step.padding, len(rows)
            sizes = exchange(own, loader.topology.group) if self._can_talk else [own]
            for piece, padding, is_uneven in _pieces(own, sizes):
                indices, positions = step.indices[piece], step.positions[piece]
                part = step._replace(indices=indices, positions=positions, padding=0)
                seeding = seeded(loader, step.epoch, "collate", int(positions[0]))
                with seeding if loader.rng else nullcontext():
                    batch = collate(rows[piece])
                self._note(part._replace(padding=len(indices)) if padding else part, is_uneven)
                yield batch


def _may_mix_padding(loader: Loader) -> bool:
    """Whether it is a stream whose batches may hold both real rows and repeats."""
    if not Driver(loader).info.is_stream or loader.topology.world_size == 1:
        return False
    padded = loader.tail != "exact" and (loader.batch_size or 1) > 1
    return padded and bool(Driver(loader).info.loader_splits)


def _pieces(own: tuple[int, int], sizes: list[Any]) -> Iterator[tuple[slice, bool, bool]]:
    """Cut a step wherever some rank's real rows end. `sizes` has each rank's real and all rows.

    Yields this rank's rows of each piece, whether they are padding, and whether any rank's are.
    """
    real, size = own
    counts = [count for count, _ in sizes]
    ends = {count for count, rows in sizes if 0 < count < rows}
    for start, end in pairwise([0, *sorted(ends | {max(counts) or size})]):
        if start < real:
            yield slice(start, min(end, real)), False, min(counts) <= start
        else:
            yield slice(0, min(end - start, size)), True, True


# Keeping a step of padding out of `self.log` and torchmetrics.


_PADDING = "_seekloader_padding"
_HOLDERS = (torch.nn.Module, dict, list, tuple)


class PausableMetrics:
    """Those of one loop. Between `pause` and `resume`, they count nothing."""

    def __init__(self, trainer: Any, results: Any, patches: Patches) -> None:
        self._trainer, self._results, self._patches = trainer, results, patches
        self._before: list[_MetricSnapshot] | None = None
        self.before_sync: Callable[[], object] | None = None
        """Called before a value that is logged for the step is reduced over the ranks."""
        self.need_equal_steps = False
        """Whether one of them has a list that the ranks exchange entry by entry."""

    def attach(self) -> None:
        """On all ranks, before a pass that is split."""
        if "update_metrics" not in vars(self._results):
            self._patches.around(self._results, "update_metrics", self._update)
        for metric in _metrics_of(self._trainer):
            states = metric._defaults.items()
            lists = (name for name, default in states if isinstance(default, list))
            if not any(metric._reductions[name] is None for name in lists):
                continue
            self.need_equal_steps = True
            if metric.dist_sync_fn is None:
                self._patches.set(metric, "dist_sync_fn", _gather_without_padding)

    def pause(self) -> None:
        if self._before is None:
            self._before = [_MetricSnapshot(metric) for metric in _metrics_of(self._trainer)]

    def resume(self, undo: bool = True) -> None:
        before, self._before = self._before, None
        for snapshot in before if before and undo else ():
            snapshot.restore()

    def _update(self, lightnings: Callable[..., None], key: str, value: Any, size: int) -> None:
        logged = self._results[key]
        if not logged.is_tensor:
            return lightnings(key, value, size)
        meta = logged.meta
        if meta.on_step and meta.sync.should and self.before_sync is not None:
            self.before_sync()
        if meta.is_mean_reduction:  # Lightning would truncate its mean over the ranks.
            logged.cumulated_batch_size = logged.cumulated_batch_size.to(logged.value.dtype)
        # A rank that has had no real row, and asks no other rank, would be left with 0 / 0.
        counts = self._before is None or not (meta.sync.should or logged.update_called)
        kept = {} if counts else {name: getattr(logged, name) for name in logged._defaults}
        lightnings(key, value, size)
        if meta.on_epoch:
            vars(logged).update(kept)
        return None


class _MetricSnapshot:
    def __init__(self, metric: Metric) -> None:
        self._metric, self._updates = metric, metric._update_count
        self._states = {name: getattr(metric, name) for name in metric._defaults}
        self._values = {
            name: list(state) if isinstance(state, list) else state.clone()
            for name, state in self._states.items()
        }

    def restore(self) -> None:
        metric = self._metric
        for name, value in self._values.items():
            if isinstance(value, list):
                added = getattr(metric, name)[len(value) :]
                joined = metric._reductions[name] is not None
                value = value + [each for entry in added for each in _emptied(entry, joined)]
            elif not self._states[name].is_inference():  # A clone made in inference mode would be.
                value = self._states[name].detach().copy_(value)
            setattr(metric, name, value)
        metric._computed, metric._update_count = None, self._updates or metric._update_count


def _emptied(entry: Any, joined: bool) -> list[Any]:
    """What stays of an entry in a metric's list. Ranks must agree on its length and dtype."""
    if not isinstance(entry, torch.Tensor):
        return [()] if isinstance(entry, tuple) else []
    if entry.ndim or joined:
        return [torch.atleast_1d(entry)[:0]]
    setattr(entry, _PADDING, True)
    return [entry]


def _gather_without_padding(tensor: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    parts = gather_all_tensors(tensor, group)
    if tensor.ndim:
        return parts
    flag = torch.tensor(int(hasattr(tensor, _PADDING)), device=tensor.device)
    flags = gather_all_tensors(flag, group)
    return [part for part, is_padding in zip(parts, flags, strict=True) if not is_padding]


def _metrics_of(trainer: Any) -> Iterator[Metric]:
    """Those that the module and the callbacks hold, also in plain lists and dicts."""
    roots = [trainer.lightning_module, *(vars(each) for each in trainer.callbacks)]
    seen: set[int] = set()
    while roots:
        if id(holder := roots.pop()) in seen:
            continue
        seen.add(id(holder))
        if isinstance(holder, Metric):
            yield holder
        if isinstance(holder, torch.nn.Module):
            holder = vars(holder)
        values = holder.values() if isinstance(holder, dict) else holder
        roots += [each for each in values if isinstance(each, _HOLDERS)]
