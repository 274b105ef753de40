"""The ledger: all of a run that moves, as one value that only the ledger replaces."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from seekloader.errors import Notices, whole_number
from seekloader.orders.backlog import Backlog
from seekloader.orders.dealing import Layout, Step
from seekloader.orders.edits import Exclusion
from seekloader.state.commits import Commits
from seekloader.state.history import Place, Record
from seekloader.state.progress import Progress

_SAME: Any = object()


class BatchInfo(NamedTuple):
    """All that is known of one batch."""

    epoch: int
    step: int
    """Batches handed over before this one, in the whole run."""
    indices: Sequence[Any]
    padding: int
    """How many at the end of the batch are repeats."""
    positions: Sequence[int]
    """Where each sample stands in the epoch, for `gather` to put the ranks' values in order."""
    span: Step
    """The positions of all ranks together. The cursor moves to its end."""
    layout: Layout
    ends_pass: bool
    """Whether it is this rank's last batch of the epoch."""


class BeforePeek(NamedTuple):
    """The readers as they stood at the start of a pass that may turn out to be a peek."""

    step: int
    readers: Any


class Entry(NamedTuple):
    """A run between two batches. Nothing in it is ever changed, so any thread may read it."""

    progress: Progress
    readers: Any = None
    """The states of the dataset's readers, in the source's own form. None if they have none."""
    latest: BatchInfo | None = None
    before_peek: BeforePeek | None = None

    def readers_at(self, place: Place) -> Any:
        """The readers for a run that stands at `place`. This is where a peek is undone."""
        before = self.before_peek
        return before.readers if before is not None and place.step <= before.step else self.readers


class Ledger:
    """Holds the current `Entry`. Read `entry` once to get parts that belong together.

    Each method is one event of a run. `Progress` has the rules for where it leaves the cursor.
    """

    _move: tuple[Entry, Sequence[Any], Entry]
    """The entry before an offer, the offer's holder, and the entry once that is empty."""

    def __init__(self, epoch: int = 0) -> None:
        self.notices = Notices()
        self._commits: Commits | None = None
        self._check_saver: Callable[[], None] | None = None
        self._put(Entry(Progress(Place(epoch))))

    def __getstate__(self) -> dict[str, Any]:
        entry = (now := self.entry)._replace(progress=now.progress.copied())
        return {**self.__dict__, "_move": (entry, (), entry)}

    def configure(self, auto_commit: bool, check_saver: Callable[[], None] | None) -> None:
        """`check_saver` raises if the calling thread cannot know what has been trained on."""
        self._commits = None if auto_commit else Commits(self.notices)
        self._check_saver = check_saver

    # Reading.

    @property
    def entry(self) -> Entry:
        before, holder, after = self._move
        return before if holder else after

    @property
    def progress(self) -> Progress:
        before, holder, after = self._move
        return before.progress if holder else after.progress

    @property
    def commits(self) -> Commits | None:
        """The steps that are open, if handing one over does not commit it."""
        return self._commits

    @property
    def untaken(self) -> bool:
        """Whether a batch is on offer: between two calls of `next`, one that was interrupted."""
        return bool(self._move[1])

    def before_saving(self) -> None:
        if self._check_saver is not None and self._commits is None and self.entry.latest:
            self._check_saver()

    # A pass.

    def begin(self, peek_steps: int = 1) -> None:
        """A pass starts. If it is dropped within `peek_steps`, it was a peek."""
        entry = self.entry
        progress = entry.progress.begun(peek_steps)
        self._put(Entry(progress, entry.readers_at(progress.cursor), entry.latest))

    def start_readers(self, readers: Any, before: Any = _SAME) -> None:
        """Steps are planned from `readers`. A peek goes back to them, or to `before`."""
        progress, latest = self.progress, self.entry.latest
        peek = BeforePeek(progress.cursor.step, readers if before is _SAME else before)
        self._put(Entry(progress, readers, latest, peek if progress.peeking else None))

    def note(self, readers: Any) -> None:
        """The readers have changed between two batches."""
        self._put(self.entry._replace(readers=readers))

    def offer(self, holder: list[Any], batch: BatchInfo, readers: Any = None) -> list[Any]:
        """The batch counts from the moment that it is taken off `holder`, a list of that one item.

        The iterator does that with `list.pop`, from C, as its very last act. So no signal handler
        and no other thread can find a batch counted that has not reached the loop.
        """
        entry = self.entry
        progress, peek = entry.progress.handed(batch.span, batch.layout), entry.before_peek
        if peek is not None and not progress.peeking:
            peek = None
        self._move = (entry, holder, tuple.__new__(Entry, (progress, readers, batch, peek)))
        return holder

    def advance(self, step: Step, layout: Layout, count: int = 1, readers: Any = _SAME) -> None:
        """Count `step`, which may stand for `count` in a row, without a batch from this rank."""
        self._update(self.progress.handed(step, layout, count), readers)

    def roll_over(self, readers: Any = _SAME) -> None:
        """The pass finds no step left in its epoch."""
        entry = self.entry
        readers = entry.readers if readers is _SAME else readers
        self._put(Entry(entry.progress.rolled_over(), readers, entry.latest))

    def interrupt(self) -> None:
        """An error stops the pass. A new one goes on from here, so that nothing is lost."""
        self._update(self.progress.interrupted())

    def end(self, finished: bool) -> None:
        """The latest pass's iterator has run out, or has been dropped."""
        self._update(self.progress.closed(finished))

    def count_as_trained(self) -> None:
        """The latest batch was no peek, even if its pass goes no further."""
        self._update(self.progress.trained())

    def count_as_continued(self) -> None:
        """The pass that has just begun is the rest of one that has had batches."""
        self._update(self.progress.continued())

    def count_committed_peek(self) -> None:
        """A batch that has been committed was no peek."""
        if self._commits is None or not (progress := self.progress).peeking:
            return
        if self._commits.log.newest >= progress.place_without_peek.step:
            self.count_as_trained()

    def show(self, batch: BatchInfo | None) -> None:
        """Have `last_batch` and `gather` refer to `batch`. The cursor stays."""
        self._put(self.entry._replace(latest=batch))

    # Moves between batches.

    def name_epoch(self, epoch: int) -> None:
        self._update(self.progress.named(whole_number("epoch", epoch)))

    def jump(
        self, epoch: int, position: int, backlog: Backlog | None = None, readers: Any = _SAME
    ) -> None:
        """Move the cursor, and with it the readers that belong to the place it leaves."""
        entry = self.entry
        progress = entry.progress.sought(epoch, position, backlog)
        if readers is _SAME:
            readers = entry.readers_at(entry.progress.place_to_move_from)
        else:
            progress = progress.replanned()
        self._put(Entry(progress, readers, entry.latest))

    def exclude(self, rows: Exclusion) -> None:
        self._update(self.progress.excluding(rows))

    def replan(self, history: tuple[Record, ...] | None = None) -> None:
        """Other batches come next than were planned. `history` is what still holds of the past."""
        progress = self.progress
        if history is not None:
            progress = progress._replace(cursor=progress.cursor._replace(history=history))
        self._update(progress.replanned())

    def forget_history(self) -> None:
        """The order has changed, so earlier steps can no longer be looked up."""
        self._update(self.progress.without_history())

    def restore(self, place: Place, readers: Any = None) -> None:
        """Go on from a saved place. The steps that were open are no longer this run's."""
        self._put(Entry(self.progress.restored(place), readers))
        if self._commits is not None:
            self._commits.restart(place)

    def regroup(self, before: Entry) -> None:
        """What has just been restored is the state of `before`, on other ranks."""
        self._update(self.progress.regrouped(before.progress))
        self.show(before.latest and before.latest._replace(ends_pass=False))

    # The loop of `loader.epochs`.

    def restore_loop(self, named: int | None, passes: int) -> None:
        """Take what a state that has just been restored says of the loop."""
        self._update(self.progress.resuming(named, passes))

    def enter_body(self, epoch: int) -> None:
        self._update(self.progress.in_loop(epoch))

    def leave_body(self) -> None:
        self._update(self.progress.out_of_loop())

    def repeat_pass(self) -> None:
        """A resumed body has made one of the passes again that came before the saved one."""
        self._update(self.progress.repeated())

    def end_loop(self, before: Progress) -> None:
        """The loop that began at `before` has run out or has been left."""
        now = self.progress
        if (now.passes, now.start) == (before.passes, before.start):  # Epochs were only listed.
            now = now.back_at(before)
        self._update(now.after_loop())

    def renumber(self, start: Place) -> None:
        """The cursor has been taken back to `start`. The steps since were no part of the run."""
        self._update(self.progress.renumbered(start))
        if self._commits is not None:
            self._commits.restart(self.progress.cursor)

    def _update(self, progress: Progress, readers: Any = _SAME) -> None:
        entry = self.entry
        readers = entry.readers if readers is _SAME else readers
        self._put(Entry(progress, readers, entry.latest, entry.before_peek))

    def _put(self, entry: Entry) -> None:
        self._move = (entry, (), entry)
