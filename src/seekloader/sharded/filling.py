"""The arithmetic of a step over lanes that are not equally far, for all lanes at once.

`counts` are the samples taken from each lane, `room` those that it has left, and `gains` those that
the step takes. Lane `n` and rank `n` are in partition `n % partitions`.
"""

from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from seekloader.errors import MAX_COUNT
from seekloader.orders.keys import Indices


class Portion(NamedTuple):
    """One rank's `places` among the samples that a step takes from one partition."""

    partition: int
    places: range


def by_partition(values: Indices, partitions: int) -> Indices:
    sums: Indices = values if len(values) == partitions else values.reshape(-1, partitions).sum(0)
    return sums


def lowest(counts: Indices, room: Indices, partitions: int, most: Indices | int) -> Indices:
    """How many of its partition's `most` lowest turns each lane has.

    The lanes fill up to one level, as with water, and the first of them get what is left over.
    """
    if len(counts) == partitions:
        return np.minimum(room, most)
    counts, room = counts.reshape(-1, partitions), room.reshape(-1, partitions)
    going, most = room > 0, np.broadcast_to(most, partitions)
    level = np.where(going, counts, MAX_COUNT).min(0) + most // np.maximum(going.sum(0), 1)
    gains, more = _below(level, counts, room), _below(level + 1, counts, room)
    # That is the level wherever the lanes are abreast, and none of them ends.
    if (off := np.flatnonzero(more.sum(0) < most)).size:
        few = counts[:, off], room[:, off]
        level = _level(*few, most[off], level[off])
        gains[:, off], more[:, off] = _below(level, *few), _below(level + 1, *few)
    more -= gains
    gains += more * (_running_sums(more) <= most - gains.sum(0))
    return gains.ravel()


def _below(level: Indices, counts: Indices, room: Indices) -> Indices:
    gains: Indices = level - counts
    return np.minimum(np.maximum(gains, 0, out=gains), room, out=gains)


def _level(counts: Indices, room: Indices, most: Indices, least: Indices) -> Indices:
    """The highest, from `least` on, below which there are no more than `most` samples."""
    top = (counts * (room > 0)).max(0) + most // np.maximum((room >= most).sum(0), 1) + 1
    for bit in reversed(range(int(np.maximum(top - least, 0).max()).bit_length())):
        least = least + (_below(least + 2**bit, counts, room).sum(0) <= most) * 2**bit
    return least


def _running_sums(rows: Indices) -> Indices:
    """NumPy goes column by column, which is slow for a few long rows."""
    return rows.cumsum(0) if len(rows) > rows.shape[1] // 64 else np.array([*accumulate(rows)])


def turns_in(counts: Indices, gains: Indices, among: range, places: range, lanes: int) -> list[int]:
    """Those at `places`, if the gains of the lanes `among` all `lanes` lie one after another.

    So a rank shares few lanes with its neighbours. `counts` and `gains` are of those lanes alone.
    """
    stops, wanted = gains.cumsum(), np.arange(places.start, places.stop)
    numbers = stops.searchsorted(wanted, "right")
    indices = (counts + gains - stops)[numbers] + wanted
    turns: list[int] = (indices * lanes + among.start + numbers * among.step).tolist()
    return turns


def lend(wants: Indices, left: Indices, rank: int) -> tuple[Indices, list[Portion]]:
    """What each partition gives of what it has `left`, which is enough for all ranks' `wants`.

    A rank takes from its own partition, and then from the nearest that has any. To enter a shard in
    its middle, it must read the start too. So it stays with one partition until that has run out.
    """
    partitions, given, portions = len(left), np.zeros_like(left), []
    ranks = np.arange(len(wants))  # those that still want some
    homes = ranks if len(wants) == partitions else ranks % partitions
    while True:
        hosts = _nearest((left > given).tobytes())[homes]
        asked = np.bincount(hosts, wants, partitions).astype(np.int64)
        place = int(ranks.searchsorted(rank))
        if place < len(ranks) and ranks[place] == rank:
            host = int(hosts[place])
            start = int(given[host] + wants[:place][hosts[:place] == host].sum())
            if places := range(start, min(start + int(wants[place]), int(left[host]))):
                portions.append(Portion(host, places))
        given += asked
        if not (over := given > left).any():
            return given, portions
        # The last ranks at each of those go on to another.
        short = np.flatnonzero(over[hosts])
        short = short[np.argsort(hosts[short], kind="stable")]
        hosts, wants = hosts[short], wants[short]
        stops = wants.cumsum()
        behind = stops[hosts.searchsorted(hosts, "right") - 1] - stops
        wants = np.minimum(given[hosts] - left[hosts] - behind, wants)
        order = np.argsort(short)
        order = order[wants[order] > 0]
        ranks, homes, wants = ranks[short[order]], homes[short[order]], wants[order]
        given = np.minimum(given, left)


@lru_cache(maxsize=16)  # A step begins with those that the last has left.
def _nearest(has_any: bytes) -> Indices:
    """For each partition, the one that `has_any` and shares most low bits with it.

    Neighbours often run out together, and this spreads their ranks over all that are left.
    """
    bit = 1 << (len(has_any) - 1).bit_length()
    hosts = np.full(bit, -1)
    found = np.flatnonzero(np.frombuffer(has_any, np.bool_))
    hosts[found] = found
    lacking = np.flatnonzero(hosts < 0)
    while lacking.size and (bit := bit >> 1):
        hosts[lacking] = found = hosts[lacking ^ bit]
        lacking = lacking[found < 0]
    return hosts
