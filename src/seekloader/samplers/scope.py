"""What native samplers are told while a loader runs somebody's sampler around them."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from seekloader.orders.keys import derive_key
from seekloader.ranks.binding import Binding
from seekloader.ranks.topology import ALONE, Topology
from seekloader.samplers.traversal import Traversal
from seekloader.seeding.rng import Borrowed

T = TypeVar("T")


class EpochScope:
    """One epoch of the outer sampler. It stands in for the cursors of the native ones inside."""

    def __init__(
        self, epoch: int, seed: int = 0, seed_shift: int = 0, ranks: Binding | None = None
    ) -> None:
        """Samplers with no seed take `seed`. Those of the others are moved by `seed_shift`."""
        self._epoch, self._seed, self._seed_shift, self._ranks = epoch, seed, seed_shift, ranks
        self.has_shuffled = False
        """Whether a pass has begun whose order follows the seed."""
        self._next: WeakKeyDictionary[Traversal, tuple[int, int]] = WeakKeyDictionary()

    def call(self, streams: Borrowed | None, code: Callable[..., T], *args: Any) -> T:
        """Run a sampler's code in this scope, with any `streams` as the global generators."""
        context = copy_context()  # Unlike a reset in `finally`, no interrupt can leave this set.
        context.run(SCOPE.set, self)
        run = partial(context.run, code, *args)
        return run() if streams is None else streams.call(run)

    def topology(self, own: Topology | None) -> Topology:
        """The ranks for a sampler that was given `own`. One, if the loader does the splitting."""
        if self._ranks is None:
            return ALONE
        return self._ranks.given_topology or own or self._ranks.topology

    def set_epoch(self, owner: Traversal, epoch: int) -> None:
        self._next[owner] = (epoch, 0)

    def upcoming(self, owner: Traversal, seed: int) -> tuple[int, int]:
        """The seed and the epoch of a sampler's next pass."""
        epoch, lap = self._next.get(owner, (self._epoch, 0))
        seed = self._seed if owner.binding.fixed_seed is None else seed + self._seed_shift
        # A further pass gets a seed of its own: the next epoch's order belongs to the next scope.
        return derive_key(seed, "lap", lap) if lap else seed, epoch

    def begin(self, owner: Traversal, seed: int) -> tuple[int, int]:
        """Like `upcoming`, and count that pass."""
        found = self.upcoming(owner, seed)
        epoch, lap = self._next.get(owner, (self._epoch, 0))
        self._next[owner] = (epoch, lap + 1)
        self.has_shuffled |= owner.sampling.follows_seed()
        return found


SCOPE: ContextVar[EpochScope | None] = ContextVar("seekloader_scope", default=None)


def loader_is_calling() -> bool:
    """Whether a sampler's code that runs now was called by a loader, and not by the user."""
    return SCOPE.get() is not None
