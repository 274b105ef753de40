"""What the DataLoader needs from the machinery behind it, for indexed data and streams alike."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from seekloader.core.history import Place
from seekloader.loading.options import Options
from seekloader.topology import Topology


class LastBatch(NamedTuple):
    """What this rank was last handed."""

    epoch: int
    step: int
    """Batches handed over before this one, in the whole run."""
    indices: list[Any]
    padding: int
    """How many at the end of the batch are repeats."""


class Share(NamedTuple):
    """What `gather` needs to know of the last batch."""

    topology: Topology
    first: int
    """The position of its first sample."""
    stride: int
    count: int  # type: ignore[assignment]
    padding: int


class Feed(Protocol):
    last_batch: LastBatch | None
    ends_epoch: bool
    """Whether the last batch was this rank's last of its epoch."""

    @property
    def seed(self) -> int: ...

    @property
    def topology(self) -> Topology:
        """The data-parallel ranks, whoever splits the data."""

    @property
    def per_rank(self) -> bool:
        """Whether states differ by rank, so that a single copy must be merged from all."""

    def supply(self, seed: int | None = None, topology: Topology | None = None) -> None:
        """Take a framework's rank-independent seed and data ranks. The user's own win."""

    def deal_in_blocks(self) -> None:
        """Give each rank a contiguous part of each step, with all padding at the step's end."""

    def divide_batch(self, divided: bool) -> None:
        """Whether the batch size is that of all ranks together."""

    def batches(self, options: Options) -> Iterator[Any]:
        """A pass. Nothing happens until its first `next`."""

    def place(self) -> Place: ...

    def length(self) -> int: ...

    def remaining(self) -> int: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Any, **lacking: Any) -> None: ...

    def set_epoch(self, epoch: int) -> None: ...

    def seek(self, epoch: int, position: int) -> None: ...

    def skip(self, samples: int) -> None: ...

    def indices_at(self, step: int) -> list[Any]: ...

    def share(self) -> Share:
        """Raises, on all ranks alike, if the last batch cannot be gathered."""

    def facts(self) -> dict[str, Any]:
        """What all ranks must agree on, by the name to report it under."""
