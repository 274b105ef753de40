"""The one event loop on which a process's `async` reads run.

A client session belongs to the loop on which it was made, and a dataset keeps it from one pass, and
one loader, to the next. So the loop stays. Its thread runs only while some pass needs it.
"""

import asyncio
import atexit
import contextvars
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from seekloader.workers.guard import unwatch_this_thread, watch_if_reading

GRACE = 2.0
"""Seconds for the reads that are under way to end. After that they are left behind."""


def start_thread(target: Callable[[], None], name: str) -> threading.Thread:
    """As a daemon, since a read that hangs must not keep the program from ending."""

    def run() -> None:
        try:
            target()
        finally:
            unwatch_this_thread()

    thread = threading.Thread(target=run, name=f"seekloader-{name}", daemon=True)
    thread.start()
    return thread


def join(threads: list[threading.Thread], deadline: float) -> None:
    for thread in threads:
        if thread is not threading.current_thread():  # Garbage is collected in any thread.
            thread.join(max(deadline - time.monotonic(), 0))


class EventLoop:
    """It runs while it has users. Wherever Ctrl-C lands in `acquire`, `release` undoes it."""

    def __init__(self) -> None:
        self.loop, self.is_stuck = asyncio.new_event_loop(), False
        self._helpers = _Helpers()
        self.loop.set_default_executor(self._helpers)
        self._lock, self._running, self._pid = threading.RLock(), threading.Lock(), os.getpid()
        self._users: set[int] = set()
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._owners: set[int] = set()
        atexit.register(self._close)

    @staticmethod
    def of_process() -> "EventLoop":
        with _CHOOSING:
            if not _LOOPS or _LOOPS[-1].is_stuck or _LOOPS[-1]._pid != os.getpid():
                _LOOPS.append(EventLoop())
            return _LOOPS[-1]

    def acquire(self, user: object, owner: object = None) -> None:
        """Tasks that reads start on the side are cancelled once no `owner` is left."""
        with self._lock:
            if owner is not None and id(owner) not in self._owners:
                weakref.finalize(owner, self._disown, id(owner))
                self._owners.add(id(owner))
            is_first = not self._users
            self._users.add(id(user))
            if is_first:
                self._threads.add(start_thread(self._run, "tasks"))

    def release(self, user: object, deadline: float) -> None:
        with self._lock:
            self._users.discard(id(user))
            if not self._users:
                self.loop.call_soon_threadsafe(self.loop.stop)
                threads = list(self._threads)
                join(threads, max(deadline, time.monotonic() + GRACE / 2))
                self.is_stuck = any(thread.is_alive() for thread in threads)
                join(list(self._helpers.threads), deadline)

    def cancel(self, tasks: "Callable[[], set[asyncio.Task[Any]]]", deadline: float) -> None:
        """Cancel some tasks, and wait for them to tidy up. `tasks` is called on the loop."""

        async def cancel_all() -> None:
            if others := tasks() - {asyncio.current_task()}:
                for task in others:
                    task.cancel()
                await asyncio.wait(others)

        cancelling = asyncio.run_coroutine_threadsafe(cancel_all(), self.loop)
        if threading.current_thread() not in self._threads:
            with suppress(TimeoutError):
                cancelling.result(max(deadline - time.monotonic(), 0))

    def _run(self) -> None:
        with self._running:
            while self._users:  # A stop may be left over from an earlier user.
                self.loop.run_forever()

    def _disown(self, owner: int) -> None:
        self._owners.discard(owner)
        if self._owners or self.is_stuck or self._pid != os.getpid():
            return
        with suppress(RuntimeError):  # A Python that is ending may refuse to start a thread.
            # Asked on the loop, Python 3.14 leaves out the tasks of its earlier threads.
            if tasks := asyncio.all_tasks(self.loop):
                deadline = time.monotonic() + GRACE
                self.acquire(self)
                self.cancel(lambda: tasks | asyncio.all_tasks(), deadline)
                self.release(self, deadline)

    def _close(self) -> None:
        if self._pid == os.getpid() and not (self._owners or self.loop.is_running()):
            self.loop.close()


_LOOPS: list[EventLoop] = []
"""The last is in use. A forked process keeps its parent's, since closing that would break it."""
_CHOOSING = threading.Lock()


class _Helpers(ThreadPoolExecutor):
    """For `asyncio.to_thread`. The default has a few threads only, which are joined at exit."""

    def __init__(self) -> None:
        super().__init__()
        self.threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        context = contextvars.copy_context()

        def run() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                context.run(watch_if_reading)
                future.set_result(context.run(_call_plainly, function, *args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        self.threads.add(start_thread(run, "helper"))
        return future


def _call_plainly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The guard sees no call that is made from C, as in `to_thread(file.seek, 0)` and aiofiles."""
    if type(function) is partial:
        return _call_plainly(function.func, *function.args, *args, **function.keywords | kwargs)
    if type(getattr(function, "__self__", None)) is contextvars.Context:
        return function(_call_plainly, *args, **kwargs)
    return function(*args, **kwargs)
