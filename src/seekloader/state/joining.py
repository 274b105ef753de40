"""One state from those of several ranks. Nothing else joins states.

Mostly the ranks' entries are put side by side. Only the ranks of a table can have committed
different rows of one order, and then all that any of them has left open becomes the backlog.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, Protocol

import numpy as np

from seekloader.errors import MAX_COUNT, START_OVER, StateError
from seekloader.orders.backlog import Backlog
from seekloader.orders.dealing import NO_BACKLOG, rank_slices
from seekloader.orders.edits import Edits, excluded
from seekloader.orders.order import NativeOrder
from seekloader.state.backlogs import (
    OpenRows,
    Saved,
    StepRows,
    carried_of,
    for_order,
    in_order,
    with_rows,
    with_unsaved_rows,
    without_old_backlogs,
)
from seekloader.state.commits import DealtStep
from seekloader.state.committed import inside_last_epoch, resumed
from seekloader.state.format import (
    SHARDED,
    Fields,
    Identity,
    State,
    check_identity,
    decode,
    encode,
    fields_of,
)
from seekloader.state.history import Place
from seekloader.state.lookup import EpochLookup, locate
from seekloader.state.rebuilding import REBUILT_KINDS
from seekloader.validate import reading

_SAME_STEPS = "Save when all ranks have committed the same steps."


class Table(Protocol):
    """What only a table's sampler knows."""

    def has_place_of_its_own(self, entry: dict[str, Any]) -> bool:
        """Whether a rank's entry only holds at the step at which it was saved."""

    def check_in_step(self, states: Sequence[State]) -> None:
        """Raise if more than an epoch's uneven end sets these states apart."""

    def epochs(
        self, slowest: State, furthest: State
    ) -> AbstractContextManager[Callable[[Edits], EpochLookup]]:
        """A context in which the saved run's steps between these two can be looked up."""

    @property
    def order(self) -> NativeOrder | None:
        """In that context: the order of `furthest`, unless it is a custom sampler's."""

    def extra_at(self, place: Place, states: Sequence[State]) -> Any:
        """In that context: the `extra` for `place`, from the first of `states` that has it."""

    def from_plain(self, rows: Any) -> Any: ...

    def to_plain(self, rows: Any) -> Any: ...


def join(
    states: Sequence[State],
    *,
    all_ranks: bool = False,
    uneven: bool = False,
    table: Table | None = None,
) -> State:
    """One state that each of these ranks can load. It is the first, with the entries of all.

    Args:
        all_ranks: They are meant to be those of a run's ranks, in order, and are checked for that.
        uneven: Ranks may stand at different steps, as `tail="exact"` allows.
        table: With it, ranks may have committed differently.
    """
    states = _built_alike(states)
    if not all_ranks:
        return _side_by_side(states)
    _check_one_run(states)
    entries = {entry["rank"]: entry for state in states for entry in state.ranks}
    if table is not None and not any(map(table.has_place_of_its_own, entries.values())):
        bare = [state._replace(ranks=()) for state in states]
        first = fields_of(bare[0])
        if any(fields_of(state) != first for state in bare):
            return _with_all_open_rows(bare, table)._replace(ranks=tuple(entries.values()))
    steps = [state.place.step for state in states]
    # What counts for a sharded stream is the tail that it was saved with.
    if len(set(steps)) > 1 and not (uneven or all(map(_ends_apart, states))):
        raise StateError(
            f"The ranks' states are from different steps ({steps}), and the rows in between "
            f"cannot be read again by index. {_SAME_STEPS}"
        )
    if table is not None:
        table.check_in_step(states)
    return _side_by_side(states)


def merge(saved: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """`join`, for states as `state_dict` returns them."""
    return encode(join([decode(state) for state in saved]))


def fit_side_by_side(states: Sequence[State]) -> bool:
    """Whether `join`, unchecked, keeps all that each state says."""
    states = _built_alike(states)
    first = _shared(states[0])
    return all(
        (state.ranks and (not state.split or _has_own_places(state))) or _shared(state) == first
        for state in states
    )


def of_one_rank(state: State, rank: int, world_size: int) -> State:
    """`state`, unless `join` has put several ranks' states in it. Then it is this rank's."""
    if not any("state" in entry for entry in state.ranks):
        return state
    entry = state.of_rank(rank)
    if entry is None or entry["world_size"] != world_size:
        raise StateError(
            f"This state is of {state.ranks[0]['world_size']} ranks that each read by themselves "
            f"and stood at different places, and it holds none for rank {rank} of {world_size}. "
            f"Load it on the ranks that saved it. {START_OVER}"
        )
    own = decode(entry["state"]) if "state" in entry else state
    return own._replace(ranks=({name: entry[name] for name in entry if name != "state"},))


def _built_alike(states: Sequence[State]) -> list[State]:
    """A rank that has joined a running job may have been built with another batch size."""
    sizes = states[0].batch_sizes
    return [state._replace(batch_sizes=sizes) if state.split else state for state in states]


def _side_by_side(states: Sequence[State]) -> State:
    """A rank that reads by itself, and stands apart from the first, has its state in its entry."""
    first, entries = _shared(states[0]), dict[int, dict[str, Any]]()
    for state in states:
        alone = not (state.split or _has_own_places(state)) and _shared(state) != first
        own = {"state": encode(state._replace(ranks=()))} if alone else {}
        entries |= {entry["rank"]: own | entry for entry in state.ranks}
    return states[0]._replace(ranks=tuple(entries[rank] for rank in sorted(entries)))


def _shared(state: State) -> Fields:
    return fields_of(state._replace(seed=0, ranks=()))


def _has_own_places(state: State) -> bool:
    return all("place" in entry for entry in state.ranks)


def _ends_apart(state: State) -> bool:
    return state.identity.kind == SHARDED and bool((state.extra or {}).get("apart"))


def _check_one_run(states: Sequence[State]) -> None:
    ranks = max(state.committers for state in states)
    if max(len(states), len({e["rank"] for state in states for e in state.ranks})) < ranks:
        raise StateError(
            f"This list has {len(states)} state(s) of a run on {ranks} data ranks. With "
            "auto_commit=False, the rows that the other ranks had not committed would be lost. "
            "Pass the state of each rank of the saved run, or save loader.gather_state(). If all "
            "ranks had committed the same steps, pass one state and not a list."
        )
    for rank, state in enumerate(states):
        misplaced = state.open_rows is not None and state.open_rows.rank not in (None, rank)
        reseeded = state.split and state.seed != states[0].seed and _follows_seed(state.identity)
        if misplaced or reseeded or state.identity.kind != states[0].identity.kind:
            raise StateError(
                "These are not the states of one run's ranks. Pass one for each data rank, in the "
                "order of the ranks."
            )


def _follows_seed(identity: Identity) -> bool:
    """Whether a state shows that its order does. If not, each rank may have drawn its own."""
    if identity.kind == SHARDED:
        return bool(identity.params.get("mixed") or identity.params.get("shuffle") != [False])
    return identity.kind not in ("sequential", "torch-distributed", "replay", "stream")


# Ranks that have committed differently.


def _with_all_open_rows(states: Sequence[State], table: Table) -> State:
    """It has the cursor of the rank that is furthest on."""
    for state in states:
        check_identity(state.identity, states[0].identity)
    slowest = min(states, key=lambda state: state.place.step)
    far = max(states, key=lambda state: (_open_rows(state).frontier, state.place.step))
    slowest = slowest._replace(place=slowest.place._replace(backlog=NO_BACKLOG), open_rows=None)
    with table.epochs(slowest, far) as epochs:
        with reading("the ranks' open rows"):
            filled = with_unsaved_rows([_as_read(state, table) for state in states])
            pairs = list(zip(states, filled, strict=True))
            ranks = [state._replace(place=place, open_rows=rows) for state, (place, rows) in pairs]
            furthest = next(rank for rank, state in zip(ranks, states, strict=True) if state is far)
            steps = _open_steps(ranks, furthest, epochs(far.place.edits), table)
            place = without_old_backlogs(_joined_place(ranks, furthest, steps, epochs(())))
            saved = for_order((place, None), table.order, far.seed, far.borrowed)
            place, _ = with_rows(*saved, table.to_plain)
        extra = table.extra_at(place, [far, *states])
    return far._replace(place=place, extra=extra, open_rows=None)


def _as_read(state: State, table: Table) -> Saved:
    saved = with_rows(state.place, state.open_rows, table.from_plain)
    # Other orders are read from the state, since a mixture's may differ from the furthest rank's.
    if table.order is not None and table.order.kind not in REBUILT_KINDS:
        return in_order(saved, table.order, state.seed)
    return saved


def _open_steps(states: Sequence[State], far: State, epochs: EpochLookup, table: Table) -> Backlog:
    """What all ranks have left open of the steps before the furthest rank's cursor."""
    ranks, steps = [_open_rows(state) for state in states], []
    behind = range(min(one.frontier for one in ranks), _open_rows(far).frontier)
    earlier = {number for one in ranks for number in one.steps if number < behind.start}
    for number in chain(sorted(earlier), behind):
        listed = {rank: one.steps[number] for rank, one in enumerate(ranks) if number in one.steps}
        # A rank whose cursor stands before this step has all its rows open, and lists none.
        is_needed = number in behind or not all(rows.rank_slices for rows in listed.values())
        step = _whole_step(number, list(listed.values()), far, epochs, is_needed, table)
        if any(rows.world_size != len(ranks) for rows in (step, *listed.values())):
            raise StateError(
                f"These {len(ranks)} states differ in what they have committed, but step {number} "
                f"was dealt to {step.world_size} rank(s). Pass one state for each data rank, in "
                "the order of the ranks."
            )
        slices = []
        for rank, one in enumerate(ranks):
            if (own := listed.get(rank)) is None or not own.rank_slices:
                slices.append(step.of_rank(rank) if own or number >= one.frontier else [])
                continue
            slices.append(own.of_rank(rank))
            if step.has_all_ranks and not own.has_all_ranks:
                _check_same_rows(number, slices[-1], step.of_rank(rank), table)
        left = step._replace(rank_slices=slices).backlog()
        steps.append(left if step.dealt is None else _found_in(step.dealt.rows, left))
    return Backlog(part for rows in steps for part in rows.parts)


def _whole_step(
    number: int, listed: list[StepRows], far: State, epochs: EpochLookup, needed: bool, table: Table
) -> StepRows:
    """With the slices of all ranks. Unless those are `needed`, they only serve to save room."""
    whole = (one for one in listed if one.has_all_ranks or (one.dealt and one.dealt.rows.is_known))
    try:
        if (step := next(whole, None)) is None:
            if not needed and table.order is None:
                return listed[0]
            if number >= far.place.step:
                raise ValueError("It is not on record.")
            found = locate(far.place, number, epochs)
            step = DealtStep(found.queue, found.step, found.layout).all_rows
        return step._replace(rank_slices=rank_slices(*step.dealt)) if step.dealt else step
    except ValueError as error:
        if needed:
            raise _unknown_step(number, str(error)) from error
        return listed[0]._replace(dealt=None)


def _found_in(whole: Backlog, some: Backlog) -> Backlog:
    """`some` as a selection from `whole`, so that it need not be listed."""
    rows, at = whole.rows, -1
    found = whole.only(np.array([at := rows.index(row, at + 1) for row in some.rows], np.int64))
    return found if found.sizes == some.sizes else some  # A row may come in several batches.


def _check_same_rows(number: int, still_open: list[Any], dealt: list[Any], table: Table) -> None:
    """A custom sampler that is run again may give other rows than it gave."""
    again = [
        row if kept is not None else None for kept, row in zip(still_open, dealt, strict=False)
    ]
    if len(dealt) != len(still_open) or table.to_plain(again) != table.to_plain(still_open):
        raise _unknown_step(number, "The sampler now gives other rows for it.")


def _unknown_step(number: int, why: str) -> StateError:
    return StateError(
        f"Some ranks have committed step {number} and others have not, and its rows cannot be "
        f"looked up. {why} {_SAME_STEPS}"
    )


def _joined_place(
    states: Sequence[State], far: State, steps: Backlog, epochs: EpochLookup
) -> Place:
    carried, frontier = _carried(far), _open_rows(far).frontier
    if not carried.is_known:
        raise StateError(
            "These states each hold a share of the open rows that their run took over, and the "
            "shares do not fit together. Pass the state of each rank of one run, in which all "
            "ranks have loaded the same state."
        )
    if any(_carried(one) != carried for one in states if _open_rows(one).frontier == frontier):
        raise StateError(
            "These states are from one step and have different rows open, but the loader did not "
            "split their data. Give each rank its own state back."
        )
    then, places = far.place, [state.place for state in states]
    gone, latest = excluded(then.edits), max((then, *places), key=lambda place: place.step)
    lost = any(one.edits and not np.isin(excluded(one.edits), gone).all() for one in places)
    if lost or (len(latest.edits), len(excluded(latest.edits))) != (len(then.edits), len(gone)):
        raise StateError("These states differ in their excluded rows. Call exclude on all ranks.")
    backlog = steps.without(gone) + carried
    if backlog.size > carried.size:
        then = inside_last_epoch(then, lambda epoch: epochs(epoch, 0).reach(MAX_COUNT))
    return resumed(latest, then, latest.step, backlog, jumped=backlog != then.backlog)


def _open_rows(state: State) -> OpenRows:
    return state.open_rows or OpenRows(state.place.step, state.place.backlog.size, None, {})


def _carried(state: State) -> Backlog:
    return carried_of((state.place, state.open_rows))
