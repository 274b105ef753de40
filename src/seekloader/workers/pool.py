"""A set of workers that replaces its dead, and how far it runs ahead of the loop."""

import logging
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from seekloader.errors import warn
from seekloader.workers.collate import Pinner
from seekloader.workers.concurrency import LONG_WAIT
from seekloader.workers.device import has_streams, pin
from seekloader.workers.event_loop import join, start_thread
from seekloader.workers.failures import WorkerLost
from seekloader.workers.options import Options
from seekloader.workers.reader import Plan, Reader, Result
from seekloader.workers.worker import Response, Worker, WorkerIdentity, end_all, listen

ATTEMPTS = 3
"""How many workers one batch may cost."""
_CHECK_EVERY = 1.0
_START_UP = 120.0  # seconds; a spawned worker imports the whole program
_PINNING = 10.0  # seconds for the batches that are being pinned as a pool closes
MOST_AHEAD = 8
"""Behind a slow batch, prefetch grows to at most this many times its set depth..."""
EXTRA_BYTES = 2**27
"""...and by at most this many bytes."""
_FORK_HINT = (
    "A forked worker hangs if it needs a lock or a pool of threads that the main process was "
    'using, as with Polars, OpenMP or gRPC. If so, pass multiprocessing_context="spawn".'
)

_log = logging.getLogger("seekloader")


class PendingWork:
    """A piece of work, and in the end its response."""

    def __init__(self, worker: int, work: Any) -> None:
        self.worker, self.work = worker, work
        self.failures, self.wanted, self.done = 0, True, False
        self.alone = False
        """Whether its worker must begin no other work early meanwhile."""
        self.response, self.state = Response(), None

    def result(self) -> Result:
        response = self.response
        if response.error is not None:
            raise response.error
        return Result(self.work, self.worker, response.holder(), self.state, response.note)


class Pool:
    """Workers are started and replaced only in the loop's thread, while it asks for a batch."""

    def __init__(self, options: Options, reader: Reader, count: int, base_seed: int) -> None:
        self.options, self.reader = options, reader
        self._context = options.multiprocessing_context or torch.multiprocessing.get_context()
        self.forks = self._context.get_start_method() == "fork"
        self.queues: list[deque[PendingWork]] = [deque() for _ in range(count)]
        """What each worker has been asked for. It is working on the first."""
        self.batch_bytes = 0
        """About the size of the largest recent batch."""
        self._states: list[Any] | None = None  # as of each worker's latest reply
        self._identities = [WorkerIdentity(number, count, base_seed) for number in range(count)]
        self._workers: list[Worker | None] = [None] * count
        self._checked_at = time.monotonic()
        self._has_logged = False
        pinning: list[threading.Thread] = []
        self.close: Callable[[], object] = weakref.finalize(self, _close, self._workers, pinning)
        for number in range(count):
            self._worker(number)
        pins = options.pin_memory or has_streams(options.device)
        self._news = _pin_in_thread(self._workers, pinning, options) if pins else None

    def start(self, states: Sequence[Any] | None) -> None:
        """Give up the work that is under way, and have the readers go on from `states`."""
        self._states = None if states is None else list(states)
        for number, worker in enumerate(self._workers):
            for pending in self.queues[number]:
                pending.wanted = False
            if worker is not None and states is not None:
                worker.start_from(states[number])

    def submit(self, pending: PendingWork) -> PendingWork:
        self._worker(pending.worker).ask(pending.work, pending.alone)
        self.queues[pending.worker].append(pending)
        return pending

    def collect(self, wait: float) -> None:
        """Settle the work that has been answered, after up to `wait` seconds for news."""
        workers = [worker for worker in self._workers if worker is not None]
        for worker in workers:
            if worker.channel.unsent:
                worker.channel.flush()
                wait = min(wait, 0.001)
        if self._news is None:
            listen(workers, min(wait, _CHECK_EVERY))
        elif self._news.wait(min(wait, _CHECK_EVERY)):
            self._news.clear()
        if check := time.monotonic() > self._checked_at + _CHECK_EVERY:
            self._checked_at = time.monotonic()
        for worker in workers:
            gone = worker.gone or (check and worker.is_dead())  # before its last words are read
            while worker.inbox:
                self._settle(self.queues[worker.identity.id].popleft(), worker.inbox.popleft())
            if gone:
                self._replace(worker, None)

    def enforce_timeout(self, pending: PendingWork, waiting_since: float) -> float:
        """Replace the work's worker if it has kept the loop waiting. Returns the time left."""
        timeout, worker = self.options.timeout, self._workers[pending.worker]
        if worker is None:
            return _CHECK_EVERY
        waited = time.monotonic() - max(waiting_since, worker.last_message_at)
        allowed = (timeout if worker.started else max(timeout, _START_UP)) if timeout else math.inf
        if waited >= min(allowed, LONG_WAIT) and worker.started and not self._has_logged:
            self._log_wait(worker, waited)
        if waited >= allowed:
            self._replace(worker, f"timed out after {allowed} seconds")
        return max(allowed - waited, 0)

    def _log_wait(self, worker: Worker, waited: float) -> None:
        self._has_logged, number = True, worker.identity.id
        _log.warning(
            "The loop has waited %d seconds for DataLoader worker %d (pid %d) to fetch %s. %s\n%s",
            *(waited, number, worker.process.pid, self.reader.name(self.queues[number][0].work)),
            *(_FORK_HINT if self.forks else "", worker.stacks()),
        )

    def _worker(self, number: int) -> Worker:
        worker = self._workers[number]
        if worker is None:
            worker = Worker(self._context, self.options, self.reader, self._identities[number])
            self._workers[number] = worker
            if self._states is not None:
                worker.start_from(self._states[number])
        return worker

    def _settle(self, pending: PendingWork, response: Response) -> None:
        pending.response, pending.done = response, True
        if response.timings:
            self.options.timings.add(*response.timings)
        if pending.wanted and response.error is None:
            self.batch_bytes = max(response.size, self.batch_bytes * 15 // 16, 1)
            if (states := self._states) is not None:
                if response.update is not None:
                    states[pending.worker] = self.reader.follow(
                        states[pending.worker], response.update
                    )
                pending.state = states[pending.worker]

    def _replace(self, worker: Worker, reason: str | None) -> None:
        """End a worker and ask again for its batches. Its successor starts when it is needed."""
        number, queue = worker.identity.id, self.queues[worker.identity.id]
        self._workers[number] = None
        if self._states is None:  # A reader with a state may have to repeat its draws to reach it.
            self._identities[number] = worker.identity._replace(
                restarts=worker.identity.restarts + 1
            )
        fate = worker.end(grace=0 if reason else 2.0)
        what = f"DataLoader worker {number} (pid {worker.process.pid}) {reason or fate}"
        unanswered = [pending for pending in queue if pending.wanted]
        blamed = queue[0] if queue and queue[0].wanted else None
        queue.clear()
        loss = "no batch is lost"
        if blamed is not None:
            blamed.failures += 1
            batch, step = self.reader.name(blamed.work), getattr(blamed.work, "number", None)
            loss = f"{batch if step is None else f'step {step}'} is fetched again"
            if blamed.failures == ATTEMPTS:
                # Later work of this worker's is never asked for, since the error comes first.
                self._settle(blamed, Response(error=_given_up(what, batch, worker)))
                return
        for pending in unanswered:
            if self.options.concurrency and not pending.alone:  # Any may have been under way.
                pending.alone, pending.failures = True, 1
            self.submit(pending)
        warn(f"{what}. It is replaced, and {loss}.")


def _close(workers: list[Worker | None], pinning: list[threading.Thread]) -> None:
    """A thread that is still inside torch as Python ends aborts the program."""
    end_all(workers)
    join(pinning, time.monotonic() + _PINNING)


def _pin_in_thread(
    workers: list[Worker | None], threads: list[threading.Thread], options: Options
) -> threading.Event | None:
    """Receive and pin batches as they arrive, while the loop trains. The event tells of each."""
    pinner, news = Pinner() if options.pin_memory else pin, threading.Event()
    if not torch.accelerator.is_available():
        return None
    chosen = options.device.index if options.device and has_streams(options.device) else None
    device = torch.accelerator.current_device_index() if chosen is None else chosen

    def receive() -> None:
        torch.set_num_threads(1)  # for this thread alone
        torch.accelerator.set_device_index(device)
        while workers:  # Closing the pool empties the list.
            listen([worker for worker in workers if worker is not None], 0.05, pinner, news.set)

    threads.append(start_thread(receive, "pin_0"))
    return news


def _given_up(what: str, batch: str, worker: Worker) -> RuntimeError:
    advice = (
        "Read those rows with num_workers=0 to find the cause, or pass over them with "
        "loader.skip()."
        if worker.started
        else "The worker ended while it was starting: see its output above."
    )
    message = (
        f"{what}. That makes {ATTEMPTS} failed attempts to fetch {batch}. The loader stays before "
        f"that batch. {advice}"
    )
    return WorkerLost(message, worker.identity.id) if worker.started else RuntimeError(message)


class Prefetch:
    """The results of one plan. Timing decides how early work is sent, never to whom."""

    def __init__(self, pool: Pool, plan: Plan, deepen: bool, shallow: bool, rows: int) -> None:
        """`rows` is how many to keep under way in each worker, however few the set depth holds."""
        self._pool, self._deepen, self._in_order = pool, deepen, pool.options.in_order
        self._plan: Plan | None = plan
        self._planning_error: Exception | None = None
        self._each = pool.options.prefetch_factor or 2
        self._depth = self._grown = max(self._each * len(pool.queues) - shallow, 1)
        self._ahead: deque[PendingWork] = deque()
        self._rows_wanted = self._rows_lacking = rows * len(pool.queues)

    def __iter__(self) -> "Prefetch":
        return self

    def __next__(self) -> Result:
        self._pool.collect(0)
        self._top_up()
        if not self._ahead:
            raise self._planning_error or StopIteration
        pending = self._wait()
        self._rows_lacking += self._rows_in(pending.work)
        self._top_up()
        return pending.result()

    def send(self, worker: int, work: Any) -> None:
        """Add to the work under way. Its result comes after that of the rest."""
        self._ahead.append(self._pool.submit(PendingWork(worker, work)))
        self._rows_lacking -= self._rows_in(work)

    def next_batch(self) -> Any:
        """The batch that comes next, if it has arrived and is pinned. It stays where it is."""
        arrived = (each for each in self._ahead if each.done or self._in_order)
        batch = pending.response.batch if (pending := next(arrived, None)) else None
        return batch[0] if isinstance(batch, list) else None

    def room(self) -> int:
        """How many results as large as the recent ones may be held."""
        return EXTRA_BYTES // max(self._pool.batch_bytes, 1)

    def _wait(self) -> PendingWork:
        ahead, since = self._ahead, time.monotonic()
        while True:
            if ahead[0].done:
                return ahead.popleft()
            if not self._in_order and (ready := next((t for t in ahead if t.done), None)):
                ahead.remove(ready)
                return ready
            self._top_up(waiting=True)
            self._pool.collect(self._pool.enforce_timeout(ahead[0], since))

    def _top_up(self, waiting: bool = False) -> None:
        """Keep the set depth ahead. While the loop is kept waiting, leave no worker idle."""
        ahead, pool = self._ahead, self._pool
        while (len(ahead) < self._depth or self._rows_lacking > 0) and self._submit():
            pass
        if not (self._deepen and pool.batch_bytes):
            return
        limit = MOST_AHEAD * self._depth if waiting else self._grown
        limit = min(limit, self._depth + EXTRA_BYTES // pool.batch_bytes)
        while len(ahead) < limit and min(map(len, pool.queues)) < self._each and self._submit():
            self._grown = max(self._grown, len(ahead))

    def _rows_in(self, work: Any) -> int:
        return self._rows_wanted and (self._pool.reader.rows_in(work) or self._rows_wanted)

    def _submit(self) -> bool:
        try:
            planned = None if self._plan is None else next(self._plan, None)
        except Exception as error:  # A sampler's error comes after the batches before it.
            planned, self._planning_error = None, error
        if planned is None:
            self._plan = None
            return False
        self.send(*planned)
        return True
