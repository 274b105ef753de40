"""Choose and build the source for a loader's dataset and sampler."""

from typing import Any

from torch.utils.data import IterableDataset

from seekloader.objects.plain import has_state
from seekloader.orders.dealing import Split, Tail
from seekloader.sharded.source import ShardedSource
from seekloader.sharded.stream import ShardedStream
from seekloader.sources.source import Source
from seekloader.streams.source import IterableSource
from seekloader.tables.adopt import adopt
from seekloader.tables.fetch import is_tensordict
from seekloader.tables.source import IndexedSource
from seekloader.tables.stateful import StatefulSource


def make_source(loader: Any, given_batch_sampler: Any, split: Split | None) -> Source:
    if isinstance(loader.dataset, IterableDataset):
        sharded = isinstance(loader.dataset, ShardedStream)
        source = ShardedSource(loader) if sharded else IterableSource(loader, split)
        source.binding.given_split = True if sharded else loader.shard
        source.binding.drawn.kind = type(loader.dataset).__name__
        return source
    tail: Tail = loader.tail or "pad"
    adopted = adopt(loader.dataset, loader.sampler, given_batch_sampler, loader.shard, tail)
    if given_batch_sampler is None:
        adopted.batch_size, adopted.drop_last = loader.batch_size or 1, loader.drop_last
    if adopted.drop_last and adopted.tracker.binding.sampler_topology is None:
        adopted.tail = "exact"  # An incomplete step is dropped, even if padding would fill it.
    # A TensorDict's `state_dict` is its rows, which reading does not change.
    stateful = has_state(loader.dataset) and not is_tensordict(loader.dataset)
    return (StatefulSource if stateful else IndexedSource)(adopted, loader)
