"""Telling a dataset which epoch it is, without undoing what the loop has told it."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from functools import wraps
from operator import index
from types import FunctionType
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from seekloader.loading.options import Options
from seekloader.rng import Borrowed

Shifts = tuple[int, ...]
"""For each of a dataset's `epoch_listeners`, how far its epoch is ahead of the loader's."""


def epoch_listeners(dataset: Any) -> list[Any]:
    """The datasets to call `set_epoch` on: this one, or else those that it wraps."""
    if callable(getattr(dataset, "set_epoch", None)):
        return [dataset]
    if not isinstance(dataset, Dataset):
        return []
    inner = vars(dataset).get("datasets", [vars(dataset).get("dataset")])
    parts = inner.values() if isinstance(inner, dict) else inner
    if not isinstance(inner, list | tuple | dict):
        return []
    return [found for part in parts if part is not dataset for found in epoch_listeners(part)]


def tell_dataset(dataset: Any, epoch: int, shifts: Shifts = ()) -> None:
    token = _TELLING.set(True)
    try:
        for number, listener in enumerate(epoch_listeners(dataset)):
            listener.set_epoch(max(epoch + sum(shifts[number : number + 1]), 0))
    finally:
        _TELLING.reset(token)


def announce(options: Options, seed: int, epoch: int, shifts: Shifts) -> None:
    """Tell this process's copy of the dataset. Every copy gets the same random draws."""
    if epoch_listeners(options.dataset):
        with nullcontext() if options.rng is None else Borrowed():
            if options.rng is not None:
                options.seeder(seed, epoch, "set_epoch").seed(0)
            tell_dataset(options.dataset, epoch, shifts)


class _Call(NamedTuple):
    """The program's latest call of a dataset's `set_epoch`."""

    epoch: int
    stands: bool
    """Whether no loader has told the dataset another since."""
    name: object
    """Tells this call from others of the same number."""


class DatasetEpochs:
    """Once the loop has named a dataset's epoch, one loader counts on from that number."""

    def __init__(self, dataset: Any) -> None:
        self._listeners = epoch_listeners(dataset)
        self._shifts = [0] * len(self._listeners)
        self._followed: list[object] = []
        for listener in self._listeners:
            _listen(listener)
            call = _calls.get(id(listener))
            self._followed.append(None if call is None or call.stands else call.name)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_followed": [None] * len(self._followed)}

    def shifts(self, epoch: int) -> Shifts:
        """For a pass over the loader's `epoch`."""
        for number, listener in enumerate(self._listeners):
            call = _calls.get(id(listener))
            if call is not None and call.name is not self._followed[number]:
                self._shifts[number], self._followed[number] = call.epoch - epoch, call.name
        return tuple(self._shifts)

    def restored(self) -> None:
        """A script may start its dataset at epoch 0 before it knows that it is resuming."""
        for number, listener in enumerate(self._listeners):
            if (call := _calls.get(id(listener))) is not None and call.epoch == 0:
                self._followed[number] = call.name


_TELLING = ContextVar("seekloader_telling", default=False)
_calls: dict[int, _Call] = {}  # by the dataset's id, since it may not be hashable


def _listen(dataset: Any) -> None:
    """Wrap the method on the class. One on the object would end up in copies and states."""
    kind = type(dataset)
    method = getattr(kind, "set_epoch", None)
    if isinstance(method, FunctionType) and not hasattr(method, "_seekloader"):
        owner = next(each for each in kind.__mro__ if "set_epoch" in vars(each))
        if vars(owner)["set_epoch"] is method:  # and not a staticmethod
            owner.set_epoch = _heard(method)  # type: ignore[attr-defined]
    # The call may have come before any loader was there to hear it.
    epoch = getattr(dataset, "epoch", None)
    if id(dataset) not in _calls and type(epoch) is int and epoch > 0:
        _note(dataset, epoch)


def _heard(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def set_epoch(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        _note(self, next(iter((*args, *kwargs.values())), None))
        return result

    set_epoch._seekloader = True  # type: ignore[attr-defined]
    return set_epoch


def _note(dataset: Any, epoch: Any) -> None:
    with suppress(TypeError):  # It is no number, or the object cannot be followed.
        number, key = index(epoch), id(dataset)
        if (call := _calls.get(key)) is None:
            weakref.finalize(dataset, _calls.pop, key, None).atexit = False  # type: ignore[misc, unused-ignore]
        if not _TELLING.get():
            _calls[key] = _Call(number, True, object())
        elif call is None:
            _calls[key] = _Call(number, False, None)
        elif number != call.epoch:
            _calls[key] = call._replace(stands=False)
