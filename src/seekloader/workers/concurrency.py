"""`concurrency=n`: reads that run side by side in one process, in threads or as tasks.

    calls = pool.start(dataset.__getitem__, indices)    # returns at once
    pool.wait(calls)
    rows = [next(calls) for _ in indices]               # each raises its own error

Timing decides when a read runs, never what it gives: see `guard`.
"""

import asyncio
import logging
import os
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from inspect import iscoroutinefunction
from queue import SimpleQueue
from types import CoroutineType
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from seekloader.errors import show
from seekloader.workers.event_loop import GRACE, EventLoop, join, start_thread
from seekloader.workers.guard import ReadGuard, Stop
from seekloader.workers.options import Options

MOST_CONCURRENT = 2**14
LONG_WAIT = 20.0
"""After this many seconds without news of a batch, the log says what it is waiting for."""
_LOOK_UP_EVERY = 0.005
_BEFORE_A_FORK = 10.0  # seconds for the reads that have been started to end

_log = logging.getLogger("seekloader")


class _Raised(NamedTuple):
    error: BaseException


class Calls(Iterator[Any]):
    """One function's calls. Once they are done, it iterates as `map(function, arguments)` does."""

    def __init__(
        self, function: Callable[[Any], Any], arguments: Sequence[Any], rows: int, is_async: bool
    ) -> None:
        self.function, self.arguments, self.rows, self.is_async = (
            function,
            arguments,
            rows,
            is_async,
        )
        self.done = threading.Event()
        self.outcomes: dict[int, Any] = {}  # by offset
        self.threads: dict[int, int] = {}  # that have begun them
        self._taken = 0
        if not arguments:
            self.done.set()

    def finish(self, offset: int, outcome: Any) -> None:
        self.outcomes[offset] = outcome
        if len(self.outcomes) == len(self.arguments):
            self.done.set()

    def __next__(self) -> Any:
        if self._taken == len(self.arguments):
            raise StopIteration
        outcome, self._taken = self.outcomes.pop(self._taken), self._taken + 1
        if type(outcome) is _Raised:
            raise outcome.error
        return outcome


_Call = tuple[Calls, int]
"""With the offset of its argument."""


class ReadPool:
    """Runs calls in the order of their start, with at most `concurrency` rows being read.

    Args:
        owner: What the tasks that reads start on the side may live as long as.
    """

    def __init__(self, options: Options, owner: Callable[[], object]) -> None:
        self.guard = None if options.rng is None else ReadGuard.of(options)
        self._size, self._owner, self._pid = options.concurrency or 1, owner, os.getpid()
        self._in_worker = get_worker_info() is not None  # The main process keeps time for one.
        self._timeout, self._has_logged = options.timeout, False
        self._lock = threading.RLock()  # A collection of garbage inside it may call `stop`.
        self._waiting: deque[_Call] = deque()
        self._rows = 0  # being read
        self._for_threads: SimpleQueue[_Call | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._thread_count = self._calls_in_threads = 0
        self._events: EventLoop | None = None
        self._for_tasks: deque[tuple[Calls, int, Any]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self.is_stopped, self._has_one_core_each = False, self._in_worker
        self._deadline, self._has_cancelled_tasks = 0.0, False
        self._device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        torch.get_num_threads()  # Until it is first asked, another thread's setting would count.
        self._has_outlasted_a_fork = False
        _POOLS.add(self)

    def start(
        self,
        function: Callable[[Any], Any],
        arguments: Sequence[Any],
        rows: int = 1,
        is_async: bool = False,
        urgent: bool = False,
    ) -> Calls:
        """Call `function` with each of `arguments`. A coroutine that it returns is run as a task.

        Args:
            rows: How many rows each call reads. One that reads more than `concurrency` runs alone.
            is_async: Whether it is known to return a coroutine at once, and so needs no thread.
            urgent: Whether these calls go before those that are waiting.
        """
        calls = Calls(function, arguments, rows, is_async or iscoroutinefunction(function))
        new = [(calls, offset) for offset in range(len(arguments))]
        with self._lock:
            if urgent:
                self._waiting.extendleft(reversed(new))
            else:
                self._waiting.extend(new)
        self._admit()
        return calls

    def wait(self, calls: Calls, meanwhile: Callable[[], object] = bool) -> None:
        """Wait until they are done, and call `meanwhile` every few milliseconds.

        Raises:
            Stop: If any read was refused, or the loader's `timeout` has passed.
        """
        since = time.monotonic()
        while not calls.done.wait(_LOOK_UP_EVERY):
            self.check()
            meanwhile()
            if not self._in_worker:
                self._keep_time(calls, time.monotonic() - since)
        self.check()

    def check(self) -> None:
        if self.guard is not None:
            self.guard.check()

    def cancel(self) -> None:
        """Drop the calls that have not begun. They raise if their results are asked for."""
        with self._lock:
            dropped, self._waiting = self._waiting, deque()
        for calls, offset in dropped:
            calls.finish(offset, _Raised(RuntimeError("This read was cancelled.")))

    def stop(self) -> None:
        """End all threads and tasks. A read that hangs is left behind. It may be repeated."""
        if self._pid != os.getpid():
            return
        with self._lock:
            self.is_stopped = True
        self._for_threads.put(None)
        self.cancel()
        self._deadline = deadline = self._deadline or time.monotonic() + GRACE
        if self._events is not None:
            if not self._has_cancelled_tasks:
                self._events.cancel(self._tasks.copy, deadline)
                self._has_cancelled_tasks = True
            self._events.release(self, deadline)
        join(self._threads, deadline)

    def drain(self, deadline: float) -> None:
        """Wait until no read is under way. One that has been given up on is not waited for."""
        if self._pid != os.getpid() or self._has_outlasted_a_fork:
            return
        while self._rows and not self.is_stopped and time.monotonic() < deadline:
            time.sleep(_LOOK_UP_EVERY)
        self._has_outlasted_a_fork = bool(self._rows)

    def _keep_time(self, calls: Calls, waited: float) -> None:
        is_late = 0 < self._timeout <= waited
        if not is_late and (waited < LONG_WAIT or self._has_logged):
            return
        left = [offset for offset in range(len(calls.arguments)) if offset not in calls.outcomes]
        if not left:
            return
        what = f"the read of {show([calls.arguments[offset] for offset in left])}"
        frame = sys._current_frames().get(calls.threads.get(left[0], 0))
        where = "" if frame is None else f" It is at:\n{''.join(traceback.format_stack(frame))}"
        if is_late:
            raise Stop(
                RuntimeError(
                    f"DataLoader timed out after {self._timeout} seconds, waiting for {what}. The "
                    f"loader stays before that batch.{where}"
                )
            )
        self._has_logged = True
        _log.warning("The loop has waited %d seconds for %s.%s", waited, what, where)

    def _next_like(self, calls: Calls) -> _Call | None:
        """The next waiting call, if the thread or task that has made one of `calls` can take it.

        Handed to another, it would begin only after all the others that have just finished.
        """
        with self._lock:
            if self._waiting:
                following = self._waiting[0][0]
                if following.rows == calls.rows and following.is_async == calls.is_async:
                    return self._waiting.popleft()
        return None

    def _admit(self, rows_done: int = 0, threads_freed: int = 0) -> None:
        """Begin the waiting calls that there is room for."""
        with self._lock:
            self._rows -= rows_done
            self._calls_in_threads -= threads_freed
            waiting = self._waiting
            while waiting and (not self._rows or self._rows + waiting[0][0].rows <= self._size):
                calls, offset = waiting.popleft()
                self._rows += calls.rows
                if calls.is_async:
                    self._send_to_loop(calls, offset, None)
                else:
                    self._calls_in_threads += 1
                    self._for_threads.put((calls, offset))
            missing = max(self._calls_in_threads - self._thread_count, 0)
            self._thread_count += missing
        for _ in range(missing):
            try:
                self._threads.append(start_thread(self._run_thread, "read"))
            except RuntimeError:  # The system allows no more. Those that there are take turns.
                if not self._threads:
                    raise
                break

    def _run_thread(self) -> None:
        if not self._has_one_core_each:
            # Else each thread would start one for every core. Threads that torch has yet to meet
            # take the setting over, so it need not be made in each, which takes half a millisecond.
            torch.set_num_threads(1)
            self._has_one_core_each = True
        if self._device is not None:
            torch.cuda.set_device(self._device)
        while (call := self._for_threads.get()) is not None:
            while call is not None and not self.is_stopped:
                call = self._call(*call)
        self._for_threads.put(None)

    def _call(self, calls: Calls, offset: int) -> _Call | None:
        """Make one call, and return the one to make next."""
        argument, calls.threads[offset] = calls.arguments[offset], threading.get_ident()
        try:
            if self.guard is not None:
                self.guard.enter(argument)
            outcome = calls.function(argument)
        except BaseException as error:
            outcome = _Raised(error)
        ReadGuard.leave()
        if type(outcome) is CoroutineType:
            del calls.threads[offset]
            self._send_to_loop(calls, offset, outcome)
            self._admit(0, 1)
            return None
        calls.finish(offset, outcome)
        if (following := self._next_like(calls)) is None:
            self._admit(calls.rows, 1)
        return following

    def _send_to_loop(self, calls: Calls, offset: int, coroutine: Any) -> None:
        with self._lock:
            if self.is_stopped:
                if coroutine is not None:
                    coroutine.close()
                return
            if self._events is None:
                self._events = EventLoop.of_process()
                self._events.acquire(self, self._owner())
            loop = self._events.loop
            self._for_tasks.append((calls, offset, coroutine))
            if len(self._for_tasks) == 1:  # Else it has been woken.
                is_here = asyncio._get_running_loop() is loop
                (loop.call_soon if is_here else loop.call_soon_threadsafe)(self._make_tasks)

    def _make_tasks(self) -> None:
        with self._lock:
            new, self._for_tasks = self._for_tasks, deque()
        for call in new:
            task = asyncio.create_task(self._run_task(*call))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _run_task(self, calls: Calls, offset: int, coroutine: Any) -> None:
        while True:
            try:
                if self.guard is not None:
                    self.guard.enter(calls.arguments[offset])
                outcome = await (coroutine or calls.function(calls.arguments[offset]))
            except asyncio.CancelledError as error:  # It is no `Exception`, so no row's error.
                outcome = _Raised(RuntimeError("The read's task was cancelled"))
                outcome.error.__cause__ = error
            except BaseException as error:
                outcome = _Raised(error)
            ReadGuard.leave()
            calls.finish(offset, outcome)
            if coroutine is not None or (following := self._next_like(calls)) is None:
                break
            calls, offset = following
        self._admit(calls.rows)


_POOLS: weakref.WeakSet[ReadPool] = weakref.WeakSet()


def finish_reads() -> None:
    """Before a fork, as for a validation loader's workers in the middle of a pass.

    A lock that a read holds at that moment would stay locked in the child, and a file that it is
    reading would be left halfway.
    """
    if _POOLS and not threading.current_thread().name.startswith("seekloader-"):
        deadline = time.monotonic() + _BEFORE_A_FORK
        for pool in list(_POOLS):
            pool.drain(deadline)


if hasattr(os, "register_at_fork"):  # The workers may be those of torch's own loader.
    os.register_at_fork(before=finish_reads)
