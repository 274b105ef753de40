"""Choose and build the feed for a loader's dataset and sampler."""

from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from seekloader.loading.feed import Feed
from seekloader.loading.indexed import IndexedFeed
from seekloader.loading.stateful.feed import StatefulFeed
from seekloader.loading.streams.feed import StreamFeed
from seekloader.plain import has_state
from seekloader.samplers.adopt import adopt
from seekloader.samplers.binding import Binding
from seekloader.topology import Topology

if TYPE_CHECKING:
    from seekloader.loading.loader import DataLoader


def make_feed(
    loader: "DataLoader[Any]",
    seed: int | None,
    topology: Topology | None,
    given_batch_sampler: Any,
    own_sampler: bool,
) -> Feed:
    """`own_sampler` says that the loader made its sampler itself."""
    if isinstance(loader.dataset, IterableDataset):
        binding = Binding()
        bind(binding, loader, seed, topology)
        return StreamFeed(loader, binding)
    adopted = adopt(loader.dataset, loader.sampler, given_batch_sampler, loader.shard, loader.tail)
    if given_batch_sampler is None:
        adopted.batch_size, adopted.drop_last = loader.batch_size or 1, loader.drop_last
    if adopted.drop_last and adopted.tracker.sampler_topology is None:
        adopted.tail = "exact"  # An incomplete step is dropped, even if padding would fill it.
    binding = adopted.tracker.binding
    if own_sampler:
        binding.default_seed = None
    bind(binding, loader, seed, topology)
    if has_state(loader.dataset):
        return StatefulFeed(adopted, loader)
    return IndexedFeed(adopted, loader.in_order)


def bind(
    binding: Binding, loader: "DataLoader[Any]", seed: int | None, topology: Topology | None
) -> None:
    if binding.default_seed is None and loader.generator is not None:
        binding.default_seed = loader.generator.initial_seed()
    binding.give(seed, topology)
