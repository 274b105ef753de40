"""Work that is sent when the source says so, since its plan depends on the replies."""

from collections import deque
from typing import Any

from seekloader.loading.executors.executor import Executor
from seekloader.loading.executors.prefetch import Prefetch
from seekloader.loading.executors.reader import Reader, Result
from seekloader.loading.options import Options


class Requests:
    """Results come in the order of sending. Without workers, the work is done only then."""

    def __init__(
        self,
        executor: Executor,
        options: Options,
        reader: Reader,
        seeds: tuple[int, ...],
        state: Any,
    ) -> None:
        self.workers = max(options.num_workers, 1)
        self.depth = 1 + (options.prefetch_factor or 0) * options.num_workers
        """How many steps to have under way, the one that the loop waits for included."""
        self._unread: deque[tuple[int, Any]] = deque()
        plan = iter(()) if options.num_workers else iter(self._unread.popleft, None)
        self._results = executor.run(options, reader, plan, seeds, [state] * self.workers)

    def send(self, worker: int, work: Any) -> None:
        if isinstance(self._results, Prefetch):
            self._results.send(worker, work)
        else:
            self._unread.append((worker, work))

    def __next__(self) -> Result:
        return next(self._results)
