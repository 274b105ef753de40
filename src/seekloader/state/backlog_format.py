"""How backlogs, and whose rows they hold, are written in a state and read from it.

A backlog is `[rows, sizes of their batches]`, or else `[parts]`, of which each is one of

    {"listed": [rows, sizes]}
    {"epoch": [epoch, revision, start, stop]}: those positions, after so many of the state's edits
    {"chosen": [epoch, revision, start, stop, n]}: those of the positions that bitmap n has
    {"unsaved": [step, excluded, size, batches, start, stop]}: see `UnsavedRows`
"""

from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from typing import Any, get_args

from seekloader.errors import MAX_COUNT
from seekloader.orders.backlog import (
    Backlog,
    Bitmap,
    EpochRows,
    LazyEpoch,
    ListedRows,
    Part,
    UnsavedRows,
)
from seekloader.orders.dealing import MAX_RANKS, Layout, Split, Tail
from seekloader.orders.edits import Edits, edited, revision_of, version_of
from seekloader.orders.order import NativeOrder, PureEpoch
from seekloader.state.backlogs import BacklogShare, OpenRows, StepRows, TakenOver
from seekloader.validate import (
    expect,
    read_as,
    read_choice,
    read_int,
    read_ints,
    read_list,
    reading,
)

MAX_BATCH = 2**63  # People pass sys.maxsize for one batch of all rows.
_MAX_UNSAVED_BATCHES = 2**26


class BacklogWriter:
    """For a state over `size` rows. Its backlogs overlap, so `bitmaps` has each of theirs once."""

    def __init__(self, size: int, edits: Edits) -> None:
        self._size, self._edits = size, edits
        self.bitmaps: dict[Bitmap, int] = {}

    def backlog(self, backlog: Backlog) -> list[Any]:
        if all(isinstance(part.source, ListedRows) for part in backlog.parts):
            return [backlog.rows, backlog.sizes]
        return [[self._part(part) for part in backlog.merged_parts()]]

    def _part(self, part: Part) -> dict[str, Any]:
        source, edges = part.source, (part.picks.start, part.picks.stop)
        if isinstance(source, ListedRows):
            return {"listed": self.backlog(Backlog([part]))}
        if isinstance(source, UnsavedRows):
            return {"unsaved": [*astuple(source), *edges]}
        revision = revision_of(source.version, self._size, source.number, self._edits)
        assert revision is not None
        if source.bitmap is None:
            return {"epoch": [source.number, revision, *edges]}
        bitmap = self.bitmaps.setdefault(source.bitmap, len(self.bitmaps))
        return {"chosen": [source.number, revision, *edges, bitmap]}

    def open_rows(self, rows: OpenRows) -> list[Any]:
        steps = [[number, one.rank_slices, *self._step(one)] for number, one in rows.steps.items()]
        taken = rows.taken_over
        more = rows.share or (taken and [taken.step, taken.excluded, self.backlog(taken.backlog)])
        return [rows.frontier, rows.carried, rows.rank, steps, *filter(None, [more])]

    def _step(self, step: StepRows) -> list[Any]:
        if step.dealt is not None:
            return [{"layout": step.dealt.layout, "rows": self.backlog(step.dealt.rows)}]
        return [step.strided, step.whole, *([] if step.has_all_ranks else [step.world_size])]


class BacklogReader:
    """Positions are read as those of `order()`, which is called only if their rows are needed."""

    def __init__(
        self,
        size: int,
        seed: int,
        order: Callable[[], NativeOrder | None],
        edits: Edits,
        bitmaps: Any,
    ) -> None:
        self._size, self._edits = size, edits
        self._make = partial(_saved_epoch, order, seed, edits)
        self._epochs: dict[tuple[int, int], LazyEpoch] = {}
        self._bitmaps = [
            Bitmap(read_int("a bitmap's start", first), read_as("a bitmap", text, str))
            for first, text in bitmaps
        ]

    def backlog(self, *saved: Any) -> Backlog:
        if len(saved) == 1:
            return Backlog(map(self._part, read_list("the parts of its open rows", saved[0])))
        rows, sizes = saved
        rows, sizes = read_list("the list of open rows", rows), read_ints("their batches", sizes, 1)
        expect(sum(sizes) in (0, len(rows)), "its open rows do not fill their batches")
        return Backlog.of(rows, sizes)

    def _part(self, saved: Any) -> Part:
        ((kind, values),) = saved.items()
        if read_choice("a part", kind, ("listed", "epoch", "chosen", "unsaved")) == "listed":
            rows, sizes = values
            return self.backlog(rows, sizes).parts[0]
        numbers = read_ints("a part of its open rows", values)
        source: UnsavedRows | EpochRows
        if kind == "unsaved":
            step, excluded, length, batches, start, stop = numbers
            read_int("the number of unsaved batches", batches, 0, min(length, _MAX_UNSAVED_BATCHES))
            source = UnsavedRows(step, excluded, length, batches)
        else:
            epoch, revision, start, stop = numbers[:-1] if kind == "chosen" else numbers
            read_int("a revision", revision, 0, len(self._edits))
            lazy = LazyEpoch(partial(self._make, epoch, revision))
            source = EpochRows(
                epoch,
                version_of(self._size, epoch, self._edits, revision),
                self._bitmaps[numbers[-1]] if kind == "chosen" else None,
                self._epochs.setdefault((epoch, revision), lazy),
            )
            length = MAX_COUNT if source.chosen is None else len(source.chosen)
        expect(start < stop <= length, "a part of its open rows is empty or too long")
        return Part(source, range(start, stop))

    @reading("its record of whose rows are open")
    def open_rows(self, saved: Any, backlog: Backlog) -> OpenRows:
        frontier, carried, rank, listed, *more = saved
        expect(len(more) <= 1, "its record of whose rows are open is too long")
        return OpenRows(
            read_int("the step after the open ones", frontier),
            read_int("the number of carried rows", carried, 0, backlog.size),
            None if rank is None else read_int("the rank of the open rows", rank),
            {read_int("an open step", number): self._step(*rest) for number, *rest in listed},
            _read_share(*more) if more and rank is not None else None,
            self._taken_over(*more) if more and rank is None else None,
        )

    def _taken_over(self, saved: Any) -> TakenOver:
        step, excluded = read_ints("what it took over", saved[:-1])
        return TakenOver(step, excluded, self.backlog(*saved[-1]))

    def _step(self, rank_slices: Any, *rest: Any) -> StepRows:
        slices = [read_list("a rank's rows", one) for one in read_list("an open step", rank_slices)]
        if len(rest) == 1:
            expect(len(slices) <= 1, "an open step has the rows of several ranks twice")
            return StepRows.of(
                slices, read_layout(*rest[0]["layout"]), self.backlog(*rest[0]["rows"])
            )
        strided, whole, *ranks = rest
        read_list("an open step", slices, 1 if ranks else None)
        (world_size,) = read_ints("an open step's ranks", ranks, 2, MAX_RANKS) or [len(slices)]
        return StepRows(slices, strided, whole, world_size)


def read_layout(size: Any, ranks: Any, tail: Any, drop_last: Any, split: Any) -> Layout:
    return Layout(
        read_int("a batch size in history", size, int(split != "whole"), MAX_BATCH),
        read_int("a world size in history", ranks, 1, MAX_RANKS),
        read_choice("a tail in history", tail, get_args(Tail)),
        read_as("drop_last in history", drop_last, bool),
        read_choice("a split in history", split, get_args(Split)),
    )


def _read_share(saved: Any) -> BacklogShare:
    step, excluded, rows, ends = saved
    step, excluded = read_ints("a share of open rows", [step, excluded])
    return BacklogShare(step, excluded, read_list("its rows", rows), read_ints("its ends", ends, 1))


def _saved_epoch(
    rebuild: Callable[[], NativeOrder | None], seed: int, edits: Edits, epoch: int, revision: int
) -> PureEpoch:
    if (order := rebuild()) is None:
        raise ValueError("The state names open rows by positions that only its sampler can read.")
    return edited(order, seed, epoch, edits, revision)
