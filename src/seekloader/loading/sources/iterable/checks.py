"""What a pass over a stream looks out for, and tells the user of."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from seekloader.core.errors import Notices
from seekloader.loading.executors.reader import Result
from seekloader.loading.options import Options
from seekloader.loading.ranks.ending import Ending
from seekloader.loading.ranks.store import meeting_of
from seekloader.loading.sources.epochs import epoch_listeners
from seekloader.loading.sources.iterable.kinds import Kind, Setup
from seekloader.loading.sources.iterable.marks import Mark, Trail


class Checks(NamedTuple):
    notices: Notices
    kind: Kind
    setup: Setup
    options: Options
    shard: bool | None
    alone: bool

    def is_left_midway(self, marks: Sequence[Mark]) -> bool:
        """Whether a dataset that outlives this pass stands in the middle of it."""
        options, kind = self.options, self.kind
        if not kind.carries or (options.num_workers and not options.persistent_workers):
            return False
        return any(m.sequel is None and (kind.stateful or m.origin.remembers) for m in marks)

    def rewinding(self, trail: Trail) -> None:
        """A pass begins in another epoch than `trail` is in."""
        left = trail.position() and self.kind.stateful and self.is_left_midway(trail.marks)
        if left and not epoch_listeners(self.options.dataset):
            self.notices.tell(
                "rewound",
                f"The last pass over {self.kind.name} was left early, so its state is put back to "
                "the start of that pass, and the same samples may come again. To go on instead, "
                "keep one iterator, or call loader.load_state_dict(loader.state_dict()) between "
                "passes.",
            )

    def undoing_peek(self, trail: Trail) -> None:
        kind = self.kind
        if not kind.stateful and self.is_left_midway([m for m in trail.marks if m.own is None]):
            self.notices.tell(
                "peek",
                f"Reading changes the attributes of {kind.name}, and it has no state_dict() to "
                "undo a peek with. If they steer its order, samples may now be lost or come in "
                "another order. Peek at a copy of the dataset, or give it a state.",
            )

    def padding(self) -> None:
        """This rank is about to pad a second step."""
        self.notices.tell(
            "padding",
            f"The stream of rank {self.setup.topology.rank} ran out more than a step before the "
            "longest, so its rows are trained on again as padding. Give the ranks equal parts, "
            "pass drop_last=True to end with the shortest, or use seekloader.ShardedStream.",
        )

    def inspect(self, result: Result, marks: Sequence[Mark]) -> None:
        """Pass on a reader's warnings, and hold its first rows against the other readers'."""
        for cause, message in result.note.warnings:
            self.notices.tell(cause, message)
        mark = result.state.mark
        for reader, other in enumerate(marks):
            if reader == result.worker or not other.batches or mark.opening.blind:
                continue
            # Noise differs by worker, so integers and text that vary are taken at their word.
            if other.opening == mark.opening or (
                mark.telling
                and other.opening[:2] == mark.opening[:2]
                and [p[:2] for p in other.ahead] == [p[:2] for p in mark.ahead]
            ):
                self.notices.tell(
                    "workers",
                    f"Several workers yield the same samples of {self.kind.name}, so an epoch "
                    "repeats them. Split the data in __iter__ by "
                    "torch.utils.data.get_worker_info(), or use num_workers=1.",
                )

    def compare_ranks(self, ending: Ending | None, mark: Mark, epoch: int) -> None:
        """Splitting is only right if all ranks start from the same stream."""
        kind, setup = self.kind, self.setup
        if ending is not None and (signature := kind.signature()) is not None:
            if ending.board.first("signature", signature) != signature and self.shard is not False:
                raise ending.board.fail(ValueError(kind.mismatch))
        elif setup.splitter == "loader" and setup.layout.tail != "exact" and not self.alone:
            meeting, mine = meeting_of(setup.topology), repr(tuple(mark.opening))
            with suppress(RuntimeError):  # Nobody waits here, so the store's host may have left.
                if meeting and meeting.notice_board(f"{kind.name}/{epoch}").first("", mine) != mine:
                    self.notices.tell(
                        "ranks",
                        f"{kind.name} does not begin with the same samples on all ranks, which "
                        "shard=True relies on. Unless only noise differs, samples are being "
                        "lost: seed it alike on all ranks, or pass shard=False if it is split.",
                    )
