"""A mixture of sharded streams: which source has each turn, and how far each of its lanes is.

The sources are interleaved over the turns of all lanes together, so the shares are exact in the
global order. A turn takes the next sample of its source in its lane.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from seekloader.errors import MAX_COUNT, StateError
from seekloader.orders.keys import Indices
from seekloader.orders.mixture import Change, MixtureOrder, Shares, same_shares
from seekloader.orders.order import ResultCache
from seekloader.validate import read_as, read_int

_CHUNK = 4096
_SAVED_CHANGES = 8
_FIRST_WEIGHTS = (
    "set_weights() has just given the weights that the saved run began with, and that run has "
    "changed them since. To go on with the state's weights, leave the call out when resuming. To "
    "go back to these, call it after load_state_dict()."
)


class LaneMixture:
    """The weights of a whole run. A change of weights makes a new one."""

    def __init__(self, built: Shares, changes: Sequence[Change] = (), known_from: int = 0) -> None:
        self._order = MixtureOrder([1] * len(built), MAX_COUNT // 2, built, changes)
        self._chunks: ResultCache[Indices] = ResultCache()
        self.built = built
        """The shares that the stream was built with."""
        self.known_from = known_from
        """The first turn that a run may go back to. Changes before it have been let go."""

    def shares_at(self, turn: int) -> Shares:
        return self._order.shares_at(turn)

    def changed(self, seed: int, turn: int, step: int, shares: Shares) -> "LaneMixture":
        """The mixture with `shares` from `turn` on. This very one if that changes nothing."""
        order, differing = self._order.changed(seed, turn, step, shares)
        if not differing:
            return self
        # The oldest change that is kept cannot be replaced, since that takes the one before it.
        known_from = order.changes[1].turn + 1 if differing[1:] else self.known_from
        return LaneMixture(self.built, order.changes, known_from)

    def drops(self, wish: Shares, built: Shares, turn: int) -> bool:
        return self._order.drops(wish, built, turn)

    def sources(self, seed: int, turns: range) -> Indices:
        """The source of each of `turns`, which must not be empty."""
        first, last = turns.start // _CHUNK, (turns.stop - 1) // _CHUNK
        chunks = [self._chunks.get(self._chunk, seed, n) for n in range(first, last + 1)]
        joined = chunks[0] if first == last else np.concatenate(chunks)
        return joined[turns.start - first * _CHUNK : turns.stop - first * _CHUNK]

    def moved(self, seed: int, counts: Indices, start: int, stop: int) -> Indices:
        """`counts` are the samples taken by source and lane at turn `start`. Those at `stop`."""
        lanes, low, high = counts.shape[1], min(start, stop), max(start, stop)
        between = np.zeros(counts.size, np.int64)
        for first in range(low, high, _CHUNK):
            turns = range(first, min(first + _CHUNK, high))
            cells = self.sources(seed, turns) * lanes + np.arange(first, turns.stop) % lanes
            between += np.bincount(cells, minlength=counts.size)
        return counts + (1 if start <= stop else -1) * between.reshape(counts.shape)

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

    def _chunk(self, seed: int, number: int) -> Indices:
        sources = np.empty(_CHUNK, np.int64)
        for source, own, _ in self._order.sources_of(seed, np.arange(_CHUNK) + number * _CHUNK):
            sources[own] = source
        return sources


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

    def settled(self, calls: WeightCalls, seed: int, turn: int, step: int) -> "WeightSchedule":
        """The schedule if the next batch begins at `turn`. This very one if nothing is due."""
        if calls.made != self.calls:
            mixture = self.mixture.changed(seed, turn, step, calls.latest)
            return WeightSchedule(mixture, calls.made, turn)
        if self.due is None:
            return self
        return self._replace(mixture=self.mixture.changed(seed, turn, step, self.due), due=None)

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
