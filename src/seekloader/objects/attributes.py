"""A bounded look at an object's attributes, to tell later which of them have been changed."""

import ctypes
import marshal
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.sharedctypes import Synchronized
from types import FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from seekloader.objects.copies import copy_table
from seekloader.objects.generators import frozen_state, get_state, is_generator, set_state
from seekloader.objects.walk import SAMPLED, SCALAR_TYPES, SHORT, Path, attributes_of, walk

EPOCH: Path = ("epoch",)
"""The one path that may go through a property or the class."""

_DEEPEST, _MOST_PATHS, _MOST_COPIED = 5, 2048, 2**24
_CLOSED = (type, ModuleType, FunctionType, DataLoader)
_NOTHING = object()


class Seen(NamedTuple):
    """What a path led to. It keeps no object alive, and two differ if there has been a write."""

    kind: Literal["plain", "cell", "other", "missing"]
    """A "cell" holds one number, and is written in place."""
    value: Any = None
    is_stamped: bool | None = None
    """None for anything but an `int`, which cannot be."""
    shows_writes: bool = False
    """Whether it would show if the same value were written there again."""
    entries: int = 0
    trace: Any = None
    """What else shows a write."""


Survey = dict[Path, Seen]
MISSING = Seen("missing")


class _Stamped(int):
    """Where Python shares all small integers."""


_stamps: dict[int, int] = {}


def stamped(number: int) -> int:
    """`number` as an object that no program has, so that to store an equal one over it shows.

    CPython shares its small integers, but for those that `marshal` reads in the long form.
    """
    if number not in _stamps:
        digits = [(number >> at) & 0x7FFF for at in range(0, number.bit_length(), 15)]
        data = b"l" + len(digits).to_bytes(4, "little") + np.array(digits, "<u2").tobytes()
        fresh = marshal.loads(data)
        _stamps[number] = _Stamped(number) if fresh is marshal.loads(data) else fresh
    return _stamps[number]


def survey(owner: Any) -> Survey:
    """What lies near the surface of an object, by the path to it."""
    found = {path: _seen(value) for path, _, value in _walk(owner)}
    return found | {EPOCH: see(owner, EPOCH)}


def changes(before: Survey, after: Survey) -> set[Path]:
    paths = before.keys() | after.keys()
    return {path for path in paths if before.get(path, MISSING) != after.get(path, MISSING)}


def is_sampled(found: Survey) -> bool:
    """Whether it has a long list of datasets, of which only the first few were looked at."""
    lists = (found.get(path[:-1], MISSING) for path in found if path[-1] == 0)
    return any(seen.entries > SHORT for seen in lists)


def tallies(owner: Any) -> dict[Path, int]:
    """Its whole numbers, and the lengths of its lists."""
    found = ((path, value) for path, _, value in _walk(owner) if type(value) in (int, list))
    return {path: value if type(value) is int else len(value) for path, value in found}


def moved(before: dict[Path, int], after: dict[Path, int]) -> set[Path]:
    return {path for path, count in before.items() if after.get(path, count) != count}


def see(owner: Any, path: Path) -> Seen:
    return _seen(_find(owner, path))


def owns_epoch(owner: Any) -> bool:
    """Whether `epoch` is a plain attribute of the object, and not its class's or a property."""
    is_property = isinstance(getattr(type(owner), "epoch", 0), property)
    return not is_property and any(name == "epoch" for name, _ in attributes_of(owner))


def assign(owner: Any, path: Path, value: Any) -> None:
    """Put a plain value at `path`, or into the cell there, if the object allows it."""
    with suppress(AttributeError, LookupError, TypeError):
        if _is_cell(cell := _find(owner, path)):
            _fill(cell, value)
        elif isinstance(holder := _find(owner, path[:-1]), dict | list):
            holder[path[-1]] = value  # type: ignore[index]
        else:
            setattr(holder, str(path[-1]), value)


def undoer(owner: Any, room: int = _MOST_COPIED) -> Callable[[set[Path]], None]:
    """What puts some paths back as they are now. It copies up to `room` entries of tables."""
    kept: dict[Path, tuple[Any, Any, Any]] = {(): (None, owner, None)}
    for path, holder, value in _walk(owner):
        size = _entries(value)
        kept[path] = holder, value, _contents(value) if size <= room else None
        room -= size * (size <= room)

    def undo(paths: set[Path]) -> None:
        for path in sorted(paths, key=len):
            with suppress(AttributeError, KeyError, TypeError, ValueError, RuntimeError):
                if path not in kept:
                    object.__delattr__(kept[path[:-1]][1], str(path[-1]))
                    continue
                holder, value, contents = kept[path]
                if contents is not None:
                    _fill(value, contents)
                if not isinstance(holder, dict | list | tuple):
                    object.__setattr__(holder, str(path[-1]), value)
                else:
                    holder[path[-1]] = value  # type: ignore[index]

    return undo


def _walk(owner: Any) -> Iterator[tuple[Path, Any, Any]]:
    def links(holder: Any) -> list[tuple[Any, Any]]:
        return attributes_of(holder) if holder is owner else _parts(holder)

    return walk(owner, links, _DEEPEST, _MOST_PATHS)


def _parts(holder: Any) -> list[tuple[Any, Any]]:
    kind = type(holder)
    if kind in (dict, list, tuple):
        if len(holder) > SHORT:
            is_of_datasets = kind is list and issubclass(type(holder[0]), Dataset)
            return list(enumerate(holder[:SAMPLED])) if is_of_datasets else []
        pairs = list(holder.items() if kind is dict else enumerate(holder))
        return [pair for pair in pairs if type(pair[0]) in (str, int)]
    closed = issubclass(kind, (*_CLOSED, dict, list, tuple)) or is_generator(holder)
    return [] if closed or _is_cell(holder) else attributes_of(holder)


def _find(owner: Any, path: Path) -> Any:
    try:
        if path == EPOCH:
            return owner.epoch
        for key in path:
            is_item = type(owner) in (dict, list, tuple)
            owner = owner[key] if is_item else dict(attributes_of(owner))[str(key)]
    except Exception:
        return _NOTHING
    return owner


def _seen(value: Any) -> Seen:
    kind = type(value)
    if kind is int or kind is _Stamped:
        is_stamped = value is _stamps.get(value)
        return Seen("plain", int(value), is_stamped, shows_writes=is_stamped)
    if kind is float:  # Arithmetic makes a new object.
        return Seen("plain", value, shows_writes=True, trace=id(value))
    if kind in SCALAR_TYPES:
        return Seen("plain", value)
    if issubclass(kind, np.integer | np.floating):
        return Seen("plain", value.item())
    if value is _NOTHING:
        return MISSING
    if _is_cell(value):
        writes = value._version if kind is torch.Tensor and not value.is_inference() else 0
        return Seen("cell", _contents(value), shows_writes=writes > 0, trace=(id(value), writes))
    size, sample = _entries(value), None
    if is_generator(value):
        sample = hash(frozen_state(value))
    elif size and kind is not dict:
        some = value[:: 1 + size // SHORT]
        sample = hash(tuple(map(id, some)) if kind is list else str(some.tolist()))
    return Seen("other", shows_writes=True, entries=size, trace=(id(value), sample))


def _is_cell(value: Any) -> bool:
    """Whether it holds one number, as that which a dataset shares with its workers does."""
    if _is_array(value):
        return bool(value.ndim <= 1 and (not value.ndim or len(value) == 1))
    return issubclass(type(value), Synchronized | ctypes._SimpleCData)


def _is_array(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return value.is_cpu and value.layout == torch.strided and not value.is_nested
    return type(value) is np.ndarray and value.dtype.kind in "biufU"


def _entries(value: Any) -> int:
    """Those of a table that could be shuffled in place."""
    is_table = type(value) in (list, dict) or (_is_array(value) and value.ndim == 1)
    return len(value) if is_table else 0


def _contents(value: Any) -> Any:
    if _is_cell(value):
        return value.item() if _is_array(value) else value.value
    if is_generator(value):
        return get_state(value)
    if type(value) in (list, dict) or _entries(value):
        return copy_table(value)
    return None


def _fill(value: Any, contents: Any) -> None:
    if is_generator(value):
        set_state(value, contents)
    elif type(value) is dict:
        value.clear()
        value.update(contents)
    elif type(value) is list:
        value[:] = contents
    elif _is_array(value):
        value[...] = contents
    else:
        value.value = contents
