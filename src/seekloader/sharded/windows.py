"""Reading one lane's shards from an anchor on, a window at a time."""

import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from seekloader.errors import MAX_COUNT, StateError
from seekloader.orders.keys import derive_key
from seekloader.seeding.rng import PrivateStreams, Seeder
from seekloader.sharded.faults import CrashTrace, Fault
from seekloader.sharded.parts import PASSING, PartRows
from seekloader.sharded.shards import ShardList, file_size, is_sequence, name_of, row_of
from seekloader.sharded.slots import ShardOrder, ShardVisit
from seekloader.sharded.spill import HELD, HeldPart, Spills
from seekloader.sources.fingerprints import (
    Fingerprint,
    fingerprint,
    long_fingerprint,
    unmasked_fingerprint,
)
from seekloader.workers.failures import explain, over_budget

_SLOW = 0.1  # seconds for a window
_BLOCK = 1024  # places of a sequence whose rows are looked up at once
_CHECKED = 4096  # rows of a list that a resume compares
_PLAIN_SEQUENCES = (list, tuple, range, np.ndarray, np.memmap, Tensor)


class Anchor(NamedTuple):
    """A place from which a lane can be read on: the start of a shard.

    Any anchor before a sample leads to it, so an old one only costs time.
    """

    first: int
    """The lane's samples before the shard."""
    slot: int
    seen: int = 0
    """How many of its samples in the shard had been read. Reading them again must give the same."""
    fingerprint: int = 0
    size: int = -1
    """The bytes of the shard's file, if it is one."""
    broken: int = 0
    """If the rest was passed over for an error: 1, plus the rows of other lanes before that."""


class Extent(NamedTuple):
    """How far a lane has been read."""

    slot: int
    """MAX_COUNT once it has ended."""
    first: int
    """The lane's samples before the shard in that slot."""
    known: int

    def fits(self, other: "Extent") -> bool:
        """Whether both can be of one sequence of samples."""
        behind, ahead = sorted((self, other))
        if behind.slot == ahead.slot:
            return behind.first == ahead.first
        return behind.known <= ahead.first


class _Anchors(NamedTuple):
    within: Anchor
    after: Anchor
    """Once the whole window has been taken."""


class Window:
    """Samples of one shard that are shuffled together, and their rows, in that order."""

    runs_code = False
    """Whether to get a sample calls the user's code."""
    held: HeldPart | None = None
    """It takes the place of a list or an array."""

    def __init__(
        self, visit: ShardVisit, rows: Any, samples: Any, indices: range, anchors: _Anchors
    ) -> None:
        self.visit, self._rows, self._samples, self._anchors = visit, rows, samples, anchors
        self.indices = indices
        """Its place in the lane."""
        self._released = 0

    def row(self, index: int) -> int:
        """The place in the shard of the lane's sample `index`."""
        row: int = self._rows[index - self.indices.start]
        return row

    def sample(self, index: int) -> Any:
        return self._samples[index - self.indices.start]

    def anchor(self, taken: int) -> Anchor:
        return self._anchors.after if taken == self.indices.stop else self._anchors.within

    def release(self, floor: int) -> None:
        """Let the samples before `floor` go."""
        if (more := floor - self.indices.start - self._released) > 0:
            self._samples[self._released : self._released + more] = [None] * more
            self._released += more


class _SequenceWindow(Window):
    """All of a lane's part of a sequence. `rows` are its places in the sequence's shuffle."""

    _block: tuple[int, list[int]] = (-1, [])

    def __init__(
        self, shard: "_OpenShard", rows: range, indices: range, anchors: _Anchors, window: int
    ) -> None:
        super().__init__(shard.visit, rows, samples := shard.samples, indices, anchors)
        self._size, self.runs_code = len(samples), type(samples) not in _PLAIN_SEQUENCES
        if type(samples) in HELD:
            self._samples, self.held = None, HeldPart(samples, shard.visit, rows, window)

    def row(self, index: int) -> int:
        number, place = divmod(index - self.indices.start, _BLOCK)
        if self._block[0] != number:
            places = self._rows[number * _BLOCK :][:_BLOCK]
            self._block = number, self.visit.rows(places, self._size)
        return self._block[1][place]

    def sample(self, index: int) -> Any:
        if self.held is None:
            return row_of(self._samples, self.row(index))
        if (array := self.held.array) is not None:
            return row_of(array, self.row(index))
        return self.held[index - self.indices.start]

    def release(self, floor: int) -> None:
        if floor >= self.indices.stop:
            self._samples = self.held = None
        elif self.held is not None:
            self.held.release(floor - self.indices.start)

    def has_changed(self) -> bool:
        """Whether it is an array that no longer holds what it did."""
        if (held := self.held) is None or (samples := held.array) is None:
            return False
        return _digest(samples) != self._anchors.within.fingerprint


class WindowRead(NamedTuple):
    """What reading one window has found."""

    window: Window
    extent: Extent
    fault: Fault | None
    """The error with which its shard broke off."""
    is_slow: bool
    draws: bool
    """Whether it is the lane's first, and `read` has drawn from a global generator."""
    digest: int | None
    """Of the start of a shard that other lanes read too, and must find the same in."""


class _Refilled(ValueError):
    """A fault of `read` itself, which `max_errors` does not let pass."""


class _OpenShard:
    def __init__(self, shard: Any, visit: ShardVisit, expected: Anchor) -> None:
        self.shard, self.visit, self.expected = shard, visit, expected
        self.size = file_size(shard)
        self.streams: PrivateStreams | None = None
        self.samples: Any = None  # what `read` gave
        self.rows: Iterator[Any] | None = None  # over those, unless they are a sequence
        self.part: PartRows | None = None  # if other lanes have some of them
        self.start = 0  # the row at which the next window begins
        self.waiting: list[Any] = []  # this lane's rows from there on
        self.first = Fingerprint()  # of the first of those, as it came
        self.seen = Fingerprint()  # of this lane's rows before it
        self.unmasked = Fingerprint()  # likewise, as an earlier release may have saved it
        self.seconds = 0.0  # spent on the window that is being read

    @property
    def count(self) -> int:
        """The rows that have been read, those of other lanes included."""
        return self.start + len(self.waiting) if self.part is None else self.part.count

    def span(self, window: int) -> int:
        """The rows to read for a window."""
        return window if self.visit.part is None else self.visit.part.span(window)

    def due(self, window: int) -> int:
        """How many of those are this lane's, unless the shard ends first."""
        part, start = self.visit.part, self.start
        return window if part is None else len(part.among(start, start + part.span(window)))


class LaneSource(NamedTuple):
    """One source, as its lanes read it."""

    shards: ShardList
    order: ShardOrder
    window: int
    transforms: tuple[Callable[[Any], Any], ...]
    """The stream's and the loader's."""
    has_sequences: bool
    max_errors: int
    trace: CrashTrace | None
    latest: list[weakref.ref[_SequenceWindow]]
    """The sequence that any of them has opened last, once there is one."""
    spills: Spills

    def name(self, visit: ShardVisit) -> str:
        return name_of(self.shards.shards[visit.shard])

    def fault(self, what: str, error: Exception, where: str) -> Fault:
        """Raises `error` unless `max_errors` may let it pass."""
        error = explain(error, where)
        if not self.max_errors or isinstance(error, MemoryError):
            raise error
        return Fault(what, error)


class WindowReader:
    """It shares nothing with those who take the samples, so that it may run in another thread."""

    def __init__(self, source: LaneSource, anchor: Anchor) -> None:
        self._source, self._known = source, anchor.first
        self._open = self._open_shard(anchor)
        self._empty: set[int] = set()  # the shards since the last row
        self._broken: set[int] = set()

    @property
    def shard_name(self) -> str | None:
        """That of the shard which is being read."""
        return None if self._open is None else self._source.name(self._open.visit)

    @property
    def extent(self) -> Extent:
        if self._open is None:
            return Extent(MAX_COUNT, self._known, self._known)
        return Extent(self._open.expected.slot, self._open.expected.first, self._known)

    def read(self, go_on: Callable[[], object], seeded: bool = True) -> WindowRead | None:
        """The next window. None if `go_on`, which is called after each sample, returns False.

        The global generators are `seeded` for the shard, which a thread must not do.
        """
        shard, fault, started = self._open, None, time.monotonic()
        digest: int | None
        assert shard is not None
        if shard.expected.seen and min(shard.size, shard.expected.size) >= 0:
            self._check(shard, shard.size == shard.expected.size)
        try:
            with self._streams(shard) if seeded else nullcontext():
                if not self._fill(shard, go_on):
                    return None
        except _Refilled:
            raise
        except Exception as error:
            fault = self._pass_over(shard, error)
        finally:
            shard.seconds += time.monotonic() - started
        draws = not self._known and shard.streams is not None and shard.streams.used
        is_slow, shard.seconds = shard.seconds > _SLOW, 0.0
        broken = bool(fault or shard.expected.broken)
        is_shared = shard.visit.part and shard.visit.in_first_lap and not (shard.start or broken)
        if shard.rows is None and fault is None:
            window, digest = self._whole(shard)
        else:
            window = self._next_window(shard, broken)
            digest = None if shard.part is None else shard.part.digest
        self._known = window.indices.stop
        if not shard.waiting:
            self._leave(shard, window.anchor(self._known))
        return WindowRead(window, self.extent, fault, is_slow, draws, digest if is_shared else None)

    def close(self) -> None:
        """A sequence is left open for its window."""
        if self._open is not None and hasattr(self._open.samples, "close") and self._open.rows:
            self._open.samples.close()

    def _open_shard(self, anchor: Anchor) -> _OpenShard | None:
        if (slot := self._source.order.next_slot(anchor.slot)) is None:
            return None
        visit = self._source.order.visit(slot)
        shard = self._source.shards.shards[visit.shard]
        return _OpenShard(shard, visit, anchor._replace(slot=slot))

    def _streams(self, shard: _OpenShard) -> AbstractContextManager[None]:
        shard.streams = shard.streams or PrivateStreams(Seeder(shard.visit.key, 0, "read"))
        return shard.streams

    def _fill(self, shard: _OpenShard, go_on: Callable[[], object]) -> bool:
        """One sample more than a window is read, to know whether the shard ends with it."""
        if shard.samples is None:
            self._start(shard)
        if shard.rows is None:
            return True
        waiting, size = shard.waiting, shard.due(self._source.window)
        for sample in shard.rows if len(waiting) <= size else ():
            if sample is not PASSING:
                if not waiting:
                    shard.first = _contents(sample)
                elif sample is waiting[0]:
                    self._check_unchanged(shard)
                waiting.append(sample)
                if len(waiting) > size:
                    break
            if go_on() is False:
                return False
        return True

    def _start(self, shard: _OpenShard) -> None:
        trace, expected = self._source.trace, shard.expected
        if trace is not None:
            trace.reading(shard.visit.shard, 0)
        samples = self._source.shards.open(shard.shard)
        if self._source.has_sequences and is_sequence(samples):
            len(samples)  # If it fails, it does so as a read.
            shard.samples = samples
            return
        rows = shard.samples = iter(samples)
        if trace is not None:
            rows = trace.rows(shard.visit.shard, rows)
        if expected.broken:
            rows = islice(rows, expected.seen + expected.broken - 1)
        if (visit := shard.visit).part is not None:
            shard.part = PartRows(rows, visit.part, self._source.window * visit.in_first_lap)
            rows = shard.part.own
        shard.rows = islice(rows, None)  # It stays ended, whatever the iterator does.

    def _next_window(self, shard: _OpenShard, broken: bool) -> Window:
        expected, size, before = shard.expected, self._source.window, shard.seen.rows
        if shard.waiting:
            self._check_unchanged(shard)
        stop = min(shard.start + shard.span(size), shard.count)
        rows = shard.visit.window(shard.start, stop - shard.start, size)
        own, last = sorted(rows), len(shard.waiting) == len(rows)
        samples, unseen = dict(zip(own, shard.waiting, strict=False)), expected.seen - before
        for number, sample in enumerate(samples.values(), 1):
            shard.seen = shard.seen.then(found := fingerprint([sample], whole=True))
            if number <= unseen:
                shard.unmasked = shard.unmasked.then(unmasked_fingerprint([sample], True) or found)
            if number == unseen:  # With more rows in its window, that would have another order.
                ends = number == len(own) or own[number] // size > own[number - 1] // size
                digests = (one.discrete ^ one.floats for one in (shard.seen, shard.unmasked))
                self._check(shard, ends and expected.fingerprint in digests)
        seen, digest = shard.seen.rows, shard.seen.discrete ^ shard.seen.floats
        self._check(shard, seen >= expected.seen or not last)
        indices = range(self._known, self._known + len(rows))
        cut = 1 + shard.count - seen if last and broken else 0
        within = Anchor(expected.first, expected.slot, seen, digest, shard.size, cut)
        anchors = _Anchors(within, self._after(shard, indices) if last else within)
        shard.start, shard.waiting = stop, shard.waiting[len(rows) :]
        if shard.waiting:
            shard.first = _contents(shard.waiting[0])
        return Window(shard.visit, rows, [samples[row] for row in rows], indices, anchors)

    def _whole(self, shard: _OpenShard) -> tuple[Window, int]:
        expected, samples, part = shard.expected, shard.samples, shard.visit.part
        shard.start, digest = (size := len(samples)), _digest(samples)
        earlier = self._source.latest[0]() if self._source.latest else None
        if earlier is not None and earlier.has_changed():
            raise _Refilled(
                f"The array that read returned for shard {self._source.name(earlier.visit)!r} has "
                f"changed by the time that {self._source.name(shard.visit)!r} is read. Several "
                "shards are open at once, so return a new array for each."
            )
        places = range(size) if part is None else part.within(size)
        if expected.seen:
            self._check(shard, (len(places), digest) == (expected.seen, expected.fingerprint))
        indices = range(self._known, self._known + len(places))
        within = Anchor(expected.first, expected.slot, len(places), digest, shard.size)
        anchors = _Anchors(within, self._after(shard, indices))
        window = _SequenceWindow(shard, places, indices, anchors, self._source.window)
        if type(samples) not in (list, tuple):
            self._source.latest[:] = [weakref.ref(window)]
        return window, digest

    def _after(self, shard: _OpenShard, last: range) -> Anchor:
        return Anchor(last.stop, shard.expected.slot + self._source.order.lanes)

    def _leave(self, shard: _OpenShard, after: Anchor) -> None:
        self.close()
        self._open = self._open_shard(after)
        self._empty = set() if shard.start else self._empty | {shard.visit.shard}
        is_endless = self._source.order.endless
        if is_endless and len(self._empty) == len(self._source.shards.shards):
            raise self._source.shards.all_empty()

    def _check_unchanged(self, shard: _OpenShard) -> None:
        """One object may come many times, but a window cannot hold one that is filled anew."""
        if _contents(first := shard.waiting[0]) != shard.first:
            raise _Refilled(
                f"read yields a {type(first).__name__} for shard {self._source.name(shard.visit)!r}"
                ", and changes it in between that and the next. Samples wait in a window, where "
                "all would become the last. Yield a new object or a copy each time, and do not "
                "reuse a list or an array inside it."
            )

    def _pass_over(self, shard: _OpenShard, error: Exception) -> Fault:
        source, name = self._source, self._source.name(shard.visit)
        where = f"while reading shard {name!r}, after {shard.count} samples"
        # Without these, nothing tells where the saved run stood.
        if shard.seen.rows + len(shard.waiting) < shard.expected.seen:
            raise explain(error, f"{where}; the saved run had read {shard.expected.seen}")
        fault = source.fault(f"the rest of shard {name!r}", error, where)
        self._broken.add(shard.visit.shard)
        if len(self._broken) > source.max_errors:
            raise over_budget(fault.error, source.max_errors)
        return fault._replace(shortens=True)

    def _check(self, shard: _OpenShard, same: bool) -> None:
        if not same:
            raise StateError(
                f"Shard {self._source.name(shard.visit)!r} does not give the samples that it gave "
                "before: it has changed since the state was saved, or read() has. Put it back, and "
                "keep whatever differs from call to call in transform. To go on all the same, "
                "which may repeat or lose samples of it, call "
                "loader.seek(loader.epoch, loader.position)."
            )


def _digest(samples: Any) -> int:
    """Only arrays and lists are looked into: to ask any other for a row may cost a read."""
    some = samples if type(samples) in _PLAIN_SEQUENCES else ()
    if isinstance(some, list | tuple):  # Of any other, it takes three rows.
        some = [some[:: len(some) // _CHECKED + 1]]
    found = long_fingerprint(some)
    return derive_key(len(samples), found.discrete, found.floats) % 2**32


def _contents(sample: Any) -> Fingerprint:
    """Without the objects that a sample refers to, such as the archive that is being read."""
    parts: Iterable[Any] = sample if isinstance(sample, tuple) else [sample]
    if isinstance(sample, Mapping):
        parts = sample.values()
    elif fields := getattr(sample, "__dict__", None):
        parts = [value for name, value in fields.items() if not name.startswith("_")]
    own = (part for part in parts if isinstance(part, Tensor) or not hasattr(part, "__dict__"))
    return fingerprint([dict(enumerate(own))], whole=True)
