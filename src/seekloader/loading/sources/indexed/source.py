"""The source for map-style datasets: a sampler's order, dealt to this rank and read by index."""

from collections.abc import Iterator
from typing import Any

from seekloader.core import state as format_
from seekloader.core.dealing import Layout, Step
from seekloader.core.history import Place
from seekloader.core.ledger import Entry
from seekloader.loading.executors.reader import Result
from seekloader.loading.options import Options
from seekloader.loading.sources.epochs import announce, epoch_listeners
from seekloader.loading.sources.indexed.budget import Budget
from seekloader.loading.sources.indexed.fetch import Fetcher
from seekloader.loading.sources.indexed.jobs import Dealing, Job, in_turns, plan_jobs, to_the_idle
from seekloader.loading.sources.source import Handout, Offer, Source
from seekloader.samplers.foreign.adopt import Adopted
from seekloader.topology import Topology

_PROBE = 64


class IndexedSource(Source):
    def __init__(self, adopted: Adopted, loader: Any) -> None:
        self.adopted, self.tracker = adopted, adopted.tracker
        super().__init__(self.tracker.ledger, self.tracker.binding, loader)
        self._budget = Budget()
        self._announced: int | None = None  # in this pass

    def dealing(self) -> Dealing:
        ranks, adopted = self.tracker.dealt_to(), self.adopted
        layout = adopted.layout(ranks.world_size)
        size = self.rank_batch_size(0 if adopted.atomic else layout.batch_size)
        split = self.split if self.split and layout.split == "stride" else layout.split
        layout = layout._replace(batch_size=size or layout.batch_size, split=split)
        return Dealing(layout, ranks.rank)

    def begin(self, options: Options) -> None:
        self._dealing, self._announced = self.dealing(), None
        self._catch_up()
        self.executor.begin(options)
        self.tracker.begin()

    def align(self) -> None:
        self.tracker.leave_spent_epoch(self._dealing.layout)

    def steps(self, options: Options) -> Iterator[Offer]:
        tracker, ledger, (layout, rank) = self.tracker, self.ledger, self._dealing
        if (epoch := ledger.progress.cursor.epoch) != self._announced:
            self.adopted.announce(epoch)
            announce(options, self.binding.seed, epoch)
            tracker.refresh()  # The dataset may have changed its length.
            self._announced = epoch
        place = ledger.progress.cursor
        self._budget.rewind(*place[:2])
        (key, results), self.executor.ahead = self.executor.ahead or (None, None), None
        # A dataset that hears of the epoch may share it with all workers, or change its length.
        endless = self._runs_on(options) and not epoch_listeners(options.dataset)
        if results is None or key != self._key(place[:3]):
            step, hand = next(tracker.plan(layout, rank, *place[:2]), (None, None))
            if hand is None:
                self._pass_over(step, layout)
                return iter(())
            atomic, spares = self.adopted.atomic, options.max_errors > 0
            jobs = plan_jobs(tracker, self._dealing, place, atomic, endless, spares)
            results = self._run(options, jobs)
        return self._offers(options, results, endless)

    def end(self, finished: bool) -> None:
        if finished:
            self._catch_up()
        super().end(finished)

    def _runs_on(self, options: Options) -> bool:
        """Whether the workers may fetch on into the next epoch."""
        return options.persistent_workers and options.in_order and self.tracker.sampling.pure

    def _run(self, options: Options, jobs: Iterator[Job]) -> Iterator[Result]:
        workers = options.num_workers or 1
        if options.in_order:
            plan = in_turns(jobs, workers)
        else:
            plan = to_the_idle(jobs, workers, self.executor.load)
        return self.executor.run(options, Fetcher(options), plan, self._seeds(), deepen=True)

    def _readers_after(self, result: Result) -> Any:
        """The readers' states, for the ledger. Those of a plain dataset have none."""
        return None

    def _offers(
        self, options: Options, results: Iterator[Result], endless: bool
    ) -> Iterator[Offer]:
        tracker, ledger, (layout, rank) = self.tracker, self.ledger, self._dealing
        # Out of order, the cursor counts the steps as if they had come in order.
        spans = (
            None if options.in_order else tracker.plan(layout, rank, *ledger.progress.cursor[:2])
        )
        for result in results:
            job: Job = result.work
            number, indices = ledger.progress.cursor.step, job.indices
            if result.note:
                indices = self._budget.spend(result.note, job, number, options.max_errors)
            span = job.span if spans is None else next(spans)[0]
            ends = span.last or (layout.tail == "exact" and rank > 0 and self._is_left_out(span))
            if ends and endless:
                following = (job.epoch + 1, 0, number + 1 + (not span.last))
                self.executor.ahead = self._key(following), results
            if not tracker.sampling.pure:
                tracker.sampling.handed(span)
            step = Handout(
                job.epoch, number, indices, job.padding, job.positions, span, layout, ends
            )
            yield result.tray, step, self._readers_after(result)

    def _key(self, place: tuple[int, int, int]) -> tuple[Any, ...]:
        """All that the batches from `place` on are planned for."""
        return self.ledger.progress.version, place, self.binding.seed, self._dealing

    def _seeds(self) -> tuple[int, int, int]:
        return self.binding.seed, self.ledger.progress.cursor.epoch, self.topology.rank

    def _is_left_out(self, step: Step) -> bool:
        """Whether this rank has no part in the step after `step`."""
        (layout, rank), number = self._dealing, self.ledger.progress.cursor.epoch
        if layout.split == "whole":
            return next(self.tracker.plan(layout, rank, number, step.stop))[1] is None
        epoch = self.tracker.sampling.open(self.binding.seed, number, step.stop)
        return epoch.reach(step.stop + rank + 1) <= step.stop + rank

    def _catch_up(self) -> None:
        """Take the epoch's last step with the other ranks, if this rank has no part in it."""
        progress, _, latest = self.ledger.entry
        if latest is not None and latest.ends_pass and not latest.span.last:
            place = (latest.epoch, latest.span.stop, latest.step + 1)
            if progress.cursor[:3] == place:
                self._pass_over(self.tracker.step_at(*place[:2], latest.layout), latest.layout)

    def _pass_over(self, step: Step | None, layout: Layout) -> None:
        if step is None:
            self.ledger.progress = self.ledger.progress.rolled_over()
        else:
            self.tracker.hand_over(step, layout)

    def state_dict(self) -> dict[str, Any]:
        self.need_order("state_dict()")
        return format_.encode(self.tracker.state())

    def load_state_dict(self, state: Any, **lacking: Any) -> None:
        self.adopted.load(state, **lacking)
        self.ledger.entry = Entry(self.ledger.progress)

    @property
    def per_rank(self) -> bool:
        return self.tracker.per_rank

    def facts(self) -> dict[str, Any]:
        tracker, (layout, _), seed = self.tracker, self.dealing(), self.binding.seed
        tracker.refresh()
        place, identity = self.ledger.progress.without_peek, tracker.sampling.identity()
        facts = {
            "seed": seed,
            "dataset length": identity.size,
            "order": (identity.kind, identity.params),
            "batch size": layout.batch_size,
            "tail": layout[2:],
            "cursor (epoch, position)": place[:2],
            "step": place.step,
        }
        if tracker.sampling.pure:
            facts["order's settings"] = tracker.sampling.save(place)
            facts["epoch from torchdata"] = tracker.sampling.inherited() if tracker.splits else None
        elif tracker.splits:
            epoch = tracker.sampling.open(seed, place.epoch, place.position)
            # With a state of its own, a sampler must not be read further than the next steps.
            probe = _PROBE if tracker.sampling.resume != "sampler-state" else 0
            stop = epoch.reach(place.position + probe)
            facts["sampler's next indices"] = repr(epoch.take(range(place.position, stop)))
        return facts

    @property
    def topology(self) -> Topology:
        return self.tracker.topology

    def place(self) -> Place:
        place = super().place()
        return self.tracker.shown(self.dealing().layout) if place.position else place

    def length(self) -> int:
        self.tracker.refresh()
        return self.tracker.count(*self.dealing(), Place(self.place().epoch))

    def remaining(self) -> int:
        self.tracker.refresh()
        empty = self.ledger.progress.empty
        return 0 if empty else self.tracker.count(*self.dealing(), self.place())

    def set_epoch(self, epoch: int) -> None:
        self.tracker.set_epoch(epoch)

    def seek(self, epoch: int, position: int) -> None:
        self.tracker.seek(epoch, position)

    def skip(self, samples: int) -> None:
        self.need_order("skip()")
        if self.adopted.atomic:
            raise ValueError(
                "With a batch sampler that the loader does not split, the position counts batches "
                "and not samples. Use loader.seek(loader.epoch, loader.position + batches)."
            )
        self.tracker.skip(samples)

    def indices_at(self, step: int) -> list[Any]:
        self.need_order("indices_at()")
        if self.tracker.per_rank and self.tracker.sampler_topology is not None:
            raise ValueError(
                "The sampler splits the data itself, so this rank cannot know the other ranks' "
                "samples. Log loader.last_batch on each rank, or let the loader split the data."
            )
        indices = self.tracker.indices_at(step, self.dealing().layout)
        return list(indices[0]) if self.adopted.atomic else indices

    def gathering(self, latest: Handout) -> Topology:
        self.need_order("gather()")
        tracker, layout = self.tracker, latest.layout
        if layout.tail == "exact" and not layout.drop_last:
            place, last_rank = Place(latest.epoch, latest.span.start), layout.world_size - 1
            if tracker.count(layout, 0, place) != tracker.count(layout, last_rank, place):
                raise RuntimeError(
                    'With tail="exact", some ranks have no batch in this epoch\'s last step, so '
                    'gather() would hang there. Use tail="pad": gather() removes the padding.'
                )
        return self.topology if tracker.per_rank else tracker.dealt_to()
