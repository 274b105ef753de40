"""What to give torch.distributed.checkpoint, which keeps only one rank's value of each key.

One rank's state cannot tell what another has committed, or where its own stream stands. But a save
is a collective over equal keys, so all ranks are asked at once, and can join their states.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist

from seekloader.objects.recognise import calls_from
from seekloader.ranks import collectives
from seekloader.ranks.topology import Topology, has_process_group
from seekloader.sources.source import Source
from seekloader.state.joining import merge, merges_whole

_SAVER = "torch.distributed.checkpoint.state_dict_saver"


def for_any_rank(state: dict[str, Any], source: Source) -> dict[str, Any]:
    """This rank's `state`, or one for all ranks if it is torch.distributed.checkpoint that asks."""
    by_hand = source.run.ledger.commits is not None
    if source.run.topology.world_size == 1 or not (by_hand or source.describe().per_rank):
        return state
    if (ranks := _ranks_saving(source.run.topology)) is None:
        return state
    numbers, states = zip(*collectives.exchange((ranks.rank, state), ranks), strict=True)
    if set(numbers) != set(range(ranks.world_size)):
        return state
    if by_hand and source.run.binding.is_split:
        return collectives.gather_state(state, ranks, partial(source.join, loading=False))
    return merge(states) if merges_whole(states) else state


def _ranks_saving(ranks: Topology) -> Topology | None:
    """The data ranks in a group of which every process is now saving this loader, if one is."""
    calls = (call for call in calls_from(_SAVER) if call.f_code.co_name in ("save", "async_save"))
    if (call := next(calls, None)) is None or call.f_locals.get("no_dist"):
        return None
    if not has_process_group():
        return None
    if (group := call.f_locals.get("process_group")) is not None:
        if dist.get_world_size(group) < ranks.world_size:
            return None
        # `save` may be running beside the training, which is why it was given a group of its own.
        if call.f_code.co_name == "save":
            ranks = replace(ranks, group=group)
    # In a larger group, some processes may hold no data, as in the middle of a pipeline.
    return ranks if dist.get_world_size(ranks.group) == ranks.world_size else None
