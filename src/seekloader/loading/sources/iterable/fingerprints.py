"""Fingerprints: a cheap way to tell that a stream gives what it gave before.

They are saved in states, so the fingerprint of a sample must never change.
"""

import random
import struct
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import torch
from torch.utils.data import Dataset

_ITEMS, _ELEMENTS, _FIELDS, _DEPTH = 8, 256, 32, 5
_pack_float = struct.Struct("<d").pack


class Fingerprint(NamedTuple):
    """Floats stand apart: noise, or other hardware, can change them in the very same rows."""

    rows: int = 0
    discrete: int = 0
    floats: int = 0

    def then(self, later: "Fingerprint") -> "Fingerprint":
        """The fingerprint of these rows followed by others."""
        return Fingerprint(
            self.rows + later.rows,
            (self.discrete * 1000003 + later.discrete) & 0xFFFFFFFF,
            (self.floats * 1000003 + later.floats) & 0xFFFFFFFF,
        )

    @property
    def blind(self) -> bool:
        """Whether nothing in the rows could be read."""
        return not (self.discrete or self.floats)


def fingerprint(rows: Sequence[Any]) -> Fingerprint:
    """From the first, middle and last rows, and a bounded part of each."""
    discrete: list[bytes] = []
    floats: list[bytes] = []
    for row in rows if len(rows) <= 3 else (rows[0], rows[len(rows) // 2], rows[-1]):
        _read(row, discrete, floats, _DEPTH)
    return Fingerprint(len(rows), crc32(b",".join(discrete)), crc32(b"".join(floats)))


def _read(value: Any, discrete: list[bytes], floats: list[bytes], depth: int) -> None:
    parts: Any
    if type(value) is dict and depth:  # The commonest row goes first.
        for part in _fields(value):
            _read(part, discrete, floats, depth - 1)
    elif isinstance(value, int):
        discrete.append(b"%x" % value)
    elif type(value) is torch.Tensor and depth:
        _read_array(_of_tensor(value), discrete, floats)
    elif isinstance(value, float):
        floats.append(_pack_float(value))
    elif isinstance(value, str):
        discrete.append(_spread(value, _ELEMENTS).encode(errors="replace"))
    elif isinstance(value, bytes | bytearray):
        discrete.append(bytes(_spread(value, _ELEMENTS)))
    elif depth:
        if isinstance(value, list | tuple):
            parts = _spread(value, _ITEMS)
        elif isinstance(value, dict):
            parts = _fields(value)
        elif (array := _as_array(value)) is None:
            parts = _fields(value if isinstance(value, Mapping) else _attributes(value))
        elif array.dtype.hasobject:
            parts = _spread(array.flat, _ITEMS)
        else:
            _read_array(array, discrete, floats)
            return
        for part in parts:
            _read(part, discrete, floats, depth - 1)


def _read_array(array: Any, discrete: list[bytes], floats: list[bytes]) -> None:
    sample = array if array.size <= _ELEMENTS else _spread(array.flat, _ELEMENTS)
    (floats if array.dtype.kind in "fc" else discrete).append(sample.tobytes())


def _spread(values: Any, most: int) -> Any:
    # An odd step does not fall on the same column of every row of an image.
    return values if len(values) <= most else values[:: len(values) // most | 1]


def _fields(value: Mapping[Any, Any]) -> list[Any]:
    # By name, since the order of keys that came from a set differs from one process to the next.
    return [value[key] for key in sorted(islice(value, _FIELDS), key=str)]


def _attributes(value: Any) -> dict[str, Any]:
    names = getattr(value, "__dataclass_fields__", None) or getattr(value, "__dict__", ())
    return {name: getattr(value, name, None) for name in names if not name.startswith("_")}


def _of_tensor(tensor: torch.Tensor) -> Any:
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            return np.empty(0)
        few = _spread(tensor.detach().flatten(), _ELEMENTS).cpu()
        if few.is_quantized:
            return few.int_repr().numpy()
        return (few.float() if few.is_floating_point() else few).numpy(force=True)


def _as_array(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _of_tensor(value)
    if hasattr(type(value), "__array_interface__") or hasattr(type(value), "__array__"):
        try:
            return np.asarray(value)
        except (TypeError, ValueError):
            pass
    return None


def memory_of(dataset: Any, depth: int = 3) -> list[Any]:
    """What a dataset's attributes hold now, to tell whether a pass changes them. Never saved."""
    found: list[Any] = []
    for value in list(getattr(dataset, "__dict__", {}).values()):
        if isinstance(value, list | tuple) and value and isinstance(value[0], Dataset):
            found += [memory_of(part, depth - 1) for part in value[:_FIELDS] if depth]
        elif isinstance(value, Dataset):
            found.append(depth and memory_of(value, depth - 1))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            found.append(value.getstate())
        elif isinstance(value, np.random.Generator):
            found.append(repr(value.bit_generator.state))
        elif isinstance(value, np.random.RandomState | torch.Generator):
            found.append(fingerprint([value.get_state()]))
        elif isinstance(value, int | float | list | dict | np.ndarray | torch.Tensor):
            found.append(fingerprint([value]))
    return found
