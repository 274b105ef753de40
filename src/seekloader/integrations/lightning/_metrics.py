"""Keeping a step of padding out of `self.log` and torchmetrics."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from seekloader.integrations._patching import Patches

_PADDING = "_seekloader_padding"
_HOLDERS = (torch.nn.Module, dict, list, tuple)


class Metrics:
    """Those of one loop. Between `pause` and `resume`, they count nothing."""

    def __init__(self, trainer: Any, results: Any, patches: Patches) -> None:
        self._trainer, self._results, self._patches = trainer, results, patches
        self._before: list[_Snapshot] | None = None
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
            self._before = [_Snapshot(metric) for metric in _metrics_of(self._trainer)]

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


class _Snapshot:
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
