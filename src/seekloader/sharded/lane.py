"""One lane of a sharded stream: the windows that it holds, and the samples taken from them."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from seekloader.errors import MAX_COUNT
from seekloader.orders.keys import derive_key
from seekloader.sharded.faults import Fault
from seekloader.sharded.windows import Anchor, LaneSource, Window, WindowRead, WindowReader
from seekloader.workers.concurrency import Calls, ReadPool


class Lane:
    """Holds the samples from the oldest that may yet be asked for to the latest read."""

    def __init__(self, source: LaneSource, anchor: Anchor) -> None:
        self._source, self._reader = source, WindowReader(source, anchor)
        self.extent = self._reader.extent
        self.floor = anchor.first
        """Samples before this one are no longer to be had."""
        self.asked = anchor.first
        """Those before this one are on their way to the loop."""
        self.waits_until = 0
        """It reads ahead only once so many have been asked for."""
        self.slow_window = 0
        """The size of the latest window that was slow to read."""
        self.draws = False
        """Whether `read` has drawn from a global generator for the first window."""
        self.digests: dict[int, int] = {}
        """By the visits' keys. See `WindowRead.digest`."""
        self._faults: list[tuple[int, Fault]] = []  # each with the index of its shard's last window
        self._reported = 0  # how many of those
        self._windows: deque[Window] = deque()
        self._made: dict[int, Any] = {}  # by index, the samples that the user's code has run for
        self._is_slow = False
        self._failure: Exception | None = None
        # With `concurrency`:
        self.under_way: Calls | None = None
        """The next window, which a thread is reading. Until then, `_reader` is that thread's."""
        self.rows_read = 0
        self._fetched: dict[int, tuple[Any, Exception | None]] = {}
        self._is_closed = False

    @property
    def shard_name(self) -> str | None:
        return self._reader.shard_name

    @property
    def ended(self) -> bool:
        return self.extent.slot == MAX_COUNT

    @property
    def is_final(self) -> bool:
        """Whether all errors on the way to `extent` have been reported, so that it stands."""
        return self._reported == len(self._faults)

    def release(self, floor: int) -> None:
        """No sample before `floor` will be asked for."""
        self.floor = floor = max(self.floor, floor)
        while self._windows and self._windows[0].indices.stop < floor:
            self._windows.popleft()
        for window in self._windows:  # One that ends at the floor stays, for its anchor.
            window.release(floor)
        if self._made:
            self._made = {index: one for index, one in self._made.items() if index >= floor}
        while self._reported and self._faults[0][0] < floor:
            del self._faults[0]
            self._reported -= 1

    def reach(self, count: int, go_on: Callable[[], object]) -> None:
        """Read until the lane has `count` samples or ends, or `go_on` returns False.

        After an error, every call that needs more samples raises it again.
        """
        while self.extent.known < count and not self.ended:
            if self._failure is not None:
                raise self._failure
            try:
                found = self._reader.read(go_on)
            except Exception as error:
                self._failure = error
                raise
            if found is None:
                return
            self._add(found, go_on)

    def lacks(self, count: int) -> bool:
        """Whether it takes another window to have so many samples, or to know that it has not."""
        return self.extent.known < count and not (self.ended or self._failure)

    def begin_window(self, pool: ReadPool) -> None:
        if self.under_way is None:
            self.under_way = pool.start(self._read_in_thread, [self.shard_name])

    def finish_window(self, go_on: Callable[[], object]) -> None:
        """Take in the window under way, if it has come. An error waits until it is due."""
        if (calls := self.under_way) is not None and calls.done.is_set():
            self.under_way = None
            try:
                self._add(next(calls), go_on)
            except Exception as error:
                self._failure = error

    def unfetched(self, indices: Iterable[int]) -> list[int]:
        """Those for which `take` would call a sequence of the user's."""
        due = (n for n in indices if n < self.extent.known and n not in self._made)
        return [index for index in due if self._window(index).runs_code]

    def fetch(self, indices: Iterable[int]) -> None:
        """Make those calls now, in any thread. The lane's own must wait for that."""
        for index in indices:
            try:
                self._fetched[index] = self._sample(index), None
            except Exception as error:
                self._fetched[index] = None, error
            self.rows_read += 1

    def has_room(self) -> bool:
        """Whether to read another window ahead."""
        ahead = sum(window.indices.start >= self.asked for window in self._windows)
        room = ahead <= self._is_slow and self.extent.known - self.asked <= self._source.window
        return room and self.asked >= self.waits_until and not (self.ended or self._failure)

    def take(self, index: int, seed: Callable[[int], None] | None) -> Any:
        """A sample that has been reached, transformed. With `max_errors`, perhaps a `Fault`."""
        # A change of weights asks for samples again, and a transform may have changed them.
        if index in self._made:
            return self._made[index]
        window, source = self._window(index), self._source
        if not (source.transforms or window.runs_code):
            return window.sample(index)
        row = window.row(index)
        if seed is not None:
            seed(derive_key(window.visit.key, "sample", row))
        doing = "reading"
        try:
            sample, doing = self._sample(index), "transforming"
            for transform in source.transforms:
                sample = transform(sample)
        except Exception as error:
            what = f"sample {row} of shard {source.name(window.visit)!r}"
            sample = source.fault(what, error, f"while {doing} {what}")
        self._made[index] = sample
        return sample

    def anchor(self, taken: int) -> Anchor | None:
        """The anchor after `taken` samples, which have been reached. None if it is the old one."""
        for window in self._windows:
            if taken - 1 in window.indices:
                return window.anchor(taken)
        return None

    def report_faults(self, reach: int) -> list[Fault]:
        """The shards that broke on the way there. How far it has read ahead makes no difference."""
        faults = [fault for index, fault in self._faults[self._reported :] if index <= reach]
        self._reported += len(faults)
        return faults

    def report_again(self) -> None:
        """The replies that were under way have been thrown away."""
        self._reported = 0

    def close(self) -> None:
        self._is_closed = True
        if self.under_way is None or self.under_way.done.is_set():
            self._reader.close()

    def _window(self, index: int) -> Window:
        for window in self._windows:
            if index < window.indices.stop:
                return window
        raise AssertionError("The lane has not been read so far.")

    def _sample(self, index: int) -> Any:
        if index in self._fetched:
            sample, error = self._fetched.pop(index)
            if error is not None:
                raise error
            return sample
        window = self._window(index)
        if self._source.trace is not None:
            self._source.trace.taking(window.visit.shard, window.row(index))
        return window.sample(index)

    def _read_in_thread(self, shard_name: str) -> WindowRead | None:
        """The name is for the pool's messages. It gives None only once the lane is closed."""

        def go_on() -> bool:
            self.rows_read += 1
            return not self._is_closed

        try:
            found = None if self._is_closed else self._reader.read(go_on, seeded=False)
            # It cannot wait for `_add`: by then, the threads may have read a shard for every lane.
            if found is not None and self._source.spills.are_needed:
                found.window.release(self.floor)
                if found.window.held is not None:
                    found.window.held.spill(go_on)
            return found
        finally:
            if self._is_closed:
                with suppress(ValueError):  # The lane's own thread is closing it too.
                    self._reader.close()

    def _add(self, found: WindowRead, go_on: Callable[[], object]) -> None:
        window, self.extent = found.window, found.extent
        self.draws |= found.draws
        if found.is_slow:
            self.slow_window, self._is_slow = min(len(window.indices), self._source.window), True
        if found.fault is not None:
            self._faults.append((window.indices.start, found.fault))
        if found.digest is not None:
            self.digests[window.visit.key] = found.digest
        if window.indices and window.indices.stop >= self.floor:
            self._windows.append(window)
            window.release(self.floor)
            if window.held is not None:
                self._source.spills.add(window.held, go_on)
