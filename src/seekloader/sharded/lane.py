"""One lane of a sharded stream: its shards, read window by window."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from seekloader.errors import MAX_COUNT, StateError
from seekloader.orders.keys import derive_key
from seekloader.seeding.rng import PrivateStreams, Seeder
from seekloader.sharded.lanes import ShardOrder, ShardVisit
from seekloader.sharded.shards import ShardList, file_size, name_of
from seekloader.sources.fingerprints import Fingerprint, fingerprint
from seekloader.workers.failures import Portable, explain, over_budget

_SLOW = 0.1  # seconds for a window


class Anchor(NamedTuple):
    """A place from which a lane can be read on: the start of a shard.

    Any anchor before a sample leads to it, so an old one only costs time.
    """

    first: int
    """The lane's samples before the shard."""
    slot: int
    seen: int = 0
    """How many of the shard's samples had been read. Reading it again must give the same."""
    fingerprint: int = 0
    size: int = -1
    """The bytes of the shard's file, if it is one."""
    broken: int = 0
    """1 if the samples after those seen were passed over for an error."""


class Extent(NamedTuple):
    """How far a lane has been read."""

    slot: int
    first: int
    """The lane's samples before the shard in that slot."""
    known: int

    def fits(self, other: "Extent") -> bool:
        """Whether both can be of one sequence of samples."""
        behind, ahead = sorted((self, other))
        if behind.slot == ahead.slot:
            return behind.first == ahead.first
        return behind.known <= ahead.first


class Fault(NamedTuple):
    """An error that `max_errors` may let pass."""

    what: str
    """That which is passed over. One thing always has the same words."""
    error: Any
    shortens: bool = False
    """Whether the lane's later samples move up."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Fault, (self.what, Portable(self.error), self.shortens)


class _Refilled(ValueError):
    """A fault of `read` itself, which `max_errors` does not let pass."""


class _Window(NamedTuple):
    indices: range
    """Its place in the lane."""
    rows: list[int]
    """Each sample's place in the shard."""
    samples: list[Any]
    visit: ShardVisit
    anchor: Anchor
    after: Anchor
    """The anchor once the whole window has been taken."""


class _OpenShard:
    def __init__(self, shard: Any, visit: ShardVisit, expected: Anchor) -> None:
        self.shard, self.visit, self.expected = shard, visit, expected
        self.size = file_size(shard)
        self.streams = PrivateStreams(Seeder(visit.key, 0, "read"))
        self.samples: Iterator[Any] | None = None
        self.waiting: list[Any] = []
        self.seen = Fingerprint()
        self.first = Fingerprint()  # of the first that is waiting, as it came
        self.seconds = 0.0  # spent on the window that is being read


class Lane:
    """Holds the windows from the oldest sample that may yet be asked for to the latest read."""

    def __init__(
        self, source: ShardList, order: ShardOrder, anchor: Anchor, max_errors: int = 0
    ) -> None:
        self._source, self._order, self._max_errors = source, order, max_errors
        self.known = anchor.first
        """How many samples the lane is known to have."""
        self.floor = anchor.first
        """Samples before this one are no longer to be had."""
        self.ended = False
        self.slow_window = 0
        """The size of the latest window that was slow to read."""
        self.draws = False
        """Whether `read` has drawn from a global generator for the first window."""
        self.faults: list[tuple[int, Fault]] = []
        """The shards that broke, each with the index of its last window."""
        self._open = self._open_shard(anchor)
        self._windows: deque[_Window] = deque()
        self._transformed: dict[int, Any] = {}
        self._empty: set[int] = set()  # the shards since the last sample
        self._slow = False
        self._broken: set[int] = set()
        self._failure: Exception | None = None

    @property
    def shard_name(self) -> str | None:
        """That of the shard which is being read."""
        return None if self._open is None else self._name(self._open.visit)

    @property
    def extent(self) -> Extent:
        if self._open is None:
            return Extent(MAX_COUNT, self.known, self.known)
        return Extent(self._open.expected.slot, self._open.expected.first, self.known)

    def release(self, floor: int) -> None:
        """No sample before `floor` will be asked for."""
        self.floor = max(self.floor, floor)
        while self._windows and self._windows[0].indices.stop < self.floor:
            self._windows.popleft()
        if self._windows and self._windows[0].indices.stop == self.floor:
            self._windows[0].samples.clear()  # Its anchor may still be asked for.
        if self._transformed:
            self._transformed = {i: s for i, s in self._transformed.items() if i >= self.floor}

    def reach(self, count: int, go_on: Callable[[], object] = lambda: True) -> bool:
        """Read until the lane has `count` samples, and say whether it has.

        `go_on` is called after each sample, and may pause the reading by returning False. After an
        error, every call that needs more samples raises it again.
        """
        while self.known < count and self._open is not None:
            if self._failure is not None:
                raise self._failure
            try:
                if not self._read_window(self._open, go_on):
                    break
            except Exception as error:
                self._failure = error
                raise
        return self.known >= count

    def has_room(self, asked: int) -> bool:
        """Whether to read another window, once the samples before `asked` are on their way."""
        ahead = sum(window.indices.start >= asked for window in self._windows)
        room = ahead <= self._slow and self.known - asked <= self._source.window
        return room and self._open is not None and self._failure is None

    def take(self, index: int, seed: Callable[[int], None] | None) -> Any:
        """A sample that has been reached, transformed. With `max_errors`, perhaps a `Fault`."""
        window = next(w for w in self._windows if index < w.indices.stop)
        row = window.rows[index - window.indices.start]
        sample = window.samples[row % self._source.window]
        if self._source.transform is None:
            return sample
        # A change of weights asks for samples again, and a transform may have changed them.
        if index not in self._transformed:
            if seed is not None:
                seed(derive_key(window.visit.key, "sample", row))
            try:
                sample = self._source.transform(sample)
            except Exception as error:
                what = f"sample {row} of shard {self._name(window.visit)!r}"
                sample = self._fault(what, error, f"while transforming {what}")
            self._transformed[index] = sample
        return self._transformed[index]

    def anchor(self, taken: int) -> Anchor | None:
        """The anchor after `taken` samples, which have been reached. None if it is the old one."""
        for window in self._windows:
            if taken - 1 in window.indices:
                return window.after if taken == window.indices.stop else window.anchor
        return None

    def close(self) -> None:
        if self._open is not None and hasattr(self._open.samples, "close"):
            self._open.samples.close()  # type: ignore[union-attr]

    def _open_shard(self, anchor: Anchor) -> _OpenShard | None:
        slot = self._order.next_slot(anchor.slot)
        if slot is None:
            self.ended = True
            return None
        visit = self._order.visit(slot)
        return _OpenShard(self._source.shards[visit.shard], visit, anchor._replace(slot=slot))

    def _read_window(self, shard: _OpenShard, go_on: Callable[[], object]) -> bool:
        """One sample more than a window is read, to know whether the shard ends with it."""
        size, waiting, last, fault = self._source.window, shard.waiting, True, None
        if shard.expected.seen and min(shard.size, shard.expected.size) >= 0:
            self._check(shard, shard.size == shard.expected.size)
        started = time.monotonic()
        try:
            with shard.streams:
                if shard.samples is None:
                    shard.samples = self._samples_of(shard)
                for sample in shard.samples:
                    if not waiting:
                        shard.first = _contents(sample)
                    elif sample is waiting[0]:
                        self._check_unchanged(shard)
                    waiting.append(sample)
                    if len(waiting) > size:
                        last = False
                        break
                    if go_on() is False:
                        return False
        except _Refilled:
            raise
        except Exception as error:
            fault = self._pass_over(shard, error)
        finally:
            shard.seconds += time.monotonic() - started
        if waiting:
            self._check_unchanged(shard)
        if not self.known:
            self.draws |= shard.streams.used
        if shard.seconds > _SLOW:
            self.slow_window, self._slow = len(waiting), True
        shard.seconds = 0.0
        if fault is not None:
            self.faults.append((self.known, fault))
        shard.waiting = waiting[size:]
        self._add_window(shard, waiting[:size], last, bool(fault or shard.expected.broken))
        if shard.waiting:
            shard.first = _contents(shard.waiting[0])
        return True

    def _check_unchanged(self, shard: _OpenShard) -> None:
        """One object may come many times, but a window cannot hold one that is filled anew."""
        if _contents(first := shard.waiting[0]) != shard.first:
            raise _Refilled(
                f"read yields a {type(first).__name__} for shard {self._name(shard.visit)!r}, and "
                "changes it in between that and the next. Samples wait in a window, where all "
                "would become the last. Yield a new object or a copy each time, and do not reuse "
                "a list or an array inside it."
            )

    def _samples_of(self, shard: _OpenShard) -> Iterator[Any]:
        samples = self._source.samples(shard.shard)
        return islice(samples, shard.expected.seen) if shard.expected.broken else samples

    def _pass_over(self, shard: _OpenShard, error: Exception) -> Fault:
        name, read = self._name(shard.visit), shard.seen.rows + len(shard.waiting)
        where = f"while reading shard {name!r}, after {read} samples"
        if read < shard.expected.seen:  # Without these, nothing tells where the saved run stood.
            raise explain(error, f"{where}; the saved run had read {shard.expected.seen}")
        fault = self._fault(f"the rest of shard {name!r}", error, where)
        self._broken.add(shard.visit.shard)
        if len(self._broken) > self._max_errors:
            raise over_budget(fault.error, self._max_errors)
        return fault._replace(shortens=True)

    def _fault(self, what: str, error: Exception, where: str) -> Fault:
        error = explain(error, where)
        if not self._max_errors or isinstance(error, MemoryError):
            raise error
        return Fault(what, error)

    def _add_window(self, shard: _OpenShard, samples: list[Any], last: bool, broken: bool) -> None:
        expected, start = shard.expected, shard.seen.rows
        for sample in samples:
            shard.seen = shard.seen.then(fingerprint([sample], whole=True))
        seen, digest = shard.seen.rows, shard.seen.discrete ^ shard.seen.floats
        if start < expected.seen and (last or seen >= expected.seen):
            self._check(shard, (seen, digest) == (expected.seen, expected.fingerprint))
        indices = range(self.known, self.known + len(samples))
        anchor = after = Anchor(
            expected.first, expected.slot, seen, digest, shard.size, int(last and broken)
        )
        if last:
            after = Anchor(indices.stop, expected.slot + self._order.lanes)
        if samples:
            self._empty.clear()
        if samples and indices.stop >= self.floor:
            rows = [start + row for row in self._order.window(shard.visit, start, len(samples))]
            self._windows.append(_Window(indices, rows, samples, shard.visit, anchor, after))
        self.known = indices.stop
        if last:
            self._leave(shard, after)

    def _leave(self, shard: _OpenShard, after: Anchor) -> None:
        self.close()
        self._open = self._open_shard(after)
        if not shard.seen.rows:
            self._empty.add(shard.visit.shard)
        if self._open is not None and len(self._empty) == len(self._source.shards):
            raise self._source.all_empty()

    def _check(self, shard: _OpenShard, same: bool) -> None:
        if not same:
            raise StateError(
                f"Shard {self._name(shard.visit)!r} does not give the samples that it gave before: "
                "it has changed since the state was saved, or read() has. Put it back, and keep "
                "whatever differs from call to call in transform. To go on all the same, which may "
                "repeat or lose samples of it, call loader.seek(loader.epoch, loader.position)."
            )

    def _name(self, visit: ShardVisit) -> str:
        return name_of(self._source.shards[visit.shard])


def _contents(sample: Any) -> Fingerprint:
    """Without the objects that a sample refers to, such as the archive that is being read."""
    parts: Iterable[Any] = sample if isinstance(sample, tuple) else [sample]
    if isinstance(sample, Mapping):
        parts = sample.values()
    elif fields := getattr(sample, "__dict__", None):
        parts = [value for name, value in fields.items() if not name.startswith("_")]
    own = (part for part in parts if isinstance(part, Tensor) or not hasattr(part, "__dict__"))
    return fingerprint([dict(enumerate(own))], whole=True)
