"""The feed for map-style datasets: plan steps, have them fetched, and hand them over."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

from seekloader.core import state as format_
from seekloader.core.dealing import Layout, Step
from seekloader.core.history import Place
from seekloader.loading.engine import Engine, InProcess
from seekloader.loading.feed import LastBatch, Share
from seekloader.loading.fetch import Job, epoch_listeners, tell_dataset
from seekloader.loading.options import Options
from seekloader.loading.workers import Workers
from seekloader.rng import Borrowed, Seeder
from seekloader.samplers.adopt import Adopted
from seekloader.samplers.standalone import SUPERSEDED
from seekloader.samplers.tracker import Tracker
from seekloader.topology import Topology

_PROBE = 64


class _Dealing(NamedTuple):
    layout: Layout
    rank: int


class _Ahead(NamedTuple):
    """Batches on their way, and all that they were planned for."""

    key: tuple[Any, ...]
    batches: Iterator[tuple[Job, Any]]
    endless: bool


class IndexedFeed:
    def __init__(self, adopted: Adopted, in_order: bool) -> None:
        self.adopted, self.tracker = adopted, adopted.tracker
        self.last_batch: LastBatch | None = None
        self.ends_epoch = False
        self._in_order = in_order
        self._divided = False
        self._options: Options | None = None
        self._engine: Engine | None = None
        self._ahead: _Ahead | None = None
        self._last: tuple[Job, _Dealing] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_options": None, "_engine": None, "_ahead": None}

    @property
    def seed(self) -> int:
        return self.tracker.binding.seed

    @property
    def topology(self) -> Topology:
        return self.tracker.topology

    @property
    def per_rank(self) -> bool:
        return self.tracker.per_rank

    def supply(self, seed: int | None = None, topology: Topology | None = None) -> None:
        self.tracker.supply(seed, topology)

    def deal_in_blocks(self) -> None:
        if self.adopted.split == "stride":
            self.adopted.split = "block"

    def divide_batch(self, divided: bool) -> None:
        self._divided = divided

    def dealing(self) -> _Dealing:
        ranks = self.tracker.dealt_to()
        layout = self.adopted.layout(ranks.world_size)
        if self._divided and (world_size := self.topology.world_size) > 1:
            if self.adopted.atomic or not layout.batch_size or layout.batch_size % world_size:
                raise ValueError(
                    f"To divide each batch among {world_size} ranks, the loader needs a batch_size "
                    f"that is a multiple of {world_size}. Change it, or stop splitting batches."
                )
            layout = layout._replace(batch_size=layout.batch_size // world_size)
        return _Dealing(layout, ranks.rank)

    def place(self) -> Place:
        place = self.tracker.progress.reported
        return self.tracker.shown(self.dealing().layout) if place.position else place

    def length(self) -> int:
        self.tracker.refresh()
        return self.tracker.count(*self.dealing(), Place(self.place().epoch))

    def remaining(self) -> int:
        self.tracker.refresh()
        return (
            0 if self.tracker.progress.empty else self.tracker.count(*self.dealing(), self.place())
        )

    def state_dict(self) -> dict[str, Any]:
        self._need_order("state_dict()")
        return format_.encode(self.tracker.state())

    def load_state_dict(self, state: Any) -> None:
        self.tracker.restore(format_.decode(state))
        self.last_batch = self._last = None

    def set_epoch(self, epoch: int) -> None:
        self.tracker.set_epoch(epoch)

    def seek(self, epoch: int, position: int) -> None:
        self.tracker.seek(epoch, position)

    def skip(self, samples: int) -> None:
        self._need_order("skip()")
        if self.adopted.atomic:
            raise ValueError(
                "With a batch sampler that the loader does not split, the position counts batches "
                "and not samples. Use loader.seek(loader.epoch, loader.position + batches)."
            )
        self.tracker.skip(samples)

    def indices_at(self, step: int) -> list[Any]:
        self._need_order("indices_at()")
        if self.per_rank and self.tracker.sampler_topology is not None:
            raise ValueError(
                "The sampler splits the data itself, so this rank cannot know the other ranks' "
                "samples. Log loader.last_batch on each rank, or let the loader split the data."
            )
        indices = self.tracker.indices_at(step, self.dealing().layout)
        return list(indices[0]) if self.adopted.atomic else indices

    def share(self) -> Share:
        if self._last is None:
            raise RuntimeError("gather() needs a batch. Call it inside the loop over the loader.")
        self._need_order("gather()")
        job, (layout, _) = self._last
        if layout.tail == "exact" and not layout.drop_last:
            place, last_rank = Place(job.epoch, job.step.start), layout.world_size - 1
            if self.tracker.count(layout, 0, place) != self.tracker.count(layout, last_rank, place):
                raise RuntimeError(
                    'With tail="exact", some ranks have no batch in this epoch\'s last step, so '
                    'gather() would hang there. Use tail="pad": gather() removes the padding.'
                )
        indices, positions, padding = job.hand
        topology = self.topology if self.per_rank else self.tracker.dealt_to()
        stride = 0 if self.adopted.atomic else positions.step
        return Share(topology, positions.start, stride, len(indices), padding)

    def facts(self) -> dict[str, Any]:
        tracker, (layout, _) = self.tracker, self.dealing()
        tracker.refresh()
        place, identity = tracker.progress.settled, tracker.source.identity()
        facts = {
            "seed": self.seed,
            "dataset length": identity.size,
            "order": (identity.kind, identity.params),
            "batch size": layout.batch_size,
            "tail": layout[2:],
            "cursor (epoch, position)": place[:2],
            "step": place.step,
        }
        if tracker.source.pure:
            facts["order's settings"] = tracker.source.save(place)
        elif tracker.splits:
            epoch = tracker.source.open(self.seed, place.epoch, place.position)
            # With a state of its own, a sampler must not be read further than the next steps.
            probe = _PROBE if tracker.source.resume != "sampler-state" else 0
            stop = epoch.reach(place.position + probe)
            facts["sampler's next indices"] = repr(epoch.take(range(place.position, stop)))
        return facts

    def batches(self, options: Options) -> Iterator[Any]:
        return _Pass(self, options)

    def make_engine(self, options: Options) -> Engine:
        if not options.num_workers:
            return InProcess(options)
        identity = (self.seed, self.tracker.progress.place.epoch, self.topology.rank)
        return Workers(options, identity)

    def _need_order(self, what: str) -> None:
        if not self._in_order:
            raise RuntimeError(
                f"{what} needs in_order=True. With in_order=False, the batches handed over are "
                "not a prefix of the order, so no position describes them."
            )

    def _begin(self, options: Options) -> bool:
        self._catch_up()
        if self._options is None or not options.same_as(self._options):
            self._stop_workers()
            self._options, self._engine = options, None
        elif not options.persistent_workers:
            self._stop_workers()
        self._in_order = options.in_order
        return self.tracker.begin()

    def _catch_up(self) -> None:
        """Take the epoch's last step with the other ranks, if this rank has no part in it."""
        if self._last is None or not self.ends_epoch:
            return
        (job, (layout, _)), progress = self._last, self.tracker.progress
        if not job.step.last and progress.place[:3] == (job.epoch, job.step.stop, job.number + 1):
            step = self.tracker.step_at(job.epoch, job.step.stop, layout)
            assert step is not None
            self.tracker.hand_over(step, layout)

    def _stop_workers(self) -> None:
        self._ahead = None
        if self._engine is not None:
            self._engine.close()
            self._engine = None

    def _fetched(self, dealing: _Dealing) -> Iterator[tuple[Job, Any]]:
        """The batches from the cursor on. Those already on their way are used if they still fit."""
        progress, options = self.tracker.progress, self._options
        assert options is not None
        key = (progress.version, progress.place[:3], self.seed, dealing)
        if self._ahead is None or self._ahead.key != key:
            self._ahead = None
            if self._engine is None:
                self._engine = self.make_engine(options)
            # A dataset that hears of the epoch may share it with all workers, or change its length.
            endless = (
                options.persistent_workers
                and options.in_order
                and self.tracker.source.pure
                and not epoch_listeners(options.dataset)
            )
            jobs = _jobs(self.tracker, dealing, progress.place, self.adopted.atomic, endless)
            self._ahead = _Ahead(key, self._engine.run(jobs), endless)
        return self._ahead.batches


def _jobs(
    tracker: Tracker, dealing: _Dealing, place: Place, atomic: bool, endless: bool
) -> Iterator[Job]:
    seed, (epoch, position, number, _) = tracker.binding.seed, place
    while True:
        dealt = False
        for step, hand in tracker.plan(*dealing, epoch, position):
            if hand is not None:
                dealt = True
                if atomic:
                    hand = hand._replace(indices=list(hand.indices[0]))
                yield Job(seed, epoch, number, step, hand)
            number += 1
        if not (endless and dealt):
            return
        epoch, position = epoch + 1, 0


class _Pass:
    """One pass. After an error it can be advanced again, and tries the same batch."""

    def __init__(self, feed: IndexedFeed, options: Options) -> None:
        self._feed, self._options = feed, options
        self._progress = feed.tracker.progress
        self._number: int | None = None
        self._epoch: int | None = None
        self._version: int | None = None
        self._ended = False

    def __iter__(self) -> "_Pass":
        return self

    def __len__(self) -> int:
        return self._feed.length()

    def __next__(self) -> Any:
        feed, progress = self._feed, self._progress
        if self._number is None:
            self._dealing = feed.dealing()
            self._ended = not feed._begin(self._options)
            self._number = progress.passes
        if self._ended:
            return self._finish()
        if progress.passes != self._number:
            raise RuntimeError(SUPERSEDED)
        try:
            if progress.version != self._version:
                self._replan()
            fetched = None if self._ended else next(self._batches, None)
        except BaseException:
            progress.interrupt()
            feed._ahead = self._version = None
            raise
        if fetched is None:
            return self._finish()
        self._hand_over(fetched[0])
        return fetched[1]

    def __del__(self) -> None:
        if self._number == self._progress.passes:
            self._progress.close(finished=False)
            if not self._options.persistent_workers:
                self._feed._stop_workers()

    def _replan(self) -> None:
        feed, progress, tracker = self._feed, self._progress, self._feed.tracker
        layout, rank = self._dealing
        tracker.leave_spent_epoch(layout)
        if self._epoch is not None and progress.place.epoch > self._epoch:
            self._ended = True
            return
        if progress.place.epoch != self._epoch:
            self._announce(progress.place.epoch)
        self._epoch, self._version = progress.place.epoch, progress.version
        self._steps = tracker.plan(layout, rank, *progress.place[:2])
        step, hand = next(tracker.plan(layout, rank, *progress.place[:2]), (None, None))
        if hand is not None:
            self._batches = feed._fetched(self._dealing)
            return
        self._ended = True
        if step is None:
            progress.roll_over()
        else:
            tracker.hand_over(step, layout)

    def _announce(self, epoch: int) -> None:
        feed, rng = self._feed, self._options.rng
        feed.adopted.announce(epoch)
        if epoch_listeners(self._options.dataset):
            with nullcontext() if rng is None else Borrowed():
                if rng is not None:
                    Seeder(feed.seed, epoch, "set_epoch").seed(0)
                tell_dataset(self._options.dataset, epoch)
            feed.tracker.refresh()

    def _hand_over(self, job: Job) -> None:
        feed, progress, (layout, rank) = self._feed, self._progress, self._dealing
        step = job.step if self._options.in_order else next(self._steps)[0]
        feed.last_batch = LastBatch(job.epoch, progress.place.step, job.hand[0], job.hand[2])
        feed._last = (job, self._dealing)
        feed.tracker.hand_over(step, layout)
        feed.ends_epoch = self._ended = step.last or (
            layout.tail == "exact" and rank > 0 and self._is_left_out(step)
        )
        if self._ended:
            self._leave_batches(step)

    def _is_left_out(self, step: Step) -> bool:
        """Whether this rank has no part in the step after `step`."""
        (layout, rank), tracker = self._dealing, self._feed.tracker
        epoch = tracker.source.open(self._feed.seed, self._progress.place.epoch, step.stop)
        if layout.split != "whole":
            return epoch.reach(step.stop + rank + 1) <= step.stop + rank
        return next(tracker.plan(layout, rank, self._progress.place.epoch, step.stop))[1] is None

    def _leave_batches(self, step: Step) -> None:
        """Frameworks never exhaust an iterator, so the last hand-over tidies up."""
        feed, progress = self._feed, self._progress
        del self._batches
        ahead, feed._ahead = feed._ahead, None
        if not self._options.persistent_workers:
            feed._stop_workers()
        elif ahead is not None and ahead.endless and self._epoch is not None:
            place = (self._epoch + 1, 0, progress.place.step + (not step.last))
            feed._ahead = ahead._replace(key=(progress.version, place, *ahead.key[2:]))

    def _finish(self) -> Any:
        self._ended = True
        if self._number == self._progress.passes:
            self._feed._catch_up()
            self._progress.close(finished=True)
        raise StopIteration
