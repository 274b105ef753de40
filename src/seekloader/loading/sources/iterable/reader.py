"""One process's copy of a stream, from pass to pass."""

import pickle
from collections.abc import Generator
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from seekloader.core.errors import MAX_COUNT, StateError
from seekloader.loading.executors.reader import Port, Reader, Reply
from seekloader.loading.options import Options
from seekloader.loading.sources.iterable.chunks import Chunks, Cut
from seekloader.loading.sources.iterable.fingerprints import Fingerprint, memory_of
from seekloader.loading.sources.iterable.kinds import Kind
from seekloader.loading.sources.iterable.marks import Mark, Origin
from seekloader.loading.sources.iterable.resuming import Pulse, Warnings, by_replay, by_state, drain


class Assignment(NamedTuple):
    """A reader's state: what it is to do in a pass, and how far it has come."""

    cut: Cut
    number: int
    mark: Mark
    unwanted: int
    """The batches up to this number are passed over. Only the last of them is sent."""


class Note(NamedTuple):
    positions: range = range(0)
    """Where the batch's rows stand in their chunk. Empty if the reader has ended with no batch."""
    padding: int = 0
    warnings: tuple[tuple[str, str], ...] = ()
    """Causes and messages, for the main process to give."""
    drew: bool = False
    """Whether the stream began by drawing from the global generators, which the loader seeds."""


class StreamReader(Reader):
    """All work is the same: the next batch. A reply's update is the mark after that batch."""

    def __init__(self, kind: Kind, options: Options, in_worker: bool) -> None:
        self.options, self._kind = options, kind
        self._replies: Generator[Reply, None, None] | None = None
        self._carries = kind.carries and (options.persistent_workers or not in_worker)
        self._fresh: bytes | None = None  # the dataset's own state before it was ever read
        self._holds: Origin | None = Origin()  # None in mid-pass
        self._laps = 0
        self._resumed_with: Fingerprint | None = None
        self._chunks: Chunks | None = None
        self._state_before: bytes | None = None  # the dataset's own, before the latest iterator
        self._memory: list[Any] = []  # its attributes, likewise

    def __getstate__(self) -> dict[str, Any]:
        """A copy knows what its dataset has been through, but cannot read on."""
        return {**vars(self), **dict.fromkeys(("_replies", "_chunks", "_port", "_pulse"))}

    def start(self, state: Assignment) -> None:
        self.close()
        self._assignment = state

    def read(self, work: None, port: Port) -> Reply:
        if self._replies is None:
            self._port, self._replies = port, self._run(*self._assignment)
        return next(self._replies, None) or Reply(None, None, Note())

    def follow(self, state: Assignment, update: Mark | None) -> Assignment:
        if update is None:
            return state
        if update.own is None and update.sequel is None and state.mark.own is not None:
            update = update._replace(own=state.mark.own)  # A snapshot is sent only once.
        return Assignment(state.cut, state.number, update, state.unwanted)

    def close(self) -> None:
        replies, self._replies = self._replies, None
        if replies is not None:
            replies.close()

    def _run(
        self, cut: Cut, number: int, mark: Mark, unwanted: int
    ) -> Generator[Reply, None, None]:
        if mark.sequel is not None:
            return
        if mark.batches:  # It is checked, and goes on, in the way that it was taken.
            cut = cut._replace(whole=mark.whole)
        self._number, info = number, f" in worker {number}" if get_worker_info() else ""
        self._pulse = Pulse(self._kind.name + info, self._port.beat)
        notes: Warnings = []
        try:
            if mark.batches:
                chunks = self._resume(cut, mark, notes)
            else:
                chunks = self._begin(cut, mark.origin, unwanted - 1)
            yield from self._batches(chunks, mark, unwanted, notes)
        finally:
            self._drop_chunks()

    def rewind(self) -> None:
        """Give the dataset its first state back, for other readers to be copied from it."""
        self.close()
        if self._carries and self._holds != Origin():
            self._load_fresh()

    def _batches(
        self, chunks: Chunks, mark: Mark, unwanted: int, notes: Warnings
    ) -> Generator[Reply, None, None]:
        origin, batches, opening, past = mark[:4]
        chunks.fill(unwanted - 1)
        if not batches:
            opening = chunks.front()
        if not batches and self._carries:
            remembers = origin.remembers or self._changed(chunks)
            origin = origin._replace(laps=self._laps - 1, remembers=remembers)
        ahead, chunk = chunks.ahead, None
        while ahead:
            chunk = chunks.pop(unwanted - 1)
            batches, past = chunk.number, past.then(chunk.fingerprint)
            if not ahead and chunks.error is None:
                break
            if not chunk.collated:
                self._pulse(batches, unwanted)
                continue
            if chunks.trouble is not None:
                text = f"{self._kind.name} will be resumed by replay. {chunks.trouble}."
                notes.append(("replay", text))
                chunks.trouble = None
            mark = Mark(origin, batches, opening, past, chunks.fingerprints_ahead(), chunk.own)
            yield Reply(
                chunk.batch, mark, Note(chunk.positions, chunk.padding, (*notes,), chunks.drew)
            )
            notes.clear()
        if chunks.error is not None:
            raise chunks.error
        mark = Mark(origin, batches, opening, past, sequel=self._end(chunks, origin, opening))
        if chunk is None:
            yield Reply(None, mark, Note(warnings=(*notes,)))
            return
        batch = chunk.batch if chunk.collated else chunks.collate(chunk.batch, batches)
        yield Reply(batch, mark, Note(chunk.positions, chunk.padding, (*notes,), chunks.drew))

    def _end(self, chunks: Chunks, origin: Origin, opening: Fingerprint) -> Origin:
        if not self._carries:
            return Origin()
        lead, state = origin.lead, _state_of(chunks)
        if state != self._state_before:
            lead = chunks.latest
        remembers = origin.remembers or self._changed(chunks)
        self._holds = Origin(lead, origin.laps + 1, True, remembers, opening)
        self._laps = self._holds.laps
        return self._holds

    def _changed(self, chunks: Chunks) -> bool:
        return not chunks.stateful and memory_of(self.options.dataset) != self._memory

    def _resume(self, cut: Cut, mark: Mark, notes: Warnings) -> Chunks:
        def from_origin(attempt: int) -> Chunks:
            if attempt:
                return self._open(cut)
            return self._begin(cut, mark.origin, mark.batches, wind=False)

        chunks = by_state(lambda: self._new(cut), mark, notes)
        if chunks is None:
            chunks = by_replay(from_origin, mark, self._pulse, notes)
        else:
            if mark.origin.lead is not None:
                self._state_before = None  # The state that this pass began in is not at hand.
            if chunks.front() != mark.opening:
                self._resumed_with = chunks.front()
        self._laps = mark.origin.laps + 1
        return chunks

    def _begin(self, cut: Cut, origin: Origin, unwanted: int, wind: bool = True) -> Chunks:
        """An iterator at the start of a pass, over a dataset that is as `origin` says."""
        # A pass that is resumed may have begun in a dataset that outlived earlier ones.
        if not (self._carries or (not wind and origin != Origin())):
            if self._holds is None and self._kind.carries:
                self._load_fresh()
            return self._open(cut)
        resumed_with, self._resumed_with = self._resumed_with, None
        if self._holds is None or self._holds.lead != origin.lead:
            resumed_with = self._lead_in(cut, origin) or resumed_with
        if wind and origin.remembers and self._laps < origin.laps:
            self._wind(cut, origin)
        self._laps = max(self._laps, origin.laps)
        used = self._holds != Origin()
        chunks = self._open(cut)
        if not (used and chunks.stateful) or chunks.fill(unwanted).error:
            return chunks
        # Some datasets never go back to their start, and some start every pass where the last
        # state that they loaded says.
        if chunks.front() in (Fingerprint(), resumed_with):
            self._laps -= 1
            self._load_fresh()
            chunks = self._open(cut)
            if self._fresh is None and chunks.fill(unwanted).front() == resumed_with:
                raise StateError(
                    f"{self._kind.name} begins epoch {cut.epoch} where its loaded state says, "
                    "which would lose the samples before that place. Have __iter__ forget a "
                    "loaded state once it has used it, or make state_dict() work before the "
                    "first __iter__, so that the loader can put the dataset back to its start."
                )
        return chunks

    def _lead_in(self, cut: Cut, origin: Origin) -> Fingerprint | None:
        if self._holds != Origin():
            self._load_fresh()
        if origin.lead is None:
            return None
        chunks = self._new(_epoch_before(cut)).start(origin.lead)
        first = chunks.fill(MAX_COUNT).front()
        drain(chunks, self._pulse)
        return first if first != origin.opening else None

    def _wind(self, cut: Cut, origin: Origin) -> None:
        """Repeat the earlier passes of a dataset that may count them, or have its own generator."""
        first = self._laps == 0
        while self._laps < origin.laps:
            chunks = self._open(_epoch_before(cut))
            if chunks.fill(MAX_COUNT).front() == origin.opening and first and origin.laps > 1:
                # Its first pass is like a later one. But it may go on from where this look ended.
                chunks = self._open(_epoch_before(cut))
                if chunks.fill(MAX_COUNT).front() != origin.opening and origin.drained:
                    drain(chunks, self._pulse)
                return
            first = False
            if origin.drained:
                drain(chunks, self._pulse)

    def _open(self, cut: Cut) -> Chunks:
        chunks = self._new(cut)
        self._laps += 1
        return chunks.start()

    def _new(self, cut: Cut) -> Chunks:
        self._drop_chunks()
        self._chunks = chunks = Chunks(self._kind, self.options, cut, self._number, self._port)
        if self._kind.carries:
            self._state_before = _state_of(chunks)
            self._memory = memory_of(self.options.dataset)
            if self._holds == Origin() and self._fresh is None:
                self._fresh = self._state_before
        self._holds = None
        return chunks

    def _drop_chunks(self) -> None:
        if self._chunks is not None:
            self._chunks.close()
            self._chunks = None

    def _load_fresh(self) -> None:
        self._drop_chunks()
        if self._fresh is not None:
            self.options.dataset.load_state_dict(pickle.loads(self._fresh))


def _epoch_before(cut: Cut) -> Cut:
    return cut._replace(epoch=max(cut.epoch - 1, 0))


def _state_of(chunks: Chunks) -> bytes | None:
    if not chunks.stateful:
        return None
    try:
        return pickle.dumps(chunks.view.state_dict())
    except Exception:  # It may need a running iterator. Snapshots report any lasting trouble.
        return None
