"""How ranks with streams of their own agree on an epoch's last step.

Each step costs a rank a fixed number of requests, and an epoch uses a fixed number of keys for each
rank.
"""

from functools import cached_property

from seekloader.loading.ranks.store import Board, Meeting

GRACE = 5.0
"""Seconds that a first batch, which may be one rank's peek, waits for the others to turn up."""
_ALONE = -1


class Ending:
    """One epoch's agreement, from step `base` on. `shortest` ends it with the first stream to end.

    The first step has a board of its own. A peek gets no further, so it leaves the ranks' later
    boards in line.
    """

    def __init__(self, meeting: Meeting, name: str, base: int, shortest: bool) -> None:
        self.name, self.base, self.shortest = name, base, shortest
        self._meeting, self._size = meeting, meeting.lobby.ranks.world_size
        self._known = base  # The steps before this one take place.
        self._end: int | None = None
        self._opened, self._votes = False, 0
        self._opening = self._arrive() if meeting.poll() else None

    @cached_property
    def board(self) -> Board:
        return self._new_board("steps")

    def _new_board(self, part: str) -> Board:
        return self._meeting.board(f"{self.name}/{self.base}/{self.shortest}/{part}")

    def _arrive(self) -> Board:
        board = self._new_board("opening")
        board.count_in("arrived")
        return board

    def open(self, batches: int, can_step: bool, may_be_peek: bool) -> None:
        """`batches` is what this rank has left: 0, 1, or 2 for any more than that."""
        if self._opened:
            return
        if can_step and not self._meeting.hold(GRACE):
            self._opened, self._known = True, self.base + 1
            return
        board = self._opening or self._arrive()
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
