"""Where a stream's readers stand.

A reader reads in *chunks*: the rows that make one batch on each rank that shares its stream, at the
batch size that the epoch began with. If that size is changed, see `recutting`.
"""

import pickle
from typing import Any, NamedTuple

from seekloader.sources.fingerprints import Fingerprint


class DatasetState(NamedTuple):
    """The dataset's and its iterator's own states, after `at` chunks of a pass."""

    at: int
    copied: bytes | dict[Any, Any]
    """Both, pickled, which is the quickest deep copy. Or the dataset's alone, if it is flat."""

    @property
    def pickled(self) -> bytes:
        return self.copied if isinstance(self.copied, bytes) else pickle.dumps((self.copied, None))


class Stop(NamedTuple):
    """Where a pass was left early."""

    chunks: int
    extra: int = 0
    """Rows beyond those chunks, if the pass had been resized."""
    size: int = 0
    """The rows of each chunk, if later passes have another number."""


class LeftPasses(NamedTuple):
    """Passes in a row that were all left at the same place."""

    first: int
    passes: int
    stop: Stop


class Carryover(NamedTuple):
    """What earlier passes have left in a dataset object that outlives them."""

    saved: DatasetState | None = None
    """From just before the end of the pass that last changed the dataset's own state.

    Loading it and reading on to the end does whatever the dataset does between passes. A state
    from after the end would be taken for one to go on from.
    """
    passes: int = 0
    """How many were begun."""
    drained: bool = False
    """Whether any of them ran to its end, which shows that the stream has one."""
    remembers: bool = False
    """Whether any of them changed the attributes of a dataset that has no state to show it."""
    opening: Fingerprint = Fingerprint()
    """The first few rows of the pass before."""
    stop: Stop | None = None
    """Where the pass of `saved` was left, if that was early. It is then not to be read on."""
    left: tuple[LeftPasses, ...] = ()
    """The passes over a dataset with no state that were left early."""

    def left_at(self, number: int) -> Stop | None:
        """Where that pass was left, if it was."""
        return next((run.stop for run in self.left if 0 <= number - run.first < run.passes), None)

    def leaving(self, stop: Stop) -> "Carryover":
        """With this pass among those that were left."""
        runs, run = self.left, LeftPasses(self.passes, 1, stop)
        if runs and (last := runs[-1]).first + last.passes == self.passes and last.stop == stop:
            runs, run = runs[:-1], last._replace(passes=last.passes + 1)
        return self._replace(left=(*runs, run))

    def sized(self, size: int) -> "Carryover":
        """The passes so far had chunks of `size`, and later ones will not."""

        def fixed(stop: Stop) -> Stop:
            return stop._replace(size=stop.size or size)

        left = tuple(run._replace(stop=fixed(run.stop)) for run in self.left)
        return self._replace(stop=self.stop and fixed(self.stop), left=left)

    def without_state(self) -> "Carryover":
        """The same, to be brought about by replay alone."""
        remembers = self.remembers or self.saved is not None
        return self._replace(saved=None, stop=None, remembers=remembers)


class SkippedError(NamedTuple):
    """An error that the loop has moved on from."""

    after: int
    """So many chunks came before it."""
    collating: bool
    """Whether the rows had been read."""


class RowCursor(NamedTuple):
    """Where a reader stands among its rows, once its batches are no longer its chunks."""

    used: int
    """The rows that are behind it."""
    rows: int
    """Those of them that were handed over."""
    batches: int
    failed: int = 0
    """Batches that could not be collated, and that the loop has moved on from."""
    size: int = 0
    """A number of rows to a step at which the reader is known to have another batch, or 0."""


class FullPrint(NamedTuple):
    """One chunk's fingerprint of three rows, in a pass that has gone over to thin ones."""

    number: int
    fingerprint: Fingerprint


class ReaderState(NamedTuple):
    """One reader's place in a pass, with the fingerprints that a resume is held against."""

    carryover: Carryover = Carryover()
    chunks: int = 0
    opening: Fingerprint = Fingerprint()
    """The first few rows."""
    past: Fingerprint = Fingerprint()
    """All the chunks so far."""
    ahead: tuple[Fingerprint, ...] = ()
    """The next few chunks."""
    saved: DatasetState | None = None
    next_carryover: Carryover | None = None
    """None until the reader has ended."""
    sampled: bool = False
    """Whether its fingerprints cover only a bounded part of each row."""
    unseeded: bool = False
    """Whether this pass was begun without seeding the generators of transforms."""
    errors: tuple[SkippedError, ...] = ()
    cursor: RowCursor | None = None
    """None while each batch is a chunk. Otherwise `chunks` counts those that are used up."""
    full_print: FullPrint | None = None
    """None unless the fingerprints of later chunks are thin."""

    @property
    def row_cursor(self) -> RowCursor:
        return self.cursor or RowCursor(self.past.rows, self.past.rows, self.chunks)

    @property
    def batches(self) -> int:
        return self.chunks if self.cursor is None else self.cursor.batches

    @property
    def turns(self) -> int:
        """A batch that has failed takes a turn too."""
        return self.batches + len(self.errors) + (self.cursor.failed if self.cursor else 0)

    @property
    def has_ended(self) -> bool:
        return self.next_carryover is not None

    @property
    def has_identifiers(self) -> bool:
        """Whether integers and text vary from chunk to chunk, and so say which rows these are."""
        later = self.ahead if self.full_print is None else (self.full_print.fingerprint,)
        alike = [found for found in later if found.rows == later[0].rows]
        if alike and self.opening.rows == alike[0].rows:
            alike.append(self.opening)
        return len({found.discrete for found in alike}) > 1

    def in_next_pass(self, stays: bool) -> "ReaderState":
        """If the dataset `stays` where a pass has left it, the next begins there, as in torch."""
        carryover = self.carryover
        if self.has_ended or not self.batches:
            return ReaderState(self.next_carryover or carryover)
        stop = Stop(self.chunks, self.row_cursor.used - self.past.rows)
        if stays and self.saved is not None:
            carryover = carryover._replace(saved=self.saved, stop=stop)
        elif stays:
            carryover = carryover.leaving(stop)
        return ReaderState(carryover._replace(passes=carryover.passes + 1, opening=self.opening))

    def moved_on(self, error: SkippedError | RowCursor) -> "ReaderState":
        """After an error that a `BatchReport` has told of."""
        if isinstance(error, RowCursor):
            return self._replace(cursor=error)
        return self._replace(errors=(*self.errors, error))

    def without_states(self) -> "ReaderState":
        """The same place, to be found by replay alone."""
        following = self.next_carryover and self.next_carryover.without_state()
        return self._replace(
            carryover=self.carryover.without_state(), saved=None, next_carryover=following
        )


class StreamShape(NamedTuple):
    """All that the meaning of the readers' states depends on."""

    readers: int
    rows: int
    """The rows of a chunk."""
    streams: int
    """How many different streams the ranks read. 1 if the loader deals the rows of one."""
    splitter: str
    """Who made those streams, if there are several."""

    @property
    def stride(self) -> int:
        """The positions in one full step."""
        return self.rows * self.streams


class SizeChange(NamedTuple):
    """From this position and step of an epoch on, a step takes `rows` from a reader."""

    position: int
    step: int
    rows: int


class StreamState(NamedTuple):
    """How far the readers have got in an epoch. The cursor may stand further on."""

    epoch: int
    shape: StreamShape
    readers: tuple[ReaderState, ...]
    changes: tuple[SizeChange, ...] = ()
    """In a resized epoch, from the last that the readers have reached. None is after the cursor."""
    in_workers: bool | None = None
    """Whether the epoch was begun in workers, if that is known. A stream can tell."""
    seed_epoch: int | None = None
    """The epoch that those workers' seeds are of, if that is known: 0 for persistent ones."""

    @classmethod
    def blank(cls, epoch: int, shape: StreamShape) -> "StreamState":
        return cls(epoch, shape, (ReaderState(),) * shape.readers)

    @property
    def position(self) -> int:
        if self.shape.streams == 1:
            rows = 0
            for each in self.readers:  # It runs for every batch, and `sum` takes twice as long.
                rows += (each.cursor or each.past).rows
            return rows
        # Other ranks' short batches are not known here, and all ranks must count alike.
        steps = sum([reader.batches for reader in self.readers])
        since = next((c for c in reversed(self.changes) if c.step <= steps), self._start)
        return since.position + (steps - since.step) * since.rows * self.shape.streams

    @property
    def _start(self) -> SizeChange:
        return SizeChange(0, 0, self.shape.rows)

    @property
    def reached(self) -> SizeChange | None:
        """The change that holds for the readers' next batch, if there is one."""
        position = self.position
        return next((c for c in reversed(self.changes) if c.position <= position), None)

    @property
    def step_shape(self) -> StreamShape:
        """The shape, with the rows that a step takes at the cursor."""
        return self.shape._replace(rows=self.changes[-1].rows) if self.changes else self.shape

    def step_at(self, position: int) -> int:
        """How many full steps lead to the cursor."""
        since = self.changes[-1] if self.changes else self._start
        return since.step + (position - since.position) // (since.rows * self.shape.streams)

    def resized(self, position: int, rows: int) -> "StreamState":
        """With steps of `rows` from the cursor on."""
        if not position:
            carryovers = (reader.carryover.sized(self.shape.rows) for reader in self.readers)
            readers = tuple(map(ReaderState, carryovers))
            return self._replace(shape=self.shape._replace(rows=rows), readers=readers, changes=())
        earlier = tuple(change for change in self.changes if change.position < position)
        if rows == self.shape.rows and not (earlier or any(r.cursor for r in self.readers)):
            return self._replace(changes=())  # The change is taken back before it has had a say.
        return self._replace(changes=(*earlier, SizeChange(position, self.step_at(position), rows)))

    def without_old_changes(self) -> "StreamState":
        if (reached := self.reached) is None:
            return self
        return self._replace(changes=self.changes[self.changes.index(reached) :])

    @property
    def inherits(self) -> bool:
        """Whether this epoch depends on a state that earlier ones left in the dataset."""
        return any(reader.carryover.saved is not None for reader in self.readers)

    @property
    def has_saved(self) -> bool:
        """Whether the dataset or its iterator has given a state of its own in this pass."""
        return any(reader.saved is not None for reader in self.readers)

    def rewound(self) -> "StreamState":
        """The start of this pass."""
        readers = tuple(ReaderState(each.carryover) for each in self.readers)
        return self._replace(readers=readers, changes=())

    def unchecked(self) -> "StreamState":
        """The same place, for readers that are to count their way there and compare nothing."""
        cursors = (each.row_cursor._replace(size=0) for each in self.readers)
        pairs = zip(self.readers, cursors, strict=True)
        readers = (ReaderState(each.carryover, cursor=c if c.used else None) for each, c in pairs)
        changes = self.changes
        if self.position and self.reached is None:  # Rows that are counted have to be recut.
            steps = sum(each.batches for each in self.readers)
            changes = (SizeChange(self.position, steps, self.shape.rows), *changes)
        return self._replace(readers=tuple(readers), changes=changes)

    def followed_by(self, epoch: int, stays: bool = False) -> "StreamState":
        """The start of the next pass. See `ReaderState.in_next_pass`."""
        readers = tuple(reader.in_next_pass(stays) for reader in self.readers)
        return StreamState(epoch, self.shape, readers)
