"""Read a column of numbers, one for each row or source, from whatever holds it."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from seekloader.errors import MAX_COUNT
from seekloader.orders.keys import Floats, Indices

Column = Iterable[Any]
"""A list, a NumPy array, a tensor, or a column of a Hugging Face, Arrow or pandas table."""


def read_weights(weights: Column) -> Floats:
    """A read-only copy. All are finite and not negative, and one at least is positive."""
    array = _read("weights", weights).astype(np.float64)
    array += 0.0  # -0.0 would change the digest
    _require("weights", array, (array >= 0) & (array < np.inf), "finite and not negative")
    if not array.any():
        raise ValueError(f"All {len(array)} weights are zero. At least one must be positive.")
    array.flags.writeable = False
    return array


def read_lengths(lengths: Column) -> Indices:
    """A read-only copy. All are whole and not negative, and one at least is positive."""
    array = _read("lengths", lengths)
    with np.errstate(invalid="ignore"):
        whole = array.astype(np.int64)
    sound = (whole == array) & (whole >= 0) & (whole <= MAX_COUNT)
    _require("lengths", array, sound, "whole numbers and not negative")
    if not whole.any():
        raise ValueError(f"All {len(whole)} lengths are zero. Pass each row's number of tokens.")
    whole.flags.writeable = False
    return whole


def _read(name: str, values: Any) -> NDArray[Any]:
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping | Set):
        raise TypeError(f"{name} must be a sequence of numbers, but got {reprlib.repr(values)}.")
    if isinstance(values, Iterator) or not hasattr(values, "__getitem__"):
        values = list(values)
    elif not isinstance(values, list) and not hasattr(values, "__array__"):
        try:
            values = values[:]  # A Hugging Face column is slow to read one entry at a time.
        except TypeError:
            values = list(values)
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = (values.double() if values.is_floating_point() else values).numpy()
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError):  # ragged, or tensors that NumPy cannot read
        array = None
    if array is None or array.dtype.kind not in "biuf":
        array = np.array([_number(name, index, value) for index, value in enumerate(values)])
    if array.ndim != 1:
        raise ValueError(
            f"{name} must be flat, with one number in each entry, but has shape {array.shape}."
        )
    if not array.size:
        raise ValueError(f"{name} is empty.")
    return array


def _number(name: str, index: int, value: Any) -> float:
    try:
        if isinstance(value, str | bytes | complex):
            raise TypeError
        return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise ValueError(
            f"{name}[{index}] is {reprlib.repr(value)}, but each entry must be one number."
        ) from None


def _require(name: str, array: NDArray[Any], sound: NDArray[np.bool_], rule: str) -> None:
    if not sound.all():
        index, others = int(sound.argmin()), int((~sound).sum()) - 1
        more = f" {others} more entries are wrong too." if others else ""
        raise ValueError(f"{name}[{index}] is {array[index]}, but {name} must be {rule}.{more}")
