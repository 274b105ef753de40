"""How many optimizer steps and epochs a run has left, counted from the loader's place.

Trainer divides `global_step` by the steps of an epoch, which holds only while all epochs, past and
future, have the same number.
"""

from math import ceil
from typing import Any

from seekloader.core.history import Place
from seekloader.loading.indexed import IndexedFeed
from seekloader.loading.loader import DataLoader

_COUNTED_EPOCHS = 64


class Schedule:
    """For a loader with a length."""

    def __init__(self, loader: DataLoader[Any], accumulation: int) -> None:
        self._loader, self._accumulation = loader, accumulation
        self._counts: dict[int, int] = {}
        feed = loader._feed
        source = feed.tracker.source if isinstance(feed, IndexedFeed) else None
        # Only an order that makes its own batches can tell how many another epoch has.
        self._counted = _COUNTED_EPOCHS if source and source.pure and source.batched else 0

    def updates(self, batches: int) -> int:
        return -(-batches // self._accumulation)

    def steps_until(self, epochs: float, epoch: int = 0, left: int | None = None) -> int:
        """The steps to the end of `epochs` epochs, from where `epoch` has `left` batches left."""
        whole = int(epochs)
        if epoch >= epochs:
            return 0
        steps = sum(self._of(number) for number in range(epoch, min(whole, self._counted)))
        if later := max(whole - max(epoch, self._counted), 0):
            steps += later * self._of(whole)
        if whole < epochs:
            steps += ceil(epochs * self._of(whole)) - whole * self._of(whole)  # as Trainer rounds
        return max(steps - self._done(epoch, left), 0)

    def epochs_for(self, steps: int, epoch: int = 0, left: int | None = None) -> int:
        """The number of epochs that the run has begun after `steps` more steps."""
        steps += self._done(epoch, left)
        while steps > 0 and epoch < self._counted:
            steps, epoch = steps - self._of(epoch), epoch + 1
        if steps <= 0:
            return epoch
        # Later epochs are only estimated, and a spare one costs nothing: max_steps ends the run.
        return epoch + -(-steps // self._of(epoch)) * (2 if self._counted else 1)

    def _done(self, epoch: int, left: int | None) -> int:
        return 0 if left is None else self._of(epoch) - self.updates(left)

    def _of(self, epoch: int) -> int:
        """The steps of a whole epoch. Beyond those that are counted, the most that any had."""
        if not self._counted:
            return max(self.updates(len(self._loader)), 1)
        if epoch >= self._counted:
            return max(self._of(number) for number in range(self._counted))
        if epoch not in self._counts:
            feed = self._loader._feed
            assert isinstance(feed, IndexedFeed)
            batches = feed.tracker.count(*feed.dealing(), Place(epoch))
            self._counts[epoch] = max(self.updates(batches), 1)
        return self._counts[epoch]
