"""A sharded stream's part of a state. See docs/state.md.

`extra` holds what all ranks know, and each entry of `ranks` holds the anchors of the lanes that one
rank reads. With tail="exact", ranks may stand *apart*, so each saves its own place. A partition
then goes on from that of its rank which is furthest behind, and leaves out the turns that the
others have had since. A wide run's front is in the entries too: see `routes.py`.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from zlib import crc32

import numpy as np

from seekloader.errors import START_OVER, StateError
from seekloader.sharded import saved_fronts
from seekloader.sharded.arrangement import MAX_LANES, Arrangement
from seekloader.sharded.front import Front
from seekloader.sharded.lane_state import Anchors, JoinedLanes, LaneState, PastStep
from seekloader.sharded.lanes import LaneDealer
from seekloader.sharded.mixture import SourceCounts
from seekloader.sharded.shards import Traits, check_order
from seekloader.sharded.slots import ShardOrder
from seekloader.sharded.stream import MixedStream, ShardedStream
from seekloader.sharded.windows import Anchor
from seekloader.state.format import SHARDED, Identity, State, check_identity
from seekloader.state.history import Place
from seekloader.validate import expect, read_as, read_int, read_ints, reading

Saved = dict[str, Any]

_GATHER = "Save loader.gather_state(), or load the list of all ranks' states."
_BETWEEN_EPOCHS = "If all ranks stood between the same two epochs, pass checks=False."


# Writing.


def identity_of(stream: ShardedStream, arrangement: Arrangement) -> Identity:
    """What decides the order is all here, where a release that does not know it refuses it."""
    sources = stream._sources
    params: Saved = {
        "endless": stream.endless,
        "mixed": isinstance(stream, MixedStream),
        "shuffle": [source.shuffle for source in sources],
        "window": list(arrangement.passed),
        "shards": [len(source.shards) for source in sources],
        "names": [source.summary for source in sources],
    }
    params |= stream._params()
    if arrangement.has_parts:
        params["parts"] = True
    if arrangement.windows != arrangement.passed:
        params["lane_window"] = list(arrangement.windows)
    if arrangement.is_evened:
        params["evened"] = True
    if arrangement.groups:
        params["groups"] = {"lanes": list(arrangement.groups)}
    if max(arrangement.widths) > 1:
        params["widths"] = list(arrangement.widths)
    return Identity(SHARDED, sum(len(source.shards) for source in sources), params)


def shared_part(lanes: LaneState, apart: bool, weights: Any, stream: ShardedStream) -> Saved:
    # Spent lanes end where the front says, so a route cannot be retraced without it.
    front, counts = lanes.front._replace(route=None) if lanes.spent else lanes.front, lanes.counts
    optional = {
        "uneven": not apart and saved_fronts.shared_part(front),
        "wide": front.is_wide,
        "apart": apart,
        "offset": lanes.offset,
        "offsets": lanes.offsets,
        "reached": lanes.reached > front.total and lanes.reached,
        "spent": None if apart else lanes.spent,
        "pads_apart": lanes.arrangement.pads_apart and not stream.endless,
        "details": any(details := [source.details for source in stream._sources]) and details,
        "growth": any(lanes.appends) and lanes.appends,
        "counts": counts and counts.is_whole and counts.table.tolist(),
        "weights": weights,
        "traits": weights and [source.traits for source in stream._sources],
    }
    fixed = {"lanes": front.lanes, "turn": front.total, "origin": lanes.origin}
    return fixed | {key: value for key, value in optional.items() if value}


def own_part(lanes: LaneState, place: Place, dealer: LaneDealer, consumed: list[int]) -> Saved:
    """`consumed` is a mixture's, if `lanes` does not count it all."""
    own: Saved = {"rank": dealer.rank, "world_size": dealer.layout.world_size}
    own["origin"] = lanes.origin
    own |= {"at": lanes.offset + place.position, "anchors": _listed(lanes, lanes.anchors, dealer)}
    if (counts := lanes.counts) is not None:  # The ranks' counts differ if their weights have.
        own["counted"] = crc32(str(consumed or counts.table.tolist()).encode())
        if not counts.is_whole:
            own["counts"] = [[lane, *counts.of(lane).tolist()] for lane in counts.lanes]
    if taken := saved_fronts.own_part(lanes.front, dealer, stands_apart(lanes, dealer)):
        own["front"] = taken
    given = sorted(turn for turn in lanes.given if _is_ahead(turn, lanes, dealer))
    return own | {"given": given} if given else own


def stands_apart(lanes: LaneState, dealer: LaneDealer) -> bool:
    """A partial front has just been loaded, from ranks that did not."""
    return (dealer.apart or dealer.drifts) and lanes.front.partial is None


def own_place(
    lanes: LaneState, place: Place, dealer: LaneDealer, latest: LaneState | None
) -> Saved:
    """For ranks that stand apart. `latest` is from the last step, which may have ended an epoch."""
    part: Saved = {"place": [*place.point, lanes.front.total]}
    if lanes.front.columns is None or not lanes.front.is_even:
        part["taken"] = [[lane, lanes.front.taken(lane)] for lane in dealer.partition_lanes]
    part["batch_size"] = dealer.layout.batch_size
    if any(lanes.appends):  # They end with the epoch.
        part["growth"] = lanes.appends
    if latest is not None and (place.epoch, place.position) == (latest.epoch + 1, 0):
        lanes = latest
    if lanes.lead:
        steps = [[step.position, *step.turns] for step in lanes.lead]
        anchors = _listed(lanes, lanes.lead[0].anchors, dealer)
        part["lead"] = {"origin": lanes.origin, "steps": steps, "anchors": anchors}
    return part


def _is_ahead(turn: int, lanes: LaneState, dealer: LaneDealer) -> bool:
    index, lane = divmod(turn, dealer.lanes)
    return lane in dealer.counted_lanes and not (lanes.knows(lane) and index < lanes.taken(0, lane))


def _listed(lanes: LaneState, anchors: Anchors, dealer: LaneDealer) -> list[list[int]]:
    keys = lanes.arrangement.within(dealer.own_lanes)
    return [[*key, *anchors[key]] for key in keys if key in anchors]


# Reading.


def check_stream(state: State, stream: ShardedStream, appended: bool) -> None:
    """Raise unless the state's shards and settings are this stream's, or its first."""
    saved, sources = state.identity, stream._sources
    if saved.kind != SHARDED:
        check_identity(saved, Identity(SHARDED, 0, {}))
    with reading("its list of shards"):
        sizes = read_ints("shards", saved.params["shards"], 1)
        names = [str(name) for name, _ in zip(saved.params["names"], sizes, strict=True)]
        traits = [Traits(int(size), str(words)) for size, words in state.extra.get("traits", ())]
        details = [str(digest) for digest in state.extra.get("details", ())]
    count = len(sizes)
    if count != len(sources) and not (appended and 0 < count < len(sources)):
        raise StateError(
            f"This state was saved for {count} source(s), but this stream has {len(sources)}. A "
            f"mixture may get new sources at its end, with appended=True. {START_OVER}"
        )
    for number, (source, size, summary) in enumerate(zip(sources, sizes, names, strict=False)):
        which = f"source {number}" if count > 1 else "the stream"
        source.check_names(size, summary, appended, which)
    for source, size, digest in zip(sources, sizes, details, strict=False):
        source.check_details(size, digest)
    then = arrangement_of(state)
    params = identity_of(stream, then).params
    params = {k: v[:count] if isinstance(v, list) else v for k, v in params.items()}
    params["window"] = [one.window or old for one, old in zip(sources, then.passed, strict=False)]
    check_identity(saved, Identity(SHARDED, sum(sizes), params | {"shards": sizes, "names": names}))
    check_order(sources, traits[:count], sizes, names)


@reading("its lanes")
def arrangement_of(state: State) -> Arrangement:
    params, lanes = state.identity.params, read_int("lanes", state.extra["lanes"], 1, MAX_LANES)
    sources = len(params["shards"])
    most = MAX_LANES // lanes if params["mixed"] else 1
    groups = tuple(read_ints("groups", params["groups"]["lanes"], 1)) if "groups" in params else ()
    expect(sum(groups) in (0, lanes), "its groups of lanes do not add up")
    return Arrangement(
        lanes,
        tuple(read_ints("widths", params.get("widths", [1] * sources), 1, most, length=sources)),
        tuple(read_ints("window", params.get("lane_window", params["window"]), 1, length=sources)),
        tuple(read_ints("window", params["window"], 1, length=sources)),
        has_parts=read_as("parts", params.get("parts", False), bool),
        pads_apart=bool(state.extra.get("pads_apart")),
        is_evened=read_as("evened", params.get("evened", False), bool),
        groups=groups,
    )


@reading("its lanes")
def read_lanes(state: State, dealer: LaneDealer, checks: bool) -> tuple[Place, LaneState]:
    """The place to go on from, and the lanes there. The state's identity has been checked."""
    if state.extra.get("apart"):
        return _read_apart(state, dealer, checks)
    lanes = _with_own_parts(_read_shared_part(state, dealer), state.ranks)
    spent = read_ints("spent", state.extra.get("spent", ()), 0, dealer.lanes - 1)
    return state.place, lanes.with_spent(spent)


def _read_shared_part(state: State, dealer: LaneDealer) -> LaneState:
    extra, place, params = state.extra, state.place, state.identity.params
    arrangement = arrangement_of(state)
    turn, origin = read_int("turn", extra["turn"]), read_int("origin", extra["origin"])
    offset = read_int("offset", extra.get("offset", 0), 0, turn)
    is_there = turn - offset == place.position if params["endless"] else turn <= place.position
    expect(is_there, "its lanes are not at its position")
    even = dealer.start(read_as("wide", extra.get("wide", False), bool)).at(turn)
    entries = [entry for entry in state.ranks if entry["origin"] == origin]
    front = saved_fronts.read(even, extra.get("uneven"), entries)
    sources = len(params["shards"])
    appends = tuple(
        tuple(
            (read_int("a slot", slot, 1), read_int("shards", size, 1, state.identity.size))
            for slot, size in source
        )
        for source in extra.get("growth", [()] * sources)
    )
    expect(len(appends) == sources, "its appended shards are those of other sources")
    counts = _read_counts(state, front, sources) if params["mixed"] else None
    offsets = (read_ints("offsets", pair) for pair in extra.get("offsets", ()))
    return LaneState(
        *(arrangement, place.epoch, front, origin, offset, appends, counts, {}),
        offsets=tuple((epoch, at) for epoch, at in offsets),
        reached=read_int("reached", extra.get("reached", 0)),
    )


def _read_counts(state: State, front: Front, sources: int) -> SourceCounts:
    """They are in `extra` if each rank counts in all lanes, and else in the ranks' entries."""
    if "counts" in state.extra:
        lanes = tuple(range(front.lanes))
        rows = [read_ints("counts", row, length=front.lanes) for row in state.extra["counts"]]
    else:
        listed = (read_ints("counts", row) for entry in state.ranks for row in entry["counts"])
        by_lane = {lane: counts for lane, *counts in listed}
        lanes = tuple(sorted(by_lane))
        rows = list(map(list, zip(*map(by_lane.get, lanes), strict=True)))
    table, each = np.array(rows, np.int64), [front.taken(lane) for lane in lanes]
    is_sound = len(rows) == sources and lanes[-1] < front.lanes
    expect(is_sound and table.sum(axis=0).tolist() == each, "its counts do not add up")
    return SourceCounts(front.lanes, arrangement_of(state).is_evened, lanes, table)


def _with_own_parts(lanes: LaneState, entries: Sequence[Saved]) -> LaneState:
    """With the latest of all ranks' anchors for each lane, and the turns that any has had."""
    found = []
    # With tail="exact", a rank may still be in the epoch before, whose shards lay otherwise.
    entries = [entry for entry in entries if read_int("origin", entry["origin"]) == lanes.origin]
    for row in (row for entry in entries for row in entry["anchors"]):
        source, lane, *numbers = read_ints("an anchor", row, -1)
        anchor = Anchor(*numbers)
        is_sound = min(source, anchor.first, anchor.slot, anchor.seen, anchor.fingerprint) >= 0
        is_in_lane = anchor.slot % lanes.arrangement.lanes_of(source) == lane
        expect(is_sound and is_in_lane and anchor.broken >= 0, "an anchor is not in its lane")
        found.append(((source, lane), anchor))
    given = (turn for entry in entries for turn in read_ints("given", entry.get("given", ())))
    return lanes.with_anchors(found)._replace(given=frozenset(given))


def _read_apart(state: State, dealer: LaneDealer, checks: bool) -> tuple[Place, LaneState]:
    """The place is that of the rank which is furthest behind. Others may have ended the epoch."""
    first = min(state.ranks, key=_place)
    epoch, position, step, turn = _place(first)
    if any(_place(e) >= [epoch + 1, 1] for e in state.ranks):
        raise StateError(
            'These states were saved in different epochs, as tail="exact" allows. Save them '
            f"before any rank begins its next epoch. {START_OVER}"
        )
    place = state.place
    if place.point != (epoch, position, step):
        place = Place(epoch, position, step)
    extra = state.extra | {"turn": turn, "origin": epoch, "growth": first.get("growth", [()])}
    lanes = _read_shared_part(state._replace(place=place, extra=extra), dealer)

    is_own = _is_own(state.ranks, dealer)
    unknown = set(dealer.counted_lanes if turn or (checks and not is_own) else ())
    counts, ended = dict[int, int](), list[int]()
    for partition in _partitions(state):
        behind = min(partition, key=_place)
        is_even = "taken" not in behind and lanes.front.columns is not None
        pairs = () if is_even else (read_ints("taken", pair) for pair in behind["taken"])
        taken = {pair[0]: pair[1] for pair in pairs}
        among = range(dealer.lanes) if is_even else taken
        if _place(behind)[0] == epoch:
            counts |= taken
        else:
            ended += among
        is_whole = len(partition) * dealer.lanes == behind["world_size"] * len(among)
        if is_whole or _is_own(partition, dealer):
            unknown -= {*among}
    if unknown:
        raise StateError(
            'This state was saved with tail="exact" and holds the places of only some ranks, which '
            f"do not know how far the others have come in this rank's shards. {_GATHER}"
            + ("" if turn else f" {_BETWEEN_EPOCHS}")
        )

    if counts:
        is_all = len(counts) == dealer.lanes
        table = np.zeros(dealer.lanes, np.int64) if is_all else lanes.front.counts().copy()
        table[[*counts]] = [*counts.values()]
    front = lanes.front.with_counts(table) if counts else lanes.front
    leads = [entry["lead"] for entry in state.ranks if "lead" in entry]
    ahead = [lead | {"given": [t for _, *turns in lead["steps"] for t in turns]} for lead in leads]
    lanes = _with_own_parts(lanes._replace(front=front), [*state.ranks, *ahead]).with_spent(ended)
    if leads and leads[0]["origin"] == epoch and is_own:
        # Each rank loads its own, and stays as far ahead.
        steps = (read_ints("a lead", step) for step in leads[0]["steps"])
        lanes = lanes._replace(lead=tuple(PastStep(at, turns, {}) for at, *turns in steps))
    return place._replace(position=position - turn + front.total), lanes


def _partitions(state: State) -> list[list[Saved]]:
    """The ranks' entries. Unless they stand apart, all ranks are one partition."""
    partitions = defaultdict(list)
    for entry in state.ranks:
        partitions[entry["taken"][0][0] if "taken" in entry else 0].append(entry)
    return list(partitions.values())


def _place(entry: Saved) -> list[int]:
    """The rank's epoch, position, step and turn."""
    return read_ints("a rank's place", entry["place"], length=4)


def _is_own(entries: Sequence[Saved], dealer: LaneDealer) -> bool:
    """Whether there is only this rank's entry, and it will be dealt what it would have been."""
    layouts = [(entry["rank"], entry["batch_size"], entry["world_size"]) for entry in entries]
    return layouts == [(dealer.rank, dealer.layout.batch_size, dealer.layout.world_size)]


# What a state is good for.


def is_partial(state: State) -> bool:
    """Whether it leaves open where some ranks stood."""
    return bool(state.extra.get("apart")) and not is_whole(state)


@reading("its lanes")
def check_in_step(state: State) -> None:
    """Raise if a rank is further ahead of its partition than its entry accounts for."""
    for partition in _partitions(state):
        places = [read_ints("a rank's place", [e["origin"], e.get("at", 0)]) for e in partition]
        last = min(places)
        for entry, place in zip(partition, places, strict=True):
            lead = entry.get("lead")
            if min(place, [lead["origin"], lead["steps"][0][0]] if lead else place) > last:
                raise StateError(
                    f"Ranks {partition[places.index(last)]['rank']} and {entry['rank']} share "
                    "lanes, but their states are from different places, so samples would be lost "
                    "or repeated at a resume. Save when all ranks have taken, skipped and "
                    "committed the same steps."
                )
    if any(entry.get("counted") != state.ranks[0].get("counted") for entry in state.ranks):
        raise StateError(
            "The ranks have mixed their sources in different weights, so samples would be lost or "
            "repeated at a resume. Call set_weights() on all ranks, at the same step."
        )


def is_whole(state: State) -> bool:
    """Whether it has the entries of all ranks."""
    return bool(state.ranks) and len(state.ranks) == state.ranks[0]["world_size"]


def replay_notice(
    state: State, lanes: LaneState, dealer: LaneDealer, checks: bool, joined: JoinedLanes
) -> str | None:
    """The warning for a rank that must read lanes again because other ranks' states are missing.

    `joined` has the latest places that it knows of them: the state's own, or earlier ones.
    """
    if joined.is_whole and joined.lanes.front.is_at(lanes.front):
        return None
    if (own := state.of_rank(dealer.rank)) is not None and state.place.history:
        then, now = state.place.history[-1].layout, dealer.layout
        is_same = (then.batch_size, then.world_size) == (now.batch_size, now.world_size)
        if is_same and own["world_size"] == now.world_size:
            return None  # It has the place of every lane that it has read so far.
    saved = {(source, lane) for entry in state.ranks for source, lane, *_ in entry["anchors"]}
    keys = lanes.arrangement.within(dealer.own_lanes)
    begun = (key for key in keys if not lanes.knows(key[1]) or lanes.taken(*key))
    if not (lacking := set(begun) - saved):
        return None
    lack = f"This rank is to read {len(lacking)} lane(s) whose places only other ranks knew."
    if checks and any(entry.get("breaks") for entry in state.ranks):
        raise StateError(
            f"{lack} To read them again would lose and repeat samples, unless every shard that "
            "max_errors has passed over fails again at the same sample. Load a state from "
            "loader.gather_state(), or the list of all ranks' states. If those shards are broken "
            "for good, pass checks=False."
        )
    if joined.is_whole:
        return None
    return (
        f"{lack} It gets the right samples, but replays those lanes from their start, which takes "
        "longer the further the run has come. Take checkpoints with loader.gather_state(), and "
        "give that to a rank that resumes or joins. Ranks that survive others replay only what "
        "has come since that call."
    )


def grown(state: State, lanes: LaneState, stream: ShardedStream, checks: bool) -> LaneState:
    """The state's lanes, for a stream that may have more shards than it had."""
    arrangement, appends = lanes.arrangement, list(lanes.appends)
    begun = {*lanes.spent, *(turn % arrangement.lanes for turn in lanes.given)}
    for number, size in enumerate(state.identity.params["shards"]):
        if size == len(stream._sources[number].shards):
            continue
        if checks and is_partial(state) and not lanes.front.total:
            raise StateError(
                "appended=True needs to know whether any rank has begun this epoch. With "
                f'tail="exact", one rank\'s state does not tell. {_GATHER} {_BETWEEN_EPOCHS}'
            )
        count = arrangement.lanes_of(number)
        known = [lane for lane in range(count) if lanes.knows(lane)]
        used = [lane for lane in known if lanes.taken(number, lane) or lane in begun]
        anchors = [lanes.anchor(number, lane) for lane in used]
        pairs = zip(used, anchors, strict=True)
        is_stale = any(lanes.taken(number, lane) > at.first + at.seen for lane, at in pairs)
        if stream.endless and lanes.front.total and (is_stale or len(known) < count):
            raise StateError(
                "appended=True needs to know which shard every lane is in, and this state is "
                f"one rank's, or was saved just after a seek or skip. {_GATHER}"
            )
        # The new shards join in with the first lap that no lane has begun.
        if used or lanes.front.partial is not None:
            before = appends[number]
            order = ShardOrder(size, count, False, stream.endless, 0, before, arrangement.has_parts)
            slot = max((at.slot - (0 if at.seen else count) for at in anchors), default=0)
            if not before or slot >= before[-1][0]:
                appends[number] = (*before, (order.lap(max(slot, 0)).stop, size))
    return lanes._replace(appends=tuple(appends))


def with_new_sources(
    lanes: LaneState, stream: ShardedStream, ranks: int, workers: int
) -> LaneState:
    """For a mixture that may have more sources. They get about the lanes of a new run's."""
    arrangement, counts = lanes.arrangement, lanes.counts
    for source in stream._sources[len(lanes.appends) :]:
        assert counts is not None
        wanted = 1 if stream.lanes else stream._default_lanes(source, ranks, workers)
        width = -(-wanted // arrangement.lanes)
        window, passed = stream._windows(source, arrangement.lanes * width, ranks * max(workers, 1))
        arrangement = arrangement._replace(
            widths=(*arrangement.widths, width),
            windows=(*arrangement.windows, window),
            passed=(*arrangement.passed, passed),
        )
        counts = counts._replace(table=np.pad(counts.table, ((0, 1), (0, 0))))
        lanes = lanes._replace(arrangement=arrangement, counts=counts, appends=(*lanes.appends, ()))
    return lanes
