"""Copying and comparing the user's values: batches and states, with tensors and arrays inside."""

import copy
from typing import Any

import numpy as np
import torch

from seekloader.objects.walk import SCALAR_TYPES

_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_DEPTH = 32


def copy_of(value: Any, shared: Any = None) -> Any:
    """A deep copy that leaves `shared` as it is. What cannot be copied is not."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is dict:
        return {key: copy_of(item, shared) for key, item in value.items()}
    if kind in (list, tuple):
        if SCALAR_TYPES.issuperset(map(type, value)):  # such as a row of tokens
            return kind(value)
        return kind([copy_of(item, shared) for item in value])
    if kind is torch.Tensor and not vars(value):
        return value.clone()  # deepcopy would copy all of the table that a row is a view of.
    try:
        return copy.deepcopy(value, {id(shared): shared})
    except Exception:
        return value


def same(one: Any, other: Any, depth: int = _DEPTH) -> bool:
    """Whether two values hold the same. False where that cannot be told."""
    if one is other:
        return True
    if type(one) is not type(other) or not depth:
        return False
    try:
        if type(one) in _ATOMS or isinstance(one, set | frozenset):
            return bool(one == other or (one != one and other != other))
        if isinstance(one, torch.Tensor):
            return one.dtype == other.dtype and torch.equal(one, other)
        if isinstance(one, np.ndarray) and not one.dtype.hasobject:
            return one.dtype == other.dtype and np.array_equal(one, other)
        pairs = zip(_parts(one), _parts(other), strict=True)
        return all(same(a, b, depth - 1) for a, b in pairs)
    except Exception:
        return False


def _parts(value: Any) -> Any:
    if type(value) in (list, tuple):
        return value
    if type(value) is dict:
        return [*value, *value.values()]
    _, arguments, *rest = value.__reduce_ex__(4)  # what `copy` goes by
    return [arguments, *rest[:1], *(list(items or ()) for items in rest[1:3])]
