"""A custom sampler: calling its code, reaching what it remembers, and copying it."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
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
from seekloader.objects.generators import (
    exchange_states,
    find_generators,
    get_state,
    same_state,
    set_state,
)
from seekloader.objects.plain import from_plain, has_state, to_plain
from seekloader.objects.walk import SCALAR_TYPES, attributes_of, objects_in, search
from seekloader.ranks.binding import Binding
from seekloader.samplers.custom.epochs import SamplerEpochs, tell_epoch
from seekloader.samplers.custom.relay import has_set_epoch
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.scope import EpochScope
from seekloader.seeding.rng import PrivateStreams, Seeder

States = dict[str, Any]
"""Generators' states, by the path from the sampler to each."""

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
_WRAPPED_NAMES = ("sampler", "_sampler", "batch_sampler", "base_sampler")
_RANK_NAMES = (
    *("rank", "global_rank", "dp_rank", "data_parallel_rank", "process_index", "shard_id"),
    *("world_size", "num_replicas", "dp_size", "data_parallel_size", "num_processes", "num_shards"),
)


def chain_of(sampler: Any) -> list[Any]:
    """The sampler and every sampler that it wraps, outermost first."""
    return objects_in(sampler, _wrapped)


def _wrapped(outer: Any) -> Iterator[tuple[str, Any]]:
    attributes = {} if isinstance(outer, NativeSampler) else getattr(outer, "__dict__", {})
    for name, value in attributes.items():
        held = value.values() if isinstance(value, dict) else value
        is_container = isinstance(value, list | tuple | dict)
        are_several = is_container and isinstance(next(iter(held), None), data.Sampler)
        for inner in held if are_several else [value]:
            if isinstance(inner, Iterable) and not isinstance(inner, data.Dataset):
                is_named = isinstance(inner, data.Sampler) or name in _WRAPPED_NAMES
                if is_named or hasattr(inner, "set_epoch"):
                    yield name, inner


def rank_attribute(sampler: Any) -> str | None:
    """The name of an attribute that suggests the sampler splits the data itself."""
    names = (prefix + name for name in _RANK_NAMES for prefix in ("", "_"))
    return next((name for name in names if isinstance(getattr(sampler, name, None), int)), None)


class OwnedGenerators:
    """The random generators that a sampler owns, wherever it keeps them.

    Only those that it has been seen to draw from are saved, or ever set. A sampler may hold on to
    a whole training script, whose generators are none of our business.
    """

    def __init__(self, sampler: Any, others: list[Any], searched: bool) -> None:
        """`others` are saved elsewhere. Unless it is to be `searched`, it has none but those."""
        self._sampler, self._others, self._searched = sampler, others, searched
        self._found: dict[str, Any] | None = None
        self._shared: list[tuple[Any, Any]] = []  # with an original, each with this copy's state
        self.drawn: frozenset[str] = frozenset()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a module's generator would be of no use."""
        return {**self.__dict__, "_found": None}

    def find(self) -> dict[str, Any]:
        """Search again, since samplers replace their generators. That can take a millisecond."""
        found = find_generators(self._sampler, _is_skipped) if self._searched else {}
        self._found = {path: each for path, each in found.items() if each not in self._others}
        return self._found

    def found(self) -> dict[str, Any]:
        return self.find() if self._found is None else self._found

    def get(self, undrawn_too: bool = False) -> States:
        found = self.found().items()
        with self.isolated():
            return {path: get_state(g) for path, g in found if undrawn_too or path in self.drawn}

    def only_drawn(self, states: States | None) -> States:
        return {path: state for path, state in (states or {}).items() if path in self.drawn}

    def set(self, states: States | None) -> None:
        with self.isolated():
            for path, state in self.only_drawn(states).items():
                if path in self.found():
                    set_state(self.found()[path], state)

    def watch(self, code: Callable[..., Any], *args: Any) -> Any:
        """Run the sampler's code, and note what it draws from."""
        if not (found := self.found()):
            return code(*args)
        with self.isolated():
            before = [(p, g, get_state(g)) for p, g in found.items() if p not in self.drawn]
            try:
                return code(*args)
            finally:
                self.drawn |= {p for p, g, state in before if not same_state(state, get_state(g))}

    def undoer(self) -> Callable[[], bool]:
        """What undoes all draws from now on, also from `others`, and says if there were any."""
        with self.isolated():
            before = [(each, get_state(each)) for each in (*self.found().values(), *self._others)]

        def undo() -> bool:
            with self.isolated():
                pairs = zip(before, exchange_states(before), strict=True)
                return not all(same_state(old, new) for (_, old), (_, new) in pairs)

        return undo

    def part_from(self, original: "OwnedGenerators", generators: list[Any]) -> None:
        """For a copy, which shares those of the original's `generators` that lie in its code."""
        self._found, self.drawn = None if generators else {}, original.drawn
        theirs = set(map(id, generators))
        with original.isolated():
            self._shared = [(g, get_state(g)) for g in self.found().values() if id(g) in theirs]

    def isolated(self) -> AbstractContextManager[None]:
        """A context in which shared generators have this copy's states, not the original's."""
        return self._exchanged() if self._shared else nullcontext()

    @contextmanager
    def _exchanged(self) -> Iterator[None]:
        own, self._shared = self._shared, []
        theirs = exchange_states(own)
        try:
            yield
        finally:
            self._shared = exchange_states(theirs)


class CannotCopy(ValueError):
    """A sampler holds something, such as an open file, that has no copy."""


class SeededCaller:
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
        result = sampler.epochs.run_own(sampler.shared.call, early, *inner, *arguments)
        if early and not sampler.draws:
            sampler.draws = self.has_drawn
        return result


class CustomSampler:
    """The sampler `top` and those that it wraps.

    A native sampler inside splits the data over `ranks`, which is None if the loader splits it.
    """

    draws = False
    """Whether it has been seen to draw from the global generators, or to run a native shuffle."""
    yielded = 0
    """How many times it has yielded, in all passes."""

    def __init__(self, top: Any, batched: bool, ranks: Binding | None) -> None:
        self.top, self.name, self.chain = top, type(top).__name__, chain_of(top)
        self.batched, self._ranks = batched, ranks
        natives = [s for s in self.chain if isinstance(s, NativeSampler)]
        others = [s for s in self.chain if not isinstance(s, NativeSampler)]
        self.has_natives = bool(natives)
        self._native_seed = (natives[0]._traversal.binding.fixed_seed or 0) if natives else None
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
        self.epochs = SamplerEpochs(self.chain, self._epoch_attributes)
        if self.stateful is None:
            self.epochs.hold()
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

    def caller(self, seed: int, epoch: int) -> SeededCaller:
        shift = 0 if self._native_seed is None else seed - self._native_seed
        scope = EpochScope(epoch, seed, shift, self._ranks)
        return SeededCaller(self, scope, Seeder(seed, epoch, "sampler"))

    def count(self, seed: int, epoch: int) -> int:
        """Its length. Some samplers draw their batches to count them; those draws are undone."""
        return int(self.epochs.run_own(self._count, seed, epoch))

    def draws_to_count(self, epoch: int) -> bool:
        """Whether the loader's seed has a say in its length, or in what it keeps from counting."""
        if self.trusted or self.is_table or not isinstance(self.top, Sized):
            return False
        before, undo_draws = Snapshot(self.chain), self.owned.undoer()
        caller = self.caller(0, epoch)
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

    def finite_length(self, seed: int, epoch: int) -> int | None:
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
        with self.owned.isolated():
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
        with self.owned.isolated():
            given, attributes = from_plain(state), getattr(self.stateful, "__dict__", None)
            if isinstance(given, dict) and attributes is not None:
                with suppress(Exception):  # It may have no state before it has been given one.
                    given = _own_objects(self.stateful, self.stateful.state_dict()) | given
            self.epochs.run_own(self._load, given, attributes)

    def _load(self, state: Any, attributes: Any) -> None:
        stateful: Any = self.stateful
        stateful.load_state_dict(state)
        if attributes is not None and (now := vars(stateful)) is not attributes:
            attributes.update(now)  # It has replaced them, and with them the relay.
            object.__setattr__(stateful, "__dict__", attributes)

    def put_back(self, snapshot: Snapshot, attributes: Collection[Attribute]) -> None:
        if attributes:
            self.epochs.run_own(snapshot.put_back, attributes)
            self.owned.find()

    def _epoch_attributes(self, number: int) -> Collection[str]:
        """Where a sampler of the chain that has no `epoch` keeps it, as a copy of it shows."""
        sampler = self.chain[number]
        if number not in self._stores:
            self._stores[number] = ()
            with suppress(Exception):  # It has no copy, or cannot take just any epoch.
                if has_set_epoch(sampler) and not hasattr(sampler, "epoch"):
                    copied = self.copy()
                    held = _numbers_of(own := copied.chain[number]).values()
                    epoch = next(n for n in range(2, _ENDLESS) if n not in held)
                    copied.caller(0, epoch)(tell_epoch, [own], epoch)
                    self._stores[number] = [k for k, n in _numbers_of(own).items() if n == epoch]
        return self._stores[number]

    def tell_without_drawing(self, seed: int, epoch: int) -> None:
        """Call `set_epoch` ahead of a pass, which will call it again."""
        if self.owned.found():
            self.owned.find()  # Its last pass may have replaced them.
        undo_draws = self.owned.undoer()
        self.caller(seed, epoch)(tell_epoch, self.chain, epoch)
        undo_draws()

    def get_generators(self) -> Any:
        return to_plain([generator.get_state() for generator in self.generators])

    def set_generators(self, states: Any) -> None:
        for generator, state in zip(self.generators, from_plain(states), strict=True):
            generator.set_state(state)

    def copy(self, snapshot: Snapshot | None = None) -> "CustomSampler":
        """A copy to experiment on, of the sampler or of its `snapshot`. Raises `CannotCopy`."""
        if self.is_table:
            return self
        chain = chain_of(self.top if snapshot is None else snapshot.top)
        try:
            made = copy_sampler(chain, only_reads=self.trusted)
            copied = CustomSampler(made.sampler, self.batched, self._ranks)
        except Exception as error:
            raise CannotCopy(
                f"{self.name} cannot be copied ({error}), so another epoch or step cannot be "
                "looked up without disturbing it. Log loader.last_batch instead."
            ) from error
        copied.owned.part_from(self.owned, made.generators)
        copied.shared = made.shared_tables
        copied._stores, copied.draws = self._stores, self.draws
        copied.epochs.take_over(self.epochs)
        return copied


def _settings_of(sampler: Any) -> dict[str, Any]:
    def mark(value: Any) -> Any:
        is_counted = isinstance(value, torch.Tensor) and not value.is_inference()
        return id(value), is_counted and value._version  # That counts the changes in place.

    held = list(getattr(sampler, "__dict__", {}).items())
    return {name: it if type(it) in SCALAR_TYPES else mark(it) for name, it in held}


def _is_skipped(part: Any) -> bool:
    return is_only_referred_to(part) or str(type(part).__module__).startswith("seekloader.")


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
