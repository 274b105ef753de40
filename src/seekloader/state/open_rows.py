"""The place to save while steps are open, on one rank or on all.

Whole steps committed in order need only an earlier place. Otherwise the cursor stands after the
last step of which anything is committed, and the open rows before it become the backlog.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np

from seekloader.errors import StateError
from seekloader.orders.dealing import Layout, Step
from seekloader.orders.edits import excluded
from seekloader.orders.queue import Backlog, SampleQueue
from seekloader.state.commits import CommitLog, Dealt, OpenStep, SavePoint
from seekloader.state.history import Place
from seekloader.state.listing import Listing

_OLD_ROWS = 4096  # of earlier backlogs, which only serve to look their steps up

EndOf = Callable[[int], int | None]
"""Gives an epoch's length, if the cursor can be put back there."""


class Committed(NamedTuple):
    place: Place
    kept: Any = None
    """What the source kept of that place."""
    listing: Listing | None = None


def dealt_in(queue: SampleQueue, step: Step, layout: Layout) -> Dealt:
    return Dealt(queue.rank_slices(step, layout), layout.split == "stride", not layout.batch_size)


def committed(log: CommitLog, now: SavePoint, end_of: EndOf) -> Committed:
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
    frontier, gone = then.place.step, excluded(live.edits)
    still_open = {step.number: _still_open(step) for step in listed}
    carried = then.place.backlog.without(gone)
    backlog = _backlog(still_open.values(), carried).without(gone)
    if len(backlog.rows) > len(carried.rows):
        landing = log.landing(frontier) if log.last_jump(live) < frontier else None
        epoch_end = following.epoch_end if following else landing and landing.epoch_end
        then = epoch_end or then._replace(place=_inside_last_epoch(then.place, end_of))
    place = _resumed(live, then.place, number, backlog, jumped=bool(listed))
    if len(first.rank_slices) == 1 or not (listed or log.by_rows):
        return Committed(place, then.kept)
    rank = steps[0].rank if log.by_rows else None
    return Committed(place, then.kept, Listing(frontier, len(carried.rows), rank, still_open))


def furthest(states: Sequence[Committed]) -> int:
    """Which of the ranks' states has the cursor that the joint one takes."""
    return max(
        range(len(states)), key=lambda n: (_listing(states[n]).frontier, states[n].place.step)
    )


def joined(states: Sequence[Committed], look: Callable[[int], Dealt], end_of: EndOf) -> Place:
    """One place for ranks that have committed differently. `look` finds a step of the furthest."""
    listings = [_listing(state) for state in states]
    far, listing = states[at := furthest(states)].place, listings[at]
    behind = range(min(one.frontier for one in listings), listing.frontier)
    steps = []
    for number in sorted({*behind, *chain.from_iterable(one.steps for one in listings)}):
        known = [one.steps[number] for one in listings if number in one.steps]
        whole = listing.steps.get(number) or (look(number) if number in behind else known[0])
        if len(whole.rank_slices) != len(states):
            raise StateError(
                f"These {len(states)} states differ in what they have committed, but step {number} "
                f"was dealt to {len(whole.rank_slices)} rank(s). Pass one state for each data rank, "
                "in the order of the ranks."
            )
        owners = (whole if number >= one.frontier else one.steps.get(number) for one in listings)
        rank_slices = [
            owner.rank_slices[rank] if owner else [] for rank, owner in enumerate(owners)
        ]
        steps.append(whole._replace(rank_slices=rank_slices))
    carried = _carried(states[at])
    if any(
        _carried(one) != carried for one in states if _listing(one).frontier == listing.frontier
    ):
        raise StateError(
            "These states are from one step and have different rows open, but the loader did not "
            "split their data. Give each rank its own state back."
        )
    backlog = _backlog(steps, carried).without(gone := excluded(far.edits))
    latest = max((far, *(state.place for state in states)), key=lambda place: place.step)
    lost = any(not np.isin(excluded(one.place.edits), gone).all() for one in states)
    if lost or len(latest.edits) != len(far.edits):
        raise StateError("These states differ in their excluded rows. Call exclude on all ranks.")
    then = _inside_last_epoch(far, end_of) if len(backlog.rows) > len(carried.rows) else far
    return _resumed(latest, then, latest.step, backlog, jumped=backlog != far.backlog)


def _listing(state: Committed) -> Listing:
    return state.listing or Listing(state.place.step, len(state.place.backlog.rows), None, {})


def _carried(state: Committed) -> Backlog:
    return state.place.backlog.after(len(state.place.backlog.rows) - _listing(state).carried)


def _still_open(step: OpenStep) -> Dealt:
    assert step.dealt is not None
    rank_slices = list(step.dealt.rank_slices)
    rank_slices[step.rank] = [
        None if n in step.done else row for n, row in enumerate(rank_slices[step.rank])
    ]
    return step.dealt._replace(rank_slices=rank_slices)


def _backlog(steps: Iterable[Dealt], carried: Backlog) -> Backlog:
    """The open rows in the order in which they were dealt, and then `carried`."""
    rows: list[Any] = []
    sizes: list[int] = []
    for step in steps:
        for run in zip_longest(*step.rank_slices) if step.strided else step.rank_slices:
            kept = [row for row in run if row is not None]
            rows += kept
            sizes += [len(kept)] if step.whole and kept else []
    return Backlog((*rows, *carried.rows), (*sizes, *carried.sizes))


def _inside_last_epoch(place: Place, end_of: EndOf) -> Place:
    """With open rows, an epoch is not over: `range(loader.epoch, epochs)` must still enter it."""
    end = None if place.position or not place.epoch else end_of(place.epoch - 1)
    return place._replace(epoch=place.epoch - 1, position=end) if end else place


def _resumed(live: Place, then: Place, step: int, backlog: Backlog, jumped: bool) -> Place:
    """`then`'s cursor as step `step`, with the edits and the record of steps of `live`."""
    history, room = [record for record in live.history if record.step < step], _OLD_ROWS
    for number in reversed(range(len(history) - 1)):
        if (room := room - len(history[number].backlog.rows)) < 0:
            history = history[number + 1 :]
            break
    place = Place(then.epoch, then.position, step, tuple(history), backlog, live.edits)
    last = then.history[-1] if then.history else None
    if last is None:
        return place.recorded()
    leads_here = history and last.step < step and history[-1].revision == len(live.edits)
    return place if leads_here and not jumped else place.dealt_in(last.layout, jumped=True)
