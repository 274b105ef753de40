"""`skip_first_batches`, which would build a torch loader that has no split, place or device."""

from collections.abc import Iterator
from contextlib import suppress
from inspect import getattr_static
from itertools import islice
from types import FrameType
from typing import Any

from torch.utils import data

from seekloader.errors import whole_number
from seekloader.integrations.accelerate._passes import passes_of
from seekloader.loader import control
from seekloader.loader.data_loader import DataLoader

_BUILT_FOR_STREAMS = "SkipDataLoader"


def answer(call: FrameType) -> None:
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

    def __init__(self, loader: DataLoader[Any], count: int) -> None:
        vars(self).update(loader=loader, count=count, dataset=loader.dataset)

    def __getattr__(self, name: str) -> Any:
        if name == "loader":
            raise AttributeError(name)
        if name == "_is_accelerate_prepared" and passes_of(self.loader) is None:
            raise RuntimeError("Prepare the loader first, and then call skip_first_batches().")
        return getattr(self.loader, name)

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


def _jump(loader: DataLoader[Any], count: int) -> bool:
    """Move on by `count` batches without reading them, if they have one size."""
    dealing = control.dealing(loader)
    if dealing is None or not (dealing.layout.batch_size and loader.in_order):
        return False
    try:
        if count >= len(loader):
            return False
    except TypeError:
        return False
    loader.seek(loader.epoch, count if dealing.counts_batches else 0)
    if not dealing.counts_batches:
        loader.skip(count * dealing.layout.batch_size * dealing.layout.world_size)
    return True


def _is_past(loader: DataLoader[Any], count: int) -> bool:
    """Whether the loader leaves those batches out by itself. Raises if it leaves out others."""
    if not (control.next_position(loader) or control.is_restored(loader)):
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


def _batches_behind(loader: DataLoader[Any]) -> float | None:
    """How many of its epoch's batches the next pass leaves out, if that is known."""
    with suppress(TypeError):
        return len(loader) - loader.remaining
    size = vars(loader).get("total_batch_size")
    return loader.position and (loader.position / size if size else None)
