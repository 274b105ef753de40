"""One process's copy of a stream, from pass to pass."""

import pickle
from contextlib import suppress
from typing import Any, NamedTuple

from seekloader.errors import MAX_COUNT, StateError
from seekloader.sources.fingerprints import Fingerprint
from seekloader.streams.attributes import AttributeLog, PeekUndo, iterators_of, memory_of
from seekloader.streams.chunks import ChunkIterator, ChunkSpec
from seekloader.streams.files import files_of, read_on
from seekloader.streams.resuming import ReplayLog, Warnings, by_replay, by_state, drain, may_lag
from seekloader.streams.state import Carryover, DatasetState, ReaderState, Stop
from seekloader.streams.traits import StreamTraits
from seekloader.workers.options import Options
from seekloader.workers.reader import ReadContext


class _Front(NamedTuple):
    """The rows that an iterator began with, to be known again in chunks of any size."""

    size: int
    chunks: Fingerprint
    rows: list[Fingerprint]

    @classmethod
    def of(cls, chunks: ChunkIterator) -> "_Front":
        return cls(chunks.spec.size, chunks.front(), chunks.head)

    def begins(self, chunks: ChunkIterator) -> bool:
        is_same_size = chunks.spec.size == self.size
        return chunks.front() == self.chunks if is_same_size else chunks.head == self.rows


class StreamOpener:
    """Opens one iterator at a time, over a dataset that it first brings to the `Carryover` due."""

    log: ReplayLog
    _context: ReadContext

    def __init__(
        self, traits: StreamTraits, options: Options, in_worker: bool, stays: bool
    ) -> None:
        """The dataset `stays` if the next pass is to find it as this one leaves it."""
        self.options, self.traits, self.in_worker = options, traits, in_worker
        self.chunks: ChunkIterator | None = None
        self.peek_undo: PeekUndo | None = None
        """While the latest pass can be undone."""
        self._carries = traits.carries and stays
        self._fresh: bytes | None = None  # the dataset's own state before it was ever read
        self._holds: Carryover | None = Carryover()  # None in mid-pass
        self._passes = 0
        self._remembers = False  # as a pass that was left early has shown
        self._resumed_with: _Front | None = None
        self._size = 0  # of the latest iterator's chunks
        self._state_before: bytes | None = None  # the dataset's own, before the latest iterator
        self._memory: list[Any] = []  # its attributes, likewise
        self._iterators: list[Any] = []  # among them
        self._attributes: AttributeLog | None = None  # of the latest pass
        self._head: list[Fingerprint] = []  # its first rows

    def __getstate__(self) -> dict[str, Any]:
        """A copy knows what its dataset has been through, but cannot read on."""
        running = ("chunks", "peek_undo", "log", "_port", "_attributes")
        return {**vars(self), **dict.fromkeys(running), "_iterators": []}

    def attach(self, context: ReadContext) -> None:
        self._context, self.log = context, ReplayLog(self.traits.name, context)

    def close(self) -> None:
        if self.chunks is not None:
            self.chunks.close()
            self.chunks = None

    def rewind(self) -> None:
        """Give the dataset its first state back, for other readers to be copied from it."""
        if self._carries and self._holds != Carryover():
            self._load_fresh()

    def resume(
        self, spec: ChunkSpec, state: ReaderState, warnings: Warnings
    ) -> tuple[ChunkIterator, ReaderState]:
        """An iterator in mid-pass, checked against `state`, and the state to go on from."""

        def begin(attempt: int) -> ChunkIterator:
            if attempt:
                return self._open(spec)
            return self.begin(spec, state.carryover, state.chunks, resumed=True)

        def end_trial() -> None:
            if self.chunks is not None:
                self.chunks.nested.undo()

        def trial() -> ChunkIterator:
            end_trial()
            chunks = self._new(spec)
            before.append(self._state_before)
            return chunks

        # Only the first trial can find the dataset as its pass began: each loads a state.
        before = [] if self._holds is not None and self._holds.saved is None else [self._fresh]
        self.close()
        if (chunks := by_state(trial, self.traits, state, warnings)) is None:
            end_trial()
            chunks, state = by_replay(begin, state, self.log, warnings)
        else:
            # If this pass began in a state that an earlier one left, that is not at hand.
            self._state_before = before[0] if state.carryover.saved is None else None
            if chunks.front() != state.opening:
                self._resumed_with = _Front.of(chunks)
        self._passes = state.carryover.passes + 1
        return chunks, state

    def begin(
        self, spec: ChunkSpec, carryover: Carryover, unwanted: int, resumed: bool = False
    ) -> ChunkIterator:
        """An iterator at the start of a pass. Chunks up to number `unwanted` are not collated."""
        if carryover.stop:
            chunks, self._passes = (
                self._after_break(spec, carryover.saved, carryover.stop),
                carryover.passes + 1,
            )
            return chunks
        # A pass that is resumed may have begun in a dataset that outlived earlier ones.
        if not (self._carries or (resumed and carryover != Carryover())):
            if self._holds is None and self.traits.carries:
                self._load_fresh()
            return self._open(spec)
        resumed_with, self._resumed_with, files = self._resumed_with, None, []
        if self.peek_undo is not None and self._passes == carryover.passes + 1:  # The same again.
            self.close()
            if self._attributes is not None and self._size != spec.size:
                self._attributes.go_back(0)  # The batch that was looked at will not do again.
            self.peek_undo.restore()
            self._passes = carryover.passes
        elif self._passes == carryover.passes:
            stop = carryover.left_at(carryover.passes - 1)
            if stop and self._attributes is not None and spec.compares:
                files = files_of(self.options.dataset)
            self._take_back(spec, stop)
        if self._holds is None or self._holds.saved != carryover.saved:
            resumed_with = self._finish_earlier_pass(spec, carryover) or resumed_with
        # A resume finds its pass by trying, unless the earlier ones were left in the middle.
        is_behind = carryover.remembers and self._passes < carryover.passes
        if is_behind and (carryover.left or not resumed):
            self._repeat_earlier_passes(spec, carryover)
        self._passes = max(self._passes, carryover.passes)
        if files:
            return self._open_over_files(spec, files, unwanted)
        used = self._holds != Carryover()
        chunks = self._open(spec, undoable=True)
        if not (used and chunks.stateful) or chunks.fill(unwanted).error:
            return chunks
        # Some datasets never go back to their start, and some start every pass where the last
        # state that they loaded says.
        if not chunks.ahead or (resumed_with and resumed_with.begins(chunks)):
            self._passes -= 1
            self._load_fresh()
            chunks = self._open(spec)
            if self._fresh is None and resumed_with and resumed_with.begins(chunks.fill(unwanted)):
                raise self._sticks(spec)
        return chunks

    def as_begun(self, carryover: Carryover) -> Carryover:
        """`carryover`, with what the first reads of its pass have shown."""
        if not self._carries:
            return carryover
        remembers = carryover.remembers or self._remembers or self._has_changed()
        return carryover._replace(passes=self._passes - 1, remembers=remembers)

    def end(self, carryover: Carryover, opening: Fingerprint) -> Carryover:
        """The iterator has run out. Returns what its pass leaves for the next."""
        if not self._carries:
            return Carryover()
        if self._holds is not None:  # It had run out before its last rows were recut.
            return self._holds
        assert self.chunks is not None
        saved, state = carryover.saved, _state_of(self.chunks)
        if carryover.stop:
            saved = None if state == self._fresh else self.chunks.latest
        elif state != self._state_before:
            saved = self.chunks.latest
        remembers, self._passes = carryover.remembers or self._has_changed(), carryover.passes + 1
        self._holds = Carryover(saved, self._passes, True, remembers, opening, None, carryover.left)
        return self._holds

    def _has_changed(self) -> bool:
        assert self.chunks is not None
        if self.chunks.stateful:
            return False
        dataset = self.options.dataset
        reads_on = {*map(id, iterators_of(dataset))} & {*map(id, self._iterators)}
        return bool(reads_on) or memory_of(dataset) != self._memory

    def _after_break(self, spec: ChunkSpec, left: DatasetState | None, stop: Stop) -> ChunkIterator:
        """What `iter` gives once a pass has been left, as if nothing had been read ahead.

        Only a loaded state can bring the dataset back there. Some datasets go on from a loaded
        state but otherwise start over, so one row later, the two ways are held against each other.
        """
        self._resumed_with, before = None, _epoch_before(spec, stop)
        lags = bool(stop.extra and left and left.at and may_lag(self._new(before), left))
        chunks = self._new(before).start(left)
        chunks.pass_over(lags)
        while chunks.count < stop.chunks and chunks.read():
            self.log(chunks.count)
            left = (chunks.snapshot() or left) if chunks.count == stop.chunks else left
        if stop.extra:
            chunks.read_into(stop.chunks, stop.extra)
            left = chunks.snapshot() or left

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
            raise self._sticks(spec)
        else:
            self._load_fresh()
        return self._new(spec).start()

    def _finish_earlier_pass(self, spec: ChunkSpec, carryover: Carryover) -> _Front | None:
        """Returns the rows that the loaded state has led to, unless they open a pass."""
        if self._holds != Carryover():
            self._load_fresh()
        if carryover.saved is None:
            return None
        chunks = self._new(_epoch_before(spec)).start(carryover.saved)
        first = _Front.of(chunks.fill(MAX_COUNT))
        drain(chunks, self.log)
        return first if first.chunks != carryover.opening else None

    def _repeat_earlier_passes(self, spec: ChunkSpec, carryover: Carryover) -> None:
        """For a dataset that may count them, or have its own generator."""
        first, before = self._passes == 0 and not carryover.left, None
        while self._passes < carryover.passes:
            stop = carryover.left_at(self._passes)
            chunks = self._open(earlier := _epoch_before(spec, stop))
            opens_alike = chunks.fill(MAX_COUNT).front() == carryover.opening
            if opens_alike and first and carryover.passes > 1:
                # Its first pass is like a later one. But it may go on from where this look ended.
                chunks = self._open(earlier)
                if chunks.fill(MAX_COUNT).front() != carryover.opening and carryover.drained:
                    drain(chunks, self.log)
                return
            first, past = False, Fingerprint()
            while stop and chunks.ahead and chunks.ahead[0].number <= stop.chunks:
                past = past.then(chunks.pop(MAX_COUNT).fingerprint)
                self.log(chunks.count)
            self._take_back(spec, stop)
            if past == before and not carryover.drained:
                return  # To leave a pass has no say in the next.
            before = past
            if carryover.drained and not stop:
                drain(chunks, self.log)

    def _take_back(self, spec: ChunkSpec, stop: Stop | None) -> None:
        """If the latest pass was left at `stop`, undo what it has read beyond that."""
        if stop is None or (attributes := self._attributes) is None:
            return
        self.close()
        self._remembers |= attributes.has_moved and memory_of(self.options.dataset) != self._memory
        attributes.go_back(stop.chunks)
        if not stop.extra or (has_arrived := attributes.moved_after(stop.chunks)) is None:
            return
        # Nothing is on record from inside a chunk, so a new iterator reads that one again. If it
        # ends up elsewhere, the stream starts over, at least in part, and the whole pass is read.
        for first in dict.fromkeys((stop.chunks, 0)):
            chunks = self._new(_epoch_before(spec, stop))
            again = AttributeLog(self.options.dataset, self.in_worker)
            if first < stop.chunks and not attributes.go_to_start(stop.chunks):
                break
            with suppress(Exception):  # A row that cannot be read raises in its turn.
                chunks.start().count = first
                while chunks.count < stop.chunks and chunks.read():
                    self.log(chunks.count, stop.chunks)
                chunks.log = again
                chunks.read_into(stop.chunks, stop.extra)
                chunks.pass_over(max(chunks.spec.size - stop.extra, 0))
            again.note(stop.chunks + 2)
            is_there = has_arrived()
            self.close()
            again.go_back(stop.chunks + 1 if is_there else 0)
            if is_there:
                break

    def _open_over_files(self, spec: ChunkSpec, files: list[Any], unwanted: int) -> ChunkIterator:
        """After a pass that was left early, and may have read ahead in them."""
        head = self._head
        found = read_on(files, lambda: self._open(spec, undoable=True).fill(unwanted).ended)
        # If it begins as before, the program has taken the file back between the passes.
        if found and self._head != head:
            raise StateError(
                f"{self.traits.name} reads on in {getattr(found[0], 'name', 'a file')} from a pass "
                "that was left early, so the rows that the loader had read ahead would be lost. "
                "Give the dataset state_dict() and load_state_dict(), or keep its offset in an "
                "attribute and seek there in __iter__. To go on without them, pass checks=False."
            )
        assert self.chunks is not None
        return self.chunks

    def _open(self, spec: ChunkSpec, undoable: bool = False) -> ChunkIterator:
        """An iterator that counts as a pass."""
        chunks, dataset = self._new(spec), self.options.dataset
        self._passes += 1
        if self._carries and not self.traits.stateful:
            chunks.log = self._attributes = AttributeLog(dataset, self.in_worker)
            self._iterators, self._head = iterators_of(dataset), chunks.head
            self.peek_undo = PeekUndo(dataset) if undoable else None
        return chunks.start()

    def _new(self, spec: ChunkSpec, left: DatasetState | None = None) -> ChunkIterator:
        self.close()
        chunks = ChunkIterator(self.traits, self.options, spec, self._context, self.in_worker, left)
        self.chunks, self.peek_undo, self._attributes = chunks, None, None
        if self.traits.carries:
            self._state_before = _state_of(chunks)
            self._memory = memory_of(self.options.dataset)
            self._iterators = iterators_of(self.options.dataset)
            if self._holds == Carryover() and self._fresh is None:
                self._fresh = self._state_before
        self._holds, self._size = None, spec.size
        return chunks

    def _load_fresh(self) -> None:
        self.close()
        if self._fresh is not None:
            self.options.dataset.load_state_dict(pickle.loads(self._fresh))

    def _sticks(self, spec: ChunkSpec) -> StateError:
        return StateError(
            f"{self.traits.name} begins epoch {spec.epoch} where its loaded state says, which "
            "would lose the samples before that place. Have __iter__ forget a loaded state once it "
            "has used it, or make state_dict() work before the first __iter__, so that the loader "
            "can put the dataset back to its start."
        )


def _epoch_before(spec: ChunkSpec, stop: Stop | None = None) -> ChunkSpec:
    """For an earlier pass, which may have been left at `stop`."""
    spec = spec._replace(epoch=max(spec.epoch - 1, 0), errors=())
    return spec._replace(size=stop.size, layout=None) if stop and stop.size else spec


def _state_of(chunks: ChunkIterator) -> bytes | None:
    if not chunks.stateful:
        return None
    try:
        return pickle.dumps(chunks.view.state_dict())
    except Exception:  # It may need a running iterator. Snapshots report any lasting trouble.
        return None
