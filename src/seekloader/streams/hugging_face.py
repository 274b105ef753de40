"""Hugging Face streams: how they are split, and when their own state can be trusted.

Nothing here is for users to call. `datasets` has no public way to ask a stream how it was built,
so this reads `_ex_iterable` and `_distributed`.
"""

import os
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset
from datasets.distributed import split_dataset_by_node

from seekloader.orders.keys import derive_key
from seekloader.ranks.topology import Topology
from seekloader.sources.fingerprints import fingerprint
from seekloader.streams.forwarded import is_shuffled, stages_of
from seekloader.streams.traits import Splitter, StreamTraits


def traits_of(dataset: Any, streams: list[Any]) -> StreamTraits:
    """`streams` holds `dataset` itself, or the Hugging Face streams among its attributes."""
    if not all(hasattr(s, name) for s in streams for name in ("_ex_iterable", "_distributed")):
        raise RuntimeError(
            "This version of `datasets` builds its streams in a way that seekloader does not "
            "know, so it cannot tell whether they are split or shuffled. Upgrade seekloader, or "
            "install datasets 4.0 to 5.2."
        )
    kind = _Stream(dataset) if isinstance(dataset, IterableDataset) else StreamTraits(dataset)
    if any(map(is_shuffled, streams)):
        kind.inexact = "Its state leaves out what its shuffle buffer holds."
    return kind


class _Stream(StreamTraits):
    carries = False
    repeatable = True

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self.name = "the Hugging Face stream"
        split = dataset._distributed
        self._split = None if split is None else (split.rank, split.world_size)
        self.is_split = split is not None and split.world_size > 1
        self.filters = any(hasattr(stage, "mask_function") for stage in stages_of(dataset))
        self._by_rows = split is not None and getattr(split, "strategy", None) == "examples"
        self._by_files = split is not None and getattr(split, "strategy", None) == "shards"
        self._shards = dataset._ex_iterable.num_shards
        self._partial = any(map(_has_some_files_only, stages_of(dataset)))
        self._signature = f"{derive_key(*map(_describe, stages_of(dataset))):016x}"

    def splitter(self, topology: Topology, by_rows: bool, is_sure: bool) -> Splitter:
        if self._split == (topology.rank, topology.world_size):
            return "dataset"
        if self._split is not None and self._split[1] > 1:
            raise ValueError(
                f"The Hugging Face stream has been split for rank {self._split[0]} of "
                f"{self._split[1]}, but this process is data rank {topology.rank} of "
                f"{topology.world_size}. Leave split_dataset_by_node() out and the loader will "
                "split it, or pass shard=False to take it as it is."
            )
        if self._partial and not is_sure:
            raise ValueError(
                "The Hugging Face stream reads only some of its files, as after shard(), and the "
                f"loader cannot tell whether that splits it over the {topology.world_size} ranks. "
                "Pass shard=False if each rank has its own files, or shard=True if all have the "
                "same ones."
            )
        return "loader" if by_rows else "kind"

    def view(self, dataset: Any, ranks: Topology, seed: int, epoch: int) -> Any:
        if ranks.world_size > 1:
            whole, dataset = dataset, split_dataset_by_node(dataset, ranks.rank, ranks.world_size)
            dataset.set_epoch(whole.epoch)
        return dataset

    def reads_all(self, splitter: Splitter, world_size: int) -> bool:
        if splitter == "loader" or (splitter == "dataset" and self._split is None):
            return splitter == "loader"
        return self._by_rows or (not self._by_files and self._shards % world_size != 0)

    def signature(self) -> str:
        return self._signature

    def forget_loaded(self, view: Any) -> None:
        view.load_state_dict({})


def _has_some_files_only(step: Any) -> bool:
    generate = getattr(step, "generate_tables_fn", getattr(step, "generate_examples_fn", None))
    config = getattr(getattr(generate, "__self__", None), "config", None)
    splits = getattr(config, "data_files", None)
    if not isinstance(splits, dict) or not {"files", "base_files"} & set(step.kwargs):
        return False
    return all(step.num_shards != len(files) for files in splits.values()) and any(
        step.num_shards < len(files) for files in splits.values()
    )


def _describe(step: Any) -> str:
    """What decides which rows a stage gives, and in which order, with no machine's paths."""
    generator = getattr(step, "generator", None)
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if hasattr(step, "n"):  # skip() and take()
        return str(step.n)
    lists = (value for value in getattr(step, "kwargs", {}).values() if isinstance(value, list))
    return repr([[len(shards), *map(_name, shards[:8])] for shards in lists])


def _name(shard: Any) -> Any:
    if isinstance(shard, Dataset):
        return fingerprint(shard.with_format("arrow")[:1].to_pylist()) if len(shard) else None
    if isinstance(shard, str):
        return os.path.basename(shard)
    if isinstance(shard, list | tuple):
        return [_name(part) for part in shard[:2]]
    return shard if isinstance(shard, int) else None
