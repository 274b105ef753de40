"""A sharded stream's part of a state. See docs/state.md.

`params` name the shards, `extra` holds what all ranks know, and each entry of `ranks` holds the
anchors of the lanes that one rank reads.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from seekloader.core.errors import MAX_COUNT, StateError, whole_number
from seekloader.core.history import Place
from seekloader.core.lanes import MAX_LANES, SHARDED, Dealer, Front
from seekloader.core.shards import ShardOrder
from seekloader.core.state import START_OVER, Identity, State, check_identity, damaged
from seekloader.data.shard_names import difference, name_of
from seekloader.data.sharded import MixedStream, ShardedStream, Shards
from seekloader.loading.sources.sharded.lane import Anchor
from seekloader.loading.sources.sharded.reading import Reading

_GATHER = "Save loader.gather_state(), or load the list of all ranks' states."


def identity(stream: ShardedStream) -> Identity:
    sources = stream._sources
    params = {
        "endless": stream.endless,
        "mixed": isinstance(stream, MixedStream),
        "shuffle": [source.shuffle for source in sources],
        "window": [source.window for source in sources],
        "shards": [len(source.shards) for source in sources],
        "names": [source.summary for source in sources],
    }
    return Identity(SHARDED, sum(len(source.shards) for source in sources), params)


def saved_sizes(saved: Identity, stream: ShardedStream, appended: bool) -> list[int]:
    """How many shards each source had. Raises unless they are this stream's, or its first."""
    here = identity(stream)
    if saved.kind != SHARDED:
        check_identity(saved, here)
    try:
        sizes = [whole_number("shards", size, 1) for size in saved.params["shards"]]
        names = [str(name) for name, _ in zip(saved.params["names"], sizes, strict=True)]
    except (KeyError, TypeError, ValueError) as error:
        raise damaged("its parameters do not describe a sharded stream") from error
    count, sources = len(sizes), stream._sources
    if count != len(sources) and not (appended and 0 < count < len(sources)):
        raise StateError(
            f"This state was saved for {count} source(s), but this stream has {len(sources)}. A "
            f"mixture may get new sources at its end, with appended=True. {START_OVER}"
        )
    for number, (source, size, summary) in enumerate(zip(sources, sizes, names, strict=False)):
        _check_shards(source, size, summary, appended, f"source {number}" * (count > 1))
    params = {k: v[:count] if isinstance(v, list) else v for k, v in here.params.items()}
    check_identity(saved, Identity(SHARDED, sum(sizes), params | {"shards": sizes, "names": names}))
    return sizes


def _check_shards(source: Shards, size: int, summary: str, appended: bool, which: str) -> None:
    shards = source.shards
    if summary == source.summary and size == len(shards):
        return
    advice = "Pass the shards of the saved run, in their order."
    if (found := difference(shards, size, summary)) is None:
        if appended:
            return
        found = f"those from {name_of(shards[size])!r} on are new"
        advice = "To take them in, call load_state_dict(state, appended=True)."
    raise StateError(
        f"This state was saved for another list of shards: {which or 'the stream'} had {size} and "
        f"has {len(shards)}, and {found}. {advice} {START_OVER}"
    )


def shared_part(reading: Reading, apart: bool, weights: Any) -> dict[str, Any]:
    front, counts = reading.front, reading.counts
    optional = {
        "uneven": None if apart else front.uneven,
        "apart": apart,
        "offset": reading.offset,
        "growth": any(reading.growth) and reading.growth,
        "counts": None if counts is None else counts.tolist(),
        "weights": weights,
    }
    fixed = {"lanes": front.lanes, "turn": front.total, "origin": reading.origin}
    return fixed | {key: value for key, value in optional.items() if value}


def own_part(reading: Reading, lanes: Collection[int]) -> dict[str, Any]:
    anchors = [
        [source, lane, *reading.anchor(source, lane)]
        for source in range(len(reading.growth))
        for lane in sorted(lanes)
        if (source, lane) in reading.anchors
    ]
    return {"origin": reading.origin, "anchors": anchors}


def team_part(reading: Reading, place: Place, lanes: range) -> dict[str, Any]:
    """With tail="exact", a rank counts only its team's lanes, and ends its epoch with them."""
    taken = [[lane, reading.front.taken(lane)] for lane in lanes]
    growth = {"growth": reading.growth} if any(reading.growth) else {}  # It ends with the epoch.
    return {"place": [*place[:3], reading.front.total], "taken": taken, **growth}


class Restored(NamedTuple):
    place: Place
    reading: Reading
    uncounted: set[int]
    """The lanes that only other ranks have counted."""


def restore(state: State, sources: int, endless: bool, mixed: bool) -> Restored:
    try:
        if state.extra.get("apart"):
            return _join_teams(state)
        reading = _shared(state, sources, endless, mixed)
        return Restored(state.place, _anchored(reading, state.ranks), set())
    except StateError:
        raise
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise damaged("its lanes cannot be read") from error


def _shared(state: State, sources: int, endless: bool, mixed: bool) -> Reading:
    extra, place = state.extra, state.place
    lanes = whole_number("lanes", extra["lanes"], 1, MAX_LANES)
    turn, origin = _numbers([extra["turn"], extra["origin"]])
    offset = whole_number("offset", extra.get("offset", 0), 0, turn)
    front = Front.of(_numbers(extra["uneven"])) if "uneven" in extra else Front(lanes, turn)
    growth = tuple(
        tuple((whole_number("slot", slot, 1), whole_number("size", n, 1)) for slot, n in source)
        for source in extra.get("growth", [()] * sources)
    )
    counts = np.array([_numbers(row) for row in extra["counts"]], np.int64) if mixed else None
    sound = front[:2] == (lanes, turn) and len(growth) == sources
    sound &= turn - offset == place.position if endless else turn <= place.position
    sound &= all(n <= state.identity.size for source in growth for _, n in source)
    if counts is not None:
        each = [front.taken(lane) for lane in range(lanes)]
        sound &= counts.shape == (sources, lanes) and counts.sum(axis=0).tolist() == each
    if not sound:
        raise ValueError("The counts do not add up.")
    return Reading(place.epoch, front, origin, offset, growth, counts, {})


def _anchored(reading: Reading, entries: Sequence[dict[str, Any]]) -> Reading:
    """With the latest of all ranks' anchors for each lane."""
    anchors: dict[tuple[int, int], Anchor] = {}
    # With tail="exact", a rank may still be in the epoch before, whose shards lay otherwise.
    entries = [entry for entry in entries if _numbers([entry["origin"]]) == [reading.origin]]
    for source, lane, *numbers in (_numbers(row, -1) for e in entries for row in e["anchors"]):
        anchor, lanes = Anchor(*numbers), reading.front.lanes
        if min(source, *anchor[:4]) < 0 or anchor.slot % lanes != lane:
            raise ValueError("An anchor is not in its lane.")
        if anchor.first <= reading.taken(source, lane):
            anchors[source, lane] = max(anchor, anchors.get((source, lane), anchor))
    return reading._replace(anchors=anchors)


def _join_teams(state: State) -> Restored:
    """The place is that of the rank which is furthest behind. Others may have ended the epoch."""
    epoch, position, step, turn = min(_numbers(entry["place"]) for entry in state.ranks)
    place = state.place if state.place[:3] == (epoch, position, step) else Place(epoch, 0, step)
    behind = [entry for entry in state.ranks if entry["place"][0] == epoch]
    extra = state.extra | {"turn": turn, "origin": epoch, "growth": behind[0].get("growth", [()])}
    reading = _shared(
        state._replace(place=place._replace(position=position), extra=extra), 1, False, False
    )
    if any(e["place"][:2] != [epoch + 1, 0] for e in state.ranks if e["place"][0] != epoch):
        raise StateError(
            'These states were saved in different epochs, as tail="exact" allows. Save them '
            f"before any rank begins its next epoch. {START_OVER}"
        )
    lanes, counted = reading.front.lanes, dict[int, int]()
    for lane, count in (_numbers(row) for entry in behind for row in entry["taken"]):
        counted[lane] = max(count, counted.get(lane, 0))
    front = Front.of([counted.get(lane, reading.front.taken(lane)) for lane in range(lanes)])
    reading = _anchored(reading._replace(front=front), behind)
    listed = {lane for entry in state.ranks for lane, _ in entry["taken"]}
    past_all = MAX_COUNT // 2 // lanes * lanes
    spent = {(0, n): Anchor(front.taken(n), past_all + n) for n in listed - counted.keys()}
    return Restored(
        place._replace(position=position - turn + front.total),
        reading._replace(anchors={**reading.anchors, **spent}),
        set(range(lanes)) - listed if turn else set(),
    )


def check_in_step(states: Sequence[State]) -> None:
    """Ranks that share lanes must stand at one place, which is all that a joint state holds."""
    positions: dict[tuple[int, int], int] = {}
    for state in states:
        try:
            team = int(state.ranks[0]["taken"][0][0]) if state.extra.get("apart") else 0
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise damaged("its lanes cannot be read") from error
        epoch, position = state.place[:2]
        if (other := positions.setdefault((team, epoch), position)) != position:
            raise StateError(
                f"These states are of ranks that share lanes, but stand at positions {other} and "
                f"{position}, so samples would be lost or repeated. Save when all ranks have "
                'taken, skipped and committed the same steps. With tail="exact", a rank also runs '
                'ahead if max_errors passes over a whole batch: use tail="pad".'
            )


def lacks_other_ranks() -> StateError:
    return StateError(
        'This state was saved with tail="exact" and holds the places of only some ranks, which '
        f"know nothing of this rank's shards. {_GATHER}"
    )


def replay_notice(state: State, reading: Reading, dealer: Dealer) -> str | None:
    """What to tell a rank that must read lanes again because other ranks' states are missing."""
    own, records = state.of_rank(dealer.rank), state.place.history
    if own is not None and records and records[-1].layout[:2] == dealer.layout[:2]:
        return None  # It has the place of every lane that it has read so far.
    lacking = {
        lane
        for source in range(len(reading.growth))
        for lane in dealer.arc()
        if reading.taken(source, lane) and (source, lane) not in reading.anchors
    }
    if not lacking or (state.ranks and len(state.ranks) == state.ranks[0]["world_size"]):
        return None
    return (
        f"This state lacks the places of {len(lacking)} of the lanes that this rank reads, as one "
        "rank's state does. The resume is exact, but replays those lanes from their start, which "
        f"takes longer the further the run has come. {_GATHER}"
    )


def grown(reading: Reading, stream: ShardedStream, sizes: list[int]) -> Reading:
    """The reading for a stream with more shards or sources than the `sizes` that it was of."""
    growth, lanes = [], reading.front.lanes
    for number, (size, before) in enumerate(zip(sizes, reading.growth, strict=True)):
        used = [lane for lane in range(lanes) if reading.taken(number, lane)]
        if size < len(stream._sources[number].shards) and used:
            anchors = [reading.anchor(number, lane) for lane in used]
            if stream.endless and any(
                reading.taken(number, lane) > anchor.first + anchor.seen
                for lane, anchor in zip(used, anchors, strict=True)
            ):
                raise StateError(
                    "appended=True needs to know which shard every lane is in, and this state is "
                    f"one rank's, or was saved just after a seek or skip. {_GATHER}"
                )
            # The new shards join in with the first lap that no lane has begun.
            order = ShardOrder(size, lanes, False, stream.endless, 0, before)
            slot = max(anchor.slot - (0 if anchor.seen else lanes) for anchor in anchors)
            if not before or slot >= before[-1][0]:
                before = (*before, (order.lap(max(slot, 0)).stop, size))
        growth.append(before)
    more, counts = len(stream._sources) - len(sizes), reading.counts
    if counts is not None:
        counts = np.concatenate([counts, np.zeros((more, lanes), np.int64)])
    return reading._replace(growth=(*growth, *[()] * more), counts=counts)


def _numbers(values: Any, low: int = 0) -> list[int]:
    return [whole_number("a count", value, low) for value in values]
