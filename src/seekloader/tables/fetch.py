"""From a batch of indices to a collated batch, here or in a worker."""

import pickle
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from seekloader.objects.attributes import moved, tallies, undoer
from seekloader.objects.plain import has_state
from seekloader.objects.recognise import is_a
from seekloader.sources.epochs import Shifts, announce, epoch_listeners, told_otherwise
from seekloader.tables.budget import Replaced
from seekloader.tables.jobs import Job
from seekloader.tables.reads import (
    ConcurrentReads,
    DatasetMethods,
    Reads,
    may_be_async,
    reads_row_by_row,
    refuse_coroutines,
)
from seekloader.workers import collate
from seekloader.workers.failures import Failure, explain, over_budget
from seekloader.workers.guard import Stop
from seekloader.workers.options import Options
from seekloader.workers.reader import ReadContext, Reader, Reply

_INDEX_SPREAD, _RANK_SPREAD = 0x632BE5AB, 0x2545F491
_MOST_SPARES_TRIED = 64
_MOST_UNDONE = 2**16  # entries of a dataset's lists


class Draws(NamedTuple):
    """What keeps the noise of ranks apart, when they share positions because each runs an order."""

    rank: int = 0
    by_index: bool = False
    """Whether the sampler splits the data, so that a plain integer index does that already."""

    def place(self, position: int, index: Any) -> int:
        if type(index) is not int:
            return position + _RANK_SPREAD * self.rank
        return position + _INDEX_SPREAD * index + (0 if self.by_index else _RANK_SPREAD * self.rank)


def is_tensordict(dataset: Any) -> bool:
    return is_a(dataset, "TensorDictBase", of=("tensordict",))


class Fetcher(Reader):
    """A reply's note lists the rows that were replaced, or is the batch's `Failure`.

    Only the calls of the dataset run side by side with `concurrency`. All else is done in the same
    order as without it, so the batches are the same.
    """

    def __init__(self, options: Options, draws: Draws) -> None:
        self.dataset, self._collate = options.dataset, collate.quicker(options.collate_fn)
        self._options, self._batching = options, options.batching
        self._max_errors, self._transform = options.max_errors, options.transform
        self._epoch: tuple[int, int, Shifts] | None = None
        self._place, self._listeners = draws.place, epoch_listeners(self.dataset)
        self.draws = options.may_draw
        self._rng = options.rng if self.draws else None
        if self._rng == "sample" and is_tensordict(self.dataset):
            self._rng = "batch"  # It gives a batch as one table, and draws nothing for a row.
        self._knows_generators = self._rng is None
        self._has_state = has_state(self.dataset) and not is_tensordict(self.dataset)
        is_whole = self._batching and self._rng != "sample"
        options.timings.reads_batches = is_whole and not reads_row_by_row(self.dataset)
        self._concurrent: ConcurrentReads | None = None
        if options.concurrency and self.draws:
            stateful = self.dataset if self._has_state else None
            self._concurrent = ConcurrentReads(bool(self._listeners), stateful)

    def name(self, job: Job) -> str:
        return f"dataset indices {job.indices!r} at {_when(job)}"

    def rows_in(self, job: Job) -> int:
        return 0 if self._concurrent is None else max(len(job.indices), 1)

    def read(self, job: Job, context: ReadContext) -> Reply:
        if was_told := job.epoch_key != self._epoch:
            self.enter_epoch(*job.epoch_key)
        elif self._listeners and told_otherwise(self._listeners, job.epoch, job.shifts):
            announce(self._options, *job.epoch_key)
            was_told = True
        try:
            if self._concurrent is not None:
                self._concurrent.begin(job, context, self._methods, was_told)
            if not self._knows_generators:
                reply = self._read_first(job)
            elif self._rng is not None and self._options.noise.any_idle:
                reply = self._read_watched(job)
            else:
                reply = self._read_or_fail(job)
        except Stop as stop:
            error = stop.error
        else:
            return reply
        raise error

    def _read_watched(self, job: Job) -> Reply:
        again = True
        while again:
            reply, again = self._options.noise.read_watching(
                partial(self._read_or_fail, job), False
            )
        return reply

    def _read_first(self, job: Job) -> Reply:
        """If it has to be read again, what a reading sets up stays, and what each counts is undone.

        Datasets that count are not read twice at a later batch, where that would cost too much.
        """
        noise, dataset = self._options.noise, self.dataset
        noise.seed_none()
        state = pickle.dumps(dataset.state_dict()) if self._has_state else None
        counter = dataset  # whatever may count, unless other threads are counting there
        if self._concurrent is not None or self._transform is not None:
            counter = SimpleNamespace(transform=self._transform)
            counter.dataset = dataset if self._concurrent is None else None

        def read_again() -> Reply:
            if state is not None:
                dataset.load_state_dict(pickle.loads(state))
            return self._read_watched(job)

        undo, before = undoer(counter, _MOST_UNDONE), tallies(counter)
        reply, again = noise.read_watching(partial(self._read_or_fail, job), search_again=True)
        counted = moved(before, before := tallies(counter))
        if self._concurrent is None and (self._has_state or counted):  # It would hide a spawn.
            noise.seed_all()
        if again:
            reply = read_again()
            if counted := counted & moved(before, tallies(counter)):
                undo(counted)
                reply = read_again()
        self._knows_generators = type(reply.note) is not Failure
        return reply

    def _read_or_fail(self, job: Job) -> Reply:
        if not self.draws and (batch := collate.select_rows(self.dataset, job.indices)):
            return Reply(batch)
        replaced: list[Replaced] = []
        try:
            if self._rng == "sample":
                samples = self._read_seeded(job, replaced)
                self._seed_batch(job)
            elif self._methods.read_many is not None:
                samples = self._read_together(job, replaced)
            else:
                self._seed_batch(job)
                samples = self._read_each(job, replaced)
        except Exception as error:
            return Reply(None, None, Failure(error))
        try:
            rows = samples if self._batching else samples[0]
            return Reply(self._options.timings.timed_collate(self._collate, rows), None, replaced)
        except Exception as error:
            return Reply(None, None, Failure(explain(error, f"while collating {self.name(job)}")))
        finally:
            if self._may_be_async:
                refuse_coroutines(samples)

    def _reader(self, reads: Reads) -> Callable[[Any], Any]:
        """What gives the transformed result of each of the arguments, when called with it."""
        read = reads.function if self._concurrent is None else self._concurrent.results(reads)
        if self._transform is None:
            return read
        return lambda argument: self._transformed(read(argument))

    def _transformed(self, result: Any) -> Any:
        assert self._transform is not None
        if self._may_be_async:
            refuse_coroutines(result)
        if self._methods.read_many is None:
            return self._transform(result)
        if not isinstance(result, list | tuple):
            raise Stop(
                TypeError(
                    f"transform= takes one row at a time, but {type(self.dataset).__name__}."
                    "__getitems__ does not return a list of rows. Transform it in collate_fn."
                )
            )
        return [self._transform(row) for row in result]

    def _read_each(self, job: Job, replaced: list[Replaced]) -> list[Any]:
        samples = []
        read = self._methods.read_one
        if self._concurrent is not None or self._transform is not None:
            read = self._reader(self._methods.singly(job.indices))
        for index in job.indices:
            try:
                samples.append(read(index))
            except Exception as error:
                spare = self._substitute(job, len(samples), error, self._read_spare, replaced)
                samples.append(spare)
        return samples

    def _read_spare(self, index: Any) -> Any:
        return self._reader(self._methods.singly([index]))(index)

    def _read_seeded(self, job: Job, replaced: list[Replaced]) -> list[Any]:
        def seeded(read: Callable[[Any], Any], index: Any) -> Any:
            self._sample_seeder.seed(self._place(position, index))
            return [read(index)] if self._methods.read_many is None else read(index)

        samples: list[Any] = []
        read = self._reader(self._methods.singly(job.indices))
        for offset, index in enumerate(job.indices):
            position = job.positions.start + offset * job.positions.step
            try:
                rows = seeded(read, index)
            except Exception as error:
                read_spare = partial(seeded, self._read_spare)
                rows = self._substitute(job, offset, error, read_spare, replaced)
            if not isinstance(rows, list):
                if self._may_be_async:
                    refuse_coroutines(rows)
                raise TypeError(
                    f'rng="sample" reads one row at a time, but {type(self.dataset).__name__}.'
                    '__getitems__ does not return a list of rows. Use rng="batch".'
                )
            samples += rows
        return samples

    def _read_together(self, job: Job, replaced: list[Replaced]) -> Any:
        def read(indices: list[Any]) -> Any:
            self._seed_batch(job)
            reads = self._methods.together(indices)
            return self._reader(reads)(reads.arguments[0])

        try:
            return read(job.indices)
        except Exception as error:
            failure = explain(error, f"while reading {self.name(job)}")
        self._seed_batch(job)
        self._read_each(job, replaced)  # to find the row
        if not self._max_errors:
            raise failure
        indices = list(job.indices)
        for row in replaced:
            indices[row.offset] = row.substitute
        try:
            return read(indices)
        except Exception as error:
            raise explain(error, f"while reading {self.name(job)}")  # noqa: B904

    def _substitute(
        self,
        job: Job,
        offset: int,
        error: Exception,
        read: Callable[[Any], Any],
        replaced: list[Replaced],
    ) -> Any:
        """Read another row in place of the one at `offset`, or raise its error."""
        index, spares = job.indices[offset], job.spares
        error = explain(error, f"while reading dataset index {index!r} at {_when(job)}")
        if not self._max_errors or isinstance(error, MemoryError):
            raise error
        if len(replaced) == self._max_errors:
            raise over_budget(error, self._max_errors)
        for turn in range(min(len(spares), _MOST_SPARES_TRIED)):
            spare = spares[(offset + turn) % len(spares)]
            try:
                sample = read(spare)
            except Exception:
                continue
            replaced.append(Replaced(offset, index, spare, error))
            return sample
        raise explain(error, "none of the rows tried in its place could be read either")

    def _seed_batch(self, job: Job) -> None:
        if self._rng is not None:
            first = job.indices[0] if job.indices else None
            self._batch_seeder.seed(self._place(job.positions.start, first))

    def enter_epoch(self, seed: int, epoch: int, shifts: Shifts) -> None:
        announce(self._options, seed, epoch, shifts)
        self._batch_seeder = self._options.seeder(seed, epoch, "batch")
        self._sample_seeder = self._options.seeder(seed, epoch, "sample")
        self._epoch, self._knows_generators = (seed, epoch, shifts), self._rng is None
        self._methods = DatasetMethods(self._options, one_by_one=self._rng == "sample")
        self._may_be_async = self._concurrent is None and may_be_async(self.dataset)


def _when(job: Job) -> str:
    return f"step {job.number}, epoch {job.epoch}"
