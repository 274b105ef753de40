"""The `generator` of one of torch's own samplers, as a function of the epoch."""

from typing import Any

import torch

from seekloader.objects.plain import from_plain
from seekloader.orders.keys import derive_key
from seekloader.samplers.custom.run import Run
from seekloader.samplers.custom.sampler import CustomSampler


def generators_at(
    sampler: CustomSampler, seed: int, epoch: int, starts: dict[int, Any], before: Run | None
) -> Any:
    """Their states at an epoch's start, from those at other epochs' `starts`.

    `before` is the latest run, if it is of the epoch before.
    """
    if epoch in starts:
        return starts[epoch]
    if not sampler.generators or (epoch == 0 and not starts):
        return sampler.get_generators()
    if before is not None:
        # How far a pass left early was read ahead must not decide the next epoch's order.
        now, finished = sampler.get_generators(), before.exhausted and before.promised is not None
        if finished or _seeds(now) != _seeds(starts[epoch - 1]):
            return now
    twin, known = sampler.copy(), max((number for number in starts if number < epoch), default=None)
    if known is not None:
        twin.set_generators(starts[known])
    for number in range(known or 0, epoch):
        if (run := Run(twin, seed, number)).promised is not None:
            run.skip_to()
        else:
            for generator in twin.generators:
                generator.manual_seed(derive_key(generator.initial_seed(), "next epoch"))
    return twin.get_generators()


def _seeds(states: Any) -> list[int]:
    return [torch.Generator().set_state(state).initial_seed() for state in from_plain(states)]
