"""What a loader and its source share, whatever the kind of data."""

import weakref
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from torch.utils.data import BatchSampler

from seekloader.orders.dealing import Split, Tail
from seekloader.ranks.binding import Binding
from seekloader.ranks.store import shared_keys
from seekloader.ranks.topology import Topology
from seekloader.sources.epochs import DatasetEpochs
from seekloader.sources.threads import ThreadCheck
from seekloader.state.ledger import Ledger
from seekloader.workers.executor import Executor

Resizes = Literal["always", "between epochs", "never"]


@dataclass
class Settings:
    """The loader's arguments that decide which rows make a step, as a `Driver` may amend them."""

    batch_size: int | None
    drop_last: bool
    shard: bool | None
    tail: Literal["pad", "exact"] | None
    split: Split | None
    """Which rows of a step a rank gets, if not the source's own choice."""
    checks: bool
    max_errors: int
    num_workers: int
    persistent_workers: bool
    in_order: bool
    divides_batch: bool = False
    """Whether the batch size is that of all ranks together."""
    pads_streams: bool = False
    """Whether streams that the user has split pad to the longest, though `tail` does not say so."""
    pads_alone: bool = False
    """Whether a table's padding gets a step of its own."""
    resizes: Resizes = "always"
    """When the framework lets the program change the batch size."""

    def smallest_step(self, ranks: int) -> int:
        """The fewest samples that are not dropped at an epoch's end."""
        if not (self.drop_last and self.batch_size):
            return 1
        return self.batch_size * (1 if self.divides_batch else ranks)


class RunningIterator(Protocol):
    """What may be done to the loop's iterator between two batches."""

    def interrupt(self) -> None: ...

    def restart(self) -> None: ...


class Run:
    """One loader's ledger, seed and ranks, settings and workers."""

    def __init__(
        self, dataset: object, settings: Settings, ledger: Ledger, binding: Binding
    ) -> None:
        self.settings, self.ledger, self.binding = settings, ledger, binding
        self.executor = Executor()
        self.executor.drawn = binding.drawn
        self.dataset_epochs = DatasetEpochs.of(dataset, settings.checks, self.executor.stop)
        self.threads = ThreadCheck()
        self.is_copy = False
        """Whether it is a copy for a side pass, which moves nothing and talks to no other rank."""
        self.batch_sampler: BatchSampler | None = None
        """Torch's own, if the loader has one. See `resizing`."""
        self.built_batch_size = settings.batch_size
        self.resized_at: int | None = None
        """The step at which the program last set the batch size."""
        self.ranks_in_use: Topology | None = None
        """Those that the place is of, once a pass has begun or a state has been loaded."""
        self._iterator: weakref.ref[RunningIterator] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None}

    def note_ranks(self) -> None:
        ranks = self.topology
        self.ranks_in_use = Topology(ranks.rank, ranks.world_size)  # The group must be free to end.

    def note_iterator(self, iterator: RunningIterator) -> None:
        self._iterator = weakref.ref(iterator)
        self.note_ranks()

    def iterator(self) -> RunningIterator | None:
        """That of the latest pass, if it is still alive."""
        return None if self._iterator is None else self._iterator()

    @property
    def topology(self) -> Topology:
        """The data-parallel ranks, whoever splits the data."""
        return self.binding.data_ranks

    @property
    def tail(self) -> Tail:
        return self.settings.tail or "pad"

    @property
    def compares_ranks(self) -> bool:
        """Whether a pass that begins now is held against those of the other ranks."""
        if self.is_copy or not (self.settings.checks and self.binding.is_split):
            return False
        return self.topology.world_size > 1 and shared_keys(self.topology) is not None

    def rank_batch_size(self, size: int) -> int:
        """One rank's part of `batch_size`, which is 0 if the batches have no fixed size."""
        ranks = self.topology.world_size if self.settings.divides_batch else 1
        if ranks > 1 and (not size or size % ranks):
            raise ValueError(
                f"To divide each batch among {ranks} ranks, the loader needs a batch_size that is "
                f"a multiple of {ranks}. Change it, or stop splitting batches."
            )
        return size // ranks

    def need_order(self, what: str) -> None:
        if not self.settings.in_order:
            raise RuntimeError(
                f"{what} needs in_order=True. With in_order=False, the batches handed over are "
                "not a prefix of the order, so no position describes them."
            )
