"""An interleaving whose sources come to all lanes alike, so that none repeats in one lane early.

Turns go to the lanes in *rounds*. If chance decided which lane has a source's next turn, a lane
with n of them would be ahead of the others by about the root of n, and begin its shards again while
theirs still had samples. So the turns of each round change places, as far as the sources stay
within 2 of their shares, to where their source is behind.

That takes memory of the rounds before, and of the other lanes. To keep random access, and a cost
that does not grow with the ranks, both are bounded: each *tile* of a few lanes and many rounds is
evened by itself. Chance still decides between tiles, where it counts for far less. All of this is
part of the state format.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from seekloader.orders.interleave import Interleaving
from seekloader.orders.keys import Indices
from seekloader.orders.order import grouped

_LANES, _ROUNDS = 16, 2048  # of a tile, at most
_AT_ONCE = 64  # rounds
_MAX_ERROR = 1.99
# A tile's end leaves some lanes slightly ahead, always the same ones. Weights that change often
# would add that up, so new ones are left to chance for so many rounds.
_SETTLING = 256
# Once a source has given each lane so many samples, chance can shift only a small part of them.
_ENOUGH, _MAX_ROUNDS = 4096, 2**20


class _Tile(NamedTuple):
    """As far as it has been evened."""

    rounds: range
    lanes: range
    places: Indices
    """By round and lane: the lane whose turn has moved there. Lanes count from the tile's first."""
    ahead: Indices
    """By source and lane: the turns that it has had, less those that it was meant to have."""
    meant: dict[int, int]
    """By source: a count of its turns, which tells the lane that the next is meant for."""


class EvenInterleaving(Interleaving):
    """Its turn 0 is turn `first` of a stream of so many `lanes`."""

    def __init__(
        self, shares: Sequence[float], owed: Sequence[float], lanes: int, first: int
    ) -> None:
        super().__init__(shares, owed)
        self._shares, self._lanes, self._first = np.maximum(shares, 2.0**-80), lanes, first
        self._blocks = -(-lanes // _LANES)
        start = -(-first // lanes) + _SETTLING * (first > 0)
        rounds = min(_ENOUGH / min(filter(None, shares)), _MAX_ROUNDS)
        self._rounds = range(start, start + int(rounds))
        self._tiles: dict[tuple[int, int, int], _Tile] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tiles": {}}

    def turns(self, turns: Indices, key: int) -> Iterator[tuple[int, Indices, Indices]]:
        rounds, lanes = np.divmod(turns + self._first, self._lanes)
        evened = np.flatnonzero((self._rounds.start <= rounds) & (rounds < self._rounds.stop))
        tiles = rounds[evened] // _ROUNDS * self._blocks + self._block(lanes[evened])
        moved = turns.copy()
        for number, members in grouped(tiles):
            own = evened[members]
            tile = self._tile(key, *divmod(number, self._blocks), int(rounds[own].max()))
            places = lanes[own] - tile.lanes.start
            moved[own] += tile.places[rounds[own] - tile.rounds.start, places] - places
        return super().turns(moved, key)

    def counts(self, turns: int, key: int) -> list[int]:
        number, lane = divmod(turns + self._first, self._lanes)
        within = lane - self._lanes_of(self._block(lane)).start if number in self._rounds else 0
        counts = super().counts(turns - within, key)
        for source, own, _ in self.turns(np.arange(turns - within, turns), key):
            counts[source] += len(own)
        return counts

    def _block(self, lane: Any) -> Any:
        return lane * self._blocks // self._lanes

    def _lanes_of(self, block: int) -> range:
        return range(*(-(-n * self._lanes // self._blocks) for n in (block, block + 1)))

    def _tile(self, key: int, number: int, block: int, last: int) -> _Tile:
        """Evened up to round `last`. Two are kept, since fetching runs ahead of saving."""
        start = max(number * _ROUNDS, self._rounds.start)
        tile = self._tiles.get(slot := (key, block, number % 2))
        if tile is None or tile.rounds.start != start:
            lanes = self._lanes_of(block)
            places, ahead = (np.zeros((n, len(lanes)), np.int64) for n in (0, len(self._shares)))
            tile = _Tile(range(start, start), lanes, places, ahead, {})
        if last >= tile.rounds.stop:
            tile = self._tiles[slot] = self._extended(tile, key, (last // _AT_ONCE + 1) * _AT_ONCE)
        return tile

    def _extended(self, tile: _Tile, key: int, stop: int) -> _Tile:
        """`tile` stays as it is: another thread, which saves, may be looking at it."""
        width, ahead, meant = len(tile.lanes), tile.ahead.copy(), dict(tile.meant)
        starts = np.arange(tile.rounds.stop, stop) * self._lanes + tile.lanes.start - self._first
        # A source is meant to go round the lanes in long strides, as it does within a round.
        stride = next(n for n in range(width * 2 // 5, width + 1) if math.gcd(n, width) == 1)
        # A rare source goes first, since it has few turns in which to make up for a miss.
        urgency = np.clip(1 / (self._shares * width), 1, 2**20).astype(np.int64)[:, None]
        lanes, leeway = np.arange(width), self._leeway(starts, width, key)
        places = np.tile(lanes, (len(starts), 1))
        for number in np.flatnonzero(leeway[:, :, 1].min(1) < _ENOUGH * self._lanes):
            turns, sources = leeway[number].tolist(), leeway[number, :, 0]
            for source, before, _, _ in turns:
                count = meant[source] = meant.get(source, before) + 1
                ahead[source, (count * stride + source) % width] -= 1
            own = ahead[sources]
            # Turns move only a short way, so what the lanes before have had counts too.
            costs = (2 * own + 1) * urgency[sources] + own.cumsum(1)
            places[number] = _ordered(turns, costs.T.tolist())
            ahead[sources[places[number]], lanes] += 1
        rounds = range(tile.rounds.start, stop)
        return _Tile(rounds, tile.lanes, np.concatenate([tile.places, places]), ahead, meant)

    def _leeway(self, starts: Indices, width: int, key: int) -> Indices:
        """By round and place: the source, its turns before, and the turn's first and last place."""
        starts, places = np.repeat(starts, width), np.tile(np.arange(width), len(starts))
        sources, before = np.empty((2, len(starts)), np.int64)
        for source, own, had in super().turns(starts + places, key):
            sources[own], before[own] = source, had
        first = np.floor((before + 1 - _MAX_ERROR) / self._shares[sources]) - starts
        last = np.ceil((before + _MAX_ERROR) / self._shares[sources]) - 1 - starts
        columns = sources, before, np.clip(first, 0, places), np.clip(last, places, width)
        return np.stack(columns, axis=1).astype(np.int64).reshape(-1, width, len(columns))


def _ordered(turns: list[list[int]], costs: list[list[int]]) -> list[int]:
    """Each place gets the cheapest turn that it may have. `costs` are by place, and by turn.

    The turns that one passes move on by a place, so it cannot pass one that is at its last.
    """
    waiting = [(n, source, first, last) for n, (source, _, first, last) in enumerate(turns)]
    order, placed = [], dict.fromkeys((turn[0] for turn in turns), 0)
    for place, own in enumerate(costs):
        least, best = math.inf, 0
        for at, (n, source, first, last) in enumerate(waiting):
            if first <= place and own[n] + placed[source] < least:
                least, best = own[n] + placed[source], at
            if last <= place + at:
                break
        n, source, _, _ = waiting.pop(best)
        placed[source] += 1
        order.append(n)
    return order
