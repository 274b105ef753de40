"""What a native sampler is told while a loader replays somebody's wrapper around it."""

from contextvars import ContextVar
from weakref import WeakKeyDictionary

from seekloader.core.keys import derive_key
from seekloader.samplers.binding import Binding
from seekloader.topology import ALONE, Topology


class Loan:
    """One run of the wrapper. It stands in for the cursors of the native samplers inside."""

    def __init__(self, epoch: int, seed_shift: int = 0, ranks: Binding | None = None) -> None:
        self._epoch, self._seed_shift = epoch, seed_shift
        self._ranks = ranks
        self._next: WeakKeyDictionary[object, tuple[int, int]] = WeakKeyDictionary()

    def topology(self, own: Topology | None) -> Topology:
        """The ranks for a sampler that was given `own`. One, if the loader does the splitting."""
        if self._ranks is None:
            return ALONE
        return self._ranks.given_topology or own or self._ranks.topology

    def set_epoch(self, owner: object, epoch: int) -> None:
        self._next[owner] = (epoch, 0)

    def upcoming(self, owner: object, seed: int) -> tuple[int, int]:
        """The seed and the epoch of a sampler's next pass."""
        epoch, lap = self._next.get(owner, (self._epoch, 0))
        seed += self._seed_shift
        # A further pass gets a seed of its own: the next epoch's order belongs to the next run.
        return derive_key(seed, "lap", lap) if lap else seed, epoch

    def begin(self, owner: object, seed: int) -> tuple[int, int]:
        """Like `upcoming`, and count that pass."""
        found = self.upcoming(owner, seed)
        epoch, lap = self._next.get(owner, (self._epoch, 0))
        self._next[owner] = (epoch, lap + 1)
        return found


LOAN: ContextVar[Loan | None] = ContextVar("seekloader_loan", default=None)
