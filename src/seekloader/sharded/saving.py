"""A sharded stream's part of a state. See docs/state.md.

`extra` holds what all ranks know, and each entry of `ranks` holds the anchors of the lanes that one
rank reads.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from zlib import crc32

import numpy as np

from seekloader.errors import StateError, damaged, whole_number
from seekloader.sharded.lane import Anchor
from seekloader.sharded.lanes import MAX_LANES, Dealer, Front
from seekloader.sharded.reading import Anchors, Reading
from seekloader.sharded.shards import ShardOrder
from seekloader.sharded.stream import ShardedStream
from seekloader.state.format import State
from seekloader.state.history import Place

GATHER = "Save loader.gather_state(), or load the list of all ranks' states."


def shared_part(
    reading: Reading, apart: bool, weights: Any, stream: ShardedStream
) -> dict[str, Any]:
    front, counts = reading.front, reading.counts
    optional = {
        "uneven": None if apart else front.uneven,
        "apart": apart,
        "offset": reading.offset,
        "offsets": reading.offsets,
        "reached": reading.reached > front.total and reading.reached,
        "spent": None if apart else reading.spent,
        "pads_apart": reading.pads_apart and not stream.endless,
        "details": any(details := [source.details for source in stream._sources]) and details,
        "growth": any(reading.growth) and reading.growth,
        "counts": None if counts is None else counts.tolist(),
        "weights": weights,
        "traits": weights and [source.traits for source in stream._sources],
    }
    fixed = {"lanes": front.lanes, "turn": front.total, "origin": reading.origin}
    return fixed | {key: value for key, value in optional.items() if value}


def own_part(reading: Reading, place: Place, dealer: Dealer) -> dict[str, Any]:
    own: dict[str, Any] = {"rank": dealer.rank, "world_size": dealer.layout.world_size}
    own["origin"] = reading.origin
    own |= {"at": reading.offset + place.position, "anchors": listed(reading.anchors, dealer)}
    if reading.counts is not None:  # The ranks' counts differ if their weights have.
        own["counted"] = crc32(str(reading.counts.tolist()).encode())
    given = sorted(turn for turn in reading.given if _is_ahead(turn, reading, dealer))
    return own | {"given": given} if given else own


def _is_ahead(turn: int, reading: Reading, dealer: Dealer) -> bool:
    index, lane = divmod(turn, dealer.lanes)
    return lane in dealer.counted_lanes and index >= reading.front.taken(lane)


def listed(anchors: Anchors, dealer: Dealer) -> list[list[int]]:
    arc = set(dealer.arc())
    return [[*key, *anchor] for key, anchor in sorted(anchors.items()) if key[1] in arc]


@contextmanager
def readable() -> Iterator[None]:
    """A damaged state may hold anything."""
    try:
        yield
    except StateError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged("its lanes cannot be read") from error


@readable()
def lanes_of(state: State) -> int:
    return whole_number("lanes", state.extra["lanes"], 1, MAX_LANES)


@readable()
def restore(state: State, sources: int, endless: bool, mixed: bool) -> Reading:
    reading = with_own_parts(from_shared_part(state, sources, endless, mixed), state.ranks)
    last = reading.front.lanes - 1
    return reading.with_spent(
        whole_number("lane", n, 0, last) for n in state.extra.get("spent", ())
    )


def from_shared_part(state: State, sources: int, endless: bool, mixed: bool) -> Reading:
    extra, place, lanes = state.extra, state.place, lanes_of(state)
    turn, origin = counts_in([extra["turn"], extra["origin"]])
    offset = whole_number("offset", extra.get("offset", 0), 0, turn)
    front = Front.of(counts_in(extra["uneven"])) if "uneven" in extra else Front(lanes, turn)
    growth = tuple(
        tuple((whole_number("slot", slot, 1), whole_number("size", n, 1)) for slot, n in source)
        for source in extra.get("growth", [()] * sources)
    )
    counts = np.array([counts_in(row) for row in extra["counts"]], np.int64) if mixed else None
    sound = front[:2] == (lanes, turn) and len(growth) == sources
    sound &= turn - offset == place.position if endless else turn <= place.position
    sound &= all(n <= state.identity.size for source in growth for _, n in source)
    if counts is not None:
        each = [front.taken(lane) for lane in range(lanes)]
        sound &= counts.shape == (sources, lanes) and counts.sum(axis=0).tolist() == each
    if not sound:
        raise ValueError("The counts do not add up.")
    offsets = tuple((epoch, at) for epoch, at in map(counts_in, extra.get("offsets", ())))
    reading = Reading(place.epoch, front, origin, offset, growth, counts, {}, offsets)
    reached = whole_number("reached", extra.get("reached", 0))
    return reading._replace(reached=reached, pads_apart=bool(extra.get("pads_apart")))


def with_own_parts(reading: Reading, entries: Sequence[dict[str, Any]]) -> Reading:
    """With the latest of all ranks' anchors for each lane, and the turns that any has had."""
    anchors: dict[tuple[int, int], Anchor] = {}
    # With tail="exact", a rank may still be in the epoch before, whose shards lay otherwise.
    entries = [entry for entry in entries if counts_in([entry["origin"]]) == [reading.origin]]
    for source, lane, *numbers in (counts_in(row, -1) for e in entries for row in e["anchors"]):
        anchor, lanes = Anchor(*numbers), reading.front.lanes
        if min(source, *anchor[:4]) < 0 or anchor.slot % lanes != lane:
            raise ValueError("An anchor is not in its lane.")
        if anchor.first <= reading.taken(source, lane):
            anchors[source, lane] = max(anchor, anchors.get((source, lane), anchor))
    given = frozenset(turn for entry in entries for turn in counts_in(entry.get("given", ())))
    return reading._replace(anchors=anchors, given=given)


def replay_notice(state: State, reading: Reading, dealer: Dealer, checks: bool) -> str | None:
    """The warning for a rank that must read lanes again because other ranks' states are missing."""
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
    lack = (
        f"This state lacks the places of {len(lacking)} of the lanes that this rank reads, as one "
        "rank's state does."
    )
    if checks and any(entry.get("breaks") for entry in state.ranks):
        raise StateError(
            f"{lack} To read them again from their start would lose and repeat samples, unless "
            "every shard that max_errors has passed over fails again at the same sample. "
            f"{GATHER} If those shards are broken for good, pass checks=False."
        )
    return (
        f"{lack} The resume is exact, but replays those lanes from their start, which takes "
        f"longer the further the run has come. {GATHER}"
    )


def grown(reading: Reading, stream: ShardedStream, sizes: list[int]) -> Reading:
    """The reading for a stream with more shards or sources than the `sizes` that it was of."""
    growth, lanes = [], reading.front.lanes
    for number, (size, before) in enumerate(zip(sizes, reading.growth, strict=True)):
        begun = {*reading.spent, *(turn % lanes for turn in reading.given)}
        used = [lane for lane in range(lanes) if reading.taken(number, lane) or lane in begun]
        if size < len(stream._sources[number].shards) and used:
            anchors = [reading.anchor(number, lane) for lane in used]
            if stream.endless and any(
                reading.taken(number, lane) > anchor.first + anchor.seen
                for lane, anchor in zip(used, anchors, strict=True)
            ):
                raise StateError(
                    "appended=True needs to know which shard every lane is in, and this state is "
                    f"one rank's, or was saved just after a seek or skip. {GATHER}"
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


def counts_in(values: Iterable[Any], low: int = 0) -> list[int]:
    return [whole_number("a count", value, low) for value in values]
