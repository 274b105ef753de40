"""Accelerate's ways of sharding or skipping data that has been sharded or skipped already.

Accelerate says nothing when it wraps a sampler or copies a loader, so its running calls must tell.
"""

from types import FrameType
from typing import Any

from seekloader.integrations.accelerate import _skipping
from seekloader.integrations.accelerate._seams import refuse_megatron
from seekloader.loader import control
from seekloader.objects.recognise import calls_from, is_a, owners
from seekloader.samplers.native import NativeSampler

_MODULE = "accelerate.data_loader"


def dataset_read(caller: FrameType) -> bool:
    """The dataset is what Accelerate reads first when it builds a copy of a loader.

    Returns whether the caller is to get an empty stream in its place.
    """
    if (module := caller.f_globals.get("__name__")) == "accelerate.utils.megatron_lm":
        raise refuse_megatron("the seekloader.DataLoader's sampler")
    if module != _MODULE:
        return False
    if (function := caller.f_code.co_name) == "skip_first_batches":
        _skipping.answer(caller)
        return True
    raise RuntimeError(
        f"accelerate.data_loader.{function}() would replace the seekloader.DataLoader with a copy "
        "that splits the data a second time and loses its place. Call accelerator.prepare(loader), "
        "which keeps the loader. If you did call prepare(), this version of "
        "accelerate or this backend is not supported: seekloader is tested with accelerate "
        "1.10.1 to 1.16."
    )


def sampler_iterated(sampler: NativeSampler[Any]) -> bool:
    """A native sampler runs outside our loader. Returns whether Accelerate reads ahead of it."""
    name, callers = type(sampler).__name__, owners(calls_from(_MODULE))
    if sampler.num_replicas > 1 and callers and _under_megatron():
        raise refuse_megatron(f"seekloader's {name}")
    if sampler.num_replicas > 1 and any(_splits(caller) for caller in callers):
        raise RuntimeError(
            f"seekloader's {name} splits the data over {sampler.num_replicas} ranks, and "
            "Accelerate has wrapped torch's DataLoader to split it again, so most samples would "
            "go unread. Use seekloader.DataLoader in place of torch's, which prepare() keeps."
        )
    skips = any(is_a(caller, "SkipBatchSampler") and caller.skip_batches for caller in callers)
    if skips and (position := control.next_position(sampler)):
        raise RuntimeError(
            f"skip_first_batches() would skip samples twice: seekloader's {name} is already at "
            f"position {position} of its epoch. Remove the call."
        )
    return any(is_a(caller, "DataLoaderAdapter") for caller in callers)


def epoch_set(sampler: Any, epoch: int) -> bool:
    """Ignore the count of passes that Accelerate's own loader keeps, which restarts at 0."""
    if not isinstance(sampler, NativeSampler):
        return False
    return [call.f_code.co_name for call in calls_from(_MODULE)[:2]] == ["set_epoch", "__iter__"]


def _under_megatron() -> bool:
    from accelerate.state import AcceleratorState

    return bool(AcceleratorState._shared_state.get("distributed_type") == "MEGATRON_LM")


def _splits(caller: Any) -> bool:
    if is_a(caller, "DataLoaderDispatcher"):
        return bool(caller.state.num_processes > 1)
    return is_a(caller, "BatchSamplerShard") and caller.num_processes > 1
