"""What a source gives an executor to run, and what it gets back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from seekloader.workers.concurrency import ReadPool


class Reply(NamedTuple):
    """A reader's answer to one piece of work."""

    batch: Any
    update: Any = None
    """What `Reader.follow` needs to bring the reader's state up to date."""
    note: Any = None
    """Anything else that the source wants to know."""


class Result(NamedTuple):
    """A reply, once it has reached the source."""

    work: Any
    worker: int
    holder: list[Any]
    """Holds the batch until the loop takes it. From then on, the loader has no hold on it."""
    state: Any
    """The reader's state after this work."""
    note: Any


Plan = Iterator[tuple[int, Any]]
"""Pieces of work, each with the number of the worker that is to do it."""


class ReadContext(Protocol):
    """What a reader may ask of the executor that runs it."""

    def keep(self, batch: Any, fresh: bool) -> Any:
        """A stand-in to reply with later, safe from what further reading may write into `batch`.

        `fresh` says that nothing else refers to the batch's memory.
        """

    def heartbeat(self) -> None:
        """Show that long work is getting on, so that it is not taken for a hang."""

    def pool(self) -> ReadPool:
        """Where to run reads side by side, with `concurrency`. A pass that ends stops it."""

    def upcoming(self) -> Sequence[Any]:
        """Work that will be asked for after this one, in order, and may be begun early.

        Each piece is given once at most, and may arrive while the reader waits.
        """


class Reader(ABC):
    """Turns work into batches. Each worker has a copy, and with it a copy of the dataset.

    A reader may seed the global generators, and need not put them back.
    """

    draws = True
    """Whether it may use the global generators at all."""

    def init_worker(self, init: Callable[[], object]) -> None:
        """Call the user's `worker_init_fn`."""
        init()

    def start(self, state: Any) -> None:  # noqa: B027
        """Go on from `state`: as a plan begins, or in place of a worker that has died."""

    @abstractmethod
    def read(self, work: Any, context: ReadContext) -> Reply: ...

    def rows_in(self, work: Any) -> int:
        """The rows that `concurrency` can read early for it. With 0, no more work is sent early."""
        return 0

    def follow(self, state: Any, update: Any) -> Any:
        """The state after an update. It runs in the main process, and must change nothing."""
        return update

    def idle(self) -> bool:
        """In a worker that has no work: read ahead for a moment, and say whether there was any."""
        return False

    def close(self) -> None:  # noqa: B027
        """No more work is coming until the next `start`."""

    def name(self, work: Any) -> str:
        """The work's batch, as a message calls it."""
        return "its next batch"
