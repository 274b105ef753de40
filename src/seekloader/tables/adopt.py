"""The traversal for whatever sampler a loader was given, and with it the answer to who splits."""

from typing import Any

from torch.utils import data

from seekloader.objects.recognise import length_of
from seekloader.ranks.binding import Binding
from seekloader.ranks.topology import Topology
from seekloader.samplers.basic import SequentialSampler
from seekloader.samplers.custom.distributed import DistributedSampling, is_stock_distributed
from seekloader.samplers.custom.replay import ReplaySampling
from seekloader.samplers.custom.sampler import CustomSampler, chain_of, rank_attribute
from seekloader.samplers.custom.traversal import CustomTraversal
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.traversal import Traversal


def is_native(sampler: Any) -> bool:
    """A subclass with an `__iter__` of its own has another order, and is replayed."""
    return isinstance(sampler, NativeSampler) and type(sampler).__iter__ is NativeSampler.__iter__


def adopt(dataset: Any, sampler: Any, batched: bool, shard: bool | None) -> Traversal:
    """`batched` says that `sampler` gives whole batches."""
    if is_native(sampler):
        native: NativeSampler[Any] = sampler
        return native._join_loader(length_of(dataset), batched, shard)
    chain = chain_of(sampler)
    splitter = _splitter(chain, shard)
    is_stock = is_stock_distributed(sampler) and not batched
    deals = is_stock or (shard is not False and splitter is None)
    binding = _binding(chain, splitter, shard, f"{type(sampler).__name__} {length_of(dataset)}")
    doubt = _doubt(chain) if shard is None and splitter is None else None
    if is_stock:
        return CustomTraversal(DistributedSampling(sampler), binding, deals, doubt)
    if type(sampler) is data.SequentialSampler and not batched:
        return Traversal(SequentialSampler(sampler.data_source)._sampling, binding, deals)
    # Batches that are not dealt differ by rank, and so would positions in samples.
    unit = "batch" if batched and not deals else "sample"
    custom = CustomSampler(sampler, batched and deals, None if deals else binding)
    traversal = CustomTraversal(
        replay := ReplaySampling(custom, dataset, unit), binding, deals, doubt
    )
    replay.notices = traversal.ledger.notices
    return traversal


def _binding(chain: list[Any], splitter: Any, shard: bool | None, kind: str) -> Binding:
    """With the seed and the ranks of the samplers in `chain`."""
    ranks = None if splitter is None else Topology(splitter.rank, splitter.num_replicas)
    split = shard if splitter is None else True
    native = next((each for each in chain if isinstance(each, NativeSampler)), None)
    if native is None:
        return Binding(kind, split, ranks)
    # With shard=False the native one does the splitting, which takes one seed on all ranks.
    binding = Binding(kind, native._asks_to_split if split is None else True, ranks)
    binding.give(native._traversal.binding.fixed_seed, native._traversal.binding.given_topology)
    return binding


def _splitter(chain: list[Any], shard: bool | None) -> Any:
    """The DistributedSampler, not ours, that splits the data."""
    for sampler in chain:
        if not isinstance(sampler, data.DistributedSampler) or isinstance(sampler, NativeSampler):
            continue
        if not shard:
            _check_split_once(sampler)
            return sampler
        if sampler.num_replicas > 1:
            raise ValueError(
                f"shard=True would split the data twice: {type(sampler).__name__} already splits "
                f"it over {sampler.num_replicas} ranks. Leave shard out, or drop that sampler and "
                "pass shuffle=True."
            )
    return None


def _check_split_once(splitter: Any) -> None:
    for inner in chain_of(splitter) if splitter.num_replicas > 1 else ():
        if isinstance(inner, NativeSampler) and inner.num_replicas > 1:
            raise ValueError(
                f"The data would be split twice: by {type(splitter).__name__}, and by the "
                f"{type(inner).__name__} inside it, which shards itself. Give the loader that "
                "sampler without the wrapper."
            )


def _doubt(chain: list[Any]) -> str | None:
    for sampler in chain:
        if not isinstance(sampler, NativeSampler) and (name := rank_attribute(sampler)):
            return (
                f"{type(sampler).__name__} has an attribute {name!r}, so it may already split the "
                "data over the ranks. Say which is true: pass shard=False if it gives only this "
                "rank's part, or shard=True if it gives the same, whole order on every rank."
            )
    return None
