"""Tells the fit's own passes over a train loader from those that a hook makes to look at it."""

from collections.abc import Iterator
from typing import Any

from seekloader.integrations._base import SidePasses
from seekloader.integrations.lightning._seams import TRAINERS
from seekloader.loading.loader import DataLoader
from seekloader.recognise import calls_from, owners

_COMBINERS = [f"{name}.utilities.combined_loader" for name in TRAINERS]


class Passes(SidePasses):
    """Watches the train loaders."""

    def __init__(self, fit_loop: Any) -> None:
        super().__init__()
        self.held = False
        """Lightning reads an unsized loader's first batch before its epoch or state is known."""
        self._loop = fit_loop

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the loader is no part of the fit.

    def __call__(self, loader: DataLoader[Any]) -> Iterator[Any] | None:
        combined = self._loop._combined_loader
        if combined is None or not any(loader is each for each in combined.flattened):
            return None
        # Lightning opens a new lap of a loader that cycles in the middle of a step.
        if any(caller is combined for caller in owners(calls_from(*_COMBINERS))):
            return iter(()) if self.held else None
        return self.open(loader, self._loop.epoch_progress.current.processed)
