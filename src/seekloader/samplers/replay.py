"""Other people's samplers as a source: run under the epoch's seed, and run again to resume."""

import copy
import warnings
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils import data

from seekloader.core.dealing import Layout, Step, count_steps
from seekloader.core.errors import MAX_COUNT, StateError
from seekloader.core.history import Place
from seekloader.core.state import Identity, State, damaged
from seekloader.plain import from_plain, to_plain
from seekloader.rng import Borrowed, PrivateStreams, Seeder
from seekloader.samplers.chain import chain_of, tell_epoch
from seekloader.samplers.native import LOAN, Loan, NativeSampler
from seekloader.samplers.replayed_epoch import Mark, ReplayedEpoch
from seekloader.samplers.source import Source

_TORCH_TYPES = (
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler),
    *(data.WeightedRandomSampler, data.BatchSampler, data.DistributedSampler),
)
_KEPT_EPOCHS = 64
_PROBE = 4096
_REPEATABLE = (
    "Make it depend only on set_epoch() and the global random generators, or give it state_dict() "
    "and load_state_dict()."
)


class _Sampler:
    """A foreign sampler, with access to whatever it remembers from one epoch to the next."""

    def __init__(self, top: Any) -> None:
        self.top, self.chain = top, chain_of(top)
        foreign = [s for s in self.chain if not isinstance(s, NativeSampler)]
        self.stateful = next((s for s in foreign if _has_state(s)), None)
        self.generators = [
            s.generator
            for s in foreign
            if isinstance(getattr(s, "generator", None), torch.Generator)
            and s.generator is not torch.default_generator
            and (isinstance(s, _TORCH_TYPES) or type(s).__module__.startswith("torchdata."))
        ]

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


class _Saved(NamedTuple):
    """What a state holds of a foreign sampler."""

    epoch: int  # the epoch of `through`, which is an earlier one at position 0
    through: Mark | None  # a replay must arrive here
    generators: Any  # as of the start of the cursor's epoch
    start: Any  # the sampler's own state, likewise
    base: Mark | None  # where `own` was taken
    own: Any


class _Live(NamedTuple):
    seed: int
    epoch: int
    view: ReplayedEpoch
    start: Any


class ReplaySource(Source):
    """`whole` says that the loader splits the output, so that a native sampler inside must not."""

    pure = False

    def __init__(self, sampler: Any, rows: int, batched: bool, unit: str, whole: bool) -> None:
        self._sampler, self._rows, self.batched = _Sampler(sampler), rows, batched
        self._unit, self._whole = unit, whole
        self._name = type(sampler).__name__
        natives = [s for s in self._sampler.chain if isinstance(s, NativeSampler)]
        self._native_seed = natives[0].seed if natives else None
        self._trusted = all(type(s) in _TORCH_TYPES for s in self._sampler.chain)
        by_state = "sampler-state" if self._sampler.stateful is sampler else "replay"
        self.resume = "exact" if self._trusted else by_state
        self._live: _Live | None = None
        self._stale = False
        self._saved: tuple[Place, _Saved] | None = None
        self._marks: dict[int, Mark] = {}  # how far each epoch was handed over
        self._handed = 0
        self._starts: dict[int, Any] = {}  # the generators at each epoch's start

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_live": None}

    def identity(self) -> Identity:
        return Identity("replay", self._rows, {"sampler": self._name, "unit": self._unit})

    def length(self) -> int | None:
        top = self._sampler.top
        return len(top) if self._trusted and not self.batched else None

    def count(self, seed: int, epoch: int, position: int, layout: Layout, rank: int) -> int:
        if not isinstance(self._sampler.top, Sized):
            raise TypeError(f"The loader has no length, because {self._name} has no __len__.")
        if self.batched and position:
            position = self.open(seed, epoch, position).mark(position).batches
        with self._scope(seed, epoch, Borrowed()):
            return count_steps(max(len(self._sampler.top) - position, 0), layout, rank)

    def open(self, seed: int, epoch: int, position: int) -> ReplayedEpoch:
        live = self._live
        usable = live and live[:2] == (seed, epoch) and not (self._stale or live.view.failed)
        if live is None or not usable or position < live.view.base.position:
            live = self._live = self._start(seed, epoch, position)
            self._stale, self._saved, self._handed = False, None, position
        if live.view.pulled < position:
            live.view.run_to(position)
        return live.view

    def handed(self, step: Step) -> None:
        assert self._live is not None
        self._live.view.release(step.start)  # The step itself is kept, in case it was a peek.
        self._handed = step.stop

    def forget(self, sought: bool) -> None:
        self._stale = True
        if sought:
            self._saved = None

    def look(self, seed: int, epoch: int) -> ReplayedEpoch:
        sampler = self._copy()
        self._wind(sampler, seed, epoch)
        live = self._live
        if live is not None and live.epoch == epoch:
            sampler.set_state(live.start)
        elif self._saved is not None and self._saved[0].epoch == epoch:
            sampler.set_state(self._saved[1].start)
        generators, start = sampler.get_generators(), sampler.get_state()
        view = self._run(sampler, seed, epoch)
        if not self._trusted:
            # Either it must give what it is known to have given, or the same twice running.
            mark = self._known_mark(epoch)
            if mark is None:
                mark = view.mark(view.reach(_PROBE))
                sampler.set_generators(generators)
                sampler.set_state(start)
                view = self._run(sampler, seed, epoch)
            if view.reach(mark.position) < mark.position or not _same(view, mark):
                raise ValueError(
                    f"{self._name} gives another order when epoch {epoch} is run again, so its "
                    f"steps cannot be looked up. {_REPEATABLE} Or log loader.last_batch."
                )
        return view

    def save(self, place: Place) -> Any:
        saved = self._describe(place)
        return {name: value for name, value in saved._asdict().items() if value is not None}

    def restore(self, state: State, saved: Any, own: bool) -> None:
        found, sampler = _read(saved), self._sampler
        if len(found.generators) != len(sampler.generators):
            raise StateError(
                f"The saved {self._name} had {len(found.generators)} generator(s) of its own, and "
                f"this one has {len(sampler.generators)}. Build it as in the saved run."
            )
        if not own:
            if sampler.stateful is not None or sampler.generators:
                raise StateError(
                    f"This state comes from another rank or world size, and {self._name} splits "
                    "the data itself and has a state of its own, which may differ by rank. Save "
                    "and load each rank's own state, or let the loader split the data."
                )
            found = found._replace(through=None)  # The rank that saved it does the checking.
        try:
            for generator_state in from_plain(found.generators):
                torch.Generator().set_state(generator_state)
        except (TypeError, RuntimeError) as error:
            raise damaged("the sampler's generator cannot be read") from error
        before = sampler.get_state()
        try:
            sampler.set_state(found.start if found.own is None else found.own)
        except Exception as error:
            sampler.set_state(before)
            raise StateError(f"{self._name} refused its saved state: {error!r}") from error
        if not self._starts and state.place.epoch:
            self._starts[0] = sampler.get_generators()
        self._starts[state.place.epoch] = found.generators
        self._saved, self._live, self._marks = (state.place, found), None, {}

    def _describe(self, place: Place) -> _Saved:
        sampler, live = self._sampler, self._live
        if self._saved is not None and self._saved[0].epoch == place.epoch:
            return self._saved[1]
        generators = self._generators_at(place.epoch)
        if live is None or live.epoch != place.epoch or not place.position or self._stale:
            midway = live is not None and not live.view.exhausted
            start = live.start if live is not None and midway else sampler.get_state()
            through = None if self._trusted or start else self._known_mark(place.epoch - 1)
            return _Saved(max(place.epoch - 1, 0), through, generators, start, None, None)
        view = live.view
        snapshot = view.snapshot(place.position)
        if snapshot is None:
            through = view.mark(min(place.position, view.pulled))
            return _Saved(place.epoch, through, generators, live.start, None, None)
        base, through = view.mark(snapshot.start), view.mark(snapshot.stop)
        return _Saved(place.epoch, through, generators, live.start, base, snapshot.state)

    def _start(self, seed: int, epoch: int, position: int) -> _Live:
        sampler, old = self._sampler, self._live
        if old is not None:
            if (mark := self._known_mark(old.epoch)) is not None:
                _remember(self._marks, old.epoch, mark)
            # A sampler with a state goes on from where it was, unless it is rewound or run out.
            if sampler.stateful is not None and not old.view.exhausted:
                if old.epoch == epoch:
                    sampler.set_state(old.start)
                elif isinstance(sampler.top, Sized):
                    old.view.run_to(MAX_COUNT)
        saved = None
        if self._saved is not None and self._saved[0].epoch == epoch:
            saved = self._saved[1]
        if saved is not None and saved.through is not None and saved.epoch != epoch:
            self._check_earlier_epoch(seed, saved.epoch, saved.through)
            saved = saved._replace(through=None)
        sampler.set_generators(self._generators_at(epoch, seed))
        _remember(self._starts, epoch, sampler.get_generators())
        if saved is not None and saved.through is not None:
            return _Live(seed, epoch, self._resume(seed, epoch, position, saved), saved.start)
        start = sampler.get_state()
        view = self._run(sampler, seed, epoch)
        if saved is not None and start is not None and not view.reach(1):
            view = self._run(sampler, seed, epoch)  # Its state said "at the end of an epoch".
        return _Live(seed, epoch, view, start)

    def _resume(self, seed: int, epoch: int, position: int, saved: _Saved) -> ReplayedEpoch:
        sampler, through = self._sampler, saved.through
        assert through is not None
        keep_from = min(position, through.position)
        if saved.base is not None and saved.base.position <= position:
            view = self._run(sampler, seed, epoch, saved.own, saved.base)
            if view.run_to(through.position, keep_from) == through.position and _same(
                view, through
            ):
                return view
            # Its state does not hold the position, or not exactly. A replay still may.
            sampler.set_generators(saved.generators)
        for _ in range(2):  # The first run is empty if `start` says "at the end of an epoch".
            view = self._run(sampler, seed, epoch, saved.start if _ == 0 else None)
            if view.run_to(through.position, keep_from):
                break
        if view.pulled >= through.position and _same(view, through):
            return view
        raise StateError(
            f"{self._name} does not give the indices that it gave in epoch {epoch} of the saved "
            "run (the checksum of the replay differs), so going on would repeat some samples and "
            f"lose others. Build it as it was then. {_REPEATABLE} To start the epoch over, call "
            f"loader.seek({epoch})."
        )

    def _check_earlier_epoch(self, seed: int, epoch: int, through: Mark) -> None:
        view = self._run(self._sampler, seed, epoch)
        if view.run_to(through.position) < through.position or not _same(view, through):
            warnings.warn(
                f"{self._name} does not repeat epoch {epoch} of the saved run. No sample is lost, "
                "but later epochs may come in another order than in an unbroken run. "
                + _REPEATABLE,
                stacklevel=2,
            )
        elif isinstance(self._sampler.top, Sized):
            view.run_to(MAX_COUNT)

    def _known_mark(self, epoch: int) -> Mark | None:
        live, saved = self._live, self._saved
        if live is not None and live.epoch == epoch and self._handed:
            view = live.view
            return view.mark(max(min(self._handed, view.pulled), view.base.position))
        if saved is not None and saved[1].epoch == epoch:
            return saved[1].through
        return self._marks.get(epoch)

    def _generators_at(self, epoch: int, seed: int = 0) -> Any:
        """The states that the sampler's generators have, or will have, at an epoch's start."""
        if epoch in self._starts:
            return self._starts[epoch]
        next_in_line = self._live.epoch + 1 if self._live else 0
        if not self._sampler.generators or epoch == next_in_line:
            return self._sampler.get_generators()
        sampler = self._copy()
        self._wind(sampler, seed, epoch)
        return sampler.get_generators()

    def _wind(self, sampler: _Sampler, seed: int, epoch: int) -> None:
        """Bring a copy's generators to an epoch's start, from the nearest start that is known."""
        if not sampler.generators:
            return
        known = max((number for number in self._starts if number <= epoch), default=None)
        if known is not None:
            sampler.set_generators(self._starts[known])
        for number in range(known or 0, epoch):
            self._run(sampler, seed, number).run_to(MAX_COUNT)

    def _run(
        self, sampler: _Sampler, seed: int, epoch: int, state: Any = None, base: Mark | None = None
    ) -> ReplayedEpoch:
        streams = PrivateStreams(Seeder(seed, epoch, "sampler"))
        with self._scope(seed, epoch, streams):
            tell_epoch(sampler.chain, epoch)
            sampler.set_state(state)  # after set_epoch, which may reset its position
        return ReplayedEpoch(
            sampler.top,
            self.batched,
            lambda: self._scope(seed, epoch, streams),
            sampler.get_state if sampler.stateful is sampler.top else None,
            base,
        )

    @contextmanager
    def _scope(self, seed: int, epoch: int, streams: Borrowed) -> Iterator[None]:
        shift = 0 if self._native_seed is None else seed - self._native_seed
        token = LOAN.set(Loan(epoch, shift, self._whole))
        try:
            with streams:
                yield
        finally:
            LOAN.reset(token)

    def _copy(self) -> _Sampler:
        shared = {
            id(value): value
            for sampler in self._sampler.chain
            for name, value in getattr(sampler, "__dict__", {}).items()
            if isinstance(value, data.Dataset) or name in ("dataset", "data_source")
        }
        shared[id(torch.default_generator)] = torch.default_generator
        try:
            return _Sampler(copy.deepcopy(self._sampler.top, shared))
        except TypeError as error:
            raise ValueError(
                f"{self._name} cannot be copied ({error}), so another epoch or step cannot be "
                "looked up without disturbing it. Log loader.last_batch instead."
            ) from error


def _has_state(sampler: Any) -> bool:
    return all(callable(getattr(sampler, name, None)) for name in ("state_dict", "load_state_dict"))


def _same(view: ReplayedEpoch, mark: Mark) -> bool:
    return view.mark(mark.position).checksum == mark.checksum


def _remember(by_epoch: dict[int, Any], epoch: int, value: Any) -> None:
    by_epoch[epoch] = value
    if len(by_epoch) > _KEPT_EPOCHS:
        del by_epoch[sorted(by_epoch)[1]]  # The first is kept, to wind forward from.


def _read(saved: Any) -> _Saved:
    try:
        through, base = (Mark(*saved[n]) if n in saved else None for n in ("through", "base"))
        numbers = (saved["epoch"], *(through or ()), *(base or ()))
        if not all(type(number) is int and 0 <= number <= MAX_COUNT for number in numbers):
            raise TypeError
        generators = list(saved["generators"])
    except (KeyError, TypeError) as error:
        raise damaged("its record of the sampler cannot be read") from error
    return _Saved(saved["epoch"], through, generators, saved.get("start"), base, saved.get("own"))
