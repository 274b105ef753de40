"""A sampling, the progress through it, and the ranks that share it: all that a state describes."""

from collections.abc import Iterator
from typing import Any

from seekloader.core import state as format_
from seekloader.core.dealing import Hand, Layout, Step, deal, next_step
from seekloader.core.errors import StateError, whole_number
from seekloader.core.history import Place, indices_at
from seekloader.core.ledger import Ledger
from seekloader.core.state import START_OVER, State, damaged
from seekloader.samplers.binding import Binding
from seekloader.samplers.sampling import Sampling
from seekloader.topology import ALONE, Topology


class Tracker:
    """A native sampler and the loader around it share one tracker, and so one state."""

    def __init__(self, sampling: Sampling, epoch: int = 0) -> None:
        self.sampling = sampling
        self.ledger = Ledger(epoch)
        self.binding = Binding()
        self.splits = True
        """Whether the epochs are dealt to the ranks. If not, each rank has its own."""
        self.sampler_topology: Topology | None = None
        """The ranks of a DistributedSampler that is not ours. They win over all others."""
        self.doubt: str | None = None
        """The error to raise on several ranks, if it is unclear who splits the data."""
        self._named: int | None = None  # by the latest set_epoch

    @property
    def topology(self) -> Topology:
        """The data-parallel ranks, whoever splits the data."""
        return self.sampler_topology or self.binding.topology

    def dealt_to(self) -> Topology:
        """The ranks that the epochs are dealt to."""
        if not self.splits:
            return ALONE
        topology = self.topology
        if self.doubt is not None and topology.world_size > 1:
            raise ValueError(self.doubt)
        return topology

    @property
    def per_rank(self) -> bool:
        """Whether each rank runs an order of its own, so that states differ by rank."""
        return not (self.splits or self.sampling.pure) and self.topology.world_size > 1

    def supply(self, seed: int | None, topology: Topology | None) -> None:
        """Take a framework's seed and ranks. A run that has begun keeps its seed."""
        self.binding.supply(None if self.ledger.progress.without_peek.step else seed, topology)

    def begin(self, peek_steps: int = 1) -> bool:
        """Start a pass, and say whether it may have batches."""
        if self.splits and self.sampler_topology is None:
            self.binding.check_launch()
        peeked = self.ledger.progress.peeking
        self.ledger.progress = self.ledger.progress.begun(peek_steps)
        if self.ledger.progress.cursor.position == 0 and not peeked:
            self.sampling.forget(sought=False)
        self.refresh()
        return self.ledger.progress.open

    def refresh(self, at_once: bool = False) -> None:
        """Follow a dataset that has changed its length: between epochs, or `at_once`."""
        between = self.ledger.progress.without_peek.position == 0
        if (at_once or between) and self.sampling.refresh():
            self.ledger.progress = self.ledger.progress.without_history()

    def leave_spent_epoch(self, layout: Layout) -> None:
        """Roll over if the rest of the epoch makes no step, as after a change of batch size.

        A loop that named this epoch gets an empty pass instead. It will name the next epoch too,
        and would otherwise train on that one twice.
        """
        epoch, position = self.ledger.progress.cursor[:2]
        if position and epoch != self._named and self.step_at(epoch, position, layout) is None:
            self.ledger.progress = self.ledger.progress.rolled_over()

    def shown(self, layout: Layout) -> Place:
        """The place that the next batch comes from."""
        place = self.ledger.progress.shown
        if place.position and layout.batch_size and self.sampling.length() is not None:
            seed = self.binding.seed
            if not self.sampling.count(seed, place.epoch, place.position, layout, 0):
                return place.moved(place.epoch + 1)
        return place

    def plan(
        self, layout: Layout, rank: int, epoch: int, position: int
    ) -> Iterator[tuple[Step, Hand | None]]:
        """The steps from a position to its epoch's end, with this rank's part of each."""
        order = self.sampling.open(self.binding.seed, epoch, position)
        while (step := next_step(order, position, layout)) is not None:
            yield step, deal(order, step, layout, rank)
            if step.last:
                return
            position = step.stop

    def hand_over(self, step: Step, layout: Layout) -> None:
        self.ledger.progress = self.ledger.progress.handed(step.stop, step.last, layout)
        if not self.sampling.pure:
            self.sampling.handed(step)

    def count(self, layout: Layout, rank: int, place: Place) -> int:
        """The steps that `rank` takes from `place` to its epoch's end."""
        return self.sampling.count(self.binding.seed, place.epoch, place.position, layout, rank)

    def indices_at(self, step: int, layout: Layout) -> list[Any]:
        place, seed = self.ledger.progress.without_peek.dealt_in(layout), self.binding.seed
        step = whole_number("step", step)
        return indices_at(place, step, lambda epoch: self.sampling.look(seed, epoch))

    def set_epoch(self, epoch: int) -> None:
        self.ledger.progress = self.ledger.progress.named(whole_number("epoch", epoch))
        self._named = int(epoch)

    def seek(self, epoch: int, position: int) -> None:
        epoch, position = whole_number("epoch", epoch), whole_number("position", position)
        self.refresh()
        length = self.sampling.length()
        if position and length is not None and position >= length:
            if position > length:
                raise ValueError(
                    f"position {position} is past the end of an epoch of {length} samples. Name "
                    "a later epoch, or use skip(), which runs on into the next one."
                )
            epoch, position = epoch + 1, 0
        self.sampling.forget(sought=True)
        self.ledger.progress = self.ledger.progress.sought(epoch, position)
        self._named = None

    def skip(self, samples: int) -> None:
        if not whole_number("samples", samples):
            return
        self.refresh()
        epoch, start = self.ledger.progress.origin[:2]
        position = start + int(samples)
        if self.sampling.pure and (length := self.sampling.length()):
            epoch, position = epoch + position // length, position % length
        else:
            seed = self.binding.seed
            while (end := self.sampling.open(seed, epoch, start).reach(position + 1)) <= position:
                if end == 0:
                    raise ValueError(f"Cannot skip {samples} samples: epoch {epoch} has none.")
                epoch, start, position = epoch + 1, 0, position - end
        self.ledger.progress = self.ledger.progress.sought(
            whole_number("the epoch after the skip", epoch), position
        )

    def state(self) -> State:
        """Safe to call from another thread or a signal handler."""
        self.refresh()
        while True:
            progress = self.ledger.progress
            state = self.describe(progress.place, self.sampling.save(progress.place))
            if progress is self.ledger.progress:  # Else its record may have been released.
                return state._replace(borrowed=self.sampling.inherited())

    def describe(self, place: Place, saved: Any) -> State:
        """The state at `place`, where `saved` is what the sampling needs there."""
        state = State(self.sampling.identity(), self.binding.seed, place)
        if not self.per_rank:
            return state._replace(extra=saved)
        topology = self.topology
        entry = {"rank": topology.rank, "world_size": topology.world_size, "sampler": saved}
        return state._replace(ranks=(entry,))

    def restore(self, state: State) -> None:
        """Go on from `state`, or raise `StateError` and change nothing."""
        self.refresh(at_once=True)
        format_.check_identity(state.identity, self.sampling.identity())
        if state.borrowed is not None and not self.sampling.pure:
            raise damaged("a replayed sampler cannot have an epoch of torchdata's")
        saved, own = self._saved_for_this_rank(state)
        self.binding.check_seed(state.seed)
        self.sampling.restore(state, saved, own)
        self.binding.restored_seed = state.seed
        self.ledger.progress = self.ledger.progress.restored(state.place)
        self._named = None

    def _saved_for_this_rank(self, state: State) -> tuple[Any, bool]:
        entries = [entry for entry in state.ranks if "sampler" in entry]
        then = entries[0]["world_size"] if entries else 1
        now = self.topology.world_size if self.per_rank else 1
        if then == now and not entries:
            return state.extra, True
        if then == now:
            entry = state.of_rank(self.topology.rank)
            return (entry or entries[0]).get("sampler"), entry is not None
        if state.place.position:
            raise StateError(
                f"This state was saved in mid-epoch, with the sampler's order in {then} part(s), "
                f"and here it is in {now}. A sampler that splits the data itself can only resume "
                "on the ranks that it was saved on. Finish the epoch on those, and let the loader "
                f"split the data (shard=True) to be free of this limit. {START_OVER}"
            )
        return (entries[0].get("sampler") if entries else state.extra), False

    def step_at(self, epoch: int, position: int, layout: Layout) -> Step | None:
        return next_step(self.sampling.open(self.binding.seed, epoch, position), position, layout)
