"""The arguments that rebuild a torch loader, which another library may have subclassed."""

import inspect
from typing import Any

from torch.utils import data

_ITERATION = ("__iter__", "_get_iterator", "_index_sampler")
_OF_WORKERS = ("prefetch_factor", "persistent_workers", "multiprocessing_context", "timeout")


def arguments_of(loader: data.DataLoader[Any], kind: type = data.DataLoader) -> dict[str, Any]:
    """The arguments of `kind` for a loader like this one, around the same dataset and sampler."""
    names = inspect.signature(kind).parameters
    found = {name: value for name, value in vars(loader).items() if name in names}
    found["multiprocessing_context"] = loader.multiprocessing_context
    if isinstance(loader.dataset, data.IterableDataset):
        derived = ["sampler", "batch_sampler"]
    elif loader.batch_size is None and loader.batch_sampler is not None:
        derived = ["sampler", "batch_size", "drop_last"]
    else:
        derived = ["batch_sampler"]
    # A subclass's own attribute may be called `shuffle`. The sampler says what it meant.
    return {name: value for name, value in found.items() if name not in (*derived, "shuffle")}


def taken_over(loader: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """What `DataLoader.from_torch` builds with: the loader's arguments, changed by `keywords`."""
    _check_iteration(loader)
    if "dataset" in keywords:
        raise TypeError("from_torch() keeps the loader's dataset, which its sampler was made for.")
    found, replaced = arguments_of(loader), []
    if (shuffle := _shuffle_of(loader)) is not None and "sampler" in found:
        found |= {"sampler": None, "shuffle": shuffle}
    if keywords.get("sampler") is not None:
        replaced += ["shuffle"]
    if keywords.get("batch_sampler") is not None:
        replaced += ["sampler", "shuffle", "batch_size", "drop_last"]
    if keywords.get("shuffle") is not None:
        replaced += ["sampler"]
    if keywords.get("num_workers") == 0:
        replaced += _OF_WORKERS
    kept = {name: value for name, value in found.items() if name not in replaced}
    return {**kept, **keywords}


def _shuffle_of(loader: Any) -> bool | None:
    """The `shuffle` argument that makes torch build this loader's sampler, if one does."""
    sampler = loader.sampler
    if getattr(sampler, "data_source", None) is not loader.dataset:
        return None
    if type(sampler) is data.RandomSampler and not sampler.replacement:
        whole = sampler.num_samples == len(sampler.data_source)
        return True if whole and sampler.generator is loader.generator else None
    return False if type(sampler) is data.SequentialSampler else None


def _check_iteration(loader: Any) -> None:
    kind = type(loader)  # Accelerate's loaders lie about their `__class__`.
    if not issubclass(kind, data.DataLoader):
        raise TypeError(
            f"from_torch() takes a torch.utils.data.DataLoader, but got a {kind.__name__}. Pass "
            "the loader as it was before any framework wrapped it."
        )
    for name in _ITERATION:
        if name in vars(loader) or getattr(kind, name) is not getattr(data.DataLoader, name):
            raise TypeError(
                f"{kind.__module__}.{kind.__name__} has its own {name}, which a "
                "seekloader.DataLoader would not run, so its batches could differ. Build a "
                "seekloader.DataLoader yourself, and do that work in its collate_fn."
            )
