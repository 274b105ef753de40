"""Keys that the ranks share, in the key-value store behind their process group.

Unlike a collective, no message can cross one of the model's, no device is involved whatever the
backend, and processes that share a data rank count once.
"""

import logging
import os
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist
from torch.utils.data import get_worker_info

from seekloader.ranks.topology import Topology, has_process_group

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

logger = logging.getLogger("seekloader")
T = TypeVar("T")

_COMPLAINT = 60.0  # seconds of waiting, after which the log says what for


_IS_UNREACHABLE = ContextVar("is_unreachable", default=False)


@contextmanager
def unreachable() -> Iterator[None]:
    """Meanwhile, take the store's host for dead without waiting to find out."""
    token = _IS_UNREACHABLE.set(True)
    try:
        yield
    finally:
        _IS_UNREACHABLE.reset(token)


class SharedKeys:
    """The keys under one name. A request raises RuntimeError if the store's host has ended."""

    def __init__(self, store: Any, name: str, ranks: Topology, timeout: float) -> None:
        self._store = dist.PrefixStore(name, store)  # type: ignore[attr-defined]
        self.name, self.ranks, self._outer, self._timeout = name, ranks, store, timeout

    @property
    def store(self) -> "Store":
        if _IS_UNREACHABLE.get():
            raise RuntimeError("The store of the old ranks is no longer asked.")
        return self._store

    def under(self, name: str) -> "SharedKeys":
        return SharedKeys(self._outer, f"{self.name}/{name}", self.ranks, self._timeout)

    def first(self, key: str, value: str) -> str:
        """Write `value` unless somebody has written another. Returns the one that stands."""
        return self.store.compare_set(key, "", value).decode()

    def read(self, key: str) -> str | None:
        return self.store.get(key).decode() if self.store.check([key]) else None

    def add(self, key: str, amount: int) -> int:
        return self.store.add(key, amount)

    def count(self, key: str) -> int:
        return self.add(key, 0)

    def attend(self, key: str, here: bool = True) -> None:
        """Come or go. The key counts the data ranks of which some process is here."""
        change = 1 if here else -1
        if self.add(f"{key}/{self.ranks.rank}", change) == here:
            self.add(key, change)

    def wait(self, answer: Callable[[float], T | None], what: str) -> T:
        """Ask, ever less often, until there is an answer. `answer` is told how long it has been.

        `what` completes "Rank 0 is waiting", and names the way out.
        """
        started, complained = time.monotonic(), False
        while (found := answer(waited := time.monotonic() - started)) is None:
            if waited > self._timeout:
                raise self._timed_out(what)
            if waited > _COMPLAINT and not complained:
                complained = True
                logger.warning("Rank %d is waiting %s", self.ranks.rank, what)
            time.sleep(min(max(waited, 5e-4), max(waited / 8, 0.1), 2.0))
        return found

    def wait_for(self, key: str, what: str) -> str:
        """The value of `key` as soon as it has one, for a wait that comes at every step."""
        started = time.monotonic()
        try:
            self.store.wait([key], timedelta(seconds=self._timeout))
        except RuntimeError as error:
            if time.monotonic() - started < self._timeout:
                raise
            raise self._timed_out(what) from error
        return self.store.get(key).decode()

    def _timed_out(self, what: str) -> TimeoutError:
        return TimeoutError(
            f"Rank {self.ranks.rank} has waited {self._timeout:.0f} s, the process group's "
            f"timeout, {what}"
        )


class _Start:
    """This process's part in one start of the job. The store may hold keys of earlier starts.

    Starts are numbered, and each process claims its place in the latest. One that finds its place
    taken knows that start for an old one, and begins the next. Until the ranks have met, a process
    that found its place free may yet have to follow.
    """

    def __init__(self, store: Any) -> None:
        self._store, self._token, self._number = store, uuid.uuid4().hex, -1
        self._name = f"seekloader/{dist.get_world_size()}"
        self.is_sure = False
        self.opened: dict[tuple[Any, ...], SharedKeys] = {}

    def name(self) -> str:
        store, key = self._store, f"{self._name}/start"
        with suppress(RuntimeError):  # The process that served the store has ended.
            while not self.is_sure and (number := store.add(key, 0)) != self._number:
                place = f"{self._name}/{number}/process {dist.get_rank()}"
                if store.compare_set(place, "", self._token).decode() == self._token:
                    self._number, self.opened = number, {}
                else:
                    store.compare_set(key, str(number), str(number + 1))
        return f"{self._name}/{self._number}"


_starts: "weakref.WeakKeyDictionary[Any, _Start | None]" = weakref.WeakKeyDictionary()


def _after_fork() -> None:
    """A child has the store's socket too, and to use it would break both ends."""
    if has_process_group():
        _starts[dist.group.WORLD] = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _store_of(group: Any) -> Any:
    """None for backends that have no store to speak of."""
    with suppress(KeyError, RuntimeError):
        if dist.get_backend(group) not in ("fake", "mpi"):
            # Older versions of torch have no `get_group_store`.
            return dist.distributed_c10d._get_process_group_store(group)
    return None


def _start() -> _Start | None:
    if not has_process_group() or get_worker_info() is not None or _IS_UNREACHABLE.get():
        return None
    if (world := dist.group.WORLD) not in _starts:
        _starts[world] = None if (store := _store_of(world)) is None else _Start(store)
    return _starts[world]


def _timeout_of(group: Any, store: Any) -> float:
    """A store has the group's timeout only if torch has built it for that group."""
    for device in getattr(group, "_device_types", ()):
        with suppress(AttributeError, RuntimeError):
            return float(group._get_backend(device).options._timeout.total_seconds())
    return float(store.timeout.total_seconds() or 1800)


def shared_keys(ranks: Topology, whole_job: bool = False) -> SharedKeys | None:
    """That of these data ranks, or one for the `whole_job`. None if they cannot talk.

    It is the same object each time, unless the earlier one has turned out to be an old start's.
    """
    if (start := _start()) is None:
        return None
    group = ranks.group or dist.group.WORLD
    if group is None or group.size() < ranks.world_size:
        return None
    group = (dist.group.WORLD if whole_job else None) or group
    # A new group may get the `id` of one that has been destroyed.
    name, key = start.name(), (group.group_name, ranks.world_size)
    own = Topology(ranks.rank, ranks.world_size)  # The group must be free to end.
    if key not in start.opened:
        if (store := _store_of(group)) is None:
            return None
        name = f"{name}/{dist.get_process_group_ranks(group)[0]}/{ranks.world_size}"
        start.opened[key] = SharedKeys(store, name, own, _timeout_of(group, store))
    start.opened[key].ranks = own  # A process that gets another number keeps what it knows.
    return start.opened[key]


def claim_place() -> None:
    """Do so early, so that a later start of the job finds every place taken."""
    if (start := _start()) is not None:
        start.name()


def have_met(ranks: Topology) -> None:
    """These ranks have all answered. If they are the whole job, its start is known for good."""
    if (start := _start()) is not None and ranks.world_size == dist.get_world_size():
        start.is_sure = True
