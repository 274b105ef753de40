"""How far the workers run ahead of the loop."""

import time
from collections import deque
from typing import Any

from seekloader.workers.pool import Pool, Ticket
from seekloader.workers.reader import Plan, Result

MOST_AHEAD = 8
"""Behind a slow batch, prefetch grows to at most this many times its set depth..."""
EXTRA_BYTES = 2**27
"""...and by at most this many bytes."""


class Prefetch:
    """The results of one plan. Timing decides how early work is sent, never to whom."""

    def __init__(self, pool: Pool, plan: Plan, deepen: bool, shallow: bool = False) -> None:
        self._pool, self._deepen, self._in_order = pool, deepen, pool.options.in_order
        self._plan: Plan | None = plan
        self._planning_error: Exception | None = None
        self._each = pool.options.prefetch_factor or 2
        self._depth = self._grown = max(self._each * len(pool.queues) - shallow, 1)
        self._ahead: deque[Ticket] = deque()

    def __iter__(self) -> "Prefetch":
        return self

    def __next__(self) -> Result:
        self._pool.collect(0)
        self._top_up()
        if not self._ahead:
            raise self._planning_error or StopIteration
        ticket = self._wait()
        self._top_up()
        return ticket.result()

    def send(self, worker: int, work: Any) -> None:
        """Add to the work under way. Its result comes after that of the rest."""
        self._ahead.append(self._pool.submit(Ticket(worker, work)))

    def room(self) -> int:
        """How many results as large as the recent ones may be held."""
        return EXTRA_BYTES // max(self._pool.batch_bytes, 1)

    def _wait(self) -> Ticket:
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
        while len(ahead) < self._depth and self._submit():
            pass
        if not (self._deepen and pool.batch_bytes):
            return
        limit = MOST_AHEAD * self._depth if waiting else self._grown
        limit = min(limit, self._depth + EXTRA_BYTES // pool.batch_bytes)
        while len(ahead) < limit and min(map(len, pool.queues)) < self._each and self._submit():
            self._grown = max(self._grown, len(ahead))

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
