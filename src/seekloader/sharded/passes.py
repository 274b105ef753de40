"""One pass over a sharded stream: from the ledger's place to the batches that it offers."""

import weakref
from collections.abc import Iterator
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import default_collate, default_convert

from seekloader.orders.dealing import Layout, Step
from seekloader.seeding.rng import Borrowed, Seeder
from seekloader.sharded import routes
from seekloader.sharded.cursor import LaneCursor, LanesAndWeights
from seekloader.sharded.faults import CrashSearch, Fault
from seekloader.sharded.lane_state import LaneState
from seekloader.sharded.lanes import LaneDealer
from seekloader.sharded.lengths import LaneLengths
from seekloader.sharded.mixture import LaneMixture, WeightSchedule
from seekloader.sharded.pass_store import PassStore
from seekloader.sharded.planner import StepPlanner, StepSamples
from seekloader.sharded.reader import LaneSettings, RequestQueue, transforms_of
from seekloader.sharded.stream import ShardedStream
from seekloader.sources.committing import recorded
from seekloader.sources.source import Facts, Offer, Pass, Source
from seekloader.state.ledger import BatchInfo
from seekloader.workers import collate
from seekloader.workers.failures import WorkerLost, explain
from seekloader.workers.options import Options


class ShardedPass(Pass):
    """It holds none of its generators, so that dropping the iterator stops it without the gc."""

    def __init__(self, source: Source, cursor: LaneCursor, options: Options) -> None:
        self._source, self._cursor, self._run = source, cursor, cursor.run
        self._options = options
        # Workers give parts of batches, which are put together in order and pinned afterwards.
        self._reader_options = replace(options, pin_memory=False, device=None, in_order=True)
        self._weights: WeightSchedule | None = None
        self._search = CrashSearch()
        self._planner: weakref.ref[StepPlanner] | None = None
        # These three are forgotten once the loop has its next batch.
        self._allowed = 0  # faults in the epoch, since the loop has caught an error and goes on
        self._uncollated: tuple[int, int] | None = None  # a failed step's epoch and end
        self._dropped: set[tuple[int, int]] = set()  # those that the loop has moved past
        self.shared_facts: Facts | None = None
        if notice := cursor.silence_notice():
            self._run.ledger.notices.warn_once("no group", notice)
        cursor.leave_store()
        self._run.executor.begin(self._reader_options)
        self._run.ledger.begin()

    def facts(self) -> Facts | None:
        return self.shared_facts

    def steps(self) -> Iterator[Offer]:
        return recorded(self._source, self._past_crashes())

    def interrupt(self) -> None:
        self._cursor.rewinds += 1
        self._cursor.interrupted_at = self._run.ledger.progress.cursor.point
        self._cursor.reader.close()
        self._run.executor.stop()

    def skip_failed(self) -> bool:
        """What has failed is passed over as under `max_errors`, which keeps the ranks in step."""
        if self._uncollated is None:
            self._allowed = self._fault_limit() + 1
        else:  # Nothing tells which of its samples is to blame.
            self._dropped.add(self._uncollated)
            self._uncollated = None
        return False

    def close(self, finished: bool) -> None:
        self._cursor.leave_store()
        self._cursor.reader.close()
        self._run.executor.end()

    def _past_crashes(self) -> Iterator[Offer]:
        """Once it is known where a worker dies, the lane raises there, as for any other error."""
        lost = WorkerLost  # At exit, the module has lost its names.
        while True:
            try:
                yield from self._plan()
                return
            except lost as error:
                if not self._search.go_on(error.worker, self._options.num_workers):
                    raise
            self._run.executor.stop()

    def _plan(self) -> Iterator[Offer]:
        cursor, run, options, seed = self._cursor, self._run, self._options, self._run.binding.seed
        lanes, progress = self._start_lanes(), run.ledger.progress
        dealer, epoch = cursor.dealer(lanes), progress.cursor.epoch
        settings = LaneSettings(
            *(seed, cursor.shuffled_as(lanes), lanes.arrangement, lanes.appends),
            max_errors=self._fault_limit(),
            seeds_samples=options.rng is not None,
            serial=(progress.passes, cursor.rewinds),
            crashes=self._search.crashes,
        )
        seeds = (seed, 0 if options.persistent_workers else epoch, dealer.rank)
        queue = RequestQueue(run.executor, self._reader_options, cursor.reader, seeds, settings)
        store, ended = cursor.store_for(dealer, lanes), dict[int, int]()

        def planner_from(
            state: LaneState, dealer: LaneDealer, store: PassStore | None, depth: int | None
        ) -> StepPlanner:
            lengths = None
            if not cursor.stream.endless:
                shards, window = len(cursor.stream._sources[0].shards), state.arrangement.windows[0]
                held = window * min(shards, dealer.lanes)
                lengths = LaneLengths(dealer, state, store, held, depth)
                for lane, length in ended.items():
                    lengths.learn(lane, length, ended=True)
            return StepPlanner(
                *(state, dealer, queue, lengths, store),
                *(self._mixture_from, partial(self._spend, state), seed, run.settings.checks),
            )

        if (route := lanes.front.route) is not None:
            lanes = routes.exchanged(lanes, dealer, told := None if dealer.apart else store)
            if lanes.front.partial is not None:
                dealer_for = partial(cursor.stream._dealer, lanes.arrangement, rank=0)
                together = cursor.dealer(lanes, dealer.layout._replace(tail="pad"))
                start = lanes._replace(front=lanes.front.at(route.since))
                planner = planner_from(start, together, told, None)
                lanes, ended = routes.retraced(lanes, planner, dealer_for), planner.ended
        planner = planner_from(lanes, dealer, store, queue.depth)
        self._planner = weakref.ref(planner)
        seeder = options.seeder(seed, lanes.origin, f"collate {dealer.rank}")
        return self._offers(
            planner, _Batcher(cursor.stream, options, dealer.layout, seeder), dealer
        )

    def _start_lanes(self) -> LaneState:
        ledger, place = self._run.ledger, self._run.ledger.progress.cursor
        readers = self._cursor.readers_at(place)
        if (peek := ledger.entry.before_peek) is None or peek.step >= place.step:
            ledger.start_readers(readers)
        self._weights, earlier = readers.weights, readers.lanes
        lanes = self._cursor.lanes_at(place, readers)
        if place.position or not self._cursor.stream.endless:
            return lanes
        # Under `loader.epochs`, this may be one of several passes from the epoch's start.
        lanes = lanes._replace(opening=lanes.anchors)
        if earlier is None or earlier.epoch != lanes.epoch or ledger.progress.looping is None:
            return lanes
        return lanes._replace(reached=max(earlier.reached, earlier.front.total))

    def _offers(
        self, planner: StepPlanner, batcher: "_Batcher", dealer: LaneDealer
    ) -> Iterator[Offer]:
        ledger, layout = self._run.ledger, dealer.layout
        epoch, start = ledger.progress.cursor.epoch, ledger.progress.cursor.position
        try:
            found = planner.pass_over(start)
            after = planner.state
            for taken in planner if found else ():
                step, before, after = ledger.progress.cursor.step, after, taken.after
                self._cursor.read_draws |= planner.draws
                if self._options.max_errors:
                    self._cursor.ask_for_breaks(after)
                batch, turns = self._batch(batcher, taken, epoch, step)
                if dealer.drifts:
                    after = after.handed(before, taken.turns, gains=taken.last or not turns)
                span = Step(start, after.position, taken.last)
                readers = LanesAndWeights(after, self._weights)
                if turns:
                    positions = [max(turn - after.offset, -1) for turn in turns]
                    padding = len(turns) - len(taken.turns)
                    info = BatchInfo(
                        epoch, step, positions, padding, positions, span, layout, taken.last
                    )
                    holder, start = [batch], after.position
                    del batch, taken
                    self._allowed, self._uncollated, self._dropped = 0, None, set()
                    yield Offer(holder, info, readers)
                elif taken.last:  # The other ranks take this step.
                    ledger.advance(span, layout, readers=readers)
                    return
            ledger.roll_over(LanesAndWeights(planner.state, self._weights))
        finally:
            if self._planner is not None and self._planner() is planner:
                planner.close()

    def _batch(
        self, batcher: "_Batcher", taken: StepSamples, epoch: int, step: int
    ) -> tuple[Any, list[int]]:
        if (epoch, taken.after.position) in self._dropped:
            return None, []
        try:
            return batcher.batch(taken, step)
        except Exception:
            self._uncollated = epoch, taken.after.position
            raise

    def _mixture_from(self, lanes: LaneState) -> LaneMixture | None:
        """The next batch begins at `lanes`, so the weights that have been set are tied to that."""
        if self._weights is None:
            return None
        ledger, entry = self._run.ledger, self._run.ledger.entry
        step = entry.progress.cursor.step
        weights = self._cursor.settled(self._weights, lanes, step)
        if weights is not self._weights:
            self._weights = weights
            ledger.note(entry.readers._replace(weights=weights))
        if entry.before_peek is None or entry.before_peek.step != step:
            self._cursor.answer(weights)
        return weights.mixture

    def _fault_limit(self) -> int:
        passed = self._cursor.faults.count(self._run.ledger.progress.cursor.epoch)
        return max(self._options.max_errors, self._allowed, passed)

    def _spend(self, lanes: LaneState, faults: list[Fault]) -> None:
        place = self._run.ledger.progress.cursor
        self._cursor.faults.add(faults, place, self._fault_limit(), self._options.max_errors)
        if any(fault.shortens for fault in faults):
            self._cursor.note_break(lanes)


class _Batcher:
    """Pads, collates and pins the samples of one rank."""

    def __init__(
        self, stream: ShardedStream, options: Options, layout: Layout, seeder: Seeder
    ) -> None:
        self._stream, self._options, self._seeder = stream, options, seeder
        self._collate = options.timed(collate.quicker(options.collate_fn))
        self._draws = options.rng is not None and options.collate_fn not in (
            default_collate,
            default_convert,
        )
        self._pin = collate.Pinner() if options.pin_memory else None
        self._pads = layout.drop_last or (layout.world_size > 1 and layout.tail == "pad")
        self._spares: list[tuple[int, Any]] = []

    def batch(self, taken: StepSamples, step: int) -> tuple[Any, list[int]]:
        """The batch, and its turns with those of padding last. It has none if there is no batch."""
        turns, samples = list(taken.turns), list(taken.samples)
        if self._pads:
            if samples:  # Copies, since collate_fn may take a sample apart.
                self._spares = list(zip(turns, map(copy, samples), strict=True))
            for number in range(taken.size - len(samples)):
                self._spares = self._spares or [(-1, self._any_sample())]
                turn, sample = self._spares[number % len(self._spares)]
                turns.append(turn)
                samples.append(copy(sample))
        if not samples:
            return None, turns
        try:
            with Borrowed() if self._draws else nullcontext():
                if self._draws:
                    self._seeder.seed(turns[0])
                batch = self._collate(samples if self._options.batching else samples[0])
        except Exception as error:
            raise explain(error, f"while collating the batch of step {step}")  # noqa: B904
        return batch if self._pin is None else self._pin(batch), turns

    def _any_sample(self) -> Any:
        """For a rank that must pad before it has had a sample to repeat."""
        failure: Exception = ValueError("No shard has a sample to pad a batch with.")
        with Borrowed():
            self._seeder.seed(-1)
            for source in self._stream._sources:
                for shard in reversed(source.shards):
                    # The rank whose shard or sample it is will report any error.
                    try:
                        for sample in source.open(shard):
                            try:
                                for transform in transforms_of(source, self._options):
                                    sample = transform(sample)
                                return sample
                            except Exception as error:
                                failure = error
                    except Exception as error:
                        failure = error
        raise failure
