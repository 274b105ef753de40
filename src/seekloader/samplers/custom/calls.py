"""The program's calls of `set_epoch` before a pass.

They are made at once, as in torch, and the pass does not repeat them: a second call may shuffle a
list a second time. Where the sampler must first be brought elsewhere, they are taken back, and the
pass makes them again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from seekloader.objects.copies import Attribute, Snapshot
from seekloader.objects.generators import same_state
from seekloader.samplers.custom.epochs import Call
from seekloader.samplers.custom.relay import calls_to
from seekloader.samplers.custom.resume_point import ResumePoint, edited, edits_between
from seekloader.samplers.custom.sampler import CustomSampler, States


class ProgramCall(NamedTuple):
    """A call that the relay has caught."""

    call: Call
    epoch: int
    """The loader's, in the pass that the call is for."""
    make: Callable[[], Any]
    unreached: Callable[[], list[Call]]
    """Once it is made: the calls that are owed to the samplers inside that it has not reached."""
    goes_on: bool
    """Whether the pass starts from where the last one left the sampler, even in the same epoch."""


class NamedPass(NamedTuple):
    """The coming pass, as the program's calls have named it."""

    epoch: int
    made: tuple[Call, ...]
    owed: tuple[Call, ...]
    goes_on: bool


class ProgramCalls:
    """Those since the latest pass began."""

    def __init__(self, sampler: CustomSampler) -> None:
        self._sampler = sampler
        self._named: NamedPass | None = None
        self._effects: CallEffects | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_effects": None}

    def named(self, epoch: int) -> NamedPass | None:
        named = self._named
        return named if named is not None and named.epoch == epoch else None

    def goes_on_in(self, epoch: int) -> bool:
        return (named := self.named(epoch)) is not None and named.goes_on

    def effects(self) -> "CallEffects | None":
        """None if the sampler has been read, or been given an epoch by somebody else, since."""
        effects = self._effects
        return effects if effects is not None and effects.is_latest() else None

    def effects_for(self, epoch: int) -> "CallEffects | None":
        return self.effects() if self.named(epoch) else None

    def make(
        self, seed: int, new: ProgramCall, start_of: Callable[[int], ResumePoint], is_restored: bool
    ) -> Any:
        """`start_of` leads to an epoch's start, from the sampler as it is."""
        sampler, epoch, named, effects = self._sampler, new.epoch, self._named, self.effects()
        earlier = named.made if named and effects else ()
        if named is not None and named.epoch != epoch and effects is not None:
            if is_restored:  # The saved run has made those.
                effects.take_back()
                effects, earlier = None, ()
            else:  # They keep the number that they were made with.
                number = sampler.epochs.current(named.epoch)
                earlier = tuple(Call(at, given or ((number,), {})) for at, given in earlier)
        self._effects = effects
        self._named = named = NamedPass(epoch, (*earlier, new.call), (), new.goes_on)
        try:
            before = start_of(epoch) if effects is None else effects.start_without()
            self._effects = effects = effects or CallEffects(sampler)
        except AttributeError:  # It has no state until it has been given an epoch.
            return sampler.caller(seed, epoch)(new.make)
        result = effects.make(seed, epoch, before._replace(epoch=max(epoch - 1, 0)), new.make)
        called = {call.sampler for call in earlier}
        owed = tuple(call for call in new.unreached() if call.sampler not in called)
        self._named = named._replace(owed=owed)
        return result

    def sampler_without(self) -> CustomSampler:
        """The sampler, or a copy on which the calls are undone."""
        if (effects := self.effects()) is None:
            return self._sampler
        copied = self._sampler.copy(effects.snapshot())
        copied.owned.set(effects.undrawn)
        return copied

    def take_back(self) -> None:
        if (effects := self.effects()) is not None:
            effects.take_back()
        self.forget()

    def forget(self) -> None:
        self._named = self._effects = None


class CallEffects:
    """What the calls have done to a sampler."""

    def __init__(self, sampler: CustomSampler) -> None:
        self._sampler = sampler
        self._snapshot: Snapshot | None = None
        self._touched: set[Attribute] = set()
        self._state_before = self._state_after = sampler.get_state()
        self._owned_after: States = {}
        self.undrawn: States = {}
        """The generators that the calls have moved, as they were before."""
        self._has_drawn = False
        self._yielded, self._calls = sampler.yielded, calls_to(sampler.chain)
        self._start = ResumePoint(0, None)

    def make(self, seed: int, epoch: int, before: ResumePoint, call: Callable[[], Any]) -> Any:
        """`before` leads to the start of `epoch` without any of the calls."""
        sampler, self._start = self._sampler, before
        self._state_before = self._state_without()
        sampler.owned.find()
        snapshot, owned = Snapshot(sampler.chain), sampler.owned.get(undrawn_too=True)
        caller = sampler.caller(seed, epoch)
        try:
            return caller(call)
        finally:
            touched = snapshot.changed()
            if self._snapshot is not None:
                snapshot.take_from(self._snapshot, self._touched)
            self._snapshot, self._touched = snapshot, self._touched | touched
            sampler.owned.find()
            self._state_after = sampler.get_state()
            self._owned_after = sampler.owned.get(undrawn_too=True)
            self.undrawn = _differing(owned, self._owned_after) | self.undrawn
            self._has_drawn |= caller.has_drawn or sampler.has_natives
            self._calls = calls_to(sampler.chain)

    def is_latest(self) -> bool:
        """Whether the sampler has neither been run nor been given an epoch since."""
        return (self._sampler.yielded, calls_to(self._sampler.chain)) == (
            self._yielded,
            self._calls,
        )

    def start_without(self) -> ResumePoint:
        """The epoch's start without the calls, but with what the loop has changed since."""
        owned, point = self._sampler.owned, self._start
        seeded = _differing(owned.get(), self._owned_after)
        seeded = {path: state for path, state in seeded.items() if path not in self.undrawn}
        return point._replace(
            start_state=edited(point.start_state, self._edits()),
            owned=owned.only_drawn(self.undrawn) | (point.owned or {}) | seeded,
        )

    def serves(self, point: ResumePoint) -> bool:
        """Whether the calls have left the sampler as a pass from `point` would make them."""
        sampler = self._sampler
        return not (
            self._has_drawn  # The pass must go on from the same draws.
            or point.left_early
            or point.start_state != self._state_without()
            or point.generators != sampler.get_generators()
            or _differing(point.owned or {}, sampler.owned.get() | self.undrawn)
        )

    def keep(self) -> None:
        """Take back only what has been drawn since from a generator that the calls had set."""
        after = self._owned_after
        self._sampler.owned.set({path: after[path] for path in self.undrawn})

    def take_back(self) -> None:
        sampler, state = self._sampler, self._state_without()
        if self._snapshot is not None:
            sampler.put_back(self._snapshot, self._touched)
        sampler.owned.set(self.undrawn)
        if sampler.get_state() != state:
            sampler.set_state(state)

    def snapshot(self) -> Snapshot:
        """Of the sampler as it would be without the calls."""
        now = Snapshot(self._sampler.chain)
        if self._snapshot is not None:
            now.take_from(self._snapshot, self._touched)
        return now

    def _edits(self) -> Any:
        return edits_between(self._state_after, self._sampler.get_state())

    def _state_without(self) -> Any:
        return edited(self._state_before, self._edits())


def _differing(these: States, those: States) -> States:
    both = these.keys() & those.keys()
    return {path: these[path] for path in both if not same_state(these[path], those[path])}
