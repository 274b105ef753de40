"""Other people's samplers as a `Sampling`: run under the epoch's seed, and run again to resume."""

from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from typing import Any

from seekloader.errors import MAX_COUNT, START_OVER, Notices, StateError, damaged
from seekloader.objects.copies import StandIns, copy_for_look
from seekloader.objects.sized import length_of
from seekloader.orders.dealing import Layout, Step, count_steps, next_step
from seekloader.samplers.custom import rehearsal, resume
from seekloader.samplers.custom.bookmark import Bookmark, decode_bookmark
from seekloader.samplers.custom.early import EarlyEpoch, tell_without_drawing
from seekloader.samplers.custom.numbering import Call, Numbering
from seekloader.samplers.custom.run import Run
from seekloader.samplers.custom.sampler import CannotCopy, CustomSampler
from seekloader.samplers.custom.visits import Visits
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.sampling import Pace, Sampling
from seekloader.state.format import Identity, State
from seekloader.state.history import Place

_PROBE, _OPENING = 4096, 64
_KEPT_STEPS = 64  # of an iterator, so that a look at the data loses none


class ReplaySampling(Sampling):
    """`unit` is what a position counts."""

    pure = False

    def __init__(self, sampler: CustomSampler, dataset: Any, unit: str) -> None:
        self.sampler, self.batched, self._unit = sampler, sampler.batched, unit
        self._dataset, self._rows = dataset, length_of(dataset)
        by_state = "sampler-state" if sampler.stateful is sampler.top else "replay"
        self.resume = "exact" if sampler.trusted else by_state
        self.notices = Notices()
        self._visits = Visits(sampler)
        self._looked: tuple[int, int, Run] | None = None
        self._early = EarlyEpoch()
        self._end_checked: tuple[Layout, bool | None] | None = None
        self._scout: tuple[Run, Run | None] | None = None  # a run, and that of a copy beside it
        self._steps = 0  # of the latest run

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_looked": None, "_scout": None}

    @property
    def numbering(self) -> Numbering:
        return self.sampler.numbering

    def stand_ins(self, epoch: int | None = None) -> StandIns:
        """For `copy_for_look`: a copy of the sampler, as a running `epoch` found it."""
        own = self.sampler
        if (twin := self._visits.unnamed()) is own:
            twin = own.copy(None if epoch is None else self._visits.tables_before(epoch))
        parts = zip([own, *own.chain], [twin, *twin.chain], strict=False)
        return {id(part): copied for part, copied in parts}

    def hear(
        self,
        seed: int,
        epoch: int,
        call: Call,
        make: Callable[[], Any],
        unreached: Callable[[], list[Call]],
        goes_on: bool,
    ) -> Any:
        """Make the program's `call` of `set_epoch`, for a pass over `epoch`."""
        self._looked = None
        return self._visits.hear(seed, epoch, call, make, unreached, goes_on)

    def catch_up(self, seed: int, place: Place) -> None:
        """Bring the sampler to a restored place from which no batch will come."""
        visit, sampler = self._visits.now, self.sampler
        if visit is None or visit.over:
            return
        spent = self._end_checked is not None and self._end_checked[1]
        looked = visit.run is not None and sampler.may_carry and not sampler.is_one_shot
        if visit.run is not None:  # A look has taken a batch that does not count.
            self._visits.handed = Step(place.position, place.position, False)
        if spent or sampler.may_carry or visit.bookmark.owned or visit.bookmark.reached:
            with suppress(StateError):  # The rest of that epoch is not asked for.
                if looked:
                    self._visits.begin(seed, *place[:2], self.notices)
                run = self.open(seed, *place[:2])
                if spent:
                    self._visits.handed = Step(place.position, run.skip_to(), True)

    def leave(self, epoch: int) -> None:
        """No pass is running, and the next is over `epoch`."""
        if (visit := self._visits.now) is not None and visit.epoch < epoch:
            self._visits.finish()

    def announce(self, seed: int, epoch: int) -> bool:
        """Tell the sampler of a coming epoch, unless that would change the order; say if it was."""
        self._early.tell(self.sampler, seed, epoch)
        return self._early.withheld is None

    def announce_as_saved(self, seed: int, place: Place) -> None:
        """Tell it of a withheld epoch after all, if only that leads to the restored place."""

        def leads_there(told: bool) -> bool:
            twin = self._twin()
            if told:
                tell_without_drawing(twin.sampler, seed, place.epoch)
            with suppress(StateError):
                return twin.open(seed, *place[:2]) is not None
            return False

        with suppress(CannotCopy):
            midway = place.position and place.epoch == self._early.withheld
            if midway and not leads_there(told=False) and leads_there(told=True):
                tell_without_drawing(self.sampler, seed, place.epoch)

    def identity(self) -> Identity:
        self._rows = self._rows or length_of(self._dataset) or 0  # It may have been set up late.
        return Identity("replay", self._rows, {"sampler": self.sampler.name, "unit": self._unit})

    def follows_seed(self) -> bool:
        natives = (part for part in self.sampler.chain if isinstance(part, NativeSampler))
        return self.sampler.draws or any(native.shuffle for native in natives)

    def length(self) -> int | None:
        known = self.sampler.trusted and self._unit == "sample" and not self.batched
        return len(self.sampler.top) if known else None

    def count(self, seed: int, epoch: int, position: int, layout: Layout, rank: int) -> int:
        if not isinstance(self.sampler.top, Sized):
            name = self.sampler.name
            raise TypeError(f"The loader has no length, because {name} has no __len__.")
        if self.batched and position:
            position = self.open(seed, epoch, position).batches_before(position)
        length = self._told_of(seed, epoch).count(seed, epoch)
        return count_steps(max(length - position, 0), layout, rank)

    def is_spent(self, seed: int, place: Place, layout: Layout) -> bool | None:
        visit, sampler = self._visits.now, self.sampler
        if place.backlog.rows or sampler.trusted or sampler.is_table:
            # Saved in this layout, their last step is known for one.
            if not (layout.drop_last and place.dealt_in(layout) is not place):
                return False
        elif (run := self._visits.run_at(*place[:2])) is not None:
            return self._ends_at(run, seed, place, layout)
        if not (visit and visit.restore and not visit.over and visit.restore.place == place):
            return False
        if self._end_checked is None or self._end_checked[0] != layout:
            self._end_checked = layout, None
            with suppress(Exception):  # It has no copy, or the loop has yet to set it up.
                self._end_checked = layout, self._twin().queue(seed, place).step(layout) is None
        return self._end_checked[1]

    def _ends_at(self, run: Run, seed: int, place: Place, layout: Layout) -> bool:
        """A sampler with no length is not read ahead, so a copy is, once somebody asks."""
        epoch, position = place[:2]
        if run.exhausted:
            return next_step(run, position, layout) is None
        if run.promised is not None or run.pulled > position:
            return False
        with suppress(Exception):  # It has no copy.
            if self._scout is None or self._scout[0] is not run:
                self._scout = run, None
                if not self.sampler.may_share_a_stream():
                    origin = self.sampler.copy(self._visits.tables_before(epoch))
                    bookmark = self._visits.bookmark(seed, epoch, 0)._replace(told=run.told)
                    self._scout = run, self._start_copy(origin, seed, epoch, bookmark)
            scout = self._scout[1]
            if scout is not None and scout.repeats(run.prefix(position), position):
                scout.release(position)
                return next_step(scout, position, layout) is None
        self._scout = run, None
        return False

    def open(self, seed: int, epoch: int, position: int) -> Run:
        visit, run = self._visits.now, self._visits.run_at(epoch, position)
        reseeded = visit is not None and visit.seed != seed and not self.sampler.is_one_shot
        # A peek's batch is given again, unless the loop has steered the sampler since.
        is_named = self._visits.is_named(epoch)
        steered = run is not None and not position and (is_named or run.steering.has_changed())
        if run is None or run.broken or reseeded or steered:
            # A copy of the loader, or a retry after an error, is checked like any resume.
            run, self._steps = self._visits.begin(seed, epoch, position, self.notices), 0
        elif is_named:
            self._visits.unname()
        run.skip_to(position, keep_from=0 if self._keeps_pulls else MAX_COUNT)
        return run

    @property
    def _keeps_pulls(self) -> bool:
        return self._steps < _KEPT_STEPS and self.sampler.is_one_shot

    def pace(self, layout: Layout) -> Pace:
        run = self._run
        if run.in_bulk or run.is_fixed:
            return "free"
        return (
            "ahead" if run.reads_ahead(layout) and not self.sampler.is_expected_ahead else "steady"
        )

    def review(self, step: Step | None, layout: Layout, prefetches: bool) -> None:
        run = self._run
        harmless = prefetches or run.in_bulk or run.is_fixed or self.sampler.is_expected_ahead
        run.steering.is_watched = not harmless and step is not None and run.pulled > step.stop
        if run.steering.came_late:
            self.notices.warn_once(
                "steered late",
                f"The loop has changed {self.sampler.name}, and that takes effect later than in "
                "torch's loader, because the sampler is read ahead, for substitutes or for the "
                'uneven end of its epoch. No sample is lost. Leave tail="pad" and max_errors=0.',
            )
        if step is None or step.last:
            self._check_length(run, layout)

    def fingerprint(self, step: Step) -> int | None:
        return self._run.prefix(step.stop).fingerprint

    def opening(self, seed: int, epoch: int) -> int | None:
        try:
            run = self._start_copy(self._visits.unnamed(), seed, epoch, self._bookmark(seed, epoch))
        except CannotCopy:
            return None
        return run.prefix(run.reach(_OPENING)).fingerprint

    def handed(self, step: Step) -> None:
        self._steps += 1
        if not self._keeps_pulls:
            self._run.release(step.start)  # The cursor may yet stay at the step's start.
        self._visits.handed = step

    def forget(self, sought: bool) -> None:
        if sought:
            self._visits.sought()
        visit, self._looked = self._visits.now, None
        # What has been read of an iterator cannot be read from it again, nor a shuffle be undone.
        once = isinstance(self.sampler.top, Iterator) or (
            visit is not None and visit.epoch == self._early.withheld
        )
        unread = once and not self._visits.handed.stop
        if visit is not None and visit.run is not None and self._keeps_pulls:
            return
        if visit is not None and (not unread if visit.run else sought):
            self._visits.now = visit._replace(over=True)

    def look(self, seed: int, epoch: int) -> Run:
        if self._looked is None or self._looked[:2] != (seed, epoch):
            self._looked = (seed, epoch, self._run_copy(seed, epoch))
        return self._looked[2]

    def save(self, place: Place) -> Any:
        while True:
            visit = self._visits.now
            bookmark = self._visits.bookmark(
                visit.seed if visit else 0, place.epoch, place.position
            )
            if visit is self._visits.now:  # Else another thread has set the sampler going.
                return bookmark._replace(length=self.length()).encode()

    def restore(self, state: State, saved: Any, own: bool) -> None:
        sampler, length = self.sampler, self.length()
        bookmark = decode_bookmark(saved, len(sampler.chain)).renamed(sampler.owned.find())
        position = state.place.position
        if own and None not in (length, bookmark.length) and length != bookmark.length:
            raise StateError(
                f"The saved {sampler.name} gave {bookmark.length} samples an epoch, and this one "
                f"gives {length}. Build it as in the saved run. {START_OVER}"
            )
        if length is not None and position > length:
            raise damaged(f"position {position} is not inside an epoch of {length}")
        if not own:
            if sampler.stateful is not None or sampler.generators:
                raise StateError(
                    f"This state comes from another rank or world size, and {sampler.name} splits "
                    "the data itself and has a state of its own, which may differ by rank. Save "
                    "and load each rank's own state, or let the loader split the data."
                )
            # The rank that saved it does the checking, and this one has generators of its own.
            owns = position and bookmark.owned
            if owns and not rehearsal.seeded_alike(sampler, state.seed, state.place, bookmark):
                raise StateError(
                    f"This state holds another rank's generators of {sampler.name}, and this "
                    "rank's are seeded otherwise, so its place in the epoch cannot be found again. "
                    "Save loader.gather_state(), or give each rank its own state back."
                )
            told, passes = bookmark.told, bookmark.passes
            bookmark = Bookmark(state.place.epoch, bookmark.generators, told=told, passes=passes)
        if not self._holds(state.place, bookmark):
            self._visits.restore(state.seed, state.place, bookmark, own)
        self._looked = self._end_checked = None

    def _holds(self, place: Place, bookmark: Bookmark) -> bool:
        """Whether an iterator has been read up to `place` by a look, and cannot be read again."""
        visit, run = self._visits.now, self._visits.run_at(*place[:2])
        if visit is None or run is None or not self.sampler.is_one_shot:
            return False
        through = bookmark.through if bookmark.is_inside(place.epoch) else None
        same_past = visit.bookmark.passes == bookmark.passes
        return same_past and (through is None or run.repeats(through, keep_from=run.first))

    def appended(self, state: State) -> State:
        def unmeasured(saved: Any) -> Any:
            """Over more rows, the sampler can repeat neither its length nor an earlier epoch."""
            bookmark = decode_bookmark(saved, len(self.sampler.chain))
            return bookmark._replace(length=None, through=None, passes=()).encode()

        ranks = [
            {**entry, "sampler": unmeasured(entry["sampler"])} if "sampler" in entry else entry
            for entry in state.ranks
        ]
        extra = state.extra and unmeasured(state.extra)
        return super().appended(state)._replace(extra=extra, ranks=tuple(ranks))

    @property
    def _run(self) -> Run:
        """That of the pass under way."""
        visit = self._visits.now
        assert visit is not None and visit.run is not None
        return visit.run

    def _twin(self) -> "ReplaySampling":
        """A copy to run on from here. It tells nobody."""
        twin = copy_for_look(self, self.stand_ins())
        twin.notices.silent = True
        return twin

    def _told_of(self, seed: int, epoch: int) -> CustomSampler:
        """The sampler to ask for a length, which may depend on an epoch that it was not told of."""
        visit = self._visits.now
        here = visit if visit is not None and visit.epoch == epoch else None
        if epoch != self._early.withheld or (here and here.run):
            return self.sampler
        position = here.restore.place.position if here and here.restore else 0
        try:
            return self._twin().open(seed, epoch, position).sampler
        except CannotCopy:  # The coming pass takes this run over, so it is still told only once.
            return self.open(seed, epoch, position).sampler

    def _check_length(self, run: Run, layout: Layout) -> None:
        visit = self._visits.now
        counted = run.exhausted and not (run.resumed or self.sampler.trusted)
        if not counted or run.claimed is None or visit is None:
            return
        steps = count_steps(run.given, layout)
        if steps == count_steps(run.claimed, layout):
            return
        # It may know its length only once it has run, or the loop may have changed it.
        claimed, run.claimed = self.sampler.promise(visit.seed, visit.epoch), None
        if claimed is not None and steps != count_steps(claimed, layout):
            self.notices.warn_once(
                "sampler's length",
                f"{self.sampler.name} has a length of {claimed}, but yielded {run.given} times in "
                f"epoch {visit.epoch}. So len(loader) is wrong, as is a schedule or a count of "
                "steps made from it. Correct its __len__, or remove it.",
            )

    def _bookmark(self, seed: int, epoch: int) -> Bookmark:
        """For a copy that is to run a whole epoch."""
        return self._visits.bookmark(seed, epoch, 0)._replace(told=self._visits.told_in(epoch))

    def _run_copy(self, seed: int, epoch: int) -> Run:
        visits, origin = self._visits, self._visits.unnamed()
        bookmark = self._bookmark(seed, epoch)
        reached = -1 if visits.now is None else visits.now.epoch + visits.handed.last
        if epoch > reached and (looked := self._looked) and looked[:2] == (seed, epoch - 1):
            # A later epoch begins where the copy that was run through the one before stands.
            origin = looked[2].sampler
            bookmark = Bookmark(epoch, bookmark.generators, told=bookmark.told)
        current = visits.run_at(epoch, MAX_COUNT)

        def fresh_run(origin: CustomSampler) -> Run:
            if current is None or not current.steering.updates.log:
                return self._start_copy(origin, seed, epoch, bookmark, in_bulk=True)
            steered = bookmark._replace(epoch=epoch, updates=current.steering.updates)
            return resume.replay(seed, steered, current.start, origin.copy())

        if origin.trusted:
            return fresh_run(origin)
        # Either it must give what it is known to have given, or the same twice running.
        prefix = visits.handed_in(epoch) or (run := fresh_run(origin)).prefix(run.reach(_PROBE))
        repeats = (run := fresh_run(origin)).repeats(prefix, keep_from=0)
        if not repeats and (tables := visits.tables_before(epoch)) is not None:
            repeats = (run := fresh_run(origin.copy(tables))).repeats(prefix, keep_from=0)
        if not repeats:
            raise ValueError(
                f"{origin.name} gives another order when epoch {epoch} is run again, so its steps "
                f"cannot be looked up. {resume.REPEATABLE} Or log loader.last_batch."
            )
        run.in_bulk = True
        return run

    def _start_copy(
        self,
        origin: CustomSampler,
        seed: int,
        epoch: int,
        bookmark: Bookmark,
        in_bulk: bool = False,
    ) -> Run:
        twin = origin.copy()
        twin.owned.set(bookmark.owned)
        if loads := bookmark.start not in (None, twin.get_state()):
            twin.set_state(bookmark.start)
        run = resume.start(twin, seed, epoch, bookmark, loads)
        run.in_bulk |= in_bulk
        return run
