"""A foreign sampler: calling its code, and reaching what it remembers between epochs."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils import data

from seekloader.plain import from_plain, has_state, to_plain
from seekloader.samplers.binding import Binding
from seekloader.samplers.foreign.chain import chain_of, sampler_streams
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.scope import EpochScope

_TORCH_TYPES = (
    data.BatchSampler,
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
_ENDLESS = 2**31  # People ask for this many draws to get a sampler that never ends.


class ForeignSampler:
    """A native sampler inside splits the data over `ranks`. None if the loader splits instead."""

    def __init__(self, top: Any, batched: bool, ranks: Binding | None) -> None:
        self.top, self.name, self.chain = top, type(top).__name__, chain_of(top)
        self.batched, self._ranks = batched, ranks
        natives = [s for s in self.chain if isinstance(s, NativeSampler)]
        others = [s for s in self.chain if not isinstance(s, NativeSampler)]
        self._native_seed = natives[0].seed if natives else None
        self.trusted = all(type(sampler) in _TORCH_TYPES for sampler in self.chain)
        """Whether it is known to depend on nothing but its generators and the epoch."""
        self.stateful = next((sampler for sampler in others if has_state(sampler)), None)
        for native in natives:  # A wrapper's state may well include the native's.
            native._replayed = self.stateful is None
        self.generators = [sampler.generator for sampler in others if _has_generator(sampler)]
        """The `generator` arguments of torch's and torchdata's samplers."""

    def caller(self, seed: int, epoch: int) -> Callable[..., Any]:
        """A function that calls the sampler's code under the epoch's seed, alike on all ranks."""
        shift = 0 if self._native_seed is None else seed - self._native_seed
        return partial(EpochScope(epoch, shift, self._ranks).call, sampler_streams(seed, epoch))

    def count(self, seed: int, epoch: int) -> int:
        """Its length. Some samplers draw their batches to count them, and keep what they drew."""
        length: int = self.caller(seed, epoch)(len, self.top)
        return length

    def ends(self, seed: int, epoch: int) -> bool:
        """Whether an epoch can be run to its end."""
        try:
            return self.count(seed, epoch) < _ENDLESS
        except (NotImplementedError, OverflowError, TypeError):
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

    def copy(self) -> "ForeignSampler":
        """A copy to experiment on. It shares the dataset."""
        shared = {
            id(value): value
            for sampler in self.chain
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
        return ForeignSampler(top, self.batched, self._ranks)


def _has_generator(sampler: Any) -> bool:
    generator = getattr(sampler, "generator", None)
    known = isinstance(sampler, _TORCH_TYPES) or type(sampler).__module__.startswith("torchdata.")
    own = isinstance(generator, torch.Generator) and generator is not torch.default_generator
    return known and own
