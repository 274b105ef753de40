"""Samplings: which indices each epoch of a run has, and what a state must hold to find them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

from seekloader.errors import damaged
from seekloader.orders.dealing import Epoch, Layout, SampleQueue, Step, steps_left
from seekloader.orders.edits import Edits, edited
from seekloader.orders.order import NativeOrder, PureEpoch
from seekloader.samplers.editing import check_edits, need_epoch_start, over_appended
from seekloader.samplers.inherited import record_of, with_inherited
from seekloader.state.format import Identity, State
from seekloader.state.history import Place
from seekloader.state.lookup import EpochLookup

Pace = Literal["free", "steady", "ahead"]
"""How far steps may be planned ahead: any distance; just as far as in torch, since the loop may be
steering the sampler; or one step less, since planning a step reads the next."""


class Sampling(ABC):
    """A native order, or somebody's sampler made to behave like one."""

    resume: str
    """The guarantee that holds, as `describe` names it."""
    batched: bool
    """Whether it makes its own batches."""
    pure: bool
    """Whether any epoch may be read at any time, with no effect on anything."""

    @abstractmethod
    def identity(self) -> Identity: ...

    @abstractmethod
    def length(self) -> int | None:
        """Samples in an epoch, if that is known without running anything."""

    @abstractmethod
    def open(self, seed: int, epoch: int, position: int) -> Epoch:
        """The epoch to train on, readable from `position` on."""

    @abstractmethod
    def look(self, seed: int, epoch: int) -> Epoch:
        """A whole epoch, with no effect on training."""

    @abstractmethod
    def count(self, seed: int, epoch: int, position: int, layout: Layout, rank: int) -> int:
        """The steps that `rank` takes from `position` to the epoch's end."""

    @abstractmethod
    def save(self, place: Place) -> Any:
        """JSON values that `restore` needs beside the place."""

    @abstractmethod
    def restore(self, state: State, saved: Any, own: bool) -> None:
        """Take what `save` returned, on this rank if `own`; or raise, and change nothing."""

    def queue(self, seed: int, place: Place) -> SampleQueue:
        """All that is left to train on in the epoch of `place`."""
        return SampleQueue(
            self.open(seed, place.epoch, place.position), place.position, place.backlog
        )

    def looker(self, seed: int, edits: Edits) -> EpochLookup:
        """Like `look`, for any revision of the data."""
        return lambda epoch, revision: self.look(seed, epoch)

    def appended(self, state: State) -> State:
        """`state`, which is of fewer rows, as one that `restore` takes. Or raise `StateError`."""
        need_epoch_start(state)
        identity = state.identity._replace(size=self.identity().size)
        return state._replace(identity=identity, place=state.place.forgetting())

    @abstractmethod
    def follows_seed(self) -> bool:
        """Whether the loader's seed has had a say in the order."""

    def is_spent(self, seed: int, place: Place, layout: Layout) -> bool | None:
        """Whether a restored place has no step left, where no length says so. None if unknown."""
        return False

    def inherited(self) -> Any:
        """JSON values for an epoch that runs in another library's order, if there is one."""
        return None

    def refresh(self) -> bool:
        """Follow a change in the dataset's length, and say whether there was one."""
        return False

    def pace(self, layout: Layout) -> Pace:
        """Asked once a pass's first step has been planned."""
        return "free"

    def review(self, step: Step | None, layout: Layout, prefetches: bool) -> None:  # noqa: B027
        """Warn of what `step`, or an epoch's unforeseen end, shows about a custom sampler."""

    def fingerprint(self, step: Step) -> int | None:
        """Of all that a custom sampler has given, through the step about to be handed over."""
        return None

    def opening(self, seed: int, epoch: int) -> int | None:
        """A fingerprint of a custom sampler's first indices in an epoch, taken from a copy."""
        return None

    def handed(self, step: Step) -> None:  # noqa: B027
        """The loop is about to get `step`. Pure samplings are not told."""

    def forget(self, sought: bool) -> None:  # noqa: B027
        """The next epoch is to be read afresh. If `sought`, it need not match a saved run."""


class OrderSampling(Sampling):
    """A `NativeOrder`. `rebuild` cheaply makes it anew, from what its sampler says at the time."""

    resume = "constant-time"
    pure = True

    def __init__(
        self, order: NativeOrder, rebuild: Callable[[], NativeOrder] | None = None
    ) -> None:
        self.order, self.batched, self._rebuild = order, order.batched, rebuild
        self._epochs: list[tuple[tuple[Any, ...], PureEpoch]] = []

    def identity(self) -> Identity:
        return Identity(self.order.kind, self.order.size, self.order.params())

    def follows_seed(self) -> bool:
        return self.order.kind not in ("sequential", "torch-distributed")

    def length(self) -> int:
        return self.order.length

    def open(self, seed: int, epoch: int, position: int = 0) -> PureEpoch:
        return self._edited(seed, epoch, (), 0)

    def _edited(self, seed: int, epoch: int, edits: Edits, revision: int) -> PureEpoch:
        key = (self.order, seed, epoch, edits, revision)
        for known, held in self._epochs:
            if known == key:
                return held
        # Two are kept, because fetching runs ahead into the next epoch.
        held = edited(self.order, seed, epoch, edits, revision, [one for _, one in self._epochs])
        self._epochs = [*self._epochs[-1:], (key, held)]
        return held

    def queue(self, seed: int, place: Place) -> SampleQueue:
        epoch = self._edited(seed, place.epoch, place.edits, len(place.edits))
        return SampleQueue(epoch, place.position, place.backlog)

    def looker(self, seed: int, edits: Edits) -> EpochLookup:
        return lambda epoch, revision: self._edited(seed, epoch, edits, revision)

    def appended(self, state: State) -> State:
        return over_appended(state, self.order)

    def look(self, seed: int, epoch: int) -> PureEpoch:
        return self.open(seed, epoch)

    def count(self, seed: int, epoch: int, position: int, layout: Layout, rank: int) -> int:
        return steps_left(self.open(seed, epoch), position, layout, rank)

    def save(self, place: Place) -> Any:
        return self.order.extra()

    def restore(self, state: State, saved: Any, own: bool) -> None:
        epoch, position = state.place.epoch, state.place.position
        order = self.order.restored(saved, epoch, position)
        # With a backlog the cursor may stand at the epoch's end, and stays if that is excluded.
        last = order.length_of(epoch) - (not (state.place.backlog.size or state.place.edits))
        if position and position > last:
            raise damaged(f"position {position} is not inside an epoch of {order.length}")
        check_edits(state.place, order, self.batched)
        self.order = with_inherited(order, state.borrowed)

    def inherited(self) -> Any:
        return record_of(self.order)

    def refresh(self) -> bool:
        if self._rebuild is None or _terms(order := self._rebuild()) == _terms(self.order):
            return False
        self.order = order
        return True


def _terms(order: NativeOrder) -> tuple[Any, ...]:
    return order.kind, order.size, order.params(), order.extra()
