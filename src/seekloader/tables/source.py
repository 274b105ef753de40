"""The source for map-style datasets: a sampler's order, dealt to this rank and read by index."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils import data

from seekloader.errors import MAX_COUNT, StateError
from seekloader.objects.copies import with_own_tables
from seekloader.objects.sized import length_of
from seekloader.orders.dealing import Layout, Step
from seekloader.ranks.handshake import INDICES, ROWS
from seekloader.ranks.topology import Topology
from seekloader.samplers.custom.chain import rank_attribute
from seekloader.samplers.custom.replay import ReplaySampling
from seekloader.samplers.editing import new_exclusions
from seekloader.sources.committing import need_commits, record
from seekloader.sources.epochs import announce, epoch_listeners, knows_epoch
from seekloader.sources.run import Run, Settings
from seekloader.sources.source import (
    Draft,
    Exclude,
    Facts,
    Move,
    NameEpoch,
    Offer,
    Pass,
    Seek,
    Skip,
    Source,
    SourceInfo,
)
from seekloader.state import format as format_
from seekloader.state.format import State
from seekloader.state.history import Place, fingerprint
from seekloader.state.ledger import BatchInfo
from seekloader.tables import rows
from seekloader.tables.adopt import adopt
from seekloader.tables.budget import KEY, Budget, spent_in
from seekloader.tables.fetch import Draws, Fetcher
from seekloader.tables.jobs import (
    Dealing,
    Job,
    Unordered,
    in_runs,
    in_turns,
    plan_jobs,
    to_the_idle,
)
from seekloader.tables.joining import check_in_step, join
from seekloader.tables.recorder import Recorder, with_later_changes
from seekloader.tables.wiring import Wiring
from seekloader.workers.failures import Failure
from seekloader.workers.options import Options
from seekloader.workers.reader import Result

_PROBE = 64  # indices of a native order that the ranks compare


class Failed(NamedTuple):
    """The batch that could not be made, and where that has left the run."""

    result: Result
    span: Step
    at: tuple[int, ...] | None = None


class TableSource(Source, Pass):
    def __init__(self, dataset: Any, sampler: Any, batch_sampler: Any, settings: Settings) -> None:
        """`batch_sampler` is one that the user gave."""
        adopted = adopt(dataset, sampler, batch_sampler, settings.shard, settings.tail or "pad")
        if batch_sampler is None:
            adopted.batch_size, adopted.drop_last = settings.batch_size or 1, settings.drop_last
        if adopted.drop_last and adopted.tracker.binding.sampler_topology is None:
            adopted.tail = "exact"  # An incomplete step is dropped, even if padding would fill it.
        self.adopted, self.tracker = adopted, adopted.tracker
        self.run = Run(dataset, settings, self.tracker.ledger, self.tracker.binding)
        self._dataset, self._budget = dataset, Budget()
        self._recorder = Recorder(self.tracker)
        self._announced: int | None = None  # in this pass
        self._excluded: list[Any] = []  # by this run's own calls, which a load does not undo
        self._first_step: int | None = None  # a fingerprint of a custom sampler's
        self._failed: Failed | None = None
        self._unordered: Unordered | None = None
        self._rows = rows.RowsOfRun(self._dataset)
        self._facts: dict[str, Any] | None = None  # for other ranks; empty until a pass has them
        self.tracker.rows = self._rows.to_save()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_options": None, "_failed": None}

    def note_samplers(self, loader: data.DataLoader[Any]) -> None:
        self._wiring = Wiring(loader, self.adopted)

    def check_samplers(self, loader: data.DataLoader[Any]) -> None:
        """Raise if they are no longer those that were noted."""
        self._wiring.check(loader)

    def read_ahead(self) -> None:
        """Read a custom sampler one step ahead, for a framework whose own loader does."""
        self.adopted.read_ahead()

    def announce_epoch(self, epoch: int) -> bool:
        """Make the length that of a coming epoch, and say whether a custom sampler was told of it.

        One whose order would change by being told twice is left to the pass.
        """
        return self.adopted.announce_early(epoch)

    def announce_as_saved(self) -> None:
        """After a load: tell such a sampler twice all the same, if the saved run had done so."""
        if isinstance(sampling := self.tracker.sampling, ReplaySampling):
            sampling.announce_as_saved(self.run.binding.seed, self.run.ledger.progress.cursor)

    def with_later_changes(self, state: State, then: Place) -> State:
        """The `state` of `then`, with the weights, exclusions and jumps of the open step."""
        if not self.tracker.sampling.pure:
            return state
        return with_later_changes(state, then, self.tracker, self.dealing().rank)

    def dealing(self) -> Dealing:
        ranks, adopted = self.tracker.dealt_to(), self.adopted
        layout = adopted.layout(ranks.world_size)
        size = self.run.rank_batch_size(0 if adopted.atomic else layout.batch_size)
        split = (
            self.run.settings.split
            if self.run.settings.split and layout.split != "whole"
            else layout.split
        )
        tail, settings = layout.tail, self.run.settings
        if tail != "trim":
            tail = "alone" if settings.pads_alone else "exact" if settings.tail == "exact" else tail
        layout = layout._replace(batch_size=size or layout.batch_size, split=split, tail=tail)
        return Dealing(layout, ranks.rank)

    def begin(self, options: Options) -> Pass:
        self._options = options
        self._dealing, self._announced, self._first_step = self.dealing(), None, None
        self._failed = None
        if (
            self.run.ledger.progress.place_of_next_pass.step == self.run.ledger.progress.cursor.step
        ):  # Not a peek.
            self._catch_up()
        self.run.executor.begin(options)
        self.tracker.begin()
        self._facts = {} if self.tracker.shares_rows and self.run.compares_ranks else None
        return self

    def align(self) -> None:
        self.tracker.leave_spent_epoch(self._dealing.layout)

    def steps(self) -> Iterator[Offer]:
        def opened(offer: Offer) -> Offer:
            self._record(offer.info.span, offer.info.layout, len(offer.info.indices))
            return offer

        steps = self._steps(self._options)
        return steps if self.run.ledger.commits is None else map(opened, steps)

    def _steps(self, options: Options) -> Iterator[Offer]:
        tracker, ledger, (layout, rank) = self.tracker, self.run.ledger, self._dealing
        if (epoch := ledger.progress.cursor.epoch) != self._announced:
            self.adopted.announce(epoch)
            self._shifts = self.run.dataset_epochs.shifts(epoch)
            announce(options, self.run.binding.seed, epoch, self._shifts)
            tracker.refresh()  # The dataset may have changed its length.
            self._after_announcing(ledger.progress.cursor)
            self._announced = epoch
        place = ledger.progress.cursor
        self._budget.rewind(*place[:2])
        (key, results), self.run.executor.ahead = self.run.executor.ahead or (None, None), None
        # A dataset that knows its epoch may share it with all workers, or change its length.
        endless = self._runs_on(options) and not knows_epoch(options.dataset)
        if results is None or key != self._key(place[:3]):
            step, rank_slice = next(tracker.plan(layout, rank, place), (None, None))
            if step is not None and self._first_step is None:
                self._first_step = tracker.sampling.fingerprint(step)
            if rank_slice is None:
                self._pass_over(step, layout)
                return iter(())
            atomic, spares = self.adopted.atomic, options.max_errors > 0
            jobs = plan_jobs(tracker, self._dealing, place, atomic, endless, spares)
            if shifts := self._shifts:
                jobs = (job._replace(shifts=shifts) for job in jobs)
            if not options.in_order:
                if self._unordered is None or not self._unordered.stands_at(place):
                    self._unordered = Unordered(place)
                jobs = self._unordered.jobs(jobs)
            results = self._run(options, jobs)
        return self._offers(options, results, endless)

    def _after_announcing(self, place: Place) -> None:
        """The dataset now has this epoch's rows, which its `set_epoch` may have chosen."""
        if self.run.settings.checks and not self.run.is_copy and epoch_listeners(self._dataset):
            self._rows.enter(place)
        if self._facts is not None and not self._facts:
            self._facts = self._order_facts() | {ROWS: self._rows.to_compare(place.step)}

    def interrupt(self) -> None:
        if self._failed is not None and self._failed.at is None:
            self._failed = self._failed._replace(at=self._standing())
        else:
            self._failed = None
        self.run.executor.stop()

    def skip_failed(self) -> bool:
        failed, self._failed = self._failed, None
        if failed is None or failed.at != self._standing():  # The loop has moved the cursor since.
            return False
        self._pass_failed(failed)
        return failed.span.last

    def _pass_failed(self, failed: Failed) -> None:
        if self._unordered is not None and not self.run.settings.in_order:
            self._unordered.offer(failed.result.work, self.run.ledger.progress.cursor, failed.span)
        layout, rank = self._dealing
        # A custom sampler's step is on record only while it is the one planned.
        step, _ = next(self.tracker.plan(layout, rank, self.run.ledger.progress.cursor))
        self._pass_over(step, layout)

    def _standing(self) -> tuple[int, ...]:
        return self.run.ledger.progress.version, *self.run.ledger.progress.cursor[:3]

    def close(self, finished: bool) -> None:
        if finished:
            self._catch_up()
        self.run.executor.end()

    def _runs_on(self, options: Options) -> bool:
        """Whether the workers may fetch on into the next epoch."""
        return options.persistent_workers and options.in_order and self.tracker.sampling.pure

    def _run(self, options: Options, jobs: Iterator[Job]) -> Iterator[Result]:
        workers = options.num_workers or 1
        if options.in_order:
            plan = in_turns(jobs, workers)
        else:
            plan = to_the_idle(jobs, workers, self.run.executor.load)
        if self.tracker.sampling.pure and not options.num_workers:
            plan = in_runs(plan)
        pace = self.tracker.sampling.pace(self._dealing.layout)
        depth = {"deepen": pace == "free", "shallow": pace == "ahead"}
        reader = Fetcher(options, self._draws())
        return self.run.executor.run(options, reader, plan, self._seeds(), None, **depth)

    def _draws(self) -> Draws:
        tracker, chain = self.tracker, self.adopted.chain
        if tracker.splits:
            return Draws()
        by_index = self.run.binding.sampler_topology is not None or any(map(rank_attribute, chain))
        return Draws(self.run.binding.noise_rank, by_index)

    def shared_with_copy(self, options: Options) -> dict[int, Any]:
        shared = {id(options.dataset): options.dataset}
        if isinstance(sampling := self.tracker.sampling, ReplaySampling):
            shared |= sampling.stand_ins(self.place().epoch)
        if epoch_listeners(options.dataset):  # Its `set_epoch` may shuffle it.
            shared |= with_own_tables(options.dataset)
        return shared

    def _readers_after(self, result: Result) -> Any:
        """The readers' states, for the ledger. Those of a plain dataset have none."""
        return None

    def _offers(
        self, options: Options, results: Iterator[Result], endless: bool
    ) -> Iterator[Offer]:
        tracker, ledger, (layout, rank) = self.tracker, self.run.ledger, self._dealing
        # Out of order, the cursor counts the steps as if they had come in order.
        spans = None if options.in_order else tracker.plan(layout, rank, ledger.progress.cursor)
        reviewed = (layout, options.num_workers > 0)
        ends = False
        for result in results:
            job: Job = result.work
            number, indices = ledger.progress.cursor.step, job.indices
            span = job.span if spans is None else next(spans)[0]
            if result.note:
                try:
                    if type(result.note) is Failure:
                        raise result.note.error
                    indices = self._budget.spend(result.note, job, number, options.max_errors)
                except Exception:
                    self._failed = Failed(result._replace(holder=[], note=None), span)
                    raise
            if spans is not None and self._unordered is not None:
                self._unordered.offer(job, ledger.progress.cursor, span)
            ends = span.last or (layout.tail == "exact" and rank > 0 and self._is_left_out(span))
            if ends and endless:
                following = (job.epoch + 1, 0, number + 1 + (not span.last))
                self.run.executor.ahead = self._key(following), results
            if not tracker.sampling.pure:
                tracker.sampling.review(span, *reviewed)
                tracker.sampling.handed(span)
            step = BatchInfo(
                job.epoch, number, indices, job.padding, job.positions, span, layout, ends
            )
            yield Offer(result.holder, step, self._readers_after(result))
        if not (ends or tracker.sampling.pure):  # The sampler has ended sooner than it said.
            self._pass_over(None, layout)
            tracker.sampling.review(None, *reviewed)

    def _key(self, place: tuple[int, int, int]) -> tuple[Any, ...]:
        """All that the batches from `place` on are planned for."""
        return self.run.ledger.progress.version, place, self.run.binding.seed, self._dealing

    def _seeds(self) -> tuple[int, int, int]:
        return (
            self.run.binding.seed,
            self.run.ledger.progress.cursor.epoch,
            self.run.binding.noise_rank,
        )

    def _is_left_out(self, step: Step) -> bool:
        """Whether this rank has no part in the step after `step`."""
        layout, rank = self._dealing
        if layout.drop_last:
            return False
        queue = self.tracker.queue(self.run.ledger.progress.cursor.after(step))
        if layout.split == "whole":
            return next(queue.steps(layout, rank))[1] is None
        return queue.reach(queue.start + rank + 1) <= queue.start + rank

    def _catch_up(self) -> None:
        """Take the epoch's last step with the other ranks, if this rank has no part in it."""
        progress, latest = self.run.ledger.progress, self.run.ledger.entry.latest
        if latest is None or latest.span.last or not latest.ends_pass:
            return
        if progress.cursor[:3] == (latest.epoch, latest.span.stop, latest.step + 1):
            step, _ = next(self.tracker.plan(latest.layout, 0, progress.cursor), (None, None))
            self._pass_over(step, latest.layout)

    def _pass_over(self, step: Step | None, layout: Layout) -> None:
        ledger = self.run.ledger
        if step is None:
            ledger.roll_over()
            return
        self.tracker.sampling.handed(step)
        if ledger.commits is not None:
            self._record(step, layout, 0)
        ledger.advance(step, layout)

    @property
    def _in_order_because(self) -> str | None:
        if not (self.tracker.per_rank or self.adopted.atomic):
            return None
        return (
            "the sampler and not the loader splits the data, so open rows could not be shared out "
            "again. Let the loader split it (shard=True)."
        )

    def _record(self, span: Step, layout: Layout, size: int) -> None:
        if self._in_order_because is None:
            self._recorder.record(span, self._dealing.rank, layout, size)
        else:
            record(self, span, size)

    def move(self, move: Move) -> None:
        match move:
            case NameEpoch(epoch):
                self.tracker.set_epoch(epoch)
            case Seek(epoch, position):
                self.tracker.seek(epoch, position)
            case Skip(samples):
                self._skip(samples)
            case Exclude(indices):
                self._exclude(indices)

    def _exclude(self, indices: Any) -> None:
        tracker, dataset = self.tracker, self._dataset
        if not tracker.sampling.pure:
            raise TypeError(
                "exclude() needs shuffle=, a native sampler or torch's DistributedSampler. With "
                "any other, the loader cannot tell where the rows will come, or how long an epoch "
                "is. Leave them out in the sampler."
            )
        self.run.need_order("exclude()")
        need_commits(self, "exclude()")
        tracker.refresh()
        size = MAX_COUNT if (length := length_of(dataset)) is None else length
        asked = new_exclusions(indices, size, ())
        tracker.exclude(new_exclusions(asked, size, self.run.ledger.progress.cursor.edits))
        self._excluded.append(asked)

    def save(self) -> Draft:
        self.run.need_order("state_dict()")
        self.tracker.rows = self._rows.to_save()
        return Draft(self._budget.stamp(self.tracker.state(), self.run.topology))

    def restore(self, state: State, appended: bool) -> None:
        saved = self.tracker.with_own_rows(state)
        if self.run.settings.checks and self._rows.differ(saved, appended):
            raise StateError(rows.OTHER_ROWS)
        spent = spent_in(saved, self.run.topology)
        self.adopted.load(state, appended)
        self._after_restoring(spent, saved.rows)

    def restore_torchdata(self, saved: Mapping[str, Any], lacking: Mapping[str, int]) -> None:
        """Go on from a state of torchdata's, with `lacking` for what it does not hold."""
        self.adopted.load(saved, False, **lacking)
        self._after_restoring([], None)

    def _after_restoring(self, spent: list[int], saved_rows: format_.Rows | None) -> None:
        tracker = self.tracker
        self._budget.restore(self.run.ledger.progress.cursor, spent)
        self._rows.restore(saved_rows)
        if self._excluded:
            self._excluded = [np.concatenate(self._excluded)]
            edits = self.run.ledger.progress.cursor.edits
            tracker.exclude(new_exclusions(self._excluded[0], MAX_COUNT, edits))

    def join(self, states: Sequence[Any], loading: bool) -> dict[str, Any]:
        found = [format_.decode(state) for state in states]
        spent = tuple(e for state in found for e in state.ranks if len(e) == 3 and KEY in e)
        if len(spent) == sum(len(state.ranks) for state in found):  # That is all they hold.
            found = [state._replace(ranks=()) for state in found]
            first, *others = map(format_.encode, found)
            if any(other != first for other in others):
                by_rank = tuple({entry["rank"]: entry for entry in spent}.values())
                return format_.encode(join(found, self.tracker, loading)._replace(ranks=by_rank))
        merged = super().join(states, loading)
        check_in_step(found, self.tracker)
        return merged

    def describe(self) -> SourceInfo:
        tracker, sampling, layout, problems = self.tracker, self.tracker.sampling, None, []
        try:
            layout = self.dealing().layout
        except ValueError as error:  # The first pass would raise this.
            problems.append(str(error))
        return SourceInfo(
            sampling.resume,
            problems,
            layout,
            splits=tracker.splits,
            per_rank=tracker.per_rank or not tracker.shares_rows,
            follows_seed=sampling.follows_seed(),
            ambiguous=self._ambiguous(),
            in_order_because=self._in_order_because,
            counts_batches=self.adopted.atomic,
            replayed=not sampling.pure,
        )

    def identity(self) -> Facts:
        tracker, (layout, _), seed = self.tracker, self.dealing(), self.run.binding.seed
        tracker.refresh()
        place, identity = self.run.ledger.progress.place_without_peek, tracker.sampling.identity()
        facts = {
            "seed": seed,
            "dataset length": identity.size,
            "order": (identity.kind, identity.params),
            "batch size": layout.batch_size,
            "tail": layout[2:],
            "cursor (epoch, position)": place[:2],
            "step": place.step,
            "open, appended and excluded rows": fingerprint(place),
        }
        if tracker.sampling.pure:
            facts["order's settings"] = tracker.sampling.save(place)
            facts["epoch from torchdata"] = tracker.sampling.inherited() if tracker.splits else None
        elif tracker.splits and layout.world_size > 1:
            facts["sampler's next indices"] = tracker.sampling.opening(seed, place.epoch)
        compares = self.run.settings.checks and tracker.shares_rows
        return facts | {ROWS: rows.fingerprint(self._dataset) if compares else None}

    def _order_facts(self) -> dict[str, Any]:
        tracker, sampling, place = (
            self.tracker,
            self.tracker.sampling,
            self.run.ledger.progress.cursor,
        )
        facts: dict[str, Any] = {"dataset length": length_of(self._dataset)}
        if not tracker.splits:  # Ranks may be at different positions, in batches of their own.
            return facts | {"epoch": place.epoch, "being in mid-epoch": place.position > 0}
        identity, layout = sampling.identity(), self._dealing.layout
        facts |= {
            "order": (identity.kind, identity.size, identity.params),
            "batch size": layout.batch_size,
            "tail": layout[2:],
            "cursor (epoch, position)": place[:2],
            "open, appended and excluded rows": fingerprint(place),
        }
        if sampling.pure:
            # Seeds may differ where they have no say in the order, so its indices are compared.
            epoch = sampling.open(self.run.binding.seed, place.epoch, place.position)
            positions = range(place.position, epoch.reach(place.position + _PROBE))
            facts[INDICES] = epoch.take(positions)
        return facts

    def facts(self) -> Facts | None:
        if self._facts is None:
            return None
        replayed = self.tracker.splits and not self.tracker.sampling.pure
        return self._facts | ({INDICES: self._first_step} if replayed else {})

    def _ambiguous(self) -> str | None:
        kind = self.tracker.sampling.identity().kind
        if kind == "sequential":
            return None
        sampler = self.adopted.chain[0] if self.adopted.chain else self.adopted.native
        return "a shuffle" if kind == "random" else f"a {type(sampler).__name__}"

    def place(self) -> Place:
        place = super().place()
        return self.tracker.shown(self.dealing().layout) if place.position else place

    def count(self, whole: bool) -> int:
        self.tracker.refresh()
        if not whole and self.run.ledger.progress.empty:
            return 0
        place = self.place()
        start = Place(place.epoch, edits=place.edits) if whole else place
        return self.tracker.count(*self.dealing(), start)

    def _skip(self, samples: int) -> None:
        self.run.need_order("skip()")
        if self.adopted.atomic:
            raise ValueError(
                "With a batch sampler that the loader does not split, the position counts batches "
                "and not samples. Use loader.seek(loader.epoch, loader.position + batches)."
            )
        self.tracker.skip(samples)

    def indices_at(self, step: int) -> list[Any]:
        self.run.need_order("indices_at()")
        if self.tracker.per_rank and self.run.binding.sampler_topology is not None:
            raise ValueError(
                "The sampler splits the data itself, so this rank cannot know the other ranks' "
                "samples. Log loader.last_batch on each rank, or let the loader split the data."
            )
        indices = self.tracker.indices_at(step, self.dealing().layout)
        return list(indices[0]) if self.adopted.atomic else indices

    def gathering(self, latest: BatchInfo) -> Topology:
        self.run.need_order("gather()")
        tracker, layout = self.tracker, latest.layout
        if layout.tail == "exact" and not layout.drop_last:
            if latest.span.last:
                uneven = (len(latest.span.ends) or latest.span.size) < layout.world_size
            else:
                place = self.run.ledger.progress.cursor._replace(
                    epoch=latest.epoch, position=latest.span.stop
                )
                last_rank = layout.world_size - 1
                uneven = tracker.count(layout, 0, place) != tracker.count(layout, last_rank, place)
            if uneven:
                raise RuntimeError(
                    'With tail="exact", some ranks have no batch in this epoch\'s last step, so '
                    'gather() would hang there. Use tail="pad": gather() removes the padding.'
                )
        return self.run.topology if tracker.per_rank else tracker.dealt_to()
