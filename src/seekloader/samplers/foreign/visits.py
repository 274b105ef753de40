"""Which epoch a foreign sampler is in, and how it gets to another place."""

from typing import Any, NamedTuple

from seekloader.core.dealing import Step
from seekloader.core.errors import MAX_COUNT, Notices
from seekloader.core.history import Place
from seekloader.samplers.foreign import rehearsal, resume
from seekloader.samplers.foreign.bookmark import Bookmark
from seekloader.samplers.foreign.chain import tell_epoch
from seekloader.samplers.foreign.owned import States
from seekloader.samplers.foreign.prefix import Prefix
from seekloader.samplers.foreign.run import Run
from seekloader.samplers.foreign.sampler import ForeignSampler
from seekloader.samplers.foreign.stock_generators import generators_at
from seekloader.samplers.foreign.updates import Update, edited, edits_between

_KEPT_EPOCHS = 64


class _Restore(NamedTuple):
    place: Place
    state: Any
    """What the sampler said of its own state right afterwards."""
    owned: States
    """Its generators as they were built."""
    own: bool
    """Whether this rank saved the state."""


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


class Visits:
    """Every run begins from the bookmark that a state would hold, as a resumed one does."""

    def __init__(self, sampler: ForeignSampler) -> None:
        self._sampler = sampler
        self.now: Visit | None = None
        self.handed = Step(0, 0, False)
        """The latest step of this visit."""
        self._given: dict[int, Prefix] = {}  # what each earlier epoch handed over
        self._generators: dict[int, Any] = {}  # at each epoch's start
        self._owned: dict[int, States] = {}  # likewise
        self._goes_on: bool | None = None
        self._tables: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_tables": None}

    def tables_before(self, epoch: int) -> Any:
        """The sampler as the running pass found it, unless the loop has just steered it."""
        run = self.run_at(epoch, MAX_COUNT)
        return None if run is None or run.steering.has_changed() else self._tables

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

    def restore(self, seed: int, place: Place, bookmark: Bookmark, own: bool) -> None:
        sampler = self._sampler
        sampler.owned.find()
        built = sampler.owned.get(undrawn_too=True)
        resume.load(sampler, bookmark)
        origin = self._generators.get(0, sampler.get_generators())
        self._generators, self._owned = {0: origin, place.epoch: bookmark.generators}, {}
        self._given = {bookmark.epoch: bookmark.through} if bookmark.through else {}
        self.handed = Step(0, 0, False)
        restore = _Restore(place, sampler.get_state(), built, own)
        self.now = Visit(seed, place.epoch, bookmark, restore=restore)

    def bookmark(self, seed: int, epoch: int, position: int) -> Bookmark:
        """How a sampler gets to this place. The sampler is asked only where it stands still."""
        sampler, visit = self._sampler, self.now
        before = visit.run if visit is not None and visit.epoch == epoch - 1 else None
        generators = generators_at(sampler, seed, epoch, dict(self._generators), before)
        if visit is not None and position and (run := self.run_at(epoch, position)):
            return _inside(run, position, Bookmark(epoch, generators, left=visit.bookmark.left))
        owned: States | None
        if visit is None or visit.epoch != epoch:
            (start, left), owned = self._state_after(visit), self._owned_at(epoch)
        elif visit.run is not None or visit.over:
            start, left = edited(visit.bookmark.start, *_edits(visit)), visit.bookmark.left
            owned = visit.bookmark.owned if visit.run is None else visit.run.owned
        elif visit.restore is None or visit.bookmark.is_inside(epoch):
            return visit.bookmark
        else:  # The loop may have set or seeded the sampler for the coming epoch.
            edits = edits_between(visit.restore.state, sampler.get_state())
            start, owned = edited(visit.bookmark.start, edits), visit.bookmark.owned
            return visit.bookmark._replace(start=start, owned=(owned or {}) | self._owned_at(epoch))
        only_drawn = sampler.owned.only_drawn
        bookmark = Bookmark(
            max(epoch - 1, 0), generators, start, left=left, owned=only_drawn(owned)
        )
        if sampler.trusted or generators or start is not None:
            return bookmark
        owned_before = only_drawn(self._owned.get(epoch - 1))
        return bookmark._replace(through=self.handed_in(epoch - 1), owned_before=owned_before)

    def begin(self, seed: int, epoch: int, position: int, notices: Notices) -> Run:
        sampler, old, bookmark = self._sampler, self.now, self.bookmark(seed, epoch, position)
        same = old is not None and old.run is None and old.epoch == epoch and not old.over
        restore, midway = old.restore if old and same else None, bookmark.is_inside(epoch)
        if not (midway or same):
            bookmark = bookmark._replace(through=None)  # This very sampler has just given it.
        if old is not None and (given := self.handed_in(old.epoch)):
            _remember(self._given, old.epoch, given)
        self._generators.setdefault(0, sampler.get_generators())
        _remember(self._generators, epoch, bookmark.generators)
        self.now = visit = Visit(seed, epoch, bookmark)  # From here on, a save needs no sampler.
        if old is not None and old.restore is not None and old.epoch == epoch:
            self._run_earlier_epochs(old._replace(seed=seed), old.restore)
        if midway:
            self._keep_tables()
            if restore is not None:
                bookmark = self._with_edits_since(restore, visit)
            run = resume.resume(sampler, seed, position, bookmark, notices)
        else:
            if bookmark.through is not None:
                resume.repeat_last_epoch(sampler, seed, bookmark, notices)
            sampler.owned.set(bookmark.owned)
            # Loading may have effects of its own, such as an offset for the next pass.
            ran = old is None or old.run is not None
            untouched = ran and sampler.get_state() == bookmark.start
            if not untouched and restore is None:
                sampler.set_state(bookmark.start)
            loaded = bookmark.start is not None and not untouched
            self._keep_tables()
            run = resume.start(sampler, seed, epoch, bookmark, loaded)
        _remember(self._owned, epoch, run.owned)
        self.handed = Step(position, position, False)
        self.now = visit._replace(run=run)
        return run

    def _keep_tables(self) -> None:
        self._tables = self._sampler.tables() if self._sampler.may_carry else None

    def _run_earlier_epochs(self, visit: Visit, restore: _Restore) -> None:
        sampler, (seed, epoch, bookmark, *_) = self._sampler, visit
        if not (sampler.may_carry and bookmark.epoch and (bookmark.through or not restore.own)):
            return
        if rehearsal.needs_earlier_epochs(sampler, seed, bookmark, epoch):
            sampler.set_generators(self._generators[0])
            sampler.owned.set(restore.owned)
            rehearsal.run_earlier_epochs(sampler, seed, restore.place, bookmark.epoch)
            sampler.owned.find()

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
            if run.exhausted and (length is not None or self.handed.last):
                return sampler.get_state(), False
            bookmark = bookmark._replace(
                start=run.start, updates=run.steering.updates, owned=run.owned
            )
        if length is not None and bookmark.start is not None:  # The pass counts as finished.
            twin = sampler.copy()
            twin.owned.set(bookmark.owned)
            rest = Run(twin, seed, epoch, in_bulk=True).load(bookmark.start, bookmark.updates)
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
