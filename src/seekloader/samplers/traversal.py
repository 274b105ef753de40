"""A sampling, the progress through it, and the ranks that share it: all that a state describes."""

from collections.abc import Callable
from typing import Any

from seekloader.errors import MAX_COUNT, START_OVER, StateError, damaged, whole_number
from seekloader.objects.plain import from_plain, to_plain
from seekloader.orders.dealing import NO_BACKLOG, Layout, SampleQueue, count_steps
from seekloader.orders.edits import Exclusion
from seekloader.orders.keys import Indices
from seekloader.orders.order import PureEpoch
from seekloader.ranks.binding import Binding
from seekloader.ranks.topology import ALONE, Topology
from seekloader.samplers.editing import check_edits, new_exclusions
from seekloader.samplers.sampling import OrderSampling, Sampling
from seekloader.state import format as format_
from seekloader.state.backlogs import (
    Saved,
    for_order,
    has_positions,
    in_order,
    with_rows,
    without_old_backlogs,
)
from seekloader.state.commits import Commits, SavePoint
from seekloader.state.committed import committed
from seekloader.state.format import Rows, State
from seekloader.state.history import Place
from seekloader.state.ledger import Ledger
from seekloader.state.lookup import MAX_COUNTED_EPOCHS, contradicts_history, locate, need_few_epochs


class Traversal:
    """One run's way through a sampling's epochs.

    It needs no dataset and no batch size, so a native sampler keeps its place with one. A loader
    around that sampler shares it, and so they have one state. A mixture and a custom sampler have
    subclasses, since a move of the cursor changes what they give.
    """

    def __init__(
        self, sampling: Sampling, binding: Binding, deals: bool = True, doubt: str | None = None
    ) -> None:
        self.sampling, self.binding, self.ledger = sampling, binding, Ledger()
        self.deals = deals
        """Whether the epochs can be dealt to the ranks. If not, a sampler has split them."""
        self._doubt = doubt  # the error to raise on several ranks, if it is unclear who splits
        self.rows: Rows | None = None
        """Those of the dataset, if a loader has one."""
        self.smallest_step: Callable[[int], int] | None = None
        """If it has a loader: the fewest samples of which that makes a step, on so many ranks."""
        self._named: int | None = None  # by the latest set_epoch

    # Who splits.

    @property
    def topology(self) -> Topology:
        """The data-parallel ranks, whoever splits the data."""
        return self.binding.data_ranks

    @property
    def splits(self) -> bool:
        """Whether the epochs are dealt to the ranks. If not, each rank has its own."""
        asked = self.binding.is_split
        return self.deals and (self.topology.world_size == 1 if asked is None else asked)

    def dealt_to(self) -> Topology:
        """The ranks that the epochs are dealt to."""
        if not self.splits:
            return ALONE
        topology = self.topology
        if self._doubt is not None and topology.world_size > 1:
            raise ValueError(self._doubt)
        return topology

    @property
    def shares_rows(self) -> bool:
        """Whether every rank must hold the same dataset."""
        return bool(self.binding.is_split) or self.topology.world_size == 1

    @property
    def per_rank(self) -> bool:
        """Whether each rank runs an order of its own, so that states differ by rank."""
        return not (self.splits or self.sampling.pure) and self.topology.world_size > 1

    # Planning.

    def begin(self, peek_steps: int = 1) -> bool:
        """Start a pass, and say whether it may have batches."""
        peeked = self.ledger.progress.peeking
        self.ledger.begin(peek_steps)
        if self.ledger.progress.cursor.position == 0 and not peeked:
            self.sampling.forget(sought=False)
        self.refresh()
        return self.ledger.progress.open

    def refresh(self, at_once: bool = False) -> None:
        """Follow a dataset that has changed its length: between epochs, or `at_once`."""
        between = self.ledger.progress.place_without_peek.position == 0
        if (at_once or between) and self.sampling.refresh():
            self.ledger.forget_history()

    def leave_spent_epoch(self, layout: Layout) -> None:
        """Roll over if the rest of the epoch makes no step, as after a change of batch size.

        A loop that named this epoch gets an empty pass instead. It will name the next epoch too,
        and would otherwise train on that one twice.
        """
        place = self.ledger.progress.cursor
        if place.position and place.epoch != self._named and not self.queue(place).step(layout):
            self.ledger.roll_over()

    def shown(self, layout: Layout) -> Place:
        """The place that the next batch comes from."""
        place = self.ledger.progress.place_of_next_batch
        if place.position and layout.batch_size and self.sampling.length() is not None:
            spent: bool | None = not self.count(layout, 0, place)
        elif (spent := self.sampling.is_spent(self.binding.seed, place, layout)) is None:
            self._named = place.epoch  # A loop that counts from here must not get the next one.
        return place.moved(place.epoch + 1) if spent else place

    def queue(self, place: Place) -> SampleQueue:
        return self.sampling.queue(self.binding.seed, place)

    def count(self, layout: Layout, rank: int, place: Place) -> int:
        """The steps that `rank` takes from `place` to its epoch's end."""
        seed = self.seed_for_counting(place)
        if self.sampling.pure:
            return self.sampling.queue(seed, place).count(layout, rank)
        singly = Layout(min(layout.batch_size, 1), split="whole")
        left = self.sampling.count(seed, place.epoch, place.position, singly, 0)
        return count_steps(left + (len(place.backlog.ends) or place.backlog.size), layout, rank)

    def seed_for_counting(self, place: Place) -> int:
        """Where the seed has no say in a length, to ask for one is not the loader's first use."""
        sampling = self.sampling
        fixed = not (sampling.batched or place.edits) and sampling.length() is not None
        return 0 if fixed and not self.ledger.progress.passes else self.binding.seed

    def indices_at(self, step: int, layout: Layout) -> list[Any]:
        place = self.ledger.progress.place.dealt_in(layout)
        looker = self.sampling.looker(self.binding.seed, place.edits)
        return locate(place, whole_number("step", step), looker).indices()

    # Moves.

    def set_epoch(self, epoch: int) -> None:
        self.ledger.name_epoch(epoch)
        self._named = int(epoch)

    def seek(self, epoch: int, position: int) -> None:
        epoch, position = whole_number("epoch", epoch), whole_number("position", position)
        self.refresh()
        sampling, origin = self.sampling, self.ledger.progress.place_to_move_from
        length = self._length_of(epoch) if sampling.pure else sampling.length()
        stays = (epoch, position) == (origin.epoch, origin.position)
        backlog = origin.backlog if stays else NO_BACKLOG
        if position and length is not None and position >= length + bool(backlog.size):
            if position > length:
                raise ValueError(
                    f"position {position} is past the end of an epoch of {length} samples. Name "
                    "a later epoch, or use skip(), which runs on into the next one."
                )
            epoch, position = epoch + 1, 0
        sampling.forget(sought=True)
        self.ledger.jump(epoch, position, backlog)
        self._named = None

    def skip(self, samples: int) -> None:
        if not (left := whole_number("samples", samples)):
            return
        self.refresh()
        queue = self.queue(place := self.ledger.progress.place_to_move_from)
        while (end := queue.reach(queue.start + left + 1)) <= queue.start + left:
            if end == queue.start and not place.position:
                raise ValueError(f"Cannot skip {samples} samples: epoch {place.epoch} has none.")
            epochs, left, epoch = 0, queue.start + left - end, queue.epoch
            if isinstance(epoch, PureEpoch) and epoch.length:
                if epoch.order.steady_from(place.epoch):
                    epochs, left = divmod(left, epoch.length)
                elif not epoch.order.steady_from(place.epoch + MAX_COUNTED_EPOCHS):
                    need_few_epochs(left // epoch.length, "The end of this skip")
            elif not place.position:
                need_few_epochs(left // (end - queue.start), "The end of this skip")
            number = whole_number("the epoch after the skip", place.epoch + 1 + epochs)
            queue = self.queue(place := Place(number, edits=place.edits))
        self.ledger.jump(place.epoch, queue.cursor(queue.start + left), place.backlog.after(left))

    def exclude(self, rows: Indices) -> None:
        rows = new_exclusions(rows, MAX_COUNT, self.ledger.progress.cursor.edits)
        if rows.size:
            self.ledger.exclude(Exclusion(rows))

    # Saving.

    def state(self, commits: Commits | None = None) -> State:
        """What the ledger, or else `commits`, has committed. Any thread or handler may call it."""
        self.refresh()
        sampling, commits = self.sampling, self.ledger.commits or commits
        while True:
            progress = self.ledger.progress
            log, saved = commits.log if commits else None, sampling.save(progress.place)
            if progress is self.ledger.progress:  # Else its record may have been released.
                break
        place, listing = progress.place, None
        if log is not None:
            now = SavePoint(place, saved)
            place, kept, listing = committed(log, now, self._length_of, self._pure_epoch)
            saved = saved if sampling.pure else kept
        place, listing = self.for_order((place, listing), saved)
        place = without_old_backlogs(place)
        if not sampling.pure:
            place, listing = with_rows(place, listing, to_plain)
        return self.describe(place, saved)._replace(
            borrowed=sampling.inherited(), open_rows=listing
        )

    def for_order(self, backlogs: Saved, saved: Any) -> Saved:
        """As a state has to hold them, if `saved` is what it holds of the order."""
        sampling, place = self.sampling, backlogs[0]
        if not (isinstance(sampling, OrderSampling) and has_positions(backlogs)):
            return backlogs
        if (order := sampling.order).extra() != saved:
            order = order.restored(saved, place.epoch, place.position)
        # Ranks that do not share an order may each have a seed of their own.
        shared = order if self.splits else None
        return for_order(backlogs, shared, self.binding.seed, sampling.inherited())

    def _pure_epoch(self, place: Place) -> PureEpoch | None:
        epoch = self.queue(place).epoch if self.sampling.pure else None
        return epoch if isinstance(epoch, PureEpoch) else None

    def _length_of(self, epoch: int) -> int | None:
        sampling = self.sampling
        return sampling.order.length_of(epoch) if isinstance(sampling, OrderSampling) else None

    def describe(self, place: Place, saved: Any) -> State:
        """The state at `place`, where `saved` is what the sampling needs there."""
        binding, topology = self.binding, self.topology
        rows = self.rows if self.shares_rows else None
        state = binding.stamp(State(self.sampling.identity(), binding.seed, place, rows=rows))
        own: dict[str, Any] = {"sampler": saved} if self.per_rank else {}
        if not self.shares_rows:
            own |= {"seed": state.seed, "drawn": binding.has_own_seed}
            if self.rows and self.rows.fingerprint:
                own["rows"] = self.rows
        entries = (
            ({"rank": topology.rank, "world_size": topology.world_size, **own},) if own else ()
        )
        return state._replace(extra=None if self.per_rank else saved, ranks=entries)

    # Restoring.

    def with_own_rows(self, state: State) -> State:
        """`state` with the rows that this rank must hold, if it tells."""
        entry = state.of_rank(self.topology.rank)
        if entry and entry["world_size"] == self.topology.world_size and "rows" in entry:
            return state._replace(rows=format_.read_rows(entry["rows"]))
        return state if self.shares_rows else state._replace(rows=None)

    def _seed_for_this_rank(self, state: State) -> tuple[int, bool]:
        """The seed to go on with, and whether it is this rank's own."""
        rank, seeded = self.topology.rank, [entry for entry in state.ranks if "seed" in entry]
        if any("state" in entry for entry in state.ranks):
            raise StateError(
                "This state holds the places of ranks that each read by themselves. Load it into "
                "the loader, or give each rank its own state back."
            )
        if self.binding.is_split or not seeded:
            return state.seed, False
        if (entry := state.of_rank(rank)) is not None and "seed" in entry:
            return format_.read_seed(entry["seed"]), bool(entry.get("drawn"))
        seeds = {self.binding.given_seed, *(format_.read_seed(each["seed"]) for each in seeded)}
        if any(each.get("drawn") for each in seeded) or len(seeds - {None}) > 1:
            if rank >= seeded[0]["world_size"] and not state.place.position:
                return self.binding.seed, self.binding.fixed_seed is None
            own, advice = (
                "a seed",
                " With the same seed= on all ranks, one rank's state serves all.",
            )
        elif state.committers > 1:
            own, advice = "commits", ""
        else:
            return state.seed, False
        raise StateError(
            f"The ranks of the saved run were not split and each had {own} of its own, and this "
            f"state holds that of rank {seeded[0]['rank']} but not of rank {rank}. Save "
            f"loader.gather_state(), or give each rank its own state back.{advice} {START_OVER}"
        )

    def appended(self, state: State) -> State:
        """`state` as that of this data, if this is its data with more rows at the end."""
        self.refresh(at_once=True)
        saved, here = state.identity, self.sampling.identity()
        longer = saved.kind == here.kind and saved.size < here.size
        return self.sampling.appended(state) if longer else state

    def load(self, state: State) -> None:
        """`restore`, where the state has a say in whether the data is split."""
        with self.binding.restoring(state):
            self.restore(state)

    def restore(self, state: State) -> None:
        """Go on from `state`, or raise `StateError` and change nothing."""
        self.refresh(at_once=True)
        format_.check_identity(state.identity, self.sampling.identity())
        if state.borrowed is not None and not self.sampling.pure:
            raise damaged("a replayed sampler cannot have an epoch of torchdata's")
        if state.open_rows is not None and state.open_rows.rank is not None:
            raise StateError(
                f"This is the state of rank {state.open_rows.rank} alone, from a run that commits "
                "single rows, so it does not tell what the other ranks have trained on. Load the "
                "list of all ranks' states, or save loader.gather_state()."
            )
        if not (place := state.place).backlog.is_known:
            raise damaged("it lacks open rows")
        if not self.sampling.pure:
            check_edits(place, None, self.sampling.batched)
            place, _ = with_rows(place, None, from_plain)
        length = self.sampling.length() if self.sampling.pure else None
        if contradicts_history(state.place, length):
            raise damaged(f"position {state.place.position} does not follow from its steps")
        saved, own = self._saved_for_this_rank(state)
        seed, is_own_seed = self._seed_for_this_rank(state)
        self.sampling.restore(state._replace(seed=seed), saved, own)
        if isinstance(self.sampling, OrderSampling):
            place, _ = in_order((place, None), self.sampling.order, seed)
        self.binding.restore_seed(seed, is_own_seed)
        self.ledger.restore(place)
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
