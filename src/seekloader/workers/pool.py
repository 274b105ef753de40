"""A set of workers that keeps itself whole: work goes in, and each piece gets an outcome."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from seekloader.errors import warn
from seekloader.workers.options import Options
from seekloader.workers.pinning import Pinner
from seekloader.workers.process import Outcome, Worker, end_all, listen
from seekloader.workers.reader import Reader, Result
from seekloader.workers.serving import Role

ATTEMPTS = 3
"""How many workers one batch may cost."""
_CHECK_EVERY = 1.0
_START_UP = 120.0  # seconds; a spawned worker imports the whole program


class Ticket:
    """A piece of work, and in the end its outcome."""

    def __init__(self, worker: int, work: Any) -> None:
        self.worker, self.work = worker, work
        self.failures, self.wanted, self.done = 0, True, False
        self.outcome, self.state = Outcome(), None

    def result(self) -> Result:
        outcome = self.outcome
        if outcome.error is not None:
            raise outcome.error
        return Result(self.work, self.worker, outcome.holder(), self.state, outcome.note)


class Pool:
    """Workers are started and replaced only in the loop's thread, while it asks for a batch."""

    def __init__(self, options: Options, reader: Reader, count: int, base_seed: int) -> None:
        self.options, self._reader = options, reader
        self._context = options.multiprocessing_context or torch.multiprocessing.get_context()
        self.forks = self._context.get_start_method() == "fork"
        self.queues: list[deque[Ticket]] = [deque() for _ in range(count)]
        """What each worker has been asked for. It is working on the first."""
        self.batch_bytes = 0
        """About the size of the largest recent batch."""
        self._states: list[Any] | None = None  # as of each worker's latest reply
        self._roles = [Role(number, count, base_seed) for number in range(count)]
        self._workers: list[Worker | None] = [None] * count
        self._checked_at = time.monotonic()
        self.close: Callable[[], object] = weakref.finalize(self, end_all, self._workers)
        for number in range(count):
            self._worker(number)
        self._news = _pin_in_thread(self._workers) if options.pin_memory else None

    def start(self, states: Sequence[Any] | None) -> None:
        """Give up the work that is under way, and have the readers go on from `states`."""
        self._states = None if states is None else list(states)
        for number, worker in enumerate(self._workers):
            for ticket in self.queues[number]:
                ticket.wanted = False
            if worker is not None and states is not None:
                worker.start_from(states[number])

    def submit(self, ticket: Ticket) -> Ticket:
        self._worker(ticket.worker).ask(ticket.work)
        self.queues[ticket.worker].append(ticket)
        return ticket

    def collect(self, wait: float) -> None:
        """Settle the tickets that have been answered, after up to `wait` seconds for news."""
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
                self._settle(self.queues[worker.role.id].popleft(), worker.inbox.popleft())
            if gone:
                self._replace(worker, None)

    def enforce_timeout(self, ticket: Ticket, waiting_since: float) -> float:
        """Replace the ticket's worker if it has kept the loop waiting. Returns the time left."""
        timeout, worker = self.options.timeout, self._workers[ticket.worker]
        if not timeout or worker is None:
            return _CHECK_EVERY
        allowed = timeout if worker.started else max(timeout, _START_UP)
        left = max(waiting_since, worker.heard_at) + allowed - time.monotonic()
        if left <= 0:
            self._replace(worker, f"timed out after {allowed} seconds")
        return max(left, 0)

    def _worker(self, number: int) -> Worker:
        worker = self._workers[number]
        if worker is None:
            worker = Worker(self._context, self.options, self._reader, self._roles[number])
            self._workers[number] = worker
            if self._states is not None:
                worker.start_from(self._states[number])
        return worker

    def _settle(self, ticket: Ticket, outcome: Outcome) -> None:
        ticket.outcome, ticket.done = outcome, True
        if ticket.wanted and outcome.error is None:
            self.batch_bytes = max(outcome.size, self.batch_bytes * 15 // 16, 1)
            if (states := self._states) is not None:
                ticket.state = self._reader.follow(states[ticket.worker], outcome.update)
                states[ticket.worker] = ticket.state

    def _replace(self, worker: Worker, offence: str | None) -> None:
        """Bury a worker and ask again for its batches. Its successor starts when it is needed."""
        number, queue = worker.role.id, self.queues[worker.role.id]
        self._workers[number] = None
        if self._states is None:  # A reader with a state may have to repeat its draws to reach it.
            self._roles[number] = worker.role._replace(restarts=worker.role.restarts + 1)
        fate = worker.end(grace=0 if offence else 2.0)
        what = f"DataLoader worker {number} (pid {worker.process.pid}) {offence or fate}"
        tickets = [ticket for ticket in queue if ticket.wanted]
        blamed = queue[0] if queue and queue[0].wanted else None
        queue.clear()
        loss = "no batch is lost"
        if blamed is not None:
            blamed.failures += 1
            batch, step = self._reader.name(blamed.work), getattr(blamed.work, "number", None)
            loss = f"{batch if step is None else f'step {step}'} is fetched again"
            if blamed.failures == ATTEMPTS:
                # Later work of this worker's is never asked for, since the error comes first.
                self._settle(blamed, Outcome(error=_given_up(what, batch, worker.started)))
                return
        for ticket in tickets:
            self.submit(ticket)
        warn(f"{what}. It is replaced, and {loss}.")


def _pin_in_thread(workers: list[Worker | None]) -> threading.Event | None:
    """Receive and pin batches as they arrive, while the loop trains. The event tells of each."""
    pin, news = Pinner(), threading.Event()
    if not torch.accelerator.is_available():
        return None
    device = torch.accelerator.current_device_index()

    def receive() -> None:
        torch.set_num_threads(1)  # for this thread alone
        torch.accelerator.set_device_index(device)
        while workers:  # Closing the pool empties the list.
            listen([worker for worker in workers if worker is not None], 0.05, pin, news.set)

    threading.Thread(target=receive, name="seekloader-pin_0", daemon=True).start()
    return news


def _given_up(what: str, batch: str, started: bool) -> RuntimeError:
    advice = (
        "Read those rows with num_workers=0 to find the cause, or pass over them with "
        "loader.skip()."
        if started
        else "The worker ended while it was starting: see its output above."
    )
    return RuntimeError(
        f"{what}. That makes {ATTEMPTS} failed attempts to fetch {batch}. The loader stays before "
        f"that batch. {advice}"
    )
