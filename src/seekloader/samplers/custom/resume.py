"""Bringing a custom sampler to a place, and checking that it is there.

Samplers differ in ways that no attribute shows: in whether their state holds their place, and in
what they carry from one pass to the next. Where that matters, it is found out on a copy.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch

from seekloader.errors import Notices, StateError, damaged
from seekloader.objects.copies import Snapshot
from seekloader.objects.generators import same_state
from seekloader.objects.plain import from_plain
from seekloader.orders.dealing import next_step
from seekloader.orders.keys import derive_key
from seekloader.samplers.custom.epochs import EpochSetup
from seekloader.samplers.custom.feed import IndexFeed
from seekloader.samplers.custom.resume_point import Passes, PastPass, Prefix, ResumePoint, each_of
from seekloader.samplers.custom.sampler import CannotCopy, CustomSampler, States
from seekloader.samplers.inherited import checked_generator
from seekloader.state.history import Place

OPENING = 64
"""So many samples tell two orders apart."""
_LONGEST_COUNTED = 2**22
REPEATABLE = (
    "Make it depend only on set_epoch() and on the global random generators or its own, or give it "
    "state_dict() and load_state_dict() that hold all that the loop changes in it."
)


def load(sampler: CustomSampler, point: ResumePoint) -> None:
    """Give the sampler its saved state back; or raise `StateError`, and change nothing."""
    if len(point.generators) != len(sampler.generators):
        raise StateError(
            f"The saved {sampler.name} had {len(point.generators)} generator(s) of its own, and "
            f"this one has {len(sampler.generators)}. Build it as in the saved run."
        )
    for state in from_plain(point.generators):
        checked_generator(state)
    owned = sampler.owned
    before, owned_before = sampler.get_state(), owned.get(undrawn_too=True)
    owned.drawn |= set(point.owned or ())
    try:
        for states in (point.owned_before, point.owned_at_base, point.owned):
            owned.set(states)
    except Exception as error:
        owned.set(owned_before)
        raise damaged(
            "a generator of the sampler's cannot be read, or is of another kind"
        ) from error
    try:
        own = (point.latest_state, point.base_state, point.start_state)
        sampler.set_state(next((state for state in own if state is not None), None))
    except Exception as error:
        owned.set(owned_before)
        sampler.set_state(before)
        raise StateError(f"{sampler.name} refused its saved state: {error!r}") from error


def start(
    sampler: CustomSampler,
    seed: int,
    epoch: int,
    point: ResumePoint,
    loaded: bool,
    unfinished: bool = False,
) -> IndexFeed:
    """Run an epoch from its start. The sampler has the point's state, perhaps `loaded`.

    `unfinished` says that its last pass has not been seen to end.
    """
    sampler.set_generators(point.generators)
    if loaded and point.left_early:  # This uses up the place in the pass that was left.
        IndexFeed(sampler, seed, epoch, point.setup).reach(1)
        sampler.owned.set(point.owned)
    feed = IndexFeed(sampler, seed, epoch, point.setup)
    if (loaded or unfinished) and not feed.reach(1):  # Its state said "at the end of an epoch".
        sampler.owned.set(feed.owned)
        feed = IndexFeed(sampler, seed, epoch, point.setup)
    return feed


def resume(
    sampler: CustomSampler, seed: int, position: int, point: ResumePoint, offered: EpochSetup
) -> IndexFeed:
    """Go on in mid-epoch: from the sampler's own state if that holds the place, else by replay.

    `offered` is what this script would tell the sampler. It is tried after the saved one.
    """
    assert point.given is not None
    owned = sampler.owned.get(undrawn_too=True) | (point.owned or {})
    both = (point, point._replace(setup=offered))
    for way in (way for each in both for way in _ways(sampler, seed, position, each)):
        feed = way(sampler)
        if feed.repeats(point.given, position):
            break
    else:
        raise _refusal(sampler, position, point)
    feed.catch_up()
    feed.start_state, feed.owned = point.start_state, owned
    return feed


def _refusal(sampler: CustomSampler, position: int, point: ResumePoint) -> StateError:
    epoch = point.epoch
    if point.updates.folded:
        return StateError(
            f"The loop changed {sampler.name} more in epoch {epoch} than a state keeps, so the "
            "indices that it gave cannot be found again. Keep its place in its state_dict(). To go "
            f"on with the latest changes, though samples may come twice or not at all in this "
            f"epoch, call loader.seek({epoch}, {position})."
        )
    return StateError(
        f"{sampler.name} does not give the indices that it gave in epoch {epoch} of the saved run "
        "(the checksum of the replay differs), so going on would repeat some samples and lose "
        f"others. Build it as it was then. {REPEATABLE} To start the epoch over, call "
        f"loader.seek({epoch})."
    )


def _ways(
    sampler: CustomSampler, seed: int, position: int, point: ResumePoint
) -> list[Callable[[CustomSampler], IndexFeed]]:
    ways: list[Callable[[CustomSampler], IndexFeed]] = [
        partial(replay, seed, point, point.start_state)
    ]
    if point.start_state is not None:  # Loading it may have set an offset, which is used up by now.
        ways.append(partial(replay, seed, point, None))
    if point.base is None or point.base.position > position:
        return ways
    sized, anew = sampler.finite_length(seed, point.epoch) is not None, point.base.position > 0
    if not anew and sized and point.updates.log:  # The check will not show if it has a place.
        anew = not goes_on(sampler, seed, point.epoch)
    by_state = partial(_from_own_state, seed, point, anew)
    if anew and sized and _overruns(sampler, by_state):
        return [*ways, by_state]
    return [by_state, *ways]


def replay(seed: int, point: ResumePoint, state: object, sampler: CustomSampler) -> IndexFeed:
    sampler.set_generators(point.generators)
    sampler.owned.set(point.owned)
    return IndexFeed(sampler, seed, point.epoch, point.setup).load(state, point.updates)


def _from_own_state(seed: int, point: ResumePoint, anew: bool, sampler: CustomSampler) -> IndexFeed:
    sampler.set_generators(point.generators)
    feed = IndexFeed(sampler, seed, point.epoch, point.setup)
    return feed.load(point.base_state, point.updates, point.base, point.owned_at_base, anew)


def goes_on(sampler: CustomSampler, seed: int, epoch: int) -> bool:
    """Whether a stateful sampler's new pass goes on where the last was left, or restarts."""
    try:
        whole = sampler.copy()
        for _ in range(2):  # It may stand at the very end of an epoch.
            broken = whole.copy()
            if IndexFeed(whole, seed, epoch).pull_items(2):
                break
    except CannotCopy:
        return True
    for _ in range(2):
        IndexFeed(broken, seed, epoch).pull_items(1)
    return bool(whole.get_state() == broken.get_state())


def state_at_end(sampler: CustomSampler, seed: int, epoch: int, point: ResumePoint) -> Any:
    """The own state that a sampler would have after the whole of a pass from `point`."""
    copied = sampler.copy()
    copied.owned.set(point.owned)
    feed = IndexFeed(copied, seed, epoch, point.setup, in_bulk=True)
    feed.load(point.start_state, point.updates).skip_to()
    feed.catch_up()
    return copied.get_state()


def _overruns(sampler: CustomSampler, resumed: Callable[[CustomSampler], IndexFeed]) -> bool:
    """Whether its state lacks the count of an epoch's samples, so that `resumed` gives too many."""
    try:
        feed = resumed(sampler.copy())
    except CannotCopy:
        return False
    if feed.expected is None or feed.expected > _LONGEST_COUNTED:
        return False
    feed.in_bulk = True
    while not feed.exhausted and _count(feed) <= feed.expected:
        feed.skip_to(feed.pulled + 1)
    return _count(feed) > feed.expected


def _count(feed: IndexFeed) -> int:
    return feed.tip.batches if feed.sampler.batched else feed.pulled


def torch_generators_at(
    sampler: CustomSampler, seed: int, epoch: int, starts: dict[int, Any], before: IndexFeed | None
) -> Any:
    """The `generator`s of torch's samplers at an epoch's start, from other epochs' `starts`.

    `before` is the latest pass, if it is of the epoch before.
    """
    if epoch in starts:
        return starts[epoch]
    if not sampler.generators or (epoch == 0 and not starts):
        return sampler.get_generators()
    if before is not None:
        # How far a pass left early was read ahead must not decide the next epoch's order.
        now, finished = sampler.get_generators(), before.exhausted and before.expected is not None
        if finished or _seeds(now) != _seeds(starts[epoch - 1]):
            return now
    copied, known = (
        sampler.copy(),
        max((number for number in starts if number < epoch), default=None),
    )
    if known is not None:
        copied.set_generators(starts[known])
    for number in range(known or 0, epoch):
        if (feed := IndexFeed(copied, seed, number)).expected is not None:
            feed.skip_to()
        else:
            for generator in copied.generators:
                generator.manual_seed(derive_key(generator.initial_seed(), "next epoch"))
    return copied.get_generators()


def _seeds(states: Any) -> list[int]:
    return [torch.Generator().set_state(state).initial_seed() for state in from_plain(states)]


# A sampler with no state may carry something from pass to pass, such as a list that it shuffles in
# place. To go forward, it makes the earlier passes again. To go back, their changes are undone.


def needs_earlier_epochs(
    sampler: CustomSampler, seed: int, point: ResumePoint, epoch: int, own: bool
) -> bool:
    """Whether a newly built sampler lacks something that the saved one carried between epochs.

    That may be a list that it shuffles in place. One that gives a new order on every try lacks
    nothing that a replay could bring back. `own` says that this rank has saved the point.
    """
    given = point.given
    has_past = point.passes or (point.epoch and (given or not own))
    if not (sampler.may_carry and has_past):
        return False
    owned = point.owned if point.is_inside(epoch) else point.owned_before
    last = None if point.is_inside(epoch) else point.last_pass
    setup = last.setup if last else point.setup

    def attempt(passes: int = 1) -> Prefix | None:
        """None if it reorders its dataset, which the indices do not show."""
        copied = sampler.copy()
        copied.set_generators(point.generators)
        copied.owned.set(owned)
        before = Snapshot(copied.chain)
        for _ in range(passes):
            feed = IndexFeed(copied, seed, point.epoch, setup, in_bulk=True)
            prefix = feed.prefix(feed.skip_to(OPENING if given is None else given.position))
        return None if before.has_changed_dataset() else prefix

    try:
        if (first := attempt()) is None:
            return True
        # Another rank's state has no checksum for this sampler, which is tried twice instead.
        return not first.matches(given or attempt(2) or first) and first == attempt()
    except CannotCopy:
        return True


def seeded_alike(sampler: CustomSampler, seed: int, place: Place, point: ResumePoint) -> bool:
    """Whether its generators come to the states of another rank's, in the saved run's passes."""
    try:
        copied = sampler.copy()
    except CannotCopy:
        return False
    run_earlier_epochs(copied, seed, place, point)
    copied.owned.find()
    own = copied.owned.get(undrawn_too=True)
    return all(same_state(state, own.get(path)) for path, state in (point.owned or {}).items())


def _make_passes(sampler: CustomSampler, seed: int, passes: Iterable[PastPass]) -> None:
    for epoch, items, setup, _ in passes:
        IndexFeed(sampler, seed, epoch, setup, in_bulk=items is None).repeat(items)


def run_earlier_epochs(sampler: CustomSampler, seed: int, place: Place, point: ResumePoint) -> None:
    """Take a newly built sampler through the saved run's passes before the one of `given`."""
    passes = list(each_of(point.passes))
    _follow_history(sampler, seed, place, passes[0].epoch if passes else point.epoch)
    repeated = point.given and not point.is_inside(place.epoch) and point.last_pass
    _make_passes(sampler, seed, passes[:-1] if repeated else passes)


def _follow_history(sampler: CustomSampler, seed: int, place: Place, until: int) -> None:
    """Make the passes before epoch `until` that only the history of steps tells of."""
    history = place.history
    for epoch in range(min(history[0].epoch, until) if history and history[0].step else 0):
        # The history no longer reaches back so far.
        whole = IndexFeed(sampler, seed, epoch, EpochSetup(), in_bulk=True)
        whole.skip_to(whole.expected or 1)
    feed: IndexFeed | None = None
    ends = [*(record.step for record in history[1:]), place.step]
    for record, end in zip(history, ends, strict=False):
        step, epoch, position = record.step, record.epoch, record.position
        while step < end and epoch < until:
            if feed is None or feed.epoch != epoch or position < feed.first or not position:
                feed = IndexFeed(sampler, seed, epoch, EpochSetup(), in_bulk=True)
            feed.skip_to(position)
            found = next_step(feed, position, record.layout)
            if found is None and not position:
                return
            step += found is not None
            epoch, position = (epoch + 1, 0) if found is None or found.last else (epoch, found.stop)
            feed.release(position)


def repeat_last_epoch(
    sampler: CustomSampler, seed: int, point: ResumePoint, notices: Notices | None
) -> None:
    """Between epochs, check the sampler against the epoch before."""
    assert point.given is not None
    last = point.last_pass or PastPass(point.epoch)
    # A sampler that the saved run took as it was may stand at another epoch here.
    again = [last.setup._replace(calls=None)] if last.setup.calls == () else []
    for setup in (last.setup, *again):
        sampler.owned.set(point.owned_before)
        if (feed := IndexFeed(sampler, seed, point.epoch, setup)).repeats(point.given):
            if point.last_pass or feed.expected is not None:
                feed.repeat(last.items)
            return
    if notices is not None:
        notices.warn_once(
            "sampler does not repeat",
            f"{sampler.name} does not repeat epoch {point.epoch} of the saved run. No sample "
            "is lost, but later epochs may come in another order than in an unbroken run. "
            + REPEATABLE,
        )


class PassStart(NamedTuple):
    """A sampler as a pass found it, to be rewound to.

    What the loop has changed meanwhile must stay. So a copy makes the same passes, and shows which
    changes are the sampler's own.
    """

    epoch: int | None
    """None before the passes that lead to a restored place."""
    snapshot: Snapshot
    owned: States
    passes: Passes
    """Those that it had made."""

    def rewind(self, sampler: CustomSampler, seed: int, done: Passes) -> None:
        """Undo the later ones of `done`, except in attributes that the loop has changed too."""
        since = [*islice(each_of(done), sum(one.repeats for one in self.passes), None)]
        changed = self.snapshot.changed()
        if changed and (trial := self._trial(sampler, seed, since)):
            own = changed & trial.changed()
            sampler.put_back(
                self.snapshot, [one for one in own if self.snapshot.agrees(trial, one)]
            )

    def rewind_all(self, sampler: CustomSampler, seed: int, latest: PastPass | None) -> None:
        """Put back every attribute that a pass such as `latest` changes."""
        changed = self.snapshot.changed()
        if changed and (trial := self._trial(sampler, seed, [latest or PastPass(0, 1)])):
            sampler.put_back(self.snapshot, changed & trial.changed())

    def _trial(self, sampler: CustomSampler, seed: int, passes: list[PastPass]) -> Snapshot | None:
        with suppress(Exception):  # It has no copy.
            copied = sampler.copy(self.snapshot)
            copied.owned.set(self.owned)
            trial = Snapshot(copied.chain)
            with suppress(Exception):  # The sampler's own pass has raised there too.
                _make_passes(copied, seed, passes)
            return trial
        return None
