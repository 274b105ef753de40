"""Where a loader's time goes, and what to change if the loop waits."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypeVar

T = TypeVar("T")

_WORTH_ADVICE = 0.1  # of the loop's time
_SAMPLE_EVERY = 0.05  # seconds. Asking the system for CPU time costs as much as a small batch.


@dataclass(frozen=True)
class LoaderStats:
    """What a loader has measured on this rank since it was built. `str()` adds what to change.

    Attributes:
        batches: How many were handed over.
        wait_seconds: How long the loop has waited for them.
        wait_share: That wait, as a share of the time spent in passes over the loader.
        read_seconds: Time spent reading and transforming rows, summed over the workers. Reads that
            overlap by `concurrency` count for as long as they held a batch up.
        collate_seconds: Time spent in `collate_fn`, summed likewise.
        advice: What to change, or "" if the loop hardly waits.

    Example::

        >>> loader = seekloader.DataLoader(range(8), batch_size=2)
        >>> for batch in loader:
        ...     pass
        >>> loader.stats.batches
        4
    """

    batches: int
    wait_seconds: float
    wait_share: float
    read_seconds: float
    collate_seconds: float
    advice: str = ""

    def __str__(self) -> str:
        return (
            f"{self.batches} batches. The loop waited {self.wait_seconds:.3g} s for them, "
            f"{self.wait_share:.0%} of its time. Reading took {self.read_seconds:.3g} s and "
            f"collating {self.collate_seconds:.3g} s. {self.advice}"
        ).rstrip()


class Timings:
    """A loader's running sums, in seconds. A worker sends its own along with each batch."""

    def __init__(self) -> None:
        self.batches = self.passes = 0
        self.wait = self.step = 0.0  # inside and between the calls of `next`
        self.first_wait = 0.0  # the part of `wait` that went to the first batches of passes
        self.read = self.collate = 0.0
        self.sampled = self.busy = 0.0  # some reads' time, and the part that they needed a core for
        self.reads_ahead = True
        """Whether the sampler lets `concurrency` read beyond the next batches."""
        self.reads_batches = False
        """Whether one call of the dataset reads a whole batch, and so counts as that many rows."""
        self._sample_at: float | None = None
        self._is_threaded = False

    def begin(self, is_threaded: bool) -> None:
        """A reader starts. If `is_threaded`, what other threads of the process do is its work."""
        self._sample_at, self._is_threaded = None, is_threaded

    def timed_read(self, read: Callable[..., T], *args: Any) -> T:
        start, collate = perf_counter(), self.collate
        if self._sample_at is None:  # A first read sets things up, and is like no other.
            self._sample_at = start
        elif start >= self._sample_at:
            return self._sampled_read(read, *args)
        result = read(*args)
        self.read += perf_counter() - start - (self.collate - collate)
        return result

    def timed_collate(self, collate_fn: Callable[[Any], Any], rows: Any) -> Any:
        start = perf_counter()
        batch = collate_fn(rows)
        self.collate += perf_counter() - start
        return batch

    def take(self) -> tuple[float, ...]:
        """A worker's sums since it last gave them, for `add`."""
        sums = self.read, self.collate, self.sampled, self.busy
        self.read = self.collate = self.sampled = self.busy = 0.0
        return sums

    def add(self, read: float, collate: float, sampled: float, busy: float) -> None:
        self.read += read
        self.collate += collate
        self.sampled += sampled
        self.busy += busy

    def report(
        self, workers: int, persistent: bool, concurrency: int | None, can_overlap: bool
    ) -> LoaderStats:
        """`can_overlap` says whether this kind of data takes `concurrency`."""
        total, later_wait, advice = self.wait + self.step, self.wait - self.first_wait, ""
        slow_start = self.first_wait > _WORTH_ADVICE * total
        if self.sampled and later_wait > _WORTH_ADVICE * (later_wait + self.step):
            if self.read + self.collate < later_wait / 4:
                advice = (
                    "Little of that wait is spent on the rows. Look at the sampler, and at the "
                    "size of the batches if they are sent, pinned or copied."
                )
            elif self.busy > self.sampled / 2:
                advice = _for_the_cpu(workers)
            else:
                advice = self._for_waiting(workers, concurrency, can_overlap)
        elif workers and not persistent and self.passes > 1 and slow_start:
            advice = "The wait is at the start of each pass: pass persistent_workers=True."
        share = self.wait / total if total else 0.0
        return LoaderStats(self.batches, self.wait, share, self.read, self.collate, advice)

    def _for_waiting(self, workers: int, concurrency: int | None, can_overlap: bool) -> str:
        cause = "Reading mostly waits, as for a disk or a network:"
        if not can_overlap:
            return f"{cause} raise num_workers from {workers}, or use a ShardedStream."
        if concurrency is None and self.reads_batches:
            return f"{cause} pass concurrency=8 * batch_size, to run 8 __getitems__ at a time."
        if concurrency is None:
            return f"{cause} pass concurrency=64, to read that many rows at a time."
        if not self.reads_ahead:
            return (
                f"{cause} concurrency cannot read far ahead of a sampler that the loop may steer, "
                "or in a dataset with a state. Use a sampler whose __iter__ returns iter(a_list), "
                "or raise num_workers and prefetch_factor."
            )
        by = ", by several times the batch size" if self.reads_batches else ""
        return (
            f"{cause} raise concurrency from {concurrency}{by}. That does not help if the wait is "
            "in transform, in collate_fn or in a blocking call of an async def."
        )

    def _sampled_read(self, read: Callable[..., T], *args: Any) -> T:
        busy, start, collate = _busy_time(self._is_threaded), perf_counter(), self.collate
        self._sample_at = start + _SAMPLE_EVERY
        result = read(*args)
        seconds = perf_counter() - start
        self.read += seconds - (self.collate - collate)
        self.sampled += seconds
        self.busy += min(_busy_time(self._is_threaded) - busy, seconds)
        return result


def _for_the_cpu(workers: int) -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if cores is not None and workers >= cores:
        return (
            f"Reading is bound by the CPU, and more workers need more than these {cores} cores: "
            "make a row cheaper to read, or give the job more cores and raise num_workers."
        )
    return f"Reading is bound by the CPU, so use more workers: raise num_workers from {workers}."


def _busy_time(of_process: bool) -> float:
    """CPU time, and this thread's time in the queue for a core, which is no wait for data."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            queued = int(file.read(128).split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        queued = 0.0
    return queued + (time.process_time() if of_process else time.thread_time())
