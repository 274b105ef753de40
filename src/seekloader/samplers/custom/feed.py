"""One pass over a custom sampler, read only as far as it is needed.

The loop may steer the sampler between two pulls, as a curriculum does. Such updates are logged, so
that a replay can make them again at the same positions.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice, repeat
from operator import attrgetter, length_hint
from typing import Any, NamedTuple

from seekloader.errors import MAX_COUNT
from seekloader.orders.dealing import Layout, Steerable, count_steps
from seekloader.samplers.custom.epochs import EpochSetup
from seekloader.samplers.custom.resume_point import Prefix, Update, UpdateLog, edited, edits_between
from seekloader.samplers.custom.sampler import CustomSampler, States

_BULK, _LONGEST_PULL = 1024, 65536
_EAGER = (type(iter([0])), type(iter((0,))), type(iter(range(0))))
_START, _STOP = attrgetter("start.position"), attrgetter("stop.position")


class Pull(NamedTuple):
    """What the sampler gave at one go. It never changes, so a state can be made of it any time."""

    start: Prefix
    stop: Prefix
    items: Sequence[Any] = ()
    ends: Sequence[int] = ()
    """Where each batch ends, for a batch sampler."""
    state: Any = None
    """The sampler's own state just before."""
    owned: States | None = None


class _AfterPull(NamedTuple):
    """The sampler as our own call left it. Whatever differs later is the loop's doing."""

    state: Any
    settings: Any
    """None where nobody will ask, as they cost time."""


class UpdateWatcher:
    """Notices what the loop changes in a sampler between two pulls."""

    def __init__(self, sampler: CustomSampler) -> None:
        self._sampler = sampler
        self.updates = UpdateLog()
        self.is_watched = False
        """Whether steps are waiting that were read ahead, so that a change would come late."""
        self.came_late = False
        self._seen: _AfterPull | None = None  # None also while a pull is under way
        self._unsteady: Any = None

    @property
    def state(self) -> Any:
        """The sampler's own state after the latest pull, or None in mid-pull."""
        seen = self._seen
        return None if seen is None else seen.state

    def before_pull(self, state: Any, position: int, held_from: int) -> bool:
        """Log what has been changed in `state`, and say whether a change is known to be late."""
        if (seen := self._seen) is None:
            return False
        if (edits := edits_between(seen.state, state)) is not None:
            self.updates = self.updates.plus(Update(position, edits), held_from)
        late = self.is_watched and (edits is not None or self._settings_differ(seen))
        self._seen = None
        return late

    def after_pull(self, may_be_a_peek: bool) -> None:
        settings = self._sampler.settings() if self.is_watched or may_be_a_peek else None
        self._seen = _AfterPull(self._sampler.get_state(), settings)

    def calibrate(self) -> None:
        """A state may hold the global generators, which are others outside the epoch's scope."""
        self._unsteady = edits_between(self.state, self._sampler.get_state())

    def fresh_edits(self) -> Any:
        """What has been changed in the state since the latest pull. Any thread may ask."""
        seen = self._seen
        if seen is None or seen.state is None:
            return None
        try:
            state = self._sampler.get_state()
        except Exception:
            if seen is self._seen:
                raise
        if seen is not self._seen:  # Another pull has begun, and has logged them.
            return None
        edits = edits_between(seen.state, state)
        if isinstance(edits, dict) and isinstance(self._unsteady, dict):
            return {key: edits[key] for key in edits if key not in self._unsteady} or None
        return None if self._unsteady is not None else edits

    def has_changed(self) -> bool:
        """Whether the loop has changed the sampler since the latest pull."""
        seen = self._seen
        return seen is not None and (self._settings_differ(seen) or self.fresh_edits() is not None)

    def _settings_differ(self, seen: _AfterPull) -> bool:
        return seen.settings is not None and seen.settings != self._sampler.settings()


class IndexFeed(Steerable):
    """An `Epoch` that holds the pulls from the latest step handed over to the latest planned.

    It starts under the epoch's seed, from the sampler as it is. To start elsewhere, call `load`.
    """

    length = None

    def __init__(
        self,
        sampler: CustomSampler,
        seed: int,
        epoch: int,
        setup: EpochSetup | None = None,
        in_bulk: bool = False,
    ) -> None:
        self.sampler, self._seed, self.epoch = sampler, seed, epoch
        self._call = sampler.caller(seed, epoch)
        sampler.owned.find()
        self.owned = sampler.owned.get(undrawn_too=True)
        """The sampler's generators at the epoch's start."""
        self.setup = sampler.epochs.upcoming(epoch) if setup is None else setup
        self._call(self.setup.apply, sampler.chain, epoch)
        self.claimed = self.expected = sampler.finite_length(seed, epoch)
        """The sampler's length. `expected` is corrected where its iterator knows better."""
        self.start_state = sampler.get_state()
        """The sampler's own state at the epoch's start."""
        self.watcher = UpdateWatcher(sampler)
        self.given = 0
        """How many items it has yielded in this pass."""
        self.exhausted = self.resumed = False
        self.is_fixed = False
        """Its iterator is that of a list, so the whole epoch has been decided."""
        self.broken = False
        """A pull is under way, or was cut short, so the sampler is not where the pulls end."""
        self.in_bulk = in_bulk or sampler.trusted or type(sampler.top) in (list, tuple, range)
        """Whether to read far ahead, which is quicker. Other samplers may adapt to training."""
        self._iterator: Iterator[Any] | None = None
        self._pulls: tuple[Pull, ...] = (Pull(Prefix(), Prefix()),)
        self._due: list[Update] = []  # of the saved run, yet to be made again
        self._iterates_anew = False

    def load(
        self,
        state: Any,
        updates: UpdateLog = UpdateLog(),  # noqa: B008
        base: Prefix | None = None,
        owned: States | None = None,
        iterates_anew: bool = False,
    ) -> "IndexFeed":
        """Start from the sampler's own `state`, after `base`, and repeat the loop's `updates`.

        A sampler whose state holds its place may need a new iterator after each of those.
        """
        self.sampler.owned.set(owned)
        self._call(self.sampler.set_state, state)  # after set_epoch, which may reset its position
        self._pulls = (Pull(base or Prefix(), base or Prefix()),)
        self._due = [
            update for update in updates.log if not base or update.position > base.position
        ]
        self.watcher.updates, self._iterates_anew = updates, iterates_anew
        self.resumed = state is not None
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A copy knows what has been read, but cannot read on."""
        return {**self.__dict__, "_call": None, "_iterator": None, "broken": True}

    @property
    def first(self) -> int:
        """The lowest position that is still held."""
        return self._pulls[0].start.position

    @property
    def pulled(self) -> int:
        return self._pulls[-1].stop.position

    @property
    def tip(self) -> Prefix:
        """All that has been pulled."""
        return self._pulls[-1].stop

    def reach(self, position: int) -> int:
        while self.pulled < position and not self.exhausted:
            self._pull(1 if self.sampler.batched else position - self.pulled)
        return min(position, self.pulled)

    def reads_ahead(self, layout: Layout) -> bool:
        """Whether a rank must know its last step as it takes it, which only the next can tell."""
        uneven = layout.tail == "exact" and not layout.drop_last and layout.world_size > 1
        return self.sampler.is_expected_ahead or uneven

    def goes_on(self, position: int, layout: Layout) -> bool:
        if self.reads_ahead(layout) or self.exhausted:
            return False
        if self.expected is None:  # As in torch, its end shows when the next batch is asked for.
            return True
        done = self.batches_before(position) if self.sampler.batched else position
        return count_steps(max(self.expected - done, 0), layout) > 0

    def pull_items(self, count: int) -> bool:
        """Have the sampler yield `count` more times, and say whether it did."""
        self._pull(count)
        return not self.exhausted

    def repeat(self, items: int | None, keep_from: int = MAX_COUNT) -> None:
        """Read as far as a pass that took so many items, or that ran out."""
        if items is None:
            self.skip_to(keep_from=keep_from)
        while items is not None and self.given < items and not self.exhausted:
            self._pull(min(items - self.given, _LONGEST_PULL))
            self.release(keep_from)

    def batch_ends(self, position: int, count: int) -> Sequence[int]:
        self.reach(position)
        while True:
            pulls = self._pulls[bisect_right(self._pulls, position, key=_STOP) :]
            parts = (pull.ends[bisect_right(pull.ends, position) :] for pull in pulls)
            ends = list(islice(chain.from_iterable(parts), count))
            if len(ends) == count or self.exhausted:
                return ends
            self._pull(count - len(ends))

    def take(self, positions: range) -> list[Any]:
        first = bisect_right(self._pulls, positions.start, key=_STOP)
        items: list[Any] = []
        for pull in self._pulls[first : bisect_left(self._pulls, positions.stop, key=_START)]:
            base = pull.start.position
            items += pull.items[max(positions.start - base, 0) : positions.stop - base]
        return items[:: positions.step]

    def pull_at(self, position: int) -> Pull:
        """The latest pull that starts at or before `position`."""
        pulls = self._pulls
        return pulls[max(bisect_right(pulls, position, key=_START), 1) - 1]

    def prefix(self, position: int) -> Prefix:
        """The prefix that ends at `position`, or as near to it as is held."""
        pull = self.pull_at(position)
        if position >= pull.stop.position:
            return pull.stop
        items = pull.items[: max(position - pull.start.position, 0)]
        return pull.start.extended(items, bisect_right(pull.ends, position))

    def batches_before(self, position: int) -> int:
        pull = self.pull_at(position)
        return pull.start.batches + bisect_right(pull.ends, position)

    def state_at(self, position: int) -> Any:
        """The sampler's own state at `position` or just before, with the loop's later updates."""
        latest, pull = self.watcher.state, self.pull_at(position)
        if latest is not None and position >= self.pulled and not self.exhausted:
            return latest
        log = self.watcher.updates.log
        later = (each.edits for each in log if each.position > pull.start.position)
        return edited(self.start_state if pull.state is None else pull.state, *later)

    def release(self, position: int) -> None:
        """Forget the pulls that lie wholly before `position`, but never the latest."""
        self._pulls = self._pulls[max(bisect_right(self._pulls, position, key=_START), 1) - 1 :]

    def skip_to(self, position: int = MAX_COUNT, keep_from: int = MAX_COUNT) -> int:
        """Like `reach`, in bounded memory."""
        while self.pulled < position and not self.exhausted:
            self.reach(min(position, self.pulled + (1 if self.sampler.batched else _LONGEST_PULL)))
            self.release(min(position, keep_from))
        return min(position, self.pulled)

    def repeats(self, prefix: Prefix, keep_from: int = MAX_COUNT) -> bool:
        """Read on through `prefix`, and say whether this pass began with the same samples."""
        self.skip_to(prefix.position, keep_from)
        return self.prefix(prefix.position).matches(prefix)

    def catch_up(self) -> None:
        """Read as far as the saved run had at its last update, and make that one too."""
        if self._due:
            self.reach(self._due[-1].position)
            self._make_due_updates(MAX_COUNT)

    def _make_due_updates(self, position: int) -> None:
        while self._due and self._due[0].position <= position:
            state = edited(self._call(self.sampler.get_state), self._due.pop(0).edits)
            if self._iterates_anew:
                self._iterator, self._call = None, self.sampler.caller(self._seed, self.epoch)
            self._call(self.sampler.set_state, state)
            self._call(self.watcher.after_pull, not self.first)

    def _pull(self, count: int) -> None:
        count, start = max(count, _BULK if self.in_bulk else 1), self._pulls[-1].stop
        self._make_due_updates(start.position)
        if self._due:
            until_due = 1 if self.sampler.batched else self._due[0].position - start.position
            count = min(count, until_due)
        # A list's iterator runs no code of the sampler's, and so needs no scope.
        state, owned, given = self._read(count) if self.is_fixed else self._call(self._read, count)
        if not self.given:
            self.watcher.calibrate()
        self.given += len(given)
        self.sampler.yielded += len(given)
        items, ends = given, []
        if self.sampler.batched:
            items = list(chain.from_iterable(given))
            ends = list(accumulate(filter(None, map(len, given)), initial=start.position))[1:]
        if items:
            self._pulls += (
                Pull(start, start.extended(items, len(ends)), items, ends, state, owned),
            )
        self.exhausted, self.broken = len(given) < count, False

    def _read(self, count: int) -> tuple[Any, States | None, list[Any]]:
        sampler, state = self.sampler, self.sampler.get_state()
        owned = None if state is None else sampler.owned.get(undrawn_too=True)
        late = self.watcher.before_pull(state, self.pulled, self.first)
        self.broken = True
        if self._iterator is None:
            iterator = iter(sampler.top)
            self.is_fixed = type(iterator) in _EAGER and state is None and not sampler.shared.tables
            if self.is_fixed:
                self.expected = length_hint(iterator)
            # islice would call `__iter__` again, which resets a sampler that is its own iterator.
            self._iterator = iterator if self.is_fixed else map(next, repeat(iterator))
        items = islice(self._iterator, count)
        # A batch sampler may fill the same list again for its next batch.
        given = list(map(_as_batch, items) if sampler.batched else items)
        self.watcher.after_pull(may_be_a_peek=not self.first)
        self.watcher.came_late |= late and bool(given)
        return state, owned, given


def _as_batch(item: Any) -> list[Any]:
    if not isinstance(item, Iterable):
        raise TypeError(
            f"A batch_sampler must yield lists of indices, but this one gave {item!r}. Pass a "
            "sampler of single indices as sampler=."
        )
    return list(item.tolist() if hasattr(item, "tolist") else item)
