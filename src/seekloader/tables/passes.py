"""One pass over a table: plan jobs from the cursor, have them fetched, and offer the batches."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from seekloader.objects.recognise import length_of
from seekloader.orders.dealing import Layout, Step
from seekloader.ranks.handshake import INDICES, ROWS
from seekloader.samplers.traversal import Traversal
from seekloader.sources.committing import record
from seekloader.sources.epochs import Shifts, announce, epoch_listeners, knows_epoch
from seekloader.sources.source import Facts, Offer, Pass, Source
from seekloader.state.commits import DealtStep, OpenStep, SavePoint
from seekloader.state.history import Place, fingerprint
from seekloader.state.ledger import BatchInfo
from seekloader.tables.budget import ErrorBudget
from seekloader.tables.fetch import Draws, Fetcher
from seekloader.tables.jobs import Dealing, Job, OwedJobs, in_runs, in_turns, plan_jobs, to_the_idle
from seekloader.tables.rows import RowsOfRun
from seekloader.workers.failures import Failure
from seekloader.workers.options import Options
from seekloader.workers.reader import Result

_PROBE = 64  # indices of a native order that the ranks compare


class TableBase(Source):
    """What a pass needs of its source: all that lasts from one pass to the next."""

    dataset: Any
    traversal: Traversal
    counts_batches: bool
    budget: ErrorBudget
    rows: RowsOfRun
    owed: OwedJobs

    @property
    @abstractmethod
    def in_order_because(self) -> str | None: ...

    @abstractmethod
    def dealing(self, pads_alone: bool | None = None) -> Dealing: ...

    @abstractmethod
    def draws(self) -> Draws: ...

    @abstractmethod
    def tell_samplers(self, epoch: int) -> None: ...


class FailedBatch(NamedTuple):
    """A batch that could not be made."""

    result: Result
    span: Step
    left_at: tuple[int, ...] | None = None
    """Where its error has left the run."""


def facts_of_place(place: Place, layout: Layout) -> Facts:
    """What ranks that share an order must agree on beside it."""
    return {
        "batch size": layout.batch_size,
        "tail": (layout.tail, layout.drop_last, layout.split),
        "cursor (epoch, position)": (place.epoch, place.position),
        "open, appended and excluded rows": fingerprint(place),
    }


class TablePass(Pass):
    """To build it begins the pass.

    Nothing that the source holds may refer to it, not even the jobs that run on into the next
    epoch: a loader that is deleted must stop its workers without the garbage collector.
    """

    def __init__(self, source: TableBase, options: Options) -> None:
        self._source, self._options, self._run = source, options, source.run
        self._traversal, self._ledger = source.traversal, source.run.ledger
        self._pads_alone = source.run.settings.pads_alone  # as it was when the pass began
        self._dealing = source.dealing()  # of the latest plan
        self._announced: int | None = None
        self._shifts: Shifts = ()
        self._facts: Facts = {}
        self._first_step: int | None = None  # a fingerprint of a custom sampler's
        self._failed: FailedBatch | None = None
        is_checked = self._run.settings.checks and not self._run.is_copy
        self._watches_rows = is_checked and bool(epoch_listeners(source.dataset))

        progress = self._ledger.progress
        if progress.place_of_next_pass.step == progress.cursor.step:  # The last pass was no peek.
            self._catch_up()
        self._run.executor.begin(options)
        self._traversal.begin()
        self._is_compared = self._traversal.shares_rows and self._run.compares_ranks

    # Planning.

    def align(self) -> None:
        self._dealing = self._source.dealing(self._pads_alone)
        self._traversal.leave_spent_epoch(self._dealing.layout)

    def steps(self) -> Iterator[Offer]:
        source, executor = self._source, self._run.executor
        if (epoch := self._ledger.progress.cursor.epoch) != self._announced:
            self._announce(epoch)
        place, (layout, rank) = self._ledger.progress.cursor, self._dealing
        source.budget.rewind(place)
        (key, results), executor.ahead = executor.ahead or (None, None), None
        endless = self._runs_on()
        if results is None or key != self._plan_key(place.point):
            step, rank_slice = next(self._traversal.queue(place).steps(layout, rank), (None, None))
            if step is not None and self._first_step is None:
                self._first_step = self._traversal.sampling.fingerprint(step)
            if rank_slice is None:
                self._pass_over(step, layout)
                return iter(())
            results = self._fetch(self._jobs(place, endless))
        return self._offers(results, endless)

    def _announce(self, epoch: int) -> None:
        """Tell the samplers and the dataset, whose `set_epoch` may choose its rows and length."""
        source, run = self._source, self._run
        source.tell_samplers(epoch)
        self._shifts = run.dataset_epochs.shifts(epoch)
        announce(self._options, run.binding.seed, epoch, self._shifts)
        self._traversal.refresh()
        place = self._ledger.progress.cursor
        if self._watches_rows:
            source.rows.enter(place)
        if self._is_compared and not self._facts:
            self._facts = self._order_facts(place) | {ROWS: source.rows.to_compare(place.step)}
        self._announced = epoch

    def _runs_on(self) -> bool:
        """Whether the workers may fetch on into the next epoch."""
        options = self._options
        may = options.persistent_workers and options.in_order and self._traversal.sampling.pure
        # A dataset that knows its epoch may share it with all workers, or change its length.
        return may and not knows_epoch(options.dataset)

    def _plan_key(self, point: tuple[int, int, int]) -> tuple[Any, ...]:
        """All that the batches from `point` on are planned for."""
        return self._ledger.progress.version, point, self._run.binding.seed, self._dealing

    def _jobs(self, place: Place, endless: bool) -> Iterator[Job]:
        source, spares = self._source, self._options.max_errors > 0
        jobs = plan_jobs(
            self._traversal, self._dealing, place, source.counts_batches, endless, spares
        )
        if shifts := self._shifts:
            jobs = (job._replace(shifts=shifts) for job in jobs)
        return jobs if self._options.in_order else source.owed.jobs(place, jobs)

    def _fetch(self, jobs: Iterator[Job]) -> Iterator[Result]:
        options, executor, sampling = self._options, self._run.executor, self._traversal.sampling
        workers = options.num_workers or 1
        if options.in_order:
            plan = in_turns(jobs, workers)
        else:
            plan = to_the_idle(jobs, workers, executor.load)
        if sampling.pure and not options.num_workers:
            plan = in_runs(plan)
        pace, reader = sampling.pace(self._dealing.layout), Fetcher(options, self._source.draws())
        return executor.run(
            options, reader, plan, self._seeds(), deepen=pace == "free", shallow=pace == "ahead"
        )

    def _seeds(self) -> tuple[int, int, int]:
        binding = self._run.binding
        return binding.seed, self._ledger.progress.cursor.epoch, binding.noise_rank

    # Handing over.

    def _offers(self, results: Iterator[Result], endless: bool) -> Iterator[Offer]:
        source, options, ledger = self._source, self._options, self._ledger
        sampling, (layout, rank) = self._traversal.sampling, self._dealing
        spans, prefetches, ends = None, options.num_workers > 0, False
        if not options.in_order:  # The cursor counts the steps as if they had come in order.
            spans = self._traversal.queue(ledger.progress.cursor).steps(layout, rank)
        records = ledger.commits is not None
        epochs, calls, watches = self._run.dataset_epochs, None, self._watches_rows
        for result in results:
            if watches and calls != epochs.calls:
                source.rows.need_same_order(ledger.progress.cursor)
                calls, watches = epochs.calls, not prefetches  # Workers have their own copies.
            job: Job = result.work
            number, indices = ledger.progress.cursor.step, job.indices
            span = job.span if spans is None else next(spans)[0]
            if result.note:
                try:
                    if type(result.note) is Failure:
                        raise result.note.error
                    indices = source.budget.spend(result.note, job, number, options.max_errors)
                except Exception:
                    self._failed = FailedBatch(result._replace(holder=[], note=None), span)
                    raise
            if spans is not None:
                source.owed.offer(job, ledger.progress.cursor, span)
            ends = span.last or (layout.tail == "exact" and rank > 0 and self._is_left_out(span))
            if ends and endless:
                following = (job.epoch + 1, 0, number + 1 + (not span.last))
                self._run.executor.ahead = self._plan_key(following), results
            if not sampling.pure:
                sampling.review(span, layout, prefetches)
                sampling.handed(span)
            info = BatchInfo(
                job.epoch, number, indices, job.padding, job.positions, span, layout, ends
            )
            offer = Offer(result.holder, info, self._readers_after(result))
            if records:
                self._record(span, layout, len(indices))
            yield offer
        if not (ends or sampling.pure):  # The sampler has ended sooner than it said.
            ledger.roll_over()
            sampling.review(None, layout, prefetches)

    def _readers_after(self, result: Result) -> Any:
        """The readers' states, for the ledger. Those of a plain dataset have none."""
        return None

    def _record(self, span: Step, layout: Layout, size: int) -> None:
        """Put the step at the cursor on record as open. This rank's batch has `size` places."""
        if self._source.in_order_because is not None:
            record(self._source, span, size)
            return
        ledger, sampling = self._ledger, self._traversal.sampling
        place = ledger.progress.cursor
        after, queue = place.dealt_in(layout).after(span), self._traversal.queue(place)
        before, end = SavePoint(place), None
        if not sampling.pure:
            # A custom sampler cannot say later what a state needed here.
            before = SavePoint(place, sampling.save(place))
            if span.last and span.stop:
                inside = after._replace(epoch=place.epoch, position=span.stop)
                end = SavePoint(inside, sampling.save(inside))
        step = queue.step(layout)
        assert step is not None and ledger.commits is not None
        dealt = DealtStep(queue, step, layout)
        opened = OpenStep(place.step, before, size, dealt, span.size, self._dealing.rank)
        ledger.commits.record(opened, after, end)

    # Steps in which this rank has no batch.

    def _is_left_out(self, step: Step) -> bool:
        """Whether this rank has no part in the step after `step`."""
        layout, rank = self._dealing
        if layout.drop_last:
            return False
        queue = self._traversal.queue(self._ledger.progress.cursor.after(step))
        if layout.split == "whole":
            return next(queue.steps(layout, rank))[1] is None
        return queue.reach(queue.start + rank + 1) <= queue.start + rank

    def _catch_up(self, layout: Layout | None = None) -> None:
        """Take the epoch's last step with the other ranks, if this rank has no part in it.

        They take it in `layout`, or else in that of the step before.
        """
        cursor, latest = self._ledger.progress.cursor, self._ledger.entry.latest
        if latest is None or latest.span.last or not latest.ends_pass:
            return
        if cursor.point == (latest.epoch, latest.span.stop, latest.step + 1):
            layout = layout or latest.layout
            step, _ = next(self._traversal.queue(cursor).steps(layout, 0), (None, None))
            self._pass_over(step, layout)

    def _pass_over(self, step: Step | None, layout: Layout) -> None:
        if step is None:
            self._ledger.roll_over()
            return
        self._traversal.sampling.handed(step)
        if self._ledger.commits is not None:
            self._record(step, layout, 0)
        self._ledger.advance(step, layout)

    # Errors, and the end.

    def interrupt(self) -> None:
        failed, self._failed = self._failed, None
        if failed is not None and failed.left_at is None:
            self._failed = failed._replace(left_at=self._standing())
        self._run.executor.stop()

    def skip_failed(self) -> bool:
        failed, self._failed = self._failed, None
        if failed is None or failed.left_at != self._standing():  # The loop has moved the cursor.
            return False
        self._pass_failed(failed)
        return failed.span.last

    def _pass_failed(self, failed: FailedBatch) -> None:
        cursor, (layout, rank) = self._ledger.progress.cursor, self._dealing
        if not self._options.in_order:
            self._source.owed.offer(failed.result.work, cursor, failed.span)
        # A custom sampler's step is on record only while it is the one planned.
        step, _ = next(self._traversal.queue(cursor).steps(layout, rank))
        self._pass_over(step, layout)

    def _standing(self) -> tuple[int, ...]:
        progress = self._ledger.progress
        return progress.version, *progress.cursor.point

    def close(self, finished: bool) -> None:
        if finished:  # The batch size may have been set since this rank's last batch.
            self._catch_up(self._source.dealing(self._pads_alone).layout)
        self._run.executor.end()

    # What the ranks compare.

    def facts(self) -> Facts | None:
        if not self._is_compared:
            return None
        replayed = self._traversal.splits and not self._traversal.sampling.pure
        return self._facts | ({INDICES: self._first_step} if replayed else {})

    def _order_facts(self, place: Place) -> Facts:
        sampling = self._traversal.sampling
        facts: Facts = {"dataset length": length_of(self._source.dataset)}
        if not self._traversal.splits:  # Ranks may be at other positions, in batches of their own.
            return facts | {"epoch": place.epoch, "being in mid-epoch": place.position > 0}
        identity = sampling.identity()
        facts["order"] = identity.kind, identity.size, identity.params
        facts |= facts_of_place(place, self._dealing.layout)
        if sampling.pure:
            # Seeds may differ where they have no say in the order, so its indices are compared.
            epoch = sampling.open(self._run.binding.seed, place.epoch, place.position)
            facts[INDICES] = epoch.take(range(place.position, epoch.reach(place.position + _PROBE)))
        return facts
