"""The cursor and the epoch rules: where each pass over the data starts.

A pass that is left early gives no notice of why. Its place is therefore kept, for a checkpoint to
save, and only the next pass decides whether it was a peek or the end of its epoch.
"""

from enum import Enum, auto
from typing import NamedTuple

from seekloader.core.course import Backlog
from seekloader.core.dealing import Layout, Step
from seekloader.core.edits import Exclusion
from seekloader.core.errors import StateError
from seekloader.core.history import Place


class _Guard(Enum):
    """How a place that no batch has come from yet is protected against `set_epoch`."""

    NONE = auto()
    SOUGHT = auto()  # Naming its epoch keeps the position.
    RESTORED = auto()  # Also, an earlier epoch is empty or refused.
    EMPTY = auto()  # Restored, and the next pass is the empty rest of the epoch before.


class _Start(NamedTuple):
    place: Place
    guard: _Guard = _Guard.NONE


class _Peek(NamedTuple):
    before: _Start
    last_step: int
    announced: bool  # set_epoch came before the pass


class Progress(NamedTuple):
    """How far a run has come. It is a value: each event returns a new one, for the `Ledger`."""

    cursor: Place
    """Where the running pass goes on. From outside a pass, ask `place`."""
    guard: _Guard = _Guard.NONE
    midway: bool = False
    """The last thing to happen was a hand-over in mid-epoch."""
    version: int = 0
    """Grows whenever batches that were planned ahead stop being the right ones."""
    passes: int = 0
    """The number of the latest pass. Earlier ones may not go on."""
    open: bool = False
    """The latest pass's iterator is still alive."""
    first: bool = True
    announced: bool = False
    peek: _Peek | None = None
    pending: tuple[int, int] | None = None
    """The epoch that `set_epoch` named in mid-pass, and the step at which it did."""
    last_named: int | None = None

    @property
    def place(self) -> Place:
        """Where the run stands: what a state saves."""
        # While batches still come, or the running epoch was named, the pass may not be over.
        if self.pending is not None:
            epoch, step = self.pending
            if step == self.cursor.step and epoch != self.cursor.epoch:
                return self._next_start().place
        return self.cursor

    @property
    def without_peek(self) -> Place:
        """`place`, less a peek, which one rank alone may have taken."""
        return self.upcoming if self.peeking else self.place

    @property
    def upcoming(self) -> Place:
        """Where a pass that began now would start."""
        return self._next_start().place

    @property
    def shown(self) -> Place:
        """For `range(loader.epoch, ...)`: a finished peek must not be seen to end an epoch."""
        return self.place if self.midway else self.origin

    @property
    def origin(self) -> Place:
        """The place that `seek` and `skip` move from."""
        return self.place if self.open else self.without_peek

    @property
    def empty(self) -> bool:
        """Whether the next pass is the empty rest of a finished epoch."""
        return self.guard is _Guard.EMPTY

    @property
    def is_sought(self) -> bool:
        """Whether `seek` or `skip` has led into an epoch, and no batch has come from there yet."""
        return self.guard is _Guard.SOUGHT and self.cursor.position > 0

    @property
    def peeking(self) -> bool:
        """Whether the latest pass will count as a peek if it goes no further."""
        return self.peek is not None and self.cursor.step <= self.peek.last_step

    @property
    def overtaken(self) -> int | None:
        """The epoch that the loop last named, if whole passes that it did not name have followed.

        Those may have been evaluations. A resumed loop that names the next epoch must get it whole.
        """
        place, named = self.place, self.last_named
        between = not (self.open or place.position)
        return named if between and named is not None and named < place.epoch - 1 else None

    def begun(self, peek_steps: int = 1) -> "Progress":
        """A pass starts. It is `open` if it may have batches."""
        now = self._settled(self._next_start())._replace(passes=self.passes + 1)
        if now.empty:
            return now._replace(guard=_Guard.SOUGHT, open=False)
        start = _Start(now.cursor, now.guard)
        peek = _Peek(start, now.cursor.step + peek_steps, now.announced) if now.first else None
        return now._replace(peek=peek, open=True, first=False)

    def handed(self, step: Step, layout: Layout, count: int = 1) -> "Progress":
        """The loop receives `step`, which may stand for `count` steps in a row."""
        place = self.cursor.dealt_in(layout).after(step, count)
        return Progress(place, _Guard.NONE, not step.last, *self[3:])

    def rolled_over(self) -> "Progress":
        """The pass finds no step left in its epoch."""
        return self._moved(self.cursor.moved(self.cursor.epoch + 1), _Guard.NONE)

    def interrupted(self) -> "Progress":
        """An error stops the pass. A new one goes on from here, so that nothing is lost."""
        return self.replanned()._replace(midway=False, peek=None, guard=self._kept_guard())

    def closed(self, finished: bool) -> "Progress":
        """The latest pass's iterator has run out, or has been dropped."""
        return self._replace(open=False, peek=None if finished else self.peek)

    def named(self, epoch: int) -> "Progress":
        """`set_epoch` is called."""
        now, (place, guard) = self._replace(announced=True, last_named=epoch), self._next_start()
        if guard is _Guard.RESTORED and self.last_named == epoch - 1 < place.epoch - 1:
            return now._settled(_Start(place.moved(epoch)))  # See `overtaken`.
        start = self._next_start(epoch)
        if self.open and self.midway:
            # The pass may be abandoned or still running. In torch, set_epoch does not end one.
            return now._replace(pending=(epoch, self.cursor.step))
        return now._settled(start)

    def sought(self, epoch: int, position: int, backlog: Backlog | None = None) -> "Progress":
        place = self.origin.moved(epoch, position, backlog)
        return self._settled(_Start(place, self._kept_guard()))._replace(last_named=None)

    def excluding(self, rows: Exclusion) -> "Progress":
        """The rows are left out from the next batch on, even if that undoes a peek."""
        peek = self.peek if self.peeking else None
        if peek is not None:
            peek = peek._replace(before=peek.before._replace(place=peek.before.place.edited(rows)))
        return self.replanned()._replace(cursor=self.cursor.edited(rows), peek=peek)

    def restored(self, place: Place) -> "Progress":
        now = self._settled(_Start(place, _Guard.RESTORED))
        return now.replanned()._replace(first=True, announced=False, last_named=None)

    def replanned(self) -> "Progress":
        """What was planned ahead no longer holds, though the cursor may not have moved."""
        return self._replace(version=self.version + 1)

    def without_history(self) -> "Progress":
        """The order has changed, so earlier steps can no longer be looked up."""
        return self._moved(self.cursor.forgetting(), self.guard).replanned()

    def _kept_guard(self) -> _Guard:
        restored = self.guard in (_Guard.RESTORED, _Guard.EMPTY)
        return _Guard.RESTORED if restored else _Guard.SOUGHT

    def _next_start(self, epoch: int | None = None) -> _Start:
        if epoch is None and self.pending is not None:
            epoch = self.pending[0]
        if self.peek is not None and self.peeking:
            before = self.peek.before
            # Frameworks name each epoch and never exhaust an iterator: their one batch was real.
            trained = self.peek.announced or not self.midway
            if epoch is None:
                return before
            if not (trained and epoch == before.place.epoch + 1):
                return _at_epoch(before, epoch)
        if epoch is not None:
            return _at_epoch(_Start(self.cursor, self.guard), epoch)
        if self.midway:
            return _Start(self.cursor.moved(self.cursor.epoch + 1))
        return _Start(self.cursor, self.guard)

    def _settled(self, start: _Start) -> "Progress":
        return self._moved(*start)._replace(peek=None, pending=None)

    def _moved(self, place: Place, guard: _Guard) -> "Progress":
        version = self.version + (
            (place.step, place.ahead) != (self.cursor.step, self.cursor.ahead)
        )
        return self._replace(cursor=place, guard=guard, midway=False, version=version)


def _at_epoch(start: _Start, epoch: int) -> _Start:
    place, guard = start
    if guard is _Guard.EMPTY:
        guard = _Guard.RESTORED
    if epoch == place.epoch and guard is not _Guard.NONE:
        return _Start(place, guard)
    if epoch < place.epoch and guard is _Guard.RESTORED:
        if epoch == place.epoch - 1 and place.position == 0:
            return _Start(place, _Guard.EMPTY)
        raise StateError(
            f"set_epoch({epoch}) would throw away the restored place, which is epoch "
            f"{place.epoch}, position {place.position}. Start the loop there, with `for epoch in "
            f"range(loader.epoch, epochs)`, or call loader.seek({epoch}) to go back on purpose."
        )
    return _Start(place.moved(epoch))
