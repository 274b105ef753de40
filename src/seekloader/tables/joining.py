"""One state from those of ranks that have committed differently."""

from collections.abc import Sequence

from seekloader.errors import MAX_COUNT, StateError, damaged
from seekloader.objects.plain import from_plain, to_plain
from seekloader.samplers.sampling import OrderSampling, Sampling
from seekloader.samplers.traversal import Traversal
from seekloader.state.commits import Committed, StepRows, dealt_in, with_rows
from seekloader.state.format import State, check_identity
from seekloader.state.history import Place
from seekloader.state.joining import check_one_run, furthest, joined
from seekloader.state.lookup import locate, rebuild_order


def join(states: Sequence[State], traversal: Traversal, loading: bool) -> State:
    """`states` are in the ranks' order. Unless `loading`, `traversal` is the slowest rank's."""
    check_one_run(states)
    for state in states:
        check_identity(state.identity, states[0].identity)
    traversal.refresh(at_once=loading)
    # A custom sampler can be looked up ahead of its place, but not always behind it.
    before = traversal.state() if loading and not traversal.sampling.pure else None
    if before is not None:
        traversal.restore(min(states, key=lambda state: state.place.step)._replace(open_rows=None))
    try:
        return _joined(states, traversal.sampling)
    except StateError:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise damaged("the ranks' open rows cannot be read") from error
    finally:
        if before is not None:
            traversal.restore(before._replace(open_rows=None))


def check_in_step(states: Sequence[State], traversal: Traversal) -> None:
    """For states that list no open rows: only an epoch's uneven end may set their ranks apart."""
    first, length = states[0].place, traversal.sampling.length()
    for rank, place in enumerate(state.place for state in states):
        early, late = sorted((first, place), key=lambda one: one.step)
        if not traversal.splits:
            apart = early.position and late.position and early[:2] != late[:2]
        elif late.step == early.step + 1 and not late.position:
            # This rank may have had no part in the last step.
            counted = not (traversal.sampling.batched or early.edits)
            apart = counted and length is not None and length - early.position > rank
        else:
            apart = late.step != early.step
        if apart:
            raise StateError(
                f"The states of ranks 0 and {rank} are from different steps ({first.step} and "
                f"{place.step}). Save when all ranks have committed the same steps."
            )


def _joined(states: Sequence[State], sampling: Sampling) -> State:
    parts = [with_rows(state.place, state.open_rows, from_plain) for state in states]
    saved = [Committed(place, None, listing) for place, listing in parts]
    far, place = states[at := furthest(saved)], saved[at].place
    if isinstance(sampling, OrderSampling):
        sampling = _as_saved(far, sampling)

    def look(step: int) -> StepRows:
        try:
            if step >= place.step:
                raise ValueError("It is not on record.")
            found = locate(place, step, sampling.looker(far.seed, place.edits))
        except ValueError as error:
            raise StateError(
                f"Some ranks have committed step {step} and others have not, and its rows cannot "
                f"be looked up. {error} Save when all ranks have committed the same steps."
            ) from error
        return dealt_in(found.queue, found.step, found.layout)

    def end_of(epoch: int) -> int:
        return sampling.looker(far.seed, ())(epoch, 0).reach(MAX_COUNT)

    place, _ = with_rows(joined(saved, look, end_of), None, to_plain)
    # Only what it saves inside an epoch can take a custom sampler back there.
    extras = [s.extra for s in (far, *states) if sampling.pure or s.place.epoch == place.epoch]
    extra = extras[0] if extras else sampling.save(Place(place.epoch))
    return far._replace(place=place, extra=extra, open_rows=None)


def _as_saved(state: State, sampling: OrderSampling) -> OrderSampling:
    """The order that `state` was saved in, though the data may have grown since."""
    order, size = sampling.order, state.identity.size
    if size < order.size:
        order = rebuild_order(state) or order.part(0, size) or order
    twin = OrderSampling(order)
    check_identity(state.identity, twin.identity())
    twin.restore(state, state.extra, True)
    return twin
