"""`accelerator.skip_first_batches`, which the usual resume loop calls after `load_state`."""

from typing import Any

from seekloader.loading.indexed import IndexedFeed
from seekloader.loading.loader import DataLoader


class SkipFirstBatches:
    """Stands in for the method on an Accelerator that has prepared one of our loaders."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __call__(self, dataloader: Any, num_batches: int = 0) -> Any:
        if isinstance(dataloader, DataLoader) and _batches_behind(dataloader) == num_batches:
            return dataloader
        # With one of our loaders this raises, and names the fix.
        stock = type(self._accelerator).skip_first_batches
        return stock(self._accelerator, dataloader, num_batches)


def _batches_behind(loader: DataLoader[Any]) -> int | None:
    """How many of its epoch's batches the next pass leaves out, if that is known."""
    feed = loader._feed
    if not isinstance(feed, IndexedFeed):
        return None if loader.position else 0
    if feed.tracker.ledger.progress.upcoming.position != loader.position:
        return None  # A pass was left early, so the next one starts an epoch.
    try:
        return len(loader) - loader.remaining
    except TypeError:
        return None if loader.position else 0
