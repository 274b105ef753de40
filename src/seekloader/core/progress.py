"""The cursor and the epoch rules: where each pass over the data starts.

A pass that is left early gives no notice of why. Its place is therefore kept, for a checkpoint to
save, and only the next pass decides whether it was a peek or the end of its epoch.
"""

from enum import Enum, auto
from typing import NamedTuple

from seekloader.core.dealing import Layout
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


class Progress:
    """The one moving part of a run's data order."""

    def __init__(self, epoch: int = 0) -> None:
        self.place = Place(epoch)
        """Where the running pass goes on. Use `visible` from outside a pass."""
        self.version = 0
        """Grows whenever batches that were planned ahead stop being the right ones."""
        self.passes = 0
        """The number of the latest pass. Earlier ones may not go on."""
        self._guard = _Guard.NONE
        self._open = False  # The latest pass's iterator is still alive.
        self._midway = False  # The last thing to happen was a hand-over in mid-epoch.
        self._first = True
        self._announced = False
        self._peek: _Peek | None = None
        self._pending: tuple[int, int] | None = None  # (epoch, step) of a set_epoch in a live pass
        self._layout: Layout | None = None  # known to be on record

    @property
    def visible(self) -> Place:
        """The place to save."""
        if self._pending is not None:
            epoch, step = self._pending
            # While batches still come, or the running epoch was named, the pass is not over.
            if not self._open or (step == self.place.step and epoch != self.place.epoch):
                return self._next_start().place
        return self.place

    @property
    def reported(self) -> Place:
        """The place to show: `visible`, unless a finished peek happened to end an epoch."""
        if not self._open and self.peeking and not self._midway:
            return self.settled
        return self.visible

    @property
    def settled(self) -> Place:
        """`visible` without a peek, which one rank alone may have taken."""
        return self._next_start().place if self.peeking else self.visible

    @property
    def upcoming(self) -> Place:
        """Where a pass that began now would start."""
        return self._next_start().place

    @property
    def empty(self) -> bool:
        """Whether the next pass is the empty rest of a finished epoch."""
        return self._guard is _Guard.EMPTY

    @property
    def peeking(self) -> bool:
        """Whether the latest pass will count as a peek if it goes no further."""
        return self._peek is not None and self.place.step <= self._peek.last_step

    def begin(self, peek_steps: int = 1) -> bool:
        """Start a pass, and say whether it may have batches."""
        self._settle(self._next_start())
        self.passes += 1
        if self.empty:
            self._guard = _Guard.SOUGHT
            return False
        if self._first:
            start = _Start(self.place, self._guard)
            self._peek = _Peek(start, self.place.step + peek_steps, self._announced)
        self._open, self._first = True, False
        return True

    def hand_over(self, stop: int, last: bool, layout: Layout, steps: int = 1) -> None:
        """The loop has received the samples up to position `stop`."""
        if layout is not self._layout:
            self.place, self._layout = self.place.dealt_in(layout), layout
        epoch, _, step, history = self.place
        if last:
            epoch, stop = epoch + 1, 0
        self.place = Place(epoch, stop, step + steps, history)
        self._midway, self._guard = not last, _Guard.NONE

    def roll_over(self) -> None:
        """The pass found no step left in its epoch."""
        self._move(self.place.moved(self.place.epoch + 1), _Guard.NONE)

    def interrupt(self) -> None:
        """An error stopped the pass. A new one goes on from here, so that nothing is lost."""
        self._midway, self._peek, self._guard = False, None, self._kept_guard()

    def close(self, finished: bool) -> None:
        """The latest pass's iterator has run out, or has been dropped."""
        self._open = False
        if finished:
            self._peek = None

    def set_epoch(self, epoch: int) -> None:
        start = self._next_start(epoch)  # raises before anything changes
        self._announced = True
        if self._open and self._midway:
            # The pass may be abandoned or still running. In torch, set_epoch does not end one.
            self._pending = (epoch, self.place.step)
        else:
            self._settle(start)

    def origin(self) -> Place:
        """The place that `seek` moves from."""
        return self.visible if self._open else self.settled

    def seek(self, epoch: int, position: int) -> None:
        self._settle(_Start(self.origin().moved(epoch, position), self._kept_guard()))

    def restore(self, place: Place) -> None:
        self._settle(_Start(place, _Guard.RESTORED))
        self.version += 1
        self._first, self._announced = True, False

    def forget_history(self) -> None:
        """The order has changed, so earlier steps can no longer be looked up."""
        self.version += 1
        self._move(self.place._replace(history=()), self._guard)

    def _kept_guard(self) -> _Guard:
        restored = self._guard in (_Guard.RESTORED, _Guard.EMPTY)
        return _Guard.RESTORED if restored else _Guard.SOUGHT

    def _next_start(self, epoch: int | None = None) -> _Start:
        if epoch is None and self._pending is not None:
            epoch = self._pending[0]
        if self._peek is not None and self.peeking:
            before = self._peek.before
            # Frameworks name each epoch and never exhaust an iterator: their one batch was real.
            trained = self._peek.announced or not self._midway
            if epoch is None:
                return before
            if not (trained and epoch == before.place.epoch + 1):
                return _at_epoch(before, epoch)
        if epoch is not None:
            return _at_epoch(_Start(self.place, self._guard), epoch)
        if self._midway:
            return _Start(self.place.moved(self.place.epoch + 1))
        return _Start(self.place, self._guard)

    def _settle(self, start: _Start) -> None:
        self._move(*start)
        self._peek = self._pending = None

    def _move(self, place: Place, guard: _Guard) -> None:
        if place[:3] != self.place[:3]:
            self.version += 1
        self.place, self._guard, self._midway, self._layout = place, guard, False, None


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
