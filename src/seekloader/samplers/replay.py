"""Other people's samplers as a source: run under the epoch's seed, and run again to resume."""

import warnings
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

import torch

from seekloader.core.dealing import Layout, Step, count_steps
from seekloader.core.errors import MAX_COUNT, StateError
from seekloader.core.history import Place
from seekloader.core.state import START_OVER, Identity, State, damaged
from seekloader.plain import from_plain
from seekloader.samplers.binding import Binding
from seekloader.samplers.foreign import ForeignSampler
from seekloader.samplers.replayed_epoch import Mark, ReplayedEpoch
from seekloader.samplers.source import Source

_KEPT_EPOCHS = 64
_PROBE = 4096
_REPEATABLE = (
    "Make it depend only on set_epoch() and the global random generators, or give it state_dict() "
    "and load_state_dict()."
)


class _Saved(NamedTuple):
    """What a state holds of a foreign sampler."""

    epoch: int  # the epoch of `through`, which is an earlier one at position 0
    through: Mark | None  # a replay must arrive here
    generators: Any  # as of the start of the cursor's epoch
    start: Any  # the sampler's own state, likewise
    base: Mark | None  # where `own` was taken
    own: Any
    length: int | None = None


class _Live(NamedTuple):
    seed: int
    epoch: int
    view: ReplayedEpoch
    start: Any


class ReplaySource(Source):
    """`unit` is what a position counts, and `ranks` is as for `ForeignSampler`."""

    pure = False

    def __init__(
        self, sampler: Any, rows: int, batched: bool, unit: str, ranks: Binding | None
    ) -> None:
        self._sampler = ForeignSampler(sampler, batched, ranks)
        self._rows, self.batched, self._unit = rows, batched, unit
        self._name, self._trusted = self._sampler.name, self._sampler.trusted
        by_state = "sampler-state" if self._sampler.stateful is sampler else "replay"
        self.resume = "exact" if self._trusted else by_state
        self._looked: _Live | None = None
        self._live: _Live | None = None
        self._stale = False
        self._saved: tuple[Place, _Saved] | None = None
        self._restored: tuple[int, int, Any] | None = None
        """While the sampler stands inside a restored epoch: the seed, epoch and first state."""
        self._marks: dict[int, Mark] = {}  # how far each epoch was handed over
        self._handed, self._finished = 0, False
        self._starts: dict[int, Any] = {}  # the generators at each epoch's start

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_looked": None}

    def identity(self) -> Identity:
        return Identity("replay", self._rows, {"sampler": self._name, "unit": self._unit})

    def length(self) -> int | None:
        top = self._sampler.top
        return len(top) if self._trusted and self._unit == "sample" and not self.batched else None

    def count(self, seed: int, epoch: int, position: int, layout: Layout, rank: int) -> int:
        if not isinstance(self._sampler.top, Sized):
            raise TypeError(f"The loader has no length, because {self._name} has no __len__.")
        if self.batched and position:
            position = self.open(seed, epoch, position).mark(position).batches
        return count_steps(max(self._sampler.count(seed, epoch) - position, 0), layout, rank)

    def open(self, seed: int, epoch: int, position: int) -> ReplayedEpoch:
        live = self._live
        usable = live and live[:2] == (seed, epoch) and not (self._stale or live.view.failed)
        if live is None or not usable or position < live.view.base.position:
            live = self._live = self._start(seed, epoch, position)
            self._stale, self._saved, self._restored = False, None, None
            self._handed, self._finished = position, False
        if live.view.pulled < position:
            live.view.run_to(position)
        return live.view

    def handed(self, step: Step) -> None:
        assert self._live is not None
        self._live.view.release(step.start)  # The step itself is kept, in case it was a peek.
        self._handed, self._finished = step.stop, step.last

    def forget(self, sought: bool) -> None:
        # What has been read of an iterator, as by verify(), cannot be read from it again.
        unread = isinstance(self._sampler.top, Iterator) and not self._handed
        self._stale, self._looked = self._stale or not unread, None
        if sought:
            self._saved = None

    def look(self, seed: int, epoch: int) -> ReplayedEpoch:
        if self._looked is None or self._looked[:2] != (seed, epoch):
            self._looked = _Live(seed, epoch, self._run_copy(seed, epoch), None)
        return self._looked.view

    def _run_copy(self, seed: int, epoch: int) -> ReplayedEpoch:
        sampler, live = self._sampler.copy(), self._live
        sampler.set_generators(self._generators_at(epoch, seed))
        if live is not None and live.epoch == epoch:
            sampler.set_state(live.start)
        elif self._saved is not None and self._saved[0].epoch == epoch:
            sampler.set_state(self._saved[1].start)
        elif self._restored is not None:
            sampler.set_state(self._state_for(epoch))
        generators, start = sampler.get_generators(), sampler.get_state()
        view = sampler.run(seed, epoch)
        if not self._trusted:
            # Either it must give what it is known to have given, or the same twice running.
            mark = self._known_mark(epoch)
            if mark is None:
                mark = view.mark(view.reach(_PROBE))
                sampler.set_generators(generators)
                sampler.set_state(start)
                view = sampler.run(seed, epoch)
            if view.reach(mark.position) < mark.position or not _same(view, mark):
                raise ValueError(
                    f"{self._name} gives another order when epoch {epoch} is run again, so its "
                    f"steps cannot be looked up. {_REPEATABLE} Or log loader.last_batch."
                )
        return view

    def save(self, place: Place) -> Any:
        saved = self._describe(place)._replace(length=self.length())
        return {name: value for name, value in saved._asdict().items() if value is not None}

    def restore(self, state: State, saved: Any, own: bool) -> None:
        found, sampler = _read(saved), self._sampler
        length = self.length()
        if own and None not in (length, found.length) and length != found.length:
            raise StateError(
                f"The saved {self._name} gave {found.length} samples an epoch, and this one gives "
                f"{length}. Build it as in the saved run. {START_OVER}"
            )
        if length is not None and state.place.position > length:
            raise damaged(f"position {state.place.position} is not inside an epoch of {length}")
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
        origin = self._starts.get(0, sampler.get_generators())
        self._starts = {0: origin, state.place.epoch: found.generators}
        midway = state.place.position and found.start is not None
        self._restored = (state.seed, state.place.epoch, found.start) if midway else None
        self._looked = None
        self._saved, self._live, self._marks = (state.place, found), None, {}

    def _describe(self, place: Place) -> _Saved:
        sampler, live = self._sampler, self._live
        if self._saved is not None and self._saved[0].epoch == place.epoch:
            return self._saved[1]
        generators = self._generators_at(place.epoch)
        if live is None or live.epoch != place.epoch or not place.position or self._stale:
            start = self._state_for(place.epoch)
            known = self._trusted or sampler.generators or start is not None
            through = None if known else self._known_mark(place.epoch - 1)
            return _Saved(max(place.epoch - 1, 0), through, generators, start, None, None)
        view = live.view
        snapshot = view.snapshot(place.position)
        if snapshot is None:
            through = view.mark(min(place.position, view.pulled))
            return _Saved(place.epoch, through, generators, live.start, None, None)
        base, through = view.mark(snapshot.start), view.mark(snapshot.stop)
        return _Saved(place.epoch, through, generators, live.start, base, snapshot.state)

    @property
    def _left_midway(self) -> bool:
        """Whether a sampler with a state stands somewhere inside an epoch, or was read past it."""
        if self._live is None or self._sampler.stateful is None:
            return False
        view = self._live.view
        return not view.exhausted or not (self._sampler.ends or self._finished)

    def _state_for(self, epoch: int) -> Any:
        """The sampler's own state to start `epoch` from, however far it has been read ahead."""
        sampler, live = self._sampler, self._live
        if live is not None and live.epoch == epoch:
            return live.start
        if live is None and self._restored is not None:
            if self._restored[1] == epoch:
                return self._restored[2]
            return self._state_after(*self._restored) if sampler.ends else sampler.get_state()
        if live is None or not self._left_midway:
            return sampler.get_state()
        if not sampler.ends:  # It may be endless, so it goes on after the last batch handed over.
            snapshot = live.view.snapshot(self._handed)
            return sampler.get_state() if snapshot is None else snapshot.state
        return self._state_after(live.seed, live.epoch, live.start)

    def _state_after(self, seed: int, epoch: int, start: Any) -> Any:
        twin = self._sampler.copy()
        twin.run(seed, epoch, start).run_to(MAX_COUNT)
        return twin.get_state()

    def _start(self, seed: int, epoch: int, position: int) -> _Live:
        sampler, old, saved = self._sampler, self._live, None
        if old is not None:
            same_pass = old.epoch == epoch and position and not self._stale
            if same_pass and position >= old.view.base.position:
                # A copy of the loader, or a retry after an error, is checked like any resume.
                saved = self._describe(Place(epoch, position))
            if (mark := self._known_mark(old.epoch)) is not None:
                _remember(self._marks, old.epoch, mark)
            if self._left_midway or old.epoch == epoch:
                sampler.set_state(self._state_for(epoch))
        if self._saved is not None and self._saved[0].epoch == epoch:
            saved = self._saved[1]
        elif old is None and self._restored is not None:  # The cursor has left the restored place.
            sampler.set_state(self._state_for(epoch))
        if saved is not None and saved.through is not None and saved.epoch != epoch:
            self._check_earlier_epoch(seed, saved.epoch, saved.through)
            saved = saved._replace(through=None)
        generators = self._generators_at(epoch, seed)
        self._starts.setdefault(0, sampler.get_generators())
        _remember(self._starts, epoch, generators)
        sampler.set_generators(generators)
        if saved is not None and saved.through is not None:
            return _Live(seed, epoch, self._resume(seed, epoch, position, saved), saved.start)
        view = sampler.run(seed, epoch)
        start = sampler.get_state()
        if saved is not None and start is not None and not view.reach(1):
            view = sampler.run(seed, epoch)  # Its state said "at the end of an epoch".
        return _Live(seed, epoch, view, start)

    def _resume(self, seed: int, epoch: int, position: int, saved: _Saved) -> ReplayedEpoch:
        sampler, through = self._sampler, saved.through
        assert through is not None
        keep_from = min(position, through.position)
        if saved.base is not None and saved.base.position <= position:
            view = sampler.run(seed, epoch, saved.own, saved.base)
            if view.run_to(through.position, keep_from) == through.position and _same(
                view, through
            ):
                return view
            # Its state does not hold the position, or not exactly. A replay still may.
            sampler.set_generators(saved.generators)
        for start in (saved.start, None):  # It may say "at the end of an epoch", and give nothing.
            view = sampler.run(seed, epoch, start)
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
        view = self._sampler.run(seed, epoch)
        if view.run_to(through.position) < through.position or not _same(view, through):
            warnings.warn(
                f"{self._name} does not repeat epoch {epoch} of the saved run. No sample is lost, "
                "but later epochs may come in another order than in an unbroken run. "
                + _REPEATABLE,
                stacklevel=2,
            )
        elif self._sampler.ends:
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
        sampler, live = self._sampler, self._live
        if epoch in self._starts:
            return self._starts[epoch]
        if not sampler.generators or (epoch == 0 and not self._starts):
            return sampler.get_generators()
        if live is not None and epoch == live.epoch + 1:
            # How far a pass left early was read ahead must not decide the next epoch's order.
            finished = live.view.exhausted and sampler.ends
            if finished or sampler.reseeded_since(self._starts[live.epoch]):
                return sampler.get_generators()
        sampler = sampler.copy()
        known = max((number for number in self._starts if number < epoch), default=None)
        if known is not None:
            sampler.set_generators(self._starts[known])
        for number in range(known or 0, epoch):
            sampler.pass_over(seed, number)
        return sampler.get_generators()


def _same(view: ReplayedEpoch, mark: Mark) -> bool:
    return view.mark(mark.position).checksum == mark.checksum


def _remember(by_epoch: dict[int, Any], epoch: int, value: Any) -> None:
    by_epoch[epoch] = value
    if len(by_epoch) > _KEPT_EPOCHS:
        # The first is kept, to wind forward from.
        del by_epoch[min(number for number in sorted(by_epoch)[1:] if number != epoch)]


def _read(saved: Any) -> _Saved:
    try:
        through, base = (Mark(*saved[n]) if n in saved else None for n in ("through", "base"))
        numbers = (saved["epoch"], *(through or ()), *(base or ()))
        if not all(type(number) is int and 0 <= number <= MAX_COUNT for number in numbers):
            raise TypeError
        generators = list(saved["generators"])
    except (KeyError, TypeError) as error:
        raise damaged("its record of the sampler cannot be read") from error
    start, own, length = (saved.get(name) for name in ("start", "own", "length"))
    return _Saved(saved["epoch"], through, generators, start, base, own, length)
