"""The readers as the loop's process sees them: where they stand, and whose batch comes next."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import repeat

from seekloader.sources.fingerprints import Fingerprint
from seekloader.sources.run import Run
from seekloader.state.history import Place
from seekloader.state.ledger import Entry
from seekloader.streams.ending import EndAgreements
from seekloader.streams.opener import StreamOpener
from seekloader.streams.reader import StreamReader
from seekloader.streams.saving import StateFitter
from seekloader.streams.state import RowCursor, SkippedError, StreamState
from seekloader.streams.traits import Sharing, StreamTraits
from seekloader.workers.options import Options
from seekloader.workers.reader import Plan, Result


class StreamReaders:
    """What outlasts a pass, for a source and its passes to share."""

    def __init__(self, run: Run, traits: StreamTraits) -> None:
        self._run, self.traits = run, traits
        self.agreements = EndAgreements()
        self.own: StreamReader | None = None
        """The reader of this process's copy of the dataset."""
        self.persists = run.settings.persistent_workers
        self.seed_epoch: int | None = None
        """That of the latest pass's workers."""
        self.has_drawn = False
        """Whether the latest pass began by drawing from the global generators."""
        self.integers: dict[str, int] | None = None
        """Those among the dataset's attributes, as the open pass began."""

    def end_pass(self, finished: bool) -> None:
        if finished:
            self.integers = None
        if self.own is not None:
            self.own.close()
        self.agreements.end_pass()
        self._run.executor.end()

    def reader(self, options: Options, in_workers: bool, count: int) -> StreamReader:
        """One for workers to copy, or the one that knows what this process's dataset has done."""
        stays = options.persistent_workers or not (options.num_workers or count > 1)
        own, new = self.own, StreamReader(StreamOpener(self.traits, options, in_workers, stays))
        if not in_workers:
            self.own = own or new
            self.own.opener.options = options
            return self.own
        if own is not None:
            own.close()
            own.opener.rewind()
            self.own = None
        return new

    def outlives_pass(self, readers: int) -> bool:
        """Whether what a pass leaves in the dataset is there for the next."""
        in_workers = self._run.settings.num_workers or readers > 1
        return self.traits.carries and (self.persists or not in_workers)

    def stream_at(self, entry: Entry, place: Place, sharing: Sharing) -> StreamState:
        """The furthest that the readers are known to have got on their way to `place`."""
        stream: StreamState | None = entry.readers_at(place)
        if stream is None:
            return StreamState.blank(place.epoch, sharing.shape)
        if stream.epoch != place.epoch or stream.position > place.position:
            stream, place = self.after(stream, place.epoch), Place(place.epoch)
        return self.fitter(sharing).fit(stream, place)

    def after(self, stream: StreamState, epoch: int) -> StreamState:
        """The start of the pass that follows."""
        has_place = self.traits.stateful or not stream.has_saved  # An iterator's is gone with it.
        return stream.followed_by(epoch, has_place and self.outlives_pass(len(stream.readers)))

    def fitter(self, sharing: Sharing) -> StateFitter:
        notices, checks = self._run.ledger.notices, self._run.settings.checks
        return StateFitter(sharing, self.traits, notices, checks)


class RoundRobin:
    """The readers' batches in torch's order: each reader in turn, less those that have ended."""

    def __init__(self, stream: StreamState, in_order: bool) -> None:
        self.states = list(stream.readers)
        """Each reader's, after the results that have been taken."""
        self.results: Iterator[Result] = iter(())
        self.recut_at: int | None = None
        """The rows of a step, if the readers have been told to recut their chunks."""
        self.drew = self.drops_rows = False
        self.sample: Fingerprint | None = None
        self.failed: tuple[int, SkippedError | RowCursor] | None = None
        """The reader whose error has been raised, and where."""
        self._running = [number for number, each in enumerate(self.states) if not each.has_ended]
        self._waiting: list[deque[Result]] = [deque() for _ in self.states]
        self._in_order = in_order
        self._error: Exception | None = None

    def plan(self, load: Callable[[int], int], in_workers: bool) -> Plan:
        """Asks for batches while any reader runs. Out of order, the one with the least `load`."""
        running, states = self._running, self.states  # The plan must not hold what holds it.
        in_order, first = self._in_order, self._whose_turn() if running else 0

        def requests() -> Plan:
            while running:
                # In the order of taking, so that `device=` copies the right batch ahead.
                turns = sorted(running, key=lambda reader: reader < first)
                for reader in turns if in_order else [min(running, key=load)]:
                    yield reader, states[reader].chunks

        return requests() if in_workers else repeat((0, 0))

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    def take(self) -> Result | None:
        while self._running:
            if len(self.states) == 1 and not self._waiting[0] and self._error is None:
                reader, result = 0, next(self.results)
            else:
                reader = self._whose_turn()
                while not self._waiting[reader]:
                    self._receive()
                    reader = reader if self._in_order else self._whose_turn()
                result = self._waiting[reader].popleft()
            self._count(result)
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
                # A reader says when it has ended. One is in doubt only before its first batch at
                # this size.
                for reader in self._running:
                    state, size = self.states[reader], self.recut_at
                    if state.chunks if size is None else state.row_cursor.size == size:
                        return True
                while not self._waiting[reader := self._running[0]]:
                    self._receive()
                if (report := self._waiting[reader][0].note).positions or report.error_place:
                    return True
                self._count(self._waiting[reader].popleft())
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
        return min(running, key=lambda reader: states[reader].turns)

    def _receive(self) -> None:
        if self._error is not None:
            raise self._error
        result = next(self.results)
        self._waiting[result.worker].append(result)

    def _count(self, result: Result) -> None:
        self.states[result.worker] = state = result.state.state
        if (report := result.note).drew or report.drops_rows or state.chunks <= 1:
            self.drops_rows |= report.drops_rows
            self.drew |= report.drew
            self.sample = self.sample or report.sample
        if state.next_carryover is not None:
            self._running.remove(result.worker)
