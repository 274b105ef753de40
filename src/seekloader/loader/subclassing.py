"""Subclasses that were written for torch's loader, which has fewer members than ours."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Generic, TypeVar

from torch.utils import data

T = TypeVar("T")


class member(Generic[T]):
    """A read-only property, except that a subclass may keep a value of its own under the name."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner, self._name, self._key = owner, name, f"_subclass_{name}"

    def __get__(self, loader: Any, owner: type | None = None) -> T:
        if loader is None:
            return self  # type: ignore[return-value]
        found: T = vars(loader)[self._key] if self._key in vars(loader) else self._read(loader)
        return found

    def __set__(self, loader: Any, value: Any) -> None:
        if type(loader) is self._owner:
            raise AttributeError(
                f"loader.{self._name} cannot be assigned. Move a loader with set_epoch(), seek() "
                "or load_state_dict(), and give its seed when you build it."
            )
        vars(loader)[self._key] = value


def refuse_hidden_iteration(kind: type, ours: type) -> None:
    """A base class that comes after ours is never asked for its iterator."""
    for base in kind.__mro__[kind.__mro__.index(ours) + 1 :]:
        overrides = {"__iter__", "_get_iterator"} & vars(base).keys()
        if overrides and issubclass(base, data.DataLoader) and base is not data.DataLoader:
            raise TypeError(
                f"{base.__name__}.{min(overrides)}() is never called, because seekloader's "
                f"DataLoader comes before it among the bases of {kind.__name__}. Name it first."
            )


def checked_once_begun(batches: Iterator[Any], check: Callable[[], None]) -> Iterator[Any]:
    """A generator shows what it builds on only when it is asked for its first batch."""
    first = list(islice(batches, 1))
    check()
    yield from first
    del first
    yield from batches


def bypassed(kind: type) -> TypeError:
    return TypeError(
        f"{kind.__name__}._get_iterator() does not call super()._get_iterator(), so its batches "
        "are neither split over the ranks nor counted in the state. Build on what super() returns."
    )
