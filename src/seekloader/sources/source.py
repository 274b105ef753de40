"""What the iterator and the loader need from a source, whatever the kind of dataset."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from seekloader.errors import StateError
from seekloader.orders.dealing import Split, Tail
from seekloader.ranks.binding import Binding
from seekloader.ranks.topology import Topology
from seekloader.sources.committing import Committing
from seekloader.sources.epochs import DatasetEpochs
from seekloader.sources.threads import ThreadCheck
from seekloader.state.format import check_one_run, decode, merge
from seekloader.state.history import Place
from seekloader.state.ledger import Handout, Ledger
from seekloader.workers.executor import Executor
from seekloader.workers.options import Options

UNEVEN_TAIL = (
    'With tail="exact", some ranks may have no batch in a stream\'s last steps, so gather() could '
    'hang there. Use tail="pad": gather() removes the padding.'
)


class LastBatch(NamedTuple):
    """What this rank was last handed."""

    epoch: int
    step: int
    """Batches handed over before this one, in the whole run."""
    indices: list[Any]
    padding: int
    """How many at the end of the batch are repeats."""


Offer = tuple[list[Any], Handout, Any]
"""A batch on its tray, what is known of it, and the readers' states after it."""


class Source(Committing):
    """Plans a pass's work, and says what a state holds. It changes only through its ledger."""

    def __init__(self, ledger: Ledger, binding: Binding, loader: Any) -> None:
        self.ledger, self.binding = ledger, binding
        self.executor = Executor()
        self.executor.drawn = binding.drawn
        self._tail: Tail = loader.tail or "pad"
        self.pads = loader.tail == "pad"
        """Whether padding has been asked for, which streams that the user has split need."""
        self.checks: bool = loader.checks
        self.num_workers: int = loader.num_workers
        self.in_order: bool = loader.in_order
        """The loader keeps these two up to date, since a state depends on them."""
        self.split: Split | None = None
        """Which rows of a step a rank gets, if not the source's own choice."""
        self.divides_batch = False
        """Whether the batch size is that of all ranks together."""
        self.dataset_epochs = DatasetEpochs(loader.dataset, self.checks, self.executor.stop)
        self.threads = ThreadCheck()
        self.is_twin = False
        """Whether it is a copy, for a pass that moves nothing and talks to no other rank."""

    def shared_with_twin(self, options: Options) -> dict[int, Any]:
        """By their ids, what a twin is to have in place of deep copies of this source's parts."""
        return {id(options.dataset): options.dataset}

    # A pass, in the order of the iterator's calls.

    def begin(self, options: Options) -> None:
        """Move the ledger to where a new pass starts."""
        self.executor.begin(options)
        self.ledger.progress = self.ledger.progress.begun()

    def align(self) -> None:
        """Before each plan: move the cursor on if the rest of its epoch makes no step."""

    @abstractmethod
    def steps(self, options: Options) -> Iterator[Offer]:
        """This rank's batches from the cursor on. It is asked again if the cursor is moved.

        If they run out before one that `ends_pass`, the source has rolled the cursor over itself.
        """

    def offers(self, options: Options) -> Iterator[Offer]:
        """`steps`. If they have to be committed, each is put on record as open."""

        def recorded(offer: Offer) -> Offer:
            self.record(offer[1].span, offer[1].layout, len(offer[1].indices))
            return offer

        steps = self.steps(options)
        return steps if self.ledger.commits is None else map(recorded, steps)

    def interrupt(self) -> None:
        """An error has stopped the pass. New workers will see what the user has repaired."""
        self.executor.stop()

    def move_on(self) -> bool:
        """The iterator that raised is advanced again. Pass over a batch that could not be read.

        Returns whether that has ended the pass.
        """
        return False

    def end(self, finished: bool) -> None:
        """The latest pass has run out, or has been dropped."""
        self.executor.end()

    # The state.

    @abstractmethod
    def load_state_dict(self, state: Any, **lacking: Any) -> None: ...

    @property
    @abstractmethod
    def per_rank(self) -> bool:
        """Whether states differ by rank, so that a single copy must be merged from all."""

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """What all ranks must agree on, by the name to report it under."""

    @abstractmethod
    def shared_facts(self) -> dict[str, Any] | None:
        """Like `facts`, at a pass's start, but only what would spoil the split. It runs nothing.

        None if the ranks need not agree, or not all have to run the loader.
        """

    def first_step_facts(self) -> dict[str, Any]:
        """Further `shared_facts`, which are known once the pass's first step has been read."""
        return {}

    @abstractmethod
    def follows_seed(self) -> bool:
        """Whether the seed has a say in the order. It is asked after a pass's first step."""

    @property
    def ends_unevenly(self) -> bool:
        return self._tail == "exact"

    def ambiguous(self) -> str | None:
        """What makes it unclear whether several ranks are to split the data, if anything does."""
        return None

    def rows(self) -> str | None:
        """The fingerprint of the rows that all ranks must hold, if it can be taken."""
        return None

    def join(self, states: Sequence[Any], loading: bool) -> dict[str, Any]:
        """One state from those of all ranks, in their order. It is about to be loaded, or saved."""
        found = [decode(state) for state in states]
        check_one_run(found)
        steps = [state.place.step for state in found]
        if len(set(steps)) > 1 and self._tail != "exact":
            raise StateError(
                f"The ranks' states are from different steps ({steps}), and the rows in between "
                "cannot be read again by index. Save when all ranks have committed the same steps."
            )
        return merge(states)

    # The loader's other members.

    def exclude(self, indices: Any) -> None:
        raise TypeError(
            "exclude() needs a map-style dataset: a stream's samples have no indices. Filter them "
            "out in the stream."
        )

    @property
    def topology(self) -> Topology:
        """The data-parallel ranks, whoever splits the data."""
        return self.binding.data_ranks

    def supply(self, seed: int | None, topology: Topology | None, split: bool) -> None:
        """Take a framework's seed and ranks. A run that has begun keeps its seed."""
        self.binding.supply(
            None if self.ledger.progress.without_peek.step else seed, topology, split
        )

    def place(self) -> Place:
        return self.ledger.progress.shown

    @abstractmethod
    def length(self) -> int: ...

    @abstractmethod
    def remaining(self) -> int: ...

    @abstractmethod
    def set_epoch(self, epoch: int) -> None: ...

    @abstractmethod
    def seek(self, epoch: int, position: int) -> None: ...

    @abstractmethod
    def skip(self, samples: int) -> None: ...

    @abstractmethod
    def indices_at(self, step: int) -> list[Any]: ...

    @abstractmethod
    def gathering(self, latest: Handout) -> Topology:
        """The ranks to gather a batch from. Raises, on all ranks alike, if it cannot be."""

    def latest(self) -> Handout:
        latest: Handout | None = self.ledger.entry.latest
        if latest is None:
            raise RuntimeError("gather() needs a batch. Call it inside the loop over the loader.")
        return latest

    def rank_batch_size(self, size: int) -> int:
        """One rank's part of `batch_size`, which is 0 if the batches have no fixed size."""
        ranks = self.topology.world_size if self.divides_batch else 1
        if ranks > 1 and (not size or size % ranks):
            raise ValueError(
                f"To divide each batch among {ranks} ranks, the loader needs a batch_size that is "
                f"a multiple of {ranks}. Change it, or stop splitting batches."
            )
        return size // ranks

    def need_order(self, what: str) -> None:
        if not self.in_order:
            raise RuntimeError(
                f"{what} needs in_order=True. With in_order=False, the batches handed over are "
                "not a prefix of the order, so no position describes them."
            )
