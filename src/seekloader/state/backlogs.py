"""What a state keeps of its backlogs, so that it does not grow with the ranks.

Rows are named by their positions wherever the saved order still has them there. What takes more
room than that is *bulky*. A state that has to load by itself keeps it for as long as it is needed.
One that loads only with the other ranks' keeps just its share, and the join puts those together.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from seekloader.orders.backlog import Backlog, EpochRows, LazyEpoch, ListedRows, Part, UnsavedRows
from seekloader.orders.dealing import Layout
from seekloader.orders.edits import (
    Edits,
    ThinnedOrder,
    count_excluded,
    edited,
    excluded,
    revision_of,
    revisions_with,
    version_of,
)
from seekloader.orders.mixture import MixtureOrder
from seekloader.orders.order import NativeOrder
from seekloader.state.history import Place, Record
from seekloader.state.rebuilding import REBUILT_KINDS

OLD_ROWS = 4096
"""Of earlier backlogs, which only serve to look their steps up."""
_OLD_STEPS = 64  # after a backlog's end. A rank that lags may need it to find its rows.
_LISTED_ROWS = 32  # So few take no more room than their positions.
_GAP: Any = object()


class DealtRows(NamedTuple):
    """The rows of all ranks in one step, and how they were dealt."""

    rows: Backlog
    layout: Layout


class StepRows(NamedTuple):
    """A step's rows as a state lists them, without padding. A committed row is None."""

    rank_slices: list[list[Any]]
    """Those of all ranks, or only of the one that saves them. With `dealt` there may be none."""
    strided: bool
    """The ranks took rows in turn, and not one run each."""
    whole: bool
    """Each rank's slice is one of the sampler's own batches."""
    world_size: int
    dealt: DealtRows | None = None

    @classmethod
    def of(cls, slices: list[list[Any]], layout: Layout, rows: Backlog | None = None) -> "StepRows":
        dealt = None if rows is None else DealtRows(rows, layout)
        strided, whole = layout.split == "stride", not layout.batch_size
        return cls(slices, strided, whole, layout.world_size, dealt)

    @property
    def has_all_ranks(self) -> bool:
        return len(self.rank_slices) == self.world_size

    def of_rank(self, rank: int) -> list[Any]:
        return self.rank_slices[rank if self.has_all_ranks else 0]

    def backlog(self) -> Backlog:
        """The open rows that it has, in the order in which they were dealt."""
        if self.dealt is not None and not self.rank_slices:
            return self.dealt.rows
        runs = zip_longest(*self.rank_slices) if self.strided else self.rank_slices
        kept = [[row for row in run if row is not None] for run in runs]
        return Backlog.of([*chain(*kept)], [*filter(None, map(len, kept))] if self.whole else ())


class TakenOver(NamedTuple):
    """The backlog that a run's ranks have loaded. Each later one is its end, less excluded rows."""

    step: int
    excluded: int
    """How many rows were excluded by then."""
    backlog: Backlog

    @classmethod
    def at(cls, place: Place) -> "TakenOver":
        last = place.history[-1] if place.history else place
        return cls(last.step, count_excluded(place.edits), last.backlog)

    def share(self, rank: int, ranks: int) -> "BacklogShare":
        backlog = self.backlog
        rows = backlog.take(range(rank, backlog.size, ranks))
        return BacklogShare(self.step, self.excluded, rows, backlog.ends[rank::ranks].tolist())


class BacklogShare(NamedTuple):
    """Of a `TakenOver`: every so many rows, and every so many of their batches' ends."""

    step: int
    excluded: int
    rows: list[Any]
    ends: list[int]


class OpenRows(NamedTuple):
    """Whose rows a backlog holds, so that the states of several ranks can be joined."""

    frontier: int
    """The first step that lies ahead of the cursor. Earlier ones are listed, or committed."""
    carried: int
    """Rows at the backlog's end that are from none of these steps."""
    rank: int | None
    """Who saved it, if single rows were committed: nothing is known of the other ranks' then."""
    steps: dict[int, StepRows]
    share: BacklogShare | None = None
    """Of what the run took over, if that is bulky and single rows were committed."""
    taken_over: TakenOver | None = None
    """All of it, if this rank saves no share and its history lacks it. Others may need it."""


Saved = tuple[Place, OpenRows | None]


def with_backlogs(saved: Saved, change: Callable[[Backlog], Backlog]) -> Saved:
    """The same, with `change` made to each backlog that is not empty."""
    place, open_rows = saved
    backlog = change(place.backlog) if place.backlog.size else place.backlog
    history = tuple(
        one._replace(backlog=backlog if one.backlog is place.backlog else change(one.backlog))
        if one.backlog.size
        else one
        for one in place.history
    )
    if open_rows is not None:
        steps = {
            number: step._replace(dealt=step.dealt._replace(rows=change(step.dealt.rows)))
            for number, step in open_rows.steps.items()
            if step.dealt is not None
        }
        taken = open_rows.taken_over
        taken = taken and taken._replace(backlog=change(taken.backlog))
        open_rows = open_rows._replace(steps=open_rows.steps | steps, taken_over=taken)
    return place._replace(history=history, backlog=backlog), open_rows


def with_parts(saved: Saved, kind: type, change: Callable[[Any, range], Iterable[Part]]) -> Saved:
    """The same, with `change` made to each part that has a source of this kind."""

    def changed(part: Part) -> Iterable[Part]:
        return change(*part) if isinstance(part.source, kind) else [part]

    return with_backlogs(saved, lambda backlog: Backlog(chain(*map(changed, backlog.parts))))


def with_rows(place: Place, open_rows: OpenRows | None, convert: Callable[[Any], Any]) -> Saved:
    """The same, with `convert` applied to each list of indices."""
    if open_rows is not None:
        steps = {
            number: step._replace(rank_slices=convert(step.rank_slices))
            for number, step in open_rows.steps.items()
        }
        share = open_rows.share and open_rows.share._replace(rows=convert(open_rows.share.rows))
        open_rows = open_rows._replace(steps=steps, share=share)
    return with_parts((place, open_rows), ListedRows, lambda *part: [Part(*part).listed(convert)])


# Positions.


def has_positions(saved: Saved) -> bool:
    found: list[Part] = []

    def note(backlog: Backlog) -> Backlog:
        found.extend(backlog.parts)
        return backlog

    with_backlogs(saved, note)
    return any(isinstance(part.source, EpochRows) for part in found)


def in_order(saved: Saved, order: NativeOrder, seed: int) -> Saved:
    """A state's positions as those of `order`."""
    find = epoch_finder(order, seed, saved[0].edits, order.size)

    def bound(source: EpochRows, picks: range) -> list[Part]:
        found = find(source)
        return [Part(source, picks).listed() if found is None else Part(found, picks)]

    return with_parts(saved, EpochRows, bound)


def for_order(saved: Saved, order: NativeOrder | None, seed: int, borrowed: Any = None) -> Saved:
    """The same rows, listed unless every loader that takes the state will find them in `order`."""
    place = saved[0]
    # With appended=True it may have other weights, or another order altogether.
    if order is not None and place.backlog.size and (order.replacement or not place.position):
        order = order if order.kind in REBUILT_KINDS or order.part(0, 1) else None

    def kept(part: Part, is_few: bool) -> Part:
        if not isinstance(source := part.source, EpochRows):
            return part
        is_ours = borrowed is None or borrowed["epoch"] != source.number
        if is_few or not is_ours or order is None:
            return part.listed()
        if revision_of(source.version, order.size, source.number, place.edits) is None:
            return part.listed()
        is_same = source.order is order or _has_rows(order, seed, place.edits, part)
        return part if is_same else part.listed()

    return with_backlogs(
        saved, lambda one: Backlog(kept(part, one.size <= _LISTED_ROWS) for part in one.parts)
    )


def _has_rows(order: NativeOrder, seed: int, edits: Edits, part: Part) -> bool:
    """Whether an order that has changed, as a mixture does, still has the same rows there."""
    source = part.source
    assert isinstance(source, EpochRows)
    last, known = source.epoch.compared  # A loop may save at every step.
    if last is not order:
        source.epoch.compared = order, (known := {})
    if (same := known.get(key := (source.bitmap, part.picks))) is None:
        found = epoch_finder(order, seed, edits, order.size)(source)
        try:
            same = found is not None and (
                _mix_alike(part, found) or found.take(part.picks) == part.rows
            )
        except ValueError:
            same = False
        known[key] = same
    return same


def _mix_alike(part: Part, found: EpochRows) -> bool:
    """Whether two mixtures show that without a look at the rows. Weights may change often."""

    def terms(source: Any) -> Any:
        if not isinstance(mixture := source.order, MixtureOrder):
            return None
        order, (start, stop) = source.epoch.get().order, source.positions(edges).tolist()
        if isinstance(order, ThinnedOrder):  # All gaps before a position have a say in it.
            start, stop = 0, order.whole_position(stop + 1) - 1
        elif order is not mixture:
            return None
        first, turns = mixture.turn_at(source.number, 0), [one.turn for one in mixture.changes]
        held = slice(bisect_right(turns, first + start) - 1, bisect_right(turns, first + stop))
        changes = [change._replace(step=0) for change in mixture.changes[held]]
        return mixture.params(), mixture.growth, first, changes

    edges = part.picks[:: max(len(part.picks) - 1, 1)]
    return len(edges) == 2 and (then := terms(part.source)) is not None and then == terms(found)


def epoch_finder(
    order: NativeOrder, seed: int, edits: Edits, size: int
) -> Callable[[EpochRows], EpochRows | None]:
    """It gives the same positions in `order`, unless `edits` no longer tell that epoch.

    `size` is that of the order that they are from.
    """

    @cache
    def epoch_at(number: int, revision: int) -> LazyEpoch:
        return LazyEpoch(partial(edited, order, seed, number, edits, revision))

    @cache
    def find(source: EpochRows) -> EpochRows | None:
        if (revision := revision_of(source.version, size, source.number, edits)) is None:
            return None
        version = version_of(order.size, source.number, edits, revision)
        return replace(
            source, version=version, epoch=epoch_at(source.number, revision), order=order
        )

    return find


# Bulky backlogs.


def unsaved(backlog: Backlog, step: int, edits: Edits) -> Backlog:
    """What stands for a backlog that is the end of that of `step`, with `edits` made."""
    source = UnsavedRows(step, count_excluded(edits), backlog.size, len(backlog.ends))
    return Backlog([Part(source, range(backlog.size))])


def is_well_behind(backlog: Backlog, layout: Layout, steps: int) -> bool:
    batches = backlog.size // layout.batch_size if layout.batch_size else len(backlog.ends)
    return steps > batches // layout.world_size + _OLD_STEPS


def without_old_backlogs(place: Place) -> Place:
    """Else a run would save what it once took over until its end."""

    def is_old(record: Record) -> bool:
        backlog, layout = record.backlog, record.layout
        is_bulky = backlog.size > OLD_ROWS and backlog.is_bulky(layout.world_size)
        return is_bulky and is_well_behind(backlog, layout, place.step - record.step)

    history = (
        one._replace(backlog=unsaved(one.backlog, one.step, place.edits[: one.revision]))
        if one.backlog.size and is_old(one)
        else one
        for one in place.history
    )
    return place._replace(history=tuple(history))


def with_unsaved_rows(ranks: Sequence[Saved]) -> list[Saved]:
    """The places of all ranks, each with the rows that it lacks and that the others tell."""
    shares = [rows.share for _, rows in ranks if rows is not None and rows.share is not None]
    known = [*chain(*map(_whole_backlogs, ranks)), *_put_together(shares, len(ranks))]
    shared, edits = {share.step for share in shares}, [place.edits for place, _ in ranks]

    @cache
    def rows_of(source: UnsavedRows) -> Backlog | None:
        until = (revisions_with(source.excluded, one) for one in edits)
        then = (one[: found[0]] for one, found in zip(edits, until, strict=True) if found)
        if (made := next(then, None)) is None:
            return None
        for step, count, backlog in known:
            follows = step == source.step or (step > source.step and source.step in shared)
            if follows and count <= source.excluded and backlog.size >= source.size:
                left = backlog.without(excluded(made)) if count < source.excluded else backlog
                if left.size >= source.size:
                    return left.after(left.size - source.size)
        return None

    def filled(source: UnsavedRows, picks: range) -> Iterable[Part]:
        rows = rows_of(source)
        return [Part(source, picks)] if rows is None else rows.cut(picks.start, picks.stop).parts

    return [with_parts(saved, UnsavedRows, filled) for saved in ranks]


def carried_of(saved: Saved) -> Backlog:
    """The end of the place's backlog that is from no step of the run that saved it."""
    place, open_rows = saved
    return place.backlog.after(place.backlog.size - open_rows.carried if open_rows else 0)


def _whole_backlogs(saved: Saved) -> Iterator[TakenOver]:
    place, open_rows = saved
    found = [
        TakenOver(one.step, count_excluded(place.edits[: one.revision]), one.backlog)
        for one in place.records_before(place.step)
        if one.backlog.size
    ]
    found.append(TakenOver(place.step, count_excluded(place.edits), carried_of(saved)))
    found += [open_rows.taken_over] if open_rows and open_rows.taken_over else []
    return (one for one in found if one.backlog.size and one.backlog.is_known)


def _put_together(shares: list[BacklogShare], ranks: int) -> list[TakenOver]:
    if len(shares) < ranks or len({(share.step, share.excluded) for share in shares}) > 1:
        return []
    rows, ends = (
        [one for one in chain(*zip_longest(*lists, fillvalue=_GAP)) if one is not _GAP]
        for lists in ([share.rows for share in shares], [share.ends for share in shares])
    )
    sizes = [end - start for start, end in zip([0, *ends], ends, strict=False)]
    return [TakenOver(shares[0].step, shares[0].excluded, Backlog.of(rows, sizes))]
