"""Where a custom sampler stands, and how it gets to another place.

There is one way to begin a pass, for a new run, a resume, a retry or a second pass over an epoch:
work out the `ResumePoint` that a state would hold, and bring the sampler there. So a resumed run
cannot differ from an unbroken one.
"""

from typing import Any, NamedTuple

from seekloader.errors import MAX_COUNT, Notices
from seekloader.objects.copies import Snapshot
from seekloader.orders.dealing import Step
from seekloader.samplers.custom import resume
from seekloader.samplers.custom.calls import CallEffects, NamedPass, ProgramCall, ProgramCalls
from seekloader.samplers.custom.epochs import EpochSetup, tell_epoch
from seekloader.samplers.custom.feed import IndexFeed
from seekloader.samplers.custom.relay import has_set_epoch
from seekloader.samplers.custom.resume import PassStart
from seekloader.samplers.custom.resume_point import (
    PassEnd,
    Passes,
    PastPass,
    Prefix,
    ResumePoint,
    Update,
    edited,
    edits_between,
    latest_in,
    with_pass,
)
from seekloader.samplers.custom.sampler import CustomSampler, States
from seekloader.state.history import Place

_KEPT_EPOCHS = 64


class _Loaded(NamedTuple):
    """A state that has been loaded."""

    place: Place
    state: Any
    """What the sampler said of its own state right afterwards."""
    owned: States
    """Its generators as they were built."""
    own: bool
    """Whether this rank saved the state."""


class CurrentEpoch(NamedTuple):
    """The epoch that the sampler is in. It is replaced whole, so a save never sees half of one."""

    seed: int
    epoch: int
    point: ResumePoint
    """Where the pass began. Until there is a feed, this is what a state holds."""
    feed: IndexFeed | None = None
    over: bool = False
    """The cursor has been moved, so the epoch is to be read afresh."""
    loaded: _Loaded | None = None
    """Set from the loading of a state until the sampler is next run."""
    is_set_up: bool = False
    """Whether the point's `start_state` is from after `set_epoch`, as one from mid-epoch is."""

    def waits_in(self, epoch: int) -> bool:
        """Whether a pass over `epoch` is to begin from `point`."""
        return self.epoch == epoch and self.feed is None and not self.over

    def with_edits(self, state: Any) -> Any:
        """`state` with all that the loop has changed in this epoch."""
        fresh = None if self.feed is None else self.feed.watcher.fresh_edits()
        updates = self.point.updates if self.feed is None else self.feed.watcher.updates
        return edited(state, *(update.edits for update in updates.log), fresh)


class Seeker:
    """One loader's handle on its custom sampler."""

    def __init__(self, sampler: CustomSampler) -> None:
        self._sampler = sampler
        self.now: CurrentEpoch | None = None
        self.handed = Step(0, 0, False)
        """The latest step of this pass."""
        self.calls = ProgramCalls(sampler)
        self._is_sought = False  # since the latest pass began
        self._goes_on: bool | None = None  # what `resume.goes_on` has found
        # By epoch: what it handed over, and the generators at its start.
        self._given: dict[int, Prefix] = {}
        self._generators: dict[int, Any] = {}
        self._owned: dict[int, States] = {}
        # To go back by. A sampler with a state has the first pass's point, with the loop's later
        # edits. One without has snapshots from before the first pass and before the latest.
        self._first_point: tuple[int, ResumePoint] | None = None
        self._first_start: PassStart | None = None
        self._latest_start: PassStart | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_first_start": None, "_latest_start": None}

    def feed_at(self, epoch: int, position: int = MAX_COUNT) -> IndexFeed | None:
        """The current feed, if it holds that place."""
        now = self.now
        if now is None or now.feed is None or now.over or now.epoch != epoch:
            return None
        return now.feed if position >= now.feed.first else None

    def snapshot_before(self, epoch: int) -> Snapshot | None:
        """The sampler as the running pass found it, unless the loop has just steered it."""
        feed, start = self.feed_at(epoch), self._latest_start
        is_steered = feed is None or feed.watcher.has_changed()
        return None if is_steered or start is None else start.snapshot

    def handed_in(self, epoch: int) -> Prefix | None:
        now, handed = self.now, self.handed.stop
        if now is not None and now.feed is not None and now.epoch == epoch and handed:
            return now.feed.prefix(handed)
        return self._given.get(epoch)

    def setup_in(self, epoch: int) -> EpochSetup:
        """For a copy that is to run an epoch, past or coming."""
        now = self.now
        if now is None or epoch > now.epoch or self.calls.named(epoch):
            return self._upcoming_setup(epoch)
        if epoch == now.epoch:
            return self._upcoming_setup(epoch) if now.feed is None else now.feed.setup
        setup = (latest_in(now.point.passes, epoch) or PastPass(epoch)).setup
        return setup._replace(calls=setup.calls or None)  # It is no longer as that pass found it.

    def _upcoming_setup(self, epoch: int) -> EpochSetup:
        """For a pass that began now. One that starts an epoch over repeats the program's calls."""
        sampler, now = self._sampler, self.now
        setup = sampler.epochs.upcoming(epoch)
        if (named := self.calls.named(epoch)) is not None:
            calls = (*named.made, *named.owed)
            is_single = sum(map(has_set_epoch, sampler.chain)) == len(calls) == 1
            is_usual = is_single and calls[0].arguments is None and not setup.assigned
            return setup._replace(calls=None if is_usual else calls)
        if now is not None and now.epoch == epoch and now.point.setup.calls:
            return setup._replace(calls=now.point.setup.calls)
        return setup

    # What a state holds. Any thread may ask, so the sampler is asked only where it stands still.

    def point_at(self, seed: int, epoch: int, position: int) -> ResumePoint:
        sampler, now = self._sampler, self.now
        before = now.feed if now is not None and now.epoch == epoch - 1 else None
        starts = dict(self._generators)
        generators = resume.torch_generators_at(sampler, seed, epoch, starts, before)
        if now is not None and position and (feed := self.feed_at(epoch, position)):
            return _point_inside(feed, position, generators, now.point)
        waits = now is not None and now.waits_in(epoch)
        if now and waits and (now.loaded is None or now.point.is_inside(epoch)):
            return now.point
        effects = self.calls.effects_for(epoch)
        start = self._start_of(epoch) if effects is None else effects.start_without()
        setup, passes = sampler.epochs.upcoming(epoch), self._passes_before(epoch)
        if now and waits:
            return now.point._replace(start_state=start.start_state, owned=start.owned, setup=setup)
        start = start._replace(generators=generators, setup=setup, passes=passes)
        is_checked = not (sampler.trusted or generators or start.start_state is not None)
        if not (is_checked and all(last.setup.can_be_saved for last in passes[-1:])):
            return start
        owned_before = sampler.owned.only_drawn(self._owned.get(epoch - 1))
        return start._replace(given=self.handed_in(epoch - 1), owned_before=owned_before)

    def _start_of(self, epoch: int) -> ResumePoint:
        """The sampler's own state and generators, for a pass over `epoch` that began now."""
        sampler, now = self._sampler, self.now
        owned: States | None
        if now is not None and (first := self._first_point_if_back(epoch)) is not None:
            state, left = now.with_edits(first.start_state), first.left_early
            owned = self._owned_at(epoch)
        elif now is None or now.epoch != epoch:
            (state, left), owned = self._state_after_pass(now), self._owned_at(epoch)
        elif not now.waits_in(epoch) or now.loaded is None:
            state, left = now.with_edits(now.point.start_state), now.point.left_early
            owned = now.point.owned if now.feed is None else now.feed.owned
        else:  # The loop may have set or seeded the sampler for the coming epoch.
            edits = edits_between(now.loaded.state, sampler.get_state())
            state, left = edited(now.point.start_state, edits), now.point.left_early
            owned = (now.point.owned or {}) | self._owned_at(epoch)
        owned = sampler.owned.only_drawn(owned)
        return ResumePoint(max(epoch - 1, 0), None, state, left_early=left, owned=owned)

    def _first_point_if_back(self, epoch: int) -> ResumePoint | None:
        """The first pass's, if a pass over `epoch` goes back there from a later epoch."""
        if self._first_point is None or self.now is None or self.calls.goes_on_in(epoch):
            return None
        first, point = self._first_point
        return point if first == epoch < self.now.epoch else None

    def _owned_at(self, epoch: int) -> States:
        """In an epoch that it has not been in, a sampler's generators go on as they are."""
        owned = self._sampler.owned
        if (states := self._owned.get(epoch)) is None and owned.drawn:
            owned.find()
        return owned.get() if states is None else states

    def _state_after_pass(self, now: CurrentEpoch | None) -> tuple[Any, bool]:
        """`start_state` and `left_early` for another epoch, however far this one was read ahead."""
        sampler = self._sampler
        if now is None or sampler.stateful is None:
            return sampler.get_state(), False
        point, feed = now.point, now.feed
        if feed is None:
            if not point.is_inside(now.epoch):
                return sampler.get_state(), point.left_early
            length, fresh = sampler.finite_length(now.seed, now.epoch), None
        else:
            length, fresh = feed.expected, feed.watcher.fresh_edits()
            is_through = self.handed.last or self.handed.stop >= feed.pulled
            if feed.exhausted and (length is not None or is_through):
                return sampler.get_state(), False
            point = point._replace(start_state=feed.start_state, updates=feed.watcher.updates)
            point = point._replace(owned=feed.owned, setup=feed.setup)
        if length is not None and point.start_state is not None:  # The pass counts as finished.
            return edited(resume.state_at_end(sampler, now.seed, now.epoch, point), fresh), False
        if self._goes_on is None:
            self._goes_on = resume.goes_on(sampler, now.seed, now.epoch)
        if not self._goes_on or feed is None or sampler.stateful is not sampler.top:
            return sampler.get_state(), not self._goes_on
        # It may be endless, so it goes on after the last batch handed over.
        return edited(feed.state_at(self.handed.stop), fresh), False

    def _latest_pass(self) -> PastPass | None:
        if (now := self.now) is None or (feed := now.feed) is None:
            return None
        is_listed = feed.is_fixed and not self._sampler.is_one_shot
        is_whole = feed.exhausted or is_listed or not self._sampler.may_carry
        return PastPass(now.epoch, None if is_whole else feed.given, feed.setup)

    def _passes_so_far(self) -> Passes:
        passes, latest = self.now.point.passes if self.now else (), self._latest_pass()
        if latest is None or self._sampler.may_carry:
            return with_pass(passes, latest) if latest else passes
        # These serve only to look steps up.
        return with_pass(passes, latest)[-_KEPT_EPOCHS:] if any(latest.setup) else passes

    def _passes_before(self, epoch: int) -> Passes:
        now = self.now
        if (start := self._start_to_rewind(epoch)) is not None:
            return start.passes
        if now is None or (now.loaded is not None and epoch < now.epoch):
            return ()
        is_later = now.epoch != epoch or self.calls.goes_on_in(epoch)
        return self._passes_so_far() if is_later else now.point.passes

    def _start_to_rewind(self, epoch: int) -> PassStart | None:
        """An epoch that is run again starts from the sampler as it was then."""
        starts = () if self.calls.goes_on_in(epoch) else (self._latest_start, self._first_start)
        return next((one for one in starts if one and one.epoch == epoch), None)

    # Moving the sampler.

    def call_set_epoch(self, seed: int, call: ProgramCall) -> Any:
        is_restored = self.now is not None and self.now.loaded is not None
        return self.calls.make(seed, call, self._start_of, is_restored)

    def restore(self, seed: int, place: Place, point: ResumePoint, own: bool) -> None:
        """Load the sampler's own state. It is run only when the next pass begins."""
        sampler, effects, first = self._sampler, self.calls.effects(), self._first_start
        built = self._generators_without(effects)
        resume.load(sampler, point)  # If that raises, nothing has changed.
        if effects is not None:
            effects.take_back()
        if first is not None:
            first.rewind_all(sampler, seed, self._latest_pass())
            sampler.owned.set(built := built | first.owned)
        if effects is not None or first is not None:
            resume.load(sampler, point)
        self.calls.forget()
        self._first_point = self._first_start = self._latest_start = None
        sampler.epochs.follow(place.epoch, point.setup)
        origin = self._generators.get(0, sampler.get_generators())
        self._generators, self._owned = {0: origin, place.epoch: point.generators}, {}
        self._given = {point.epoch: point.given} if point.given else {}
        self.handed = Step(0, 0, False)
        loaded, midway = (
            _Loaded(place, sampler.get_state(), built, own),
            point.is_inside(place.epoch),
        )
        self.now = CurrentEpoch(seed, place.epoch, point, loaded=loaded, is_set_up=midway)

    def finish(self) -> None:
        """Read as far as the epoch's furthest pass, so that a shorter one shifts no later epoch."""
        now = self.now
        if now is None or now.feed is None or now.feed.broken or not now.point.furthest:
            return
        position, items = now.point.furthest
        if position > self.handed.stop:
            now.feed.skip_to(position)
            self.handed = Step(position, position, False)
            now.feed.repeat(None if items == MAX_COUNT else items, keep_from=position)
        self.now = now._replace(point=now.point._replace(furthest=None))

    def sought(self) -> None:
        """After a jump, earlier passes over the epoch have no say in where it ends."""
        if (now := self.now) is not None:
            self.now = now._replace(point=now.point._replace(furthest=None))
        self._is_sought = True

    def begin(self, seed: int, epoch: int, position: int, notices: Notices) -> IndexFeed:
        """Start a pass at a place, or raise `StateError` if the sampler gives other indices."""
        sampler, old, point = self._sampler, self.now, self.point_at(seed, epoch, position)
        waiting = old if old is not None and old.waits_in(epoch) else None
        restored = old if old is not None and old.loaded and old.epoch <= epoch else None
        midway, setup = point.is_inside(epoch), self._upcoming_setup(epoch)
        if not midway:
            given = point.given if waiting else None
            point = point._replace(setup=setup, given=given, furthest=self._furthest(epoch))
        first, first_point = self._first_point or (epoch, point)
        if old is not None and self._first_point is not None:
            first_point = first_point._replace(start_state=old.with_edits(first_point.start_state))
        rewound, done = self._start_to_rewind(epoch), self._passes_so_far()

        named, effects = self.calls.named(epoch), self.calls.effects()
        moves = midway or rewound is not None or restored is not None
        if effects is not None and (moves or named is None or not effects.serves(point)):
            effects.take_back()
            effects = None
        self._remember_epochs(epoch, point)
        # From here on, a save needs no sampler.
        is_set_up = midway or (old is not None and old.epoch == epoch and old.is_set_up)
        self.now = now = CurrentEpoch(seed, epoch, point, is_set_up=is_set_up)
        self.calls.forget()
        self._first_point, self._is_sought = (first, first_point), False
        sampler.epochs.follow(epoch, point.setup)

        if rewound is not None and old is not None:
            rewound.rewind(sampler, old.seed, done)
        if restored is not None:
            self._catch_up(restored, seed, notices)
        self._keep_start(epoch, point.passes, effects, point.owned)
        if midway:
            if waiting is not None and waiting.loaded is not None:
                point = self._with_edits_since(waiting.loaded, now)
            offered = point.setup._replace(calls=setup.calls or None)
            feed = resume.resume(sampler, seed, position, point, offered)
        else:
            feed = self._start_feed(now, old, named, effects)
        _remember(self._owned, epoch, feed.owned)
        self.handed = Step(position, position, False)
        self.now = now._replace(feed=feed)
        return feed

    def _furthest(self, epoch: int) -> PassEnd | None:
        """For a pass that starts the epoch over."""
        now = self.now
        if now is None or now.epoch != epoch or self._is_sought or self.calls.goes_on_in(epoch):
            return None
        feed, earlier = now.feed, now.point.furthest
        if feed is None or self._sampler.trusted or self._sampler.is_table:
            return earlier
        latest = PassEnd(self.handed.stop, MAX_COUNT if feed.exhausted else feed.given)
        return max(earlier or latest, latest)

    def _remember_epochs(self, epoch: int, point: ResumePoint) -> None:
        """The sampler is about to leave its epoch, for a pass over `epoch` from `point`."""
        if self._first_point_if_back(epoch) is not None:
            self._owned = {epoch: self._owned_at(epoch)}  # The later ones may go otherwise now.
        if self.now is not None and (given := self.handed_in(self.now.epoch)):
            _remember(self._given, self.now.epoch, given)
        self._generators.setdefault(0, self._sampler.get_generators())
        _remember(self._generators, epoch, point.generators)

    def _keep_start(
        self, epoch: int | None, passes: Passes, effects: CallEffects | None, owned: States | None
    ) -> None:
        if self._sampler.may_carry:
            snapshot = Snapshot(self._sampler.chain) if effects is None else effects.snapshot()
            states = self._generators_without(effects) | (owned or {})
            self._latest_start = PassStart(epoch, snapshot, states, passes)
            self._first_start = self._first_start or self._latest_start

    def _generators_without(self, effects: CallEffects | None) -> States:
        return self._sampler.owned.get(undrawn_too=True) | (effects.undrawn if effects else {})

    def _catch_up(self, restored: CurrentEpoch, seed: int, notices: Notices) -> None:
        """Bring a newly built sampler to the start of the restored epoch."""
        sampler, point, loaded = self._sampler, restored.point, restored.loaded
        assert loaded is not None
        self._keep_start(None, (), None, loaded.owned)
        if resume.needs_earlier_epochs(sampler, seed, point, restored.epoch, loaded.own):
            sampler.set_generators(self._generators[0])
            sampler.owned.set(loaded.owned)
            resume.run_earlier_epochs(sampler, seed, loaded.place, point)
            sampler.owned.find()
        if point.given is not None and not point.is_inside(restored.epoch):
            # After a seek, the sampler need not match the saved run.
            resume.repeat_last_epoch(sampler, seed, point, None if restored.over else notices)

    def _with_edits_since(self, loaded: _Loaded, now: CurrentEpoch) -> ResumePoint:
        """The point, with what the loop has changed since the load, other than by `set_epoch`."""
        sampler, point, states = self._sampler, now.point, []
        if point.given is None or (live := sampler.get_state()) == loaded.state:
            return point
        for state in (loaded.state, live):
            sampler.set_state(state)
            sampler.caller(now.seed, now.epoch)(tell_epoch, sampler.chain, now.epoch)
            states.append(sampler.get_state())
        if (edits := edits_between(*states)) is None:
            return point
        return point._replace(updates=point.updates.plus(Update(point.given.position, edits), 0))

    def _start_feed(
        self,
        now: CurrentEpoch,
        old: CurrentEpoch | None,
        named: NamedPass | None,
        effects: CallEffects | None,
    ) -> IndexFeed:
        """`effects` are given if the program's calls stand, so that the feed does not make them."""
        sampler, seed, epoch, point = self._sampler, now.seed, now.epoch, now.point
        has_state = point.start_state is not None
        unfinished = has_state and bool(old and old.feed and not old.feed.exhausted)
        if effects is not None and named is not None:
            effects.keep()
            rest = point._replace(setup=point.setup._replace(calls=named.owed))
            feed = resume.start(sampler, seed, epoch, rest, False, unfinished)
            feed.setup, feed.owned = point.setup, feed.owned | effects.undrawn
            return feed
        sampler.owned.set(point.owned)
        # Loading may have effects of its own, such as an offset for the next pass.
        has_run = old is None or old.feed is not None
        untouched = has_run and sampler.get_state() == point.start_state
        if not (untouched or (old is not None and old.loaded and old.waits_in(epoch))):
            sampler.set_state(point.start_state)
        if now.is_set_up and has_state:
            feed = resume.replay(seed, point, point.start_state, sampler)
            feed.start_state, feed.resumed = point.start_state, False
            if feed.reach(1):
                return feed
        return resume.start(sampler, seed, epoch, point, has_state and not untouched, unfinished)


def _point_inside(
    feed: IndexFeed, position: int, generators: Any, began: ResumePoint
) -> ResumePoint:
    sampler, only_drawn = feed.sampler, feed.sampler.owned.only_drawn
    point = ResumePoint(
        feed.epoch,
        generators,
        feed.start_state,
        left_early=began.left_early,
        owned=only_drawn(feed.owned),
        setup=feed.setup,
        passes=began.passes,
        furthest=began.furthest,
    )
    if sampler.stateful is None:
        return point._replace(given=feed.prefix(position))
    # In this order, each part covers those before it, though another thread may be pulling.
    pull, tip = feed.pull_at(position), feed.tip
    edits, updates = feed.watcher.fresh_edits(), feed.watcher.updates
    if edits is not None and not feed.broken and tip == feed.tip:
        updates = updates.plus(Update(tip.position, edits), feed.first)
    point = point._replace(given=tip, updates=updates)
    if sampler.stateful is sampler.top and pull.state is not None:
        owned = only_drawn(pull.owned)
        point = point._replace(base=pull.start, base_state=pull.state, owned_at_base=owned)
    elif not updates.log:
        return point
    latest = edited(feed.state_at(position), edits)
    return point if latest == point.base_state else point._replace(latest_state=latest)


def _remember(by_epoch: dict[int, Any], epoch: int, value: Any) -> None:
    by_epoch[epoch] = value
    if len(by_epoch) > _KEPT_EPOCHS:
        # The first is kept, to wind forward from.
        del by_epoch[min(number for number in sorted(by_epoch)[1:] if number != epoch)]
