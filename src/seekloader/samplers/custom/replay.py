"""Other people's samplers as a `Sampling`: run under the epoch's seed, and run again to resume."""

from collections.abc import Iterator, Sized
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from seekloader.errors import MAX_COUNT, START_OVER, Notices, StateError, damaged
from seekloader.objects.copies import StandIns, copy_for_look
from seekloader.objects.recognise import length_of
from seekloader.orders.dealing import Layout, Step, count_steps, next_step
from seekloader.samplers.custom import resume
from seekloader.samplers.custom.calls import ProgramCall
from seekloader.samplers.custom.epochs import SamplerEpochs, tell_epoch
from seekloader.samplers.custom.feed import IndexFeed
from seekloader.samplers.custom.resume_point import Prefix, ResumePoint
from seekloader.samplers.custom.sampler import CannotCopy, CustomSampler
from seekloader.samplers.custom.seeker import Seeker
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.sampling import Pace, Sampling
from seekloader.state.format import Identity, State
from seekloader.state.history import Place

_PROBE = 4096  # samples that two copies must agree on
_KEPT_STEPS = 64  # of an iterator, so that a look at the data loses none


class _LookedUp(NamedTuple):
    """The latest epoch that was looked up, on a copy of the sampler."""

    seed: int
    epoch: int
    feed: IndexFeed


class _EndCheck(NamedTuple):
    """Whether a restored place has no step left in a layout. None if that is unknown."""

    layout: Layout
    is_spent: bool | None


class _Lookahead(NamedTuple):
    """The running pass, and that of a copy which is read ahead beside it, if it has one."""

    feed: IndexFeed
    ahead: IndexFeed | None = None


class ReplaySampling(Sampling):
    """`unit` is what a position counts. Whatever only looks at the order runs on a copy."""

    pure = False

    def __init__(self, sampler: CustomSampler, dataset: Any, unit: str) -> None:
        self.sampler, self.batched, self._unit = sampler, sampler.batched, unit
        self._dataset, self._rows = dataset, length_of(dataset)
        by_state = "sampler-state" if sampler.stateful is sampler.top else "replay"
        self.resume = "exact" if sampler.trusted else by_state
        self.notices = Notices()
        self._seeker = Seeker(sampler)
        self._looked: _LookedUp | None = None
        self._may_tell_twice: bool | None = None
        self._withheld: int | None = None  # a coming epoch that the sampler could not be told of
        self._end_checked: _EndCheck | None = None
        self._lookahead: _Lookahead | None = None
        self._steps = 0  # of the latest pass

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_looked": None, "_lookahead": None}

    @property
    def epochs(self) -> SamplerEpochs:
        return self.sampler.epochs

    def stand_ins(self, epoch: int | None = None) -> StandIns:
        """For `copy_for_look`: a copy of the sampler, as a running `epoch` found it."""
        own = self.sampler
        if (copied := self._seeker.calls.sampler_without()) is own:
            copied = own.copy(None if epoch is None else self._seeker.snapshot_before(epoch))
        parts = zip([own, *own.chain], [copied, *copied.chain], strict=False)
        return {id(part): stand_in for part, stand_in in parts}

    def call_set_epoch(self, seed: int, call: ProgramCall) -> Any:
        """Make a call of the program's, for the coming pass."""
        self._looked = None
        return self._seeker.call_set_epoch(seed, call)

    def catch_up(self, seed: int, place: Place) -> None:
        """Bring the sampler to a restored place from which no batch will come."""
        now, sampler = self._seeker.now, self.sampler
        if now is None or now.over:
            return
        spent = self._end_checked is not None and self._end_checked.is_spent
        looked = now.feed is not None and sampler.may_carry and not sampler.is_one_shot
        if now.feed is not None:  # A look has taken a batch that does not count.
            self._seeker.handed = Step(place.position, place.position, False)
        if spent or sampler.may_carry or now.point.owned or now.point.furthest:
            with suppress(StateError):  # The rest of that epoch is not asked for.
                if looked:
                    self._seeker.begin(seed, place.epoch, place.position, self.notices)
                feed = self.open(seed, place.epoch, place.position)
                if spent:
                    self._seeker.handed = Step(place.position, feed.skip_to(), True)

    def leave(self, epoch: int) -> None:
        """No pass is running, and the next is over `epoch`."""
        if (now := self._seeker.now) is not None and now.epoch < epoch:
            self._seeker.finish()

    def announce(self, seed: int, epoch: int) -> bool:
        """Tell the sampler of a coming epoch, unless that would change the order; say if it was."""
        if any(hasattr(each, "set_epoch") for each in self.sampler.chain):
            if (harmless := self._may_tell_twice) is None:
                harmless = self.sampler.trusted or _may_tell_twice(self.sampler, seed, epoch)
                self._may_tell_twice = harmless if epoch else None  # Many do nothing for epoch 0.
            self._withheld = None if harmless else epoch
            if harmless:
                self.sampler.tell_without_drawing(seed, epoch)
        return self._withheld is None

    def announce_as_saved(self, seed: int, place: Place) -> None:
        """Tell it of a withheld epoch after all, if only that leads to the restored place."""

        def leads_there(is_told: bool) -> bool:
            copied = self._copy()
            if is_told:
                copied.sampler.tell_without_drawing(seed, place.epoch)
            with suppress(StateError):
                return copied.open(seed, place.epoch, place.position) is not None
            return False

        with suppress(CannotCopy):
            midway = place.position and place.epoch == self._withheld
            if midway and not leads_there(is_told=False) and leads_there(is_told=True):
                self.sampler.tell_without_drawing(seed, place.epoch)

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
        length = self._sampler_to_count(seed, epoch).count(seed, epoch)
        return count_steps(max(length - position, 0), layout, rank)

    def is_spent(self, seed: int, place: Place, layout: Layout) -> bool | None:
        now, sampler = self._seeker.now, self.sampler
        if place.backlog.rows or sampler.trusted or sampler.is_table:
            # Saved in this layout, their last step is known for one.
            if not (layout.drop_last and place.dealt_in(layout) is not place):
                return False
        elif (feed := self._seeker.feed_at(place.epoch, place.position)) is not None:
            return self._ends_at(feed, seed, place, layout)
        if not (now and now.loaded and not now.over and now.loaded.place == place):
            return False
        if self._end_checked is None or self._end_checked.layout != layout:
            self._end_checked = _EndCheck(layout, None)
            with suppress(Exception):  # It has no copy, or the loop has yet to set it up.
                step = self._copy().queue(seed, place).step(layout)
                self._end_checked = _EndCheck(layout, step is None)
        return self._end_checked.is_spent

    def _ends_at(self, feed: IndexFeed, seed: int, place: Place, layout: Layout) -> bool:
        """A sampler with no length is not read ahead, so a copy is, once somebody asks."""
        epoch, position = place.epoch, place.position
        if feed.exhausted:
            return next_step(feed, position, layout) is None
        if feed.expected is not None or feed.pulled > position:
            return False
        with suppress(Exception):  # It has no copy.
            if self._lookahead is None or self._lookahead.feed is not feed:
                self._lookahead = _Lookahead(feed)
                if not self.sampler.may_share_a_stream():
                    origin = self.sampler.copy(self._seeker.snapshot_before(epoch))
                    point = self._seeker.point_at(seed, epoch, 0)._replace(setup=feed.setup)
                    self._lookahead = _Lookahead(feed, _start_copy(origin, seed, epoch, point))
            ahead = self._lookahead.ahead
            if ahead is not None and ahead.repeats(feed.prefix(position), position):
                ahead.release(position)
                return next_step(ahead, position, layout) is None
        self._lookahead = _Lookahead(feed)
        return False

    def open(self, seed: int, epoch: int, position: int) -> IndexFeed:
        now, feed = self._seeker.now, self._seeker.feed_at(epoch, position)
        reseeded = now is not None and now.seed != seed and not self.sampler.is_one_shot
        # A peek's batch is given again, unless the loop has steered the sampler since.
        is_named = self._seeker.calls.effects_for(epoch) is not None
        steered = feed is not None and not position and (is_named or feed.watcher.has_changed())
        if feed is None or feed.broken or reseeded or steered:
            # A copy of the loader, or a retry after an error, is checked like any resume.
            feed, self._steps = self._seeker.begin(seed, epoch, position, self.notices), 0
        elif is_named:
            self._seeker.calls.take_back()  # The pass that goes on has been given its epoch.
        feed.skip_to(position, keep_from=0 if self._keeps_pulls else MAX_COUNT)
        return feed

    @property
    def _keeps_pulls(self) -> bool:
        return self._steps < _KEPT_STEPS and self.sampler.is_one_shot

    def pace(self, layout: Layout) -> Pace:
        feed = self._feed
        if feed.in_bulk or feed.is_fixed:
            return "free"
        is_further = feed.reads_ahead(layout) and not self.sampler.is_expected_ahead
        return "ahead" if is_further else "steady"

    def review(self, step: Step | None, layout: Layout, prefetches: bool) -> None:
        feed = self._feed
        harmless = prefetches or feed.in_bulk or feed.is_fixed or self.sampler.is_expected_ahead
        feed.watcher.is_watched = not harmless and step is not None and feed.pulled > step.stop
        if feed.watcher.came_late:
            self.notices.warn_once(
                "steered late",
                f"The loop has changed {self.sampler.name}, and that takes effect later than in "
                "torch's loader, because the sampler is read ahead, for substitutes or for the "
                'uneven end of its epoch. No sample is lost. Leave tail="pad" and max_errors=0.',
            )
        if step is None or step.last:
            self._check_length(feed, layout)

    def fingerprint(self, step: Step) -> int | None:
        return self._feed.prefix(step.stop).fingerprint

    def opening(self, seed: int, epoch: int) -> int | None:
        try:
            origin = self._seeker.calls.sampler_without()
            feed = _start_copy(origin, seed, epoch, self._whole_epoch(seed, epoch))
        except CannotCopy:
            return None
        return feed.prefix(feed.reach(resume.OPENING)).fingerprint

    def handed(self, step: Step) -> None:
        self._steps += 1
        if not self._keeps_pulls:
            self._feed.release(step.start)  # The cursor may yet stay at the step's start.
        self._seeker.handed = step

    def forget(self, sought: bool) -> None:
        if sought:
            self._seeker.sought()
        now, self._looked = self._seeker.now, None
        if now is None or (now.feed is not None and self._keeps_pulls):
            return
        # What has been read of an iterator cannot be read from it again, nor a shuffle be undone.
        once = isinstance(self.sampler.top, Iterator) or now.epoch == self._withheld
        stays = once and not self._seeker.handed.stop
        if sought if now.feed is None else not stays:
            self._seeker.now = now._replace(over=True)

    def look(self, seed: int, epoch: int) -> IndexFeed:
        if (looked := self._looked) is None or (looked.seed, looked.epoch) != (seed, epoch):
            looked = self._looked = _LookedUp(seed, epoch, self._look_at_copy(seed, epoch))
        return looked.feed

    def save(self, place: Place) -> Any:
        while True:
            now = self._seeker.now
            point = self._seeker.point_at(now.seed if now else 0, place.epoch, place.position)
            if now is self._seeker.now:  # Else another thread has set the sampler going.
                return point._replace(length=self.length()).encode()

    def restore(self, state: State, saved: Any, own: bool) -> None:
        sampler, length = self.sampler, self.length()
        point = ResumePoint.decode(saved, len(sampler.chain)).renamed(sampler.owned.find())
        position = state.place.position
        if own and None not in (length, point.length) and length != point.length:
            raise StateError(
                f"The saved {sampler.name} gave {point.length} samples an epoch, and this one "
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
            owns = position and point.owned
            if owns and not resume.seeded_alike(sampler, state.seed, state.place, point):
                raise StateError(
                    f"This state holds another rank's generators of {sampler.name}, and this "
                    "rank's are seeded otherwise, so its place in the epoch cannot be found again. "
                    "Save loader.gather_state(), or give each rank its own state back."
                )
            setup, passes = point.setup, point.passes
            point = ResumePoint(state.place.epoch, point.generators, setup=setup, passes=passes)
        if not self._holds(state.place, point):
            self._seeker.restore(state.seed, state.place, point, own)
        self._looked = self._end_checked = None

    def _holds(self, place: Place, point: ResumePoint) -> bool:
        """Whether an iterator has been read up to `place` by a look, and cannot be read again."""
        now, feed = self._seeker.now, self._seeker.feed_at(place.epoch, place.position)
        if now is None or feed is None or not self.sampler.is_one_shot:
            return False
        given = point.given if point.is_inside(place.epoch) else None
        same_past = now.point.passes == point.passes
        return same_past and (given is None or feed.repeats(given, keep_from=feed.first))

    def appended(self, state: State) -> State:
        def unmeasured(saved: Any) -> Any:
            """Over more rows, the sampler can repeat neither its length nor an earlier epoch."""
            point = ResumePoint.decode(saved, len(self.sampler.chain))
            return point._replace(length=None, given=None, passes=()).encode()

        ranks = [
            {**entry, "sampler": unmeasured(entry["sampler"])} if "sampler" in entry else entry
            for entry in state.ranks
        ]
        extra = state.extra and unmeasured(state.extra)
        return super().appended(state)._replace(extra=extra, ranks=tuple(ranks))

    @property
    def _feed(self) -> IndexFeed:
        """That of the pass under way."""
        now = self._seeker.now
        assert now is not None and now.feed is not None
        return now.feed

    def _copy(self) -> "ReplaySampling":
        """A copy to run on from here. It tells nobody."""
        copied = copy_for_look(self, self.stand_ins())
        copied.notices.silent = True
        return copied

    def _sampler_to_count(self, seed: int, epoch: int) -> CustomSampler:
        """The sampler to ask for a length, which may depend on an epoch that it was not told of."""
        now = self._seeker.now
        here = now if now is not None and now.epoch == epoch else None
        if epoch != self._withheld or (here and here.feed):
            return self.sampler
        position = here.loaded.place.position if here and here.loaded else 0
        try:
            return self._copy().open(seed, epoch, position).sampler
        except CannotCopy:  # The coming pass takes this feed over, so it is still told only once.
            return self.open(seed, epoch, position).sampler

    def _check_length(self, feed: IndexFeed, layout: Layout) -> None:
        now = self._seeker.now
        counted = feed.exhausted and not (feed.resumed or self.sampler.trusted)
        if not counted or feed.claimed is None or now is None:
            return
        steps = count_steps(feed.given, layout)
        if steps == count_steps(feed.claimed, layout):
            return
        # It may know its length only once it has run, or the loop may have changed it.
        claimed, feed.claimed = self.sampler.finite_length(now.seed, now.epoch), None
        if claimed is not None and steps != count_steps(claimed, layout):
            self.notices.warn_once(
                "sampler's length",
                f"{self.sampler.name} has a length of {claimed}, but yielded {feed.given} times in "
                f"epoch {now.epoch}. So len(loader) is wrong, as is a schedule or a count of "
                "steps made from it. Correct its __len__, or remove it.",
            )

    def _whole_epoch(self, seed: int, epoch: int) -> ResumePoint:
        """For a copy that is to run a whole epoch."""
        return self._seeker.point_at(seed, epoch, 0)._replace(setup=self._seeker.setup_in(epoch))

    def _look_at_copy(self, seed: int, epoch: int) -> IndexFeed:
        seeker, origin = self._seeker, self._seeker.calls.sampler_without()
        point = self._whole_epoch(seed, epoch)
        reached = -1 if seeker.now is None else seeker.now.epoch + seeker.handed.last
        looked = self._looked
        if epoch > reached and looked and (looked.seed, looked.epoch) == (seed, epoch - 1):
            # A later epoch begins where the copy that was run through the one before stands.
            origin = looked.feed.sampler
            point = ResumePoint(epoch, point.generators, setup=point.setup)
        current = seeker.feed_at(epoch)

        def fresh_feed(origin: CustomSampler) -> IndexFeed:
            if current is None or not current.watcher.updates.log:
                return _start_copy(origin, seed, epoch, point, in_bulk=True)
            steered = point._replace(epoch=epoch, updates=current.watcher.updates)
            return resume.replay(seed, steered, current.start_state, origin.copy())

        if origin.trusted:
            return fresh_feed(origin)
        # Either it must give what it is known to have given, or the same twice running.
        prefix = seeker.handed_in(epoch) or (feed := fresh_feed(origin)).prefix(feed.reach(_PROBE))
        repeats = (feed := fresh_feed(origin)).repeats(prefix, keep_from=0)
        if not repeats and (snapshot := seeker.snapshot_before(epoch)) is not None:
            repeats = (feed := fresh_feed(origin.copy(snapshot))).repeats(prefix, keep_from=0)
        if not repeats:
            raise ValueError(
                f"{origin.name} gives another order when epoch {epoch} is run again, so its steps "
                f"cannot be looked up. {resume.REPEATABLE} Or log loader.last_batch."
            )
        feed.in_bulk = True
        return feed


def _start_copy(
    origin: CustomSampler, seed: int, epoch: int, point: ResumePoint, in_bulk: bool = False
) -> IndexFeed:
    copied = origin.copy()
    copied.owned.set(point.owned)
    if loads := point.start_state not in (None, copied.get_state()):
        copied.set_state(point.start_state)
    feed = resume.start(copied, seed, epoch, point, loads)
    feed.in_bulk |= in_bulk
    return feed


def _may_tell_twice(sampler: CustomSampler, seed: int, epoch: int) -> bool:
    """The pass calls `set_epoch` again, and a second call may shuffle a list a second time."""

    def opening(copied: CustomSampler) -> Prefix:
        def read() -> list[Any]:
            tell_epoch(copied.chain, epoch)
            return list(islice(copied.top, resume.OPENING))

        return Prefix().extended(copied.caller(seed, epoch)(read), 0)

    try:
        once, twice = sampler.copy(), sampler.copy()
        twice.tell_without_drawing(seed, epoch)
        return opening(once) == opening(twice)
    except Exception:  # It has no copy, or cannot run before the loop has set it up.
        return False
