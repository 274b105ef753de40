"""Finding and replacing the tensors of any batch, without changing the batch itself.

A leaf is a tensor, or an object whose class has a `to` method and so decides for itself what moves.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence
from dataclasses import is_dataclass
from itertools import islice
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_OPAQUE = (str, bytes, bytearray, np.ndarray, np.generic, type, ModuleType)
_SEQUENCES = (tuple, MutableSequence)
_LOOKED_AT = 16

Path = tuple[int, ...]
"""The ids of the objects around a value. A part that refers back to one of them is left alone."""


def map_leaves(value: Any, function: Callable[[Any], Any], path: Path = ()) -> Any:
    """`value`, with `function(leaf)` for each leaf. What holds no leaf stays the same object."""
    if isinstance(value, Tensor) or _has_to(value):
        return function(value)
    if not _is_container(value, path):
        return value
    inside = (*path, id(value))
    return map_parts(value, lambda part: map_leaves(part, function, inside))


def map_parts(value: Any, function: Callable[[Any], Any]) -> Any:
    """A container of the same class, with `function(part)` for each of its own parts."""
    changed = {
        key: new for key, part in _parts(value).items() if (new := function(part)) is not part
    }
    return _rebuilt(value, changed) if changed else value


def tensors_in(
    value: Any, enters: Callable[[type], object] | None = None, path: Path = ()
) -> Iterator[Tensor]:
    """Its tensors, but for those inside an object with a `to` whose class `enters` turns down."""
    if isinstance(value, Tensor):
        yield value
        return
    if _has_to(value):
        if id(value) in path or (enters is not None and not enters(type(value))):
            return
        enters = None  # Its `to` answers for all that is inside it.
    elif not _is_container(value, path):
        return
    for part in _parts(value).values():
        yield from tensors_in(part, enters, (*path, id(value)))


def shallow_copy(value: Any) -> Any:
    """A copy with lists and dicts of its own, where wrappers keep their items. Else `value`."""
    try:
        copied = copy.copy(value)
    except (TypeError, copy.Error, RecursionError):  # The last is from a forwarding `__getattr__`.
        return value
    for name, part in _attributes(copied).items():
        if type(part) in (dict, list):
            object.__setattr__(copied, name, part.copy())
    return copied


def _has_to(value: Any) -> bool:
    return callable(getattr(type(value), "to", None)) and not isinstance(value, _OPAQUE)


def _is_container(value: Any, path: Path) -> bool:
    """An object of any other class must be the batch, or hold a tensor itself or in plain lists.

    So a tokenizer, a file or a dataset that a batch refers to is not searched.
    """
    if isinstance(value, _OPAQUE) or id(value) in path:
        return False
    if not path or isinstance(value, (Mapping, *_SEQUENCES, SimpleNamespace)):
        return True
    if is_dataclass(value):
        return True
    return not isinstance(value, Dataset) and any(map(_has_tensor, _attributes(value).values()))


def _has_tensor(value: Any, depth: int = 3) -> bool:
    """Whether it is one, or has one among the first items of lists, tuples and dicts."""
    if depth and type(value) in (dict, list, tuple):
        items = islice(value.values() if type(value) is dict else value, _LOOKED_AT)
        return any(_has_tensor(item, depth - 1) for item in items)
    return isinstance(value, Tensor)


def _parts(value: Any) -> dict[Any, Any]:
    """By key, index or name, those that could hold a tensor."""
    if isinstance(value, Mapping):
        items: Any = value.items()
    else:
        items = enumerate(value) if isinstance(value, _SEQUENCES) else _attributes(value).items()
    return {key: part for key, part in items if type(part) not in _SCALARS}


def _attributes(value: Any) -> dict[str, Any]:
    """Those in its `__dict__` and in its slots."""
    state: Any = object.__getstate__(value)
    own, slots = state if isinstance(state, tuple) else (state, None)
    return {**(own or {}), **(slots or {})}


def _rebuilt(value: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        parts = [changed.get(index, part) for index, part in enumerate(value)]
        try:  # A subclass's constructor may take anything.
            rebuilt = tuple.__new__(type(value), parts)
        except TypeError:  # It is written in C, as torch's return types are.
            return type(value)(parts)
        moved = {id(value[index]): part for index, part in changed.items()}
        for name, part in _attributes(value).items():
            object.__setattr__(rebuilt, name, moved.get(id(part), part))
        return rebuilt
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        whole = {**value, **changed}
        try:
            return type(value)(whole)  # type: ignore[call-arg]
        except TypeError:  # Torch's collation and pinning give a dict for it too.
            return whole
    copied = shallow_copy(value)
    for key, part in changed.items():
        if isinstance(copied, MutableMapping | MutableSequence):
            copied[key] = part
            if key in _attributes(copied) and _attributes(value)[key] is value[key]:
                object.__setattr__(copied, key, part)  # a dict that is its own `__dict__`
        else:
            object.__setattr__(copied, key, part)  # It may be frozen.
    return copied
