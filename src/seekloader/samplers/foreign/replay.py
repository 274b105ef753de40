"""Other people's samplers as a `Sampling`: run under the epoch's seed, and run again to resume."""

import copy
from collections.abc import Iterator, Sized
from contextlib import suppress
from typing import Any

from seekloader.core.dealing import Layout, Step, count_steps
from seekloader.core.errors import MAX_COUNT, Notices, StateError
from seekloader.core.history import Place
from seekloader.core.state import START_OVER, Identity, State, damaged
from seekloader.samplers.foreign import resume
from seekloader.samplers.foreign.bookmark import Bookmark, decode_bookmark
from seekloader.samplers.foreign.early import EarlyEpoch, tell_without_drawing
from seekloader.samplers.foreign.neighbours import Neighbours
from seekloader.samplers.foreign.run import Run
from seekloader.samplers.foreign.sampler import CannotCopy, ForeignSampler
from seekloader.samplers.foreign.visits import Visits
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.sampling import Pace, Sampling

_PROBE, _OPENING = 4096, 64


class ReplaySampling(Sampling):
    """`unit` is what a position counts."""

    pure = False

    def __init__(self, sampler: ForeignSampler, rows: int, unit: str) -> None:
        self.sampler, self.batched, self._rows, self._unit = sampler, sampler.batched, rows, unit
        by_state = "sampler-state" if sampler.stateful is sampler.top else "replay"
        self.resume = "exact" if sampler.trusted else by_state
        self.notices = Notices()
        self._visits, self._neighbours = Visits(sampler), Neighbours(sampler, rows)
        self._looked: tuple[int, int, Run] | None = None
        self._early = EarlyEpoch()
        self._end_checked: tuple[Layout, bool | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_looked": None}

    def stand_ins(self, epoch: int | None = None) -> dict[int, Any]:
        """For `copy.deepcopy`: a copy of the sampler, as a running `epoch` found it."""
        own = self.sampler
        twin = own.copy(None if epoch is None else self._visits.tables_before(epoch))
        parts = zip([own, *own.chain], [twin, *twin.chain], strict=False)
        return {id(part): copied for part, copied in parts}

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
        restored = visit and visit.restore and not visit.over and visit.restore.place == place
        # Saved in this layout, a last step is known for one, unless a `__len__` promised more.
        may_overstate = isinstance(sampler.top, Sized) and not (sampler.trusted or sampler.is_table)
        relaid = layout.drop_last and place.dealt_in(layout) is not place
        if not (restored and (may_overstate or relaid)):
            return False
        if self._end_checked is None or self._end_checked[0] != layout:
            self._end_checked = layout, None
            with suppress(Exception):  # It has no copy, or the loop has yet to set it up.
                self._end_checked = layout, self._twin().course(seed, place).step(layout) is None
        return self._end_checked[1]

    def open(self, seed: int, epoch: int, position: int) -> Run:
        visit, run = self._visits.now, self._visits.run_at(epoch, position)
        unusable = visit is None or run is None or run.broken or visit.seed != seed
        # A peek's batch is given again, unless the loop has steered the sampler since.
        if (
            run is None
            or unusable
            or (not (position or run.in_bulk) and run.steering.has_changed())
        ):
            # A copy of the loader, or a retry after an error, is checked like any resume.
            run = self._visits.begin(seed, epoch, position, self.notices)
        run.skip_to(position)
        return run

    def pace(self, layout: Layout) -> Pace:
        run = self._run
        if run.in_bulk or run.is_fixed:
            return "free"
        return (
            "ahead" if run.reads_ahead(layout) and not self.sampler.is_expected_ahead else "steady"
        )

    def review(self, step: Step | None, layout: Layout, prefetches: bool, chosen: bool) -> None:
        run = self._run
        harmless = prefetches or run.in_bulk or run.is_fixed or self.sampler.is_expected_ahead
        run.steering.is_watched = not harmless and step is not None and run.pulled > step.stop
        if run.steering.came_late:
            self.notices.tell(
                "steered late",
                f"The loop has changed {self.sampler.name}, and that takes effect later than in "
                "torch's loader, because the sampler is read ahead, for the end of its epoch or "
                'for substitutes. Give it a __len__ that is right, and leave tail="pad" and '
                "max_errors=0.",
            )
        if step is None or step.last:
            self._check_length(run, layout)
        if step and not chosen and (message := self._neighbours.review(run, step, layout)):
            self.notices.tell("neighbours parted", message)

    def fingerprint(self, step: Step) -> int | None:
        return self._run.prefix(step.stop).fingerprint

    def opening(self, seed: int, epoch: int) -> int | None:
        try:
            run = self._start_copy(self.sampler, seed, epoch, self._visits.bookmark(seed, epoch, 0))
        except CannotCopy:
            return None
        return run.prefix(run.reach(_OPENING)).fingerprint

    def handed(self, step: Step) -> None:
        self._run.release(step.start)  # The cursor may yet stay at the step's start.
        self._visits.handed = step

    def forget(self, sought: bool) -> None:
        visit, self._looked = self._visits.now, None
        # What has been read of an iterator cannot be read from it again, nor a shuffle be undone.
        once = isinstance(self.sampler.top, Iterator) or (
            visit is not None and visit.epoch == self._early.withheld
        )
        unread = once and not self._visits.handed.stop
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
        bookmark, sampler, length = decode_bookmark(saved), self.sampler, self.length()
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
            if position and bookmark.owned:
                self.notices.tell(
                    "another rank's generators",
                    f"This state holds another rank's generators of {sampler.name}. This rank's "
                    "are brought there by a replay that cannot be checked, and is right only if "
                    "they were seeded as in the saved run. Save loader.gather_state() instead.",
                )
            bookmark = Bookmark(state.place.epoch, bookmark.generators)
        self._visits.restore(state.seed, state.place, bookmark, own)
        self._looked = self._end_checked = None

    def appended(self, state: State) -> State:
        def unmeasured(saved: Any) -> Any:
            """Over more rows, the sampler can repeat neither its length nor an earlier epoch."""
            return decode_bookmark(saved)._replace(length=None, through=None).encode()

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
        twin = copy.deepcopy(self, self.stand_ins())
        twin.notices.silent = True
        return twin

    def _told_of(self, seed: int, epoch: int) -> ForeignSampler:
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
            self.sampler.length_is_wrong = True
            self.notices.tell(
                "sampler's length",
                f"{self.sampler.name} has a length of {claimed}, but yielded {run.given} times in "
                f"epoch {visit.epoch}. So len(loader) is wrong, as is a schedule or a count of "
                "steps made from it. Correct its __len__, or remove it.",
            )

    def _run_copy(self, seed: int, epoch: int) -> Run:
        visits, origin = self._visits, self.sampler
        bookmark = visits.bookmark(seed, epoch, 0)
        reached = -1 if visits.now is None else visits.now.epoch + visits.handed.last
        if epoch > reached and (looked := self._looked) and looked[:2] == (seed, epoch - 1):
            # A later epoch begins where the copy that was run through the one before stands.
            origin = looked[2].sampler
            bookmark = Bookmark(epoch, bookmark.generators)
        current = visits.run_at(epoch, MAX_COUNT)

        def fresh_run(origin: ForeignSampler) -> Run:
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
        origin: ForeignSampler,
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
