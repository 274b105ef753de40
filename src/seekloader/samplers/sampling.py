"""Samplings: which indices each epoch of a run has, and what a state must hold to find them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from seekloader.core.dealing import Layout, Step, steps_left
from seekloader.core.epochs import Epoch, PureEpoch
from seekloader.core.history import Place
from seekloader.core.orders import Order
from seekloader.core.state import Identity, State, damaged
from seekloader.samplers.inherited import record_of, with_inherited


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

    def inherited(self) -> Any:
        """JSON values for an epoch that runs in another library's order, if there is one."""
        return None

    def refresh(self) -> bool:
        """Follow a change in the dataset's length, and say whether there was one."""
        return False

    def handed(self, step: Step) -> None:  # noqa: B027
        """The loop is about to get `step`. Pure samplings are not told."""

    def forget(self, sought: bool) -> None:  # noqa: B027
        """The next epoch is to be read afresh. If `sought`, it need not match a saved run."""


class OrderSampling(Sampling):
    """An `Order`. `rebuild` cheaply makes it anew, from what its sampler says at the time."""

    resume = "constant-time"
    pure = True

    def __init__(self, order: Order, rebuild: Callable[[], Order] | None = None) -> None:
        self.order, self.batched, self._rebuild = order, order.batched, rebuild
        self._epochs: list[PureEpoch] = []

    def identity(self) -> Identity:
        return Identity(self.order.kind, self.order.size, self.order.params())

    def length(self) -> int:
        return self.order.length

    def open(self, seed: int, epoch: int, position: int = 0) -> PureEpoch:
        for held in self._epochs:
            if held.order is self.order and (held.seed, held.epoch) == (seed, epoch):
                return held
        # Two are kept, because fetching runs ahead into the next epoch.
        self._epochs = [*self._epochs[-1:], PureEpoch(self.order, seed, epoch)]
        return self._epochs[-1]

    def look(self, seed: int, epoch: int) -> PureEpoch:
        return self.open(seed, epoch)

    def count(self, seed: int, epoch: int, position: int, layout: Layout, rank: int) -> int:
        return steps_left(self.open(seed, epoch), position, layout, rank)

    def save(self, place: Place) -> Any:
        return self.order.extra()

    def restore(self, state: State, saved: Any, own: bool) -> None:
        epoch, position = state.place[:2]
        if position and position >= self.order.length:
            raise damaged(f"position {position} is not inside an epoch of {self.order.length}")
        self.order = with_inherited(self.order.restored(saved, epoch, position), state.borrowed)

    def inherited(self) -> Any:
        return record_of(self.order)

    def refresh(self) -> bool:
        if self._rebuild is None or _terms(order := self._rebuild()) == _terms(self.order):
            return False
        self.order = order
        return True


def _terms(order: Order) -> tuple[Any, ...]:
    return order.kind, order.size, order.params(), order.extra()
