"""A pass over a map-style dataset: it hands batches over, and only that moves the cursor."""

import os
from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from seekloader.core.dealing import Step
from seekloader.loading.engine import Engine
from seekloader.loading.feed import LastBatch
from seekloader.loading.fetch import epoch_listeners, tell_dataset
from seekloader.loading.jobs import Job, plan_jobs
from seekloader.loading.options import Options
from seekloader.rng import Borrowed, Seeder
from seekloader.samplers.standalone import SUPERSEDED

if TYPE_CHECKING:
    from seekloader.loading.indexed import IndexedFeed


class Prefetch:
    """What outlives a pass: the engine, and the batches that are on their way."""

    def __init__(self) -> None:
        self.options: Options | None = None
        self.engine: Engine | None = None
        self.batches: Iterator[tuple[Job, Any]] = iter(())
        self.key: tuple[Any, ...] | None = None
        """All that `batches` were planned for."""
        self.endless = False
        """Whether they run on into later epochs."""
        self._pid = os.getpid()

    def configure(self, options: Options) -> None:
        kept = options.persistent_workers and self._pid == os.getpid()  # A fork needs its own.
        if not (kept and self.options and options.same_as(self.options)):
            self.stop()
        self.options, self._pid = options, os.getpid()

    def discard(self) -> None:
        self.batches, self.key = iter(()), None

    def stop(self) -> None:
        self.discard()
        engine, self.engine = self.engine, None
        if engine is not None:
            engine.close()


class Pass:
    """One pass. After an error it can be advanced again, and tries the same batch."""

    def __init__(self, feed: "IndexedFeed", options: Options) -> None:
        self._feed, self._options = feed, options
        self._ledger = feed.tracker.ledger
        self._number: int | None = None
        self._epoch: int | None = None
        self._version: int | None = None
        self._ended = False

    def __iter__(self) -> "Pass":
        return self

    def __len__(self) -> int:
        return self._feed.length()

    def __next__(self) -> Any:
        feed, ledger = self._feed, self._ledger
        if self._number is None:
            self._begin()
        if self._ended:
            return self._finish()
        if ledger.progress.passes != self._number:
            raise RuntimeError(SUPERSEDED)
        try:
            if ledger.progress.version != self._version:
                self._replan()
            fetched = None if self._ended else next(feed.prefetch.batches, None)
            if fetched is not None and (job := fetched[0]).replaced:
                step, max_errors = ledger.progress.cursor.step, self._options.max_errors
                feed.budget.spend(job.replaced, job.step.start, step, max_errors)
                fetched = job._replace(replaced=()), fetched[1]
        except BaseException:
            ledger.progress = ledger.progress.interrupted()
            self._version = None
            feed.prefetch.stop()  # New workers will see what the user has repaired.
            raise
        if fetched is None:
            return self._finish()
        self._hand_over(fetched[0])
        return fetched[1]

    def __del__(self) -> None:
        if self._number == self._ledger.progress.passes:
            self._ledger.progress = self._ledger.progress.closed(finished=False)
            if not self._options.persistent_workers:
                self._feed.prefetch.stop()

    def _begin(self) -> None:
        feed = self._feed
        self._dealing = feed.dealing()
        self._catch_up()
        feed.prefetch.configure(self._options)
        feed.in_order = self._options.in_order
        self._ended = not feed.tracker.begin()
        self._number = self._ledger.progress.passes

    def _replan(self) -> None:
        feed, ledger, tracker = self._feed, self._ledger, self._feed.tracker
        layout, rank = self._dealing
        tracker.leave_spent_epoch(layout)
        if self._epoch is not None and ledger.progress.cursor.epoch > self._epoch:
            self._ended = True
            return
        if ledger.progress.cursor.epoch != self._epoch:
            self._announce(ledger.progress.cursor.epoch)
        self._epoch, self._version = ledger.progress.cursor.epoch, ledger.progress.version
        feed.budget.rewind(*ledger.progress.cursor[:2])
        self._steps = tracker.plan(layout, rank, *ledger.progress.cursor[:2])
        key = (ledger.progress.version, ledger.progress.cursor[:3], feed.seed, self._dealing)
        if feed.prefetch.key == key:  # The batches that are on their way still fit.
            return
        step, hand = next(tracker.plan(layout, rank, *ledger.progress.cursor[:2]), (None, None))
        if hand is not None:
            self._start_fetching()
            return
        self._ended = True
        if step is None:
            ledger.progress = ledger.progress.rolled_over()
        else:
            tracker.hand_over(step, layout)

    def _start_fetching(self) -> None:
        feed, options, prefetch = self._feed, self._options, self._feed.prefetch
        prefetch.discard()
        if prefetch.engine is None:
            prefetch.engine = feed.make_engine(options)
        # A dataset that hears of the epoch may share it with all workers, or change its length.
        prefetch.endless = (
            options.persistent_workers
            and options.in_order
            and feed.tracker.source.pure
            and not epoch_listeners(options.dataset)
        )
        jobs = plan_jobs(
            feed.tracker,
            self._dealing,
            self._ledger.progress.cursor,
            atomic=feed.adopted.atomic,
            endless=prefetch.endless,
            spares=options.max_errors > 0,
        )
        prefetch.batches = prefetch.engine.run(jobs)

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
        feed, ledger, (layout, rank) = self._feed, self._ledger, self._dealing
        step = job.step if self._options.in_order else next(self._steps)[0]
        feed.last_batch = LastBatch(
            job.epoch, ledger.progress.cursor.step, job.hand[0], job.hand[2]
        )
        feed._last = (job, self._dealing)
        feed.prefetch.key = None
        feed.tracker.hand_over(step, layout)
        feed.ends_epoch = self._ended = step.last or (
            layout.tail == "exact" and rank > 0 and self._is_left_out(step)
        )
        if self._ended:
            self._leave_batches(job, step)

    def _is_left_out(self, step: Step) -> bool:
        """Whether this rank has no part in the step after `step`."""
        (layout, rank), tracker = self._dealing, self._feed.tracker
        epoch = tracker.source.open(self._feed.seed, self._ledger.progress.cursor.epoch, step.stop)
        if layout.split != "whole":
            return epoch.reach(step.stop + rank + 1) <= step.stop + rank
        return (
            next(tracker.plan(layout, rank, self._ledger.progress.cursor.epoch, step.stop))[1]
            is None
        )

    def _leave_batches(self, job: Job, step: Step) -> None:
        """Frameworks never exhaust an iterator, so the last hand-over tidies up."""
        prefetch, ledger = self._feed.prefetch, self._ledger
        if not self._options.persistent_workers:
            prefetch.stop()
        elif prefetch.endless:
            place = (job.epoch + 1, 0, ledger.progress.cursor.step + (not step.last))
            prefetch.key = (self._version, place, job.seed, self._dealing)
        else:
            prefetch.discard()

    def _catch_up(self) -> None:
        """Take the epoch's last step with the other ranks, if this rank has no part in it."""
        feed = self._feed
        if feed._last is None or not feed.ends_epoch:
            return
        (job, (layout, _)), place = feed._last, self._ledger.progress.cursor
        if not job.step.last and place[:3] == (job.epoch, job.step.stop, job.number + 1):
            step = feed.tracker.step_at(job.epoch, job.step.stop, layout)
            assert step is not None
            feed.tracker.hand_over(step, layout)

    def _finish(self) -> Any:
        self._ended = True
        if self._number == self._ledger.progress.passes:
            self._catch_up()
            self._ledger.progress = self._ledger.progress.closed(finished=True)
        raise StopIteration
