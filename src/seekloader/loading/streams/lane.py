"""One process's copy of a stream, from pass to pass."""

import pickle
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from seekloader.core.errors import MAX_COUNT, StateError
from seekloader.loading.options import Options
from seekloader.loading.streams.kinds import Kind
from seekloader.loading.streams.marks import Mark, Origin
from seekloader.loading.streams.prints import Print, memory_of
from seekloader.loading.streams.reader import Cut, Reader
from seekloader.loading.streams.resuming import Pulse, by_replay, by_state, drain


class Task(NamedTuple):
    """What one lane is to do in a pass."""

    cut: Cut
    mark: Mark
    unwanted: int
    """The batches up to this number are passed over. Only the last of them is sent."""


class Packet(NamedTuple):
    lane: int
    batch: Any
    positions: range
    """Where the batch's rows stand in their chunk. Empty if the lane ended with no batch."""
    padding: int
    mark: Mark
    """The place after it. `own` is None unless there is a new snapshot."""
    notes: tuple[str, ...]
    """Warnings, for the main process to give."""


class Lane:
    """In a worker, `beat` tells of a replay's progress, and `packer` makes the way back."""

    def __init__(
        self,
        kind: Kind,
        options: Options,
        number: int = 0,
        beat: Callable[[], None] = lambda: None,
        packer: Callable[[], Callable[[Any], Any] | None] = lambda: None,
    ) -> None:
        self.options = options
        self._kind, self._number, self._beat, self._packer = kind, number, beat, packer
        self._carries = kind.carries and (options.persistent_workers or not options.num_workers)
        self._fresh: bytes | None = None  # the dataset's own state before it was ever read
        self._holds: Origin | None = Origin()  # None in mid-pass
        self._laps = 0
        self._resumed_with: Print | None = None
        self._reader: Reader | None = None
        self._state_before: bytes | None = None  # the dataset's own, before the latest iterator
        self._memory: list[Any] = []  # its attributes, likewise

    def run(self, task: Task) -> Generator[Packet, None, None]:
        cut, mark, unwanted = task
        if mark.sequel is not None:
            return
        info = f" in worker {self._number}" if self.options.num_workers else ""
        self._pulse = Pulse(self._kind.name + info, self._beat)
        notes: list[str] = []
        try:
            if mark.batches:
                reader = self._resume(cut, mark, notes)
            else:
                reader = self._begin(cut, mark.origin, unwanted - 1)
            yield from self._packets(reader, mark, unwanted, notes)
        finally:
            self._close()

    def rewind(self) -> None:
        """Give the dataset its first state back, for other lanes to be copied from it."""
        if self._carries and self._holds != Origin():
            self._load_fresh()

    def _packets(
        self, reader: Reader, mark: Mark, unwanted: int, notes: list[str]
    ) -> Generator[Packet, None, None]:
        origin, batches, opening, past = mark[:4]
        reader.fill(unwanted - 1)
        if not batches:
            opening = reader.front()
        if not batches and self._carries:
            remembers = origin.remembers or self._changed(reader)
            origin = origin._replace(laps=self._laps - 1, remembers=remembers)
        ahead, chunk = reader.ahead, None
        while ahead:
            chunk = reader.pop(unwanted - 1)
            batches, past = chunk.number, past.then(chunk.print)
            if not ahead and reader.error is None:
                break
            if not chunk.collated:
                self._pulse(batches, unwanted)
                continue
            if reader.trouble is not None:
                notes.append(f"{self._kind.name} will be resumed by replay. {reader.trouble}.")
                reader.trouble = None
            mark = Mark(origin, batches, opening, past, reader.prints_ahead(), chunk.own)
            yield Packet(self._number, chunk.batch, chunk.positions, chunk.padding, mark, (*notes,))
            notes.clear()
        if reader.error is not None:
            raise reader.error
        mark = Mark(origin, batches, opening, past, sequel=self._end(reader, origin, opening))
        if chunk is None:
            yield Packet(self._number, None, range(0), 0, mark, (*notes,))
            return
        batch = chunk.batch if chunk.collated else reader.collate(chunk.batch, batches)
        yield Packet(self._number, batch, chunk.positions, chunk.padding, mark, (*notes,))

    def _end(self, reader: Reader, origin: Origin, opening: Print) -> Origin:
        if not self._carries:
            return Origin()
        lead, state = origin.lead, _state_of(reader)
        if state != self._state_before:
            lead = reader.latest
        remembers = origin.remembers or self._changed(reader)
        self._holds = Origin(lead, origin.laps + 1, True, remembers, opening)
        self._laps = self._holds.laps
        return self._holds

    def _changed(self, reader: Reader) -> bool:
        return not reader.stateful and memory_of(self.options.dataset) != self._memory

    def _resume(self, cut: Cut, mark: Mark, notes: list[str]) -> Reader:
        def from_origin(attempt: int) -> Reader:
            if attempt:
                return self._open(cut)
            return self._begin(cut, mark.origin, mark.batches, wind=False)

        reader = by_state(lambda: self._new(cut), mark, notes)
        if reader is None:
            reader = by_replay(from_origin, mark, self._pulse, notes)
        else:
            if mark.origin.lead is not None:
                self._state_before = None  # The state that this pass began in is not at hand.
            if reader.front() != mark.opening:
                self._resumed_with = reader.front()
        self._laps = mark.origin.laps + 1
        return reader

    def _begin(self, cut: Cut, origin: Origin, unwanted: int, wind: bool = True) -> Reader:
        """A reader at the start of a pass, over a dataset that is as `origin` says."""
        if not self._carries:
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
        reader = self._open(cut)
        if not (used and reader.stateful) or reader.fill(unwanted).error:
            return reader
        # Some datasets never go back to their start, and some start every pass where the last
        # state that they loaded says.
        if reader.front() in (Print(), resumed_with):
            self._laps -= 1
            self._load_fresh()
            reader = self._open(cut)
            if self._fresh is None and reader.fill(unwanted).front() == resumed_with:
                raise StateError(
                    f"{self._kind.name} begins epoch {cut.epoch} where its loaded state says, "
                    "which would lose the samples before that place. Have __iter__ forget a "
                    "loaded state once it has used it, or make state_dict() work before the "
                    "first __iter__, so that the loader can put the dataset back to its start."
                )
        return reader

    def _lead_in(self, cut: Cut, origin: Origin) -> Print | None:
        if self._holds != Origin():
            self._load_fresh()
        if origin.lead is None:
            return None
        reader = self._new(_epoch_before(cut)).start(origin.lead)
        first = reader.fill(MAX_COUNT).front()
        drain(reader, self._pulse)
        return first if first != origin.opening else None

    def _wind(self, cut: Cut, origin: Origin) -> None:
        """Repeat the earlier passes of a dataset that may count them, or have its own generator."""
        first = self._laps == 0
        while self._laps < origin.laps:
            reader = self._open(_epoch_before(cut))
            if reader.fill(MAX_COUNT).front() == origin.opening and first and origin.laps > 1:
                # Its first pass is like a later one. But it may go on from where this look ended.
                reader = self._open(_epoch_before(cut))
                if reader.fill(MAX_COUNT).front() != origin.opening and origin.drained:
                    drain(reader, self._pulse)
                return
            first = False
            if origin.drained:
                drain(reader, self._pulse)

    def _open(self, cut: Cut) -> Reader:
        reader = self._new(cut)
        self._laps += 1
        return reader.start()

    def _new(self, cut: Cut) -> Reader:
        self._close()
        self._reader = reader = Reader(self._kind, self.options, cut, self._number, self._packer())
        if self._kind.carries:
            self._state_before = _state_of(reader)
            self._memory = memory_of(self.options.dataset)
            if self._holds == Origin() and self._fresh is None:
                self._fresh = self._state_before
        self._holds = None
        return reader

    def _close(self) -> None:
        if self._reader is not None:
            self._reader.close()
            self._reader = None

    def _load_fresh(self) -> None:
        self._close()
        if self._fresh is not None:
            self.options.dataset.load_state_dict(pickle.loads(self._fresh))


def _epoch_before(cut: Cut) -> Cut:
    return cut._replace(epoch=max(cut.epoch - 1, 0))


def _state_of(reader: Reader) -> bytes | None:
    if not reader.stateful:
        return None
    try:
        return pickle.dumps(reader.view.state_dict())
    except Exception:  # It may need a running iterator. Snapshots report any lasting trouble.
        return None
