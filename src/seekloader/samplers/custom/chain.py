"""Looking into other people's samplers: what they wrap, and whether they split the data."""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import Dataset, Sampler

from seekloader.samplers.native import NativeSampler

_WRAPPED_NAMES = ("sampler", "_sampler", "batch_sampler", "base_sampler")
_RANK_NAMES = (
    *("rank", "global_rank", "dp_rank", "data_parallel_rank", "process_index", "shard_id"),
    *("world_size", "num_replicas", "dp_size", "data_parallel_size", "num_processes", "num_shards"),
)


def chain_of(sampler: Any) -> list[Any]:
    """The sampler and every sampler that it wraps, outermost first."""
    found = [sampler]
    for outer in found:  # grows as it goes
        if isinstance(outer, NativeSampler):
            continue
        for name, value in getattr(outer, "__dict__", {}).items():
            held = value.values() if isinstance(value, dict) else value
            several = isinstance(value, list | tuple | dict) and isinstance(
                next(iter(held), None), Sampler
            )
            for inner in held if several else [value]:
                if _is_sampler(name, inner) and all(inner is not known for known in found):
                    found.append(inner)
    return found


def _is_sampler(name: str, value: Any) -> bool:
    if isinstance(value, Dataset) or not isinstance(value, Iterable):
        return False
    return isinstance(value, Sampler) or name in _WRAPPED_NAMES or hasattr(value, "set_epoch")


def rank_attribute(sampler: Any) -> str | None:
    """The name of an attribute that suggests the sampler splits the data itself."""
    names = (prefix + name for name in _RANK_NAMES for prefix in ("", "_"))
    return next((name for name in names if isinstance(getattr(sampler, name, None), int)), None)
