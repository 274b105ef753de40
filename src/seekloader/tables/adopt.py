"""Turn whatever sampler a loader was given into a tracker and a way of dealing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch.utils import data

from seekloader.errors import whole_number
from seekloader.objects.sized import length_of
from seekloader.orders.dealing import Layout, Split, Tail
from seekloader.ranks.binding import Binding
from seekloader.ranks.topology import Topology
from seekloader.samplers.basic import SequentialSampler
from seekloader.samplers.custom.chain import chain_of, rank_attribute
from seekloader.samplers.custom.numbering import tell_epoch
from seekloader.samplers.custom.replay import ReplaySampling
from seekloader.samplers.custom.sampler import CustomSampler
from seekloader.samplers.custom.stock import DistributedSampling, is_stock_distributed
from seekloader.samplers.custom.torchdata.reading import (
    state_of_native_sampler,
)
from seekloader.samplers.custom.torchdata.translate import translate
from seekloader.samplers.custom.tracker import CustomTracker
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.scope import EpochScope
from seekloader.samplers.tracker import Tracker
from seekloader.state.format import State


@dataclass
class Adopted:
    """A loader's sampler, ready to be dealt."""

    tracker: Tracker
    batch_size: int
    tail: Tail
    drop_last: bool
    split: Split = "stride"
    atomic: bool = False
    """Each "sample" is a whole batch. A batch sampler that shards itself is counted this way,
    because its batches, and so its positions in samples, differ by rank."""
    chain: list[Any] = field(default_factory=list)
    """The custom samplers that have a say in the order."""
    native: NativeSampler[Any] | None = None
    """The native sampler whose tracker this is."""
    batcher: data.BatchSampler | None = None
    """Torch's BatchSampler, which is never run, but whose `batch_size` people change."""
    goes_on_strided: bool = False
    """A loaded run has dealt its rows to the ranks in turn, and so goes on."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(self.tracker, CustomTracker):
            self.tracker.listen()

    def layout(self, world_size: int) -> Layout:
        size = self.batch_size
        if self.batcher is not None:
            size = whole_number("batch_sampler.batch_size", self.batcher.batch_size, 1)
        # One rank has the same rows either way.
        strided = self.split == "block" and (world_size == 1 or self.goes_on_strided)
        split = "stride" if strided else self.split
        return Layout(size, world_size, self.tail, self.drop_last, split)

    def load(self, saved: Any, appended: bool = False, **lacking: Any) -> None:
        """Go on from what `state_dict` returned, or raise `StateError` and change nothing.

        A state of torchdata's opens too, with `lacking` for what it does not hold. Our own states
        ignore `lacking`, so that one call serves before and after the move.
        """
        tracker = self.tracker
        if isinstance(saved, State):
            tracker.restore(tracker.appended(saved) if appended else saved)
        elif (native := state_of_native_sampler(saved)) is not None:
            with tracker.binding.restoring(native):
                tracker.restore(native)
        else:
            tracker.refresh(at_once=True)
            with _without_seed(tracker.binding):
                state = translate(tracker, saved, **lacking)
                with tracker.binding.restoring(state):
                    tracker.restore(state)
        layouts = [record.layout for record in tracker.ledger.progress.cursor.history[-1:]]
        self.goes_on_strided = any(one.split == "stride" and one.world_size > 1 for one in layouts)

    def announce(self, epoch: int) -> None:
        """Tell samplers that are never run which epoch it is."""
        tracker = self.tracker
        scope = EpochScope(epoch, ranks=tracker.binding if tracker.splits else None)
        if self.native is not None:
            scope.call(None, tell_epoch, [self.native], epoch)
        elif isinstance(tracker, CustomTracker) and tracker.sampling.pure:
            scope.call(None, tracker.numbering.settled().tell, self.chain, epoch)

    def read_ahead(self) -> None:
        """Always find a replayed sampler's last step by reading on, and never by its length."""
        if isinstance(sampling := self.tracker.sampling, ReplaySampling):
            sampling.sampler.is_expected_ahead = True

    def announce_early(self, epoch: int) -> bool:
        """Say whether a replayed sampler has been told of a coming epoch."""
        sampling, seed = self.tracker.sampling, self.tracker.binding.seed
        return isinstance(sampling, ReplaySampling) and sampling.announce(seed, epoch)


@contextmanager
def _without_seed(binding: Binding) -> Iterator[None]:
    """For a state that holds no seed: one that is to be drawn is left for the first use."""
    if binding.fixed_seed is not None:
        yield
        return
    binding.restored_seed = 0
    try:
        yield
    finally:
        binding.restored_seed = None


def adopt(
    dataset: Any, sampler: Any, batch_sampler: Any, shard: bool | None, tail: Tail
) -> Adopted:
    """`batch_sampler` is one that the user gave. Otherwise the caller sets the batch size."""
    batch_size, drop_last, batched = 1, False, batch_sampler is not None
    split: Split = "whole" if batched else "stride"
    if type(batch_sampler) is data.BatchSampler:
        batch_size, drop_last = batch_sampler.batch_size, batch_sampler.drop_last
        sampler, batched = batch_sampler.sampler, False
    elif batched:
        sampler, batch_size = batch_sampler, 0

    # A subclass with an __iter__ of its own has its own order, and is replayed like any wrapper.
    if isinstance(sampler, NativeSampler) and type(sampler).__iter__ is NativeSampler.__iter__:
        if sampler._sampling.batched != batched:
            right = "sampler" if batched else "batch_sampler"
            raise ValueError(f"Pass a {type(sampler).__name__} as {right}=.")
        _check_fit(sampler, dataset)
        tracker = sampler._settled()
        sampler._in_loader, sampler._replayed = True, False
        asked = sampler._asks_to_split if shard is None else shard
        tracker.binding.given_split = asked or (True if sampler._has_ranks else asked)
        split = "whole" if batched else "stride"
        return Adopted(tracker, batch_size, tail, drop_last, split, native=sampler)

    chain = chain_of(sampler)
    splitter = _splitter(chain, shard)
    splits = shard is not False and splitter is None
    atomic = False
    if is_stock_distributed(sampler) and not batched:
        tracker, splits, split = CustomTracker(DistributedSampling(sampler)), True, "stride"
        tail = "trim" if sampler.drop_last else tail
    elif type(sampler) is data.SequentialSampler and not batched:
        tracker = Tracker(SequentialSampler(sampler.data_source)._sampling)
    else:
        if atomic := batched and not splits:
            batch_size, batched, split = 1, False, "stride"
        elif split == "stride":
            split = "block"  # Its neighbours may belong together, as the rows of one class do.
        unit = "batch" if atomic else "sample"
        binding = Binding()
        foreign = CustomSampler(sampler, batched, None if splits else binding)
        tracker = CustomTracker(replay := ReplaySampling(foreign, dataset, unit))
        replay.notices = tracker.ledger.notices
        tracker.binding = binding
    binding, tracker.deals = tracker.binding, splits
    binding.given_split = shard
    binding.drawn.kind = f"{type(sampler).__name__} {length_of(dataset)}"
    if splitter is not None:
        binding.given_split = True
        binding.sampler_topology = Topology(splitter.rank, splitter.num_replicas)
    elif shard is None:
        tracker.doubt = _doubt(chain)
    if (native := next((s for s in chain if isinstance(s, NativeSampler)), None)) is not None:
        inner = native._tracker.binding
        binding.given_seed, binding.given_topology = inner.fixed_seed, inner.given_topology
        if binding.given_split is None:
            binding.given_split = native._asks_to_split
        elif not splits:  # The native one does the splitting, which takes one seed on all ranks.
            binding.given_split = True
    if isinstance(tracker, CustomTracker):
        tracker.listen(fresh=True)
    return Adopted(tracker, batch_size, tail, drop_last, split, atomic, chain)


def _check_fit(sampler: NativeSampler[Any], dataset: Any) -> None:
    order = sampler._sampling.order
    if order.describes_rows and length_of(dataset) not in (None, 0, order.size):
        raise ValueError(
            f"The {order.describes_rows} of this {type(sampler).__name__} cover {order.size} rows, "
            f"but the dataset has {len(dataset)}. They must describe every row of the dataset "
            "that the loader reads. To leave rows out, give the loader a Subset."
        )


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
