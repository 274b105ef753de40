"""Talking to other ranks through the key-value store behind their process group.

Unlike a collective, no message can cross one of the model's, no device is involved whatever the
backend, a wait can be given up, and processes that share a data rank count once.
"""

import logging
import os
import time
import uuid
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch.distributed as dist

from seekloader.topology import Topology, has_process_group

logger = logging.getLogger("seekloader")
T = TypeVar("T")

PATIENCE = 10.0
"""Seconds that a loader's first pass waits for ranks that show no sign of running it."""
_COMPLAINT, _LINGER = 60.0, 30.0
GIVEN_UP = "given up"
"""The key with which a rank marks a board that the others never came to."""
_ENDING = "to hear whether the other ranks' streams go on"
_WAY_OUT = (
    "Every rank must run the same loaders in the same order. For a loader that only some ranks "
    'run, pass tail="exact", which does not communicate.'
)


class Board:
    """Keys that the ranks share."""

    def __init__(self, store: Any, ranks: Topology, name: str) -> None:
        self.store = dist.PrefixStore(name, store)  # type: ignore[attr-defined]
        self.name, self.ranks, self._outer = name, ranks, store
        self._seen: dict[str, str] = {}

    def first(self, key: str, value: str) -> str:
        """Write `value` unless somebody has written another. Returns the one that stands."""
        return self.store.compare_set(key, "", value).decode()

    def read(self, key: str) -> str | None:
        return self.store.get(key).decode() if self.store.check([key]) else None

    def lift(self, key: str, number: int) -> bool:
        """Make a key at least `number`, and say whether it was this process that did."""
        mine, seen = f"{number} {dist.get_rank()}", self._seen.get(key, "")
        while not seen or int(seen.split()[0]) < number:
            seen = self._seen[key] = self.store.compare_set(key, seen, mine).decode()
            if seen == mine:
                return True
        return False

    def height(self, key: str) -> int:
        return int(self.first(key, "0 nobody").split()[0])

    def count_in(self, key: str, time_: int = 1) -> None:
        """Add this data rank to a count, for the n-th time."""
        if self.lift(f"{key}/{self.ranks.rank}", time_):
            self.store.add(key, 1)

    def sign(self, key: str) -> None:
        """Like `count_in`, but it may be repeated through any `Board` of this name."""
        mine = uuid.uuid4().hex
        if self.first(f"{key}/{self.ranks.rank}", mine) == mine:
            self.store.add(key, 1)

    def attend(self, key: str, here: bool) -> None:
        """Come or go. The count is of the data ranks of which some process is here."""
        change = 1 if here else -1
        if self.store.add(f"{key}/{self.ranks.rank}", change) == here:
            self.store.add(key, change)

    def count(self, key: str) -> int:
        return self.store.add(key, 0)

    def fail(self, error: Exception) -> Exception:
        """Have the ranks that wait for this one raise too."""
        self.first("failure", f"rank {self.ranks.rank}: {error}")
        return error

    def wait(self, answer: Callable[[float], T | None], what: str = _ENDING) -> T:
        """Ask until there is an answer. `answer` is told how long it has been."""
        started, pause, complained = time.monotonic(), 5e-5, False
        while (found := answer(waited := time.monotonic() - started)) is None:
            if waited > 0.01 and (failure := self.read("failure")) is not None:
                raise RuntimeError(f"The loader failed on {failure}")
            if 0 < self._outer.timeout.total_seconds() < waited:
                raise TimeoutError(
                    f"Rank {self.ranks.rank} has waited {waited:.0f} s, the process group's "
                    f"timeout, {what}. {_WAY_OUT}"
                )
            if waited > _COMPLAINT and not complained:
                complained = True
                logger.warning("Rank %d is waiting for the others. %s", self.ranks.rank, _WAY_OUT)
            time.sleep(pause)
            pause = min(pause * 1.5, max(0.002, min(waited / 50, 0.05)))
        return found

    def leave(self) -> None:
        """The first process may be serving the store, so it stays until all have their answer."""
        self.count_in("left")
        if dist.get_rank() == 0:
            size = self.ranks.world_size
            self.wait(lambda waited: self.count("left") >= size or waited > _LINGER or None)


class Meeting:
    """The ranks of this start of the job. The store may hold the keys of earlier starts too.

    One process opens a round under a new name, all sign it, and the opener seals it. A process
    that finds its own place signed by another knows the round for an old one, and opens the next.
    An old round that was never sealed stays so, since its opener is dead.
    """

    def __init__(self, store: Any, ranks: Topology, one_each: bool = True) -> None:
        self.one_each = one_each
        """Whether each data rank is one process."""
        self._store, self._ranks, self._name = store, ranks, f"seekloader/{ranks.world_size}"
        self.lobby = Board(store, ranks, self._name)
        """Its keys may be those of an earlier start."""
        self._me = f"{dist.get_rank()} {uuid.uuid4().hex}"
        self._round, self._sealed = "", False
        self._uses: Counter[str] = Counter()
        self._standing: dict[str, Board] = {}

    def poll(self) -> bool:
        """Do this process's part, without waiting, and say whether all ranks have met."""
        lobby, me = self.lobby, self._me
        while not self._sealed and (latest := lobby.first("round", me)) != self._round:
            namesake = latest != me and latest.split()[0] == me.split()[0]
            if namesake or lobby.first(f"{latest}/process {dist.get_rank()}", me) != me:
                lobby.store.compare_set("round", latest, me)
            else:
                self._round = latest
                lobby.count_in(f"{latest}/signed")
        if not self._sealed:
            if self._round == me and lobby.count(f"{me}/signed") >= self._ranks.world_size:
                lobby.first(f"{me}/sealed", "yes")
            self._sealed = lobby.read(f"{self._round}/sealed") is not None
        return self._sealed

    def hold(self, patience: float = float("inf")) -> bool:
        """Wait for all ranks, for at most `patience` seconds, and say whether they came."""
        self.lobby.wait(lambda waited: self.poll() or waited > patience or None)
        return self._sealed

    def board(self, name: str) -> Board:
        """A board that no earlier start has used. The n-th of a name meets the others' n-th."""
        self.hold()
        return self.notice_board(f"{self._round}/{name}")

    def next_board(self, name: str, take: bool) -> Board:
        """Like `board`, but in the round of the latest `poll`, whether or not that is sealed.

        It passes over boards that a rank has given up. Unless it is taken, it stays the next.
        """
        name = f"{self._round}/{name}"
        while (board := self._board(f"{name}/{self._uses[name] + 1}")).read(GIVEN_UP):
            self._uses[name] += 1
        self._uses[name] += take
        return board

    def standing_board(self) -> Board:
        """The one board that all loaders share, in the round of the latest `poll`."""
        if self._round not in self._standing:
            self._standing = {self._round: self._board(f"{self._round}/standing")}
        return self._standing[self._round]

    def notice_board(self, name: str) -> Board:
        """Like `board`, but at once. It may hold what an earlier start wrote."""
        self._uses[name] += 1
        return self._board(f"{name}/{self._uses[name]}")

    def _board(self, name: str) -> Board:
        return Board(self._store, self._ranks, f"{self._name}/{name}")


_meetings: "weakref.WeakKeyDictionary[Any, dict[Any, Meeting]]" = weakref.WeakKeyDictionary()


def _group_of(ranks: Topology) -> Any:
    group = (ranks.group or dist.group.WORLD) if has_process_group() else None
    return None if group is None or group.size() < ranks.world_size else group


def store_of(ranks: Topology) -> Any:
    """None if there is no process group of these ranks, or it is MPI's, which has no store."""
    group = _group_of(ranks)
    with suppress(KeyError, RuntimeError):
        # Older versions of torch have no `get_group_store`.
        return None if group is None else dist.distributed_c10d._get_process_group_store(group)
    return None


def meeting_of(ranks: Topology) -> Meeting | None:
    """None if the ranks have no store to talk through."""
    if (group := _group_of(ranks)) is None:
        return None
    known, key = _meetings.setdefault(group, {}), (os.getpid(), ranks.rank, ranks.world_size)
    if key not in known:
        if (store := store_of(ranks)) is None:
            return None
        one_each = group.size() == ranks.world_size
        known[key] = Meeting(store, Topology(ranks.rank, ranks.world_size), one_each)
    return known[key]
