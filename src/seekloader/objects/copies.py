"""Copies of samplers and datasets, made so that a look at the data leaves the run as it is.

Every such copy is made here, by `copy_for_look`. A deep copy of everything would copy the rows, so
the caller names stand-ins for the large parts: `as_is`, `shallow`, `with_own_tables` or `replaced`.
They are joined with `|`, and the later one wins.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from operator import is_not
from types import GeneratorType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from seekloader.objects.generators import global_generators, is_owned_generator
from seekloader.objects.walk import SCALAR_TYPES, search

T = TypeVar("T")
StandIns = dict[int, Any]
"""What a copy gets in place of deep copies of some parts, by the ids of those parts."""
Attribute = tuple[int, str]
"""One of the samplers and datasets in a `Snapshot`, by its number, and a name."""

_MOST_ENTRIES = 2**24  # of all tables together
_MOST_GROUPS, _MOST_GROUPED = 2**16, 2**21  # tables inside a table, and all their entries
_MISSING: Any = object()


def copy_for_look(value: T, stand_ins: StandIns) -> T:
    """A deep copy, but for `stand_ins` and the global generators. It raises as `deepcopy` does."""
    return copy.deepcopy(value, global_generators() | stand_ins)


def as_is(*parts: Any) -> StandIns:
    """The copy shares these with the original."""
    return {id(part): part for part in parts}


def shallow(part: Any) -> StandIns:
    """The copy may assign this one's attributes, but shares what they hold."""
    return {id(part): copy.copy(part)}


def with_own_tables(dataset: Any) -> StandIns:
    """The copy may also reshuffle this one's lists and vectors. It shares the rows in them."""
    return {id(dataset): _detached(dataset, {})}


def replaced(part: Any, by: Any) -> StandIns:
    return {id(part): by}


def is_only_referred_to(part: Any) -> bool:
    """Whether `part` is none of a sampler's own, so that it is not searched or copied deeply."""
    return issubclass(type(part), (Dataset, DataLoader, torch.nn.Module))


class SamplerCopy(NamedTuple):
    sampler: Any
    shared_tables: "SharedTables"
    generators: list[Any]
    """The original's. The copy shares those in modules, classes and closures."""


def copy_sampler(chain: list[Any], only_reads: bool) -> SamplerCopy:
    """A copy of the outermost sampler of `chain`.

    Unless it `only_reads` its datasets, the copy gets their tables too, which it may shuffle.
    """
    top, stand_ins = chain[0], global_generators()
    parts = [part for _, part in search(top, is_only_referred_to)[1:]]
    spaces = (getattr(sampler, "__dict__", {}) for sampler in chain)
    named = [own[name] for own in spaces for name in ("dataset", "data_source") if name in own]
    for part in (*named, *filter(is_only_referred_to, parts)):
        is_shared = only_reads or isinstance(part, DataLoader | torch.nn.Module)
        stand_ins[id(part)] = part if is_shared else _detached(part, stand_ins)
    for part in parts:
        if type(part) is np.memmap:
            stand_ins |= as_is(part)
        elif type(part) is GeneratorType and isinstance(top, Iterator):
            stand_ins |= replaced(part, iter(()))  # Its running pass. `__iter__` begins another.
    copied = copy.deepcopy(top, stand_ins)  # It adds all that it has copied to `stand_ins`.
    shared = SharedTables(part for part in parts if id(part) not in stand_ins)
    return SamplerCopy(copied, shared, [*filter(is_owned_generator, parts)])


class SharedTables:
    """Flat tables in modules, classes and closures, which even a deep copy of a sampler shares."""

    def __init__(self, parts: Iterable[Any] = ()) -> None:
        self.tables = [*filter(_is_flat_table, parts)]
        self._shuffled: list[tuple[Any, Any]] = []  # each with the copy's order

    def call(self, all_of_them: bool, code: Callable[..., Any], *args: Any) -> Any:
        """Run the copy's code over its own orders. Unless `all_of_them`, only where it has one."""
        if not (tables := self.tables if all_of_them else [table for table, _ in self._shuffled]):
            return code(*args)
        theirs = [(table, copy_table(table)) for table in tables]
        try:
            _reorder(self._shuffled)
            return code(*args)
        finally:
            self._shuffled = _reorder(theirs)


class Snapshot:
    """What samplers and their datasets held at some moment, to be compared and put back.

    Tables are put back in place, since others may hold them too.
    """

    def __init__(self, chain: list[Any]) -> None:
        self._originals: dict[int, tuple[Any, Any]] = {}  # by their copies' ids, with those
        self.top = _detached(chain[0], {}, chain, self._originals)
        """A copy of the sampler as it was."""
        self._owners = [pair for pair in self._originals.values() if not _is_table(pair[0])]

    def changed(self) -> set[Attribute]:
        return {
            (number, name)
            for number, (kept, live) in enumerate(self._owners)
            for name in {*vars(kept), *vars(live)}
            if self._has_changed(vars(kept).get(name, _MISSING), vars(live).get(name, _MISSING))
        }

    def has_changed_dataset(self) -> bool:
        owners = (self._owners[number][1] for number, _ in self.changed())
        return any(isinstance(owner, Dataset) for owner in owners)

    def put_back(self, attributes: Collection[Attribute]) -> None:
        for number, name in attributes:
            kept, live = self._owners[number]
            if name in vars(kept):
                vars(live)[name] = self._restored(vars(kept)[name])
            else:
                vars(live).pop(name, None)

    def take_from(self, older: "Snapshot", attributes: Collection[Attribute]) -> None:
        """Hold these attributes as `older` does."""
        self._originals |= older._originals
        copies = {id(live): kept for kept, live in self._owners}
        for number, name in attributes:
            kept, live = older._owners[number]
            own = vars(copies[id(live)]) if id(live) in copies else {}
            own.pop(name, None)
            own |= {name: vars(kept)[name]} if name in vars(kept) else {}

    def agrees(self, other: "Snapshot", attribute: Attribute) -> bool:
        """Whether the sampler and the copy that `other` was taken of hold the same there now."""
        number, name = attribute
        return _equal(*(vars(one._owners[number][1]).get(name) for one in (self, other)))

    def _has_changed(self, kept: Any, now: Any) -> bool:
        if (pair := self._originals.get(id(kept))) is None:
            is_equal = type(now) is type(kept) in SCALAR_TYPES and now == kept
            return not (now is kept or is_equal)
        if now is not pair[1] or not _is_table(kept):
            return now is not pair[1]
        if isinstance(kept, dict):
            return [*kept] != [*now] or any(map(self._has_changed, kept.values(), now.values()))
        if len(kept) != len(now):
            return True
        if isinstance(kept, list):
            return any(map(is_not, kept, now)) and any(map(self._has_changed, kept, now))
        return _differs(now, kept)

    def _restored(self, kept: Any) -> Any:
        table = self._originals.get(id(kept), (kept, kept))[1]
        if table is kept or not _is_table(kept):
            return table
        if isinstance(kept, dict):
            table.clear()
            table.update({key: self._restored(value) for key, value in kept.items()})
        elif isinstance(kept, list):
            table[:] = map(self._restored, kept)
        elif len(table) == len(kept) and _differs(table, kept):
            table[:] = kept
        return table


def _detached(
    owner: Any,
    copies: StandIns,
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
        if _is_table(value) and len(value) <= room:
            room -= len(value)
            copies[id(value)] = table = copy_table(value)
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
        if len(table) == len(order) and _differs(table, order):
            replaced.append((table, copy_table(table)))
            table[:] = order
    return replaced


def copy_table(table: Any) -> Any:
    return table.clone() if type(table) is torch.Tensor else copy.copy(table)


def _differs(table: Any, old: Any) -> bool:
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


def _is_table(value: Any) -> bool:
    if issubclass(type(value), dict) and type(value).__module__ in ("builtins", "collections"):
        return len(value) <= _MOST_GROUPS
    return _is_flat_table(value)


def _holds_tables(table: Any, is_owner: Callable[[Any], bool]) -> bool:
    """As that of each class's rows does. One of whole samples, such as tokens, is too large."""
    if not isinstance(table, list | dict) or len(table) > _MOST_GROUPS:
        return False
    entries = table.values() if isinstance(table, dict) else table
    if not any(_is_table(entry) or is_owner(entry) for entry in islice(entries, 8)):
        return False
    return sum(map(len, filter(_is_table, entries))) <= _MOST_GROUPED


def _is_only_attributes(kind: type) -> bool:
    """A copy of one with a `__del__` could close the original's files."""
    slotted = any(vars(base).get("__slots__") for base in kind.__mro__)
    return not (slotted or hasattr(kind, "__del__"))


def _equal(one: Any, other: Any) -> bool:
    """By value. Other objects than tables and plain values count by their types."""
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return len(one) == len(other) and _equal([*one.items()], [*other.items()])
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_equal, one, other))
    if isinstance(one, np.ndarray | torch.Tensor):
        return one.shape == other.shape and not _differs(one, other)
    return not isinstance(one, (*SCALAR_TYPES, np.generic)) or bool(one == other)
