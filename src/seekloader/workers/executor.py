"""Where a source's work is done: in the loop's own process, or in workers."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from seekloader.objects.values import copy_of, same
from seekloader.orders.keys import derive_key
from seekloader.ranks.seed import DrawnSeed
from seekloader.seeding.rng import borrowing
from seekloader.workers.collate import Pinner
from seekloader.workers.concurrency import ReadPool
from seekloader.workers.options import Options
from seekloader.workers.pool import Pool, Prefetch
from seekloader.workers.reader import Plan, Reader, Result


class Executor:
    """One for each loader. A copy of it has no workers."""

    def __init__(self) -> None:
        self.ahead: tuple[object, Iterator[Result]] | None = None
        """The results that a source has left running for its next pass, after a key that says
        what they were planned for. They end with the workers."""
        self.drawn: DrawnSeed | None = None
        """The loader's seed, until the first run. Its draw is the one that torch's loader makes."""
        self._pool: Pool | None = None
        self._prefetch: Callable[[], Prefetch | None] = lambda: None  # weakly, the latest
        self._reads: ReadPool | None = None  # in this process
        self._forget_reads: Callable[[], object] = bool
        self._pid = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return Executor, ()

    def begin(self, options: Options) -> None:
        """A pass begins. Workers stay only if they persist and nothing has changed."""
        self._end_reads()
        pool, forked, self._pid = self._pool, self._pid != os.getpid(), os.getpid()
        if pool and (forked or not options.persistent_workers or not options.same_as(pool.options)):
            self.stop()

    def run(
        self,
        options: Options,
        reader: Reader,
        plan: Plan,
        seeds: tuple[int, ...],
        states: Sequence[Any] | None = None,
        in_workers: bool = False,
        deepen: bool = False,
        shallow: bool = False,
    ) -> Iterator[Result]:
        """The results of `plan`, in its order. What an earlier call fetched ahead is discarded.

        Args:
            reader: New workers get a copy of it. Those that are running keep theirs.
            seeds: What the seeds of new workers are derived from.
            states: Each reader's state to start from, if the work depends on it. There are then as
                many workers as states, if any.
            in_workers: Whether to have workers even if `num_workers` is 0.
            deepen: Whether the plan may be read further ahead than torch would: for `concurrency`,
                and while the loop waits for a slow batch.
            shallow: Whether to keep one piece of work fewer under way, as the plan reads one ahead.
        """
        self.ahead, count = None, options.num_workers if states is None else len(states)
        drawn, self.drawn = self.drawn, None
        options.timings.reads_ahead = deepen or isinstance(options.dataset, IterableDataset)
        # Twice the rows in flight, so that a batch's last read does not leave the others idle.
        rows_ahead = 2 * (options.concurrency or 0) * deepen
        if count <= 1 and not (options.num_workers or in_workers):
            context = _InlineContext(options.dataset, partial(self._read_pool, options))
            if rows_ahead:
                plan = context.read_ahead(plan, reader, rows_ahead)
            return _run_inline(options, reader, plan, states and states[0], context)
        if self._pool is not None and len(self._pool.queues) != count:
            self.stop()
        if self._pool is None:
            self._pool = Pool(options, reader, count, _base_seed(options, seeds, drawn))
        self._pool.start(states)
        prefetch = Prefetch(
            self._pool, plan, deepen and options.rng is not None, shallow, rows_ahead
        )
        self._prefetch = weakref.ref(prefetch)
        return prefetch

    def next_batch(self) -> Any:
        """What workers have made for the next result, if that is known without a wait."""
        return None if (prefetch := self._prefetch()) is None else prefetch.next_batch()

    def load(self, worker: int) -> int:
        """How much work a worker has yet to do."""
        return 0 if self._pool is None else len(self._pool.queues[worker])

    def end(self, in_use: bool = False) -> None:
        """A pass is over, though its last batch may be `in_use`."""
        self._end_reads()
        pool = self._pool
        # A CUDA tensor lives only as long as the worker that made it. Forked workers make none.
        if pool and not pool.options.persistent_workers and (pool.forks or not in_use):
            self.stop()

    def stop(self) -> None:
        pool, self._pool, self.ahead = self._pool, None, None
        if pool is not None:
            pool.close()
        self._end_reads()

    def _read_pool(self, options: Options) -> ReadPool:
        if self._reads is None or self._reads.is_stopped:
            self._reads = ReadPool(options, weakref.ref(self))
            self._forget_reads = weakref.finalize(self, self._reads.stop).detach
        return self._reads

    def _end_reads(self) -> None:
        if self._reads is not None:
            self._reads.stop()  # If Ctrl-C cuts this short, the next call finishes it.
            self._reads = None
            self._forget_reads()


def _base_seed(options: Options, seeds: tuple[int, ...], drawn: DrawnSeed | None) -> int:
    if options.rng is None and drawn and drawn.value == seeds[0] and not drawn.is_shared:
        return seeds[0]
    generator = options.generator
    if options.rng is not None:
        # Without a generator, torch draws the workers' seeds from the loop's stream.
        generator = torch.Generator().manual_seed(derive_key(*seeds, "workers"))
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


class _Kept(NamedTuple):
    batch: Any
    copy: Any


class _InlineContext:
    """The `ReadContext` in the loop's own process."""

    def __init__(self, dataset: Any, pool: Callable[[], ReadPool]) -> None:
        self._dataset, self._pool = dataset, pool
        self._new: deque[Any] = deque()

    def keep(self, batch: Any, fresh: bool) -> Any:
        return batch if fresh else _Kept(batch, copy_of(batch, shared=self._dataset))

    def heartbeat(self) -> None:
        pass

    def pool(self) -> ReadPool:
        return self._pool()

    def upcoming(self) -> Sequence[Any]:
        new, self._new = self._new, deque()
        return new

    def read_ahead(self, plan: Plan, reader: Reader, rows: int) -> Plan:
        """The same plan, with work for so many `rows` always `upcoming`."""
        ahead: deque[tuple[int, Any]] = deque()
        rows_ahead, error = 0, None
        while True:
            while error is None and (not ahead or rows_ahead - reader.rows_in(ahead[0][1]) < rows):
                try:
                    worker, work = next(plan)
                except Exception as raised:  # A sampler's error comes after the batches before it.
                    error = raised
                    break
                ahead.append((worker, work))
                self._new.append(work)
                rows_ahead += reader.rows_in(work) or rows
            if not ahead:
                break
            worker, work = ahead.popleft()
            rows_ahead -= reader.rows_in(work) or rows
            if self._new and self._new[0] is work:
                self._new.popleft()
            yield worker, work
        if error is not None and not isinstance(error, StopIteration):
            raise error


def _run_inline(
    options: Options, reader: Reader, plan: Plan, state: Any, context: _InlineContext
) -> Iterator[Result]:
    """Do each piece of work when its result is asked for."""
    borrows = options.rng is not None and reader.draws
    read = partial(borrowing, reader.read) if borrows else reader.read
    pin, timed_read = Pinner() if options.pin_memory else None, options.timings.timed_read
    options.timings.begin(is_threaded=options.concurrency is not None)
    reader.start(state)

    def results(state: Any) -> Iterator[Result]:
        """As a generator, it turns a stray StopIteration into an error."""
        for worker, work in plan:
            batch, update, note = timed_read(read, work, context)
            if type(batch) is _Kept:
                # The loop gets the dataset's very objects, unless they were overwritten.
                batch = batch.batch if same(batch.batch, batch.copy) else batch.copy
            holder = [batch if pin is None else pin(batch)]
            if update is not None:
                state = reader.follow(state, update)
            del batch
            yield tuple.__new__(Result, (work, worker, holder, state, note))

    return results(state)
