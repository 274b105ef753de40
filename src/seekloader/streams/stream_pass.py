"""One pass over a stream: take each batch, and learn whether it is the last on all ranks."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

from seekloader.objects.values import copy_of
from seekloader.orders.dealing import Step
from seekloader.ranks.handshake import ROWS
from seekloader.ranks.topology import ALONE, Topology
from seekloader.sources.committing import recorded
from seekloader.sources.epochs import announce
from seekloader.sources.fingerprints import Fingerprint, without_floats
from seekloader.sources.source import Facts, Offer, Pass
from seekloader.state.history import Place
from seekloader.state.ledger import BatchInfo
from seekloader.streams.chunks import ChunkSpec
from seekloader.streams.ending import EndAgreement
from seekloader.streams.reader import ReaderTask
from seekloader.streams.state import ReaderState, SkippedError, StreamState
from seekloader.streams.traits import Sharing
from seekloader.workers.options import Options
from seekloader.workers.reader import Plan, Result

if TYPE_CHECKING:
    from seekloader.streams.source import StreamSource

_LONGEST_RUN_OUT = 256  # batches


class RoundRobin:
    """The readers' batches in torch's order: each reader in turn, less those that have ended."""

    def __init__(self, stream: StreamState, in_order: bool) -> None:
        self.states = list(stream.readers)
        """Each reader's, after the results that have been taken."""
        self.results: Iterator[Result] = iter(())
        self.drew = False
        self.sample: Fingerprint | None = None
        self.failed: tuple[int, SkippedError] | None = None
        """The reader whose error has been raised, and where."""
        self._running = [number for number, each in enumerate(self.states) if not each.has_ended]
        self._waiting: list[deque[Result]] = [deque() for _ in self.states]
        self._in_order = in_order
        self._error: Exception | None = None

    def plan(self, load: Callable[[int], int]) -> Plan:
        """Asks for batches while any reader runs. Out of order, the one with the least `load`."""
        running = self._running  # The plan must not hold this object, which holds the workers.
        turn = running.copy if self._in_order else lambda: [min(running, key=load)]
        return ((reader, None) for _ in iter(running.__len__, 0) for reader in turn())

    def take(self) -> Result | None:
        while self._running:
            reader = self._whose_turn()
            while not self._waiting[reader]:
                self._receive()
                reader = reader if self._in_order else self._whose_turn()
            result = self._pop(reader)
            if result.note.positions:
                return result
            while result.note.error_place is not None:  # The error is that reader's next answer.
                self.failed = reader, result.note.error_place
                self._receive()
        return None

    def has_more(self) -> bool:
        """Whether `take` has another batch, or an error to raise."""
        try:
            while self._running:
                # A reader says when it has ended, so only one that has not begun is in doubt.
                for reader in self._running:
                    if self.states[reader].chunks:
                        return True
                while not self._waiting[reader := self._running[0]]:
                    self._receive()
                if (report := self._waiting[reader][0].note).positions or report.error_place:
                    return True
                self._pop(reader)
        except Exception as error:
            self._error = error
            return True
        return False

    def close(self) -> None:
        self.results, self._error = iter(()), None
        for waiting in self._waiting:
            waiting.clear()

    def _whose_turn(self) -> int:
        running, states = self._running, self.states
        if len(running) == 1:
            return running[0]
        if not self._in_order:
            return max(running, key=lambda reader: len(self._waiting[reader]))
        return min(running, key=lambda reader: states[reader].chunks + len(states[reader].errors))

    def _receive(self) -> None:
        if self._error is not None:
            raise self._error
        result = next(self.results)
        self._waiting[result.worker].append(result)

    def _pop(self, reader: int) -> Result:
        result = self._waiting[reader].popleft()
        self.states[reader] = state = result.state.state
        if result.note.drew or state.chunks <= 1:
            self.drew |= result.note.drew
            self.sample = self.sample or result.note.sample
        if state.next_carryover is not None:
            self._running.remove(reader)
        return result


class StreamPass(Pass):
    """The iterator alone holds it. What has to outlast a pass is kept by the source."""

    def __init__(
        self, source: "StreamSource", options: Options, sharing: Sharing, facts: Facts | None
    ) -> None:
        self._source, self._run, self._ledger = source, source.run, source.run.ledger
        self._options, self._sharing, self._facts = options, sharing, facts
        self._epoch = self._ledger.progress.cursor.epoch
        self._shape = sharing.shape
        self._turns: RoundRobin | None = None
        self._agreement: EndAgreement | None = None
        self._censuses: set[int] = set()
        self._filler: tuple[Any, range] | None = None  # to pad with, once this stream has ended
        self._padding: Iterator[tuple[Any, range]] | None = None
        self._retried: int | None = None  # the step of an error that no row was to blame for

    def steps(self) -> Iterator[Offer]:
        place = self._ledger.progress.cursor
        stream = self._source.stream_at(self._ledger.entry, place, self._sharing)
        self._ledger.start_readers(stream)
        self._drop_batches()
        self._epoch, self._shape, self._censuses = place.epoch, stream.shape, set()
        self._agreement = self._join_ranks(place)
        self._turns = self._start_readers(stream, place)
        return recorded(self._source, self._offers(self._turns))

    def facts(self) -> Facts | None:
        if self._facts is None:
            return None
        if isinstance(name := getattr(self._options.dataset, "fingerprint", None), str):
            return self._facts | {ROWS: name}
        if self._run.settings.in_order and not self._ledger.progress.cursor.position:
            return self._facts | {ROWS: self._turns and self._turns.sample}
        return self._facts

    def interrupt(self) -> None:
        self._source.agreements.is_interrupted = True
        self._run.executor.stop()
        self.close(finished=False)

    def skip_failed(self) -> bool:
        """As with torch's iterator: the rows read for the failed batch are dropped."""
        ledger, turns, self._turns = self._ledger, self._turns, None
        self._source.agreements.is_interrupted = False
        stream: StreamState | None = ledger.entry.readers
        if turns is not None and turns.failed is not None and stream is not None:
            readers, (number, error) = list(stream.readers), turns.failed
            readers[number] = readers[number]._replace(errors=(*readers[number].errors, error))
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
        self._source.end_pass(finished)

    def _drop_batches(self) -> None:
        self._filler = self._padding = None
        if self._turns is not None:
            self._turns.close()

    # Starting.

    def _join_ranks(self, place: Place) -> EndAgreement | None:
        sharing, rule, agreements = self._sharing, self._sharing.rule, self._source.agreements
        if self._run.is_copy or rule is None:
            agreements.leave()
            return None
        # The name keeps other loaders apart. Ranks whose data depends on it must find each other
        # though they differ in batch size, or one has run the loader alone and moved its epoch.
        which = {"equal": f"{place.epoch}/{sharing.layout.batch_size}", "longest": place.epoch}
        name, base = f"{self._source.traits.name}/{which.get(rule)}", self._step_in_epoch()
        return agreements.join(sharing.topology, name, place.epoch, base, rule)

    def _start_readers(self, stream: StreamState, place: Place) -> RoundRobin:
        """As many finish an epoch as began it, whatever `num_workers`."""
        run, options, sharing, count = self._run, self._options, self._sharing, len(stream.readers)
        rank, world_size = sharing.topology.rank, sharing.topology.world_size
        reads_all = self._source.traits.reads_all(sharing.splitter, world_size)
        shifts = run.dataset_epochs.shifts(place.epoch)
        spec = ChunkSpec(
            run.binding.seed,
            place.epoch,
            sharing.layout,
            sharing.dealt_rank,
            ranks=Topology(rank, world_size) if sharing.splitter == "kind" else ALONE,
            draws=0 if reads_all else run.binding.noise_rank,
            shifts=shifts,
            compares=run.settings.checks,
        )
        # However the readers end, each has had its share of the steps before the cursor, or all.
        steps = 0 if stream.position else self._step_in_epoch()
        tasks = [
            ReaderTask(spec._replace(reader=number), state, (steps - number + count - 1) // count)
            for number, state in enumerate(stream.readers)
        ]
        run.executor.end()
        in_workers = options.num_workers > 0 or count > 1
        reader = self._source.reader(options, in_workers)
        if in_workers:  # This copy is told first. If workers share its epoch, they must not race.
            announce(options, spec.seed, spec.epoch, shifts)
        turns = RoundRobin(stream, options.in_order)
        seeds = (spec.seed, 0 if options.persistent_workers else spec.epoch, spec.draws)
        turns.results = run.executor.run(
            options, reader, turns.plan(run.executor.load), seeds, tasks
        )
        return turns

    def _reach_cursor(self, turns: RoundRobin) -> int:
        """Take what the readers send of the batches before the cursor, and say how far."""
        position, passed = self._ledger.progress.cursor.position, None
        while self._stream(turns).position < position and (result := turns.take()):
            self._inspect(result, [])
            if passed is None or result.state.state.chunks >= passed.state.state.chunks:
                passed = result
        if self._pads and passed is not None and not turns.has_more():
            self._filler = passed.holder[0], passed.note.positions
        return self._stream(turns).position

    # The steps.

    def _offers(self, turns: RoundRobin) -> Iterator[Offer]:
        ledger, agreement, pads = self._ledger, self._agreement, self._pads
        layout, shape = self._sharing.layout, self._shape
        start = self._reach_cursor(turns)
        while True:
            cursor, result = ledger.progress.cursor, turns.take()
            more = result is not None and turns.has_more()
            self._source.has_drawn = turns.drew
            if result is not None:
                report = result.note
                if report.warnings or result.state.state.chunks == 1 or report.census:
                    self._inspect(result, turns.states)
            happens, last = result is not None, not more
            if agreement is not None:
                can_step = happens or (pads and any(state.chunks for state in turns.states))
                happens, last = agreement.agree(self._step_in_epoch(), happens, more, can_step)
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
            stream = self._stream(turns)
            if shape.streams > 1:
                start, stop = cursor.position, cursor.position + shape.stride
            else:
                stop = stream.position
            if last:
                stream = self._next_epoch(turns)
            elif not more:  # The readers stay before their last batch, for a resume to pad with it.
                stream = ledger.entry.readers
            positions, span = self._in_epoch(positions, start), Step(start, stop, last)
            info = BatchInfo(
                self._epoch, cursor.step, positions, padding, positions, span, layout, last
            )
            yield Offer(holder, info, stream)
            start = stop

    def _stream(self, turns: RoundRobin) -> StreamState:
        return StreamState(self._epoch, self._shape, tuple(turns.states))

    def _step_in_epoch(self) -> int:
        return self._ledger.progress.cursor.position // self._shape.stride

    def _in_epoch(self, positions: range, start: int) -> range:
        """Where a batch's rows stand in the epoch, as if all streams had been dealt from one."""
        first, stride, layout = positions.start, positions.step, self._sharing.layout
        if self._shape.streams > 1:
            blocks = layout.split == "block"
            first = self._sharing.topology.rank * (layout.batch_size if blocks else 1)
            stride = 1 if blocks else self._shape.streams
        return range(start + first, start + first + len(positions) * stride, stride)

    def _next_epoch(self, turns: RoundRobin) -> StreamState:
        stateful = self._source.traits.stateful
        midway = (
            s for s in turns.states if not s.has_ended and (stateful or s.carryover.remembers)
        )
        if self._source.outlives_pass(len(turns.states)) and any(midway):
            # Another rank ended first. This dataset, too, may do something at the end of a pass.
            with suppress(Exception):
                for _ in range(_LONGEST_RUN_OUT):
                    if turns.take() is None:
                        break
        return self._stream(turns).followed_by(self._epoch + 1)

    @property
    def _pads(self) -> bool:
        return self._agreement is not None and self._agreement.rule == "longest"

    def _pad(self, turns: RoundRobin) -> tuple[Any, range] | None:
        """After one step with the last batch, padding goes through the rank's rows in turn."""
        earlier = self._step_in_epoch() - sum(state.chunks for state in turns.states)
        if self._filler is not None and not earlier:
            return None
        if self._padding is None:
            if self._run.settings.tail is None:
                self._ledger.notices.warn_once(
                    "padding",
                    f"The stream of rank {self._run.topology.rank} ran out more than a step before "
                    "the longest, so it is padded with its own rows in turn, which "
                    "last_batch.padding counts. Give the ranks equal parts, pass drop_last=True to "
                    'end with the shortest, or pass tail="pad" to accept this.',
                )
            # An error may have ended the stream, which then has no last batch at hand.
            size = len(self._filler[1]) if self._filler else self._sharing.layout.batch_size
            again = self._source.rows_again(self._options, self._epoch, size)
            self._padding = islice(again, max(earlier - 1, 0), None)
        return next(self._padding, None)

    # Checks.

    def _inspect(self, result: Result, states: list[ReaderState]) -> None:
        """Give the reader's warnings, and hold its rows against those of the others' `states`."""
        report, state = result.note, result.state.state
        for cause, message in report.warnings:
            self._ledger.notices.warn_once(cause, message)
        if not self._run.settings.checks:
            return
        others = [s for reader, s in enumerate(states) if reader != result.worker and s.chunks]
        repeats = state.chunks == 1 and any(
            self._begin_alike(state, s, report.drew) for s in others
        )
        if repeats or report.census in self._censuses:
            raise RuntimeError(
                f"Several workers yield the same samples of {self._source.traits.name}, so an "
                "epoch repeats them. Split the data in __iter__ by "
                "torch.utils.data.get_worker_info(), or use num_workers=1. If that is what you "
                "mean, pass checks=False."
            )
        if report.census is not None:
            self._censuses.add(report.census)

    def _begin_alike(self, state: ReaderState, other: ReaderState, drew: bool) -> bool:
        if state.opening.blind or (state.ahead and {state.past} == set(state.ahead)):
            return False  # Rows that cannot be told from each other show nothing.
        if other.opening == state.opening:
            return True
        # Noise differs by worker, so integers and text that vary are taken at their word.
        ours, theirs = (without_floats((s.opening, *s.ahead)) for s in (state, other))
        has_noise = drew or bool(self._options.noise.found())
        return state.has_identifiers and ours == theirs and has_noise
