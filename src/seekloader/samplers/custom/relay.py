"""Seeing the program give a sampler its epoch, which the loader would otherwise undo.

The sampler's class is left alone. The object gets a dictionary of attributes that holds a relay in
place of `set_epoch` and does not list it, so no state, copy or pickle of the sampler shows it.
"""

import inspect
import operator
import weakref
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from seekloader import hooks
from seekloader.objects.walk import attributes_of
from seekloader.samplers.scope import loader_is_calling

_NAME = "set_epoch"
_NUMBERS = frozenset((int, np.int64, np.int32))
_REACHED: ContextVar[list[Any] | None] = ContextVar("seekloader_reached", default=None)


class Request(NamedTuple):
    """One of the program's calls of `set_epoch`."""

    sampler: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    epoch: int | None
    """None if the call names no whole number."""
    reached: list[Any]
    """The samplers whose `set_epoch` has run, once the call is made."""


class Listener(Protocol):
    def on_set_epoch(self, request: Request, make: Callable[[], Any]) -> Any:
        """Take note of the call, and `make` it."""


class Assignments:
    """Sees other numbers in a sampler's attributes than its own code has left there."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        found = inspect.getattr_static(type(sampler), "epoch", None)
        self._is_readable = not isinstance(found, property) or found.fset is not None
        self._left: dict[str, int] | None = self.held()  # None while its code runs
        self._pending: dict[str, int] = {}

    def pending(self) -> dict[str, int]:
        """What the program has assigned since `clear`."""
        if (left := self._left) is None or (held := self.held()) == left:
            return self._pending
        return self._pending | {name: now for name, now in held.items() if left.get(name) != now}

    def clear(self) -> None:
        self._left, self._pending = self.held(), {}

    def expect(self, assigned: dict[str, int]) -> None:
        self._pending = assigned

    def run_own(self, code: Callable[..., Any], *args: Any) -> Any:
        """Run the sampler's own code. What that assigns is not the program's doing."""
        if self._left is None:
            return code(*args)
        self._pending = self.pending()
        try:
            self._left = None
            return code(*args)
        finally:
            self._left = self.held()

    def held(self) -> dict[str, int]:
        own = getattr(self._sampler, "__dict__", None)
        pairs = attributes_of(self._sampler) if own is None else [*dict.items(own)]
        if self._is_readable:
            pairs.append(("epoch", getattr(self._sampler, "epoch", None)))
        return {name: int(value) for name, value in pairs if type(value) in _NUMBERS}


class _Attributes(dict[str, Any]):
    """Hides the relay. Python finds an attribute here without asking any of these methods."""

    assignments: Assignments | None = None

    def copy(self) -> dict[str, Any]:
        shown = dict(dict.items(self))
        if isinstance(relay := shown.get(_NAME), _Relay):
            del shown[_NAME]
            shown |= {_NAME: relay.own} if relay.own else {}
        return shown

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def __contains__(self, name: object) -> bool:
        return name in self.copy() if name == _NAME else super().__contains__(name)

    def __getitem__(self, name: str) -> Any:
        return self.copy()[name] if name == _NAME else super().__getitem__(name)

    def __eq__(self, other: object) -> bool:
        return self.copy() == (other.copy() if isinstance(other, _Attributes) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        return self.copy().keys()

    def values(self) -> ValuesView[Any]:  # type: ignore[override]
        return self.copy().values()

    def items(self) -> ItemsView[str, Any]:  # type: ignore[override]
        return self.copy().items()


class _Relay:
    """Stands in for one sampler object's `set_epoch`."""

    def __init__(self, sampler: Any, own: Any) -> None:
        self._sampler, self.own, self.__wrapped__ = sampler, own, sampler.set_epoch
        self.listeners: weakref.WeakKeyDictionary[Listener, None] = weakref.WeakKeyDictionary()
        self.calls = 0
        self.latest: int | None = None
        """The epoch that it was last given, by anybody."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        epoch = _epoch_among(self.__wrapped__, args, kwargs)

        def make() -> Any:
            self.calls, self.latest = self.calls + 1, epoch
            method = partial(self.__wrapped__, *args, **kwargs)
            return assignments_of(self._sampler).run_own(method)

        if (reached := _REACHED.get()) is not None:
            reached.append(self._sampler)
        # The loader's own calls name no new epoch. Nor does a wrapper's, whatever it passes on.
        if loader_is_calling() or reached is not None:
            return make()
        if epoch is not None and hooks.notify("epoch_set", self._sampler, epoch):
            return None
        request = Request(self._sampler, args, kwargs, epoch, [self._sampler])
        call: Callable[[], Any] = partial(_relaying, request.reached, make)
        for listener in reversed(list(self.listeners)):
            call = partial(listener.on_set_epoch, request, call)
        return call()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._sampler, _NAME)


def has_set_epoch(sampler: Any) -> bool:
    return callable(getattr(sampler, _NAME, None))


def listen(sampler: Any, listener: Listener) -> None:
    """Pass the program's calls of `sampler.set_epoch` on to `listener`."""
    if has_set_epoch(sampler) and (attributes := _attributes_of(sampler)) is not None:
        if not isinstance(sampler.set_epoch, _Relay):
            attributes[_NAME] = _Relay(sampler, attributes.get(_NAME))
        dict.get(attributes, _NAME).listeners[listener] = None  # type: ignore[union-attr]


def assignments_of(sampler: Any, known: Assignments | None = None) -> Assignments:
    """All loaders around a sampler share them, so that none takes another for the program."""
    if (attributes := _attributes_of(sampler)) is None:
        return known or Assignments(sampler)
    attributes.assignments = attributes.assignments or known or Assignments(sampler)
    return attributes.assignments


def calls_to(chain: list[Any]) -> int:
    """How often these samplers have been given an epoch, by anybody."""
    relays = (getattr(sampler, _NAME, None) for sampler in chain)
    return sum(relay.calls for relay in relays if isinstance(relay, _Relay))


def epoch_of(sampler: Any) -> int | None:
    """The epoch that it stands at, where that shows."""
    relay = getattr(sampler, _NAME, None)
    values = getattr(sampler, "epoch", None), relay.latest if isinstance(relay, _Relay) else None
    return next((int(n) for n in values if n is not None and type(n) in _NUMBERS and n >= 0), None)


def _attributes_of(sampler: Any) -> _Attributes | None:
    """None if it has slots, or a dictionary of its own kind."""
    if type(own := getattr(sampler, "__dict__", None)) is dict:
        with suppress(AttributeError, TypeError):
            object.__setattr__(sampler, "__dict__", _Attributes(own))
    own = getattr(sampler, "__dict__", None)
    return own if isinstance(own, _Attributes) else None


def _epoch_among(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    """The argument called `epoch`, or else the first."""
    given = [*args, *kwargs.values()]
    if len(given) > 1:
        with suppress(TypeError, ValueError):
            named = inspect.signature(method).bind(*args, **kwargs).arguments
            first = named.get("epoch", next(iter(named.values())))
            given = given if isinstance(first, tuple | dict) else [first]
    with suppress(IndexError, TypeError):
        return number if (number := operator.index(given[0])) >= 0 else None
    return None


def _relaying(reached: list[Any], make: Callable[[], Any]) -> Any:
    token = _REACHED.set(reached)
    try:
        return make()
    finally:
        _REACHED.reset(token)
