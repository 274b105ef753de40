"""A foreign sampler: calling its code, and reaching what it remembers between epochs."""

import copy
from collections.abc import Callable, Iterator, Sized
from functools import partial
from itertools import count
from types import GeneratorType
from typing import Any

import numpy as np
import torch
from torch.utils import data

from seekloader.generators import global_generators, parts_of, settings_of
from seekloader.plain import from_plain, has_state, to_plain
from seekloader.samplers.binding import Binding
from seekloader.samplers.detached import SharedTables, detached
from seekloader.samplers.foreign.chain import (
    assignments_of,
    chain_of,
    sampler_streams,
    stop_relaying,
)
from seekloader.samplers.foreign.owned import OwnedGenerators, is_not_the_samplers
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

_CALLS_TO_FIRST_INDEX = 4


class CannotCopy(ValueError):
    """A sampler holds something, such as an open file, that has no copy."""


class ForeignSampler:
    """A native sampler inside splits the data over `ranks`. None if the loader splits instead."""

    draws = False
    """Whether it has been seen to draw from the global generators."""

    def __init__(self, top: Any, batched: bool, ranks: Binding | None) -> None:
        self.top, self.name, self.chain = top, type(top).__name__, chain_of(top)
        self.batched, self._ranks = batched, ranks
        natives = [s for s in self.chain if isinstance(s, NativeSampler)]
        others = [s for s in self.chain if not isinstance(s, NativeSampler)]
        self._native_seed = (natives[0]._tracker.binding.fixed_seed or 0) if natives else None
        self.trusted = all(type(sampler) in _TORCH_TYPES for sampler in self.chain)
        """Whether it is known to depend on nothing but its generators and the epoch."""
        self.stateful = next((sampler for sampler in others if has_state(sampler)), None)
        for native in natives:  # A wrapper's state may well include the native's.
            native._replayed = self.stateful is None
        self.generators = [sampler.generator for sampler in others if _has_generator(sampler)]
        """The `generator` arguments of torch's and torchdata's samplers."""
        self.length_is_wrong = False
        self.is_expected_ahead = False
        """The loader that ours replaces reads it one step ahead too."""
        self.is_table = type(top) in (list, tuple, range, np.ndarray, torch.Tensor)
        self.may_carry = not (self.trusted or self.is_table) and self.stateful is None
        """Whether it may take something from one epoch to the next that no state shows."""
        self.owned = OwnedGenerators(top, self.generators, not (self.trusted or self.is_table))
        self.shared = SharedTables()
        """What a copy has in common with its original."""

    def caller(self, seed: int, epoch: int) -> Callable[..., Any]:
        """A function that calls the sampler's code under the epoch's seed, alike on all ranks."""
        shift = 0 if self._native_seed is None else seed - self._native_seed
        scope = EpochScope(epoch, shift, self._ranks)
        streams, calls = sampler_streams(seed, epoch), count()
        apart = partial(assignments_of(self.chain).apart, self.shared.call)

        def call(*arguments: Any) -> Any:
            early = next(calls) < _CALLS_TO_FIRST_INDEX
            result = apart(early, scope.call, streams, self.owned.watch, *arguments)
            if early and not self.draws:
                self.draws = streams.used
            return result

        return call

    def count(self, seed: int, epoch: int) -> int:
        """Its length. Some samplers draw their batches to count them; those draws are undone."""
        return int(assignments_of(self.chain).apart(self._count, seed, epoch))

    def _count(self, seed: int, epoch: int) -> int:
        if self.is_table or not (self.owned.found() or self.generators):
            return int(self.caller(seed, epoch)(len, self.top))
        undo_draws = self.owned.undoer()
        attributes = [(vars(s), dict(vars(s))) for s in self.chain if hasattr(s, "__dict__")]
        held = [value for _, old in attributes for value in old.values()]
        sizes = [(value, len(value)) for value in held if type(value) in (list, dict)]
        length: int = self.caller(seed, epoch)(len, self.top)
        # What it has added to a cache in place cannot be taken back, so the draw has to stand.
        if all(len(value) == size for value, size in sizes) and undo_draws():
            for now, old in attributes:
                now.update(old)
                for name in now.keys() - old.keys():
                    del now[name]
        return length

    def promise(self, seed: int, epoch: int) -> int | None:
        """Its length, if it has one that an epoch can be run to."""
        try:
            length = self.count(seed, epoch) if isinstance(self.top, Sized) else _ENDLESS
        except (AttributeError, NotImplementedError, OverflowError, TypeError, ValueError):
            return None
        return length if length < _ENDLESS else None

    def settings(self) -> list[dict[str, Any]]:
        """What a loop would assign to steer it."""
        return [*map(settings_of, self.chain)]

    def get_state(self) -> Any:
        if self.stateful is None:
            return None
        with self.owned.apart():
            return to_plain(self.stateful.state_dict())

    def set_state(self, state: Any) -> None:
        if self.stateful is not None and state is not None:
            with self.owned.apart():
                assignments_of(self.chain).apart(self.stateful.load_state_dict, from_plain(state))

    def get_generators(self) -> Any:
        return to_plain([generator.get_state() for generator in self.generators])

    def set_generators(self, states: Any) -> None:
        for generator, state in zip(self.generators, from_plain(states), strict=True):
            generator.set_state(state)

    def tables(self) -> Any:
        """The sampler with its tables as they are now, for `copy` to start from later."""
        copies: dict[int, Any] = {}
        top = detached(self.top, copies, self.chain)
        for sampler in self.chain:
            if id(sampler) in copies and hasattr(sampler, "__dict__"):
                stop_relaying(vars(copies[id(sampler)]))
        return top

    def copy(self, tables: Any = None) -> "ForeignSampler":
        """A copy to experiment on. It shares the dataset's rows. Raises `CannotCopy`."""
        if self.is_table:
            return self
        top, memo = self.top if tables is None else tables, global_generators()
        parts = [part for _, part in parts_of(top, is_not_the_samplers)[1:]]
        spaces = (getattr(sampler, "__dict__", {}) for sampler in chain_of(top))
        named = [own[name] for own in spaces for name in ("dataset", "data_source") if name in own]
        for part in (*named, *filter(is_not_the_samplers, parts)):
            only_read = self.trusted or isinstance(part, data.DataLoader | torch.nn.Module)
            memo[id(part)] = part if only_read else detached(part, memo)
        for part in parts:
            if type(part) is np.memmap:
                memo[id(part)] = part
            elif type(part) is GeneratorType and isinstance(top, Iterator):
                memo[id(part)] = iter(())  # Its running pass. `__iter__` will begin another.
        try:
            twin = ForeignSampler(copy.deepcopy(top, memo), self.batched, self._ranks)
        except Exception as error:
            raise CannotCopy(
                f"{self.name} cannot be copied ({error}), so another epoch or step cannot be "
                "looked up without disturbing it. Log loader.last_batch instead."
            ) from error
        twin.owned.part_from(self.owned)
        twin.shared = SharedTables(part for part in parts if id(part) not in memo)
        return twin


def _has_generator(sampler: Any) -> bool:
    generator = getattr(sampler, "generator", None)
    known = isinstance(sampler, _TORCH_TYPES) or type(sampler).__module__.startswith("torchdata.")
    own = isinstance(generator, torch.Generator) and generator is not torch.default_generator
    return known and own
