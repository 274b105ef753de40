"""Fetching in workers: how far ahead, by which worker, and in what order it is handed over."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from seekloader.core.keys import derive_key
from seekloader.loading.engine import Pinner
from seekloader.loading.fetch import Request
from seekloader.loading.jobs import Job
from seekloader.loading.options import Options
from seekloader.loading.pool import Pool, Task
from seekloader.loading.transport import Delivery

MOST_AHEAD = 8
"""Behind a slow batch, prefetch grows to at most this many times its set depth..."""
EXTRA_BYTES = 2**27
"""...and by at most this many bytes."""


class Workers:
    """`identity` is (seed, epoch, rank). It seeds the workers themselves, at their start."""

    def __init__(self, options: Options, identity: tuple[int, int, int]) -> None:
        self._options, self._identity = options, identity
        self._pool: Pool | None = None
        self._pinning: _Pinning | None = None

    def run(self, jobs: Iterator[Job]) -> Iterator[tuple[Job, Any]]:
        if self._pool is None:
            self._pool = Pool(self._options, self._base_seed())
            if self._options.pin_memory:
                self._pinning = _Pinning.if_possible()
        for queue in self._pool.queues:
            for task in queue:
                task.wanted = False
        return _Run(self._options, self._pool, self._pinning, jobs)

    def close(self) -> None:
        pool, pinning, self._pool, self._pinning = self._pool, self._pinning, None, None
        if pinning is not None:
            pinning.close()
        if pool is not None:
            pool.close()

    def _base_seed(self) -> int:
        generator = self._options.generator
        if self._options.rng is not None:
            # Without a generator, torch draws the workers' seeds from the loop's stream.
            generator = torch.Generator().manual_seed(derive_key(*self._identity, "workers"))
        device = "cpu" if generator is None else generator.device
        return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


class _Run:
    """The batches of one stream of jobs."""

    def __init__(
        self, options: Options, pool: Pool, pinning: "_Pinning | None", jobs: Iterator[Job]
    ) -> None:
        self._pool, self._pinning = pool, pinning
        self._jobs: Iterator[Job] | None = jobs
        self._planning_error: Exception | None = None
        self._in_order = options.in_order
        # Unseeded, a batch's noise depends on its worker, so they take turns as torch's do.
        self._in_turn = options.rng is None and options.in_order
        self._each = options.prefetch_factor or 2
        self._depth = self._grown = self._each * options.num_workers
        self._batch_bytes = 0
        self._turn, self._epoch = 0, -1
        self._ahead: deque[tuple[Task, Job]] = deque()
        self._pinned: dict[Task, Future[Any]] = {}

    def __iter__(self) -> "_Run":
        return self

    def __next__(self) -> tuple[Job, Any]:
        self._collect(0)
        self._top_up()
        if not self._ahead:
            raise self._planning_error or StopIteration
        task, job = self._wait()
        if task.error is not None:
            raise task.error
        self._top_up()
        assert task.delivery is not None
        batch = self._pinned.pop(task).result() if self._pinning else task.delivery.open()
        return job.with_substitutes(task.replaced) if task.replaced else job, batch

    def _wait(self) -> tuple[Task, Job]:
        ahead, since = self._ahead, time.monotonic()
        while True:
            if ahead[0][0].done:
                return ahead.popleft()
            if not self._in_order and (ready := next((e for e in ahead if e[0].done), None)):
                ahead.remove(ready)
                return ready
            self._top_up(waiting=True)
            self._collect(self._pool.enforce_timeout(ahead[0][0], since))

    def _collect(self, wait: float) -> None:
        for task in self._pool.collect(wait):
            if task.wanted and task.delivery is not None:
                self._batch_bytes = max(task.delivery.size, self._batch_bytes * 15 // 16, 1)
                if self._pinning is not None:
                    self._pinned[task] = self._pinning.submit(task.delivery)

    def _top_up(self, waiting: bool = False) -> None:
        """Keep the set depth ahead. While the loop is kept waiting, leave no worker idle."""
        ahead, queues = self._ahead, self._pool.queues
        while len(ahead) < self._depth and self._submit():
            pass
        if self._in_turn or not self._batch_bytes:
            return
        limit = MOST_AHEAD * self._depth if waiting else self._grown
        limit = min(limit, self._depth + EXTRA_BYTES // self._batch_bytes)
        while len(ahead) < limit and min(map(len, queues)) < self._each and self._submit():
            self._grown = max(self._grown, len(ahead))

    def _submit(self) -> bool:
        try:
            job = None if self._jobs is None else next(self._jobs, None)
        except Exception as error:  # A sampler's error comes after the batches before it.
            job, self._planning_error = None, error
        if job is None:
            self._jobs = None
            return False
        if job.epoch != self._epoch:
            self._turn, self._epoch = 0, job.epoch
        queues = self._pool.queues
        number = self._turn % len(queues)
        if queues[number] and not self._in_turn:
            loads = list(map(len, queues))
            if (least := min(loads)) < loads[number]:
                number = loads.index(least)
        self._turn = number + 1
        task = Task(Request.of(job))
        self._pool.submit(task, number)
        self._ahead.append((task, job))
        return True


class _Pinning:
    """Opens and pins the batches that have arrived, in a thread, while the loop trains."""

    def __init__(self, pin: Pinner) -> None:
        self._pin = pin
        device = torch.accelerator.current_device_index()
        self._thread = ThreadPoolExecutor(1, "seekloader-pin", _prepare_thread, (device,))

    @classmethod
    def if_possible(cls) -> "_Pinning | None":
        pin = Pinner()  # It warns if there is no accelerator.
        return cls(pin) if torch.accelerator.is_available() else None

    def submit(self, delivery: Delivery) -> Future[Any]:
        return self._thread.submit(lambda: self._pin(delivery.open()))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def _prepare_thread(device: int) -> None:
    torch.set_num_threads(1)  # for this thread alone
    torch.accelerator.set_device_index(device)
