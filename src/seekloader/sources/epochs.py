"""Telling a dataset which epoch it is, without undoing what the loop has told it."""

from collections.abc import Callable
from contextlib import nullcontext
from inspect import getattr_static
from itertools import repeat
from typing import Any

from torch.utils.data import Dataset

from seekloader.objects.attributes import assign, see
from seekloader.objects.plain import has_state
from seekloader.objects.walk import Path
from seekloader.seeding.rng import Borrowed
from seekloader.sources.watch import ProgramEpoch, running_watch, watch_of
from seekloader.state.history import Place
from seekloader.workers.options import Options

Shifts = tuple[int | tuple[tuple[Path, Any], ...], ...]
"""For each of a dataset's `epoch_listeners`, how far its epoch is ahead of the loader's. For one
that is left to the program, the values that the program has changed in it."""


def epoch_listeners(dataset: Any) -> list[Any]:
    """The datasets to call `set_epoch` on: this one, or else those that it wraps."""
    if callable(method := getattr(dataset, "set_epoch", None)):
        owner = getattr(method, "__self__", dataset)  # A wrapper may hand out its dataset's method.
        forwarded = not isinstance(owner, type) and getattr(owner, "set_epoch", None) == method
        return [owner if forwarded else dataset]
    return [found for part in _wrapped(dataset) for found in epoch_listeners(part)]


def knows_epoch(dataset: Any) -> bool:
    """Whether it, or one that it wraps, has a `set_epoch`, or an `epoch` for the loop to assign."""
    has_epoch = getattr_static(dataset, "epoch", None) is not None
    return has_epoch or bool(epoch_listeners(dataset)) or any(map(knows_epoch, _wrapped(dataset)))


def _wrapped(dataset: Any) -> list[Any]:
    if not isinstance(dataset, Dataset):
        return []
    inner = vars(dataset).get("datasets", [vars(dataset).get("dataset")])
    parts = inner.values() if isinstance(inner, dict) else inner
    return [p for p in parts if p is not dataset] if isinstance(inner, list | tuple | dict) else []


def tell_dataset(dataset: Any, epoch: int) -> None:
    """Tell it outside of a pass, unless that is left to the program."""
    for listener in epoch_listeners(dataset):
        if (watch := watch_of(listener)).can_tell and not watch.by_program:
            watch.tell(listener, epoch)


def told_otherwise(listeners: list[Any], epoch: int, shifts: Shifts) -> bool:
    """Whether another loader over the same dataset has told it another epoch."""
    for listener, shift in zip(listeners, shifts or repeat(0), strict=False):
        watch = running_watch(listener)
        if watch is not None and isinstance(shift, int) and watch.tells_otherwise(epoch + shift):
            return True
    return False


def announce(options: Options, seed: int, epoch: int, shifts: Shifts) -> None:
    """Tell this process's copy of the dataset. Every copy gets the same random draws."""
    if not (listeners := epoch_listeners(options.dataset)):
        return
    with nullcontext() if options.rng is None else Borrowed():
        if options.rng is not None:
            options.seeder(seed, epoch, "set_epoch", owned=False).seed(0)
        for listener, shift in zip(listeners, shifts or repeat(0), strict=False):
            if not isinstance(shift, int):
                for path, value in shift:
                    if see(listener, path).value != value:
                        assign(listener, path, value)
            elif (watch := running_watch(listener)) is not None:
                watch.tell(listener, epoch + shift)
            else:
                listener.set_epoch(epoch + shift)


class DatasetEpochs:
    """One loader's part in its datasets' epochs. It is a context for all that runs their code."""

    def __init__(self, dataset: Any, checks: bool, stop_workers: Callable[[], None]) -> None:
        self._watched = [(listener, watch_of(listener)) for listener in epoch_listeners(dataset)]
        self._checks, self._stop_workers, self._has_state = checks, stop_workers, has_state(dataset)
        self._ahead: list[list[int] | None] = [None] * len(self._watched)
        """From a state: the epoch that a dataset was given, and how far that was ahead."""
        self._rebuilds = 0
        self._unsure_since: int | None = None
        self._is_reading = False

    @staticmethod
    def of(dataset: Any, checks: bool, stop_workers: Callable[[], None]) -> "DatasetEpochs":
        kind = DatasetEpochs if epoch_listeners(dataset) else _NoEpochs
        return kind(dataset, checks, stop_workers)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for listener, watch in self._watched:
            watch_of(listener, watch).resurvey(listener)

    def for_copy(self) -> "DatasetEpochs":
        """A copy that watches the same datasets."""
        copied = object.__new__(type(self))
        vars(copied).update(vars(self), _stop_workers=_nothing)
        return copied

    def __enter__(self) -> None:
        for listener, watch in self._watched:
            watch.enter(listener)

    def __exit__(self, *error: object) -> None:
        for listener, watch in self._watched:
            watch.leave(listener)

    @property
    def calls(self) -> int:
        """Grows whenever any loader tells one of the datasets an epoch."""
        return sum([watch.calls for _, watch in self._watched])

    def shifts(self, epoch: int) -> Shifts:
        """For a pass over the loader's `epoch`. Empty if all are 0, so that equal ones compare."""
        found: list[Any] = []
        for (listener, watch), ahead in zip(self._watched, self._ahead, strict=True):
            shift = ahead[1] if ahead else 0
            watch.begin_pass(listener, max(epoch + shift, 0), self._checks)
            if not watch.sure:
                self._need_certainty(listener, epoch)
            if watch.by_program or not watch.can_tell:
                found.append(tuple(sorted(watch.for_workers.items(), key=str)))
            else:
                found.append(
                    () if epoch + shift < 0 or epoch + shift == watch.already_at else shift
                )
        rebuilds = sum(watch.rebuilds for _, watch in self._watched)
        if rebuilds != self._rebuilds:
            self._stop_workers()
        self._rebuilds, self._is_reading = rebuilds, True
        return tuple(found) if any(shift != 0 for shift in found) else ()

    def _need_certainty(self, listener: Any, epoch: int) -> None:
        if self._unsure_since is None:
            self._unsure_since = epoch
        if self._checks and epoch != self._unsure_since:
            raise ValueError(
                f"{type(listener).__name__} held an epoch of its own when the loader began, and "
                "has not been given another since. The loader cannot tell whether it is to keep "
                "that number or to follow the loader's epochs. Call its set_epoch before each "
                "pass, or start it at 0 and leave it to the loader."
            )

    def end_pass(self) -> None:
        """The dataset will not be read again in this pass."""
        if self._is_reading:
            self._is_reading = False
            for listener, watch in self._watched:
                watch.end_pass(listener)

    def save(self) -> list[Any] | None:
        """What a resume needs in order to give each dataset the same epochs."""
        records = (watch.save(listener) for listener, watch in self._watched)
        saved = [r.encode() if r else a for r, a in zip(records, self._ahead, strict=True)]
        return saved if any(saved) else None

    def restore(self, saved: list[Any] | None, place: Place) -> None:
        if saved is None or len(saved) != len(self._watched):
            saved = [None] * len(self._watched)
        self._ahead = [entry if isinstance(entry, list) else None for entry in saved]
        self._unsure_since = None
        for (listener, watch), entry in zip(self._watched, saved, strict=True):
            if self._has_state:  # It has just been loaded.
                watch.resurvey(listener)
            if isinstance(entry, dict):
                watch.restore_program(listener, ProgramEpoch.decode(entry), place)
            elif entry or place.step:
                given, shift = entry or (None, 0)
                epoch = place.epoch + shift
                # A loop that names every pass has not let the loader count past its latest call.
                counted_on = given is not None and epoch - (not place.position) > given
                watch.restore_loader(listener, place, max(epoch, 0), given if counted_on else None)


class _NoEpochs(DatasetEpochs):
    """For a dataset with no `set_epoch`. Every `next` enters it, so it runs no Python code."""

    __enter__: Any = type(None)
    __exit__: Any = "".format  # It takes any arguments, and its result lets an error through.


def _nothing() -> None:
    pass
