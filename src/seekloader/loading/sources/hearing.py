"""Hearing the program give a dataset its epoch, by `set_epoch` or by assignment."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from operator import index
from types import FunctionType
from typing import Any, NamedTuple, ParamSpec, TypeVar

from torch.utils.data import get_worker_info

from seekloader.core.errors import MAX_COUNT
from seekloader.samplers.stored_epoch import epoch_attributes

P = ParamSpec("P")
T = TypeVar("T")


class Call(NamedTuple):
    """The program's latest call of a dataset's `set_epoch`."""

    epoch: int
    name: object
    """Tells this call from others of the same number."""
    told: int | None = None
    """What loaders have told the dataset since, once one has told it another epoch."""


class _Loader(threading.local):
    """What a loader is doing in this thread."""

    reads = tells = False


_LOADER = _Loader()
_calls: dict[int, Call] = {}  # by the dataset's id, since it may not be hashable
_assignable: dict[int, list[str]] = {}  # likewise: where a loader's dataset keeps its epoch


def latest_call(dataset: Any) -> Call | None:
    return _calls.get(id(dataset))


def _marking(activity: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    loader = _LOADER  # An iterator may be dropped at exit, when this module has lost its names.

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def marked(*args: P.args, **kwargs: P.kwargs) -> T:
            before = getattr(loader, activity)
            try:  # Ctrl-C could land in a `finally`.
                setattr(loader, activity, True)
                result = function(*args, **kwargs)
                setattr(loader, activity, before)
            except BaseException:
                setattr(loader, activity, before)
                raise
            return result

        return marked

    return decorate


runs_dataset = _marking("reads")
"""For a loader's ways into a dataset's code. What that assigns is not the program's word."""


@runs_dataset
@_marking("tells")
def tell(dataset: Any, epoch: int) -> None:
    """A loader's own call of `set_epoch`."""
    dataset.set_epoch(epoch)


def listen(dataset: Any) -> None:
    """Wrap the method on the class. One on the object would end up in copies and states."""
    kind = type(dataset)
    method = getattr(kind, "set_epoch", None)
    if isinstance(method, FunctionType) and not hasattr(method, "_seekloader"):
        owner = next(each for each in kind.__mro__ if "set_epoch" in vars(each))
        if vars(owner)["set_epoch"] is method:  # and not a staticmethod
            owner.set_epoch = _heard(method)  # type: ignore[attr-defined]
    if id(dataset) not in _assignable and (names := epoch_attributes(dataset)):
        with suppress(TypeError):  # The object cannot be followed.
            weakref.finalize(dataset, _assignable.pop, id(dataset), None).atexit = False  # type: ignore[misc, unused-ignore]
            _assignable[id(dataset)] = names
            if not hasattr(kind.__setattr__, "_seekloader"):
                kind.__setattr__ = _heard_assignment(kind)  # type: ignore[assignment, method-assign, unused-ignore]


def _heard_assignment(kind: type[Any]) -> Callable[..., None]:
    own = vars(kind).get("__setattr__")

    def __setattr__(self: Any, name: str, value: Any) -> None:
        own(self, name, value) if own else super(kind, self).__setattr__(name, value)
        if name in _assignable.get(id(self), ()) and not (_LOADER.reads or get_worker_info()):
            note(self, value)

    __setattr__._seekloader = True  # type: ignore[attr-defined]
    return __setattr__


def _heard(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def set_epoch(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        note(self, next(iter((*args, *kwargs.values())), None))
        return result

    set_epoch._seekloader = True  # type: ignore[attr-defined]
    return set_epoch


def note(dataset: Any, epoch: Any) -> None:
    number, key = -MAX_COUNT, id(dataset)  # There is no counting on from a fraction or a name.
    with suppress(TypeError):
        number = index(epoch)
    with suppress(TypeError):  # The object cannot be followed.
        if (call := _calls.get(key)) is None:
            weakref.finalize(dataset, _calls.pop, key, None).atexit = False  # type: ignore[misc, unused-ignore]
        if not _LOADER.tells:
            _calls[key] = Call(number, object())
        elif call is None:
            _calls[key] = Call(number, None, number)
        elif call.told is not None or number != call.epoch:
            _calls[key] = call._replace(told=number)
