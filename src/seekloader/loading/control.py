"""All that the adapters and the audit may ask of a loader or sampler, beyond its public members."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from seekloader.core.dealing import Layout
from seekloader.loading.fetch import tell_dataset
from seekloader.loading.indexed import IndexedFeed
from seekloader.loading.loader import DataLoader
from seekloader.loading.options import Options
from seekloader.rng import Borrowed, Seeder
from seekloader.samplers.chain import chain_of, rank_attribute, tell_epoch
from seekloader.samplers.loan import LOAN
from seekloader.samplers.migration import reading as torchdata
from seekloader.samplers.migration.borrowed import BorrowedOrder
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.replay import ReplaySource
from seekloader.topology import Topology

__all__ = ["BorrowedOrder", "chain_of", "rank_attribute", "tell_dataset", "torchdata"]

Loader = DataLoader[Any]


def supply(part: Loader | NativeSampler[Any], seed: int | None, ranks: Topology | None) -> None:
    """Pass on a framework's seed and data ranks, where it has them. The user's own win."""
    (part._feed if isinstance(part, DataLoader) else part._settled()).supply(seed, ranks)


def deal_in_blocks(loader: Loader, divide_batch: bool) -> None:
    """Give each rank a contiguous part of each step. `batch_size` may be that of all ranks."""
    loader._feed.deal_in_blocks()
    loader._feed.divide_batch(divide_batch)


def stop_padding(loader: Loader) -> None:
    """Make a map-style loader's tail "exact"."""
    if isinstance(feed := loader._feed, IndexedFeed):
        vars(loader)["tail"] = "exact"
        if feed.adopted.tail == "pad":
            feed.adopted.tail = "exact"


def insides(loader: Loader) -> dict[str, Any]:
    """The attributes that make another loader over the same data read as this one does."""
    names = ("_feed", "_wiring", "tail", "drop_last", "batch_sampler")
    return {name: getattr(loader, name) for name in names}


def announce_epoch(loader: Loader, epoch: int) -> bool:
    """Tell foreign samplers the epoch before its first batch, and say whether there are any."""
    feed = loader._feed
    if not isinstance(feed, IndexedFeed) or not isinstance(feed.tracker.source, ReplaySource):
        return False
    token = LOAN.set(feed.tracker.source._sampler._loan(loader.seed, epoch))
    try:
        with Borrowed():
            Seeder(loader.seed, epoch, "sampler").seed(0)
            tell_epoch(feed.adopted.chain, epoch)
    finally:
        LOAN.reset(token)
    return True


def loader_is_calling() -> bool:
    """In a sampler's method: whether the call is a loader's own, and not the program's."""
    return LOAN.get() is not None


def side_pass(loader: Loader, epoch: int) -> Iterator[Any]:
    """An epoch of a map-style loader from its start. It moves nothing, and no watcher sees it."""
    try:
        feed = copy.deepcopy(loader._feed, {id(loader.dataset): loader.dataset})
    except TypeError as error:
        raise RuntimeError(
            "A second pass over the train loader would move the run's place, and its sampler "
            f"cannot be copied ({error}). Build another loader for this pass."
        ) from error
    feed.seek(epoch, 0)
    return feed.batches(Options.of(loader))


def per_rank(loader: Loader) -> bool:
    """Whether states differ by rank, so that a single copy must be merged from all."""
    return loader._feed.per_rank


def next_position(part: Loader | NativeSampler[Any]) -> int:
    """Where in its epoch a pass that began now would start."""
    owner: Any = part._feed if isinstance(part, DataLoader) else part._settled()
    return int(getattr(owner, "tracker", owner).ledger.progress.upcoming.position)


def rows_to_gather(loader: Loader) -> int:
    """The last batch's samples, padding included. Raises on all ranks where `gather` would."""
    return loader._feed.share().count


class Dealing(NamedTuple):
    layout: Layout
    by_loader: bool
    """Whether the loader deals one order to the ranks. If not, each rank runs its own."""
    counts_batches: bool
    """Whether positions count whole batches, as with a batch sampler that splits the data."""


def dealing(loader: Loader) -> Dealing | None:
    """How a map-style loader's samples become batches. None for a stream."""
    if not isinstance(feed := loader._feed, IndexedFeed):
        return None
    return Dealing(feed.dealing().layout, feed.tracker.splits, feed.adopted.atomic)


class Diagnosis(NamedTuple):
    resume: str
    """The guarantee that holds, as `describe` names it."""
    problems: list[str]
    splits: bool
    """Whether the loader, and not its sampler or stream, splits the data over several ranks."""
    has_ranks: bool
    """Whether the user or a framework has named the data ranks."""


def diagnose(loader: Loader) -> Diagnosis:
    """What the loader knows of itself without reading anything."""
    feed: Any = loader._feed
    if not isinstance(feed, IndexedFeed):
        problems = feed.problems()
        splits = not problems and feed.setup().splitter != "dataset"
        return Diagnosis(feed.resume, problems, splits, True)
    tracker = feed.tracker
    has_ranks = bool(tracker.binding.given_topology or tracker.binding.supplied_topology)
    try:
        splits = feed.dealing().layout.world_size > 1 and tracker.sampler_topology is None
    except ValueError as error:  # The first pass would raise this.
        return Diagnosis(tracker.source.resume, [str(error)], False, has_ranks)
    return Diagnosis(tracker.source.resume, [], splits, has_ranks)


class SamplerFacts(NamedTuple):
    makes_batches: bool
    has_seed: bool
    """Whether the user gave it one."""
    in_loader: bool
    """Whether one of our loaders moves its cursor."""


def sampler_facts(sampler: NativeSampler[Any]) -> SamplerFacts:
    has_seed = sampler._tracker.binding.given_seed is not None
    return SamplerFacts(sampler._source.batched, has_seed, sampler._in_loader)


class StepFacts(NamedTuple):
    indices: list[Any]
    last: bool
    """Whether this is the rank's last batch of the epoch."""
    remainder: int
    """On that batch: the samples of all ranks in its step, or 0 if it is full. Else -1."""


class PassHook(Protocol):
    """Follows one pass."""

    def hand_over(self, batch: Any, step: StepFacts) -> Any:
        """Return what the loop is to get. The cursor may not count this batch yet."""

    def close(self) -> None:
        """The pass has ended or has been dropped. It may be said more than once."""


Watcher = Callable[[Loader], PassHook | Iterator[Any] | None]
"""Called by `iter(loader)`. Returns a hook for the pass, an iterator in its place, or None."""


def watch(loader: Loader, watcher: Watcher | None) -> None:
    loader._pass_wrapper = None if watcher is None else _Wrapper(watcher)


def watcher_of(loader: Loader) -> Watcher | None:
    return getattr(loader._pass_wrapper, "watcher", None)


@dataclass
class _Wrapper:
    watcher: Watcher | None

    def __call__(self, loader: Loader, batches: Iterator[Any]) -> Iterator[Any]:
        found = self.watcher and self.watcher(loader)
        if found is None:
            return batches
        return found if isinstance(found, Iterator) else _Hooked(loader, batches, found)


class _Hooked(Iterator[Any]):
    def __init__(self, loader: Loader, batches: Iterator[Any], hook: Any) -> None:
        self._loader, self._batches, self._hook = loader, batches, hook

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            self._hook.close()
            raise
        feed: Any = self._loader._feed
        remainder = -1
        if feed.ends_epoch and isinstance(feed, IndexedFeed) and feed._last and feed.tracker.splits:
            job, (layout, _) = feed._last
            samples = job.step.stop - job.step.start
            remainder = 0 if samples == layout.batch_size * layout.world_size else samples
        step = StepFacts(feed.last_batch.indices, feed.ends_epoch, remainder)
        return self._hook.hand_over(batch, step)

    def __del__(self) -> None:
        self._hook.close()
