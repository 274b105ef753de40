"""`auto_commit=False`: the place that a state holds of a table with open steps.

Whole steps committed in order need only an earlier place. Otherwise the cursor stands after the
last step of which anything is committed, and the open rows before it become the backlog.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

from seekloader.orders.backlog import Backlog
from seekloader.orders.dealing import Layout
from seekloader.orders.edits import count_excluded, excluded
from seekloader.orders.order import PureEpoch
from seekloader.state.backlogs import (
    OLD_ROWS,
    OpenRows,
    StepRows,
    TakenOver,
    is_well_behind,
    unsaved,
)
from seekloader.state.commits import CommitLog, OpenStep, SavePoint
from seekloader.state.history import MAX_RECORDS, Place, Record

EndOf = Callable[[int], int | None]
"""Gives an epoch's length, if the cursor can be put back there."""


class Committed(NamedTuple):
    place: Place
    kept: Any = None
    """What the source kept of that place."""
    open_rows: OpenRows | None = None


def committed(
    log: CommitLog, now: SavePoint, end_of: EndOf, epoch_at: Callable[[Place], PureEpoch | None]
) -> Committed:
    """What a state holds of a map-style run that has been handed everything up to `now`."""
    live = now.place
    if not (steps := log.open_before(live.step)) or (first := steps[0].dealt) is None:
        return Committed(*now)
    # Numbers of committed steps are never used again, so that those can still be looked up.
    number = next((step.number for step in steps if step.number > log.newest), live.step)
    # An earlier place would lose a later jump, and is no use if its steps have changed since.
    unchanged = live.history[0].step if live.history else live.step
    frontier = max(number, log.last_jump(live), unchanged)
    listed = log.open_before(frontier if log.lost is None else min(frontier, log.lost))
    following = steps[len(listed)] if len(listed) < len(steps) else None
    then = following.before if following else now
    frontier, ranks = then.place.step, first.layout.world_size
    # After single rows, only all ranks' states together can be loaded. So each lists just its own
    # rows of the steps that the join can look up.
    records = _records_to_keep(live, number)
    if len(records) >= MAX_RECORDS:
        records = records[3:]  # The saved place's own record may push these out.
    on_record = range(records[0].step, number) if log.by_rows and records else range(0)
    still_open = {one.number: _still_open(one, log.by_rows, on_record) for one in listed}

    def left(rows: Backlog, since: Place) -> Backlog:
        if since.edits is live.edits or not rows.size:
            return rows
        return rows.without(excluded(live.edits), epoch_at(live))

    parts = (left(still_open[one.number].backlog(), one.before.place).parts for one in listed)
    own, carried = Backlog(chain(*parts)), left(then.place.backlog, then.place)
    taken, share = log.taken_over, None
    if log.by_rows and taken.backlog.is_bulky(ranks):
        share, carried = taken.share(steps[0].rank, ranks), unsaved(carried, taken.step, live.edits)
        still_open = {one.number: _unsaved_in(still_open[one.number], one, taken) for one in listed}
    if own.size:
        landing = log.landing(frontier) if log.last_jump(live) < frontier else None
        epoch_end = following.epoch_end if following else landing and landing.epoch_end
        then = epoch_end or then._replace(place=inside_last_epoch(then.place, end_of))
    place = resumed(live, then.place, number, own + carried, jumped=bool(listed))
    whole = None if log.by_rows else _unless_held(taken, place, first.layout, bool(listed))
    if ranks == 1 or not (listed or log.by_rows or whole):
        return Committed(place, then.kept)
    if share is not None:
        history = (
            one._replace(backlog=unsaved(one.backlog, taken.step, live.edits[: one.revision]))
            if one.backlog.size and taken.step <= one.step < number
            else one
            for one in place.history
        )
        place = place._replace(history=tuple(history))
    rank = steps[0].rank if log.by_rows else None
    return Committed(
        place, then.kept, OpenRows(frontier, carried.size, rank, still_open, share, whole)
    )


def _still_open(step: OpenStep, by_rows: bool, on_record: range) -> StepRows:
    dealt = step.dealt
    assert dealt is not None
    is_alone = dealt.layout.world_size == 1
    if not (step.done if is_alone else by_rows):
        return dealt.all_rows
    own, done = dealt.own_rows(step.rank), step.done or bytes(step.size)
    own = [None if is_done else row for row, is_done in zip(own, done, strict=False)]
    if is_alone or (step.number in on_record and dealt.is_found_again):
        return StepRows.of([own], dealt.layout)
    slices = dealt.all_rows.rank_slices
    return dealt.all_rows._replace(
        rank_slices=[*slices[: step.rank], own, *slices[step.rank + 1 :]]
    )


def _unless_held(taken: TakenOver, place: Place, layout: Layout, lists: bool) -> TakenOver | None:
    """A rank that saves no share has to save all, in case that the others save only theirs."""
    if steps := place.step - taken.step:
        is_held = any(one.step == taken.step for one in place.history)
    else:
        is_held = not lists and count_excluded(place.edits) == taken.excluded
    if is_held or not taken.backlog.is_bulky(layout.world_size):
        return None
    return None if is_well_behind(taken.backlog, layout, steps) else taken


def _unsaved_in(rows: StepRows, step: OpenStep, taken: TakenOver) -> StepRows:
    """Without the other ranks' rows that the step has from the backlog."""
    if (dealt := rows.dealt) is None:
        return rows
    before = step.before.place
    first = unsaved(before.backlog, taken.step, before.edits).cut(0, dealt.rows.size)
    return rows._replace(dealt=dealt._replace(rows=first + dealt.rows.after(first.size)))


def inside_last_epoch(place: Place, end_of: EndOf) -> Place:
    """With open rows, an epoch is not over: `range(loader.epoch, epochs)` must still enter it."""
    end = None if place.position or not place.epoch else end_of(place.epoch - 1)
    return place._replace(epoch=place.epoch - 1, position=end) if end else place


def resumed(live: Place, then: Place, step: int, backlog: Backlog, jumped: bool) -> Place:
    """`then`'s cursor as step `step`, with the edits and the record of steps of `live`."""
    history = _records_to_keep(live, step)
    place = Place(then.epoch, then.position, step, history, backlog, live.edits)
    last = then.history[-1] if then.history else None
    if last is None:
        return place.recorded()
    leads_here = history and last.step < step and history[-1].revision == len(live.edits)
    return place if leads_here and not jumped else place.dealt_in(last.layout, jumped=True)


def _records_to_keep(live: Place, step: int) -> tuple[Record, ...]:
    history, room = live.records_before(step), OLD_ROWS
    for number in reversed(range(len(history) - 1)):
        if (backlog := history[number].backlog).size:
            is_bulky = backlog.is_bulky(history[number].layout.world_size)
            if (room := room - (backlog.size if is_bulky else backlog.cost)) < 0:
                return history[number + 1 :]
    return history
