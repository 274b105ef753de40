"""`max_errors`: rows that could not be read, and how many more an epoch may replace."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from seekloader.errors import damaged
from seekloader.ranks.topology import Topology
from seekloader.state.format import State
from seekloader.state.history import Place
from seekloader.tables.jobs import Job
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
        return Replaced, (*self[:3], Portable(self.error))


def spent_in(state: State, ranks: Topology) -> list[int]:
    """This rank's part of it. On other ranks than the saved run's, each takes the largest."""
    entries = [entry for entry in state.ranks if KEY in entry]
    if not all(type(e[KEY]) is list and {*map(type, e[KEY])} == {int} for e in entries):
        raise damaged("its count of replaced rows cannot be read")
    mine = (e for e in entries if e["world_size"] != ranks.world_size or e["rank"] == ranks.rank)
    return list(max((entry[KEY] for entry in mine), key=len, default=[]))


class Budget:
    """The rows replaced in the current epoch. They count when their batch is handed over."""

    def __init__(self) -> None:
        self._epoch: int | None = None
        self._positions: list[int] = []

    def rewind(self, epoch: int, position: int) -> None:
        """The pass goes on from here, so what lies further on has not been handed over."""
        earlier = [spent for spent in self._positions if spent < position]
        self._epoch, self._positions = epoch, earlier if epoch == self._epoch else []

    def stamp(self, state: State, ranks: Topology) -> State:
        """`state` with what this rank had spent by then."""
        epoch, position = state.place[:2]
        if epoch != self._epoch or not (spent := [at for at in self._positions if at < position]):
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
                *(row, substitute, step, len(self._positions), max_errors),
                *(type(error).__name__, error),
            )
        return indices
