"""What a `Driver` tells of a loader, and of a saved state. Nothing here changes either."""

from fractions import Fraction
from typing import Any, NamedTuple

from seekloader.loader.choice import HuggingFaceSource
from seekloader.loader.data_loader import DataLoader
from seekloader.loader.from_torch import arguments_of
from seekloader.loader.gathering import batch_to_gather
from seekloader.orders.dealing import Layout
from seekloader.orders.edits import excluded
from seekloader.orders.keys import Indices
from seekloader.ranks.binding import Binding
from seekloader.samplers.custom import torchdata_state as torchdata
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.scope import loader_is_calling
from seekloader.sharded.source import ShardedSource
from seekloader.sources.source import Source, SourceInfo
from seekloader.state.history import Place
from seekloader.state.ledger import BatchInfo, Ledger
from seekloader.streams.source import StreamSource
from seekloader.tables.source import TableSource

Driven = DataLoader[Any] | NativeSampler[Any]


class LoaderInfo:
    """A live, read-only view of a loader. No member reads data, draws a seed or waits for a rank.

    For a native sampler, the members about the seed, the ranks and the place hold too. The others
    raise `TypeError`.
    """

    __slots__ = ("_driven",)

    def __init__(self, driven: Driven) -> None:
        self._driven = driven

    # The seed and the ranks.

    @property
    def seed(self) -> int | None:
        """The seed, or None if it is one to be drawn."""
        return self._binding.fixed_seed

    @property
    def has_given_seed(self) -> bool:
        """Whether the user has passed a seed."""
        return self._binding.given_seed is not None

    @property
    def has_own_seed(self) -> bool:
        """Whether other ranks may have other seeds, so that only its own state resumes this one."""
        return self._binding.has_own_seed

    @property
    def has_ranks(self) -> bool:
        """Whether the user or a framework has named the data ranks."""
        return bool(self._binding.given_topology or self._binding.supplied_topology)

    @property
    def is_split(self) -> bool | None:
        """Whether the ranks share one order, by the loader or its sampler. None if nobody says."""
        return self._binding.is_split

    @property
    def is_undecided(self) -> bool:
        """Whether there are several ranks and nobody has said who splits. It cannot be saved."""
        return self._binding.is_undecided

    # The place.

    @property
    def place(self) -> Place:
        """Where a state would resume. After a `break`, `loader.epoch` is that of the next pass."""
        return self._ledger.progress.place

    @property
    def next_position(self) -> int:
        """Where in its epoch a pass that began now would start."""
        return self._ledger.progress.place_of_next_pass.position

    @property
    def is_restored(self) -> bool:
        """Whether the next batch is the first since a state was loaded."""
        return self._ledger.progress.is_restored

    @property
    def has_jumped(self) -> bool:
        """Whether `seek` or `skip` has led into an epoch since the latest batch."""
        return self._ledger.progress.is_sought

    @property
    def excluded(self) -> Indices:
        """The rows that `exclude` has been given."""
        return excluded(self._ledger.progress.cursor.edits)

    @property
    def batch(self) -> BatchInfo | None:
        """All that is known of the batch that `last_batch` and `gather` refer to."""
        return self._ledger.entry.latest

    @property
    def warnings(self) -> list[str]:
        """The `DataWarning`s that have been given so far."""
        return list(self._ledger.notices.told.values())

    # The data.

    @property
    def source(self) -> SourceInfo:
        """How the data is dealt and resumed, and whether states differ by rank."""
        return self._source.describe()

    @property
    def is_stream(self) -> bool:
        """Whether its samples come by iteration, and not by index."""
        return not isinstance(self._source, TableSource)

    @property
    def table_layout(self) -> Layout | None:
        """How a map-style loader cuts its order into steps. None for a stream.

        Raises:
            ValueError: The settings cannot be met on these ranks.
        """
        if self.is_stream:
            return None
        if (found := self.source).layout is None:
            raise ValueError(found.problems[0])
        return found.layout

    @property
    def loader_splits(self) -> bool | None:
        """Whether the loader, and not its sampler or stream, splits. None if it would refuse."""
        if (found := self.source).layout is None:
            return isinstance(self._source.chosen, ShardedSource) or None
        if isinstance(self._source, TableSource):
            return found.layout.world_size > 1 and self._binding.sampler_topology is None
        return found.splits

    @property
    def refusal(self) -> str | None:
        """What a split pass would raise for want of a process group."""
        try:
            self._binding.need_ranks()
            if self.source.follows_seed:
                self._binding.need_one_seed()
        except ValueError as error:
            return str(error)
        return None

    @property
    def batch_to_gather(self) -> BatchInfo:
        """`batch`, for a collective over its rows. Raises on all ranks where `gather` would."""
        latest, _ = batch_to_gather(self._source)
        return latest

    def batch_ratio(self, state: Any) -> Fraction | None:
        """What a stream's `batch_size` must be multiplied by to take a state from mid-epoch.

        None if it is no such state, or if no batch size would do.
        """
        source = self._source
        source = source.rows if isinstance(source, HuggingFaceSource) else source
        if not isinstance(source, StreamSource) or self._loader.batch_size is None:
            return None
        return source.saved_batch_ratio(state)

    # How it is used.

    @property
    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments for a loader like it, around the same dataset and sampler."""
        return arguments_of(self._loader, DataLoader)

    @property
    def on_pass(self) -> Any:
        """The callback that `Driver.on_pass` was last given."""
        return self._loader._watcher

    @property
    def in_loader(self) -> bool:
        """Whether it is one of our loaders, or a sampler whose place one of them moves."""
        return isinstance(self._driven, DataLoader) or self._driven._in_loader

    @property
    def makes_batches(self) -> bool:
        """Whether it yields batches, and not single samples or indices."""
        if isinstance(self._driven, DataLoader):
            return self._driven.batch_sampler is not None
        return self._driven._sampling.batched

    @property
    def is_running_sampler(self) -> bool:
        """Whether the sampler's code that asks was called by a loader, and not by the program."""
        return loader_is_calling()

    @property
    def _loader(self) -> DataLoader[Any]:
        if not isinstance(self._driven, DataLoader):
            raise TypeError(
                f"This takes a seekloader.DataLoader, and the Driver has a "
                f"{type(self._driven).__name__}. Make a Driver of the loader around it."
            )
        return self._driven

    @property
    def _source(self) -> Source:
        return self._loader._batch_source

    @property
    def _binding(self) -> Binding:
        if isinstance(self._driven, DataLoader):
            return self._source.run.binding
        return self._driven._settled().binding

    @property
    def _ledger(self) -> Ledger:
        if isinstance(self._driven, DataLoader):
            return self._source.run.ledger
        return self._driven._settled().ledger


class StateInfo(NamedTuple):
    """What one of our states says."""

    state: dict[str, Any]
    """The state itself, with the parts of all the ranks that were given."""
    place: Place
    order: str
    """The kind of its order, such as "sequential" or "random"."""
    is_split: bool
    per_rank: bool
    """Whether it holds something that differs by rank."""
    has_exclusions: bool
    batch_sizes: tuple[int, int] | None
    """The size that its loader was built with and the one assigned since, if they differ."""


class TorchdataInfo:
    """What a state of torchdata's `StatefulDataLoader` says of its rank's epoch.

    Its members raise `StateError` for a state that no loader of ours could open.
    """

    def __init__(self, state: Any) -> None:
        self._state = state

    @property
    def batches(self) -> int:
        """How many the rank has had."""
        found = torchdata.read(self._state)
        return found.batches + found.later_batches

    @property
    def batch_size(self) -> int | None:
        """None if it does not tell."""
        return torchdata.read(self._state).batch_size
