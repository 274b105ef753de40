"""The epoch that a sampler or dataset was told before any loader was there to hear it."""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any


def stored_epoch(owner: Any) -> int | None:
    """Its `epoch`, or else the attribute that its `set_epoch` assigns the argument to."""
    values = (getattr(owner, name, None) for name in _names(owner))
    return next((value for value in values if type(value) is int and value >= 0), None)


def epoch_attributes(owner: Any) -> list[str]:
    """The names under which `stored_epoch` looks, that it has, and that can be assigned."""
    held = {name: inspect.getattr_static(owner, name, property()) for name in _names(owner)}
    return [name for name, each in held.items() if not isinstance(each, property) or each.fset]


def _names(owner: Any) -> list[str]:
    methods = [inspect.unwrap(vars(kind).get("set_epoch", len)) for kind in type(owner).__mro__]
    return ["epoch", *(n for m in methods if inspect.isfunction(m) for n in _assigned(m.__code__))]


def _assigned(code: CodeType) -> Iterator[str]:
    """Each `name` in a `self.name = epoch`, which may go through `int`.

    Calling the method to find out could reshuffle the object, or print.
    """
    wanted = list(code.co_varnames[:2][::-1]) if code.co_argcount >= 2 else None
    used: list[Any] = []
    for step in dis.get_instructions(code):
        kind, value = step.opname, step.argval
        if kind == "STORE_ATTR" and used == wanted:
            yield value
        if kind.startswith(("STORE", "POP", "JUMP", "RESUME", "RAISE", "RETURN")):
            used = [value[1]] if kind == "STORE_FAST_LOAD_FAST" else []
        elif kind.startswith("LOAD") and value != "int":
            used += value if "FAST" in kind and isinstance(value, tuple) else [value]
        elif kind.startswith(("BINARY", "UNARY")):
            used.append(None)
