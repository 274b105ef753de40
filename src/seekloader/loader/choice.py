"""Choose and build the source for a loader's dataset and sampler."""

from typing import Any

from torch.utils import data

from seekloader.objects.plain import has_state
from seekloader.sharded.source import ShardedSource
from seekloader.sharded.stream import ShardedStream
from seekloader.sources.run import Settings
from seekloader.sources.source import Source
from seekloader.streams.source import StreamSource
from seekloader.tables.fetch import is_tensordict
from seekloader.tables.source import TableSource
from seekloader.tables.stateful import StatefulSource


def make_source(
    loader: data.DataLoader[Any], given_batch_sampler: Any, settings: Settings
) -> Source:
    dataset = loader.dataset
    if isinstance(dataset, ShardedStream):
        return ShardedSource(dataset, settings)
    if isinstance(dataset, data.IterableDataset):
        return StreamSource(dataset, settings)
    # A TensorDict's `state_dict` is its rows, which reading does not change.
    stateful = has_state(dataset) and not is_tensordict(dataset)
    kind = StatefulSource if stateful else TableSource
    return kind(dataset, loader.sampler, given_batch_sampler, settings)
