"""A mixture of sharded streams: which source has each turn, and how far each of its lanes is.

The sources are interleaved over the turns of all lanes together, so the shares are exact in the
global order. A turn takes the next sample of its source in its lane. Any turn's source can be
looked up, so a rank need count only in its own lanes. `evening.py` keeps those counts alike.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from seekloader.errors import MAX_COUNT, StateError
from seekloader.orders.interleave import Interleaving
from seekloader.orders.keys import Indices
from seekloader.orders.mixture import Change, MixtureOrder, Shares, same_shares
from seekloader.orders.order import ResultCache
from seekloader.sharded.arrangement import Arrangement
from seekloader.sharded.evening import EvenInterleaving
from seekloader.validate import read_as, read_int

_CHUNK, _CHUNK_ROUNDS = 4096, 256  # the most that are looked up ahead
_SAVED_CHANGES = 8
_FIRST_WEIGHTS = (
    "set_weights() has just given the weights that the saved run began with, and that run has "
    "changed them since. To go on with the state's weights, leave the call out when resuming. To "
    "go back to these, call it after load_state_dict()."
)


class SourceCounts(NamedTuple):
    """The samples that some of `all_lanes` lanes have taken from each source."""

    all_lanes: int
    is_evened: bool
    lanes: Sequence[int]
    """Rising."""
    table: Indices
    """By source, and by place in `lanes`."""

    @classmethod
    def zeros(cls, arrangement: Arrangement, lanes: Sequence[int]) -> "SourceCounts":
        table = np.zeros((len(arrangement.widths), len(lanes)), np.int64)
        return cls(arrangement.lanes, arrangement.is_evened, lanes, table)

    @property
    def is_whole(self) -> bool:
        return len(self.lanes) == self.all_lanes

    def has(self, lane: int) -> bool:
        place = bisect_left(self.lanes, lane)
        return place < len(self.lanes) and self.lanes[place] == lane

    def of(self, lane: int) -> Indices:
        return self.table[:, bisect_left(self.lanes, lane)]

    def only(self, lanes: Sequence[int]) -> "SourceCounts":
        places = [bisect_left(self.lanes, lane) for lane in lanes]
        return self._replace(lanes=tuple(lanes), table=self.table[:, places])


class _EvenOrder(MixtureOrder):
    def __init__(self, order: MixtureOrder, lanes: int) -> None:
        super().__init__(order.sizes, order.length, order.built, order.changes)
        self._lanes = lanes

    def _interleave(self, number: int) -> Interleaving:
        change = self.changes[number]
        return EvenInterleaving(change.shares, self._to_pay(number), self._lanes, change.turn)


class LaneMixture:
    """The weights of a whole run. A change of weights makes a new one."""

    def __init__(self, built: Shares, changes: Sequence[Change] = (), known_from: int = 0) -> None:
        self._order = MixtureOrder([1] * len(built), MAX_COUNT // 2, built, changes)
        self._even_orders: ResultCache[MixtureOrder] = ResultCache()
        self._chunks: ResultCache[Indices] = ResultCache()
        self.built = built
        """The shares that the stream was built with."""
        self.known_from = known_from
        """The first turn that a run may go back to. Changes before it have been let go."""

    def shares_at(self, turn: int) -> Shares:
        return self._order.shares_at(turn)

    def changed(
        self, seed: int, counts: SourceCounts, turn: int, step: int, shares: Shares
    ) -> "LaneMixture":
        """The mixture with `shares` from `turn` on. This very one if that changes nothing."""
        order, differing = self._order_for(counts).changed(seed, turn, step, shares)
        if not differing:
            return self
        # The oldest change that is kept cannot be replaced, since that takes the one before it.
        known_from = order.changes[1].turn + 1 if differing[1:] else self.known_from
        return LaneMixture(self.built, order.changes, known_from)

    def drops(self, wish: Shares, built: Shares, turn: int) -> bool:
        return self._order.drops(wish, built, turn)

    def consumed(self, seed: int, counts: SourceCounts, turn: int) -> list[int]:
        """The samples of each source before `turn`, in all lanes."""
        return list(self._order_for(counts).counts_at(seed, turn))

    def has_past_of(self, other: "LaneMixture", turn: int) -> bool:
        """Whether both have mixed alike up to `turn`, and this one knows how it went on."""
        ours, theirs = (
            [change for change in one._order.changes if change.turn < turn][-1:]
            for one in (self, other)
        )
        return ours == theirs and self.known_from <= turn

    def sources(
        self, seed: int, counts: SourceCounts, start: int, stop: int
    ) -> tuple[Indices, Indices, Indices]:
        """The turns from `start` to `stop` in the lanes of `counts`.

        Returns them with their sources, and with the places of their lanes in `counts`.
        """
        lanes, width = counts.lanes, len(counts.lanes)
        first, last = (
            turn // counts.all_lanes * width + bisect_left(lanes, turn % counts.all_lanes)
            for turn in (start, stop)
        )
        size = min(_CHUNK, _CHUNK_ROUNDS * width)
        if last - first >= size:
            turns, sources, places = self._look_up(seed, counts, first, last)
            return turns, sources, places

        def chunk(_seed: int, _key: int, number: int) -> Indices:
            return self._look_up(seed, counts, number * size, (number + 1) * size)

        key = hash((counts.all_lanes, counts.is_evened, lanes))
        numbers = range(first // size, max(first, last - 1) // size + 1)
        chunks = [self._chunks.get(chunk, seed, key, number) for number in numbers]
        found = chunks[0] if len(chunks) == 1 else np.concatenate(chunks, axis=1)
        turns, sources, places = found[:, first % size :][:, : last - first]
        return turns, sources, places

    def moved(self, seed: int, counts: SourceCounts, start: int, stop: int) -> SourceCounts:
        """`counts` are those at turn `start`. Those at `stop`."""
        low, high, width = min(start, stop), max(start, stop), len(counts.lanes)
        between, stride = np.zeros(counts.table.size, np.int64), _CHUNK * counts.all_lanes // width
        for first in range(low, high, stride):
            _, sources, places = self.sources(seed, counts, first, min(first + stride, high))
            between += np.bincount(sources * width + places, minlength=between.size)
        change = (1 if start <= stop else -1) * between.reshape(counts.table.shape)
        return counts._replace(table=counts.table + change)

    def saved(self, offset: int, turn: int) -> Any:
        """JSON values for a run at `turn`, whose epoch began at `offset`.

        They hold all changes if those are few, or else the epoch's, or else enough to go on.
        """
        opening, *later = self._order.changes
        for start in (0, offset, turn):
            old = max(sum(change.turn < start for change in later) - 1, 0)
            if len(later) - old <= _SAVED_CHANGES:
                break
        extra = self._order.but(changes=[opening, *later[old:]]).extra()
        known_from = later[old].turn + 1 if old else self.known_from
        return extra | {"from": known_from} if known_from else extra

    @classmethod
    def restored(cls, saved: Any, sources: int) -> "LaneMixture":
        known_from = read_int("weights", read_as("weights", saved, dict).get("from", 0))
        saved = {key: value for key, value in saved.items() if key != "from"}
        order = cls((1 / sources,) * sources)._order.restored(saved, 0, 0)
        return cls(order.built, order.changes, known_from)

    def rebuilt(self, built: Shares) -> "LaneMixture":
        """The same past for a stream built with `built`, which may have new sources at its end."""
        more = len(built) - len(self.built)
        changes = [
            change._replace(
                shares=change.shares + (0.0,) * more,
                counts=change.counts + (0,) * more,
                owed=change.owed + (0.0,) * more,
            )
            for change in self._order.changes
        ]
        return LaneMixture(built, changes, self.known_from)

    def _order_for(self, counts: SourceCounts) -> MixtureOrder:
        if not counts.is_evened:
            return self._order
        return self._even_orders.get(partial(_EvenOrder, self._order), counts.all_lanes)

    def _look_up(self, seed: int, counts: SourceCounts, first: int, last: int) -> Indices:
        """`first` and `last` count the turns of the lanes of `counts` alone."""
        rounds, places = np.divmod(np.arange(first, last), len(counts.lanes))
        turns = rounds * counts.all_lanes + np.array(counts.lanes)[places]
        sources = np.empty_like(turns)
        for source, own, _ in self._order_for(counts).sources_of(seed, turns):
            sources[own] = source
        return np.stack([turns, sources, places])


class WeightCalls(NamedTuple):
    """What the program has asked of a mixture with `set_weights`."""

    built: Shares
    latest: Shares
    made: int = 0


class WeightSchedule(NamedTuple):
    """One loader's weights. New ones are tied to a turn only when a batch is planned with them.

    Until then they are for the next batch, wherever a seek, a load or the end of a look puts it.
    """

    mixture: LaneMixture
    calls: int = 0
    """The calls of `set_weights` that it has taken in."""
    since: int | None = None
    """The turn that the latest of them is tied to."""
    due: Shares | None = None

    def settled(
        self, calls: WeightCalls, seed: int, counts: SourceCounts, turn: int, step: int
    ) -> "WeightSchedule":
        """The schedule if the next batch begins at `turn`. This very one if nothing is due."""
        if calls.made != self.calls:
            mixture = self.mixture.changed(seed, counts, turn, step, calls.latest)
            return WeightSchedule(mixture, calls.made, turn)
        if self.due is None:
            return self
        mixture = self.mixture.changed(seed, counts, turn, step, self.due)
        return self._replace(mixture=mixture, due=None)

    def restored(
        self, before: LaneMixture, calls: WeightCalls, answered: int, turn: int, has_run: bool
    ) -> "WeightSchedule":
        """The saved run's weights go on, unless others have been set or built for this place.

        `answered` is how many of the calls any loader has acted on.
        """
        built, wish = calls.built, calls.latest
        same_sources = len(before.built) == len(built)
        due = None if same_sources and same_shares(before.built, built) else built
        is_waiting = calls.made != answered and before.drops(wish, built, turn)
        was_set_here = calls.made == self.calls and self.since == turn
        may_be_first_call = is_waiting and not (has_run or was_set_here) and same_sources
        if may_be_first_call and all(same_shares(wish, w) for w in (built, before.shares_at(0))):
            raise StateError(_FIRST_WEIGHTS)
        taken_in = 0 if is_waiting or was_set_here else calls.made
        return WeightSchedule(before.rebuilt(built), taken_in, None, due)
