"""All that the loader and the iterator know of a kind of data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from seekloader.orders.dealing import Layout
from seekloader.sources.run import Run
from seekloader.state.format import State
from seekloader.state.history import Place
from seekloader.state.ledger import BatchInfo
from seekloader.workers.options import Options

Facts = dict[str, Any]
"""What ranks must agree on, by the name to report it under."""

UNEVEN_TAIL = (
    'With tail="exact", some ranks may have no batch in a stream\'s last steps, so gather() could '
    'hang there. Use tail="pad": gather() removes the padding.'
)
NOT_BY_INDEX = "a stream's rows cannot be read again by index."


class SourceInfo(NamedTuple):
    """What a source knows of itself without reading anything or drawing a seed."""

    resume: str
    """The guarantee that holds, as `seekloader.describe` names it."""
    problems: list[str]
    layout: Layout | None
    """None if the settings cannot be met, which is then among the `problems`."""
    splits: bool
    """Whether the loader deals one order to the ranks. If not, each rank runs its own."""
    per_rank: bool
    """Whether states differ by rank, so that a single copy must be joined from all."""
    follows_seed: bool
    """Whether the seed has been seen to have a say in the order."""
    ambiguous: str | None = None
    """What makes it unclear whether several ranks are to split the data, if anything does."""
    in_order_because: str | None = NOT_BY_INDEX
    """Why steps can only be committed whole and in order, if that is so."""
    counts_batches: bool = False
    """Whether positions count whole batches, as with a batch sampler that splits the data."""
    replayed: bool = False
    """Whether a sampler has to be run to learn its order."""
    is_uneven: bool = False
    """Whether some ranks may lack an epoch's last steps, and no count tells which."""


class NameEpoch(NamedTuple):
    epoch: int


class Seek(NamedTuple):
    epoch: int
    position: int


class Skip(NamedTuple):
    samples: int


class Exclude(NamedTuple):
    indices: Iterable[int]


class Resize(NamedTuple):
    """Once the source has agreed, `settings.batch_size` is changed and the pass plans anew."""

    batch_size: int


Move = NameEpoch | Seek | Skip | Exclude | Resize
"""What a program may do to a run between two batches."""


class Draft(NamedTuple):
    """What a source has put by, to give the state of that moment now or later."""

    held: Any
    finish: Callable[[Any, Any], State] | None = None
    """The source's function that makes a state of `held`. None if `held` is the state."""

    def state(self, source: "Source") -> State:
        state: State = self.held if self.finish is None else self.finish(source.chosen, self.held)
        return state


class Offer(NamedTuple):
    """A batch that is ready to be handed over."""

    holder: list[Any]
    """Holds the batch until the loop takes it. See `Ledger.offer`."""
    info: BatchInfo
    readers: Any = None
    """The readers' states after it."""


class Pass(ABC):
    """A source's side of one pass. The iterator calls it, and keeps the ledger."""

    def align(self) -> None:  # noqa: B027
        """Before each plan: move the cursor on if the rest of its epoch makes no step."""

    @abstractmethod
    def steps(self) -> Iterator[Offer]:
        """This rank's batches from the cursor on. It is asked again if the cursor is moved.

        If they run out before one that `ends_pass`, it has rolled the cursor over itself. With
        `auto_commit=False`, it puts each step on record as open before it gives it.
        """

    @abstractmethod
    def facts(self) -> Facts | None:
        """What would spoil the split if ranks differed in it, as the pass began.

        It is asked once the first step has been read, if the run `compares_ranks`. None says that
        the ranks need not agree, or that not all have to run the loader.
        """

    @abstractmethod
    def interrupt(self) -> None:
        """An error has stopped the pass. New workers will see what the user has repaired."""

    @abstractmethod
    def skip_failed(self) -> bool:
        """The iterator that raised is advanced again. Returns whether that has ended the pass."""

    @abstractmethod
    def close(self, finished: bool) -> None:
        """The pass has run out, or has been dropped. That may be said more than once."""


class Source(ABC):
    """One kind of data: a table, a stream or a sharded stream. Its place is in `run.ledger`."""

    run: Run

    @property
    def chosen(self) -> "Source":
        """The one that does the work. It is another only for a Hugging Face stream."""
        return self

    @abstractmethod
    def describe(self) -> SourceInfo: ...

    @abstractmethod
    def identity(self) -> Facts:
        """Rows, order, batch size and place, for `verify`. It may run a copy of the sampler."""

    @abstractmethod
    def begin(self, options: Options) -> Pass:
        """Start a pass, in the ledger too."""

    def place(self) -> Place:
        """Where the next batch comes from."""
        return self.run.ledger.progress.place_of_next_batch

    @abstractmethod
    def count(self, whole: bool) -> int:
        """This rank's steps in the `whole` epoch, or in what is left of it."""

    @abstractmethod
    def move(self, move: Move) -> None:
        """Make the move in the ledger, or raise and change nothing."""

    @abstractmethod
    def save(self) -> Draft:
        """The place after the latest batch. Any thread may ask."""

    @abstractmethod
    def restore(self, state: State, appended: bool) -> None:
        """Go on from `state`, or raise `StateError` and change nothing."""

    @abstractmethod
    def shared_with_copy(self, options: Options) -> dict[int, Any]:
        """By their ids, what a side pass is to have in place of deep copies of these parts."""


def no_indices() -> TypeError:
    return TypeError(
        "exclude() needs a map-style dataset: a stream's samples have no indices. Filter them "
        "out in the stream."
    )
