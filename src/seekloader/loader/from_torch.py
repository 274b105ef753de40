"""The arguments that rebuild a torch loader, which another library may have subclassed."""

import inspect
from typing import Any

from torch.utils import data

from seekloader.errors import warn

_ITERATION = ("__iter__", "_get_iterator", "_index_sampler", "_auto_collation", "set_epoch")
_BESIDE = ("__len__", "state_dict")  # They have no say in the batches.
_OF_WORKERS = ("prefetch_factor", "persistent_workers", "multiprocessing_context", "timeout")


def arguments_of(loader: data.DataLoader[Any], kind: type = data.DataLoader) -> dict[str, Any]:
    """The arguments of `kind` for a loader like this one, around the same dataset and sampler."""
    names = inspect.signature(kind).parameters
    found = {name: value for name, value in vars(loader).items() if name in names}
    # A subclass's own attribute may be called `shuffle`. The sampler says what it meant.
    found.pop("shuffle", None)
    for name in found.keys() & {"transform", "concurrency", "device"}:  # So may these be its own.
        found[name] = vars(loader).get("_fetch_options", {}).get(name)
    for name in inspect.signature(data.DataLoader).parameters.keys() - {"shuffle"}:
        found[name] = getattr(loader, name)  # It may be a property.
    # Torch goes by the batch sampler alone, which may have been changed since it was built.
    batches = found.pop("batch_sampler")
    if type(batches) is data.BatchSampler and loader.batch_size is not None:
        found |= {name: getattr(batches, name) for name in ("sampler", "batch_size", "drop_last")}
    elif batches is not None:
        found["batch_sampler"] = batches
        del found["sampler"], found["batch_size"], found["drop_last"]
    if isinstance(loader.dataset, data.IterableDataset):
        found.pop("sampler", None)
    return found


def taken_over(loader: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """What `DataLoader.from_torch` builds with: the loader's arguments, changed by `keywords`."""
    _check_class(loader)
    if "dataset" in keywords:
        raise TypeError("from_torch() keeps the loader's dataset, which its sampler was made for.")
    found, replaced = arguments_of(loader), []
    if (shuffle := _shuffle_of(found.get("sampler"), loader)) is not None:
        found |= {"sampler": None, "shuffle": shuffle}
    default = data.default_convert if loader.batch_sampler is None else data.default_collate
    if loader.collate_fn is default:
        replaced += ["collate_fn"]  # Torch chose it, by whether there are batches.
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


def _shuffle_of(sampler: Any, loader: Any) -> bool | None:
    """The `shuffle` argument that makes torch build this loader's sampler, if one does."""
    if getattr(sampler, "data_source", None) is not loader.dataset:
        return None
    if type(sampler) is data.RandomSampler and not sampler.replacement:
        whole = sampler.num_samples == len(sampler.data_source)
        return True if whole and sampler.generator is loader.generator else None
    return False if type(sampler) is data.SequentialSampler else None


def _check_class(loader: Any) -> None:
    kind = type(loader)  # Accelerate's loaders lie about their `__class__`.
    if not issubclass(kind, data.DataLoader):
        raise TypeError(
            f"from_torch() takes a torch.utils.data.DataLoader, but got a {kind.__name__}. Pass "
            "the loader as it was before any framework wrapped it."
        )
    for name in (*_ITERATION, *_BESIDE):
        inherited = getattr(kind, name, None) is getattr(data.DataLoader, name, None)
        if inherited and name not in vars(loader):
            continue
        left = (
            f"{kind.__module__}.{kind.__name__} has its own {name}, which a seekloader.DataLoader "
            "would not run"
        )
        if name in _ITERATION:
            raise TypeError(
                f"{left}, so its batches could differ. Build a seekloader.DataLoader yourself, and "
                "do that work in its dataset, sampler or collate_fn."
            )
        warn(f"{left}. The batches are the same, and the new loader's {name} describes them.")
