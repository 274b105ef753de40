"""How ranks with streams of their own agree on an epoch's last step.

Each step costs a rank a fixed number of requests, and an epoch uses a fixed number of keys for each
rank.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from seekloader.core.errors import Notices
from seekloader.loading.ranks import store
from seekloader.loading.ranks.store import Board, Meeting

GRACE = 5.0
"""Seconds that a first batch, which may be one rank's peek, waits for the others to turn up."""
_ALONE = -1


class Company:
    """Whether the other ranks have ever been seen to run a loader. Then they are waited for."""

    def __init__(self, notices: Notices) -> None:
        self.seen, self._notices = False, notices

    def miss(self, rank: int) -> None:
        self._notices.tell(
            "ranks disagree",
            f"Rank {rank} has read its own stream to the end, but not all of the other ranks have "
            "run this loader from the same place, so their rows may go unread and the ranks do not "
            "end together. For a loader that only some ranks run, pass "
            "topology=seekloader.Topology(0, 1). Otherwise load the same step on every rank.",
        )


class Ending:
    """One epoch's agreement, from step `base` on. `shortest` ends it with the first stream to end.

    The first step has a board of its own. A peek gets no further, so it leaves the ranks' later
    boards in line.

    Until a loader has had company, a rank does not wait long for others that have not begun. It
    goes on with its own stream, and posts all that they would need if they came after all.
    """

    def __init__(
        self, meeting: Meeting, name: str, base: int, shortest: bool, company: Company
    ) -> None:
        self.name, self.base, self.shortest = name, base, shortest
        self._meeting, self._size = meeting, meeting.lobby.ranks.world_size
        self._known = base  # The steps before this one take place.
        self._end: int | None = None
        self._opened, self._votes = False, 0
        self._company, self._deadline = company, time.monotonic() + store.PATIENCE
        self._title = f"{name}/{base}/{shortest}"
        self._opening = self._arrive() if meeting.poll() else None
        self._attended: Board | None = None
        self._taken = False

    @cached_property
    def board(self) -> Board:
        self._meeting.hold(math.inf if self._company.seen else self._deadline - time.monotonic())
        return self.attend(take=True)

    def attend(self, take: bool = False) -> Board:
        """Show that this rank has begun the pass, before a first batch that may take long."""
        if self._attended is None or not self._taken:
            board = self._meeting.next_board(f"{self._title}/steps", take)
            if self._attended is None or self._attended.name != board.name:
                self.pause()
                board.attend("here", True)
                self._attended = board
            self._taken = take
        return self._attended

    def pause(self) -> None:
        """The pass has been left. If it was a peek, nobody is to wait for this rank."""
        if self._attended is not None and not self._taken:
            board, self._attended = self._attended, None
            with suppress(RuntimeError):  # The process that served the store may have ended.
                board.attend("here", False)

    def _arrive(self) -> Board:
        board = self._meeting.board(f"{self._title}/opening")
        board.count_in("arrived")
        return board

    def _is_alone(self) -> bool:
        """Whether it is time to stop waiting for ranks that have not begun."""
        if not self._company.seen:
            self._meeting.poll()
            self._company.seen = self.attend().count("here") >= self._size
        return not self._company.seen and time.monotonic() > self._deadline

    def _others_come(self) -> bool:
        self._meeting.lobby.wait(lambda _: self._is_alone() or self._company.seen or None)
        return self._company.seen

    def _wait(self, answer: Callable[[], bool | None], if_alone: bool) -> bool:
        def ask(waited: float) -> bool | None:
            found = answer()
            return if_alone if found is None and self._is_alone() else found

        return self.board.wait(ask)

    def _leave(self) -> None:
        if self._others_come():
            self.board.leave()
        else:
            self.board.first(store.GIVEN_UP, "yes")
            self._company.miss(self.board.ranks.rank)

    def open(self, batches: int, can_step: bool, may_be_peek: bool) -> None:
        """`batches` is what this rank has left: 0, 1, or 2 for any more than that."""
        if self._opened:
            return
        if can_step and not self._meeting.hold(GRACE):
            self._opened, self._known = True, self.base + 1
            return
        if not can_step and not self._others_come():
            self._opened = True
            return
        board = self._opening or self._arrive()
        board.count_in(f"has {batches}")

        def verdict(waited: float) -> int | None:
            counts = [board.count(f"has {n}") for n in range(3)]
            decisive = 0 if self.shortest else 2
            if counts[decisive] or sum(counts) >= self._size:
                found = (min if self.shortest else max)(n for n in range(3) if counts[n])
            elif can_step and waited > GRACE and (may_be_peek or self._is_alone()):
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
            self.attend(take=True)  # A slower rank must not find this one gone.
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
        self._leave()
        return False

    def _any_has(self, step: int, has_batch: bool) -> bool:
        board = self.board
        if has_batch:
            board.lift("longest", step)
            return True
        board.count_in("ended")

        def answer() -> bool | None:
            ended = board.count("ended")  # first, since a rank lifts "longest" before it ends
            if board.height("longest") >= step:
                return True
            return False if ended >= self._size else None

        return self._wait(answer, if_alone=False)

    def _all_have(self, step: int, has_batch: bool) -> bool:
        board, votes = self.board, self._votes + 1
        if not has_batch:
            board.first("end", str(step))
            return False
        board.count_in("votes", votes)

        def answer() -> bool | None:
            # No rank votes again before all have voted, so the sum tells. One that began alone may
            # be ahead, and then hears of the end a few steps late.
            if board.count("votes") >= votes * self._size:
                return True
            return False if int(board.read("end") or step + 1) <= step else None

        found = self._wait(answer, if_alone=True)
        self._votes = votes
        return found
