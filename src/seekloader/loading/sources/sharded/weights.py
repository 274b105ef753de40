"""A mixture's weights over one loader's run."""

from typing import Any

from seekloader.core.errors import Notices
from seekloader.core.lane_mixture import LaneMixture
from seekloader.core.mixture import DROPPED_WEIGHTS, Shares, same_shares
from seekloader.data.sharded import MixedStream


class Weights:
    """New weights are tied to a turn only when a batch is planned with them.

    Until then they are for the next batch, wherever a seek or the end of a peek puts it.
    """

    def __init__(self, stream: MixedStream) -> None:
        self._stream = stream
        self.mixture = LaneMixture(stream._built)
        self._heard = 0  # calls of `set_weights`
        self._due: Shares | None = None

    def at(self, seed: int, turn: int, step: int) -> LaneMixture:
        """The mixture, if the next batch began at `turn`."""
        calls, shares = self._stream._wish
        due = shares if calls != self._heard else self._due
        return self.mixture if due is None else self.mixture.changed(seed, turn, step, due)

    def settle(self, seed: int, turn: int, step: int) -> LaneMixture:
        """The next batch does begin at `turn`."""
        calls = self._stream._wish[0]  # One that comes meanwhile must not count as heard.
        self.mixture, self._due = self.at(seed, turn, step), None
        self._heard = self._stream._answered = calls
        return self.mixture

    def restored(self, saved: Any, sources: int, turn: int, notices: Notices) -> "Weights":
        """The saved run's weights go on, unless the stream was built with others than its was."""
        before, built = LaneMixture.restored(saved, sources), self._stream._built
        weights, (calls, wish) = Weights(self._stream), self._stream._wish
        if calls != self._stream._answered and before.drops(wish, built, turn):
            notices.tell("dropped weights", DROPPED_WEIGHTS)
        weights.mixture = before.rebuilt(built)
        weights._heard = self._stream._answered = calls
        if sources != len(built) or not same_shares(before.built, built):
            weights._due = built
        return weights
