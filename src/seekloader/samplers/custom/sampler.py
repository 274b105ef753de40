"""A custom sampler: calling its code, and reaching what it remembers between epochs."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sized
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils import data

from seekloader.objects.copies import (
    Attribute,
    SharedTables,
    Snapshot,
    copy_sampler,
    is_only_referred_to,
)
from seekloader.objects.plain import from_plain, has_state, to_plain
from seekloader.objects.walk import attributes_of, search
from seekloader.ranks.binding import Binding
from seekloader.samplers.custom.chain import chain_of
from seekloader.samplers.custom.numbering import Numbering, tell_epoch
from seekloader.samplers.custom.owned import OwnedGenerators
from seekloader.samplers.custom.relay import has_set_epoch
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.scope import EpochScope
from seekloader.seeding.rng import PrivateStreams, Seeder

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


class Caller:
    """Calls a sampler's code under an epoch's seed, alike on all ranks."""

    def __init__(self, sampler: "CustomSampler", scope: EpochScope, seeder: Seeder) -> None:
        self._sampler, self._scope, self._streams = sampler, scope, PrivateStreams(seeder)
        self._calls = 0

    @property
    def has_drawn(self) -> bool:
        """Whether the seed has had a say."""
        return self._scope.has_shuffled or self._streams.used

    def __call__(self, *arguments: Any) -> Any:
        sampler, early = self._sampler, self._calls < _CALLS_TO_FIRST_INDEX
        self._calls += 1
        inner = (self._scope.call, self._streams, sampler.owned.watch)
        result = sampler.numbering.apart(sampler.shared.call, early, *inner, *arguments)
        if early and not sampler.draws:
            sampler.draws = self.has_drawn
        return result


class CustomSampler:
    """A native sampler inside splits the data over `ranks`. None if the loader splits instead."""

    draws = False
    """Whether it has been seen to draw from the global generators, or to run a native shuffle."""

    def __init__(self, top: Any, batched: bool, ranks: Binding | None) -> None:
        self.top, self.name, self.chain = top, type(top).__name__, chain_of(top)
        self.batched, self._ranks = batched, ranks
        natives = [s for s in self.chain if isinstance(s, NativeSampler)]
        others = [s for s in self.chain if not isinstance(s, NativeSampler)]
        self.has_natives = bool(natives)
        self._native_seed = (natives[0]._tracker.binding.fixed_seed or 0) if natives else None
        self.trusted = all(type(sampler) in _TORCH_TYPES for sampler in self.chain)
        """Whether it is known to depend on nothing but its generators and the epoch."""
        self.stateful = next((sampler for sampler in others if has_state(sampler)), None)
        for native in natives:  # A wrapper's state may well include the native's.
            native._replayed = self.stateful is None
        self.generators = [sampler.generator for sampler in others if _has_generator(sampler)]
        """The `generator` arguments of torch's and torchdata's samplers."""
        self.is_expected_ahead = False
        """The loader that ours replaces reads it one step ahead too."""
        self.is_table = type(top) in (list, tuple, range, np.ndarray, torch.Tensor)
        self.may_carry = not (self.trusted or self.is_table) and self.stateful is None
        """Whether it may take something from one epoch to the next that no state shows."""
        self.owned = OwnedGenerators(top, self.generators, not (self.trusted or self.is_table))
        self.shared = SharedTables()
        """What a copy has in common with its original."""
        self.numbering = Numbering(self.chain, self._epoch_attributes)
        if self.stateful is None:
            self.numbering.hold()
        self._stores: dict[int, Collection[str]] = {}

    @property
    def is_one_shot(self) -> bool:
        """Whether it is an iterator that may be unable to give again what it has given."""
        restarts = self.stateful is not None or has_set_epoch(self.top)
        draws_anew = self.draws and hasattr(self.top, "__dict__")
        return isinstance(self.top, Iterator) and not (restarts or draws_anew)

    def may_share_a_stream(self) -> bool:
        """Whether running a copy might take items away from the sampler itself."""
        parts = [part for _, part in search(self.top, is_only_referred_to)]
        for each in self.chain:
            parts += getattr(getattr(type(each), "__iter__", None), "__globals__", {}).values()
        kinds = set(map(type, parts))
        return any(issubclass(k, Iterator | deque) or hasattr(k, "get_nowait") for k in kinds)

    def caller(self, seed: int, epoch: int) -> Caller:
        shift = 0 if self._native_seed is None else seed - self._native_seed
        scope = EpochScope(epoch, seed, shift, self._ranks)
        return Caller(self, scope, Seeder(seed, epoch, "sampler"))

    def count(self, seed: int, epoch: int) -> int:
        """Its length. Some samplers draw their batches to count them; those draws are undone."""
        return int(self.numbering.apart(self._count, seed, epoch))

    def draws_to_count(self, epoch: int) -> bool:
        """Whether the loader's seed has a say in its length, or in what it keeps from counting."""
        if self.trusted or self.is_table or not isinstance(self.top, Sized):
            return False
        before, undo_draws, caller = (
            Snapshot(self.chain),
            self.owned.undoer(),
            self.caller(0, epoch),
        )
        caller(len, self.top)
        undo_draws()
        self.put_back(before, before.changed())
        return caller.has_drawn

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
        return [_settings_of(each) for each in self.chain if not isinstance(each, NativeSampler)]

    def get_state(self) -> Any:
        if self.stateful is None:
            return None
        with self.owned.apart():
            state = self.stateful.state_dict()
            try:
                return to_plain(state)
            except TypeError:
                if not (kept := _own_objects(self.stateful, state)):
                    raise
            return to_plain({key: value for key, value in state.items() if key not in kept})

    def set_state(self, state: Any) -> None:
        if self.stateful is None or state is None:
            return
        with self.owned.apart():
            given, attributes = from_plain(state), getattr(self.stateful, "__dict__", None)
            if isinstance(given, dict) and attributes is not None:
                with suppress(Exception):  # It may have no state before it has been given one.
                    given = _own_objects(self.stateful, self.stateful.state_dict()) | given
            self.numbering.apart(self._load, given, attributes)

    def _load(self, state: Any, attributes: Any) -> None:
        stateful: Any = self.stateful
        stateful.load_state_dict(state)
        if attributes is not None and (now := vars(stateful)) is not attributes:
            attributes.update(now)  # It has replaced them, and with them the relay.
            object.__setattr__(stateful, "__dict__", attributes)

    def put_back(self, snapshot: Snapshot, attributes: Collection[Attribute]) -> None:
        if attributes:
            self.numbering.apart(snapshot.put_back, attributes)
            self.owned.find()

    def _epoch_attributes(self, number: int) -> Collection[str]:
        """Where a sampler of the chain that has no `epoch` keeps it, as a copy of it shows."""
        sampler = self.chain[number]
        if number not in self._stores:
            self._stores[number] = ()
            with suppress(Exception):  # It has no copy, or cannot take just any epoch.
                if has_set_epoch(sampler) and not hasattr(sampler, "epoch"):
                    twin = self.copy()
                    held = _numbers_of(own := twin.chain[number]).values()
                    epoch = next(n for n in range(2, _ENDLESS) if n not in held)
                    twin.caller(0, epoch)(tell_epoch, [own], epoch)
                    self._stores[number] = [k for k, n in _numbers_of(own).items() if n == epoch]
        return self._stores[number]

    def get_generators(self) -> Any:
        return to_plain([generator.get_state() for generator in self.generators])

    def set_generators(self, states: Any) -> None:
        for generator, state in zip(self.generators, from_plain(states), strict=True):
            generator.set_state(state)

    def copy(self, tables: Any = None) -> "CustomSampler":
        """A copy to experiment on. It shares the dataset's rows. Raises `CannotCopy`."""
        if self.is_table:
            return self
        chain = chain_of(self.top if tables is None else tables)
        try:
            top, shared = copy_sampler(chain, only_reads=self.trusted)
            twin = CustomSampler(top, self.batched, self._ranks)
        except Exception as error:
            raise CannotCopy(
                f"{self.name} cannot be copied ({error}), so another epoch or step cannot be "
                "looked up without disturbing it. Log loader.last_batch instead."
            ) from error
        twin.owned.part_from(self.owned)
        twin.shared = SharedTables(shared)
        twin._stores, twin.draws = self._stores, self.draws
        twin.numbering.take_over(self.numbering)
        return twin


def _settings_of(sampler: Any) -> dict[str, Any]:
    held = list(getattr(sampler, "__dict__", {}).items())
    marks = {name: (id(v), isinstance(v, torch.Tensor) and _version(v)) for name, v in held}
    return marks | {name: v for name, v in held if type(v) in (bool, int, float, str)}


def _version(tensor: torch.Tensor) -> int:
    """It counts the changes that are made in place."""
    return 0 if tensor.is_inference() else tensor._version


def _numbers_of(sampler: Any) -> dict[str, int]:
    return {name: value for name, value in attributes_of(sampler) if type(value) is int}


def _own_objects(sampler: Any, state: Any) -> dict[str, Any]:
    """Those of its attributes in `state` that a state cannot hold, such as its dataset."""
    found, attributes = {}, getattr(sampler, "__dict__", {})
    for name, value in state.items() if isinstance(state, Mapping) else ():
        try:
            to_plain(value)
        except TypeError:
            if name in attributes and type(attributes[name]) is type(value):
                found[name] = attributes[name]
    return found


def _has_generator(sampler: Any) -> bool:
    generator = getattr(sampler, "generator", None)
    known = isinstance(sampler, _TORCH_TYPES) or type(sampler).__module__.startswith("torchdata.")
    own = isinstance(generator, torch.Generator) and generator is not torch.default_generator
    return known and own
