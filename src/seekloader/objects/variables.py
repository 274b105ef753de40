"""What the program's own functions keep from call to call, so that a trial call can be undone."""

import sys
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import islice
from types import CellType, FunctionType, MethodType
from typing import Any

from seekloader.objects.walk import SHORT, is_programs, objects_in

_CONTAINERS = (dict, list, set, deque)
_DEEPEST, _LONGEST = 10, 2**20


class Variables:
    """Their closures, globals and attributes as they are now. Libraries' objects are left out."""

    def __init__(self, functions: Any) -> None:
        self._cells: list[tuple[CellType, Any]] = []
        self._containers: list[tuple[Any, Any]] = []
        for part in objects_in(functions, lambda holder: enumerate(_held_by(holder)), _DEEPEST):
            if type(part) is CellType:
                self._cells += ((part, value) for value in _held_by(part))
            elif _is_container(part) and len(part) <= _LONGEST:
                self._containers.append((part, copy(part)))

    def restore(self) -> None:
        for cell, value in self._cells:
            cell.cell_contents = value
        for container, then in self._containers:
            if isinstance(container, dict):  # It may be a module's, and must never be empty.
                for key in container.keys() - then.keys():
                    del container[key]
                for key, value in then.items():
                    container[key] = value
            elif [*map(id, container)] != [*map(id, then)]:
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(then)


def _is_container(part: Any) -> bool:
    return issubclass(type(part), _CONTAINERS) and type(part).__module__ in (
        "builtins",
        "collections",
    )


def _held_by(holder: Any) -> Iterable[Any]:
    kind = type(holder)
    if kind is FunctionType:
        if not is_programs(holder.__globals__):
            return ()
        return holder.__defaults__, holder.__globals__, *(holder.__closure__ or ())
    if kind is MethodType:
        return holder.__self__, holder.__func__
    if kind is partial:
        return holder.func, holder.args, holder.keywords
    if kind is CellType:
        with suppress(ValueError):  # It has not been assigned yet.
            return (holder.cell_contents,)
    if kind is dict:
        named = islice(holder.items(), None if "__builtins__" in holder else SHORT)
        return [value for name, value in named if not str(name).startswith("__")]
    if kind in (list, tuple):
        return list(holder[:SHORT])
    is_own = (module := sys.modules.get(kind.__module__)) and is_programs(vars(module))
    if not is_own or isinstance(holder, type):
        return ()
    return getattr(holder, "__dict__", None), *vars(kind).values()
