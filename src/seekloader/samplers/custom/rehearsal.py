"""Finding out how a custom sampler behaves, by trying it on copies."""

from collections.abc import Callable, Iterable

from seekloader.objects.copies import Snapshot
from seekloader.objects.generators import same_state
from seekloader.orders.dealing import next_step
from seekloader.samplers.custom.bookmark import Bookmark
from seekloader.samplers.custom.numbering import Told
from seekloader.samplers.custom.passes import Pass, each_of
from seekloader.samplers.custom.prefix import Prefix
from seekloader.samplers.custom.run import Run
from seekloader.samplers.custom.sampler import CannotCopy, CustomSampler
from seekloader.state.history import Place

_LONGEST_COUNTED, _OPENING = 2**22, 64


def goes_on(sampler: CustomSampler, seed: int, epoch: int) -> bool:
    """Whether a stateful sampler's new pass goes on where the last was left, or restarts."""
    try:
        whole = sampler.copy()
        for _ in range(2):  # It may stand at the very end of an epoch.
            broken = whole.copy()
            if Run(whole, seed, epoch).pull_items(2):
                break
    except CannotCopy:
        return True
    for _ in range(2):
        Run(broken, seed, epoch).pull_items(1)
    return bool(whole.get_state() == broken.get_state())


def overruns(sampler: CustomSampler, resumed: Callable[[CustomSampler], Run]) -> bool:
    """Whether its state lacks the count of an epoch's samples, so that `resumed` gives too many."""
    try:
        run = resumed(sampler.copy())
    except CannotCopy:
        return False
    if run.promised is None or run.promised > _LONGEST_COUNTED:
        return False
    run.in_bulk = True
    while not run.exhausted and _count(run) <= run.promised:
        run.skip_to(run.pulled + 1)
    return _count(run) > run.promised


def _count(run: Run) -> int:
    return run.tip.batches if run.sampler.batched else run.pulled


def needs_earlier_epochs(
    sampler: CustomSampler, seed: int, bookmark: Bookmark, epoch: int, own: bool
) -> bool:
    """Whether a newly built sampler lacks something that the saved one carried between epochs.

    That may be a list that it shuffles in place. One that gives a new order on every try lacks
    nothing that a replay could bring back. `own` says that this rank has saved the bookmark.
    """
    through = bookmark.through
    has_past = bookmark.passes or (bookmark.epoch and (through or not own))
    if not (sampler.may_carry and has_past):
        return False
    owned = bookmark.owned if bookmark.is_inside(epoch) else bookmark.owned_before
    last = None if bookmark.is_inside(epoch) else bookmark.last_pass
    told = last.told if last else bookmark.told

    def attempt(passes: int = 1) -> Prefix | None:
        """None if it reorders its dataset, which the indices do not show."""
        twin = sampler.copy()
        twin.set_generators(bookmark.generators)
        twin.owned.set(owned)
        before = Snapshot(twin.chain)
        for _ in range(passes):
            run = Run(twin, seed, bookmark.epoch, told, in_bulk=True)
            prefix = run.prefix(run.skip_to(_OPENING if through is None else through.position))
        return None if before.has_changed_dataset() else prefix

    try:
        if (first := attempt()) is None:
            return True
        # Another rank's state has no checksum for this sampler, which is tried twice instead.
        return not first.matches(through or attempt(2) or first) and first == attempt()
    except CannotCopy:
        return True


def seeded_alike(sampler: CustomSampler, seed: int, place: Place, bookmark: Bookmark) -> bool:
    """Whether its generators come to the states of another rank's, in the saved run's passes."""
    try:
        twin = sampler.copy()
    except CannotCopy:
        return False
    run_earlier_epochs(twin, seed, place, bookmark)
    twin.owned.find()
    own = twin.owned.get(undrawn_too=True)
    return all(same_state(state, own.get(path)) for path, state in (bookmark.owned or {}).items())


def run_passes(sampler: CustomSampler, seed: int, passes: Iterable[Pass]) -> None:
    for epoch, items, told, _ in passes:
        Run(sampler, seed, epoch, told, in_bulk=items is None).repeat(items)


def run_earlier_epochs(sampler: CustomSampler, seed: int, place: Place, bookmark: Bookmark) -> None:
    """Take a newly built sampler through the saved run's passes before the one of `through`."""
    passes = list(each_of(bookmark.passes))
    _follow_history(sampler, seed, place, passes[0].epoch if passes else bookmark.epoch)
    repeated = bookmark.through and not bookmark.is_inside(place.epoch) and bookmark.last_pass
    run_passes(sampler, seed, passes[:-1] if repeated else passes)


def _follow_history(sampler: CustomSampler, seed: int, place: Place, until: int) -> None:
    history = place.history
    for epoch in range(min(history[0].epoch, until) if history and history[0].step else 0):
        # The history no longer reaches back so far.
        run = Run(sampler, seed, epoch, Told(), in_bulk=True)
        run.skip_to(run.promised or 1)
    running: tuple[int, Run] | None = None
    ends = [*(record.step for record in history[1:]), place.step]
    for (step, epoch, position, layout, *_), end in zip(history, ends, strict=False):
        while step < end and epoch < until:
            if (
                running is None
                or running[0] != epoch
                or position < running[1].first
                or not position
            ):
                running = epoch, Run(sampler, seed, epoch, Told(), in_bulk=True)
            running[1].skip_to(position)
            found = next_step(running[1], position, layout)
            if found is None and not position:
                return
            step += found is not None
            epoch, position = (epoch + 1, 0) if found is None or found.last else (epoch, found.stop)
            running[1].release(position)
