"""Jobs: the batches that this rank is to fetch, planned from the cursor on."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

from seekloader.orders.dealing import Layout, SampleQueue, Step
from seekloader.orders.order import PureEpoch
from seekloader.samplers.traversal import Traversal
from seekloader.sources.epochs import Shifts
from seekloader.state.history import Place
from seekloader.workers.reader import Plan

_FEWEST_SPARES, _LONGEST_RUN = 16, 16


class Job(NamedTuple):
    """One batch to fetch. It holds all that the result depends on, so it can be fetched again."""

    seed: int
    epoch: int
    number: int
    """The step's number in the whole run."""
    span: Step
    indices: list[Any]
    positions: range
    padding: int
    spares: Sequence[Any] = ()
    """Indices to try in place of rows that cannot be read."""
    shifts: Shifts = ()

    @property
    def epoch_key(self) -> tuple[int, int, Shifts]:
        return self.seed, self.epoch, self.shifts

    def __reduce__(self) -> tuple[Any, ...]:
        """As plain values, since each class in a pickle costs more than a batch's indices."""
        seed, epoch, number, span, indices, at, padding, spares, shifts = self
        positions, rest = (at.start, at.stop, at.step), (padding, spares, shifts)
        return _job, ((seed, epoch, number), tuple(span), indices, positions, rest)


def _job(when: Any, span: Any, indices: list[Any], positions: Any, rest: Any) -> Job:
    return Job._make((*when, Step._make(span), indices, range(*positions), *rest))


class Dealing(NamedTuple):
    """How an order is cut into steps, and which part of each is this process's."""

    layout: Layout
    rank: int


def plan_jobs(
    traversal: Traversal,
    dealing: Dealing,
    place: Place,
    counts_batches: bool,
    endless: bool,
    spares: bool,
) -> Iterator[Job]:
    """The jobs from `place` to its epoch's end, or through all later epochs if `endless`."""
    seed, number, backlog = traversal.binding.seed, place.step, place.backlog

    def jobs_of_epoch(queue: SampleQueue) -> Iterator[Job]:
        nonlocal number, backlog
        for step, rank_slice in queue.steps(*dealing):
            if rank_slice is not None:
                if counts_batches:
                    rank_slice = rank_slice._replace(indices=list(rank_slice.indices[0]))
                yield Job(seed, place.epoch, number, step, *rank_slice)
            number += 1
            if step.backlog:
                backlog = backlog.after(step.backlog)

    while True:
        queue = traversal.queue(place)
        jobs, job, order = jobs_of_epoch(queue), None, queue.epoch
        if spares:
            own_batches = counts_batches or not dealing.layout.batch_size
            if isinstance(order, PureEpoch) and order.length and not own_batches:
                jobs = _with_distant_spares(jobs, copy.copy(order))
            else:
                jobs = _with_near_spares(jobs, own_batches)
        for job in jobs:
            yield job
        if not endless or job is None:
            return
        place = Place(place.epoch + 1, backlog=backlog, edits=place.edits)


def in_turns(jobs: Iterator[Job], workers: int, turn: int = 0) -> Plan:
    """Give the workers a job each in turn, as torch does. Each new epoch starts at the first."""
    epoch = None
    for job in jobs:
        if epoch not in (None, job.epoch):
            turn = 0
        yield turn % workers, job
        turn, epoch = turn + 1, job.epoch


def in_runs(plan: Plan) -> Plan:
    """The same, worked out several jobs at a time. Reading between two empties the CPU's caches."""
    sizes = chain((1, 1, 4), repeat(_LONGEST_RUN))
    return chain.from_iterable(iter(lambda: list(islice(plan, next(sizes))), []))


def to_the_idle(jobs: Iterator[Job], workers: int, load: Callable[[int], int]) -> Plan:
    return ((min(range(workers), key=load), job) for job in jobs)


class OwedJobs:
    """With `in_order=False`, which of an epoch's jobs have not been handed over.

    The cursor only counts the others, so it cannot say where to go on after an error.
    """

    def __init__(self) -> None:
        self._owed: dict[int, Job] = {}
        self._unplanned = 0
        self._at: tuple[int, int, int] | None = None  # the cursor that they are owed at
        self._offered: tuple[int, tuple[int, int, int]] | None = None

    def jobs(self, place: Place, from_cursor: Iterator[Job]) -> Iterator[Job]:
        """Those that are left, with the cursor at `place`."""
        self._count_offer(place)
        if self._at != place.point:
            self._owed, self._unplanned, self._at = {}, place.step, place.point
        yield from list(self._owed.values())
        for job in from_cursor:
            if job.number >= self._unplanned:
                self._owed[job.number], self._unplanned = job, job.number + 1
                yield job

    def offer(self, job: Job, place: Place, span: Step) -> None:
        """`job` is done with once the cursor has moved from `place` over `span`."""
        self._count_offer(place)
        self._offered = job.number, place.after(span).point

    def _count_offer(self, place: Place) -> None:
        if self._offered is not None and self._offered[1] == place.point:
            del self._owed[self._offered[0]]
            self._at = place.point
        self._offered = None


# Substitutes come from the order and never from the whole dataset, of which the sampler may be
# holding a part out.


def _with_distant_spares(jobs: Iterator[Job], order: PureEpoch) -> Iterator[Job]:
    """Each sample's spare is the one half an epoch away, on any layout."""
    length = order.length
    for job in jobs:
        positions = job.positions
        spares: list[Any] = []
        while len(spares) < len(positions):
            start = (positions[len(spares)] + length // 2) % length
            spares += order.take(
                range(start, length, positions.step)[: len(positions) - len(spares)]
            )
        if len(spares) < _FEWEST_SPARES:
            spares += order.take(range(start, length, positions.step)[1:_FEWEST_SPARES])
        yield job._replace(spares=spares + job.indices)


def _with_near_spares(jobs: Iterator[Job], own_batches: bool) -> Iterator[Job]:
    """For orders that cannot be read at will, the spares are the neighbouring batches."""
    waiting: deque[Job] = deque(islice(jobs, 1))
    before: list[Any] = []
    while waiting:
        job = waiting.popleft()
        own, after = job.indices, [index for job in waiting for index in job.indices]
        while len(after) < _FEWEST_SPARES and (following := next(jobs, None)):
            waiting.append(following)
            after += following.indices
        # A sampler that makes its own batches may have chosen their rows to fit together.
        if own_batches and len(own) > 1:
            yield job._replace(spares=own[1:] + own[:1] + after + before)
        else:
            yield job._replace(spares=after + own + before)
        before = (own + before)[:_FEWEST_SPARES]
