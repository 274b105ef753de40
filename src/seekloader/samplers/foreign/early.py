"""Telling a sampler its epoch before the pass does, where that leaves the order as it is."""

from itertools import islice
from typing import Any

from seekloader.generators import find_generators, get_state, set_state
from seekloader.samplers.foreign.chain import tell_epoch
from seekloader.samplers.foreign.owned import is_not_the_samplers
from seekloader.samplers.foreign.sampler import CannotCopy, ForeignSampler

_COMPARED = 64


class EarlyEpoch:
    """The pass calls `set_epoch` again, and a second call may shuffle a list a second time."""

    def __init__(self) -> None:
        self._harmless: bool | None = None

    def tell(self, sampler: ForeignSampler, seed: int, epoch: int) -> None:
        harmless = self._harmless
        if harmless is None:
            harmless = sampler.trusted or _is_harmless(sampler, seed, epoch)
            self._harmless = harmless if epoch else None  # Many samplers do nothing for epoch 0.
        if harmless:
            _tell_without_drawing(sampler, seed, epoch)


def _is_harmless(sampler: ForeignSampler, seed: int, epoch: int) -> bool:
    try:
        once, twice = sampler.copy(), sampler.copy()
    except CannotCopy:
        return False
    _tell_without_drawing(twice, seed, epoch)
    return _opening(once, seed, epoch) == _opening(twice, seed, epoch)


def _tell_without_drawing(sampler: ForeignSampler, seed: int, epoch: int) -> None:
    owned = find_generators(sampler.top, skip=is_not_the_samplers).values()
    before = [get_state(generator) for generator in owned]
    sampler.caller(seed, epoch)(tell_epoch, sampler.chain, epoch)
    for generator, state in zip(owned, before, strict=True):
        set_state(generator, state)


def _opening(twin: ForeignSampler, seed: int, epoch: int) -> str:
    def read() -> list[Any]:
        tell_epoch(twin.chain, epoch)
        return list(islice(twin.top, _COMPARED))

    return repr(twin.caller(seed, epoch)(read))
