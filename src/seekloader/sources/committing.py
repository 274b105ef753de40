"""The part of a source that serves `auto_commit=False`."""

import sys
from abc import ABC, abstractmethod
from typing import Any

from seekloader.orders.dealing import Layout, Step
from seekloader.ranks.topology import Topology
from seekloader.state.commits import OpenStep, Snapshot
from seekloader.state.format import amended
from seekloader.state.history import Place
from seekloader.state.ledger import Ledger

_ROW_BYTES = 32  # what an index takes in a list


class Committing(ABC):
    """Keeps the state from before each open step. That suits any data, but only commits in order.

    A source whose rows can be read again by index records those instead.
    """

    ledger: Ledger

    @property
    @abstractmethod
    def topology(self) -> Topology: ...

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @property
    def in_order_because(self) -> str | None:
        """Why steps can only be committed whole and in order, if that is so."""
        return "a stream's rows cannot be read again by index."

    def keep(self) -> Any:
        """What `state_of` needs, to give the state of this moment later."""
        return self.state_dict()

    def state_of(self, kept: Any, /) -> dict[str, Any]:
        return dict(kept)

    def record(self, span: Step, layout: Layout, size: int) -> None:
        """A step is about to be handed over, with `size` places in this rank's batch."""
        assert self.ledger.commits is not None
        place, kept = self.ledger.progress.cursor, self.keep()
        cost = sum(map(sys.getsizeof, kept.values())) // _ROW_BYTES if isinstance(kept, dict) else 0
        step = OpenStep(place.step, Snapshot(place, kept), size, None, cost)
        self.ledger.commits.record(step, place.after(span))

    def commit(self, step: Any, rows: Any) -> None:
        if self.ledger.commits is None:
            raise RuntimeError(
                "commit() needs a loader built with auto_commit=False. This one commits each batch "
                "as it hands it over."
            )
        handed = self.ledger.progress.cursor.step
        self.ledger.commits.commit(handed, step, rows, self.in_order_because or "")

    def committed_state(self) -> dict[str, Any]:
        """`state_dict`, unless it is to be the one that was kept before the oldest open step."""
        if self.ledger.commits is None:
            return self.state_dict()
        self.ledger.commits.check_use(saving=True)
        while True:
            progress = self.ledger.progress
            oldest = self._oldest_unlisted(progress.place)
            state = self.state_of(oldest.before.kept) if oldest else self.state_dict()
            if oldest or progress is self.ledger.progress:  # Another thread may be taking batches.
                return amended(state, committers=self.topology.world_size)

    def need_commits(self, what: str) -> None:
        """A state that is taken back to before the open steps would lose a change made now."""
        if self._oldest_unlisted(self.ledger.progress.origin):
            raise RuntimeError(
                f"{what} cannot be saved while steps are open: {self.in_order_because} Commit "
                "them first."
            )

    def _oldest_unlisted(self, place: Place) -> OpenStep | None:
        steps = self.ledger.commits.book.open_before(place.step) if self.ledger.commits else ()
        return steps[0] if steps and steps[0].dealt is None else None
