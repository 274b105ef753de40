"""From a batch of indices to a collated batch, here or in a worker."""

from typing import Any, NamedTuple

from torch.utils.data import Dataset

from seekloader.core.dealing import Hand, Step
from seekloader.loading.options import Options
from seekloader.rng import Seeder

_INDEX_SPREAD = 0x632BE5AB


class Job(NamedTuple):
    """One batch to fetch. It holds all that the result depends on, so it can be fetched again."""

    seed: int
    epoch: int
    number: int
    """The step's number in the whole run."""
    step: Step
    hand: Hand


class Fetcher:
    """Seeds the global generators, and does not put them back: see `rng.Borrowed`."""

    def __init__(self, options: Options) -> None:
        self.dataset, self._collate = options.dataset, options.collate_fn
        self._batching, self._rng = options.batching, options.rng
        self._epoch: tuple[int, int] | None = None

    def __call__(self, job: Job) -> Any:
        if (job.seed, job.epoch) != self._epoch:
            self._enter_epoch(job.seed, job.epoch)
        indices, positions, _ = job.hand
        if self._rng == "sample":
            samples = []
            for offset, index in enumerate(indices):
                self._sample_seeder.seed(_place(positions.start + offset * positions.step, index))
                samples += self._read([index])
        if self._rng is not None:
            self._batch_seeder.seed(_place(positions.start, indices[0] if indices else None))
        if self._rng != "sample":
            samples = self._read(indices)
        return self._collate(samples if self._batching else samples[0])

    def _read(self, indices: list[Any]) -> Any:
        dataset = self.dataset
        if self._batching and (read_many := getattr(dataset, "__getitems__", None)):
            samples = read_many(list(indices))
            if self._rng == "sample" and not isinstance(samples, list):
                raise TypeError(
                    f'rng="sample" reads one row at a time, but {type(dataset).__name__}.'
                    '__getitems__ does not return a list of rows. Use rng="batch".'
                )
            return samples
        return [dataset[index] for index in indices]

    def _enter_epoch(self, seed: int, epoch: int) -> None:
        if self._rng is not None:
            Seeder(seed, epoch, "set_epoch").seed(0)  # the same draws in every worker
        tell_dataset(self.dataset, epoch)
        self._batch_seeder = Seeder(seed, epoch, "batch")
        self._sample_seeder = Seeder(seed, epoch, "sample")
        self._epoch = (seed, epoch)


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
