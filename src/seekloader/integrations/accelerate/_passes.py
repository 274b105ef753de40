"""Following the passes over a prepared loader, and which of them are trained on."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from seekloader.loader import control
from seekloader.loader.data_loader import DataLoader

_events = count(1)


@dataclass
class Passes:
    """Watches a prepared loader."""

    device: torch.device | None
    non_blocking: bool
    opened: int = 0
    """Among the events of all loaders: when the latest pass to give a batch was opened."""
    handed: int = 0
    """When it gave its latest batch."""
    batches: int = 0
    is_trained: bool = False
    """Whether any of the loader's passes has been trained on."""
    check: Callable[[DataLoader[Any]], None] | None = None
    """The next pass opens only once this has not raised."""

    def __call__(self, loader: DataLoader[Any]) -> control.PassHook:
        if self.check is not None:
            self.check(loader)
            self.check = None
        return _Pass(self, loader)

    def to_device(self, batch: Any) -> Any:
        from accelerate.utils import send_to_device

        return send_to_device(batch, self.device, self.non_blocking) if self.device else batch


def passes_of(loader: Any) -> Passes | None:
    """None for anything but a prepared loader of ours."""
    watcher = control.watcher_of(loader) if isinstance(loader, DataLoader) else None
    return watcher if isinstance(watcher, Passes) else None


def note_training(running: list[Any]) -> None:
    """A loss has been backpropagated while these loaders were in a pass."""
    ours = [(loader, passes) for loader in running if (passes := passes_of(loader))]
    for loader, passes in ours:
        # Zipped passes are all opened first. A look whose iterator is kept was over by then.
        if passes.batches == 1 and any(passes.handed < other.opened for _, other in ours):
            continue
        passes.is_trained = True
        if passes.batches == 1 and loader.auto_commit:
            control.count_as_trained(loader)


class _Pass:
    """Moves batches to the device, and tells `accumulate` and `gather_for_metrics` of the last."""

    def __init__(self, passes: Passes, loader: DataLoader[Any]) -> None:
        from accelerate.state import GradientState

        self._passes, self._loader, self._gradients = passes, loader, GradientState()
        self._opened, self._is_running = next(_events), False

    def hand_over(self, batch: Any, step: control.BatchInfo) -> Any:
        passes, loader = self._passes, self._loader
        if not self._is_running:
            self._is_running, passes.opened, passes.batches = True, self._opened, 0
            self._gradients._remove_dataloader(loader)
            self._gradients._add_dataloader(loader)
        passes.handed, passes.batches = next(_events), passes.batches + 1
        loader.end_of_dataloader, loader.remainder = step.ends_pass, control.remainder(loader, step)
        return passes.to_device(batch)

    def close(self) -> None:
        was_running, self._is_running = self._is_running, False
        if was_running and self._opened == self._passes.opened and self._gradients.initialized:
            self._gradients._remove_dataloader(self._loader)
