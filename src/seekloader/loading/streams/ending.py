"""How ranks with streams of their own agree on an epoch's last step.

They talk through the key-value store behind their process group, not through a collective. So no
message can cross one of the model's, no device is involved whatever the backend, a wait can be
given up, and processes that share a data rank count once. Each step costs a rank a fixed number
of requests, and an epoch uses a fixed number of keys for each rank.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch.distributed as dist

from seekloader.topology import Topology, has_process_group

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

logger = logging.getLogger("seekloader")
T = TypeVar("T")

GRACE = 5.0
"""Seconds that a first batch, which may be one rank's peek, waits for the others to turn up."""
_COMPLAINT, _LINGER = 60.0, 30.0
_ALONE = -1
_WAY_OUT = (
    "Every rank must run the same loaders in the same order. For a loader that only some ranks "
    'run, pass tail="exact", which does not communicate.'
)

_uses: Counter[str] = Counter()


def store_of(topology: Topology) -> "Store | None":
    if not has_process_group():
        return None
    group = topology.group or dist.group.WORLD
    if group is None or group.size() < topology.world_size:
        return None
    try:
        return group.get_group_store()
    except RuntimeError:  # MPI groups have none.
        return None


class Board:
    """Keys that the ranks share. The n-th board of a name meets the others' n-th."""

    def __init__(self, store: "Store", topology: Topology, name: str) -> None:
        name = f"{'' if topology.group is None else topology.group.group_name}/{name}"
        _uses[name] += 1
        prefix = f"seekloader/{name}/{_uses[name]}"
        self.store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
        self.ranks = topology
        self._timeout = store.timeout.total_seconds()  # type: ignore[attr-defined]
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

    def count(self, key: str) -> int:
        return self.store.add(key, 0)

    def fail(self, error: Exception) -> Exception:
        """Have the ranks that wait for this one raise too."""
        self.first("failure", f"rank {self.ranks.rank}: {error}")
        return error

    def wait(self, answer: Callable[[float], T | None]) -> T:
        """Ask until there is an answer. `answer` is told how long it has been."""
        started, pause, complained = time.monotonic(), 5e-5, False
        while (found := answer(waited := time.monotonic() - started)) is None:
            if waited > 0.01 and (failure := self.read("failure")) is not None:
                raise RuntimeError(f"The loader failed on {failure}")
            if 0 < self._timeout < waited:
                raise TimeoutError(
                    f"Rank {self.ranks.rank} has waited {waited:.0f} s, the process group's "
                    f"timeout, to hear whether the other ranks' streams go on. {_WAY_OUT}"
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


class Ending:
    """One epoch's agreement, from step `base` on. `shortest` ends it with the first stream to end.

    The first step has a board of its own. A peek gets no further, so it leaves the ranks' later
    boards in line.
    """

    def __init__(
        self, store: "Store", topology: Topology, name: str, base: int, shortest: bool
    ) -> None:
        self.name, self.base, self.shortest = name, base, shortest
        self._store, self._topology = store, topology
        self._size = topology.world_size
        self._opening = self._new_board("opening")
        self._opening.count_in("arrived")
        self._board: Board | None = None
        self._known = base  # The steps before this one take place.
        self._end: int | None = None
        self._opened, self._votes = False, 0

    @property
    def board(self) -> Board:
        if self._board is None:
            self._board = self._new_board("steps")
        return self._board

    def _new_board(self, part: str) -> Board:
        return Board(self._store, self._topology, f"{self.name}/{self.base}/{self.shortest}/{part}")

    def open(self, batches: int, can_step: bool, may_be_peek: bool) -> None:
        """`batches` is what this rank has left: 0, 1, or 2 for any more than that."""
        if self._opened:
            return
        board = self._opening
        board.count_in(f"has {batches}")

        def verdict(waited: float) -> int | None:
            counts = [board.count(f"has {n}") for n in range(3)]
            decisive = 0 if self.shortest else 2
            if counts[decisive] or sum(counts) >= self._size:
                found = (min if self.shortest else max)(n for n in range(3) if counts[n])
            elif may_be_peek and can_step and waited > GRACE:
                if board.count("arrived") >= self._size:
                    return None
                found = _ALONE
            else:
                said = board.read("verdict")
                return None if said is None else int(said)
            return int(board.first("verdict", str(found)))

        steps = 2 if batches == 2 and not self.shortest else board.wait(verdict)
        if steps and not can_step:
            error = RuntimeError(
                f"The stream of rank {board.ranks.rank} has no batch at all, while another rank's "
                "has, so it has nothing to keep in step with. Give every rank some data, or pass "
                'tail="exact" to let ranks take different numbers of steps.'
            )
            raise self.board.fail(board.fail(error))
        self._opened, self._known = True, self.base + abs(steps)
        if steps in (0, 1):
            self._end = self._known
            board.leave()

    def takes_place(self, step: int, has_batch: bool, ask: bool = True) -> bool:
        """Whether the ranks take step `step`. Without `ask`, an open question counts as yes."""
        if step < self._known or (self._end is None and not ask):
            return True
        if self._end is not None:
            return False
        if self.shortest and not self._votes and step > self.base + 1:
            # After one rank's peek, not all have the same answer from the opening board.
            self._all_have(self.base + 1, True)
        if (self._all_have if self.shortest else self._any_has)(step, has_batch):
            self._known = step + 1
            return True
        self._end = step
        self.board.leave()
        return False

    def _any_has(self, step: int, has_batch: bool) -> bool:
        board = self.board
        if has_batch:
            board.lift("longest", step)
            return True
        board.count_in("ended")

        def answer(waited: float) -> bool | None:
            ended = board.count("ended")  # first, since a rank lifts "longest" before it ends
            if board.height("longest") >= step:
                return True
            return False if ended >= self._size else None

        return board.wait(answer)

    def _all_have(self, step: int, has_batch: bool) -> bool:
        board, votes = self.board, self._votes + 1
        if not has_batch:
            board.first("end", str(step))
            return False
        board.count_in("votes", votes)

        def answer(waited: float) -> bool | None:
            # No rank votes again before all have voted, so the sum tells.
            if board.count("votes") >= votes * self._size:
                return True
            return False if board.read("end") == str(step) else None

        found = board.wait(answer)
        self._votes = votes
        return found
