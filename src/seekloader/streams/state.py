"""Where a stream's readers stand, and that as JSON values."""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from seekloader.errors import MAX_COUNT, damaged
from seekloader.objects.plain import from_plain, to_plain
from seekloader.sources.fingerprints import Fingerprint


class DatasetState(NamedTuple):
    """The dataset's and its iterator's own states, after `at` batches of a pass."""

    at: int
    states: bytes
    """Pickled, which is the quickest deep copy. A saved state holds them as plain values."""


class Carryover(NamedTuple):
    """What earlier passes have left in a dataset object that outlives them."""

    lead: DatasetState | None = None
    """From just before the end of the pass that last changed the dataset's own state.

    Loading it and reading on to the end does whatever the dataset does between passes. A state
    from after the end would be taken for one to go on from.
    """
    laps: int = 0
    """How many passes were begun."""
    drained: bool = False
    """Whether any of them ran to its end, which shows that the stream has one."""
    remembers: bool = False
    """Whether any of them changed the attributes of a dataset that has no state to show it."""
    opening: Fingerprint = Fingerprint()
    """The first few rows of the pass before."""
    stop: int = 0
    """If the pass of `lead` was left early, after how many batches. It is not to be read on."""
    left: tuple[tuple[int, ...], ...] = ()
    """Passes over a dataset with no state that were left early, as (first, count, batches)."""

    def left_after(self, lap: int) -> int:
        """After how many batches that pass was left, or 0."""
        return next((n for first, count, n in self.left if first <= lap < first + count), 0)

    def leaving(self, batches: int) -> "Carryover":
        """With this pass among those that were left."""
        runs, run = self.left, (self.laps, 1, batches)
        if runs and (sum(runs[-1][:2]), runs[-1][2]) == (self.laps, batches):
            runs, run = runs[:-1], (runs[-1][0], runs[-1][1] + 1, batches)
        return self._replace(left=(*runs, run))


class SkippedError(NamedTuple):
    """An error that the loop has moved on from."""

    after: int
    """So many batches came before it."""
    collating: bool
    """Whether the rows had been read."""


class ReaderState(NamedTuple):
    origin: Carryover = Carryover()
    batches: int = 0
    opening: Fingerprint = Fingerprint()
    """The first few rows."""
    past: Fingerprint = Fingerprint()
    """All the batches so far."""
    ahead: tuple[Fingerprint, ...] = ()
    """The next few batches."""
    own: DatasetState | None = None
    sequel: Carryover | None = None
    """Once the reader has ended, the origin of its next pass."""
    sampled: bool = False
    """Whether its fingerprints cover only a bounded part of each row."""
    unseeded: bool = False
    """Whether this pass was begun without seeding the generators of transforms."""
    failures: tuple[SkippedError, ...] = ()

    @property
    def telling(self) -> bool:
        """Whether integers and text vary from batch to batch, and so say which rows these are."""
        alike = [found for found in self.ahead if found.rows == self.ahead[0].rows]
        if alike and self.opening.rows == alike[0].rows:
            alike.append(self.opening)
        return len({found.discrete for found in alike}) > 1

    def next_origin(self, stays: bool) -> Carryover:
        """If the dataset `stays` where a pass has left it, the next begins there, as in torch."""
        origin = self.origin
        if self.sequel is not None or not self.batches:
            return self.sequel or origin
        if stays and self.own is not None:
            origin = origin._replace(lead=self.own, stop=self.batches)
        elif stays:
            origin = origin.leaving(self.batches)
        return origin._replace(laps=origin.laps + 1, opening=self.opening)


class StreamShape(NamedTuple):
    """All that the meaning of a reader's marks depends on."""

    readers: int
    rows: int
    """Rows that a reader reads for one step."""
    streams: int
    """How many different streams the ranks read. 1 if the loader deals the rows of one."""
    splitter: str
    """Who made those streams, if there are several."""


class StreamState(NamedTuple):
    """How far the readers have got in an epoch. The cursor may stand further on."""

    epoch: int
    shape: StreamShape
    marks: tuple[ReaderState, ...]

    @classmethod
    def blank(cls, epoch: int, shape: StreamShape) -> "StreamState":
        return cls(epoch, shape, (ReaderState(),) * shape.readers)

    def position(self) -> int:
        return position_of(self.marks, self.shape)

    def rewound(self) -> "StreamState":
        return self._replace(marks=tuple(ReaderState(mark.origin) for mark in self.marks))

    def followed_by(self, epoch: int, stays: bool = False) -> "StreamState":
        """The start of the next pass. See `ReaderState.next_origin`."""
        return StreamState(
            epoch, self.shape, tuple(ReaderState(m.next_origin(stays)) for m in self.marks)
        )

    @property
    def inherits(self) -> bool:
        """Whether this epoch depends on what earlier ones left in the dataset."""
        return any(mark.origin.lead is not None for mark in self.marks)


def position_of(marks: Sequence[ReaderState], shape: StreamShape) -> int:
    if shape.streams == 1:
        return marks[0].past.rows if len(marks) == 1 else sum([mark.past.rows for mark in marks])
    # Other ranks' short batches are not known here, and all ranks must count alike.
    return sum([mark.batches for mark in marks]) * shape.rows * shape.streams


def save_mark(mark: ReaderState) -> dict[str, Any]:
    """Raises TypeError if the dataset's own state has no plain form."""
    return {
        **mark._asdict(),
        "origin": _save_origin(mark.origin),
        "own": _save_snapshot(mark.own),
        "sequel": mark.sequel and _save_origin(mark.sequel),
    }


def without_states(mark: ReaderState) -> ReaderState:
    """The same place, to be found by replay alone."""

    def bare(origin: Carryover) -> Carryover:
        remembers = origin.remembers or origin.lead is not None
        return origin._replace(lead=None, stop=0, remembers=remembers)

    return mark._replace(
        origin=bare(mark.origin), own=None, sequel=mark.sequel and bare(mark.sequel)
    )


def read_mark(saved: Any) -> ReaderState:
    try:
        mark = ReaderState(
            _read_origin(saved["origin"]),
            _count(saved["batches"]),
            _read_fingerprint(saved["opening"]),
            _read_fingerprint(saved["past"]),
            tuple(map(_read_fingerprint, saved["ahead"])),
            _read_snapshot(saved["own"]),
            None if saved["sequel"] is None else _read_origin(saved["sequel"]),
            bool(saved["sampled"]),
            bool(saved["unseeded"]),
            tuple(SkippedError(_count(after), bool(kind)) for after, kind in saved["failures"]),
        )
        if mark.own is not None and mark.own.at > mark.batches:
            raise ValueError
        if mark.past.rows < mark.batches:
            raise ValueError
    except (KeyError, TypeError, ValueError) as error:
        raise damaged("its record of the stream cannot be read") from error
    return mark


def _save_origin(origin: Carryover) -> list[Any]:
    return [_save_snapshot(origin.lead), *origin[1:]]


def _read_origin(saved: Any) -> Carryover:
    lead, laps, drained, remembers, opening, stop, left = saved
    if stop and lead is None:
        raise ValueError
    return Carryover(
        _read_snapshot(lead),
        _count(laps),
        bool(drained),
        bool(remembers),
        _read_fingerprint(opening),
        _count(stop),
        tuple((_count(first), _count(count), _count(n)) for first, count, n in left),
    )


def _save_snapshot(snapshot: DatasetState | None) -> Any:
    return snapshot and [snapshot.at, *map(to_plain, pickle.loads(snapshot.states))]


def _read_snapshot(saved: Any) -> DatasetState | None:
    if saved is None:
        return None
    at, dataset, iterator = saved
    return DatasetState(_count(at), pickle.dumps((from_plain(dataset), from_plain(iterator))))


def _read_fingerprint(saved: Any) -> Fingerprint:
    rows, discrete, floats = map(_count, saved)
    return Fingerprint(rows, discrete, floats)


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= MAX_COUNT:
        raise TypeError
    return value
