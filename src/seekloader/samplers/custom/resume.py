"""Bringing a custom sampler to the place of a bookmark, and checking that it is there."""

from collections.abc import Callable
from functools import partial

from seekloader.errors import Notices, StateError, damaged
from seekloader.objects.plain import from_plain
from seekloader.samplers.custom import rehearsal
from seekloader.samplers.custom.bookmark import Bookmark
from seekloader.samplers.custom.numbering import Told
from seekloader.samplers.custom.passes import Pass
from seekloader.samplers.custom.run import Run
from seekloader.samplers.custom.sampler import CustomSampler
from seekloader.samplers.inherited import checked_generator

REPEATABLE = (
    "Make it depend only on set_epoch() and on the global random generators or its own, or give it "
    "state_dict() and load_state_dict() that hold all that the loop changes in it."
)


def load(sampler: CustomSampler, bookmark: Bookmark) -> None:
    """Give the sampler its saved state back; or raise `StateError`, and change nothing."""
    if len(bookmark.generators) != len(sampler.generators):
        raise StateError(
            f"The saved {sampler.name} had {len(bookmark.generators)} generator(s) of its own, and "
            f"this one has {len(sampler.generators)}. Build it as in the saved run."
        )
    for state in from_plain(bookmark.generators):
        checked_generator(state)
    owned = sampler.owned
    before, owned_before = sampler.get_state(), owned.get(undrawn_too=True)
    owned.drawn |= set(bookmark.owned or ())
    try:
        for states in (bookmark.owned_before, bookmark.owned_at_base, bookmark.owned):
            owned.set(states)
    except Exception as error:
        owned.set(owned_before)
        raise damaged(
            "a generator of the sampler's cannot be read, or is of another kind"
        ) from error
    try:
        own = (bookmark.latest, bookmark.own, bookmark.start)
        sampler.set_state(next((state for state in own if state is not None), None))
    except Exception as error:
        owned.set(owned_before)
        sampler.set_state(before)
        raise StateError(f"{sampler.name} refused its saved state: {error!r}") from error


def repeat_last_epoch(
    sampler: CustomSampler, seed: int, bookmark: Bookmark, notices: Notices | None
) -> None:
    """Between epochs, check the sampler against the epoch before."""
    assert bookmark.through is not None
    last = bookmark.last_pass or Pass(bookmark.epoch)
    # A sampler that the saved run took as it was may stand at another epoch here.
    again = [last.told._replace(calls=None)] if last.told.calls == () else []
    for told in (last.told, *again):
        sampler.owned.set(bookmark.owned_before)
        if (run := Run(sampler, seed, bookmark.epoch, told)).repeats(bookmark.through):
            if bookmark.last_pass or run.promised is not None:
                run.repeat(last.items)
            return
    if notices is not None:
        notices.warn_once(
            "sampler does not repeat",
            f"{sampler.name} does not repeat epoch {bookmark.epoch} of the saved run. No sample "
            "is lost, but later epochs may come in another order than in an unbroken run. "
            + REPEATABLE,
        )


def start(
    sampler: CustomSampler,
    seed: int,
    epoch: int,
    bookmark: Bookmark,
    loaded: bool,
    unfinished: bool = False,
) -> Run:
    """Run an epoch from its start. The sampler has the bookmark's state, perhaps `loaded`.

    `unfinished` says that its last pass has not been seen to end.
    """
    sampler.set_generators(bookmark.generators)
    if loaded and bookmark.left:  # This uses up the place in the pass that was left.
        Run(sampler, seed, epoch, bookmark.told).reach(1)
        sampler.owned.set(bookmark.owned)
    run = Run(sampler, seed, epoch, bookmark.told)
    if (loaded or unfinished) and not run.reach(1):  # Its state said "at the end of an epoch".
        sampler.owned.set(run.owned)
        run = Run(sampler, seed, epoch, bookmark.told)
    return run


def resume(
    sampler: CustomSampler, seed: int, position: int, bookmark: Bookmark, offered: Told
) -> Run:
    """Go on in mid-epoch: from the sampler's own state if that holds the place, else by replay.

    `offered` is what this script would tell the sampler. It is tried after the saved one.
    """
    assert bookmark.through is not None
    owned = sampler.owned.get(undrawn_too=True) | (bookmark.owned or {})
    both = (bookmark, bookmark._replace(told=offered))
    for way in (way for each in both for way in _ways(sampler, seed, position, each)):
        run = way(sampler)
        if run.repeats(bookmark.through, position):
            break
    else:
        raise _refusal(sampler, position, bookmark)
    run.catch_up()
    run.start, run.owned = bookmark.start, owned
    return run


def _refusal(sampler: CustomSampler, position: int, bookmark: Bookmark) -> StateError:
    epoch = bookmark.epoch
    if bookmark.updates.folded:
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
    sampler: CustomSampler, seed: int, position: int, bookmark: Bookmark
) -> list[Callable[[CustomSampler], Run]]:
    ways: list[Callable[[CustomSampler], Run]] = [partial(replay, seed, bookmark, bookmark.start)]
    if bookmark.start is not None:  # Loading it may have set an offset, which is used up by now.
        ways.append(partial(replay, seed, bookmark, None))
    if bookmark.base is None or bookmark.base.position > position:
        return ways
    sized, anew = sampler.promise(seed, bookmark.epoch) is not None, bookmark.base.position > 0
    if not anew and sized and bookmark.updates.log:  # The check will not show if it has a place.
        anew = not rehearsal.goes_on(sampler, seed, bookmark.epoch)
    by_state = partial(_from_own_state, seed, bookmark, anew)
    if anew and sized and rehearsal.overruns(sampler, by_state):
        return [*ways, by_state]
    return [by_state, *ways]


def replay(seed: int, bookmark: Bookmark, state: object, sampler: CustomSampler) -> Run:
    sampler.set_generators(bookmark.generators)
    sampler.owned.set(bookmark.owned)
    return Run(sampler, seed, bookmark.epoch, bookmark.told).load(state, bookmark.updates)


def _from_own_state(seed: int, bookmark: Bookmark, anew: bool, sampler: CustomSampler) -> Run:
    sampler.set_generators(bookmark.generators)
    run = Run(sampler, seed, bookmark.epoch, bookmark.told)
    return run.load(bookmark.own, bookmark.updates, bookmark.base, bookmark.owned_at_base, anew)
