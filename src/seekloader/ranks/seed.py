"""A seed that is drawn as torch draws one, and that a split loader shares with the whole job.

The n-th loader of a kind has the n-th slot in the store, and the first seed put there stands for as
long as any process holds it. So no rank waits for its first batch. A look at one batch lets go of
its slot again, and a loader that has only been asked for its seed gives way to one that runs. That
leaves the ranks in line if only one of them has looked.
"""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import torch

from seekloader.ranks.store import SharedKeys, shared_keys
from seekloader.ranks.topology import Topology

_ROUND = 2**32  # A slot's counter has its holders below this, and its earlier seeds above.
_LOCK = threading.RLock()
_WITH_SEED = "loops with a seed"
_WAITING = (
    "for data rank 0 to call loader.epochs() and give the seed. For a loader that only some ranks "
    "run, pass shard=False."
)


class _Memory:
    """What a process knows of the slots in one store."""

    def __init__(self) -> None:
        self.taken: set[str] = set()
        self.unkept: dict[str, _Lease] = {}
        """The slots of loaders that have not gone past a look."""
        self.loops = self.loops_with_seed = 0
        self.looked: weakref.ref[DrawnSeed] | None = None
        """The latest loader to take a slot, if it has let go of it."""
        self.spare: tuple[int, int] | None = None
        """Its seed, and what torch had been seeded with."""


class _Lease(NamedTuple):
    holder: "weakref.ref[DrawnSeed]"
    seed: int
    torch_seed: int
    """What torch had been seeded with."""


class _Hold(NamedTuple):
    keys: SharedKeys
    slot: str


_memories: "weakref.WeakKeyDictionary[SharedKeys, _Memory]" = weakref.WeakKeyDictionary()


class DrawnSeed:
    """Drawn at its first use, from `generator` or else from torch's global one."""

    def __init__(self) -> None:
        self.generator: torch.Generator | None = None
        self.kind = ""
        """The same on all ranks. Loaders of other kinds cannot take each other's slots."""
        self.value: int | None = None
        self.is_shared = self._is_looking = self._has_given_way = False
        self._hold: _Hold | None = None
        self._around: tuple[torch.Tensor, torch.Tensor] | None = None  # the draw

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hold": None, "_around": None}

    def own(self) -> int:
        if self.value is None:
            generator = self.generator or torch.default_generator
            before, drawn = generator.get_state(), torch.empty((), dtype=torch.int64, device="cpu")
            value = int(drawn.to(generator.device).random_(generator=generator))
            around = before, generator.get_state()
            if self.value is None:  # A thread or a signal handler that saves may have been quicker.
                self.value, self._around = value, around
        return self.value

    def shared(self, ranks: Topology) -> int:
        """The job's, or this process's own if it cannot talk to the others."""
        with _LOCK:
            keys = None if self.is_shared else shared_keys(ranks, whole_job=True)
            return self.own() if keys is None else self._take_slot(keys)

    def _take_slot(self, keys: SharedKeys) -> int:
        memory = _memories.setdefault(keys, _Memory())
        self._take_over(memory)
        slots = (f"seed/{self.kind}/{number}" for number in count())
        slot = next(name for name in slots if name not in memory.taken)
        memory.taken.add(slot)
        self._hold, key = _Hold(keys, slot), f"{slot}/{keys.add(slot, 1) // _ROUND}"
        self.value, self.is_shared = int(keys.first(key, str(self.own()))), True
        if self.generator is None:
            memory.unkept[slot] = _Lease(weakref.ref(self), self.value, torch.initial_seed())
        return self.value

    def begin(self, ranks: Topology, for_real: bool = False) -> None:
        """The loader is about to run. If it is `for_real`, even an unfinished look gives way."""
        self._is_looking = True
        if self._has_given_way:
            self.value, self.is_shared, self._has_given_way = None, False, False
        if self.is_shared or self.generator or (keys := shared_keys(ranks, whole_job=True)) is None:
            return
        memory = _memories.setdefault(keys, _Memory())
        for slot, lease in memory.unkept.items():
            holder = lease.holder()
            busy = holder is not None and holder._is_looking and not for_real
            alike = slot.startswith(f"seed/{self.kind}/")
            if alike and not busy and lease.torch_seed == torch.initial_seed():
                if holder is not None:
                    holder._hold, holder._has_given_way = None, True
                memory.unkept[slot] = lease._replace(holder=weakref.ref(self))
                self._hold, self.value, self.is_shared = _Hold(keys, slot), lease.seed, True
                return

    def _take_over(self, memory: _Memory) -> None:
        """A rank that has looked at a spare loader has made a draw that the others have not."""
        spare, memory.spare = memory.spare, None
        undrawn = self.value is None and self.generator is None
        if spare and undrawn and spare[1] == torch.initial_seed():
            self.value = spare[0]
            if memory.looked is not None and (looked := memory.looked()) is not None:
                looked.value = None

    def release(self, looked: bool = False) -> None:
        """Give the slot back. Its seed is forgotten if no other process holds it."""
        if (hold := self._hold) is None:
            return
        (keys, slot), self._hold, self.is_shared = hold, None, False
        memory = _memories[keys]
        memory.taken.discard(slot)
        memory.unkept.pop(slot, None)
        self._is_looking = False
        # Only once in a row: loader after loader may be built for one random batch each.
        if looked and memory.looked is None and self.generator is None:
            memory.spare = self.own(), torch.initial_seed()
        memory.looked = weakref.ref(self) if looked else None
        with suppress(RuntimeError):  # The process that served the store has ended.
            if not (left := keys.add(slot, -1)) % _ROUND:
                keys.store.compare_set(slot, str(left), str(left + _ROUND))

    def keep(self) -> None:
        """The loader has gone past a look."""
        self._around, self._has_given_way = None, False
        if self._hold is not None:
            memory = _memories[self._hold.keys]
            memory.looked = None
            memory.unkept.pop(self._hold.slot, None)

    def keep_for_good(self) -> None:
        """Past a look, never give the slot back: a process that has left the ranks does not."""
        if (hold := self._hold) is not None and hold.slot not in _memories[hold.keys].unkept:
            self._hold = None

    def discard(self) -> None:
        """A state's seed has won. A draw that nothing has followed is taken back."""
        self.release()
        generator, around = self.generator or torch.default_generator, self._around
        if around is not None and torch.equal(generator.get_state(), around[1]):
            generator.set_state(around[0])
        self.value = self._around = None


def in_rank_order(
    ranks: Topology, take_seed: Callable[[], object], waits: bool = True, draws: bool = True
) -> None:
    """Call `take_seed` on data rank 0 first, so that its seed stands whichever rank is quicker.

    Loops that do not `draw` are counted apart: a rank that joins a running one makes one more.
    """
    if (keys := shared_keys(ranks)) is None:
        return
    memory = _memories.setdefault(keys, _Memory())
    memory.loops += draws
    memory.loops_with_seed += not draws
    key = f"loop {memory.loops}" if draws else _WITH_SEED

    def answer(waited: float) -> bool | None:
        has_come = keys.count(key) or keys.count(_WITH_SEED) > memory.loops_with_seed
        return bool(has_come) or (waited > 1 and shared_keys(ranks) is not keys) or None

    if ranks.rank == 0:
        take_seed()
        keys.add(key, 1)
    elif waits:
        keys.wait(answer, _WAITING)
        take_seed()
