"""What a stream's class tells: who splits it, and whether its own state or a replay will do."""

from typing import Any, Literal, NamedTuple

import torch
from torch.utils.data import get_worker_info, graph, graph_settings

from seekloader.objects.copies import StandIns
from seekloader.objects.plain import has_state
from seekloader.objects.recognise import is_a
from seekloader.orders.dealing import Layout
from seekloader.orders.keys import derive_key
from seekloader.ranks.topology import Topology
from seekloader.streams.ending import EndRule
from seekloader.streams.state import StreamShape

Splitter = Literal["dataset", "loader", "kind"]
"""The dataset is split already or not at all; the loader deals its rows; or `view` splits it."""
_WEBDATASET = ("webdataset",)


class Sharing(NamedTuple):
    """How the ranks share the stream, as things stand."""

    topology: Topology
    splitter: Splitter
    layout: Layout
    shape: StreamShape
    rule: EndRule | None
    """How the ranks end an epoch, if they have streams of their own and are to end together."""

    @property
    def dealt_rank(self) -> int:
        """This rank's place in `layout`, whose world size is 1 unless the loader deals the rows."""
        return self.topology.rank if self.splitter == "loader" else 0

    @property
    def per_rank(self) -> bool:
        """Whether states differ by rank."""
        return self.topology.world_size > 1 and (self.shape.streams > 1 or not self.in_step)

    @property
    def in_step(self) -> bool:
        """Whether all ranks take the same steps."""
        return self.layout.tail != "exact" or (self.shape.streams == 1 and self.layout.drop_last)

    def with_batch_size(self, size: int) -> "Sharing":
        shape = self.shape._replace(rows=size * self.layout.world_size)
        return self._replace(layout=self.layout._replace(batch_size=size), shape=shape)

    def why_size_is_fixed(self, readers: int) -> str | None:
        """Why the batch size cannot change in an epoch that so many readers have begun."""
        if self.in_step or self.layout.world_size == 1 or readers == 1:
            return None
        return (
            'With tail="exact" and several workers, the ranks need not stand at the same row of '
            'the stream. Change the batch size between epochs, or use tail="pad".'
        )


class StreamTraits:
    """A stream that nothing is known about. It holds no dataset, and travels to the workers."""

    carries = True
    """Whether a pass may leave something in the dataset that the next one depends on."""
    repeatable = False
    """Whether a pass depends on nothing that only the dataset's own state would bring back."""
    is_split = False
    """Whether the stream itself says that the ranks share it, as a distributed sampler does."""
    always_splits = False
    """Whether torch's loader would split it too, so that `shard=False` does not keep it whole."""
    shuffles = False
    """Whether `view` orders it by the seed."""

    def __init__(self, dataset: Any) -> None:
        self.name = type(dataset).__name__
        self.stateful = has_state(dataset)
        self.unrepeatable = _unrepeatable_stage(dataset)
        """Why a replay cannot give the same samples again, if that is known."""
        self.inexact = False
        """Whether the dataset's own state is known to be of no use."""

    def splitter(self, topology: Topology, as_saved: bool) -> Splitter:
        """Who splits data that several ranks are to share.

        `as_saved` says that `view` had split the run that has been loaded.
        """
        return "loader"

    def view(self, dataset: Any, ranks: Topology, seed: int, epoch: int) -> Any:
        """What to iterate over in this process. `ranks` is one rank unless this splits."""
        return dataset

    def reads_all(self, splitter: Splitter, world_size: int) -> bool:
        """Whether all ranks go through the same rows, and so must make the same random draws."""
        return splitter == "loader"

    def signature(self) -> str | None:
        """What must be equal on all ranks for `view` to split the data rightly."""
        return None

    def stand_ins(self, dataset: Any) -> StandIns:
        """What a side pass is to read, if not a deep copy of the dataset."""
        return {}

    def forget_loaded(self, view: Any) -> None:
        """The state that was loaded has been used, and must not apply to another pass."""


class PipeTraits(StreamTraits):
    """Torch's own loader seeds a DataPipe's shufflers and sets up its `sharding_filter`."""

    carries = False

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self.name = "the DataPipe"
        pipes = graph_settings.get_all_graph_pipes(graph.traverse_dps(dataset))
        self.always_splits = any(hasattr(type(pipe), "apply_sharding") for pipe in pipes)
        self.shuffles = any(hasattr(type(pipe), "set_seed") for pipe in pipes)

    def splitter(self, topology: Topology, as_saved: bool) -> Splitter:
        return "kind" if self.always_splits else "loader"

    def view(self, dataset: Any, ranks: Topology, seed: int, epoch: int) -> Any:
        info = get_worker_info()
        reader, readers = (0, 1) if info is None else (info.id, info.num_workers)
        size = ranks.world_size
        graph_settings.apply_sharding(dataset, readers * size, reader * size + ranks.rank)
        generator = torch.Generator().manual_seed(derive_key(seed, epoch, "pipe"))
        with torch.device("cpu"):  # Torch draws from it on the default device.
            return graph_settings.apply_random_seed(dataset, generator)

    def reads_all(self, splitter: Splitter, world_size: int) -> bool:
        return splitter != "dataset"


def _unrepeatable_stage(stage: Any) -> str | None:
    """What to change, if this stage of a webdataset, or one in it, is seeded by the clock."""
    if (
        is_a(stage, "FilterFunction", of=_WEBDATASET)
        and getattr(stage.f, "__name__", "") == "_shuffle"
    ):
        if len(stage.args) < 3 and stage.kw.get("seed") is None and stage.kw.get("rng") is None:
            return (
                "Its shuffle() has no seed. Pass seed=, or rng=random for a new order each epoch."
            )
    elif is_a(stage, "ResampledShards", of=_WEBDATASET) and not stage.deterministic:
        return "It resamples its shards by the clock. Use ResampledShards(deterministic=True)."
    elif is_a(stage, "DataPipeline", "RandomMix", "RoundRobin", of=_WEBDATASET):
        inner = vars(stage).get("pipeline") or vars(stage).get("datasets") or ()
        return next(filter(None, map(_unrepeatable_stage, inner)), None)
    return None
