"""A foreign sampler, with access to whatever it remembers from one epoch to the next."""

import copy
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils import data

from seekloader.core.errors import MAX_COUNT
from seekloader.core.keys import derive_key
from seekloader.plain import from_plain, has_state, to_plain
from seekloader.rng import Borrowed
from seekloader.samplers.binding import Binding
from seekloader.samplers.chain import chain_of, sampler_streams, tell_epoch
from seekloader.samplers.loan import LOAN, Loan
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.replayed_epoch import Mark, ReplayedEpoch

_TORCH_TYPES = (
    data.BatchSampler,
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
_BULK = 1024
_ENDLESS = 2**31  # People ask for this many draws to get a sampler that never ends.


class ForeignSampler:
    """A native sampler inside splits the data over `ranks`. None if the loader splits instead."""

    def __init__(self, top: Any, batched: bool, ranks: Binding | None) -> None:
        self.top, self.name, self._chain = top, type(top).__name__, chain_of(top)
        self._batched, self._ranks = batched, ranks
        self._latest = (0, 0)  # the seed and epoch of the latest run
        natives = [s for s in self._chain if isinstance(s, NativeSampler)]
        others = [s for s in self._chain if not isinstance(s, NativeSampler)]
        self._native_seed = natives[0].seed if natives else None
        self.trusted = all(type(sampler) in _TORCH_TYPES for sampler in self._chain)
        """Whether it is known to depend on nothing but its generators and the epoch."""
        self.stateful = next((sampler for sampler in others if has_state(sampler)), None)
        for native in natives:
            native._lent = self.stateful is None  # A wrapper's state may well include the native's.
        self.generators = [sampler.generator for sampler in others if _has_generator(sampler)]

    @property
    def ends(self) -> bool:
        """Whether an epoch can be run to its end."""
        try:
            return isinstance(self.top, Sized) and self.count(*self._latest) < _ENDLESS
        except (OverflowError, TypeError):
            return False

    def get_state(self) -> Any:
        return None if self.stateful is None else to_plain(self.stateful.state_dict())

    def set_state(self, state: Any) -> None:
        if self.stateful is not None and state is not None:
            self.stateful.load_state_dict(from_plain(state))

    def get_generators(self) -> Any:
        return to_plain([generator.get_state() for generator in self.generators])

    def set_generators(self, states: Any) -> None:
        for generator, state in zip(self.generators, from_plain(states), strict=True):
            generator.set_state(state)

    def reseeded_since(self, states: Any) -> bool:
        """Whether somebody has called `manual_seed` on a generator since it had that state."""
        seeds = [torch.Generator().set_state(state).initial_seed() for state in from_plain(states)]
        return seeds != [generator.initial_seed() for generator in self.generators]

    def run(
        self, seed: int, epoch: int, state: Any = None, base: Mark | None = None
    ) -> ReplayedEpoch:
        """Start an epoch under its own seed, from the sampler's own `state` if one is given."""
        self._latest = (seed, epoch)
        scope = partial(_scope, self._loan(seed, epoch), sampler_streams(seed, epoch))
        with scope():
            tell_epoch(self._chain, epoch)
            self.set_state(state)  # after set_epoch, which may reset its position
        view = ReplayedEpoch(
            self.top,
            self._batched,
            scope,
            self.get_state if self.stateful is self.top else None,
            base,
        )
        # Any other sampler may adapt to training, and is read only one step ahead.
        if self.trusted or type(self.top) in (list, tuple, range):
            view.least_pull = _BULK
        return view

    def pass_over(self, seed: int, epoch: int) -> None:
        """Leave the generators as a whole epoch would."""
        if self.ends:
            self.run(seed, epoch).run_to(MAX_COUNT)
            return
        for generator in self.generators:
            generator.manual_seed(derive_key(generator.initial_seed(), "next epoch"))

    def count(self, seed: int, epoch: int) -> int:
        """Its length. Some samplers draw their batches to count them, and keep what they drew."""
        streams = Borrowed() if self.trusted else sampler_streams(seed, epoch)
        with _scope(self._loan(seed, epoch), streams):
            return len(self.top)

    def _loan(self, seed: int, epoch: int) -> Loan:
        shift = 0 if self._native_seed is None else seed - self._native_seed
        return Loan(epoch, shift, self._ranks)

    def copy(self) -> "ForeignSampler":
        """A copy to experiment on. It shares the dataset."""
        shared = {
            id(value): value
            for sampler in self._chain
            for name, value in getattr(sampler, "__dict__", {}).items()
            if isinstance(value, data.Dataset) or name in ("dataset", "data_source")
        }
        shared[id(torch.default_generator)] = torch.default_generator
        try:
            top = copy.deepcopy(self.top, shared)
        except TypeError as error:
            raise ValueError(
                f"{self.name} cannot be copied ({error}), so another epoch or step cannot be "
                "looked up without disturbing it. Log loader.last_batch instead."
            ) from error
        return ForeignSampler(top, self._batched, self._ranks)


@contextmanager
def _scope(loan: Loan, streams: Borrowed) -> Iterator[None]:
    """The context in which the sampler's code runs."""
    token = LOAN.set(loan)
    try:
        with streams:
            yield
    finally:
        LOAN.reset(token)


def _has_generator(sampler: Any) -> bool:
    generator = getattr(sampler, "generator", None)
    known = isinstance(sampler, _TORCH_TYPES) or type(sampler).__module__.startswith("torchdata.")
    own = isinstance(generator, torch.Generator) and generator is not torch.default_generator
    return known and own
