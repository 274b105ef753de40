"""Accelerate's ways of sharding or skipping data that has been sharded or skipped already."""

from typing import Any

from seekloader.integrations.accelerate._seams import is_a
from seekloader.samplers.native import NativeSampler


def loader_rebuilt(function: str) -> None:
    """A function of `accelerate.data_loader` is about to copy one of our loaders."""
    if function == "skip_first_batches":
        raise RuntimeError(
            "skip_first_batches() would skip samples twice: a seekloader.DataLoader keeps its own "
            "place, and accelerator.load_state() restores it. Remove the call, and loop with `for "
            "epoch in range(loader.epoch, epochs)`. (The Accelerator's method of that name may "
            "stay if its count is the loader's own.) To move by hand, use loader.seek(epoch, "
            "position) or loader.skip(samples). With transformers, use "
            "seekloader.integrations.transformers.Trainer or TrainerMixin."
        )
    raise RuntimeError(
        f"accelerate.data_loader.{function}() would replace the seekloader.DataLoader with a copy "
        "that splits the data a second time and loses its place. Call accelerator.prepare(loader), "
        "which keeps the loader, or use it unprepared. If you did call prepare(), this version of "
        "accelerate or this backend is not supported: seekloader is tested with accelerate 1.16."
    )


def sampler_iterated(sampler: NativeSampler[Any], callers: list[Any]) -> bool:
    """A native sampler runs outside our loader. Returns whether Accelerate reads ahead of it."""
    name = type(sampler).__name__
    if sampler.num_replicas > 1 and any(_splits(caller) for caller in callers):
        raise RuntimeError(
            f"seekloader's {name} splits the data over {sampler.num_replicas} ranks, and "
            "Accelerate has wrapped torch's DataLoader to split it again, so most samples would "
            "go unread. Use seekloader.DataLoader in place of torch's, which prepare() keeps."
        )
    skips = any(is_a(caller, "SkipBatchSampler") and caller.skip_batches for caller in callers)
    if skips and (position := sampler._settled().ledger.progress.upcoming.position):
        raise RuntimeError(
            f"skip_first_batches() would skip samples twice: seekloader's {name} is already at "
            f"position {position} of its epoch. Remove the call."
        )
    return any(is_a(caller, "DataLoaderAdapter") for caller in callers)


def epoch_set(callers: list[Any], epoch: int) -> bool:
    """Ignore the count of passes that Accelerate's own loader keeps, which restarts at 0."""
    # The loader is there twice if its __iter__ made the call, and once if the user did.
    own = sum(is_a(caller, "DataLoaderAdapter") for caller in callers) > 1
    return own and isinstance(callers[0], NativeSampler)


def _splits(caller: Any) -> bool:
    if is_a(caller, "DataLoaderDispatcher"):
        return bool(caller.state.num_processes > 1)
    return is_a(caller, "BatchSamplerShard") and caller.num_processes > 1
