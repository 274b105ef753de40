"""A cheap copy of a sampler or dataset, which can be reshuffled without touching the original."""

import copy
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import islice
from operator import is_not
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

_MOST_ENTRIES = 2**24  # of all tables together
_MOST_GROUPS, _MOST_GROUPED = 2**16, 2**21  # tables inside a table, and all their entries


class SharedTables:
    """Flat tables in modules, classes and closures, which even a deep copy of a sampler shares."""

    def __init__(self, parts: Iterable[Any] = ()) -> None:
        self.tables = [*filter(_is_flat_table, parts)]
        self._shuffled: list[tuple[Any, Any]] = []  # each with the copy's order

    def call(self, all_of_them: bool, code: Callable[..., Any], *args: Any) -> Any:
        """Run the copy's code over its own orders. Unless `all_of_them`, only where it has one."""
        if not (tables := self.tables if all_of_them else [table for table, _ in self._shuffled]):
            return code(*args)
        theirs = [(table, _copy_of(table)) for table in tables]
        try:
            _reorder(self._shuffled)
            return code(*args)
        finally:
            self._shuffled = _reorder(theirs)


def detached(
    owner: Any,
    copies: dict[int, Any],
    samplers: Collection[Any] = (),
    originals: dict[int, tuple[Any, Any]] | None = None,
) -> Any:
    """`owner` with attributes and tables of its own. The rows in those, and all else, are shared.

    So it is for the datasets and `samplers` that it holds. None of their code is run. `copies` is
    filled with what has been copied, by the originals' ids, as `copy.deepcopy` takes it, and
    `originals` with each copy and its original, by the copies' ids.
    """
    ids, room = set(map(id, samplers)), _MOST_ENTRIES
    pairs = {} if originals is None else originals

    def is_owner(value: Any) -> bool:
        return value is owner or issubclass(type(value), Dataset) or id(value) in ids

    def visit(value: Any) -> Any:
        nonlocal room
        if id(value) in copies:
            return copies[id(value)]
        if is_table(value) and len(value) <= room:
            room -= len(value)
            copies[id(value)] = table = _copy_of(value)
            pairs[id(table)] = table, value
            if _holds_tables(value, is_owner):
                for key in list(table) if isinstance(table, dict) else range(len(table)):
                    table[key] = visit(table[key])
        elif is_owner(value) and _is_only_attributes(type(value)):
            with suppress(TypeError):  # It builds on a type that is written in C.
                held = list(vars(value).items())
                copies[id(value)] = shell = object.__new__(type(value))
                pairs[id(shell)] = shell, value
                vars(shell).update((name, visit(each)) for name, each in held)
        return copies.get(id(value), value)

    return visit(owner)


def _reorder(orders: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Return what was replaced. A table that has changed its length is a cache or a log."""
    replaced = []
    for table, order in orders:
        if len(table) == len(order) and differs(table, order):
            replaced.append((table, _copy_of(table)))
            table[:] = order
    return replaced


def _copy_of(table: Any) -> Any:
    return table.clone() if type(table) is torch.Tensor else copy.copy(table)


def differs(table: Any, old: Any) -> bool:
    if isinstance(table, list):
        return any(map(is_not, table, old))
    return bool(((table != old) & (old == old)).any())  # NaN differs from itself.


def _is_flat_table(value: Any) -> bool:
    """Whether it is a list or a vector that is short enough to be copied in passing."""
    if type(value) is np.ndarray:
        flat = value.ndim == 1 and not value.dtype.hasobject
    elif type(value) is torch.Tensor:
        flat = value.ndim == 1 and value.layout == torch.strided and not value.requires_grad
    else:
        flat = type(value) is list
    return flat and len(value) <= _MOST_ENTRIES


def is_table(value: Any) -> bool:
    if issubclass(type(value), dict) and type(value).__module__ in ("builtins", "collections"):
        return len(value) <= _MOST_GROUPS
    return _is_flat_table(value)


def _holds_tables(table: Any, is_owner: Callable[[Any], bool]) -> bool:
    """As that of each class's rows does. One of whole samples, such as tokens, is too large."""
    if not isinstance(table, list | dict) or len(table) > _MOST_GROUPS:
        return False
    entries = table.values() if isinstance(table, dict) else table
    if not any(is_table(entry) or is_owner(entry) for entry in islice(entries, 8)):
        return False
    return sum(map(len, filter(is_table, entries))) <= _MOST_GROUPED


def _is_only_attributes(kind: type) -> bool:
    """A copy of one with a `__del__` could close the original's files."""
    slotted = any(vars(base).get("__slots__") for base in kind.__mro__)
    return not (slotted or hasattr(kind, "__del__"))
