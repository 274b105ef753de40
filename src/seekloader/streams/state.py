"""Where a stream's readers stand.

A reader reads in *chunks*: the rows that make one batch on each rank that shares its stream.
"""

from typing import NamedTuple

from seekloader.sources.fingerprints import Fingerprint


class DatasetState(NamedTuple):
    """The dataset's and its iterator's own states, after `at` chunks of a pass."""

    at: int
    pickled: bytes
    """Pickling is the quickest deep copy. A saved state holds them as plain values."""


class LeftPasses(NamedTuple):
    """Passes in a row that were each left after as many chunks."""

    first: int
    passes: int
    chunks: int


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
    stop: int = 0
    """If the pass of `saved` was left early, after how many chunks. It is not to be read on."""
    left: tuple[LeftPasses, ...] = ()
    """The passes over a dataset with no state that were left early."""

    def left_after(self, number: int) -> int:
        """After how many chunks that pass was left, or 0."""
        return next((run.chunks for run in self.left if 0 <= number - run.first < run.passes), 0)

    def leaving(self, chunks: int) -> "Carryover":
        """With this pass among those that were left."""
        runs, run = self.left, LeftPasses(self.passes, 1, chunks)
        if runs and (last := runs[-1]).first + last.passes == self.passes and last.chunks == chunks:
            runs, run = runs[:-1], last._replace(passes=last.passes + 1)
        return self._replace(left=(*runs, run))

    def without_state(self) -> "Carryover":
        """The same, to be brought about by replay alone."""
        return self._replace(saved=None, stop=0, remembers=self.remembers or self.saved is not None)


class SkippedError(NamedTuple):
    """An error that the loop has moved on from."""

    after: int
    """So many chunks came before it."""
    collating: bool
    """Whether the rows had been read."""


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

    @property
    def has_ended(self) -> bool:
        return self.next_carryover is not None

    @property
    def has_identifiers(self) -> bool:
        """Whether integers and text vary from chunk to chunk, and so say which rows these are."""
        alike = [found for found in self.ahead if found.rows == self.ahead[0].rows]
        if alike and self.opening.rows == alike[0].rows:
            alike.append(self.opening)
        return len({found.discrete for found in alike}) > 1

    def in_next_pass(self, stays: bool) -> "ReaderState":
        """If the dataset `stays` where a pass has left it, the next begins there, as in torch."""
        carryover = self.carryover
        if self.has_ended or not self.chunks:
            return ReaderState(self.next_carryover or carryover)
        if stays and self.saved is not None:
            carryover = carryover._replace(saved=self.saved, stop=self.chunks)
        elif stays:
            carryover = carryover.leaving(self.chunks)
        return ReaderState(carryover._replace(passes=carryover.passes + 1, opening=self.opening))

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


class StreamState(NamedTuple):
    """How far the readers have got in an epoch. The cursor may stand further on."""

    epoch: int
    shape: StreamShape
    readers: tuple[ReaderState, ...]

    @classmethod
    def blank(cls, epoch: int, shape: StreamShape) -> "StreamState":
        return cls(epoch, shape, (ReaderState(),) * shape.readers)

    @property
    def position(self) -> int:
        if self.shape.streams == 1:
            return sum([reader.past.rows for reader in self.readers])
        # Other ranks' short batches are not known here, and all ranks must count alike.
        return sum([reader.chunks for reader in self.readers]) * self.shape.stride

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
        return self._replace(readers=tuple(ReaderState(each.carryover) for each in self.readers))

    def followed_by(self, epoch: int, stays: bool = False) -> "StreamState":
        """The start of the next pass. See `ReaderState.in_next_pass`."""
        readers = tuple(reader.in_next_pass(stays) for reader in self.readers)
        return StreamState(epoch, self.shape, readers)
