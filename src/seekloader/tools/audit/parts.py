"""A loader's parts, seen through other libraries' wrappers by class name, with no import of them.

Only this module of the audit knows Accelerate, Lightning, torchdata, datasets and lhotse.
Nothing here calls a method that could move a loader or a sampler.
"""

import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.utils import data

from seekloader.loader.data_loader import DataLoader
from seekloader.objects.plain import has_state
from seekloader.objects.recognise import is_a
from seekloader.samplers.custom.sampler import chain_of, rank_attribute
from seekloader.samplers.native import NativeSampler

CPU_VARIABLES = {"ACCELERATE_USE_CPU": "true"}
"""Without it, an Accelerator on a machine with no GPU takes itself for the only process."""

RANDOM_SAMPLERS = ("RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")

_LOADER_WRAPPERS = {
    "DataLoaderAdapter": "base_dataloader",
    "MpDeviceLoaderWrapper": "_loader",
    "_FabricDataLoader": "_dataloader",
}
_BATCH_WRAPPERS = {
    "BatchSamplerShard": "batch_sampler",
    "SkipBatchSampler": "batch_sampler",
    "_IndexBatchSamplerWrapper": "_batch_sampler",
}
_SAMPLER_WRAPPERS = ("DistributedSamplerWrapper", "UnrepeatedDistributedSamplerWrapper")
_LIBRARIES = (
    *("torch", "torchdata", "accelerate", "datasets"),
    *("lightning", "lightning_fabric", "seekloader"),
)
_RANKS = ("rank", "global_rank", "dp_rank", "data_parallel_rank", "process_index", "shard_id")
_SIZES = (
    *("world_size", "num_replicas", "dp_size"),
    *("data_parallel_size", "num_processes", "num_shards"),
)


class Splitter(NamedTuple):
    """One place where the data is split. What does not show is None."""

    name: str
    rank: int | None = None
    world_size: int | None = None
    by_batch: bool = False
    """It may pad the epoch's end with whole batches, not just with a sample for each rank."""


@dataclass
class LoaderParts:
    """What `parts_of` finds in any loader."""

    layers: list[Any]
    """The loader and those that it wraps, outermost first."""
    dataset: Any = None
    sampler: Any = None
    """What decides the order. None for an iterable dataset."""
    samplers: list[Any] = field(default_factory=list)
    """Every sampler and batch sampler, outermost first."""
    splits: list[Splitter] = field(default_factory=list)
    """What splits the data, apart from seekloader's own loader."""
    batch_size: int | None = None
    drops_batch: bool = False
    drops_samples: bool = False
    """A DistributedSampler cuts off what the ranks cannot share equally."""
    reshuffled_by: str | None = None
    on_mesh: bool = False
    """A device mesh chose the data ranks, so processes may share data on purpose."""

    @property
    def innermost(self) -> Any:
        return self.layers[-1]

    @property
    def is_dataloader(self) -> bool:
        return issubclass(type(self.innermost), data.DataLoader)

    @property
    def is_ours(self) -> bool:
        return issubclass(type(self.innermost), DataLoader)

    @property
    def is_torchdata(self) -> bool:
        return is_a(self.innermost, "StatefulDataLoader")

    @property
    def is_stream(self) -> bool:
        return not self.is_dataloader or isinstance(self.dataset, data.IterableDataset)

    @property
    def passes_batches_on(self) -> bool:
        """Whether no code of the user's stands between `collate_fn` and the loop."""
        return self.is_dataloader and all(iterates_as_stock(layer) for layer in self.layers)

    @property
    def ordered_by(self) -> Any:
        """The sampler, or else the stream."""
        return self.dataset if self.is_stream else self.sampler

    @property
    def state_holder(self) -> Any:
        """The loader, or else the sampler, whose `state_dict` a checkpoint would save."""
        # Accelerate's wrapper has the two methods even if the loader inside does not.
        layers = [
            layer
            for layer in self.layers
            if not is_a(layer, "DataLoaderAdapter") or has_state(layer.base_dataloader)
        ]
        return next((part for part in (*layers, *self.samplers) if has_state(part)), None)

    def reread_settings(self) -> None:
        """Drop the pass that torchdata starts when Accelerate asks a new loader for its state."""
        own = vars(self.innermost)
        if own.get("_initial_iter_for_state_dict"):
            own.update(_iterator=None, _initial_iter_for_state_dict=False)


def parts_of(loader: Any) -> LoaderParts:
    parts = LoaderParts([loader])
    while (inner := _inner_loader(parts.innermost)) is not None:
        if any(inner is layer for layer in parts.layers):
            break
        parts.layers.append(inner)
    if not parts.is_dataloader:
        return parts
    innermost = parts.innermost
    parts.batch_size, parts.drops_batch = innermost.batch_size, bool(innermost.drop_last)
    _read_dataset(parts)
    if not parts.is_stream:
        _read_samplers(parts)
    for layer in parts.layers[:-1]:
        _read_layer(parts, layer)
    return parts


def iterates_as_stock(value: Any) -> bool:
    """Whether its `__iter__` is a known library's, so that its behaviour need not be guessed."""
    module = getattr(getattr(type(value), "__iter__", None), "__module__", None) or ""
    return module.partition(".")[0] in _LIBRARIES


def stream_shuffles(dataset: Any) -> bool:
    """Whether a Hugging Face stream has a shuffle among its stages."""
    stage = getattr(dataset, "_ex_iterable", None)
    while stage is not None and "Shuffle" not in type(stage).__name__:
        stage = getattr(stage, "ex_iterable", None)
    return stage is not None


def plain_index(index: Any) -> Any:
    """lhotse's samplers give cuts, and write on each which rank it went to."""
    return index.id if type(index) is not int and is_a(index, "Cut", of=("lhotse",)) else index


def forget_frameworks() -> None:
    """In a forked rank, drop what a framework remembers of the parent's ranks."""
    if (state := sys.modules.get("accelerate.state")) is not None:
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def _inner_loader(loader: Any) -> Any:
    for kind, attribute in _LOADER_WRAPPERS.items():
        if is_a(loader, kind):
            return getattr(loader, attribute)
    if issubclass(type(loader), data.DataLoader):
        return None
    held = {
        id(value): value
        for value in getattr(loader, "__dict__", {}).values()
        if is_a(value, "DataLoader", *_LOADER_WRAPPERS)
    }
    return next(iter(held.values())) if len(held) == 1 else None


def _read_layer(parts: LoaderParts, layer: Any) -> None:
    if not is_a(layer, "DataLoaderAdapter"):
        return
    own = vars(layer)
    parts.drops_batch |= bool(own.get("_drop_last"))
    parts.on_mesh |= own.get("torch_device_mesh") is not None
    if is_a(layer, "DataLoaderDispatcher"):
        rank, world_size = layer.state.process_index, layer.state.num_processes
        parts.splits.insert(0, Splitter("DataLoaderDispatcher", rank, world_size, by_batch=True))
        if layer.split_batches and parts.batch_size:
            parts.batch_size //= world_size
    elif parts.is_stream and parts.dataset is parts.innermost.dataset and not parts.splits:
        parts.splits.append(Splitter(type(layer).__name__))  # It has dealt out the stream's files.


def _read_dataset(parts: LoaderParts) -> None:
    dataset = parts.innermost.dataset
    if is_a(dataset, "IterableDatasetShard"):
        parts.splits.append(_accelerate_split(dataset))
        dataset = dataset.dataset
    parts.dataset = dataset
    if not isinstance(dataset, data.IterableDataset):
        return
    if (node := getattr(dataset, "_distributed", None)) is not None:
        parts.splits.append(Splitter("split_dataset_by_node", node.rank, node.world_size))
    elif not type(dataset).__module__.startswith("datasets."):
        # A stream's `num_shards` counts its files, so only a rank or a world size tells.
        split = _guessed_split(dataset, _SIZES[:-1])
        if split.rank is not None or split.world_size is not None:
            parts.splits.append(split)


def _read_samplers(parts: LoaderParts) -> None:
    innermost = parts.innermost
    sampler = innermost.sampler if innermost.batch_sampler is None else innermost.batch_sampler
    batched, divisor = innermost.batch_sampler is not None, 1
    while True:
        name = type(sampler).__name__
        attribute = next((a for kind, a in _BATCH_WRAPPERS.items() if is_a(sampler, kind)), None)
        if attribute is not None:
            inner = getattr(sampler, attribute)
            if is_a(sampler, "BatchSamplerShard"):
                parts.splits.append(_accelerate_split(sampler))
                divisor *= sampler.num_processes if sampler.split_batches else 1
        elif isinstance(sampler, data.BatchSampler) and iterates_as_stock(sampler):
            inner, batched = sampler.sampler, False
            parts.batch_size = sampler.batch_size // divisor
            parts.drops_batch |= sampler.drop_last
        elif is_a(sampler, *_SAMPLER_WRAPPERS):
            inner = sampler.dataset._sampler
            parts.splits.append(Splitter(name, sampler.rank, sampler.num_replicas))
            parts.drops_samples |= sampler.drop_last
            parts.reshuffled_by = name if sampler.shuffle else parts.reshuffled_by
        else:
            break
        parts.samplers.append(sampler)
        sampler = inner
    parts.sampler = sampler
    if batched:
        size = getattr(sampler, "batch_size", None)
        parts.batch_size = size // divisor if isinstance(size, int) else None
    _read_chain(parts, chain_of(sampler))


def _read_chain(parts: LoaderParts, chain: list[Any]) -> None:
    parts.samplers += chain
    for sampler in chain:
        if getattr(sampler, "drop_last", False) is True:
            if isinstance(sampler, data.DistributedSampler) and iterates_as_stock(sampler):
                parts.drops_samples = True
            else:
                parts.drops_batch = True
    # Samplers side by side, or one that copies the ranks of the one inside, split only once.
    for sampler in chain:
        if isinstance(sampler, NativeSampler) and parts.is_ours:
            continue
        if isinstance(sampler, data.DistributedSampler) and hasattr(sampler, "num_replicas"):
            name = type(sampler).__name__
            parts.splits.append(Splitter(name, sampler.rank, sampler.num_replicas))
            return
    ranked = (s for s in chain if not isinstance(s, NativeSampler) and rank_attribute(s))
    if (sampler := next(ranked, None)) is not None:
        parts.splits.append(_guessed_split(sampler, _SIZES))


def _accelerate_split(shard: Any) -> Splitter:
    return Splitter(type(shard).__name__, shard.process_index, shard.num_processes, by_batch=True)


def _guessed_split(part: Any, size_names: tuple[str, ...]) -> Splitter:
    def first(names: tuple[str, ...]) -> int | None:
        values = (getattr(part, prefix + name, None) for name in names for prefix in ("", "_"))
        return next((value for value in values if type(value) is int), None)

    return Splitter(type(part).__name__, first(_RANKS), first(size_names), by_batch=True)
