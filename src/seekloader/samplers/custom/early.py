"""Telling a sampler its epoch before the pass does, where that leaves the order as it is."""

from itertools import islice
from typing import Any

from seekloader.samplers.custom.numbering import tell_epoch
from seekloader.samplers.custom.prefix import Prefix
from seekloader.samplers.custom.sampler import CustomSampler

_COMPARED = 64


class EarlyEpoch:
    """The pass calls `set_epoch` again, and a second call may shuffle a list a second time."""

    def __init__(self) -> None:
        self._harmless: bool | None = None
        self.withheld: int | None = None
        """The coming epoch, if the sampler could not be told of it."""

    def tell(self, sampler: CustomSampler, seed: int, epoch: int) -> None:
        harmless = self._harmless
        if not any(hasattr(each, "set_epoch") for each in sampler.chain):
            return
        if harmless is None:
            harmless = sampler.trusted or _is_harmless(sampler, seed, epoch)
            self._harmless = harmless if epoch else None  # Many samplers do nothing for epoch 0.
        self.withheld = None if harmless else epoch
        if harmless:
            tell_without_drawing(sampler, seed, epoch)


def tell_without_drawing(sampler: CustomSampler, seed: int, epoch: int) -> None:
    if sampler.owned.found():
        sampler.owned.find()  # Its last pass may have replaced them.
    undo_draws = sampler.owned.undoer()
    sampler.caller(seed, epoch)(tell_epoch, sampler.chain, epoch)
    undo_draws()


def _is_harmless(sampler: CustomSampler, seed: int, epoch: int) -> bool:
    try:
        once, twice = sampler.copy(), sampler.copy()
        tell_without_drawing(twice, seed, epoch)
        return _opening(once, seed, epoch) == _opening(twice, seed, epoch)
    except Exception:  # It has no copy, or cannot run before the loop has set it up.
        return False


def _opening(twin: CustomSampler, seed: int, epoch: int) -> Prefix:
    def read() -> list[Any]:
        tell_epoch(twin.chain, epoch)
        return list(islice(twin.top, _COMPARED))

    return Prefix().extended(twin.caller(seed, epoch)(read), 0)
