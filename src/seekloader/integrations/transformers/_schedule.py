"""How many optimizer steps and epochs a run has left, counted from the loader's place.

Trainer divides `global_step` by the steps of an epoch, which holds only if the batch size has never
changed.
"""

from math import ceil
from typing import NamedTuple


class Schedule(NamedTuple):
    """A run from inside `epoch`, which has `left` of its `batches` to go."""

    epoch: int
    batches: int
    left: int
    accumulation: int

    @property
    def done(self) -> int:
        """The steps of this epoch that are behind, had they all been of today's size."""
        return max(self._updates(self.batches) - self._updates(self.left), 0)

    def steps_until(self, epochs: float) -> int:
        each = self._updates(self.batches)
        return max(ceil(epochs * each) - self.epoch * each - self.done, 0)

    def epochs_after(self, steps: int) -> int:
        """How many epochs the run has begun after `steps` more steps."""
        return self.epoch - (-(steps + self.done) // max(self._updates(self.batches), 1))

    def _updates(self, batches: int) -> int:
        return -(-batches // self.accumulation)
