"""One pass over a stream: take each batch, and learn whether it is the last on all ranks."""

from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from itertools import islice
from typing import Any

from seekloader.objects.values import copy_of
from seekloader.orders.dealing import Step
from seekloader.ranks.handshake import ROWS
from seekloader.ranks.topology import ALONE, Topology
from seekloader.sources.committing import recorded
from seekloader.sources.epochs import Shifts, announce
from seekloader.sources.fingerprints import Fingerprint, without_floats
from seekloader.sources.iterator import Batches
from seekloader.sources.preview import copy_source
from seekloader.sources.resizing import rebuild_with
from seekloader.sources.source import Facts, Offer, Pass, Seek, Source
from seekloader.state.history import Place
from seekloader.state.ledger import BatchInfo
from seekloader.streams.chunks import ChunkSpec, make
from seekloader.streams.ending import EndAgreement
from seekloader.streams.reader import ReaderTask
from seekloader.streams.scheduling import RoundRobin, StreamReaders
from seekloader.streams.state import ReaderState, StreamState
from seekloader.streams.traits import Sharing
from seekloader.workers.options import Options
from seekloader.workers.reader import Result

_LONGEST_RUN_OUT = 256  # batches


class StreamPass(Pass):
    """The iterator alone holds it. What has to outlast a pass is in `readers`."""

    def __init__(
        self,
        source: Source,
        readers: StreamReaders,
        options: Options,
        sharing: Sharing,
        facts: Facts | None,
    ) -> None:
        self._source, self._run, self._ledger = source, source.run, source.run.ledger
        self._readers, self._options, self._sharing, self._facts = readers, options, sharing, facts
        self._epoch = self._ledger.progress.cursor.epoch
        self._stream = StreamState.blank(self._epoch, sharing.shape)  # as planned or last offered
        self._next_step: int | None = None  # while the readers that have made the last offer run
        self._task_start = (0, 0)
        self._shifts: Shifts = ()
        self._turns: RoundRobin | None = None
        self._agreement: EndAgreement | None = None
        self._censuses: set[int] = set()
        self._filler: tuple[Any, range] | None = None  # to pad with, once this stream has ended
        self._padding: Iterator[tuple[Any, range]] | None = None
        self._retried: int | None = None  # the step of an error that no row was to blame for

    def steps(self) -> Iterator[Offer]:
        entry, before, turns = self._ledger.entry, self._stream, self._turns
        size = self._run.rank_batch_size(self._run.settings.batch_size or 1)
        place, self._sharing = entry.progress.cursor, self._sharing.with_batch_size(size)
        stream = self._readers.stream_at(entry, place, self._sharing)
        if stream.in_workers is None or not place.position:
            in_workers = self._options.num_workers > 0 or len(stream.readers) > 1
            stream = stream._replace(in_workers=in_workers)
        if stream.seed_epoch is None or not place.position:
            persist = self._options.persistent_workers
            stream = stream._replace(seed_epoch=0 if persist else place.epoch)
        self._stream = stream
        (self._ledger.note if entry.before_peek else self._ledger.start_readers)(stream)
        self._padding = None
        # After a new batch size or a skip, the readers go on. Others would have to be resumed.
        if turns is None or stream.readers is not before.readers or place.step != self._next_step:
            self._drop_batches()
            self._epoch, self._censuses = place.epoch, set()
            self._task_start = entry.progress.passes, entry.progress.version
            self._turns = turns = RoundRobin(stream, self._options.in_order)
            self._run.executor.end()
            self._shifts = self._run.dataset_epochs.shifts(place.epoch)
            self._start_readers(turns, is_first=True)
        self._agreement = self._join_ranks(place)
        return recorded(self._source, self._offers(turns))

    def facts(self) -> Facts | None:
        if self._facts is None:
            return None
        if isinstance(name := getattr(self._options.dataset, "fingerprint", None), str):
            return self._facts | {ROWS: name}
        if self._run.settings.in_order and not self._ledger.progress.cursor.position:
            return self._facts | {ROWS: self._turns and self._turns.sample}
        return self._facts

    def interrupt(self) -> None:
        self._readers.agreements.is_interrupted = True
        self._run.executor.stop()
        self.close(finished=False)

    def skip_failed(self) -> bool:
        """As with torch's iterator: the rows read for the failed batch are dropped."""
        ledger, turns, self._turns = self._ledger, self._turns, None
        self._readers.agreements.is_interrupted = False
        stream: StreamState | None = ledger.entry.readers
        if turns is not None and turns.failed is not None and stream is not None:
            readers, (number, error) = list(stream.readers), turns.failed
            if stream.changes:  # The ledger's may be from before a skip, at another size.
                readers = turns.states
            readers[number] = readers[number].moved_on(error)
            ledger.start_readers(stream._replace(readers=tuple(readers)))
            self._retried = None
            return False
        # No row is to blame. One more try may help, and then the pass ends where it stands.
        before, self._retried = self._retried, ledger.progress.cursor.step
        if before != self._retried:
            return False
        if stream is not None and any(reader.errors for reader in stream.readers):
            # New workers could not be brought back here, and a new pass would fare no better.
            ledger.roll_over(stream.followed_by(stream.epoch + 1))
        return True

    def close(self, finished: bool) -> None:
        self._drop_batches()
        self._readers.end_pass(finished)

    def _drop_batches(self) -> None:
        self._filler = self._padding = self._next_step = None
        if self._turns is not None:
            self._turns.close()

    # Starting.

    def _join_ranks(self, place: Place) -> EndAgreement | None:
        sharing, rule, agreements = self._sharing, self._sharing.rule, self._readers.agreements
        if self._run.is_copy or rule is None:
            agreements.leave()
            return None
        # The name keeps other loaders apart. Ranks whose data depends on it must find each other
        # though they differ in batch size, or one has run the loader alone and moved its epoch.
        which = {"equal": f"{place.epoch}/{sharing.layout.batch_size}", "longest": place.epoch}
        name, base = f"{self._readers.traits.name}/{which.get(rule)}", self._step_in_epoch()
        return agreements.join(sharing.topology, name, place.epoch, base, rule)

    def _start_readers(self, turns: RoundRobin, is_first: bool = False) -> None:
        """At the size that is due. As many finish an epoch as began it, whatever `num_workers`."""
        run, options, sharing = self._run, self._options, self._sharing
        stream, rank, world_size = (
            self._state(turns),
            sharing.topology.rank,
            sharing.topology.world_size,
        )
        count, change = len(stream.readers), stream.reached
        rows = stream.shape.rows if change is None else change.rows
        layout = sharing.layout._replace(batch_size=rows // sharing.layout.world_size)
        if rows % layout.world_size:  # These steps are passed over, at a size of other ranks'.
            layout = layout._replace(batch_size=rows, world_size=1, split="stride")
        reads_all = self._readers.traits.reads_all(sharing.splitter, world_size)
        spec = ChunkSpec(
            run.binding.seed,
            self._epoch,
            stream.shape.rows,
            layout if change is None else None,
            sharing.dealt_rank,
            ranks=Topology(rank, world_size) if sharing.splitter == "kind" else ALONE,
            draws=0 if reads_all else run.binding.noise_rank,
            shifts=self._shifts,
            compares=run.settings.checks,
        )
        # However the readers end, each has had its share of the steps before the cursor, or all.
        steps = stream.changes[0].step if stream.changes else self._step_in_epoch()
        shares = [0 if stream.position else (steps - n + count - 1) // count for n in range(count)]
        in_workers = bool(options.num_workers or stream.in_workers)
        hides = in_workers and not stream.in_workers
        tasks = [
            ReaderTask(spec._replace(reader=n), layout, self._task_start, shares[n], state, hides)
            for n, state in enumerate(stream.readers)
        ]
        reader = self._readers.reader(options, in_workers, count)
        if in_workers and is_first:  # This copy first. If workers share its epoch, none may race.
            announce(options, spec.seed, spec.epoch, spec.shifts)
        turns.close()
        if turns.drops_rows:  # A resume is surest in new workers, whose datasets are as built.
            turns.drops_rows = False
            run.executor.stop()
        turns.recut_at = change and change.rows
        assert stream.seed_epoch is not None
        if self._readers.seed_epoch not in (None, stream.seed_epoch):
            run.executor.stop()  # Persistent workers would keep their seeds.
        self._readers.seed_epoch = stream.seed_epoch
        seeds = (spec.seed, stream.seed_epoch, spec.draws)
        plan = turns.plan(run.executor.load, in_workers)
        turns.results = run.executor.run(options, reader, plan, seeds, tasks, in_workers)

    def _reach_cursor(self, turns: RoundRobin) -> int:
        """Pass over the batches before the cursor, each at its own size, and say how far."""
        position, passed = self._ledger.progress.cursor.position, None
        while True:
            stream = self._state(turns)
            if (change := stream.reached) and change.rows != turns.recut_at and turns.is_running:
                self._start_readers(turns)
            if stream.position >= position or not (result := turns.take()):
                break
            self._inspect(result, [])
            if passed is None or result.state.state.batches >= passed.state.state.batches:
                passed = result
        if self._pads and passed is not None and not turns.has_more():
            self._filler = passed.holder[0], passed.note.positions
        return stream.position

    # The steps.

    def _offers(self, turns: RoundRobin) -> Iterator[Offer]:
        ledger, agreement, pads = self._ledger, self._agreement, self._pads
        layout, shape = self._sharing.layout, self._stream.step_shape
        epoch, start, streams = self._epoch, self._reach_cursor(turns), shape.streams
        cursor, states, chunk_shape = ledger.progress.cursor, turns.states, self._stream.shape
        step, position = cursor.step, cursor.position
        while True:
            result, happens, more = turns.take(), False, False
            if result is not None:
                report, happens, more = result.note, True, turns.has_more()
                state = result.state.state
                if report.warnings or report.census or state.chunks == 1 or state.cursor:
                    self._inspect(result, states)
            self._readers.has_drawn, last = turns.drew, not more
            if agreement is not None:
                can_step = happens or (pads and any(state.batches for state in states))
                in_epoch = self._step_in_epoch()
                happens, last = agreement.agree(in_epoch, shape.rows, happens, more, can_step)
            if not happens:
                ledger.roll_over(self._next_epoch(turns))
                return
            if result is None:
                batch, positions = self._pad(turns) or copy_of(self._filler)
                holder, padding = [batch], len(positions)
            else:
                holder, positions, padding = result.holder, report.positions, report.padding
                if pads and not (more or last):
                    self._filler = copy_of(holder[0]), positions
            stream = make(StreamState, (epoch, chunk_shape, tuple(states), *self._stream[3:]))
            if streams > 1:
                start, position = position, position + shape.stride
                positions = self._as_if_dealt(len(positions))
            else:
                position = stream.position
            # Before padding, the readers stay before their last batch, for a resume to pad with it.
            if more:
                self._stream = stream.without_old_changes() if len(stream.changes) > 1 else stream
            positions = range(start + positions.start, start + positions.stop, positions.step)
            span = make(Step, (start, position, last, (), 0, 0))
            info = make(BatchInfo, (epoch, step, positions, padding, positions, span, layout, last))
            step = self._next_step = step + 1
            yield make(Offer, (holder, info, self._next_epoch(turns) if last else self._stream))
            start = position

    def _state(self, turns: RoundRobin) -> StreamState:
        return self._stream._replace(readers=tuple(turns.states))

    def _step_in_epoch(self) -> int:
        return self._stream.step_at(self._ledger.progress.cursor.position)

    def _as_if_dealt(self, rows: int) -> range:
        """Where a batch's rows stand in their step, as if all streams had been dealt from one."""
        layout, rank, streams = (
            self._sharing.layout,
            self._sharing.topology.rank,
            self._stream.shape.streams,
        )
        if layout.split == "block":
            return range(rank * layout.batch_size, rank * layout.batch_size + rows)
        return range(rank, rank + rows * streams, streams)

    def _next_epoch(self, turns: RoundRobin) -> StreamState:
        stateful = self._readers.traits.stateful
        midway = (
            s for s in turns.states if not s.has_ended and (stateful or s.carryover.remembers)
        )
        if self._readers.outlives_pass(len(turns.states)) and any(midway):
            # Another rank ended first. This dataset, too, may do something at the end of a pass.
            with suppress(Exception):
                for _ in range(_LONGEST_RUN_OUT):
                    if turns.take() is None:
                        break
        return self._state(turns).followed_by(self._epoch + 1)

    @property
    def _pads(self) -> bool:
        return self._agreement is not None and self._agreement.rule == "longest"

    def _pad(self, turns: RoundRobin) -> tuple[Any, range] | None:
        """After one step with the last batch, padding goes through the rank's rows in turn."""
        own, changes = sum(state.batches for state in turns.states), self._stream.changes
        # An error may have ended the stream, which then has no last batch at hand.
        size = len(self._filler[1]) if self._filler else self._sharing.layout.batch_size
        first = own + 1  # the step at which those rows begin
        if changes and changes[-1].step >= own:  # They begin anew at each new size.
            size, first = changes[-1].rows, changes[-1].step
            kept = (change for change in changes[:-1] if change.step < own)
            self._stream = self._stream._replace(changes=(*kept, changes[-1]))
        elif self._filler is not None and self._step_in_epoch() == own:
            return None
        if self._padding is None:
            if self._run.settings.tail is None and self._step_in_epoch() > own:
                self._ledger.notices.warn_once(
                    "padding",
                    f"The stream of rank {self._run.topology.rank} ran out more than a step before "
                    "the longest, so it is padded with its own rows in turn, which "
                    "last_batch.padding counts. Give the ranks equal parts, pass drop_last=True to "
                    'end with the shortest, or pass tail="pad" to accept this.',
                )
            again = _rows_again(self._source, self._options, self._epoch, size)
            self._padding = islice(again, max(self._step_in_epoch() - first, 0), None)
        return next(self._padding, None)

    # Checks.

    def _inspect(self, result: Result, states: list[ReaderState]) -> None:
        """Give the reader's warnings, and hold its rows against those of the others' `states`."""
        report, state = result.note, result.state.state
        for cause, message in report.warnings:
            self._ledger.notices.warn_once(cause, message)
        if not self._run.settings.checks:
            return
        others = [s for reader, s in enumerate(states) if reader != result.worker and s.batches]
        repeats = state.batches == 1 and any(
            self._begin_alike(state, s, report.drew) for s in others
        )
        if repeats or report.census in self._censuses:
            raise RuntimeError(
                f"Several workers yield the same samples of {self._readers.traits.name}, so an "
                "epoch repeats them. Split the data in __iter__ by "
                "torch.utils.data.get_worker_info(), or use num_workers=1. If that is what you "
                "mean, pass checks=False."
            )
        if report.census is not None:
            self._censuses.add(report.census)

    def _begin_alike(self, state: ReaderState, other: ReaderState, drew: bool) -> bool:
        if state.cursor or other.cursor:
            later = (
                reduce(Fingerprint.then, s.ahead) for s in (state, other) if s.chunks and s.ahead
            )
            are_equal = all(found == state.opening for found in later)
        else:
            are_equal = {state.past} == set(state.ahead)
        if state.opening.blind or are_equal:
            return False  # Rows that cannot be told from each other show nothing.
        if other.opening == state.opening:
            return True
        # Noise differs by worker, so integers and text that vary are taken at their word.
        ours, theirs = (without_floats((s.opening, *s.ahead)) for s in (state, other))
        has_noise = drew or bool(self._options.noise.found())
        return state.has_identifiers and ours == theirs and has_noise


def _rows_again(
    source: Source, options: Options, epoch: int, size: int
) -> Iterator[tuple[Any, range]]:
    """This rank's rows over and over, in batches of `size`."""
    has_rows = True
    while has_rows:
        try:
            other, own = copy_source(source, options)
        except RuntimeError:  # It holds a file or a lock, which the run's pass is done with.
            other, own = copy_source(source, options, shallow_dataset=True)
        rebuild_with(other.run, size)
        other.run.settings.divides_batch = has_rows = False
        other.move(Seek(epoch, 0))
        for batch in Batches(other, own):
            has_rows, latest = True, other.run.ledger.entry.latest
            assert latest is not None
            yield batch, range(len(latest.positions))
