"""What state/joining.py asks of a table's sampler."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from seekloader.errors import StateError
from seekloader.objects import plain
from seekloader.orders.edits import Edits
from seekloader.orders.order import NativeOrder
from seekloader.samplers.sampling import OrderSampling
from seekloader.samplers.traversal import Traversal
from seekloader.state.format import State, check_identity
from seekloader.state.history import Place
from seekloader.state.lookup import EpochLookup, rebuild_order
from seekloader.tables.budget import KEY


class JoinedTable:
    """Unless the joined state is about to be loaded, `traversal` is the slowest rank's."""

    from_plain, to_plain = staticmethod(plain.from_plain), staticmethod(plain.to_plain)

    def __init__(self, traversal: Traversal, loading: bool) -> None:
        self._traversal, self._loading = traversal, loading
        self.order: NativeOrder | None = None

    def has_place_of_its_own(self, entry: dict[str, Any]) -> bool:
        return entry.keys() != {"rank", "world_size", KEY}

    def check_in_step(self, states: Sequence[State]) -> None:
        traversal, first = self._traversal, states[0].place
        length = traversal.sampling.length()
        for rank, place in enumerate(state.place for state in states):
            early, late = sorted((first, place), key=lambda one: one.step)
            if not traversal.splits:
                is_same = (early.epoch, early.position) == (late.epoch, late.position)
                apart = early.position and late.position and not is_same
            elif late.step == early.step + 1 and not late.position:
                # This rank may have had no part in the last step.
                counted = not (traversal.sampling.batched or early.edits)
                apart = counted and length is not None and length - early.position > rank
            else:
                apart = late.step != early.step
            if apart:
                raise StateError(
                    f"The states of ranks 0 and {rank} are from different steps ({first.step} and "
                    f"{place.step}). Save when all ranks have committed the same steps."
                )

    @contextmanager
    def epochs(self, slowest: State, furthest: State) -> Iterator[Callable[[Edits], EpochLookup]]:
        traversal, sampling = self._traversal, self._traversal.sampling
        traversal.refresh(at_once=self._loading)
        if isinstance(sampling, OrderSampling):
            sampling = _as_saved(furthest, sampling)
            self.order = sampling.order
        # A custom sampler can be looked up ahead of its place, but not always behind it.
        before = traversal.state() if self._loading and not sampling.pure else None
        if before is not None:
            traversal.restore(slowest)
        try:
            yield partial(sampling.looker, furthest.seed)
        finally:
            if before is not None:
                traversal.restore(before._replace(open_rows=None))

    def extra_at(self, place: Place, states: Sequence[State]) -> Any:
        sampling = self._traversal.sampling
        # Only what it saves inside an epoch can take a custom sampler back there.
        extras = [one.extra for one in states if sampling.pure or one.place.epoch == place.epoch]
        return extras[0] if extras else sampling.save(Place(place.epoch))


def _as_saved(state: State, sampling: OrderSampling) -> OrderSampling:
    """The order that `state` was saved in, though the data may have grown since."""
    order, size = sampling.order, state.identity.size
    if size < order.size:
        order = rebuild_order(state) or order.part(0, size) or order
    saved = OrderSampling(order)
    check_identity(state.identity, saved.identity())
    saved.restore(state, state.extra, True)
    return saved
