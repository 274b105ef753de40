"""`max_errors`: the samples and rests of shards that one rank has passed over in an epoch."""

import logging
from collections.abc import Sequence
from typing import Any
from zlib import crc32

from seekloader.sharded.lane import Fault
from seekloader.sharded.saving import counts_in, readable
from seekloader.state.history import Place
from seekloader.workers.failures import over_budget

logger = logging.getLogger("seekloader")


class Budget:
    """Each thing counts once, however often a look, an error or a resume has it read."""

    def __init__(self, epoch: int | None = None, passed: Sequence[int] = ()) -> None:
        self._epoch, self._passed = epoch, frozenset(passed)
        self._allowed = 0

    def limit(self, epoch: int, max_errors: int) -> int:
        return max(max_errors, self._allowed, len(self._passed) * (epoch == self._epoch))

    def allow_one_more(self, epoch: int, max_errors: int) -> None:
        """The loop has caught an error and wants the next batch. It holds until it has that."""
        self._allowed = self.limit(epoch, max_errors) + 1

    def handed(self) -> None:
        self._allowed = 0

    def spend(self, faults: list[Fault], place: Place, max_errors: int) -> None:
        if place.epoch != self._epoch:
            self._epoch, self._passed = place.epoch, frozenset()
        for what, error, _ in faults:
            if (digest := crc32(what.encode(errors="backslashreplace"))) in self._passed:
                continue
            if len(self._passed) >= self.limit(place.epoch, max_errors):
                raise over_budget(error, max_errors) if max_errors else error
            self._passed |= {digest}
            logger.warning(
                "Passed over %s at step %d (%d of max_errors=%d): %s: %s",
                *(what, place.step, len(self._passed), max_errors, type(error).__name__, error),
            )

    def saved(self, epoch: int) -> dict[str, Any]:
        """For this rank's entry of a state."""
        return {"passed": sorted(self._passed)} if self._passed and epoch == self._epoch else {}

    @classmethod
    @readable()
    def restored(
        cls, epoch: int, entries: Sequence[dict[str, Any]], rank: int, ranks: int
    ) -> "Budget":
        """On fewer ranks, each takes over the errors of several."""
        own = (entry for entry in entries if entry["rank"] % ranks == rank)
        return cls(epoch, [each for entry in own for each in counts_in(entry.get("passed", ()))])
