"""The states of ranks that may stand at different places, as tail="exact" allows.

Each rank saves its own place. A team goes on from that of its rank which is furthest behind, and
leaves out the turns that the others have had since.
"""

from collections import defaultdict
from typing import Any

from seekloader.errors import START_OVER, StateError
from seekloader.sharded import saving
from seekloader.sharded.lanes import Dealer, Front
from seekloader.sharded.reading import Handed, Reading
from seekloader.sharded.saving import counts_in
from seekloader.state.format import State
from seekloader.state.history import Place

_Entry = dict[str, Any]
_BETWEEN_EPOCHS = "If all ranks stood between the same two epochs, pass checks=False."


def team_part(reading: Reading, place: Place, dealer: Dealer, latest: Reading | None) -> _Entry:
    """`latest` is the reading after the last step, which may have ended the epoch before."""
    taken = [[lane, reading.front.taken(lane)] for lane in dealer.team_lanes]
    part: _Entry = {"place": [*place[:3], reading.front.total], "taken": taken}
    part["batch_size"] = dealer.layout.batch_size
    if any(reading.growth):  # It ends with the epoch.
        part["growth"] = reading.growth
    led = latest if latest is not None and place[:2] == (latest.epoch + 1, 0) else reading
    if led.lead:
        steps = [[step.position, *step.turns] for step in led.lead]
        anchors = saving.listed(led.lead[0].anchors, dealer)
        part["lead"] = {"origin": led.origin, "steps": steps, "anchors": anchors}
    return part


@saving.readable()
def restore(state: State, dealer: Dealer, checks: bool) -> tuple[Place, Reading]:
    """The place is that of the rank which is furthest behind. Others may have ended the epoch."""
    first = min(state.ranks, key=_place)
    epoch, position, step, turn = _place(first)
    if any(e["place"][:2] != [epoch + 1, 0] for e in state.ranks if e["place"][0] != epoch):
        raise StateError(
            'These states were saved in different epochs, as tail="exact" allows. Save them '
            f"before any rank begins its next epoch. {START_OVER}"
        )
    place = state.place if state.place[:3] == (epoch, position, step) else Place(epoch, 0, step)
    extra = state.extra | {"turn": turn, "origin": epoch, "growth": first.get("growth", [()])}
    shared = state._replace(place=place._replace(position=position), extra=extra)
    reading = saving.from_shared_part(shared, 1, False, False)

    is_own = _is_own(list(state.ranks), dealer)
    lanes, unknown = (
        dealer.lanes,
        set(dealer.counted_lanes if turn or (checks and not is_own) else ()),
    )
    counts, ended = [reading.front.taken(lane) for lane in range(lanes)], []
    for team in _teams(state):
        behind = min(team, key=_place)
        for lane, count in map(counts_in, behind["taken"]):
            if behind["place"][0] == epoch:
                counts[lane] = count
            else:
                ended.append(lane)
        is_whole = len(team) * lanes == behind["world_size"] * len(behind["taken"])
        if is_whole or _is_own(team, dealer):
            unknown -= {lane for lane, _ in behind["taken"]}
    if unknown:
        raise StateError(
            'This state was saved with tail="exact" and holds the places of only some ranks, which '
            f"do not know how far the others have come in this rank's shards. {saving.GATHER}"
            + ("" if turn else f" {_BETWEEN_EPOCHS}")
        )

    front, leads = Front.of(counts), [entry["lead"] for entry in state.ranks if "lead" in entry]
    ahead = [lead | {"given": [t for _, *turns in lead["steps"] for t in turns]} for lead in leads]
    reading = saving.with_own_parts(reading._replace(front=front), [*state.ranks, *ahead])
    reading = reading.with_spent(ended)
    if leads and leads[0]["origin"] == epoch and is_own:
        # Each rank loads its own, and stays as far ahead.
        steps = map(counts_in, leads[0]["steps"])
        reading = reading._replace(lead=tuple(Handed(at, turns, {}) for at, *turns in steps))
    return place._replace(position=position - turn + front.total), reading


def is_partial(state: State) -> bool:
    """Whether it leaves open where some ranks stood."""
    return bool(state.extra.get("apart")) and len(state.ranks) < state.ranks[0]["world_size"]


def need_whole_to_grow(state: State, reading: Reading) -> None:
    """Appended shards join an epoch that no rank has begun."""
    if is_partial(state) and not reading.front.total:
        raise StateError(
            'appended=True needs to know whether any rank has begun this epoch. With tail="exact", '
            f"one rank's state does not tell. {saving.GATHER} {_BETWEEN_EPOCHS}"
        )


@saving.readable()
def out_of_step(state: State) -> str | None:
    """What is wrong if a rank is further ahead of its team than its entry accounts for."""
    for team in _teams(state):
        places = [counts_in([entry["origin"], entry.get("at", 0)]) for entry in team]
        for entry, place in zip(team, places, strict=True):
            lead = entry.get("lead")
            if min(place, [lead["origin"], lead["steps"][0][0]] if lead else place) > min(places):
                return (
                    f"Ranks {team[places.index(min(places))]['rank']} and {entry['rank']} share "
                    "lanes, but their states are from different places, so samples would be lost "
                    "or repeated at a resume. Save when all ranks have taken, skipped and "
                    "committed the same steps."
                )
    if any(entry.get("counted") != state.ranks[0].get("counted") for entry in state.ranks):
        return (
            "The ranks have mixed their sources in different weights, so samples would be lost or "
            "repeated at a resume. Call set_weights() on all ranks, at the same step."
        )
    return None


def _teams(state: State) -> list[list[_Entry]]:
    """Unless they end apart, all ranks are one."""
    teams = defaultdict(list)
    for entry in state.ranks:
        teams[entry["taken"][0][0] if "taken" in entry else 0].append(entry)
    return list(teams.values())


def _place(entry: _Entry) -> list[int]:
    return counts_in(entry["place"])


def _is_own(entries: list[_Entry], dealer: Dealer) -> bool:
    """Whether there is only this rank's entry, and it will be dealt what it would have been."""
    layouts = [(entry["rank"], entry["batch_size"], entry["world_size"]) for entry in entries]
    return layouts == [(dealer.rank, *dealer.layout[:2])]
