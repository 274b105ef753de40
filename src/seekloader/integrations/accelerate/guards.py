"""Accelerate's ways of sharding or skipping data that has been sharded or skipped already.

Accelerate says nothing when it wraps a sampler or copies a loader, so its running calls must tell.
"""

from collections.abc import Iterator
from contextlib import suppress
from inspect import getattr_static
from itertools import islice
from types import FrameType
from typing import Any

from torch.utils import data

from seekloader import DataLoader, Driver
from seekloader.errors import whole_number
from seekloader.integrations.accelerate.prepare import prepared_of
from seekloader.integrations.common import Loader
from seekloader.loader.driver import NativeSampler
from seekloader.objects.recognise import calls_from, is_a, owners

_MODULE = "accelerate.data_loader"


def dataset_read(caller: FrameType) -> bool:
    """The dataset is what Accelerate reads first when it builds a copy of a loader.

    Returns whether the caller is to get an empty stream in its place.
    """
    if (module := caller.f_globals.get("__name__")) == "accelerate.utils.megatron_lm":
        raise _under_megatron_error("the seekloader.DataLoader's sampler")
    if module != _MODULE:
        return False
    if (function := caller.f_code.co_name) == "skip_first_batches":
        _answer_skip(caller)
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
        raise _under_megatron_error(f"seekloader's {name}")
    if sampler.num_replicas > 1 and any(_splits(caller) for caller in callers):
        raise RuntimeError(
            f"seekloader's {name} splits the data over {sampler.num_replicas} ranks, and "
            "Accelerate has wrapped torch's DataLoader to split it again, so most samples would "
            "go unread. Use seekloader.DataLoader in place of torch's, which prepare() keeps."
        )
    skips = any(is_a(caller, "SkipBatchSampler") and caller.skip_batches for caller in callers)
    if skips and (position := Driver(sampler).info.next_position):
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


def _under_megatron_error(what: str) -> RuntimeError:
    return RuntimeError(
        f"Under Megatron-LM, Accelerate builds a loader of its own around {what}, which would "
        "split the data over processes that must read the same rows, and keep no place. Prepare "
        "torch's DataLoader with one of torch's samplers."
    )


def _under_megatron() -> bool:
    from accelerate.state import AcceleratorState

    return bool(AcceleratorState._shared_state.get("distributed_type") == "MEGATRON_LM")


def _splits(caller: Any) -> bool:
    if is_a(caller, "DataLoaderDispatcher"):
        return bool(caller.state.num_processes > 1)
    return is_a(caller, "BatchSamplerShard") and caller.num_processes > 1


# `skip_first_batches`, which would build a torch loader that has no split, place or device.


_BUILT_FOR_STREAMS = "SkipDataLoader"


def _answer_skip(call: FrameType) -> None:
    """Have this running call, which is about to be shown a stream, return what is right.

    Scripts have imported the function by name, and it asks a loader nothing. All that can be
    changed is the class that it looks up next, so that name is ours for this one lookup.
    """
    loader, count = call.f_locals["dataloader"], call.f_locals["num_batches"]
    count = whole_number("num_batches", count)
    if isinstance(loader, Skipping):
        loader, count = loader.loader, loader.count + count
    result = loader if _is_past(loader, count) else Skipping(loader, count)
    names, stock = call.f_globals, call.f_globals[_BUILT_FOR_STREAMS]

    def once(*args: Any, **kwargs: Any) -> Any:
        names[_BUILT_FOR_STREAMS] = stock
        return result

    names[_BUILT_FOR_STREAMS] = once


class Skipping(data.DataLoader[Any]):
    """A loader's next epoch, less its first batches. The place and all else are the loader's."""

    dataset: Any = getattr_static(DataLoader, "dataset")

    def __init__(self, loader: Loader, count: int) -> None:
        vars(self).update(loader=loader, count=count, dataset=loader.dataset)

    def __getattr__(self, name: str) -> Any:
        if name == "loader":
            raise AttributeError(name)
        if name == "_is_accelerate_prepared" and prepared_of(self.loader) is None:
            raise RuntimeError("Prepare the loader first, and then call skip_first_batches().")
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.loader, name, value)

    def __len__(self) -> int:
        return int(max(len(self.loader) - self.count, 0))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        loader, count = self.loader, self.count
        if _is_past(loader, count) or _jump(loader, count):
            yield from loader
            return
        batches = iter(loader)
        for _ in islice(batches, count):
            if not loader.auto_commit:
                loader.commit()
        yield from batches


def _jump(loader: Loader, count: int) -> bool:
    """Move on by `count` batches without reading them, if they have one size."""
    info = Driver(loader).info
    if (layout := info.table_layout) is None or not (layout.batch_size and loader.in_order):
        return False
    try:
        if count >= len(loader):
            return False
    except TypeError:
        return False
    if info.source.counts_batches:
        loader.seek(loader.epoch, count)
    else:
        loader.seek(loader.epoch)
        loader.skip(count * layout.batch_size * layout.world_size)
    return True


def _is_past(loader: Loader, count: int) -> bool:
    """Whether the loader leaves those batches out by itself. Raises if it leaves out others."""
    info = Driver(loader).info
    if not (info.next_position or info.is_restored):
        return not count
    if _batches_behind(loader) == count:
        return True
    raise RuntimeError(
        f"skip_first_batches() would skip samples twice, or other ones than the saved run has "
        f"had: the loader is at epoch {loader.epoch}, position {loader.position} already, which "
        f"is not known to be {count} batches into an epoch. Remove the call, and loop with `for "
        "epoch in loader.epochs(n)`. To move by hand, use loader.seek(epoch, position) or "
        "loader.skip(samples). With transformers, use seekloader.integrations.transformers.Trainer "
        "or TrainerMixin."
    )


def _batches_behind(loader: Loader) -> float | None:
    """How many of its epoch's batches the next pass leaves out, if that is known."""
    with suppress(TypeError):
        return len(loader) - loader.remaining
    size = getattr(loader, "total_batch_size", None)
    return loader.position and (loader.position / size if size else None)
