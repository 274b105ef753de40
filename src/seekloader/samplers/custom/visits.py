"""Which epoch a custom sampler is in, and how it gets to another place."""

from collections.abc import Callable
from typing import Any, NamedTuple

from seekloader.errors import MAX_COUNT, Notices
from seekloader.objects.copies import Snapshot
from seekloader.orders.dealing import Step
from seekloader.samplers.custom import rehearsal, resume
from seekloader.samplers.custom.bookmark import Bookmark
from seekloader.samplers.custom.heard import Heard
from seekloader.samplers.custom.numbering import Call, Told, tell_epoch
from seekloader.samplers.custom.owned import States
from seekloader.samplers.custom.passes import Pass, Passes, latest_in, with_pass
from seekloader.samplers.custom.prefix import Prefix
from seekloader.samplers.custom.relay import has_set_epoch
from seekloader.samplers.custom.rewinding import Start
from seekloader.samplers.custom.run import Run
from seekloader.samplers.custom.sampler import CustomSampler
from seekloader.samplers.custom.stock_generators import generators_at
from seekloader.samplers.custom.updates import Update, edited, edits_between
from seekloader.state.history import Place

_KEPT_EPOCHS = 64


class _Restore(NamedTuple):
    place: Place
    state: Any
    """What the sampler said of its own state right afterwards."""
    owned: States
    """Its generators as they were built."""
    own: bool
    """Whether this rank saved the state."""


class _Named(NamedTuple):
    """The program's calls of `set_epoch` for the coming pass."""

    epoch: int
    made: tuple[Call, ...]
    owed: tuple[Call, ...]
    """To the samplers inside that those have not reached."""
    goes_on: bool
    """Whether the pass starts from where the last one left the sampler, even in the same epoch."""


class Visit(NamedTuple):
    """The epoch that the sampler is in. It is replaced whole, so a save never sees half of one."""

    seed: int
    epoch: int
    bookmark: Bookmark
    """Where the visit began. Until there is a run, this is what a state holds."""
    run: Run | None = None
    over: bool = False
    """The cursor has been moved, so the epoch is to be read afresh."""
    restore: _Restore | None = None
    """Set from the loading of a state until the sampler is next run."""
    is_told: bool = False
    """Whether the bookmark's `start` is from after `set_epoch`, as one from mid-epoch is."""


class Visits:
    """Every run begins from the bookmark that a state would hold, as a resumed one does."""

    def __init__(self, sampler: CustomSampler) -> None:
        self._sampler = sampler
        self.now: Visit | None = None
        self.handed = Step(0, 0, False)
        """The latest step of this visit."""
        self._given: dict[int, Prefix] = {}  # what each earlier epoch handed over
        self._generators: dict[int, Any] = {}  # at each epoch's start
        self._owned: dict[int, States] = {}  # likewise
        self._goes_on: bool | None = None
        self._is_sought = False  # since the latest run began
        self._named: _Named | None = None
        self._heard: Heard | None = None
        self._opening: tuple[int, Bookmark] | None = None  # of the first run, with later edits
        self._first: Start | None = None  # before the sampler was ever run
        self._start: Start | None = None  # of the latest run

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_heard": None, "_first": None, "_start": None}

    def tables_before(self, epoch: int) -> Any:
        """The sampler as the running pass found it, unless the loop has just steered it."""
        run = self.run_at(epoch, MAX_COUNT)
        steered = run is None or run.steering.has_changed()
        return None if steered or self._start is None else self._start.snapshot.top

    def unnamed(self) -> CustomSampler:
        """The sampler, or a copy on which the program's calls for the coming pass are undone."""
        if (heard := self._still_heard()) is None:
            return self._sampler
        twin = self._sampler.copy(heard.snapshot().top)
        twin.owned.set(heard.undrawn)
        return twin

    def run_at(self, epoch: int, position: int) -> Run | None:
        """The current run, if it holds that place."""
        visit = self.now
        if visit is None or visit.run is None or visit.over or visit.epoch != epoch:
            return None
        return visit.run if position >= visit.run.first else None

    def handed_in(self, epoch: int) -> Prefix | None:
        visit, handed = self.now, self.handed.stop
        if visit is not None and visit.run is not None and visit.epoch == epoch and handed:
            return visit.run.prefix(handed)
        return self._given.get(epoch)

    def told_in(self, epoch: int) -> Told:
        """For a copy that is to run an epoch, past or coming."""
        visit = self.now
        if visit is None or epoch > visit.epoch or (self._named and self._named.epoch == epoch):
            return self._told_for(epoch)
        if epoch == visit.epoch:
            return self._told_for(epoch) if visit.run is None else visit.run.told
        told = (latest_in(visit.bookmark.passes, epoch) or Pass(epoch)).told
        return told._replace(calls=told.calls or None)  # It is no longer as that pass found it.

    def hear(
        self,
        seed: int,
        epoch: int,
        call: Call,
        make: Callable[[], Any],
        unreached: Callable[[], list[Call]],
        goes_on: bool,
    ) -> Any:
        """Make a call of the program's, for a pass over `epoch`."""
        named, heard, visit = self._named, self._still_heard(), self.now
        if named is not None and named.epoch != epoch and heard is not None:
            if visit is not None and visit.restore is not None:  # The saved run has made it.
                heard.take_back()
                heard = None
            else:
                number = self._sampler.numbering.current(named.epoch)
                made = [Call(at, given or ((number,), {})) for at, given in named.made]
                named = named._replace(made=tuple(made))
        self._heard, earlier = heard, named.made if named and heard else ()
        self._named = _Named(epoch, (*earlier, call), (), goes_on)
        try:
            before = self._start_of(epoch) if heard is None else heard.bookmark()
            self._heard = heard = heard or Heard(self._sampler, self._progress())
        except AttributeError:  # It has no state until it has been given an epoch.
            return self._sampler.caller(seed, epoch)(make)
        result = heard.make(seed, epoch, before._replace(epoch=max(epoch - 1, 0)), make)
        owed = (each for each in unreached() if all(each.sampler != at for at, _ in earlier))
        self._named = self._named._replace(owed=tuple(owed))
        return result

    def is_named(self, epoch: int) -> bool:
        """Whether the program has called `set_epoch` for `epoch` since the sampler last ran."""
        return self._named is not None and self._named.epoch == epoch and bool(self._still_heard())

    def unname(self) -> None:
        """The latest run goes on, and has been given its epoch already."""
        if (heard := self._still_heard()) is not None:
            heard.take_back()
        self._named = self._heard = None

    def restore(self, seed: int, place: Place, bookmark: Bookmark, own: bool) -> None:
        sampler, heard, first = self._sampler, self._still_heard(), self._first
        sampler.owned.find()
        built = sampler.owned.get(undrawn_too=True) | (heard.undrawn if heard else {})
        resume.load(sampler, bookmark)
        if heard is not None or first is not None:
            if heard is not None:
                heard.take_back()
            if first is not None:
                first.rewind_all(sampler, seed, self._latest_pass())
                sampler.owned.set(built := built | first.owned)
            resume.load(sampler, bookmark)
        self._named = self._heard = self._first = self._start = self._opening = None
        sampler.numbering.follow(place.epoch, bookmark.told)
        origin = self._generators.get(0, sampler.get_generators())
        self._generators, self._owned = {0: origin, place.epoch: bookmark.generators}, {}
        self._given = {bookmark.epoch: bookmark.through} if bookmark.through else {}
        self.handed = Step(0, 0, False)
        restore = _Restore(place, sampler.get_state(), built, own)
        is_told = bookmark.is_inside(place.epoch)
        self.now = Visit(seed, place.epoch, bookmark, restore=restore, is_told=is_told)

    def bookmark(self, seed: int, epoch: int, position: int) -> Bookmark:
        """How a sampler gets to this place. The sampler is asked only where it stands still."""
        sampler, visit = self._sampler, self.now
        before = visit.run if visit is not None and visit.epoch == epoch - 1 else None
        generators = generators_at(sampler, seed, epoch, dict(self._generators), before)
        if visit is not None and position and (run := self.run_at(epoch, position)):
            began = visit.bookmark
            opening = Bookmark(epoch, generators, left=began.left, told=run.told)
            return _inside(
                run, position, opening._replace(passes=began.passes, reached=began.reached)
            )
        waits = visit is not None and visit.epoch == epoch and visit.run is None and not visit.over
        if visit and waits and (visit.restore is None or visit.bookmark.is_inside(epoch)):
            return visit.bookmark
        heard = self._heard if self.is_named(epoch) else None
        start = self._start_of(epoch) if heard is None else heard.bookmark()
        told, passes = sampler.numbering.upcoming(epoch), self._passes_before(epoch)
        start = start._replace(generators=generators, told=told, passes=passes)
        if visit and waits:
            return visit.bookmark._replace(start=start.start, owned=start.owned, told=told)
        is_checked = not (sampler.trusted or generators or start.start is not None)
        if not (is_checked and all(last.told.can_be_saved for last in passes[-1:])):
            return start
        owned_before = sampler.owned.only_drawn(self._owned.get(epoch - 1))
        return start._replace(through=self.handed_in(epoch - 1), owned_before=owned_before)

    def _start_of(self, epoch: int) -> Bookmark:
        """The sampler's own state and generators, for a pass over `epoch` that began now."""
        sampler, visit = self._sampler, self.now
        owned: States | None
        if visit is not None and self._is_back_at_first(visit, epoch) and self._opening:
            start, left = edited(self._opening[1].start, *_edits(visit)), self._opening[1].left
            owned = self._owned_at(epoch)
        elif visit is None or visit.epoch != epoch:
            (start, left), owned = self._state_after(visit), self._owned_at(epoch)
        elif visit.run is not None or visit.over or visit.restore is None:
            start, left = edited(visit.bookmark.start, *_edits(visit)), visit.bookmark.left
            owned = visit.bookmark.owned if visit.run is None else visit.run.owned
        else:  # The loop may have set or seeded the sampler for the coming epoch.
            edits = edits_between(visit.restore.state, sampler.get_state())
            start, left = edited(visit.bookmark.start, edits), visit.bookmark.left
            owned = (visit.bookmark.owned or {}) | self._owned_at(epoch)
        owned = sampler.owned.only_drawn(owned)
        return Bookmark(max(epoch - 1, 0), None, start, left=left, owned=owned)

    def _is_back_at_first(self, visit: Visit, epoch: int) -> bool:
        first = self._opening and self._opening[0]
        return first == epoch < visit.epoch and not self._goes_on_in(epoch)

    def _goes_on_in(self, epoch: int) -> bool:
        return self._named is not None and self._named.epoch == epoch and self._named.goes_on

    def finish(self) -> None:
        """Read as far as the epoch's furthest pass, so that a shorter one shifts no later epoch."""
        visit = self.now
        if visit is None or visit.run is None or visit.run.broken or not visit.bookmark.reached:
            return
        items, position = visit.bookmark.reached
        if position > self.handed.stop:
            visit.run.skip_to(position)
            self.handed = Step(position, position, False)
            visit.run.repeat(None if items == MAX_COUNT else items, keep_from=position)
        self.now = visit._replace(bookmark=visit.bookmark._replace(reached=None))

    def sought(self) -> None:
        """After a jump, earlier passes over the epoch have no say in where it ends."""
        if (visit := self.now) is not None:
            self.now = visit._replace(bookmark=visit.bookmark._replace(reached=None))
        self._is_sought = True

    def _reached(self, epoch: int) -> tuple[int, int] | None:
        """For a pass that starts the epoch over."""
        visit = self.now
        if visit is None or visit.epoch != epoch or self._is_sought or self._goes_on_in(epoch):
            return None
        run, earlier = visit.run, visit.bookmark.reached
        if run is None or self._sampler.trusted or self._sampler.is_table:
            return earlier
        latest = MAX_COUNT if run.exhausted else run.given, self.handed.stop
        return max(earlier or latest, latest, key=lambda reached: reached[::-1])

    def begin(self, seed: int, epoch: int, position: int, notices: Notices) -> Run:
        sampler, old, bookmark = self._sampler, self.now, self.bookmark(seed, epoch, position)
        same = old is not None and old.run is None and old.epoch == epoch and not old.over
        restore, midway = old.restore if old and same else None, bookmark.is_inside(epoch)
        told, named, heard = self._told_for(epoch), self._named, self._still_heard()
        if not midway:
            bookmark = bookmark._replace(told=told, through=bookmark.through if same else None)
            bookmark = bookmark._replace(reached=self._reached(epoch))
        is_told = midway or (old is not None and old.epoch == epoch and old.is_told)
        first, opening = self._opening or (epoch, bookmark)
        if old is not None and self._opening is not None:
            opening = opening._replace(start=edited(opening.start, *_edits(old)))
        rewound, done = self._start_to_rewind(epoch), self._passes_so_far()
        restored = old if old and old.restore and old.epoch <= epoch else None
        moves = midway or rewound is not None or restored is not None
        if heard is not None and (moves or not (self.is_named(epoch) and heard.serves(bookmark))):
            heard.take_back()
            heard = None
        if old is not None and self._is_back_at_first(old, epoch):
            self._owned = {epoch: self._owned_at(epoch)}  # The later ones may go otherwise now.
        if old is not None and (given := self.handed_in(old.epoch)):
            _remember(self._given, old.epoch, given)
        self._generators.setdefault(0, sampler.get_generators())
        _remember(self._generators, epoch, bookmark.generators)
        # From here on, a save needs no sampler.
        self.now = visit = Visit(seed, epoch, bookmark, is_told=is_told)
        self._named = self._heard = None
        self._opening, self._is_sought = (first, opening), False
        sampler.numbering.follow(epoch, bookmark.told)
        if rewound is not None and old is not None:
            rewound.rewind(sampler, old.seed, done)
        if restored is not None:
            self._catch_up(restored, seed, notices)
        self._keep_start(epoch, bookmark.passes, heard, bookmark.owned)
        if midway:
            if restore is not None:
                bookmark = self._with_edits_since(restore, visit)
            offered = bookmark.told._replace(calls=told.calls or None)
            run = resume.resume(sampler, seed, position, bookmark, offered)
        else:
            run = self._start_run(visit, old, named, heard)
        _remember(self._owned, epoch, run.owned)
        self.handed = Step(position, position, False)
        self.now = visit._replace(run=run)
        return run

    def _start_run(
        self, visit: Visit, old: Visit | None, named: _Named | None, heard: Heard | None
    ) -> Run:
        """`heard` is given if the program's calls stand, so that the run does not make them."""
        sampler, (seed, epoch, bookmark, *_) = self._sampler, visit
        unfinished = bookmark.start is not None and bool(old and old.run and not old.run.exhausted)
        if heard is not None and named is not None:
            heard.keep()
            rest = bookmark._replace(told=bookmark.told._replace(calls=named.owed))
            run = resume.start(sampler, seed, epoch, rest, False, unfinished)
            run.told, run.owned = bookmark.told, run.owned | heard.undrawn
            return run
        sampler.owned.set(bookmark.owned)
        # Loading may have effects of its own, such as an offset for the next pass.
        untouched = (old is None or old.run is not None) and sampler.get_state() == bookmark.start
        is_loaded = old is not None and old.restore and old.epoch == epoch and not old.over
        if not (untouched or is_loaded):
            sampler.set_state(bookmark.start)
        loaded = bookmark.start is not None and not untouched
        if visit.is_told and bookmark.start is not None:
            run = resume.replay(seed, bookmark, bookmark.start, sampler)
            run.start, run.resumed = bookmark.start, False
            if run.reach(1):
                return run
        return resume.start(sampler, seed, epoch, bookmark, loaded, unfinished)

    def _told_for(self, epoch: int) -> Told:
        """For a pass that began now. One that starts an epoch over repeats the program's calls."""
        sampler, named, visit = self._sampler, self._named, self.now
        told = sampler.numbering.upcoming(epoch)
        if named is not None and named.epoch == epoch:
            calls = (*named.made, *named.owed)
            is_own = sum(map(has_set_epoch, sampler.chain)) == len(calls) == 1
            usual = is_own and calls[0].arguments is None and not told.assigned
            return told._replace(calls=None if usual else calls)
        if visit is not None and visit.epoch == epoch and visit.bookmark.told.calls:
            return told._replace(calls=visit.bookmark.told.calls)
        return told

    def _progress(self) -> object:
        return self.now and self.now.run and (id(self.now.run), self.now.run.given)

    def _still_heard(self) -> Heard | None:
        heard = self._heard
        return heard if heard is not None and heard.is_latest(self._progress()) else None

    # What a sampler carries from one pass to the next.

    def _latest_pass(self) -> Pass | None:
        if (visit := self.now) is None or (run := visit.run) is None:
            return None
        listed = run.is_fixed and not self._sampler.is_one_shot
        whole = run.exhausted or listed or not self._sampler.may_carry
        return Pass(visit.epoch, None if whole else run.given, run.told)

    def _passes_so_far(self) -> Passes:
        passes, latest = self.now.bookmark.passes if self.now else (), self._latest_pass()
        if latest is None or self._sampler.may_carry:
            return with_pass(passes, latest) if latest else passes
        # These serve only to look steps up.
        return with_pass(passes, latest)[-_KEPT_EPOCHS:] if any(latest.told) else passes

    def _passes_before(self, epoch: int) -> Passes:
        visit = self.now
        if (start := self._start_to_rewind(epoch)) is not None:
            return start.passes
        if visit is None or (visit.restore is not None and epoch < visit.epoch):
            return ()
        goes_on = self._goes_on_in(epoch)
        return self._passes_so_far() if visit.epoch != epoch or goes_on else visit.bookmark.passes

    def _start_to_rewind(self, epoch: int) -> Start | None:
        """An epoch that is run again starts from the sampler as it was then."""
        if self._goes_on_in(epoch):
            return None
        return next((one for one in (self._start, self._first) if one and one.epoch == epoch), None)

    def _keep_start(
        self, epoch: int | None, passes: Passes, heard: Heard | None, owned: States | None = None
    ) -> None:
        if (sampler := self._sampler).may_carry:
            snapshot = Snapshot(sampler.chain) if heard is None else heard.snapshot()
            now = sampler.owned.get(undrawn_too=True) | (heard.undrawn if heard else {})
            self._start = Start(epoch, snapshot, now | (owned or {}), passes)
            self._first = self._first or self._start

    def _catch_up(self, visit: Visit, seed: int, notices: Notices) -> None:
        """Bring a newly built sampler to the start of the restored epoch."""
        sampler, bookmark, restore = self._sampler, visit.bookmark, visit.restore
        assert restore is not None
        self._keep_start(None, (), None, restore.owned)
        if rehearsal.needs_earlier_epochs(sampler, seed, bookmark, visit.epoch, restore.own):
            sampler.set_generators(self._generators[0])
            sampler.owned.set(restore.owned)
            rehearsal.run_earlier_epochs(sampler, seed, restore.place, bookmark)
            sampler.owned.find()
        if bookmark.through is not None and not bookmark.is_inside(visit.epoch):
            # After a seek, the sampler need not match the saved run.
            resume.repeat_last_epoch(sampler, seed, bookmark, None if visit.over else notices)

    def _with_edits_since(self, restore: _Restore, visit: Visit) -> Bookmark:
        """The bookmark, with what the loop has changed since, other than by `set_epoch`."""
        sampler, bookmark, states = self._sampler, visit.bookmark, []
        if bookmark.through is None or (live := sampler.get_state()) == restore.state:
            return bookmark
        for state in (restore.state, live):
            sampler.set_state(state)
            sampler.caller(visit.seed, visit.epoch)(tell_epoch, sampler.chain, visit.epoch)
            states.append(sampler.get_state())
        if (edits := edits_between(*states)) is None:
            return bookmark
        update = Update(bookmark.through.position, edits)
        return bookmark._replace(updates=bookmark.updates.plus(update, 0))

    def _owned_at(self, epoch: int) -> States:
        """In an epoch that it has not been in, a sampler's generators go on as they are."""
        owned = self._sampler.owned
        if (states := self._owned.get(epoch)) is None and owned.drawn:
            owned.find()
        return owned.get() if states is None else states

    def _state_after(self, visit: Visit | None) -> tuple[Any, bool]:
        """`Bookmark.start` and `.left` for another epoch, however far `visit` was read ahead."""
        sampler = self._sampler
        if visit is None or sampler.stateful is None:
            return sampler.get_state(), False
        seed, epoch, bookmark, run = visit[:4]
        if run is None:
            if not bookmark.is_inside(epoch):
                return sampler.get_state(), bookmark.left
            length, fresh = sampler.promise(seed, epoch), None
        else:
            length, fresh = run.promised, run.steering.fresh_edits()
            is_through = self.handed.last or self.handed.stop >= run.pulled
            if run.exhausted and (length is not None or is_through):
                return sampler.get_state(), False
            bookmark = bookmark._replace(
                start=run.start, updates=run.steering.updates, owned=run.owned, told=run.told
            )
        if length is not None and bookmark.start is not None:  # The pass counts as finished.
            twin = sampler.copy()
            twin.owned.set(bookmark.owned)
            rest = Run(twin, seed, epoch, bookmark.told, in_bulk=True).load(
                bookmark.start, bookmark.updates
            )
            rest.skip_to()
            rest.catch_up()
            return edited(twin.get_state(), fresh), False
        if self._goes_on is None:
            self._goes_on = rehearsal.goes_on(sampler, seed, epoch)
        if not self._goes_on or run is None or sampler.stateful is not sampler.top:
            return sampler.get_state(), not self._goes_on
        # It may be endless, so it goes on after the last batch handed over.
        return edited(run.state_at(self.handed.stop), fresh), False


def _inside(run: Run, position: int, bookmark: Bookmark) -> Bookmark:
    sampler, only_drawn = run.sampler, run.sampler.owned.only_drawn
    bookmark = bookmark._replace(start=run.start, owned=only_drawn(run.owned))
    if sampler.stateful is None:
        return bookmark._replace(through=run.prefix(position))
    # In this order, each part covers those before it, though another thread may be pulling.
    pull, tip = run.pull_at(position), run.tip
    edits, updates = run.steering.fresh_edits(), run.steering.updates
    if edits is not None and not run.broken and tip == run.tip:
        updates = updates.plus(Update(tip.position, edits), run.first)
    bookmark = bookmark._replace(through=tip, updates=updates)
    if sampler.stateful is sampler.top and pull.state is not None:
        owned = only_drawn(pull.owned)
        bookmark = bookmark._replace(base=pull.start, own=pull.state, owned_at_base=owned)
    elif not updates.log:
        return bookmark
    latest = edited(run.state_at(position), edits)
    return bookmark if latest == bookmark.own else bookmark._replace(latest=latest)


def _edits(visit: Visit) -> list[Any]:
    """All that the loop has changed in this visit."""
    if visit.run is None:
        return [update.edits for update in visit.bookmark.updates.log]
    fresh = visit.run.steering.fresh_edits()
    return [*(update.edits for update in visit.run.steering.updates.log), fresh]


def _remember(by_epoch: dict[int, Any], epoch: int, value: Any) -> None:
    by_epoch[epoch] = value
    if len(by_epoch) > _KEPT_EPOCHS:
        # The first is kept, to wind forward from.
        del by_epoch[min(number for number in sorted(by_epoch)[1:] if number != epoch)]
