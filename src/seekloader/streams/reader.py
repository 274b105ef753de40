"""One process's copy of a stream, from pass to pass."""

import pickle
from collections.abc import Generator
from contextlib import suppress
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from seekloader.errors import MAX_COUNT, StateError
from seekloader.objects.values import copy_of
from seekloader.ranks.topology import ALONE
from seekloader.sources.fingerprints import Fingerprint
from seekloader.streams.attributes import (
    AttributeLog,
    PeekUndo,
    holds_iterator,
    iterators_of,
    memory_of,
    values_of,
)
from seekloader.streams.chunks import Chunk, ChunkIterator, ChunkSpec
from seekloader.streams.resuming import ReplayLog, Warnings, by_replay, by_state, drain
from seekloader.streams.state import Carryover, DatasetState, ReaderState, SkippedError
from seekloader.streams.traits import StreamTraits
from seekloader.workers.options import Options
from seekloader.workers.reader import ReadContext, Reader, Reply


class ReaderTask(NamedTuple):
    """A reader's state: what it is to do in a pass, and how far it has come."""

    spec: ChunkSpec
    number: int
    mark: ReaderState
    unwanted: int
    """The batches up to this number are passed over. Only the last of them is sent."""


class BatchReport(NamedTuple):
    positions: range = range(0)
    """Where the batch's rows stand in their chunk. Empty if the reader has ended with no batch."""
    padding: int = 0
    warnings: tuple[tuple[str, str], ...] = ()
    """Causes and messages, for the main process to give."""
    drew: bool = False
    """Whether the stream began by drawing from the global generators, which the loader seeds."""
    sample: Fingerprint | None = None
    """The epoch's first rows before they are split, from the first reader."""
    census: int | None = None
    """With a reader's last batch. See `ChunkIterator.census`."""
    failure: SkippedError | None = None
    """Instead of a batch: the reader's next answer is an error, which came here."""


class _Paused(NamedTuple):
    """An iterator that is kept in the loop's process, as another might not give the same rows."""

    spec: ChunkSpec
    mark: ReaderState
    """It goes on if the next pass starts from here."""
    first: Chunk | None
    """A copy of the batch that was looked at. If None, an error has stopped it."""
    attributes: list[Any]
    """Those of the dataset. If the program assigns one, it means the next pass to see that."""


class StreamReader(Reader):
    """All work is the same: the next batch. A reply's update is the mark after that batch."""

    def __init__(self, kind: StreamTraits, options: Options, in_worker: bool) -> None:
        self.options, self._kind = options, kind
        self._replies: Generator[Reply, None, None] | None = None
        self._carries = kind.carries and (options.persistent_workers or not in_worker)
        self._fresh: bytes | None = None  # the dataset's own state before it was ever read
        self._holds: Carryover | None = Carryover()  # None in mid-pass
        self._laps = 0
        self._resumed_with: Fingerprint | None = None
        self._chunks: ChunkIterator | None = None
        self._state_before: bytes | None = None  # the dataset's own, before the latest iterator
        self._memory: list[Any] = []  # its attributes, likewise
        self._iterators: list[Any] = []  # among them
        self._before: PeekUndo | None = None  # while the latest pass can be undone
        self._counters: AttributeLog | None = None  # of the latest pass
        self._paused: _Paused | None = None
        self._in_worker = in_worker

    def __getstate__(self) -> dict[str, Any]:
        """A copy knows what its dataset has been through, but cannot read on."""
        running = ("_replies", "_chunks", "_paused", "_before", "_counters", "_port", "_pulse")
        return {**vars(self), **dict.fromkeys(running), "_iterators": []}

    def start(self, state: ReaderTask) -> None:
        self.close()
        self._assignment = state

    def read(self, work: None, port: ReadContext) -> Reply:
        if self._replies is None:
            self._port, self._replies = port, self._run(*self._assignment)
        return next(self._replies, None) or Reply(None, None, BatchReport())

    def follow(self, state: ReaderTask, update: ReaderState | None) -> ReaderTask:
        if update is None:
            return state
        if update.own is None and update.sequel is None and state.mark.own is not None:
            update = update._replace(own=state.mark.own)  # A snapshot is sent only once.
        return ReaderTask(state.spec, state.number, update, state.unwanted)

    def close(self) -> None:
        replies, self._replies = self._replies, None
        if replies is not None:
            replies.close()

    def _run(
        self, spec: ChunkSpec, number: int, mark: ReaderState, unwanted: int
    ) -> Generator[Reply, None, None]:
        if mark.sequel is not None:
            return
        spec = spec._replace(
            whole=not mark.sampled, owned=not mark.unseeded, failures=mark.failures
        )
        self._number, info = number, get_worker_info()
        where = f" in worker {number}" if info else ""
        self._pulse = ReplayLog(self._kind.name + where, self._port.beat)
        notes: Warnings = []
        try:
            chunks, sample = self._unpause(spec, mark, unwanted), None
            if chunks is None and mark.batches:
                chunks = self._resume(spec, mark, notes)
            elif chunks is None:
                sample = self._unsplit_sample(spec) if spec.compares and not number else None
                chunks = self._begin(spec, mark.origin, unwanted - 1)
                if spec.compares and info and info.num_workers > 1:
                    chunks.rows = None if spec.epoch or chunks.count else []
            yield from self._batches(chunks, mark, unwanted, notes, sample)
        finally:
            if self._in_worker and self._before is not None:
                self._before.compare()
            if self._paused is None:
                self._drop_chunks()

    def rewind(self) -> None:
        """Give the dataset its first state back, for other readers to be copied from it."""
        self.close()
        if self._carries and self._holds != Carryover():
            self._load_fresh()

    def _unsplit_sample(self, spec: ChunkSpec) -> Fingerprint | None:
        """A filter that goes by the rank shows only in the rows, and only before the split."""
        if spec.ranks.world_size == 1 or not self._kind.filters:
            return None
        return self._new(spec._replace(ranks=ALONE, draws=0)).start().fill(MAX_COUNT).front()

    def _batches(
        self,
        chunks: ChunkIterator,
        mark: ReaderState,
        unwanted: int,
        notes: Warnings,
        sample: Fingerprint | None,
    ) -> Generator[Reply, None, None]:
        origin, batches, opening, past = mark[:4]
        start, kept = mark, (mark.sampled, mark.unseeded, mark.failures)
        chunks.fill(unwanted - 1)
        if not batches:
            opening, layout = chunks.front(), chunks.spec.layout
            # Not every rank sees the last rows of a stream that is dealt without padding.
            if layout.world_size > 1 and not (chunks.ended and layout.tail == "exact"):
                sample = None if self._number else opening
        if not batches and self._carries:
            remembers = origin.remembers or self._changed(chunks)
            origin = origin._replace(laps=self._laps - 1, remembers=remembers)
        ahead, chunk = chunks.ahead, None
        while ahead:
            chunk = chunks.pop(unwanted - 1)
            batches, past = chunk.number, past.then(chunk.fingerprint)
            if batches <= 2 and not self._in_worker:
                self._allow_for_look(chunks, start, chunk)
            if not ahead and chunks.error is None:
                break
            if not chunk.collated:
                self._pulse(batches, unwanted)
                continue
            if chunks.trouble is not None:
                text = f"{self._kind.name} will be resumed by replay. {chunks.trouble}."
                notes.append(("replay", text))
                chunks.trouble = None
            prints = chunks.fingerprints_ahead()
            mark = ReaderState(origin, batches, opening, past, prints, chunk.own, None, *kept)
            note = BatchReport(chunk.positions, chunk.padding, (*notes,), chunks.drew, sample)
            yield Reply(chunk.batch, mark, note)
            notes.clear()
        if chunks.error is not None:
            if not self._in_worker:
                moved_on = mark._replace(failures=(*mark.failures, chunks.failure))
                self._paused = _Paused(chunks.spec, moved_on, None, [])
            yield Reply(None, None, BatchReport(failure=chunks.failure))
            raise chunks.error
        sequel = self._end(chunks, origin, opening)
        mark = ReaderState(origin, batches, opening, past, (), None, sequel, *kept)
        note = BatchReport(range(0), 0, (*notes,), chunks.drew, sample, chunks.census())
        if chunk is None:
            yield Reply(None, mark, note)
            return
        batch = chunk.batch if chunk.collated else chunks.collate(chunk.batch, batches)
        yield Reply(batch, mark, note._replace(positions=chunk.positions, padding=chunk.padding))

    def _allow_for_look(self, chunks: ChunkIterator, start: ReaderState, chunk: Chunk) -> None:
        """A pass that ends with its first batch has to be undone. One with a second does not."""
        dataset = self.options.dataset
        if chunk.number > 1:
            self._before = self._paused = None
        elif self._before is not None:
            self._before.compare()
            if chunk.collated and holds_iterator(dataset):
                first = chunk._replace(batch=copy_of(chunk.batch, shared=dataset))
                self._paused = _Paused(chunks.spec, start, first, values_of(dataset))

    def _unpause(self, spec: ChunkSpec, mark: ReaderState, unwanted: int) -> ChunkIterator | None:
        paused, self._paused, chunks = self._paused, None, self._chunks
        if paused is None or chunks is None or not self.options.same_as(chunks.options):
            return None
        then = paused.mark
        if (paused.spec._replace(failures=spec.failures), then.failures) != (spec, mark.failures):
            return None
        if (then.origin.laps, then.batches) != (mark.origin.laps, mark.batches):
            return None
        if unwanted > mark.batches:
            return None
        if paused.first is None:
            chunks.move_on()
        elif [*map(id, paused.attributes)] == [*map(id, values_of(self.options.dataset))]:
            chunks.ahead.appendleft(paused.first)
        else:
            return None
        return chunks

    def _end(self, chunks: ChunkIterator, origin: Carryover, opening: Fingerprint) -> Carryover:
        if not self._carries:
            return Carryover()
        lead, state = origin.lead, _state_of(chunks)
        if origin.stop:
            lead = None if state == self._fresh else chunks.latest
        elif state != self._state_before:
            lead = chunks.latest
        remembers = origin.remembers or self._changed(chunks)
        self._holds = Carryover(lead, origin.laps + 1, True, remembers, opening, 0, origin.left)
        self._laps = self._holds.laps
        return self._holds

    def _changed(self, chunks: ChunkIterator) -> bool:
        if chunks.stateful:
            return False
        dataset = self.options.dataset
        reads_on = {*map(id, iterators_of(dataset))} & {*map(id, self._iterators)}
        return bool(reads_on) or memory_of(dataset) != self._memory

    def _resume(self, spec: ChunkSpec, mark: ReaderState, notes: Warnings) -> ChunkIterator:
        def from_origin(attempt: int) -> ChunkIterator:
            if attempt:
                return self._open(spec)
            return self._begin(spec, mark.origin, mark.batches, resumed=True)

        def end_trial() -> None:
            if self._chunks is not None:
                self._chunks.nested.undo()

        def trial() -> ChunkIterator:
            end_trial()
            return self._new(spec)

        self._drop_chunks()
        if (chunks := by_state(trial, self._kind, mark, notes)) is None:
            end_trial()
            chunks = by_replay(from_origin, mark, self._pulse, notes)
        else:
            if mark.origin.lead is not None:
                self._state_before = None  # The state that this pass began in is not at hand.
            if chunks.front() != mark.opening:
                self._resumed_with = chunks.front()
        self._laps = mark.origin.laps + 1
        return chunks

    def _begin(
        self, spec: ChunkSpec, origin: Carryover, unwanted: int, resumed: bool = False
    ) -> ChunkIterator:
        """An iterator at the start of a pass, over a dataset that is as `origin` says."""
        if origin.stop:
            chunks, self._laps = self._after_break(spec, origin), origin.laps + 1
            return chunks
        # A pass that is resumed may have begun in a dataset that outlived earlier ones.
        if not (self._carries or (resumed and origin != Carryover())):
            if self._holds is None and self._kind.carries:
                self._load_fresh()
            return self._open(spec)
        resumed_with, self._resumed_with = self._resumed_with, None
        if self._before is not None and self._laps == origin.laps + 1:  # The same pass again.
            self._drop_chunks()
            self._before.restore()
            self._laps = origin.laps
        elif self._laps == origin.laps:
            self._take_back(origin.left_after(origin.laps - 1))
        if self._holds is None or self._holds.lead != origin.lead:
            resumed_with = self._lead_in(spec, origin) or resumed_with
        # A resume finds its pass by trying, unless the earlier ones were left in the middle.
        if origin.remembers and self._laps < origin.laps and (origin.left or not resumed):
            self._wind(spec, origin)
        self._laps = max(self._laps, origin.laps)
        used = self._holds != Carryover()
        chunks = self._open(spec, undoable=True)
        if not (used and chunks.stateful) or chunks.fill(unwanted).error:
            return chunks
        # Some datasets never go back to their start, and some start every pass where the last
        # state that they loaded says.
        if chunks.front() in (Fingerprint(), resumed_with):
            self._laps -= 1
            self._load_fresh()
            chunks = self._open(spec)
            if self._fresh is None and chunks.fill(unwanted).front() == resumed_with:
                raise _sticks(self._kind.name, spec.epoch)
        return chunks

    def _after_break(self, spec: ChunkSpec, origin: Carryover) -> ChunkIterator:
        """What `iter` gives once a pass has been left, as if nothing had been read ahead.

        Only a loaded state can bring the dataset back there. Some datasets go on from a loaded
        state but otherwise start over, so one row later, the two ways are held against each other.
        """
        left, self._resumed_with = origin.lead, None
        chunks = self._new(_epoch_before(spec)).start(left)
        while chunks.count < origin.stop and chunks.read():
            self._pulse(chunks.count, None)
            left = (chunks.snapshot() or left) if chunks.count == origin.stop else left

        def leave_later() -> DatasetState | None:
            chunks = self._new(_epoch_before(spec)).start(left)
            with suppress(Exception):  # A row that cannot be read raises in its turn.
                chunks.pass_over(1)
            return chunks.snapshot()

        def opening(loaded: DatasetState | None) -> Fingerprint:
            return self._new(spec, loaded).start().fill(MAX_COUNT).front()

        later, unloaded = leave_later(), opening(None)
        if later is not None and unloaded == opening(later):
            return self._new(spec, left).start()
        if unloaded != opening(left):
            leave_later()
        elif self._fresh is None:
            raise _sticks(self._kind.name, spec.epoch)
        else:
            self._load_fresh()
        return self._new(spec).start()

    def _lead_in(self, spec: ChunkSpec, origin: Carryover) -> Fingerprint | None:
        if self._holds != Carryover():
            self._load_fresh()
        if origin.lead is None:
            return None
        chunks = self._new(_epoch_before(spec)).start(origin.lead)
        first = chunks.fill(MAX_COUNT).front()
        drain(chunks, self._pulse)
        return first if first != origin.opening else None

    def _wind(self, spec: ChunkSpec, origin: Carryover) -> None:
        """Repeat the earlier passes of a dataset that may count them, or have its own generator."""
        first, before = self._laps == 0 and not origin.left, None
        while self._laps < origin.laps:
            left_after, chunks = origin.left_after(self._laps), self._open(_epoch_before(spec))
            if chunks.fill(MAX_COUNT).front() == origin.opening and first and origin.laps > 1:
                # Its first pass is like a later one. But it may go on from where this look ended.
                chunks = self._open(_epoch_before(spec))
                if chunks.fill(MAX_COUNT).front() != origin.opening and origin.drained:
                    drain(chunks, self._pulse)
                return
            first, past = False, Fingerprint()
            while chunks.ahead and chunks.ahead[0].number <= left_after:
                past = past.then(chunks.pop(MAX_COUNT).fingerprint)
                self._pulse(chunks.count, None)
            self._take_back(left_after)
            if past == before and not origin.drained:
                return  # To leave a pass has no say in the next.
            before = past
            if origin.drained and not left_after:
                drain(chunks, self._pulse)

    def _take_back(self, batches: int) -> None:
        """If the latest pass was left after `batches`, undo what it has read beyond them."""
        if batches and self._counters is not None:
            self._drop_chunks()
            self._counters.go_back(batches)

    def _open(self, spec: ChunkSpec, undoable: bool = False) -> ChunkIterator:
        chunks = self._new(spec)
        self._laps += 1
        if self._carries and not self._kind.stateful:
            chunks.counters = self._counters = AttributeLog(self.options.dataset, self._in_worker)
            self._iterators = iterators_of(self.options.dataset)
            self._before = PeekUndo(self.options.dataset) if undoable else None
        return chunks.start()

    def _new(self, spec: ChunkSpec, left: DatasetState | None = None) -> ChunkIterator:
        self._drop_chunks()
        chunks = ChunkIterator(self._kind, self.options, spec, self._number, self._port, left)
        self._chunks, self._before, self._counters = chunks, None, None
        if self._kind.carries:
            self._state_before = _state_of(chunks)
            self._memory = memory_of(self.options.dataset)
            self._iterators = iterators_of(self.options.dataset)
            if self._holds == Carryover() and self._fresh is None:
                self._fresh = self._state_before
        self._holds = None
        return chunks

    def _drop_chunks(self) -> None:
        if self._chunks is not None:
            self._chunks.close()
            self._chunks = self._paused = None

    def _load_fresh(self) -> None:
        self._drop_chunks()
        if self._fresh is not None:
            self.options.dataset.load_state_dict(pickle.loads(self._fresh))


def _epoch_before(spec: ChunkSpec) -> ChunkSpec:
    return spec._replace(epoch=max(spec.epoch - 1, 0), failures=())


def _sticks(name: str, epoch: int) -> StateError:
    return StateError(
        f"{name} begins epoch {epoch} where its loaded state says, which would lose the samples "
        "before that place. Have __iter__ forget a loaded state once it has used it, or make "
        "state_dict() work before the first __iter__, so that the loader can put the dataset back "
        "to its start."
    )


def _state_of(chunks: ChunkIterator) -> bytes | None:
    if not chunks.stateful:
        return None
    try:
        return pickle.dumps(chunks.view.state_dict())
    except Exception:  # It may need a running iterator. Snapshots report any lasting trouble.
        return None
