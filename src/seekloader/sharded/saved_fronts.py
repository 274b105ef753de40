"""A front's part of a state, where it does not follow from the position at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from seekloader.sharded.front import Front, Leg, Route, SomeCounts
from seekloader.sharded.lanes import LaneDealer
from seekloader.validate import expect, read_int, read_ints

_MAX_RANKS = 2**24


def shared_part(front: Front) -> Any:
    """Its route if it has one, and else all counts. None if it is even."""
    if (route := front.route) is not None:
        return {"since": route.since, "legs": [*map(list, route.legs)], "digest": front.digest}
    if front.is_even:
        return None
    # A run of equal ones is a count and a length.
    starts = np.flatnonzero(np.diff(counts := front.counts(), prepend=-1))
    runs = np.stack([counts[starts], np.diff(starts, append=len(counts))], axis=1)
    return (runs if 4 * len(runs) < len(counts) else counts).tolist()


def own_part(front: Front, dealer: LaneDealer, apart: bool) -> list[int]:
    """The total, and then lanes, each followed by its count. Empty if none need be saved."""
    lanes: Sequence[int] = ()
    if front.is_even and front.columns is not None and front.total:
        lanes = dealer.own_lanes
    elif front.partial is not None:
        lanes = [lane for lane in dealer.reported_lanes if lane in front.partial.taken]
    elif front.route is not None and not apart:
        lanes = dealer.reported_lanes
    return [front.total, *(n for lane in lanes for n in (lane, front.taken(lane)))] if lanes else []


def read(even: Front, shared: Any, entries: Sequence[dict[str, Any]]) -> Front:
    """`even` has the saved total. The `entries` are those of the ranks in its epoch."""
    parts = [_read_own(entry["front"], even.lanes) for entry in entries if "front" in entry]
    if shared is None:
        if even.columns is not None:
            expect(all(even.columns.learn(*part) for part in parts), "its lanes do not add up")
            lanes = [lane for _, taken in parts for lane in taken]
            even.columns.counts(even.total, np.array(lanes, np.int64))  # Some may have been ahead.
        return even
    if isinstance(shared, dict):
        taken = {n: count for at, own in parts if at == even.total for n, count in own.items()}
        some = SomeCounts(read_int("a digest", shared["digest"]), taken)
        front = even._replace(route=_read_route(shared, even.total), partial=some).completed(taken)
        expect(front.partial is None or len(taken) < even.lanes, "its lanes do not add up")
        return front
    pairs = (run if isinstance(run, list | tuple) else (run, 1) for run in shared)
    counts, lengths = zip(*(read_ints("uneven", pair, length=2) for pair in pairs), strict=True)
    expect(sum(lengths) == even.lanes, "its counts are those of other lanes")
    front = even.with_counts(np.repeat(counts, lengths))
    expect(front.total == even.total, "its lanes do not add up")
    return front


def _read_own(saved: Any, lanes: int) -> tuple[int, dict[int, int]]:
    total, *numbers = read_ints("a rank's counts", saved)
    taken = dict(zip(numbers[::2], numbers[1::2], strict=True))
    expect(max(taken) < lanes, "its counts are those of other lanes")
    return total, taken


def _read_route(saved: dict[str, Any], total: int) -> Route:
    legs = tuple(Leg(*read_ints("a route", leg, 1, length=3)) for leg in saved["legs"])
    stops = [read_int("a route", saved["since"]), *(leg.stop for leg in legs)]
    is_sound = stops == sorted({*stops}) and max(leg.world_size for leg in legs) <= _MAX_RANKS
    expect(is_sound and stops[-1] == total, "its route does not lead to its position")
    return Route(stops[0], legs)
