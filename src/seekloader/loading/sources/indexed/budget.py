"""`max_errors`: rows that could not be read, and how many more an epoch may replace."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from seekloader.loading.failures import Portable, explain
from seekloader.loading.sources.indexed.jobs import Job

_log = logging.getLogger("seekloader")


class Replaced(NamedTuple):
    """A row that could not be read, and the one that took its place in the batch."""

    offset: int
    row: Any
    substitute: Any
    error: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return Replaced, (*self[:3], Portable(self.error))


def over_budget(error: Exception, max_errors: int) -> Exception:
    return explain(
        error,
        f"this epoch has used up max_errors={max_errors} on this rank: repair the data, or raise "
        "loader.max_errors and go on",
    )


class Budget:
    """The rows replaced in the current epoch. They count when their batch is handed over."""

    def __init__(self) -> None:
        self._epoch: int | None = None
        self._positions: list[int] = []

    def rewind(self, epoch: int, position: int) -> None:
        """The pass goes on from here, so what lies further on has not been handed over."""
        earlier = [spent for spent in self._positions if spent < position]
        self._epoch, self._positions = epoch, earlier if epoch == self._epoch else []

    def spend(self, rows: Sequence[Replaced], job: Job, step: int, max_errors: int) -> list[Any]:
        """Count a job's replaced rows, and return the indices that were read."""
        indices = list(job.indices)
        left = max(max_errors - len(self._positions), 0)
        if len(rows) > left:
            raise over_budget(rows[left].error, max_errors)
        for offset, row, substitute, error in rows:
            indices[offset] = substitute
            self._positions.append(job.span.start)
            _log.warning(
                "Replaced dataset index %r with index %r at step %d (%d of max_errors=%d): %s: %s",
                *(row, substitute, step, len(self._positions), max_errors),
                *(type(error).__name__, error),
            )
        return indices
