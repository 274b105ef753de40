"""Engines that know the dataset's own state as of each batch, and can start from one."""

import pickle
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from time import monotonic
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from seekloader.loading.engine import InProcess, Pinner, unchanged
from seekloader.loading.fetch import Request, tell_dataset
from seekloader.loading.jobs import Job
from seekloader.loading.options import Options
from seekloader.loading.pool import Pool, Task
from seekloader.loading.workers import Workers


class Copy(NamedTuple):
    epoch: int
    """The latest that it was told of."""
    state: bytes


@dataclass
class Held:
    """What reading has made of the dataset's copies, as of the batch last handed over."""

    workers: dict[int, Copy] = field(default_factory=dict)
    """The workers whose copy has changed."""
    turn: int = 0
    """The worker that fetches the next batch."""
    midway: bytes | None = None
    """With no workers, the state from before a pass told the dataset of its epoch once more."""
    moves: bool = False
    """Whether reading has been seen to change the state."""


def snapshot(dataset: Any) -> bytes:
    return pickle.dumps(dataset.state_dict())


class _Watched:
    """Stands between the fetcher and the dataset, to load a state at the right moment."""

    def __init__(self, options: Options, states: dict[int, Copy], midway: bool) -> None:
        self.dataset, self._collate = options.dataset, options.collate_fn
        self._init, self._states, self._midway = options.worker_init_fn, states, midway
        self._number, self._batches = 0, 0
        self.unread: bytes | None = None
        """The state that this copy would have if it had never been read."""

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]

    @property
    def __getitems__(self) -> Any:
        return getattr(self.dataset, "__getitems__", None)

    def init_worker(self, number: int) -> None:
        self._number = number
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self._init is not None:
            self._init(number)

    def set_epoch(self, epoch: int) -> None:
        """The fetcher calls this before it reads. In mid-epoch, it must not undo a saved state."""
        saved = self._states.pop(self._number, None)
        pristine = saved is None and self.unread in (None, snapshot(self.dataset))
        told = saved is not None and self._midway and saved.epoch == epoch
        if saved is not None and not told:
            self.dataset.load_state_dict(pickle.loads(saved.state))
        tell_dataset(self.dataset, epoch)
        if saved is not None and told:
            self.dataset.load_state_dict(pickle.loads(saved.state))
        self.unread = snapshot(self.dataset) if pristine else b""

    def collate(self, samples: Any) -> tuple[Any, int, bytes | None]:
        batch, state = self._collate(samples), snapshot(self.dataset)
        self._batches += 1
        return batch, self._batches, None if state == self.unread else state


class StatefulInProcess:
    """Nothing is fetched ahead, so the dataset itself is always up to date."""

    def __init__(self, options: Options, held: Held) -> None:
        self._options, self._held = options, held

    def run(self, jobs: Iterator[Job]) -> Iterator[tuple[Job, Any]]:
        options, held = self._options, self._held
        first = list(islice(jobs, 1))
        midway = any(job.step.start for job in first)
        saved = {0: Copy(first[0].epoch, held.midway)} if midway and held.midway else {}
        watched = _Watched(options, saved, midway)
        held.midway = None
        fetched = InProcess(replace(options, dataset=watched)).run(chain(first, jobs))
        for found in islice(fetched, 1):
            held.moves = held.moves or watched.unread not in (b"", snapshot(options.dataset))
            yield found
        yield from fetched

    def close(self) -> None:
        pass


class StatefulWorkers(Workers):
    """The workers take strict turns, as torch's do, since a batch depends on its worker's past."""

    def __init__(self, options: Options, identity: tuple[int, int, int], held: Held) -> None:
        super().__init__(options, identity)
        self._held = held
        self._ahead: deque[tuple[Task, Job, int]] = deque()
        self._counts: list[int] = []

    def run(self, jobs: Iterator[Job]) -> Iterator[tuple[Job, Any]]:
        options, held = self._options, self._held
        depth = (options.prefetch_factor or 2) * options.num_workers
        pin = Pinner() if options.pin_memory else unchanged
        ahead, turn = self._ahead, held.turn
        if ahead:  # The workers have read on from the last batch handed over.
            ahead.clear()
            self.close()
        while True:
            while len(ahead) < depth and (job := next(jobs, None)) is not None:
                number = turn % options.num_workers if job.step.start else 0
                ahead.append((self._submit(job, number), job, number))
                turn = number + 1
            if not ahead:
                return
            task, job, number = ahead[0]
            batch, count, state = self._wait(task)
            if count != self._counts[number] + 1:
                self._start_over()
                continue
            ahead.popleft()
            self._counts[number], held.turn = count, number + 1
            if state is None:
                held.workers.pop(number, None)
            else:
                held.workers[number], held.moves = Copy(job.epoch, state), True
            yield job.with_substitutes(task.replaced) if task.replaced else job, pin(batch)

    def _submit(self, job: Job, number: int) -> Task:
        if self._pool is None:
            copy = _Watched(self._options, dict(self._held.workers), job.step.start > 0)
            hooks = {"collate_fn": copy.collate, "worker_init_fn": copy.init_worker}
            options = replace(self._options, dataset=copy, **hooks)  # type: ignore[arg-type]
            self._pool = Pool(options, self._base_seed())
            self._counts = [0] * options.num_workers
        task = Task(Request.of(job))
        self._pool.submit(task, number)
        return task

    def _wait(self, task: Task) -> Any:
        assert self._pool is not None
        since = monotonic()
        while not task.done:
            self._pool.collect(self._pool.enforce_timeout(task, since))
        if task.error is not None:
            raise task.error
        assert task.delivery is not None
        return task.delivery.open()

    def _start_over(self) -> None:
        """A worker was replaced by one that lacks its state. All start from the known ones."""
        jobs = [(job, number) for _, job, number in self._ahead]
        self._ahead.clear()
        self.close()
        self._ahead.extend((self._submit(job, number), job, number) for job, number in jobs)
