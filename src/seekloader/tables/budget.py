"""`max_errors`: rows that could not be read, and how many more an epoch may replace."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from seekloader.ranks.topology import Topology
from seekloader.state.format import State
from seekloader.state.history import Place
from seekloader.tables.jobs import Job
from seekloader.validate import read_ints
from seekloader.workers.failures import Portable, over_budget

KEY = "replaced"
"""In a rank's entry of a state: the positions of the steps in which it has replaced a row."""

_log = logging.getLogger("seekloader")


class Replaced(NamedTuple):
    """A row that could not be read, and the one that took its place in the batch."""

    offset: int
    row: Any
    substitute: Any
    error: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return Replaced, (self.offset, self.row, self.substitute, Portable(self.error))


def spent_in(state: State, ranks: Topology) -> list[int]:
    """This rank's part of it. On other ranks than the saved run's, each takes the largest."""
    spent = (
        read_ints("its count of replaced rows", entry[KEY])
        for entry in state.ranks
        if KEY in entry and (entry["world_size"] != ranks.world_size or entry["rank"] == ranks.rank)
    )
    return max(spent, key=len, default=[])


class ErrorBudget:
    """The rows replaced in the current epoch. They count when their batch is handed over."""

    def __init__(self) -> None:
        self._epoch: int | None = None
        self._positions: list[int] = []

    def rewind(self, place: Place) -> None:
        """The pass goes on from here, so what lies further on has not been handed over."""
        self.restore(place, self._before(place))

    def _before(self, place: Place) -> list[int]:
        spent = self._positions if place.epoch == self._epoch else []
        return [position for position in spent if position < place.position]

    def stamp(self, state: State, ranks: Topology) -> State:
        """`state` with what this rank had spent by then."""
        if not (spent := self._before(state.place)):
            return state
        own = state.of_rank(ranks.rank) or {"rank": ranks.rank, "world_size": ranks.world_size}
        return state._replace(ranks=(own | {KEY: spent},))

    def restore(self, place: Place, spent: list[int]) -> None:
        self._epoch, self._positions = place.epoch, spent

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
                row,
                substitute,
                step,
                len(self._positions),
                max_errors,
                type(error).__name__,
                error,
            )
        return indices
