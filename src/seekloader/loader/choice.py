"""Choose and build the source for a loader's dataset and sampler."""

import sys
from collections.abc import Sized
from functools import cached_property
from importlib import import_module
from typing import Any

from torch.utils import data

from seekloader.errors import START_OVER, StateError
from seekloader.objects.copies import StandIns, as_is
from seekloader.objects.plain import has_state
from seekloader.sharded.source import ShardedSource
from seekloader.sharded.stream import ShardedStream
from seekloader.sources.run import Settings
from seekloader.sources.source import Draft, Facts, Move, Pass, Source, SourceInfo
from seekloader.state.format import SHARDED, State
from seekloader.streams.source import StreamSource
from seekloader.tables.fetch import is_tensordict
from seekloader.tables.source import TableSource
from seekloader.tables.stateful import StatefulSource
from seekloader.workers.options import Options


def make_source(
    loader: data.DataLoader[Any], given_batch_sampler: Any, settings: Settings
) -> Source:
    dataset = loader.dataset
    if isinstance(dataset, ShardedStream):
        return ShardedSource(dataset, settings)
    # Only a program that has imported `datasets` can hold one of its streams.
    if isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ())):
        return HuggingFaceSource(dataset, settings)
    if isinstance(dataset, data.IterableDataset):
        return StreamSource(dataset, settings)
    # A TensorDict's `state_dict` is its rows, which reading does not change.
    stateful = has_state(dataset) and not is_tensordict(dataset)
    kind = StatefulSource if stateful else TableSource
    return kind(dataset, loader.sampler, given_batch_sampler, settings)


class HuggingFaceSource(Source):
    """Reads a Hugging Face stream by lanes if the loader splits it and they keep its meaning.

    Otherwise it is a stream like any other. A framework says who splits only after the loader has
    been built, so two sources share one run, and the choice stays open until that has begun. A run
    then keeps its source, and a loaded state brings its own. Only one that an earlier release has
    split with `split_dataset_by_node` chooses again, once its epoch is over.
    """

    def __init__(self, dataset: Any, settings: Settings) -> None:
        self._dataset, self.rows = dataset, StreamSource(dataset, settings)
        self.run = self.rows.run
        self._source: Source = self.rows
        self._is_loaded = False  # with a place that only `_source` can go on from
        plain = type(dataset).__iter__ is sys.modules["datasets"].IterableDataset.__iter__
        is_whole = dataset._distributed is None and plain and not isinstance(dataset, Sized)
        self._may_use_lanes = is_whole and settings.split is None and settings.shard is not False

    @cached_property
    def _lanes(self) -> Any:
        """None if the stages do not allow them. To find out may open files."""
        return import_module("seekloader.sharded.pipeline").source_for(self._dataset, self.run)

    @cached_property
    def _has_plain_order(self) -> Any:
        return import_module("seekloader.sharded.pipeline").has_plain_order(self._dataset)

    @property
    def chosen(self) -> Source:
        progress = self.run.ledger.progress
        if self.run.is_copy:  # The iterator of a look, which may have been kept, is not its own.
            has_begun = progress.place_without_peek.step > 0
        else:
            has_begun = progress.open or progress.place.step > 0
        if not (self._is_loaded or has_begun):
            self._use(self._best())
        return self._source

    def _best(self) -> Source:
        # Lanes would ignore a place that the program has loaded into the stream itself.
        is_free = self._may_use_lanes and not getattr(self._dataset, "_starting_state_dict", None)
        if not (is_free and self.run.binding.is_split):
            return self.rows
        # Results are lined up with such a stream. To name a tail is to give each rank its files.
        names_tail = self.run.settings.tail is not None and self.run.topology.world_size > 1
        lanes = None if self._has_plain_order and not names_tail else self._lanes
        return self.rows if lanes is None or lanes.suits_lanes is False else lanes

    def _use(self, source: Source) -> None:
        """What a look has left in the ledger is of the other source."""
        if source is not self._source:
            self.run.executor.stop()
            self.run.ledger.start_readers(None)
            self._source = source
            if source is not self.rows:
                self._lanes.offer_seed()

    def begin(self, options: Options) -> Pass:
        place = self.run.ledger.progress.place_of_next_pass
        is_new = not (self._is_loaded or place.step)
        ends_node_split = self.rows.was_split_by_kind and not (place.position or self.run.is_copy)
        if ends_node_split:
            self.rows.forget_saved_split()
        if is_new or ends_node_split:
            if self._best() is not self.rows:
                self._lanes.look()
            self._use(self._best())
        return self._source.begin(options)

    def restore(self, state: State, appended: bool) -> None:
        source: Source = self.rows
        if state.identity.kind == SHARDED:
            if not self._may_use_lanes or self._lanes is None:
                raise StateError(
                    "This state was saved by a loader that split its Hugging Face stream by lanes, "
                    "which this one cannot. Build the stream as in the saved run, and leave "
                    f"shard=False and split= out. {START_OVER}"
                )
            source = self._lanes
        ledger, readers = self.run.ledger, self.run.ledger.entry.readers
        if source is self._source:
            source.restore(state, appended)
        else:
            ledger.note(None)
            try:
                source.restore(state, appended)
            except BaseException:
                ledger.note(readers)
                raise
            self.run.executor.stop()
        if source is not self.rows:
            self.rows.forget_saved_split()
        self._source, self._is_loaded = source, bool(state.place.step or state.place.position)

    def describe(self) -> SourceInfo:
        return self.chosen.describe()

    def identity(self) -> Facts:
        return self.chosen.identity()

    def count(self, whole: bool) -> int:
        return self.rows.count(whole)  # A stream that has a length does not go by lanes.

    def move(self, move: Move) -> None:
        self.chosen.move(move)

    def save(self) -> Draft:
        return self.chosen.save()

    def shared_with_copy(self, options: Options) -> StandIns:
        lanes = self._lanes if self.chosen is not self.rows else vars(self).get("_lanes")
        return self.rows.shared_with_copy(options) | (as_is(lanes.stream) if lanes else {})
