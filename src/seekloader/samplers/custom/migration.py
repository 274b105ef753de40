"""Turn a torchdata state into one of ours, for the loader that is to go on from it."""

from collections.abc import Mapping, Sized
from typing import Any

from seekloader.errors import StateError, whole_number
from seekloader.objects.plain import to_plain
from seekloader.orders.order import RandomOrder, SequentialOrder
from seekloader.samplers.custom.distributed import DistributedSampling
from seekloader.samplers.custom.replay import ReplaySampling
from seekloader.samplers.custom.resume_point import Prefix, ResumePoint
from seekloader.samplers.custom.torchdata_state import TorchdataState, is_torchdata_shuffle, read
from seekloader.samplers.inherited import InheritedOrder, draw_epoch
from seekloader.samplers.sampling import OrderSampling, Sampling
from seekloader.samplers.traversal import Traversal
from seekloader.state.format import State
from seekloader.state.history import Place

_MEANINGS = {
    "epoch": "the number, from 0, of the epoch that was running or had just ended",
    "world_size": "how many ranks split the data in the saved run, or 1 if it was not split",
    "batch_size": "one rank's batch size in the saved run, or 1 for batch_size=None",
}


def translate(
    traversal: Traversal,
    saved: Mapping[str, Any],
    *,
    epoch: int | None = None,
    world_size: int | None = None,
    batch_size: int | None = None,
    step: int = 0,
) -> State:
    """The state is a split one if the saved run's ranks shared one order."""
    found, sampling = read(saved), traversal.sampling
    batch_size = found.batch_size or batch_size
    if world_size is None and not _may_have_been_split(traversal, found):
        world_size = 1
    # A finished epoch needs neither size, and one that has not begun has nothing to multiply.
    midway = not found.finished and found.batches + found.later_batches > 0
    uncounted = found.later_batches + (found.batches if found.samples is None else 0)
    _ask(
        epoch=epoch is None,
        world_size=midway and world_size is None,
        batch_size=midway and uncounted > 0 and batch_size is None,
    )
    epoch, step = whole_number("epoch", epoch), whole_number("step", step)
    ranks = 1 if world_size is None else whole_number("world_size", world_size, 1)
    size = 1 if batch_size is None else whole_number("batch_size", batch_size, 1)

    place, ended = Place(epoch, 0, step), found.finished
    if midway:
        if ranks > 1:
            _check_split(traversal, found, ranks)
        samples = (found.samples or 0) + uncounted * size
        length = _length(sampling, found)
        # The last batch may have been short, and the last step padded.
        if length is not None and (samples - (size if uncounted else 1)) * ranks >= length:
            raise StateError(
                f"This torchdata state has handed over {samples} samples on each of {ranks} "
                f"rank(s), but an epoch here has only {length} in all. Build the loader over the "
                "data of the saved run, and pass that run's world_size."
            )
        ended = length is not None and samples * ranks >= length
        place = place._replace(position=samples * ranks)
    if ended:
        place = Place(whole_number("the next epoch", epoch + 1), 0, step)

    state = _state_at(traversal, found, place, ended, ranks)
    was_split = ranks > 1 and found.generator is None
    return state._replace(split=state.split or was_split)


def _state_at(
    traversal: Traversal, found: TorchdataState, place: Place, ended: bool, ranks: int
) -> State:
    sampling = traversal.sampling
    if found.generator is not None and (state := _of_shuffle(traversal, found, place, ended)):
        return state
    if ranks == 1 and (state := _of_stateful_sampler(traversal, found, place)):
        return state
    if _has_own_state(found) or (place.position and not _repeats_order(sampling, found)):
        raise _refusal(found, place)
    return traversal.describe(place, sampling.save(place))


def _ask(**lacking: bool) -> None:
    if names := [name for name, lacks in lacking.items() if lacks]:
        raise StateError(
            "This state comes from torchdata's StatefulDataLoader, which does not save its "
            f"{' or '.join(names)}. Call loader.load_state_dict(state, "
            f"{', '.join(f'{name}=...' for name in names)}), where "
            f"{', and '.join(f'{name} is {_MEANINGS[name]}' for name in names)}. If a framework "
            "loads the state for you, make that call once yourself, and put loader.state_dict() "
            "in the old state's place."
        )


def _check_split(traversal: Traversal, found: TorchdataState, ranks: int) -> None:
    """One rank's count times `ranks` is a position only in an order that all ranks shared."""
    if found.generator is not None:
        raise StateError(
            "This state comes from torchdata's RandomSampler, which does not split the data, so "
            f"each of the {ranks} ranks had an order of its own. Pass world_size=1, and either "
            "load one and the same state on all ranks, or build the loader with shard=False and "
            "load each rank's own."
        )
    if not traversal.deals or traversal.binding.is_split is False:
        raise StateError(
            f"world_size={ranks} says that the ranks shared one order, but here each rank has its "
            "own, since the loader does not split the data. Pass world_size=1, and load each "
            "rank's own state."
        )


def _may_have_been_split(traversal: Traversal, found: TorchdataState) -> bool:
    return (
        isinstance(traversal.sampling, DistributedSampling)
        or (
            traversal.deals
            and traversal.binding.is_split is not False
            and traversal.topology.world_size > 1
        )
        or (traversal.sampling.pure and _is_distributed_samplers(found.sampler_state))
    )


def _is_distributed_samplers(sampler_state: Any) -> bool:
    """StatefulDistributedSampler saves only a count, which the batch sampler has too."""
    return isinstance(sampler_state, Mapping) and set(sampler_state) == {"yielded"}


def _has_own_state(found: TorchdataState) -> bool:
    plain = found.sampler_state is None or _is_distributed_samplers(found.sampler_state)
    return not plain or found.iterator_state is not None


def _custom_sampler(sampling: Sampling) -> Any:
    return sampling.sampler.top if isinstance(sampling, ReplaySampling) else None


def _length(sampling: Sampling, found: TorchdataState) -> int | None:
    sampler = _custom_sampler(sampling)
    if isinstance(sampler, Sized) and found.samples is not None and not sampling.batched:
        return len(sampler)
    return sampling.length()


def _repeats_order(sampling: Sampling, found: TorchdataState) -> bool:
    """Whether the loader's own order is the one that a state with no order in it was saved in."""
    in_order = isinstance(sampling, OrderSampling) and isinstance(sampling.order, SequentialOrder)
    listed = isinstance(_custom_sampler(sampling), list | tuple | range) and bool(found.samples)
    fixed = (
        in_order or (listed and not sampling.batched) or isinstance(sampling, DistributedSampling)
    )
    return fixed and found.generator is None


def _of_shuffle(
    traversal: Traversal, found: TorchdataState, place: Place, ended: bool
) -> State | None:
    sampling, generator = traversal.sampling, found.generator
    assert generator is not None
    if is_torchdata_shuffle(sampler := _custom_sampler(sampling)):
        shape = RandomOrder(len(sampler.data_source), sampler.num_samples, sampler.replacement)
        generator = draw_epoch(shape, generator)[1] if ended else generator
        return traversal.describe(place, ResumePoint(place.epoch, to_plain([generator])).encode())
    if ended or not (
        isinstance(sampling, OrderSampling) and isinstance(sampling.order, RandomOrder)
    ):
        return None
    inherited = InheritedOrder(sampling.order, place.epoch, generator)
    return traversal.describe(place, sampling.save(place))._replace(borrowed=inherited.record)


def _of_stateful_sampler(traversal: Traversal, found: TorchdataState, place: Place) -> State | None:
    """The user's sampler takes its own state back, as it would from torchdata."""
    sampling = traversal.sampling
    if sampling.resume != "sampler-state" or sampling.batched or found.sampler_state is None:
        return None
    if found.samples is None or found.iterator_state is not None:
        return None
    if found.finished and found.later_batches:
        return None  # Its state is from the middle of the epoch that has ended.
    point = ResumePoint(place.epoch, sampling.save(Place())["generators"])
    own, prefix = to_plain(found.sampler_state), Prefix(found.samples)
    if not place.position:
        return traversal.describe(place, point._replace(start_state=own).encode())
    point = point._replace(given=prefix, base=prefix, base_state=own)
    return traversal.describe(place, point.encode())


def _refusal(found: TorchdataState, place: Place) -> StateError:
    if _has_own_state(found):
        cause = (
            "holds the state of a sampler that this loader does not have, or cannot resume from "
            "it. Build the loader with the sampler of the saved run, as sampler="
        )
    elif found.generator is not None:
        cause = (
            "was saved in a shuffled epoch, and this loader has another kind of order. Build it "
            "with shuffle=True"
        )
    else:
        cause = (
            "holds a position but no order, and this loader's order cannot be known to be the "
            "saved one. If the saved run read the rows in order, or had a DistributedSampler, "
            "build the loader that way"
        )
    return StateError(
        f"This torchdata state {cause}. Otherwise leave the state out: "
        f"loader.seek({place.epoch}, {place.position}) goes on exactly if the sampler gives the "
        f"saved order again, and loader.seek({place.epoch}) starts that epoch over."
    )
