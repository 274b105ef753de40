"""A stream's reader: it answers each request with its next batch, and its state after that."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from seekloader.objects.values import copy_of
from seekloader.orders.dealing import Layout
from seekloader.ranks.store import unreachable
from seekloader.sources.fingerprints import Fingerprint
from seekloader.streams.attributes import holds_iterator, values_of
from seekloader.streams.chunks import FULL_PRINTS, Chunk, ChunkIterator, ChunkSpec, make
from seekloader.streams.opener import StreamOpener
from seekloader.streams.recutting import Recutter
from seekloader.streams.resuming import Warnings
from seekloader.streams.state import ReaderState, RowCursor, SkippedError
from seekloader.streams.worker_init import cut_by_own_count, other_count
from seekloader.workers.reader import ReadContext, Reader, Reply
from seekloader.workers.worker import worker_info_as


class ReaderTask(NamedTuple):
    """What a reader is to do in a pass, and how far it has come."""

    spec: ChunkSpec
    layout: Layout
    """That of its batches. They are recut unless it is the spec's."""
    start: tuple[int, int]
    """Tasks with the same numbers here differ only in batch size, and share one iterator."""
    unwanted: int
    """The batches up to this number are passed over. Only the last of them is sent."""
    state: ReaderState
    hides_worker: bool
    """Whether a worker finishes an epoch that was begun with none."""


class BatchReport(NamedTuple):
    """What a reader says beside a batch."""

    positions: range = range(0)
    """Where the batch's rows stand in their step. Empty if the reader has ended with no batch."""
    padding: int = 0
    warnings: tuple[tuple[str, str], ...] = ()
    """Causes and messages, for the loop's process to give."""
    drew: bool = False
    """Whether the stream began by drawing from the global generators, which the loader seeds."""
    drops_rows: bool = False
    """Whether the reader would have to be resumed if the batch size were changed."""
    sample: Fingerprint | None = None
    """The epoch's first rows before they are dealt, from the first reader."""
    census: int | None = None
    """With a reader's last batch. See `ChunkIterator.census`."""
    error_place: SkippedError | RowCursor | None = None
    """Instead of a batch: the reader's next answer is an error, which came here."""


class _Paused(NamedTuple):
    """An iterator that is kept in the loop's process, as another might not give the same rows."""

    chunks: ChunkIterator
    state: ReaderState
    """It goes on if the next pass starts from here."""
    first: Chunk | None
    """A copy of the batch that was looked at. If None, an error has stopped it."""
    attributes: list[Any]
    """Those of the dataset. If the program assigns one, it means the next pass to see that."""


class _Running(NamedTuple):
    """An iterator that has been brought to its place, and what its reader knew then."""

    chunks: ChunkIterator
    state: ReaderState
    sample: Fingerprint | None
    warnings: Warnings


class StreamReader(Reader):
    """A request says how many of its chunks the loop has had. A reply's update is its state."""

    def __init__(self, opener: StreamOpener) -> None:
        self.opener = opener
        self._task: ReaderTask | None = None
        self._replies: Iterator[Reply] | None = None
        self._running: _Running | None = None
        self._paused: _Paused | None = None
        self._cut: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), **dict.fromkeys(("_task", "_replies", "_running", "_paused"))}

    def init_worker(self, init: Callable[[], object]) -> None:
        self._cut = cut_by_own_count(init)

    def start(self, state: ReaderTask) -> None:
        if self._task is None or self._task.start != state.start:
            self.close()
        self._task, self._replies = state, None

    def read(self, work: int, context: ReadContext) -> Reply:
        if self._task is not None and self._task.hides_worker and get_worker_info():
            with worker_info_as(None), unreachable():  # The store is still the parent's.
                return self.read(work, context)
        if self._replies is None:
            assert self._task is not None
            self.opener.attach(context)
            self._replies = self._reply_to(self._task)
        elif work and self._running is not None:
            self._running.chunks.forget(work)
        return next(self._replies, None) or Reply(None, None, BatchReport())

    def follow(self, state: ReaderTask, update: ReaderState | None) -> ReaderTask:
        if update is None:
            return state
        if update.saved is None and state.state.saved is not None and not update.has_ended:
            update = update._replace(saved=state.state.saved)  # It is sent only once.
        spec, layout, start, unwanted, _, hides_worker = state
        return make(ReaderTask, (spec, layout, start, unwanted, update, hides_worker))

    def close(self) -> None:
        opener, self._replies, self._running = self.opener, None, None
        if opener.in_worker and opener.peek_undo is not None and opener.chunks is not None:
            opener.peek_undo.compare()
        if self._paused is None:
            opener.close()

    def with_full_print(self, state: ReaderState) -> ReaderState:
        """For a state that is saved: the dataset's own state is checked by the next chunk."""
        if state.full_print is None or not state.ahead or (running := self._running) is None:
            return state
        found = running.chunks.full_print_of(state.chunks + 1, state.ahead[0])
        return state if found is None else state._replace(full_print=found)

    def _reply_to(self, task: ReaderTask) -> Iterator[Reply]:
        if self._cut is not None and task.spec.compares:
            workers = info.num_workers if (info := get_worker_info()) else 0
            if workers != self.opener.options.num_workers:
                raise other_count(self._cut, workers)
        if task.state.has_ended:
            return iter(())
        if task.spec.layout is not None:
            self._running = self._open(task)
            return self._chunk_replies(self._running, task.state, task.unwanted)
        running, self._running = self._running, None
        if running is not None:
            self.opener.peek_undo = None
        running = running or self._open(task)
        if not running.chunks.stop_collating(task.state.chunks):
            self.close()
            running = self._open(task)  # Once is enough: from here on, it keeps copies of its rows.
            running.chunks.stop_collating(task.state.chunks)
        self._running, self._paused = running, None
        return self._recut_replies(running, task)

    def _open(self, task: ReaderTask) -> _Running:
        state, unwanted, opener, info = task.state, task.unwanted, self.opener, get_worker_info()
        # Only in the loop's process do fingerprints cost the loop any time.
        thins = state.full_print is not None or (
            state.chunks < FULL_PRINTS and not opener.in_worker
        )
        spec = task.spec._replace(
            whole=not state.sampled, owned=not state.unseeded, errors=state.errors, thins=thins
        )
        warnings: Warnings = []
        chunks, sample = self._unpause(spec, state, unwanted), None
        is_start = not (state.chunks or state.ahead)
        if chunks is None and not is_start:
            chunks, state = opener.resume(spec, state, warnings)
        elif chunks is None:
            chunks = opener.begin(spec, state.carryover, unwanted - 1)
            if spec.compares and info and info.num_workers > 1:
                chunks.rows = None if spec.epoch or chunks.count else []
        chunks.fill(unwanted - 1)
        chunks.full_print = chunks.full_print or state.full_print
        if is_start:
            carryover, layout = opener.as_begun(state.carryover), task.layout
            state = state._replace(carryover=carryover, opening=chunks.front())
            # Not every rank sees the last rows of a stream that is dealt without padding.
            if layout.world_size > 1 and not (chunks.ended and layout.tail == "exact"):
                sample = None if spec.reader else state.opening
        return _Running(chunks, state, sample, warnings)

    def _chunk_replies(
        self, running: _Running, start: ReaderState, unwanted: int
    ) -> Iterator[Reply]:
        """Each chunk is a batch."""
        opener, (chunks, state, sample, _), last = self.opener, running, start
        carryover, count, opening, past = state.carryover, state.chunks, state.opening, state.past
        sampled, unseeded, errors = state.sampled, state.unseeded, state.errors
        second = start.chunks + 2
        ahead, number, drops_rows = chunks.ahead, 0, chunks.collator.keep_rows is None
        report = BatchReport(range(0), 0, tuple(running.warnings), chunks.drew, drops_rows, sample)
        while ahead:
            number, found, saved, positions, padding, batch, collated = chunk = ahead.popleft()
            chunks.fill(unwanted - 1)
            count, past = number, past.then(found)
            if count <= second and not opener.in_worker:
                self._allow_for_peek(chunks, start, chunk)
            if positions != report.positions or padding != report.padding:
                report = report._replace(positions=positions, padding=padding)
            if not ahead and chunks.error is None:
                break
            if not collated:
                opener.log(count, unwanted)
                report = report._replace(drops_rows=chunks.collator.keep_rows is None)
                continue
            if chunks.trouble is not None:
                report = report._replace(warnings=self._warn_of_trouble(running))
            prints = (ahead[0].fingerprint,) if len(ahead) == 1 else chunks.fingerprints_ahead()
            last = make(
                ReaderState,
                (
                    carryover,
                    count,
                    opening,
                    past,
                    prints,
                    saved,
                    None,
                    sampled,
                    unseeded,
                    errors,
                    None,
                    chunks.full_print,
                ),
            )
            yield make(Reply, (batch, last, report))
            if report.warnings:
                report = report._replace(warnings=())
        if chunks.error is not None:
            yield from self._fail(chunks, last, chunks.error, chunks.error_place)
        following = opener.end(carryover, opening)
        last = ReaderState(
            carryover, count, opening, past, (), None, following, sampled, unseeded, errors
        )
        if number and not collated:
            batch = chunks.collate(batch, count)
        yield Reply(batch if number else None, last, report._replace(census=chunks.census()))

    def _recut_replies(self, running: _Running, task: ReaderTask) -> Iterator[Reply]:
        chunks, opener, warnings = running.chunks, self.opener, tuple(running.warnings)
        carryover, opening = running.state.carryover, running.state.opening
        last = task.state._replace(carryover=carryover, opening=opening)
        if last.chunks == running.state.chunks:  # A replay may have renewed its fingerprints.
            last = last._replace(past=running.state.past)
        rows, batch, report = Recutter(chunks, last, task.layout, opener.log), None, BatchReport()
        own = rows.next_slice()
        while own is not None and not rows.is_stuck:
            turn = last._replace(cursor=rows.cursor).turns + 1
            try:
                batch = chunks.collator.collate_kept(own.indices, turn)
            except Exception as error:
                yield from self._fail(chunks, last, error, rows.after_failure())
            rows.advance()
            warnings = warnings if chunks.trouble is None else self._warn_of_trouble(running)
            report = BatchReport(own.positions, own.padding, warnings, chunks.drew)
            if (own := rows.next_slice()) is None and chunks.error is None:
                break
            last, warnings = rows.state(), ()
            if not opener.in_worker:
                chunks.forget(last.chunks)
                if last.batches > task.state.batches + 1:
                    opener.peek_undo = None
                elif opener.peek_undo is not None:
                    opener.peek_undo.compare()
            yield Reply(batch, last, report)
        if chunks.error is not None:
            yield from self._fail(chunks, last, chunks.error, chunks.error_place)
        following = opener.end(carryover, opening)
        last = rows.state()._replace(ahead=(), saved=None, next_carryover=following)
        yield Reply(batch, last, report._replace(warnings=warnings, census=chunks.census()))

    def _fail(
        self,
        chunks: ChunkIterator,
        state: ReaderState,
        error: Exception,
        place: SkippedError | RowCursor,
    ) -> Iterator[Reply]:
        """Say where the error came, and then raise it."""
        if not self.opener.in_worker:
            if error is chunks.error:
                chunks.move_on()
            self._paused = _Paused(chunks, state.moved_on(place), None, [])
        yield Reply(None, None, BatchReport(error_place=place))
        raise error

    def _warn_of_trouble(self, running: _Running) -> tuple[tuple[str, str], ...]:
        text = f"{self.opener.traits.name} will be resumed by replay. {running.chunks.trouble}."
        running.warnings.append(("replay", text))
        running.chunks.trouble = None
        return tuple(running.warnings)

    def _allow_for_peek(self, chunks: ChunkIterator, start: ReaderState, chunk: Chunk) -> None:
        """A pass that ends with its first batch has to be undone. One with a second does not."""
        opener, dataset = self.opener, self.opener.options.dataset
        if chunk.number > start.chunks + 1:
            opener.peek_undo = self._paused = None
        elif opener.peek_undo is not None:
            opener.peek_undo.compare()
            if chunk.collated and holds_iterator(dataset):
                first = chunk._replace(batch=copy_of(chunk.batch, shared=dataset))
                self._paused = _Paused(chunks, start, first, values_of(dataset))

    def _unpause(self, spec: ChunkSpec, state: ReaderState, unwanted: int) -> ChunkIterator | None:
        paused, self._paused, options = self._paused, None, self.opener.options
        if paused is None or paused.chunks is not self.opener.chunks or unwanted > state.chunks:
            return None
        chunks, then = paused.chunks, paused.state
        # An iterator that has made batches of its chunks can go on to have them recut.
        compared = spec._replace(
            errors=chunks.spec.errors,
            thins=chunks.spec.thins,
            layout=spec.layout or chunks.spec.layout,
        )
        if not options.same_as(chunks.options) or compared != chunks.spec:
            return None
        place = state.carryover.passes, state.chunks, state.errors, state.cursor
        if (then.carryover.passes, then.chunks, then.errors, then.cursor) != place:
            return None
        if paused.first is not None:
            if [*map(id, paused.attributes)] != [*map(id, values_of(options.dataset))]:
                return None
            chunks.ahead.appendleft(paused.first)
        return chunks
