"""The calls that read a map-style dataset, and with `concurrency`, starting them early."""

import asyncio
import pickle
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from inspect import (
    CORO_CREATED,
    getattr_static,
    getcoroutinestate,
    iscoroutine,
    iscoroutinefunction,
)
from operator import getitem
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch.utils.data import StackDataset, Subset

from seekloader.objects.values import same
from seekloader.objects.walk import datasets_in
from seekloader.tables.jobs import Job
from seekloader.workers.concurrency import Calls, ReadPool
from seekloader.workers.guard import Stop
from seekloader.workers.options import Options
from seekloader.workers.reader import ReadContext


class Reads(NamedTuple):
    """Calls of the dataset, one for each argument."""

    function: Callable[[Any], Any]
    arguments: Sequence[Any]
    rows: int = 1
    """How many each call reads."""
    is_async: bool = False


class DatasetMethods:
    """How a dataset is called. With `one_by_one`, even `__getitems__` gets a row at a time."""

    def __init__(self, options: Options, one_by_one: bool) -> None:
        dataset, self._one_by_one = options.dataset, one_by_one
        needs_rows = options.concurrency is not None or options.transform is not None
        self.read_many: Callable[[list[Any]], Any] | None = None
        if options.batching and not (needs_rows and reads_row_by_row(dataset)):
            self.read_many = getattr(dataset, "__getitems__", None) or None
        self.read_one: Callable[[Any], Any] = partial(getitem, dataset)
        """It gives a row, or if there is `read_many`, a list of one."""
        if (read_many := self.read_many) is not None:
            self.read_one = lambda index: read_many([index])
        elif type(method := getattr_static(type(dataset), "__getitem__", None)) is FunctionType:
            self.read_one = MethodType(method, dataset)  # Python calls this with less work.
        self._is_async = _is_async(dataset, "__getitem__" if read_many is None else "__getitems__")
        if options.concurrency is not None and not self._is_async and may_be_async(dataset):
            self.read_one = partial(_read_parts, self.read_one)
            self.read_many = read_many and partial(_read_parts, read_many)

    def singly(self, indices: list[Any]) -> Reads:
        return Reads(self.read_one, indices, 1, self._is_async)

    def together(self, indices: list[Any]) -> Reads:
        assert self.read_many is not None
        return Reads(self.read_many, [list(indices)], max(len(indices), 1), self._is_async)

    def first_reads(self, job: Job) -> Reads:
        """They are all that the job needs, unless a row fails."""
        is_single = self.read_many is None or self._one_by_one
        return self.singly(job.indices) if is_single else self.together(job.indices)


class ConcurrentReads:
    """One fetcher's reads in a `ReadPool`. Only the order in which their results are taken counts.

    Args:
        knows_epoch: Whether rows may depend on the epoch that the dataset was told last.
        stateful: The dataset, if it has a state. Then nothing is read early, so that a change of
            that state can be put down to the reads of one batch.
    """

    def __init__(self, knows_epoch: bool, stateful: Any) -> None:
        self._knows_epoch, self._stateful = knows_epoch, stateful
        self._coming: deque[Job] = deque()
        self._started: deque[tuple[Job, Calls]] = deque()  # they come before `_coming`
        self._own: Calls | None = None  # of the job whose turn it is
        self._pool: ReadPool | None = None
        self._has_searched = False

    def begin(
        self, job: Job, context: ReadContext, methods: DatasetMethods, was_told: bool
    ) -> None:
        """It is the job's turn. If the dataset `was_told` an epoch, early reads are void."""
        self._job, self._context, self._reads_of = job, context, methods.first_reads
        pool = context.pool()
        if pool is not self._pool or (was_told and self._knows_epoch):
            self._pool, self._has_searched = pool, False
            self._void()
            if self._knows_epoch and pool.guard is not None:
                pool.guard.search()  # `set_epoch` may have made generators.
        self._state = self._snapshot()
        self._own = self._take(job) or pool.start(*self._reads_of(job))
        self._start_coming()

    def results(self, reads: Reads) -> Callable[[Any], Any]:
        """Wait for them. What it returns gives the next result each time, or raises its error."""
        assert self._pool is not None
        pool, calls, self._own = self._pool, self._own, None
        calls = calls or pool.start(*reads, urgent=True)
        pool.wait(calls, self._start_coming)
        if not self._has_searched:
            self._has_searched = True
            if pool.guard is not None and pool.guard.search():  # The first reads have made one.
                self._void()
                return self.results(reads)
        if not _same_state(self._state, self._snapshot()):
            raise Stop(
                ValueError(
                    f"Reading changes the state_dict() of {type(self._stateful).__name__}, so its "
                    "rows and its saved state depend on the order of the reads, which concurrency "
                    "does not keep. Use num_workers in place of concurrency."
                )
            )
        return lambda _: next(calls)

    def _take(self, job: Job) -> Calls | None:
        """The job's early reads, if any. Jobs before it have failed before their turn began."""
        while self._started:
            started, calls = self._started.popleft()
            if started is job:
                return calls
        while self._coming and self._coming.popleft() is not job:
            pass
        return None

    def _start_coming(self) -> None:
        if self._stateful is not None:
            return
        assert self._pool is not None
        coming = self._coming
        coming += self._context.upcoming()
        while coming and not (self._knows_epoch and coming[0].epoch_key != self._job.epoch_key):
            self._started.append((coming[0], self._pool.start(*self._reads_of(coming[0]))))
            coming.popleft()

    def _void(self) -> None:
        assert self._pool is not None
        self._pool.cancel()
        while self._started:
            self._coming.appendleft(self._started.pop()[0])

    def _snapshot(self) -> bytes:
        return b"" if self._stateful is None else pickle.dumps(self._stateful.state_dict())


def _same_state(one: bytes, other: bytes) -> bool:
    return one == other or same(pickle.loads(one), pickle.loads(other))


def reads_row_by_row(dataset: Any) -> bool:
    """Whether it has no `__getitems__`, or only that of torch's wrappers, which loops over rows."""
    if _is_stock(dataset, Subset):
        return reads_row_by_row(dataset.dataset)
    if _is_stock(dataset, StackDataset):
        parts = dataset.datasets
        return all(map(reads_row_by_row, parts.values() if isinstance(parts, dict) else parts))
    return not getattr(dataset, "__getitems__", None)


def _is_async(dataset: Any, method: str) -> bool:
    """Whether calling its method is sure to do nothing but make a coroutine."""
    while _is_stock(dataset, Subset):
        dataset = dataset.dataset
    return iscoroutinefunction(getattr(type(dataset), method, None))


def may_be_async(dataset: Any) -> bool:
    """Whether it, or a dataset that it wraps, is read by an `async def`."""
    for part in datasets_in(dataset):
        named = part.datasets if isinstance(part, StackDataset) else None
        if isinstance(named, dict) and any(map(may_be_async, named.values())):
            return True
        if _is_async(part, "__getitem__") or _is_async(part, "__getitems__"):
            return True
    return False


def _read_parts(read: Callable[[Any], Any], argument: Any) -> Any:
    """A wrapper such as `StackDataset` gives the coroutines of its parts inside its own result."""
    result = read(argument)
    return _awaited(result) if not iscoroutine(result) and _coroutines_in(result) else result


def _coroutines_in(value: Any) -> list[Any]:
    if type(value) in (list, tuple, dict):
        parts = value.values() if type(value) is dict else value
        return [found for part in parts for found in _coroutines_in(part)]
    return [value] if iscoroutine(value) else []


async def _awaited(result: Any) -> Any:
    def filled(value: Any) -> Any:
        if type(value) is dict:
            return {key: filled(part) for key, part in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(filled, value))
        return values[value] if iscoroutine(value) else value

    coroutines = _coroutines_in(result)
    outcomes = await asyncio.gather(*coroutines, return_exceptions=True)  # None is left running.
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    values = dict(zip(coroutines, outcomes, strict=True))
    return filled(result)


def refuse_coroutines(rows: Any) -> None:
    """Unless `collate_fn` has run them, which is how it is done with torch's loader."""
    unread = [row for row in _coroutines_in(rows) if getcoroutinestate(row) == CORO_CREATED]
    for row in unread:
        row.close()
    if unread:
        raise Stop(
            TypeError(
                "This dataset is read by an `async def`, which needs an event loop. Pass "
                "concurrency=64, or however many rows are to be read at a time."
            )
        )


def _is_stock(dataset: Any, wrapper: Any) -> bool:
    methods = ("__getitem__", "__getitems__")
    return all(getattr(type(dataset), name, None) is getattr(wrapper, name) for name in methods)
