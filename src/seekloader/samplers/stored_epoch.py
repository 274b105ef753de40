"""The epoch that a sampler or dataset holds in an attribute, where no call tells a loader of it."""

import dis
import inspect
from collections.abc import Callable
from functools import lru_cache
from numbers import Integral
from types import CodeType
from typing import Any


def stored_epoch(owner: Any) -> int | None:
    """Its `epoch`, or else the attribute that its `set_epoch` assigns the argument to."""
    values = (getattr(owner, name, None) for name in _names(owner))
    return next((value for value in values if type(value) is int and value >= 0), None)


class Assignments:
    """Sees another epoch in a sampler than its own code has left there."""

    def __init__(self, sampler: Any) -> None:
        self._sampler, self._names = sampler, epoch_attributes(sampler)
        self._left: list[Any] | None = self._held()  # None while its code runs
        self._assigned: Any = None

    def apart(self, code: Callable[..., Any], *args: Any) -> Any:
        """Run the sampler's own code."""
        if not self._names or self._left is None:
            return code(*args)
        self._assigned = self.take()
        try:
            self._left = None
            return code(*args)
        finally:
            self._left = self._held()

    def take(self) -> Any:
        """What the program has assigned since this was last asked, or None."""
        found, self._assigned = self._assigned, None
        if (left := self._left) is None:
            return found
        self._left = self._held()
        return next((now for now, old in zip(self._left, left, strict=True) if now != old), found)

    def _held(self) -> list[Any]:
        values = (getattr(self._sampler, name, None) for name in self._names)
        return [int(value) if isinstance(value, Integral) else None for value in values]


def epoch_attributes(owner: Any) -> list[str]:
    """The names under which `stored_epoch` looks, that it has, and that can be assigned."""
    held = {name: inspect.getattr_static(owner, name, property()) for name in _names(owner)}
    return [name for name, each in held.items() if not isinstance(each, property) or each.fset]


def _names(owner: Any) -> list[str]:
    methods = [inspect.unwrap(vars(kind).get("set_epoch", len)) for kind in type(owner).__mro__]
    return ["epoch", *(n for m in methods if inspect.isfunction(m) for n in _assigned(m.__code__))]


@lru_cache
def _assigned(code: CodeType) -> list[str]:
    """Each `name` in a `self.name = epoch`, which may go through `int`.

    Calling the method to find out could reshuffle the object, or print.
    """
    wanted = list(code.co_varnames[:2][::-1]) if code.co_argcount >= 2 else None
    used: list[Any] = []
    found = []
    for step in dis.get_instructions(code):
        kind, value = step.opname, step.argval
        if kind == "STORE_ATTR" and used == wanted:
            found.append(value)
        if kind.startswith(("STORE", "POP", "JUMP", "RESUME", "RAISE", "RETURN")):
            used = [value[1]] if kind == "STORE_FAST_LOAD_FAST" else []
        elif kind.startswith("LOAD") and value != "int":
            used += value if "FAST" in kind and isinstance(value, tuple) else [value]
        elif kind.startswith(("BINARY", "UNARY")):
            used.append(None)
    return found
