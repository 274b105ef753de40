"""One state from those of several ranks."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from seekloader.errors import START_OVER, StateError
from seekloader.orders.dealing import Backlog
from seekloader.orders.edits import excluded
from seekloader.state.commits import (
    Committed,
    EndOf,
    OpenRows,
    StepRows,
    _backlog,
    _inside_last_epoch,
    _resumed,
)
from seekloader.state.format import (
    SHARDED,
    Identity,
    State,
    decode,
    encode,
)
from seekloader.state.history import Place


def merge(states: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The first state with the `ranks` entries of all, so that each rank can load it.

    A rank that reads by itself, and stands elsewhere than the first, has its state in its entry.
    """
    found = [decode(state) for state in states]
    first, entries = _common(found[0]), dict[int, dict[str, Any]]()
    for state in found:
        alone = not (state.split or _has_own_places(state)) and _common(state) != first
        own = {"state": encode(state._replace(ranks=()))} if alone else {}
        entries |= {entry["rank"]: own | entry for entry in state.ranks}
    return encode(found[0]._replace(ranks=tuple(entries[rank] for rank in sorted(entries))))


def merges_whole(states: Sequence[dict[str, Any]]) -> bool:
    """Whether `merge` keeps all that each state says."""
    found = [decode(state) for state in states]
    first = _common(found[0])
    return all(
        (state.ranks and (not state.split or _has_own_places(state))) or _common(state) == first
        for state in found
    )


def of_one_rank(state: State, rank: int, world_size: int) -> State:
    """`state`, unless `merge` has put several ranks' states in it. Then it is this rank's."""
    if not any("state" in entry for entry in state.ranks):
        return state
    entry = state.of_rank(rank)
    if entry is None or entry["world_size"] != world_size:
        raise StateError(
            f"This state is of {state.ranks[0]['world_size']} ranks that each read by themselves "
            f"and stood at different places, and it holds none for rank {rank} of {world_size}. "
            f"Load it on the ranks that saved it. {START_OVER}"
        )
    own = decode(entry.pop("state")) if "state" in entry else state
    return own._replace(ranks=(entry,))


def _common(state: State) -> dict[str, Any]:
    return encode(state._replace(seed=0, ranks=()))


def _has_own_places(state: State) -> bool:
    return all("place" in entry for entry in state.ranks)


def check_one_run(states: Sequence[State]) -> None:
    """Raise if `states` cannot be those of one run's ranks, in the order of the ranks."""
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


def furthest(states: Sequence[Committed]) -> int:
    """Which of the ranks' states has the cursor that the joint one takes."""
    return max(
        range(len(states)), key=lambda n: (_listing(states[n]).frontier, states[n].place.step)
    )


def joined(states: Sequence[Committed], look: Callable[[int], StepRows], end_of: EndOf) -> Place:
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
                f"was dealt to {len(whole.rank_slices)} rank(s). Pass one state for each data "
                "rank, in the order of the ranks."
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


def _listing(state: Committed) -> OpenRows:
    return state.open_rows or OpenRows(state.place.step, len(state.place.backlog.rows), None, {})


def _carried(state: Committed) -> Backlog:
    return state.place.backlog.after(len(state.place.backlog.rows) - _listing(state).carried)
