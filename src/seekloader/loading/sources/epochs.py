"""Telling a dataset which epoch it is."""

from contextlib import nullcontext
from typing import Any

from torch.utils.data import Dataset

from seekloader.loading.options import Options
from seekloader.rng import Borrowed, Seeder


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


def announce(options: Options, seed: int, epoch: int) -> None:
    """Tell this process's copy of the dataset. Every copy gets the same random draws."""
    with nullcontext() if options.rng is None else Borrowed():
        if options.rng is not None:
            Seeder(seed, epoch, "set_epoch").seed(0)
        tell_dataset(options.dataset, epoch)
