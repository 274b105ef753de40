"""The ledger: all of a run that moves, as one value that is replaced in one step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from seekloader.errors import Notices
from seekloader.orders.dealing import Layout, Step
from seekloader.state.commits import Commits
from seekloader.state.history import Place
from seekloader.state.progress import Progress


class Handout(NamedTuple):
    """All that is known of one batch. The ledger keeps the latest."""

    epoch: int
    step: int
    indices: Sequence[Any]
    padding: int
    positions: Sequence[int]
    """Where each sample stands in the epoch, for `gather` to put the ranks' values in order."""
    span: Step
    """The positions of all ranks together. The cursor moves to its end."""
    layout: Layout
    ends_pass: bool
    """Whether it is this rank's last batch of the epoch."""


class Entry(NamedTuple):
    """A run between two batches. Nothing in it is ever changed, so any thread may read it."""

    progress: Progress
    readers: Any = None
    """The states of the dataset's readers, in the source's own form. None if they have none."""
    latest: Any = None
    """What the source says of the batch last handed over."""


class Ledger:
    """Holds the current `Entry`. Read `entry` once to get parts that belong together."""

    def __init__(self, epoch: int = 0) -> None:
        self.notices = Notices()
        self.commits: Commits | None = None
        """The steps that are open, if handing one over does not commit it."""
        self.check_saver: Callable[[], None] | None = None
        """Raises if the calling thread cannot know what has been trained on."""
        self.entry = Entry(Progress(Place(epoch)))

    def __getstate__(self) -> dict[str, Any]:
        entry = (now := self.entry)._replace(progress=now.progress.copied())
        return {**self.__dict__, "_move": (entry, (), entry)}

    def before_saving(self) -> None:
        if self.check_saver is not None and self.commits is None and self.entry.latest:
            self.check_saver()

    @property
    def entry(self) -> Entry:
        before, tray, after = self._move
        return before if tray else after

    @entry.setter
    def entry(self, entry: Entry) -> None:
        self._move: tuple[Entry, Sequence[Any], Entry] = (entry, (), entry)

    @property
    def progress(self) -> Progress:
        before, tray, after = self._move
        return before.progress if tray else after.progress

    @progress.setter
    def progress(self, progress: Progress) -> None:
        self.entry = self.entry._replace(progress=progress)

    def restore(self, place: Place, readers: Any = None) -> None:
        """Go on from a saved place. The steps that were open are no longer this run's."""
        self.entry = Entry(self.progress.restored(place), readers)
        if self.commits is not None:
            self.commits.restart(place.step)

    def count_committed_peek(self) -> None:
        """A batch that has been committed was no peek, though its pass went no further."""
        if self.commits is None or not (progress := self.progress).peeking:
            return
        if self.commits.book.newest >= progress.without_peek.step:
            self.progress = progress.trained()

    def offer(self, tray: list[Any], after: Entry) -> list[Any]:
        """Taking the batch off `tray` is what makes `after` the current entry.

        The iterator does that with `list.pop`, from C, as its very last act. So no signal handler
        and no other thread can find a batch counted that has not reached the loop.
        """
        self._move = (self.entry, tray, after)
        return tray

    @property
    def untaken(self) -> bool:
        """Whether a batch is on offer: between two calls of `next`, one that was interrupted."""
        return bool(self._move[1])
