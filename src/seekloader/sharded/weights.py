"""A mixture's weights over one loader's run."""

from typing import Any

from seekloader.errors import StateError
from seekloader.orders.mixture import Shares, same_shares
from seekloader.sharded.lane_mixture import LaneMixture
from seekloader.sharded.stream import MixedStream

_FIRST_WEIGHTS = (
    "set_weights() has just given the weights that the saved run began with, and that run has "
    "changed them since. To go on with the state's weights, leave the call out when resuming. To "
    "go back to these, call it after load_state_dict()."
)


class Weights:
    """New weights are tied to a turn only when a batch is planned with them.

    Until then they are for the next batch, wherever a seek, a load or the end of a look puts it.
    """

    def __init__(self, stream: MixedStream) -> None:
        self._stream = stream
        self.mixture = LaneMixture(stream._built)
        self._heard = 0  # calls of `set_weights`
        self._since: int | None = None  # the turn that the latest of them is tied to
        self._due: Shares | None = None

    def at(self, seed: int, turn: int, step: int) -> LaneMixture:
        """The mixture, if the next batch began at `turn`."""
        calls, shares = self._stream._wish
        due = shares if calls != self._heard else self._due
        return self.mixture if due is None else self.mixture.changed(seed, turn, step, due)

    def settle(self, seed: int, turn: int, step: int, may_be_look: bool) -> LaneMixture:
        """The next batch does begin at `turn`."""
        calls = self._stream._wish[0]  # One that comes meanwhile must not count as heard.
        self.mixture, self._due = self.at(seed, turn, step), None
        if calls != self._heard:
            self._heard, self._since = calls, turn
        if not may_be_look:
            self._stream._answered = calls
        return self.mixture

    def restored(self, saved: Any, sources: int, turn: int, has_run: bool) -> "Weights":
        """The saved run's weights go on, unless others have been set or built for this place."""
        before, built = LaneMixture.restored(saved, sources), self._stream._built
        weights, (calls, wish) = Weights(self._stream), self._stream._wish
        weights.mixture = before.rebuilt(built)
        if sources != len(built) or not same_shares(before.built, built):
            weights._due = built
        is_waiting = calls != self._stream._answered and before.drops(wish, built, turn)
        was_set_here = calls == self._heard and self._since == turn
        may_be_first_call = is_waiting and not (has_run or was_set_here) and len(built) == sources
        if may_be_first_call and all(same_shares(wish, w) for w in (built, before.shares_at(0))):
            raise StateError(_FIRST_WEIGHTS)
        if not (is_waiting or was_set_here):
            weights._heard = self._stream._answered = calls
        return weights
