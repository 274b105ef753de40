"""A stream's reader: it answers each request with its next batch, and its state after that."""

from collections.abc import Generator
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from seekloader.objects.values import copy_of
from seekloader.sources.fingerprints import Fingerprint
from seekloader.streams.attributes import holds_iterator, values_of
from seekloader.streams.chunks import Chunk, ChunkIterator, ChunkSpec
from seekloader.streams.opener import StreamOpener
from seekloader.streams.resuming import Warnings
from seekloader.streams.state import ReaderState, SkippedError
from seekloader.workers.reader import ReadContext, Reader, Reply


class ReaderTask(NamedTuple):
    """What a reader is to do in a pass, and how far it has come."""

    spec: ChunkSpec
    state: ReaderState
    unwanted: int
    """The batches up to this number are passed over. Only the last of them is sent."""


class BatchReport(NamedTuple):
    """What a reader says beside a batch."""

    positions: range = range(0)
    """Where the batch's rows stand in their step. Empty if the reader has ended with no batch."""
    padding: int = 0
    warnings: tuple[tuple[str, str], ...] = ()
    """Causes and messages, for the loop's process to give."""
    drew: bool = False
    """Whether the stream began by drawing from the global generators, which the loader seeds."""
    sample: Fingerprint | None = None
    """The epoch's first rows before they are split, from the first reader."""
    census: int | None = None
    """With a reader's last batch. See `ChunkIterator.census`."""
    error_place: SkippedError | None = None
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


class StreamReader(Reader):
    def __init__(self, opener: StreamOpener) -> None:
        self.opener = opener
        self._replies: Generator[Reply, None, None] | None = None
        self._paused: _Paused | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_replies": None, "_paused": None}

    def start(self, state: ReaderTask) -> None:
        self.close()
        self._task = state

    def read(self, work: None, context: ReadContext) -> Reply:
        if self._replies is None:
            self.opener.attach(context)
            self._replies = self._run(*self._task)
        return next(self._replies, None) or Reply(None, None, BatchReport())

    def follow(self, state: ReaderTask, update: ReaderState | None) -> ReaderTask:
        if update is None:
            return state
        if update.saved is None and state.state.saved is not None and not update.has_ended:
            update = update._replace(saved=state.state.saved)  # It is sent only once.
        return ReaderTask(state.spec, update, state.unwanted)

    def close(self) -> None:
        replies, self._replies = self._replies, None
        if replies is not None:
            replies.close()

    def _run(
        self, spec: ChunkSpec, state: ReaderState, unwanted: int
    ) -> Generator[Reply, None, None]:
        if state.has_ended:
            return
        spec = spec._replace(whole=not state.sampled, owned=not state.unseeded, errors=state.errors)
        opener, info = self.opener, get_worker_info()
        warnings: Warnings = []
        try:
            chunks, sample = self._unpause(spec, state, unwanted), None
            if chunks is None and state.chunks:
                chunks = opener.resume(spec, state, warnings)
            elif chunks is None:
                sample = opener.unsplit_sample(spec) if spec.compares and not spec.reader else None
                chunks = opener.begin(spec, state.carryover, unwanted - 1)
                if spec.compares and info and info.num_workers > 1:
                    chunks.rows = None if spec.epoch or chunks.count else []
            yield from self._batches(chunks, state, unwanted, warnings, sample)
        finally:
            if opener.in_worker and opener.peek_undo is not None:
                opener.peek_undo.compare()
            if self._paused is None:
                opener.close()

    def _batches(
        self,
        chunks: ChunkIterator,
        start: ReaderState,
        unwanted: int,
        warnings: Warnings,
        sample: Fingerprint | None,
    ) -> Generator[Reply, None, None]:
        opener, state = self.opener, start
        carryover, count, opening, past = start.carryover, start.chunks, start.opening, start.past
        kept = start.sampled, start.unseeded, start.errors
        chunks.fill(unwanted - 1)
        if not count:
            carryover, opening, layout = (
                opener.as_begun(carryover),
                chunks.front(),
                chunks.spec.layout,
            )
            # Not every rank sees the last rows of a stream that is dealt without padding.
            if layout.world_size > 1 and not (chunks.ended and layout.tail == "exact"):
                sample = None if chunks.spec.reader else opening
        ahead, chunk = chunks.ahead, None
        while ahead:
            chunk = chunks.pop(unwanted - 1)
            count, past = chunk.number, past.then(chunk.fingerprint)
            if count <= 2 and not opener.in_worker:
                self._allow_for_peek(chunks, start, chunk)
            if not ahead and chunks.error is None:
                break
            if not chunk.collated:
                opener.log(count, unwanted)
                continue
            if chunks.trouble is not None:
                text = f"{opener.traits.name} will be resumed by replay. {chunks.trouble}."
                warnings.append(("replay", text))
                chunks.trouble = None
            prints = chunks.fingerprints_ahead()
            state = ReaderState(carryover, count, opening, past, prints, chunk.saved, None, *kept)
            report = BatchReport(chunk.positions, chunk.padding, (*warnings,), chunks.drew, sample)
            yield Reply(chunk.batch, state, report)
            warnings.clear()
        if chunks.error is not None:
            if not opener.in_worker:
                moved_on = state._replace(errors=(*state.errors, chunks.error_place))
                self._paused = _Paused(chunks, moved_on, None, [])
            yield Reply(None, None, BatchReport(error_place=chunks.error_place))
            raise chunks.error
        following = opener.end(carryover, opening)
        state = ReaderState(carryover, count, opening, past, (), None, following, *kept)
        report = BatchReport(range(0), 0, (*warnings,), chunks.drew, sample, chunks.census())
        if chunk is None:
            yield Reply(None, state, report)
            return
        batch = chunk.batch if chunk.collated else chunks.collate(chunk.batch, count)
        yield Reply(batch, state, report._replace(positions=chunk.positions, padding=chunk.padding))

    def _allow_for_peek(self, chunks: ChunkIterator, start: ReaderState, chunk: Chunk) -> None:
        """A pass that ends with its first batch has to be undone. One with a second does not."""
        opener, dataset = self.opener, self.opener.options.dataset
        if chunk.number > 1:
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
        if not options.same_as(chunks.options) or chunks.spec._replace(errors=spec.errors) != spec:
            return None
        place = state.carryover.passes, state.chunks, state.errors
        if (then.carryover.passes, then.chunks, then.errors) != place:
            return None
        if paused.first is None:
            chunks.move_on()
        elif [*map(id, paused.attributes)] == [*map(id, values_of(options.dataset))]:
            chunks.ahead.appendleft(paused.first)
        else:
            return None
        return chunks
