"""A loader in the form that torch.distributed.checkpoint needs: one state, equal on all ranks."""

import threading
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from seekloader.loader import saving
from seekloader.loader.data_loader import DataLoader
from seekloader.objects.recognise import calls_from
from seekloader.ranks.topology import Topology
from seekloader.state.format import KEYS

_DCP_LOADER = "torch.distributed.checkpoint.state_dict_loader"
_UNFILLED = dict.fromkeys(KEYS, "")


class GatheredState:
    """A `Stateful` for torch.distributed.checkpoint, whose state is `loader.gather_state()`.

    That library keeps one rank's value of each key. This state holds the parts of all ranks, so
    any kind of data resumes from it, and a sharded stream does so on other ranks without reading
    its past again.

    Args:
        loader: The loader to save and to load into.

    Raises:
        TypeError: `loader` is not a `seekloader.DataLoader`.

    Example::

        >>> loader = seekloader.DataLoader(range(8), batch_size=2, shard=True)
        >>> parts = {"loader": seekloader.GatheredState(loader)}
        >>> dcp.save(parts, checkpoint_id="step-0")  # doctest: +SKIP
        >>> dcp.load(parts, checkpoint_id="step-0")  # doctest: +SKIP
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        if not isinstance(loader, DataLoader):
            raise TypeError(
                f"GatheredState takes a seekloader.DataLoader, but got a {type(loader).__name__}. "
                "For torch's, use seekloader.DataLoader.from_torch(loader)."
            )
        self.loader = loader

    def state_dict(self) -> dict[str, Any]:
        """Collective over the loader's `topology`: the state of all data ranks.

        Returns:
            That state. `dcp.load`, which asks only to learn the keys, gets them with no values, so
            that a load draws no seed and does not depend on where the ranks stand.

        Raises:
            StateError: The ranks stand at steps from which this data could not be resumed.
        """
        if _is_asked_for_keys():
            return dict(_UNFILLED)
        source = self.loader._batch_source
        return saving.gathered_state(source, _in_own_group(source.run.topology))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """As the loader's. With `allow_partial_load`, a checkpoint without one changes nothing.

        Args:
            state: Any state of the loader's, gathered or not.

        Raises:
            StateError: The resume would not be exact. The loader is left as it was.
        """
        if state != _UNFILLED:
            self.loader.load_state_dict(state)


def _is_asked_for_keys() -> bool:
    """Whether `dcp.load` asks before it reads. It has no other way to tell a `Stateful` so."""
    calls = calls_from(_DCP_LOADER, until="load_state_dict")
    return bool(calls) and calls[0].f_code.co_name == "load"


def _in_own_group(ranks: Topology) -> Topology:
    """A `dcp.save` in a thread beside the training must keep to the group that it was given."""
    if ranks.world_size == 1 or threading.current_thread() is threading.main_thread():
        return ranks
    call = saving.running_dcp_save()
    if call is None or (group := call.f_locals.get("process_group")) is None:
        return ranks
    members = dist.get_process_group_ranks(ranks.group or dist.group.WORLD)
    has_all = set(members) <= set(dist.get_process_group_ranks(group))
    return replace(ranks, group=group) if has_all else ranks
