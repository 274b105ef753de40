"""Tells the fit's own passes over a train loader from those that a hook makes to look at it."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from seekloader import hooks
from seekloader.integrations._looking import pass_of_a_copy
from seekloader.loading.loader import DataLoader


class Passes:
    """The `_pass_wrapper` of the train loaders. In torch, looking at a loader never moves it."""

    def __init__(self, fit_loop: Any) -> None:
        self.held = False
        """Lightning reads an unsized loader's first batch before its epoch or state is known."""
        self.disturbed: dict[DataLoader[Any], dict[str, Any]] = {}
        """The streams that a hook has read from, with the states to put them back to."""
        self._loop = fit_loop

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the loader is no part of the fit.

    def __call__(self, loader: DataLoader[Any], batches: Iterator[Any]) -> Iterator[Any]:
        combined = self._loop._combined_loader
        if combined is None or not any(loader is each for each in combined.flattened):
            return batches
        if any(caller is combined for caller in hooks.callers()):
            return iter(()) if self.held else batches
        if not isinstance(loader.dataset, IterableDataset):
            return pass_of_a_copy(loader, self._loop.epoch_progress.current.processed)
        if loader.in_order and loader not in self.disturbed:
            self.disturbed[loader] = loader.state_dict()
        return batches

    def put_back(self) -> bool:
        """Undo what hooks have read, and say whether there was any."""
        disturbed, self.disturbed = self.disturbed, {}
        for loader, state in disturbed.items():
            loader.load_state_dict(state)
        return bool(disturbed)
