"""The train loaders of a fit, taken together as Lightning's CombinedLoader reads them."""

from collections.abc import Callable, Iterator
from functools import partial
from math import inf
from typing import Any

import numpy as np

from seekloader import DataLoader, Driver, StateError
from seekloader.integrations.common import Loader, SidePasses, read_ours
from seekloader.integrations.lightning.adoption import TRAINERS, require
from seekloader.integrations.lightning.record import FitStage
from seekloader.loader.driver import StateInfo, TorchdataInfo
from seekloader.objects.recognise import calls_from, length_of, owners

_COMBINERS = [f"{name}.utilities.combined_loader" for name in TRAINERS]


def batches_of(loader: Any) -> float:
    """A loader's length as Lightning writes it."""
    return inf if (length := length_of(loader)) is None else length


def limited(length: float, limit: float) -> float:
    """A length under one of Trainer's `limit_*_batches`."""
    if isinstance(limit, int):
        return min(length, limit)
    return length if length == inf else max(int(length * limit), min(length, 1))


def _is_computed(loader: Loader) -> bool:
    """Whether any of its steps can be found without running a sampler or a stream."""
    return not ((info := Driver(loader).info).is_stream or info.source.replayed)


def _at_size(loader: Any) -> tuple[int, Any]:
    """The key to a length that was measured, which a new batch size makes stale."""
    return id(loader), getattr(loader, "batch_size", None)


def _opened(kept: list[Any]) -> list[Any]:
    return [each() if isinstance(each, partial) else each for each in kept]


class FitPasses(SidePasses):
    """Tells the fit's own passes over a train loader from those that a hook makes to look."""

    def __init__(self, fit_loop: Any) -> None:
        super().__init__()
        self.held = True
        """Lightning reads an unsized loader's first batch before its epoch or state is known."""
        self._loop = fit_loop

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the loader is no part of the fit.

    def __call__(self, loader: Loader) -> Iterator[Any] | None:
        combined = self._loop._combined_loader
        if combined is None or not any(loader is each for each in combined.flattened):
            return None
        # Lightning opens a new lap of a loader that cycles in the middle of a step.
        if any(caller is combined for caller in owners(calls_from(*_COMBINERS))):
            return iter(()) if self.held else None
        return self.open(loader, self._loop.epoch_progress.current.processed)


class TrainLoaders:
    def __init__(self, combined: Any, passes: FitPasses) -> None:
        self.combined, self._passes = combined, passes
        self.ours = [loader for loader in combined.flattened if isinstance(loader, DataLoader)]
        self.first_epochs: tuple[int, ...] = ()
        self.join = min if combined._mode == "min_size" else max
        self.lengths: list[float] = []
        self._whole: dict[tuple[int, Any], float] = {}  # the lengths of a resumed epoch
        self._measured: dict[int, float] = {}  # what `len` said last
        self._stateful = [
            each
            for each in combined.flattened
            if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
        ]
        self._cycles = combined._mode == "max_size_cycle" and len(combined.flattened) > 1

    @property
    def per_rank(self) -> bool:
        return any(Driver(loader).info.source.per_rank for loader in self.ours)

    def next_epochs(self, epoch: int, loaders: list[Loader]) -> tuple[int, ...]:
        """Where these loaders, or those that replace them, go on in the trainer's next epoch.

        One that cycles runs ahead, and its successor must not repeat the orders of those laps.
        """
        ahead = {
            loader: max(epoch, first + 1, loader.epoch + (self._cycles and loader.position > 0))
            for loader, first in zip(self.ours, self.first_epochs, strict=True)
        }
        by_place = dict(enumerate(ahead.values())) if self._cycles else {}
        return tuple(ahead.get(each, by_place.get(at, epoch)) for at, each in enumerate(loaders))

    def begin(self, epoch: int, before: "TrainLoaders | None") -> None:
        """`before` is what the epoch before this one was trained on."""
        in_step = (epoch,) * len(self.ours)
        self.first_epochs = in_step if before is None else before.next_epochs(epoch, self.ours)
        for loader, first in zip(self.ours, self.first_epochs, strict=True):
            loader.set_epoch(first)
            if (start := Driver(loader).info.next_position) != loader.position:
                loader.seek(first, start)  # An earlier pass, such as the sanity check, was left.
            Driver(loader).announce(first)
        self._whole = {}

    def settle(self, stage: FitStage) -> None:
        """The hooks before the epoch's first batch have run, and may have moved the loaders."""
        if self._passes.put_back() and stage != "over":
            self.go_on()
        if stage == "before":
            self.first_epochs = tuple(loader.epoch for loader in self.ours)

    def measure(self) -> None:
        """A length may change from epoch to epoch, as with a token budget."""
        loaders = self.combined.flattened
        self.lengths = [self._whole.get(_at_size(each)) or batches_of(each) for each in loaders]
        self._measured = {id(loader): len(loader) for loader in self._editable()}

    def follow_exclusions(self, counted: int) -> bool:
        """Say whether `exclude` has shortened an epoch. The batches behind us still count."""
        shorter = [each for each in self._editable() if len(each) != self._measured.get(id(each))]
        for loader in shorter:
            self._whole[_at_size(loader)] = counted + loader.remaining
        return bool(shorter)

    def keep_count(self, states: list[Any], counted: int) -> None:
        """At a resume, `len` leaves out rows that were excluded after they had been trained on."""
        saved = {id(each): state for each, state in zip(self._stateful, states, strict=True)}
        for loader in self._editable():
            state = read_ours(saved[id(loader)])
            history = state.place.history if state and state.has_exclusions else ()
            if history and history[-1].layout == Driver(loader).info.table_layout:
                self._whole[_at_size(loader)] = max(counted + loader.remaining, len(loader))

    def _editable(self) -> list[Loader]:
        """Those that rows can be excluded from, while they are in their first lap."""
        return [
            loader
            for loader, first in zip(self.ours, self.first_epochs, strict=True)
            if _is_computed(loader) and loader.epoch == first
        ]

    def taken(self, counted: int) -> int:
        """How many of the epoch's batches are behind us, in today's layout.

        `counted` is Lightning's figure, which stands for the loaders that cannot tell.
        """
        if inf in self.lengths:
            return counted
        firsts, left = iter(self.first_epochs), []
        for loader, length in zip(self.combined.flattened, self.lengths, strict=True):
            first = next(firsts) if isinstance(loader, DataLoader) else None
            if first is None or (layout := Driver(loader).info.table_layout) is None:
                left.append(max(length - counted, 0))
            elif loader.epoch > first:
                left.append(0)
            elif _is_computed(loader) or len(loader) == length:
                left.append(loader.remaining)
            else:  # Its sampler's length is what it has left, which makes `remaining` too small.
                step = layout.batch_size * layout.world_size
                left.append(max(length - (loader.position // step if step else counted), 1))
        return int(max(self.join(self.lengths) - self.join(left), 0))

    def states(self) -> list[Any]:
        # A loader with in_order=False has no state. That matters only to a checkpoint.
        if not all(loader.in_order for loader in self.ours):
            return []
        return [
            self._passes.state_of(each) if isinstance(each, DataLoader) else each.state_dict()
            for each in self._stateful
        ]

    def bookmark(self) -> Callable[[], list[Any]]:
        """Returns what gives this moment's states later, with what hooks have changed since."""
        if not all(loader.in_order for loader in self.ours):
            return list
        kept = [
            Driver(each).bookmark() if isinstance(each, DataLoader) else each.state_dict()
            for each in self._stateful
        ]
        return partial(_opened, kept)

    def check_read_ahead(self) -> None:
        """Lightning is about to train on a batch that it read before the latest hooks ran."""
        for loader in self.ours:
            info = Driver(loader).info
            if info.batch is None or not len(excluded := info.excluded):
                continue
            if rows := np.intersect1d(info.batch.indices, excluded).tolist():
                raise RuntimeError(
                    "Beside a loader with no length, Lightning reads one batch ahead. It had read "
                    f"rows {rows} before exclude() was called, and would train on them. Give every "
                    "train loader a length, or exclude rows one step sooner."
                )

    def check_bookmarked(self) -> None:
        """A checkpoint is being made of a bookmark."""
        for loader in self.ours:
            if not _is_computed(loader) and Driver(loader).info.has_jumped:
                raise RuntimeError(
                    "With a loader that has no length, Lightning reads one batch ahead, so a "
                    "checkpoint of this step would lack its skip() or seek(). Save one step later, "
                    "or make that call after the checkpoint."
                )

    def restore(self, states: list[Any], first_epochs: tuple[int, ...]) -> None:
        stateful = self._stateful
        if (len(stateful), len(self.ours)) != (len(states), len(first_epochs)):
            raise StateError(
                f"The checkpoint holds the states of {len(states)} train loader(s), "
                f"{len(first_epochs)} of them seekloader's, but this run has {len(stateful)} and "
                f"{len(self.ours)}. Pass the loaders of the saved run, in the same order."
            )
        epochs = iter(first_epochs)
        for loader, state in zip(stateful, states, strict=True):
            if not isinstance(loader, DataLoader):
                loader.load_state_dict(state)
                continue
            driver, epoch, found = Driver(loader), next(epochs), Driver.read(state)
            sizes = found.batch_sizes if isinstance(found, StateInfo) else None
            if sizes and sizes[0] == loader.batch_size:  # The load would, after it is measured.
                loader.batch_size = sizes[1]
            if driver.announce(epoch):
                self._whole[_at_size(loader)] = batches_of(loader)
            if isinstance(found, TorchdataInfo):
                loader.load_state_dict(state, epoch=epoch)
            else:
                loader.load_state_dict(state)
            driver.announce(None)  # The first release told every sampler early, whatever it did.
        self.first_epochs = first_epochs

    def go_on(self) -> None:
        """Make the next pass the rest of the trainer's epoch, which for some loaders is empty."""
        for loader, first in zip(self.ours, self.first_epochs, strict=True):
            if not self._cycles and (loader.epoch, loader.position) == (first + 1, 0):
                if loader.state_dict()["position"]:  # What is left makes no step in this layout.
                    loader.seek(first + 1)
                loader.set_epoch(first)
            else:
                loader.set_epoch(loader.epoch)

    def mark_cycled(self) -> None:
        """Without lengths, an epoch ends when each loader has run out once, resumed or not."""
        if self._cycles:
            require(self.combined, ["_iterator._consumed"])
            consumed, firsts = self.combined._iterator._consumed, iter(self.first_epochs)
            for index, loader in enumerate(self.combined.flattened):
                if isinstance(loader, DataLoader):
                    first = next(firsts)
                    consumed[index] |= (loader.epoch, loader.position) > (first + 1, 0)
