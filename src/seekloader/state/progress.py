"""The cursor and the epoch rules: where each pass over the data starts.

A pass that is left early gives no notice of why. Its place is therefore kept, for a checkpoint to
save, and only the next pass decides whether it was a peek or the end of its epoch.
"""

import sys
from enum import Enum, auto
from typing import NamedTuple

from seekloader.errors import StateError
from seekloader.orders.backlog import Backlog
from seekloader.orders.dealing import Layout, Step
from seekloader.orders.edits import Exclusion
from seekloader.state.history import Place


class _Guard(Enum):
    """How a place that no batch has come from yet is protected against `set_epoch`."""

    NONE = auto()
    SOUGHT = auto()  # Naming its epoch keeps the position.
    RESTORED = auto()  # Also, an earlier epoch is empty or refused.
    EMPTY = auto()  # Restored, and the next pass is the empty rest of the epoch before.


_UNGUARDED = _Guard.NONE  # To look a member up takes a while, and every batch needs this one.


class _Start(NamedTuple):
    place: Place
    guard: _Guard = _Guard.NONE


class _Peek(NamedTuple):
    before: _Start
    last_step: int
    announced: bool  # set_epoch came before the pass
    counts: bool  # It follows a peek, as when `next(iter(loader))` gives each step's batch.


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
    announced: bool = False
    peek: _Peek | None = None
    pending: tuple[int, int] | None = None
    """The epoch that `set_epoch` named in mid-pass, and the step at which it did."""
    last_named: int | None = None
    start: Place | None = None
    """Where the latest restore, jump or `loader.epochs` loop has left the run."""
    looping: int | None = None
    """The epoch that `loader.epochs` has yielded. Every pass in the loop's body is that epoch."""
    earlier: int = 0
    """The passes in that body before the cursor's."""
    owed: int = 0
    """How many of those a resumed body has yet to make again. They move nothing."""
    handling: int = 0
    """The id of the error, if any, in whose handler the whole loop runs."""
    jumped: bool = False
    """Whether the body has moved the cursor by hand."""
    if_finished: "Progress | None" = None
    """The loop as it goes on if a pass that got other ranks at its last step runs out."""

    @property
    def place(self) -> Place:
        """Where the run stands: what a state saves."""
        if not self.open and (self.peeking or self._has_ended_epoch):
            return self._after_pass().place
        # While batches still come, or the running epoch was named, the pass may not be over.
        if self.pending is not None:
            epoch, step = self.pending
            if step == self.cursor.step and epoch != self.cursor.epoch:
                return self._after_pass().place
        return self.cursor

    @property
    def _has_ended_epoch(self) -> bool:
        """Under `loader.epochs`, a `break` ends the epoch. An error being handled does not."""
        return self.looping is not None and id(sys.exception()) == self.handling

    @property
    def has_failed(self) -> bool:
        """Whether the body of `loader.epochs` is handling an error."""
        return self.looping is not None and not self._has_ended_epoch

    @property
    def place_without_peek(self) -> Place:
        """`place`, less a peek, which one rank alone may have taken."""
        return self._after_pass().place if self.peeking else self.place

    @property
    def place_of_next_pass(self) -> Place:
        """Where a pass that began now would start."""
        return self._next_start().place

    @property
    def place_of_next_batch(self) -> Place:
        """Where the next batch comes from."""
        return self.place if self.open or self.looping is not None else self.place_of_next_pass

    @property
    def place_to_move_from(self) -> Place:
        """The place that `seek` and `skip` move from."""
        return self.place if self.open or self.peeking else self._stopped

    @property
    def _stopped(self) -> Place:
        return self._replace(looping=None).place

    @property
    def empty(self) -> bool:
        """Whether the next pass is the empty rest of a finished epoch."""
        return self.guard is _Guard.EMPTY

    @property
    def is_restored(self) -> bool:
        """Whether a state has been loaded, and no batch but a peek has come since."""
        return self._after_pass().guard in (_Guard.RESTORED, _Guard.EMPTY)

    @property
    def is_sought(self) -> bool:
        """Whether `seek` or `skip` has led into an epoch, and no batch has come from there yet."""
        return self.guard is _Guard.SOUGHT and self.cursor.position > 0

    @property
    def peeking(self) -> bool:
        """Whether the latest pass will count as a peek if it goes no further."""
        return self._is_short and self.peek is not None and not self.peek.counts

    @property
    def is_cut_short(self) -> bool:
        """Whether the latest pass has not run out, and was neither a peek nor ended by `break`."""
        return self.open or not (self.peek is None or self.peeking or self._has_ended_epoch)

    @property
    def _is_short(self) -> bool:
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
        before, start = self._after_pass(), self._next_start()
        now = self._settled(start)._replace(passes=self.passes + 1, owed=0, if_finished=None)
        if now.empty:
            return now._replace(guard=_Guard.SOUGHT, open=False)
        counts = self._is_short and self.looping is None
        peek = _Peek(before, now.cursor.step + peek_steps, now.announced, counts)
        again = start.place.epoch != before.place.epoch and not self.peeking
        return now._replace(peek=peek, open=True, earlier=self.earlier + again)

    def trained(self) -> "Progress":
        """The latest batch is known to have been no peek."""
        return self._replace(peek=self.peek and self.peek._replace(counts=True))

    def continued(self) -> "Progress":
        """The latest pass goes on from one that has had batches, so it is no peek."""
        return self._replace(peek=self.peek and self.peek._replace(last_step=-1))

    def handed(self, step: Step, layout: Layout, count: int = 1) -> "Progress":
        """The loop receives `step`, which may stand for `count` steps in a row."""
        place = self.cursor.dealt_in(layout).after(step, count)
        # Every batch comes this way, and a named tuple's own constructor takes twice as long.
        return tuple.__new__(Progress, (place, _UNGUARDED, not step.last, *self[3:]))

    def rolled_over(self) -> "Progress":
        """The pass finds no step left in its epoch."""
        return self._moved(self.cursor.moved(self.cursor.epoch + 1), _Guard.NONE)

    def interrupted(self) -> "Progress":
        """An error stops the pass. A new one goes on from here, so that nothing is lost."""
        return self.replanned()._replace(midway=False, peek=None, guard=self._kept_guard())

    def closed(self, finished: bool) -> "Progress":
        """The latest pass's iterator has run out, or has been dropped."""
        now = self._in_loop_of(self.if_finished) if finished and self.if_finished else self
        return now._replace(open=False, peek=None if finished else self.peek)

    def named(self, epoch: int) -> "Progress":
        """`set_epoch` is called."""
        if self.looping is not None:
            if epoch != self.looping:
                raise ValueError(
                    f"set_epoch({epoch}) was called in epoch {self.looping} of loader.epochs(), "
                    "which names each epoch itself. Leave the call out, or jump with loader.seek()."
                )
            return self
        now, (place, guard) = self._replace(announced=True, last_named=epoch), self._next_start()
        if guard is _Guard.RESTORED and self.last_named == epoch - 1 < place.epoch - 1:
            return now._settled(_Start(place.moved(epoch)))  # See `overtaken`.
        start = self._next_start(epoch)
        if self.open and self.midway:
            # The pass may be abandoned or still running. In torch, set_epoch does not end one.
            return now._replace(pending=(epoch, self.cursor.step))
        return now._settled(start)

    def sought(self, epoch: int, position: int, backlog: Backlog | None = None) -> "Progress":
        place = self.place_to_move_from.moved(epoch, position, backlog)
        return self._jumped(_Start(place, self._kept_guard()))

    def excluding(self, rows: Exclusion) -> "Progress":
        """The rows are left out from the next batch on, even if that undoes a peek."""
        peek = self.peek if self.peeking else None
        if peek is not None:
            peek = peek._replace(before=peek.before._replace(place=peek.before.place.edited(rows)))
        return self.replanned()._replace(cursor=self.cursor.edited(rows), peek=peek)

    def restored(self, place: Place) -> "Progress":
        now = self._jumped(_Start(place, _Guard.RESTORED))
        return now.replanned()._replace(announced=False, earlier=0, owed=0)

    def regrouped(self, before: "Progress") -> "Progress":
        """The place has been restored on other ranks, under a loop that stood at `before`.

        Inside a pass, or after one that was cut short, the loop is to come back to that place, as
        after a resume. Between two epochs it goes on as if nothing had happened.
        """
        now = self._replace(announced=before.announced, last_named=before.last_named)
        place = self.cursor
        if place.position or (place.step, place.ahead) != (before.place.step, before.place.ahead):
            is_same_pass = before.looping in (None, place.epoch)
            return now._replace(earlier=before.earlier, owed=before.owed) if is_same_pass else now
        if before.open:
            return now._replace(if_finished=before._replace(peek=None))
        if before.is_cut_short or (before.has_failed and before.looping == place.epoch):
            return now._replace(if_finished=before.if_finished)
        return now._in_loop_of(before)._replace(if_finished=before.if_finished)

    def _in_loop_of(self, other: "Progress") -> "Progress":
        return self._replace(
            guard=other._after_pass().guard,
            start=other.start,
            looping=other.looping,
            earlier=other.earlier,
            owed=other.owed,
            jumped=other.jumped,
            if_finished=None,
        )

    def resuming(self, named: int | None, passes: int) -> "Progress":
        """With what a state that has just been restored says of the loop."""
        return self._replace(last_named=named, earlier=passes, owed=passes)

    def in_loop(self, epoch: int) -> "Progress":
        """`loader.epochs` has named `epoch`, and yields it."""
        resumed = self.start is not None and self.place.point == self.start.point
        earlier, owed = (self.earlier, self.owed) if resumed else (0, 0)
        now = self._replace(looping=epoch, earlier=earlier, owed=owed, jumped=False)
        return now._replace(handling=id(sys.exception()))

    @property
    def repeats_pass(self) -> bool:
        """Whether the next pass is one that the saved run had made before the one it was in."""
        return self.looping is not None and self.owed > 0

    def repeated(self) -> "Progress":
        return self._replace(owed=max(self.owed - 1, 0))

    def next_in_loop(self) -> int:
        """The epoch to yield once the loop's body is through."""
        assert self.looping is not None
        waits = self.guard is not _Guard.NONE or (
            self.peeking and self.place_without_peek == self.start
        )
        if waits and self.jumped:
            return self.looping
        if waits and self.owed < self.earlier:
            raise StateError(
                f"The state was saved in pass {self.earlier + 1} of epoch {self.looping}, and the "
                "resumed loop has left that epoch before it came to that pass, so the rest of it "
                "would be lost. Make the same passes as the saved run, or look at the data with "
                "loader.preview()."
            )
        return self.looping + 1

    def out_of_loop(self) -> "Progress":
        return self._replace(looping=None, if_finished=None)

    def after_loop(self) -> "Progress":
        """`loader.epochs` has run out or has been left. The next such loop goes on from here."""
        now = self.out_of_loop()
        # After a last epoch, further passes are no part of the run: see `overtaken`.
        ended = now.last_named == now.place.epoch > 0 and not now.place.position
        return now._replace(
            start=now.place, last_named=now.place.epoch - 1 if ended else now.last_named
        )

    def copied(self) -> "Progress":
        """For a copy of the loader, which no loop is running."""
        if self.looping is None:
            return self
        start = _Start(self.place, _Guard.SOUGHT if self.place.position else _Guard.NONE)
        return self.out_of_loop()._settled(start)._replace(start=start.place, open=False)

    @property
    def first_in_loop(self) -> int | None:
        """The epoch for `loader.epochs` to begin with, if saved passes have overtaken it."""
        named = self.overtaken if self.is_restored else None
        return None if named is None else named + 1

    def back_at(self, earlier: "Progress") -> "Progress":
        """As it was before epochs were named in which nothing happened."""
        cursor = earlier.cursor if earlier.cursor.edits is self.cursor.edits else self.cursor
        return earlier._replace(cursor=cursor, version=self.version + 1)

    def renumbered(self, start: Place) -> "Progress":
        """The cursor has been taken back to `start`. The steps since were no part of the run."""
        cursor = self.cursor._replace(step=start.step, history=start.history).recorded()
        return self.replanned()._replace(cursor=cursor, start=cursor)

    def replanned(self) -> "Progress":
        """What was planned ahead no longer holds, though the cursor may not have moved."""
        return self._replace(version=self.version + 1)

    def without_history(self) -> "Progress":
        """The order has changed, so earlier steps can no longer be looked up."""
        return self._moved(self.cursor.forgetting(), self.guard).replanned()

    def _kept_guard(self) -> _Guard:
        restored = self.guard in (_Guard.RESTORED, _Guard.EMPTY)
        return _Guard.RESTORED if restored else _Guard.SOUGHT

    def _jumped(self, start: _Start) -> "Progress":
        looping = None if self.looping is None else start.place.epoch
        now = self._settled(start)._replace(if_finished=None)
        return now._replace(last_named=None, start=start.place, looping=looping, jumped=True)

    def _next_start(self, epoch: int | None = None) -> _Start:
        start = self._after_pass(epoch)
        if self.looping is not None and start.place.epoch > self.looping:
            return _Start(start.place.moved(self.looping))
        return start

    def _after_pass(self, epoch: int | None = None) -> _Start:
        """Where the run stands if the latest pass goes no further."""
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
            f"loader.epochs(n)`, or call loader.seek({epoch}) to go back on purpose."
        )
    return _Start(place.moved(epoch))
