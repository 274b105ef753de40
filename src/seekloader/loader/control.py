"""All that the adapters and the audit may ask of a loader or sampler, beyond its public members."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from seekloader.loader.data_loader import DataLoader
from seekloader.loader.from_torch import arguments_of
from seekloader.loader.gathering import batch_to_gather
from seekloader.objects.generators import global_generators
from seekloader.orders.dealing import Layout
from seekloader.orders.edits import excluded
from seekloader.ranks.topology import Topology
from seekloader.samplers.custom.sampler import chain_of, rank_attribute
from seekloader.samplers.custom.torchdata import reading as torchdata
from seekloader.samplers.inherited import InheritedOrder
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.scope import loader_is_calling
from seekloader.seeding.noise import noise_generators
from seekloader.sharded.source import ShardedSource
from seekloader.sources import preview
from seekloader.sources.epochs import tell_dataset
from seekloader.sources.iterator import Batches, PassHook
from seekloader.sources.resizing import rebuild_with
from seekloader.sources.source import Draft, Source
from seekloader.state.format import encode
from seekloader.state.history import Place
from seekloader.state.ledger import BatchInfo
from seekloader.state.progress import Progress
from seekloader.streams.source import StreamSource
from seekloader.tables.rows import fingerprint as fingerprint_of
from seekloader.tables.source import TableSource
from seekloader.workers.options import Options

__all__ = [
    "BatchInfo",
    "InheritedOrder",
    "PassHook",
    "arguments_of",
    "chain_of",
    "fingerprint_of",
    "loader_is_calling",
    "noise_generators",
    "rank_attribute",
    "tell_dataset",
    "torchdata",
]

Loader = DataLoader[Any]


def supply(
    part: Loader | NativeSampler[Any], seed: int | None, ranks: Topology | None, split: bool = True
) -> None:
    """Pass on a framework's seed, data ranks and wish to split the data. The user's own win."""
    owner = part._batch_source.run if isinstance(part, DataLoader) else part._settled()
    has_begun = owner.ledger.progress.place_without_peek.step > 0  # Such a run keeps its seed.
    owner.binding.supply(None if has_begun else seed, ranks, split)


def is_split(loader: Loader) -> bool | None:
    """Whether the ranks share one order, by the loader or its sampler. None if nobody has said."""
    return loader._batch_source.run.binding.is_split


def ask_for_padding(loader: Loader) -> None:
    """Have streams that the user has split pad to the longest, unless `tail` says otherwise."""
    loader._batch_source.run.settings.pads_streams = True


def count_as_trained(loader: Loader) -> None:
    """The latest batch has been trained on, so it is no peek even if its pass goes no further."""
    loader._batch_source.run.ledger.count_as_trained()


def settle_seed(loader: Loader) -> None:
    """Collective: if a split loader is to draw its seed, data rank 0's draw stands."""
    if (binding := loader._batch_source.run.binding).fixed_seed is None:
        binding.settle_seed()


def let_any_thread_save(loader: Loader) -> None:
    """For a framework that answers itself for the batches that one of its threads holds."""
    loader._batch_source.run.threads.any_may_save = True


def deal_stream(loader: Loader) -> None:
    """Split a stream of no known kind by rows, unless the user has said who splits it."""
    source = loader._batch_source
    unknown = isinstance(source, StreamSource) and source.is_plain
    if unknown and source.run.binding.given_split is None:
        source.run.binding.given_split = True


def saved_place(loader: Loader) -> Place:
    """Where a state would resume. After a `break`, `loader.epoch` is that of the next pass."""
    return loader._batch_source.run.ledger.progress.place


def is_restored(loader: Loader) -> bool:
    """Whether the next batch is the first since a state was loaded."""
    return loader._batch_source.run.ledger.progress.is_restored


@contextmanager
def padding_alone(loader: Loader) -> Iterator[None]:
    """A map-style loader's `len`, and passes that begin meanwhile, pad in a step of its own."""
    settings = loader._batch_source.run.settings
    before, settings.pads_alone = settings.pads_alone, True
    try:
        yield
    finally:
        settings.pads_alone = before


def own_pass(loader: Loader, hook: PassHook) -> Iterator[Any]:
    """The pass that `iter(loader)` makes, for a watcher that returns something around it."""
    return Batches(loader._batch_source, Options.of(loader), hook, loader._rank_check)


def latest(loader: Loader) -> BatchInfo | None:
    """What is known of the batch that `last_batch` and `gather` refer to."""
    return loader._batch_source.run.ledger.entry.latest


def set_latest(loader: Loader, step: BatchInfo | None) -> None:
    """For a framework that reads ahead of its loop. It puts the old one back before it reads on."""
    loader._batch_source.run.ledger.show(step)


def second_loader(loader: Loader, seed: int) -> Loader:
    """A copy with a place and a seed of its own. Only a stream's dataset is copied too."""
    shared = [loader.collate_fn, loader.worker_init_fn, vars(loader)["seed_fn"]]
    shared += [loader.generator, loader.multiprocessing_context]
    if isinstance(loader._batch_source, TableSource):
        shared.append(loader.dataset)
    second = copy.deepcopy(loader, global_generators() | {id(each): each for each in shared})
    binding = second._batch_source.run.binding
    binding.given_seed = binding.restored_seed = binding.drawn.generator = None
    binding.always_draws, binding.supplied_seed = False, seed
    if isinstance(source := second._batch_source, TableSource):
        source.note_binding()
    return second


def deal_in_blocks(loader: Loader, divide_batch: bool) -> None:
    """Give each rank a contiguous part of each step. `batch_size` may be that of all ranks."""
    source = loader._batch_source
    source.run.settings.split, source.run.settings.divides_batch = (
        source.run.settings.split or "block",
        divide_batch,
    )


def read_ahead(loader: Loader) -> None:
    """Read a custom sampler one step ahead, for a framework whose own loader does."""
    if isinstance(source := loader._batch_source, TableSource):
        source.read_ahead()


def stop_padding(loader: Loader) -> None:
    """Make a map-style loader's tail "exact"."""
    if isinstance(source := loader._batch_source, TableSource):
        vars(loader)["tail"] = source.run.settings.tail = "exact"


def insides(loader: Loader) -> dict[str, Any]:
    """The attributes that make another loader over the same data read as this one does."""
    names = ("_batch_source", "tail", "drop_last", "batch_sampler")
    return {name: getattr(loader, name) for name in names}


def announce_epoch(loader: Loader, epoch: int) -> bool:
    """Make `len(loader)` that of a coming epoch, and say whether a custom sampler was told of it.

    One whose order would change by being told twice is left to the pass.
    """
    source = loader._batch_source
    return isinstance(source, TableSource) and source.announce_epoch(epoch)


def announce_as_saved(loader: Loader) -> None:
    """After a load: tell such a sampler twice all the same, if the saved run had done so."""
    if isinstance(source := loader._batch_source, TableSource):
        source.announce_as_saved()


def side_pass(loader: Loader, epoch: int, hook: PassHook | None = None) -> Iterator[Any]:
    """An epoch of a map-style loader from its start. It moves nothing, and no watcher sees it."""
    return preview.side_pass(loader._batch_source, Options.of(loader), epoch, hook)


def tell(loader: Loader, cause: str, message: str) -> None:
    """Give a `DataWarning`, once for each loader and cause."""
    loader._batch_source.run.ledger.notices.warn_once(cause, message)


def warnings_of(loader: Loader) -> list[str]:
    """The `DataWarning`s that the loader has given so far."""
    return list(loader._batch_source.run.ledger.notices.told.values())


def excluded_rows(loader: Loader) -> list[int]:
    """The rows that `exclude` has been given."""
    return list(excluded(loader._batch_source.run.ledger.progress.cursor.edits).tolist())


def saved_batch_ratio(loader: Loader, state: Any) -> Fraction | None:
    """What `batch_size` must be multiplied by for a stream to take a state from mid-epoch.

    None if it is no such state, or if no batch size would do.
    """
    source = loader._batch_source
    if not isinstance(source, StreamSource) or loader.batch_size is None:
        return None
    return source.saved_batch_ratio(state)


def resize_stream(loader: Loader, batch_size: int) -> None:
    """Change the batch size of a stream's next pass."""
    rebuild_with(loader._batch_source.run, batch_size)


def bookmark(loader: Loader) -> "partial[dict[str, Any]]":
    """What gives this moment's state later, when one more batch has been read ahead of training.

    It adds the weights set since. For a native order, it adds exclusions and jumps too.
    """
    source = loader._batch_source
    if not loader.auto_commit:
        return partial(dict, loader.state_dict())
    datasets = source.run.dataset_epochs.save()
    return partial(_bookmarked, source, source.save(), source.run.ledger.progress, datasets)


def _bookmarked(source: Source, draft: Draft, then: Progress, datasets: Any) -> dict[str, Any]:
    state, changed = draft.state(source), source.run.ledger.progress.version != then.version
    if changed and isinstance(source, TableSource):
        state = source.with_later_changes(state, then.cursor)
    return encode(state._replace(datasets=datasets))


def excluded_late(loader: Loader) -> list[int]:
    """The rows of the latest batch that `exclude` has been given since."""
    entry = loader._batch_source.run.ledger.entry
    progress, latest = entry.progress, entry.latest
    if latest is None or not progress.cursor.edits:
        return []
    return list(np.intersect1d(latest.indices, excluded(progress.cursor.edits)).tolist())


def has_jumped(loader: Loader) -> bool:
    """Whether `seek` or `skip` has moved the cursor since the latest batch."""
    return loader._batch_source.run.ledger.progress.is_sought


def verify(loader: Loader) -> None:
    """`loader.verify()` for a program that has not asked for it, unless it has checks=False."""
    if loader._batch_source.run.settings.checks:
        loader.verify()


def confirm(loader: Loader) -> None:
    """Collective, after a pass's first batch: it is no look, so raise now if the ranks differ."""
    loader._rank_check.confirm(loader._batch_source.run)


def per_rank(loader: Loader) -> bool:
    """Whether states differ by rank, so that a single copy must be merged from all."""
    return loader._batch_source.describe().per_rank


def next_position(part: Loader | NativeSampler[Any]) -> int:
    """Where in its epoch a pass that began now would start."""
    owner = part._batch_source.run if isinstance(part, DataLoader) else part._settled()
    return owner.ledger.progress.place_of_next_pass.position


def rows_to_gather(loader: Loader) -> int:
    """The last batch's samples, padding included. Raises on all ranks where `gather` would."""
    latest, _ = batch_to_gather(loader._batch_source)
    return len(latest.indices)


class Dealing(NamedTuple):
    layout: Layout
    by_loader: bool
    """Whether the loader deals one order to the ranks. If not, each rank runs its own."""
    counts_batches: bool
    """Whether positions count whole batches, as with a batch sampler that splits the data."""
    replayed: bool
    """Whether the sampler has to be run to learn its order."""


def dealing(loader: Loader) -> Dealing | None:
    """How a map-style loader's samples become batches. None for a stream."""
    if not isinstance(source := loader._batch_source, TableSource):
        return None
    found = source.describe()
    if found.layout is None:
        raise ValueError(found.problems[0])
    return Dealing(found.layout, found.splits, found.counts_batches, found.replayed)


class Diagnosis(NamedTuple):
    resume: str
    """The guarantee that holds, as `describe` names it."""
    problems: list[str]
    splits: bool | None
    """Whether the loader, and not its sampler or stream, splits the data. None if it refuses."""
    has_ranks: bool
    """Whether the user or a framework has named the data ranks."""


def diagnose(loader: Loader) -> Diagnosis:
    """What the loader knows of itself without reading anything."""
    source, binding = loader._batch_source, loader._batch_source.run.binding
    has_ranks, found = bool(binding.given_topology or binding.supplied_topology), source.describe()
    splits: bool | None = found.splits
    if found.layout is None:
        splits = isinstance(source, ShardedSource) or None
    elif isinstance(source, TableSource):
        splits = found.layout.world_size > 1 and binding.sampler_topology is None
    return Diagnosis(found.resume, found.problems, splits, has_ranks)


class Decisions(NamedTuple):
    """What has been said of the split and the seed."""

    is_undecided: bool
    """There are several ranks and nobody has said who splits, so the loader cannot be saved."""
    ambiguous: str | None
    """What makes such a loader raise at its second batch."""
    seed: int | None
    """None if it is one to be drawn."""
    has_own_seed: bool
    refusal: str | None
    """What a split pass would raise for want of a process group."""


def decisions(loader: Loader) -> Decisions:
    """It draws no seed."""
    source, refusal = loader._batch_source, None
    binding = source.run.binding
    try:
        binding.need_ranks()
        if source.describe().follows_seed:
            binding.need_one_seed()
    except ValueError as error:
        refusal = str(error)
    ambiguous = source.describe().ambiguous if binding.is_undecided else None
    seed, own = binding.fixed_seed, binding.has_own_seed
    return Decisions(binding.is_undecided, ambiguous, seed, own, refusal)


class SamplerFacts(NamedTuple):
    makes_batches: bool
    has_seed: bool
    """Whether the user gave it one."""
    in_loader: bool
    """Whether one of our loaders moves its cursor."""


def sampler_facts(sampler: NativeSampler[Any]) -> SamplerFacts:
    has_seed = sampler._traversal.binding.given_seed is not None
    return SamplerFacts(sampler._sampling.batched, has_seed, sampler._in_loader)


def remainder(loader: Loader, step: BatchInfo) -> int:
    """On a pass's last batch: the samples of all ranks in its step, or 0 if it is full. Else -1."""
    source, size, layout = loader._batch_source, step.span.size, step.layout
    if not (step.ends_pass and isinstance(source, TableSource) and source.describe().splits):
        return -1
    return 0 if size == layout.batch_size * layout.world_size else size


Watcher = Callable[[Loader], PassHook | Iterator[Any] | None]
"""Called by `iter(loader)`. Returns a hook for the pass, an iterator in its place, or None."""


def watch(loader: Loader, watcher: Watcher | None) -> None:
    loader._watcher = watcher


def watcher_of(loader: Loader) -> Watcher | None:
    return loader._watcher
