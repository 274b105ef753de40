"""The source for a Hugging Face stream that the loader splits by lanes."""

from functools import cached_property
from typing import Any

from seekloader.sharded.branches import BranchReader
from seekloader.sharded.hugging_face import NotByShards, Pipeline
from seekloader.sharded.look import filtered_rows, suits_lanes
from seekloader.sharded.passes import ShardedPass
from seekloader.sharded.source import ShardedSource
from seekloader.sharded.stream import ShardedStream, from_pipeline
from seekloader.sources.epochs import announce
from seekloader.sources.run import Run
from seekloader.sources.source import Draft, Pass
from seekloader.state.format import State
from seekloader.state.ledger import Entry
from seekloader.validate import read_int
from seekloader.workers.options import Options


def has_plain_order(dataset: Any) -> bool:
    try:
        return Pipeline(dataset).has_plain_order
    except NotByShards:
        return True


def source_for(dataset: Any, run: Run) -> "PipelineSource | None":
    """None unless its stages can be applied shard by shard."""
    try:
        return PipelineSource(from_pipeline(Pipeline(dataset).for_loader()), run)
    except NotByShards:
        return None


class PipelineSource(ShardedSource):
    """The loader's dataset is the user's stream, whose own epoch decides the shuffle."""

    def __init__(self, stream: ShardedStream, run: Run) -> None:
        super().__init__(stream, run.settings, run)
        self.suits_lanes: bool | None = None
        """None before the `look`."""

    def look(self) -> None:
        if self.suits_lanes is None:
            source = self.stream._sources[0]
            assert isinstance(source.read, BranchReader)
            self.suits_lanes = suits_lanes(source.shards, source.read.ending)

    @cached_property
    def _filtered_rows(self) -> list[int]:
        return filtered_rows(self.stream._sources[0].shards)

    def begin(self, options: Options) -> Pass:
        running, run = super().begin(options), self.run
        assert isinstance(running, ShardedPass)
        place, shuffles = run.ledger.progress.cursor, self._cursor.shuffles
        if not run.ledger.progress.open:
            return running
        announce(options, run.binding.seed, place.epoch, run.dataset_epochs.shifts(place.epoch))
        if not place.position or place.epoch not in shuffles:
            shuffles[place.epoch] = options.dataset.epoch
        if running.shared_facts is not None:
            running.shared_facts["stream's epoch"] = shuffles[place.epoch]
            if not place.position:
                running.shared_facts["rows that filter() keeps"] = self._filtered_rows
        return running

    def save(self) -> Draft:
        return super().save()._replace(finish=PipelineSource._state_of)

    def _state_of(self, entry: Entry) -> State:
        state = super()._state_of(entry)
        if not state.place.position or state.place.epoch not in self._cursor.shuffles:
            return state
        [own] = state.ranks
        return state._replace(ranks=(own | {"shuffle": self._cursor.shuffles[state.place.epoch]},))

    def restore(self, saved: State, appended: bool) -> None:
        told = [read_int("its epoch", e["shuffle"]) for e in saved.ranks if "shuffle" in e]
        super().restore(saved, appended)
        epoch = self.run.ledger.progress.cursor.epoch
        self._cursor.shuffles = {epoch: told[0]} if told else {}
