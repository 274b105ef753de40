"""From a batch of indices to a collated batch, here or in a worker."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import getitem
from typing import Any, NamedTuple

from torch.utils.data import Dataset, default_collate

from seekloader.loading import collate
from seekloader.loading.failures import Replaced, explain, over_budget
from seekloader.loading.jobs import Job
from seekloader.loading.options import Options
from seekloader.rng import Seeder

_INDEX_SPREAD = 0x632BE5AB
_MOST_SPARES_TRIED = 64


class Request(NamedTuple):
    """The part of a job that its batch depends on."""

    seed: int
    epoch: int
    number: int
    indices: list[Any]
    positions: range
    spares: Sequence[Any]

    @classmethod
    def of(cls, job: Job) -> "Request":
        return cls(*job[:3], *job.hand[:2], job.spares)


class Fetcher:
    """Seeds the global generators, and does not put them back: see `rng.Borrowed`."""

    def __init__(self, options: Options) -> None:
        self.dataset, self._collate = options.dataset, collate.quicker(options.collate_fn)
        self._batching, self._rng = options.batching, options.rng
        self._max_errors = options.max_errors
        self._epoch: tuple[int, int] | None = None
        collates = self._batching and options.collate_fn is default_collate
        self.reads_table = collates and collate.is_table(self.dataset)

    def __call__(self, request: Request) -> tuple[Any, list[Replaced]]:
        if request[:2] != self._epoch:
            self._enter_epoch(request.seed, request.epoch)
        replaced: list[Replaced] = []
        if self.reads_table and (batch := collate.select_rows(self.dataset, request.indices)):
            return batch, replaced
        read_many = getattr(self.dataset, "__getitems__", None) if self._batching else None
        if self._rng == "sample":
            samples = self._read_seeded(request, read_many, replaced)
            self._seed_batch(request)
        elif read_many:
            samples = self._read_together(request, read_many, replaced)
        else:
            self._seed_batch(request)
            samples = self._read_each(request, self.dataset, replaced)
        try:
            return self._collate(samples if self._batching else samples[0]), replaced
        except Exception as error:
            raise explain(error, f"while collating {batch_name(request)}")  # noqa: B904

    def _read_each(self, request: Request, rows: Any, replaced: list[Replaced]) -> list[Any]:
        samples = []
        for index in request.indices:
            try:
                samples.append(rows[index])
            except Exception as error:
                read = partial(getitem, rows)
                samples.append(self._substitute(request, len(samples), error, read, replaced))
        return samples

    def _read_seeded(self, request: Request, read_many: Any, replaced: list[Replaced]) -> list[Any]:
        def read(index: Any) -> Any:
            self._sample_seeder.seed(_place(position, index))
            return read_many([index]) if read_many else [self.dataset[index]]

        samples: list[Any] = []
        for offset, index in enumerate(request.indices):
            position = request.positions.start + offset * request.positions.step
            try:
                rows = read(index)
            except Exception as error:
                rows = self._substitute(request, offset, error, read, replaced)
            if not isinstance(rows, list):
                raise TypeError(
                    f'rng="sample" reads one row at a time, but {type(self.dataset).__name__}.'
                    '__getitems__ does not return a list of rows. Use rng="batch".'
                )
            samples += rows
        return samples

    def _read_together(self, request: Request, read_many: Any, replaced: list[Replaced]) -> Any:
        indices = list(request.indices)
        self._seed_batch(request)
        try:
            return read_many(indices)
        except Exception as error:
            failure = explain(error, f"while reading {batch_name(request)}")
        self._seed_batch(request)
        self._read_each(request, _Singly(read_many), replaced)  # to find the row
        if not self._max_errors:
            raise failure
        indices = list(request.indices)
        for row in replaced:
            indices[row.offset] = row.substitute
        self._seed_batch(request)
        try:
            return read_many(indices)
        except Exception as error:
            raise explain(error, f"while reading {batch_name(request)}")  # noqa: B904

    def _substitute(
        self,
        request: Request,
        offset: int,
        error: Exception,
        read: Callable[[Any], Any],
        replaced: list[Replaced],
    ) -> Any:
        """Read another row in place of the one at `offset`, or raise its error."""
        index, spares = request.indices[offset], request.spares
        error = explain(error, f"while reading dataset index {index!r} at {_when(request)}")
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

    def _seed_batch(self, request: Request) -> None:
        if self._rng is not None:
            first = request.indices[0] if request.indices else None
            self._batch_seeder.seed(_place(request.positions.start, first))

    def _enter_epoch(self, seed: int, epoch: int) -> None:
        if listeners := epoch_listeners(self.dataset):
            if self._rng is not None:
                Seeder(seed, epoch, "set_epoch").seed(0)  # the same draws in every worker
            for listener in listeners:
                listener.set_epoch(epoch)
        self._batch_seeder = Seeder(seed, epoch, "batch")
        self._sample_seeder = Seeder(seed, epoch, "sample")
        self._epoch = (seed, epoch)


class _Singly:
    def __init__(self, read_many: Callable[[list[Any]], Any]) -> None:
        self._read_many = read_many

    def __getitem__(self, index: Any) -> Any:
        return self._read_many([index])


def batch_name(request: Request) -> str:
    return f"dataset indices {request.indices!r} at {_when(request)}"


def _when(request: Request) -> str:
    return f"step {request.number}, epoch {request.epoch}"


def _place(position: int, index: Any) -> int:
    # Ranks whose sampler shards itself share positions, and should not share noise.
    return position + _INDEX_SPREAD * index if type(index) is int else position


def epoch_listeners(dataset: Any) -> list[Any]:
    """The datasets to call `set_epoch` on: this one, or else those that it wraps."""
    if callable(getattr(dataset, "set_epoch", None)):
        return [dataset]
    if not isinstance(dataset, Dataset):
        return []
    inner = vars(dataset).get("datasets", [vars(dataset).get("dataset")])
    parts = inner.values() if isinstance(inner, dict) else inner
    if not isinstance(inner, list | tuple | dict):
        return []
    return [found for part in parts if part is not dataset for found in epoch_listeners(part)]


def tell_dataset(dataset: Any, epoch: int) -> None:
    for listener in epoch_listeners(dataset):
        listener.set_epoch(epoch)
