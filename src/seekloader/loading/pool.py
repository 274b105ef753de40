"""A set of workers that keeps itself whole: tasks go in, and each gets an outcome."""

import selectors
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from seekloader.loading.fetch import Request, batch_name
from seekloader.loading.options import Options
from seekloader.loading.process import Worker, end_all
from seekloader.loading.serving import Role
from seekloader.loading.transport import Delivery

ATTEMPTS = 3
"""How many workers one batch may cost."""
_CHECK_EVERY = 1.0
_START_UP = 120.0  # seconds; a spawned worker imports the whole program

# Unlike epoll, these hold nothing that a forked process would share.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Task:
    """A request, and in the end either a delivery or an error."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.worker = self.failures = 0
        self.wanted, self.done = True, False
        self.delivery: Delivery | None = None
        self.replaced: Any = ()
        self.error: BaseException | None = None


class Pool:
    """It has no thread. Replies are read, and workers replaced, only in `collect`."""

    def __init__(self, options: Options, base_seed: int) -> None:
        self._options, count = options, options.num_workers
        self.queues: list[deque[Task]] = [deque() for _ in range(count)]
        """What each worker has been asked for. It is working on the first."""
        self._roles = [Role(number, count, base_seed) for number in range(count)]
        self._workers: list[Worker | None] = [None] * count
        self._selector = _Selector()
        self._checked_at = time.monotonic()
        self.close: Callable[[], object] = weakref.finalize(self, end_all, self._workers)
        for number in range(count):
            self._worker(number)

    def submit(self, task: Task, number: int) -> None:
        task.worker = number
        self._worker(number).ask(task.request)
        self.queues[number].append(task)

    def collect(self, wait: float) -> list[Task]:
        """The tasks that have got their outcome, after waiting up to `wait` seconds for news."""
        for worker in self._workers:
            if worker is not None and worker.channel.unsent:
                worker.channel.flush()
                wait = min(wait, 0.001)
        done = []
        for key, _ in self._selector.select(min(wait, _CHECK_EVERY)):
            try:
                done += self._read(key.data)
            except EOFError:
                self._replace(key.data, None)
        if not done and time.monotonic() > self._checked_at + _CHECK_EVERY:
            self._check_alive()
        return done

    def enforce_timeout(self, task: Task, waiting_since: float) -> float:
        """Replace the task's worker if it has kept the loop waiting. Returns the time left."""
        timeout, worker = self._options.timeout, self._workers[task.worker]
        if not timeout or worker is None:
            return _CHECK_EVERY
        allowed = timeout if worker.started else max(timeout, _START_UP)
        left = max(waiting_since, worker.heard_at) + allowed - time.monotonic()
        if left <= 0:
            self._replace(task.worker, f"timed out after {allowed} seconds")
        return max(left, 0)

    def _worker(self, number: int) -> Worker:
        worker = self._workers[number]
        if worker is None:
            worker = self._workers[number] = Worker(self._options, self._roles[number])
            self._selector.register(worker.channel.socket, selectors.EVENT_READ, number)
        return worker

    def _read(self, number: int) -> list[Task]:
        done = []
        for delivery, rest in self._worker(number).replies():
            task = self.queues[number].popleft()
            if delivery is None:
                task.error = rest
            else:
                task.delivery, task.replaced = delivery, rest
            task.done = True
            done.append(task)
        return done

    def _check_alive(self) -> None:
        """A dead worker's channel stays open if a process that it started has inherited it."""
        self._checked_at = time.monotonic()
        dead = [w.role.id for w in self._workers if w is not None and not w.process.is_alive()]
        unread = {key.data for key, _ in self._selector.select(0)}
        for number in set(dead) - unread:
            self._replace(number, None)

    def _replace(self, number: int, offence: str | None) -> None:
        """Bury a worker and ask again for its batches. Its successor starts when it is needed."""
        worker, queue = self._worker(number), self.queues[number]
        self._selector.unregister(worker.channel.socket)
        self._workers[number] = None
        self._roles[number] = worker.role._replace(restarts=worker.role.restarts + 1)
        fate = worker.end(grace=0 if offence else 2.0)
        what = f"DataLoader worker {number} (pid {worker.process.pid}) {offence or fate}"
        tasks = [task for task in queue if task.wanted]
        blamed = queue[0] if queue and queue[0].wanted else None
        queue.clear()
        if blamed is not None:
            blamed.failures += 1
            if blamed.failures == ATTEMPTS:
                blamed.done, blamed.error = True, _given_up(what, blamed.request, worker.started)
                tasks.remove(blamed)
        for task in tasks:
            self.submit(task, number)
        if blamed is None:
            warnings.warn(f"{what}. It is replaced, and no batch is lost.", stacklevel=2)
        elif not blamed.done:
            step = blamed.request.number
            warnings.warn(
                f"{what}. It is replaced, and step {step} is fetched again.", stacklevel=2
            )


def _given_up(what: str, request: Request, started: bool) -> RuntimeError:
    advice = (
        "Read those rows with num_workers=0 to find the cause, or pass over them with "
        "loader.skip()."
        if started
        else "The worker ended while it was starting: see its output above."
    )
    return RuntimeError(
        f"{what}. That makes {ATTEMPTS} failed attempts to fetch {batch_name(request)}. The "
        f"loader stays before that batch. {advice}"
    )
