"""Asks on their way to the workers, and their answers on the way back."""

import math
from collections import Counter, defaultdict, deque
from typing import Any

from seekloader.sharded.bundles import unbundle
from seekloader.sharded.reader import Answer, Ask
from seekloader.workers.executor import Executor
from seekloader.workers.options import Options
from seekloader.workers.pool import Prefetch
from seekloader.workers.reader import Reader

Answered = tuple[Ask, Answer, dict[int, Any]]
"""With the samples by index."""


class Requests:
    """Answers come in the order of asking. Without workers, the work is done only then.

    A worker cannot answer while it is inside a long call of `read`, and every step needs every
    worker. So where windows are slow to read, several steps go into each message, until about a
    window is under way. The loop and the other workers then go on meanwhile.
    """

    def __init__(
        self, executor: Executor, options: Options, reader: Reader, seeds: tuple[int, ...], run: Any
    ) -> None:
        self.workers = max(options.num_workers, 1)
        self._messages = (options.prefetch_factor or 2) * options.num_workers
        self._unread: deque[tuple[int, Any]] = deque()
        plan = iter(()) if options.num_workers else iter(self._unread.popleft, None)
        self._results = executor.run(options, reader, plan, seeds, [run] * self.workers)
        self._order: deque[int] = deque()  # the worker of each ask
        self._held: dict[int, list[Ask]] = defaultdict(list)
        self._away = Counter[int]()  # messages, by worker
        self._arrived: dict[int, deque[Answered]] = defaultdict(deque)
        self._steps_held, self._group, self._slow_window = 0, 1, 0
        self._trial = 1  # messages with samples to come back before their size is known

    @property
    def depth(self) -> int:
        """How many steps to have under way, the one that the loop waits for included."""
        return (self._messages + 1) * self._group

    def send(self, asks: list[tuple[int, Ask]], pace: float) -> None:
        """One step's asks, each with its worker. `pace` is the samples that a lane gives a step."""
        for worker, ask in asks:
            self._order.append(worker)
            self._held[worker].append(ask)
        self._steps_held += 1
        if self._steps_held < self._group:
            return
        self._flush()
        if isinstance(self._results, Prefetch) and not self._trial:
            wanted = math.ceil(self._slow_window / pace / self._messages)
            fits = self._group * self._results.room() // ((self._messages + 1) * self.workers)
            if (group := max(min(wanted, fits), 1)) > self._group:
                self._group, self._trial = group, self._away.total() + self.workers

    def receive(self) -> Answered:
        worker = self._order.popleft()
        while not self._arrived[worker]:
            if not self._away[worker]:
                self._flush()
            result = next(self._results)
            self._away[result.worker] -= 1
            if self._trial and any(ask.indices for ask in result.work):
                self._trial -= 1
            samples = iter(unbundle(result.holder.pop()))
            for ask, answer in zip(result.work, result.note, strict=True):
                own = {index: next(samples) for index in ask.indices if index not in answer.failed}
                self._arrived[result.worker].append((ask, answer, own))
                self._slow_window = max(self._slow_window, answer.slow_window)
        return self._arrived[worker].popleft()

    def slow_down(self) -> None:
        """What was under way has been thrown away, as it may be again."""
        self._group, self._slow_window = 1, 0

    def _flush(self) -> None:
        for worker, asks in self._held.items():
            self._away[worker] += 1
            if isinstance(self._results, Prefetch):
                self._results.send(worker, asks)
            else:
                self._unread.append((worker, asks))
        self._held, self._steps_held = defaultdict(list), 0
