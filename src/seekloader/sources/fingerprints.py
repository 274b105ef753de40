"""Fingerprints: a cheap way to tell that a stream gives what it gave before.

They are saved in states, so the fingerprint of a sample must never change.
"""

import struct
from array import array
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple
from zlib import adler32, crc32

import numpy as np
import torch
from torch import Tensor

from seekloader.packing.unmasked import MASKED, unmasked

_ITEMS, _ELEMENTS, _FIELDS, _DEPTH = 8, 256, 32, 5
_LOW, _WHOLE = 2**32 - 1, 2**32
_MOST_PARTS, _MOST_BYTES, _BLOCK = 4096, 2**16, 64
_LEAST_THIN_BYTES, _THIN_BYTES = 64, 4096
_pack_float = struct.Struct("<d").pack


class Fingerprint(NamedTuple):
    """Floats stand apart: noise, or other hardware, can change them in the very same rows."""

    rows: int = 0
    discrete: int = 0
    floats: int = 0

    def then(self, later: "Fingerprint") -> "Fingerprint":
        """The fingerprint of these rows followed by others."""
        (rows, discrete, floats), (more, next_discrete, next_floats) = self, later
        discrete = (discrete * 1000003 + next_discrete) & _LOW
        floats = (floats * 1000003 + next_floats) & _LOW | (floats | next_floats) & _WHOLE
        return tuple.__new__(Fingerprint, (rows + more, discrete, floats))

    @property
    def blind(self) -> bool:
        """Whether nothing in the rows could be read."""
        return not (self.discrete or self.floats)


def without_floats(prints: Iterable[Fingerprint]) -> list[tuple[int, int]]:
    """What is left to compare of rows that have noise."""
    return [(found.rows, found.discrete) for found in prints]


def fingerprint(rows: Sequence[Any], whole: bool = False) -> Fingerprint:
    """From the first, middle and last rows: the `whole` of each, or a bounded part."""
    return _fingerprint(rows, _Parts(whole))


def unmasked_fingerprint(rows: Sequence[Any], whole: bool) -> Fingerprint | None:
    """As in the releases whose packs ignored masks. None if no such pack is alive."""
    return _fingerprint(rows, _UnmaskedParts(whole)) if MASKED else None


def _fingerprint(rows: Sequence[Any], parts: "_Parts") -> Fingerprint:
    count = len(rows)
    parts.read(rows if count <= 3 else (rows[0], rows[count // 2], rows[-1]), _DEPTH)
    floats = crc32(b"".join(parts.floats)) | parts.widened
    return Fingerprint(count, crc32(b",".join(parts.discrete)), floats)


def long_fingerprint(rows: Sequence[Any]) -> Fingerprint:
    """As `fingerprint` of the whole rows, without holding copies of all that they have."""
    parts: Any = _Parts(whole=True)
    parts.discrete, parts.floats = _Checksum(b","), _Checksum(b"")
    parts.read(rows if len(rows) <= 3 else (rows[0], rows[len(rows) // 2], rows[-1]), _DEPTH)
    return Fingerprint(len(rows), parts.discrete.value, parts.floats.value | parts.widened)


def row_fingerprints(rows: Iterable[Any]) -> list[Fingerprint]:
    return [fingerprint([row], whole=True) for row in rows]


def thin_fingerprint(rows: Sequence[Any]) -> Fingerprint | None:
    """From the last row alone, if that is made of integers and short tensors. Else None.

    Such rows are so quick to make that `fingerprint` would take a sixth of a batch's time.
    """
    row, discrete, floats, largest = rows[-1], 0, 0, 0
    kind = type(row)
    # Sums do not depend on the order of keys, which may differ between processes.
    for value in row.values() if kind is dict else row if kind is tuple else (row,):
        if type(value) is int:
            discrete += value
        elif type(value) is not Tensor:
            return None
        else:
            try:
                if (size := value.nbytes) > _THIN_BYTES:
                    return None
                found = adler32(value.numpy())  # type: ignore[arg-type]  # It is a buffer.
            except (TypeError, ValueError, RuntimeError):  # It has no plain bytes in a row.
                return None
            if value.is_floating_point():
                floats += found
            else:
                discrete += found
            if size > largest:
                largest = size
    if largest < _LEAST_THIN_BYTES:  # One such row could be the same by chance.
        return None
    return tuple.__new__(Fingerprint, (len(rows), discrete & _LOW, floats & _LOW))


def bytes_in(row: Any) -> int:
    """Roughly how much memory a row takes."""
    parts = _Parts(whole=True)
    parts.read([row], _DEPTH)
    return parts.summed + sum(map(len, parts.discrete + parts.floats))


class _Checksum:
    """Takes the place of a list of bytes that would only be joined and summed."""

    def __init__(self, separator: bytes) -> None:
        self.value, self._count, self._separator = 0, 0, separator

    def __len__(self) -> int:
        return self._count

    def __iadd__(self, parts: Iterable[bytes]) -> "_Checksum":
        for part in parts:
            self.append(part)
        return self

    def append(self, part: bytes) -> None:
        self.value = crc32(part, crc32(self._separator, self.value) if self._count else 0)
        self._count += 1


class _Parts:
    __slots__ = ("discrete", "floats", "summed", "whole", "widened")

    def __init__(self, whole: bool) -> None:
        self.discrete: list[bytes] = []
        self.floats: list[bytes] = []
        self.whole, self.widened, self.summed = whole, 0, 0

    def read(self, values: Iterable[Any], depth: int) -> None:
        for value in values:
            if isinstance(value, int):  # The commonest values go first.
                self.discrete.append(b"%x" % value)
            elif type(value) is Tensor and depth:
                self._array(self._of_tensor(value))
            elif type(value) is dict and depth:
                self.read(self._fields(value), depth - 1)
            elif isinstance(value, float):
                self.floats.append(_pack_float(value))
            elif isinstance(value, str):
                self.discrete.append(self._some(value, _ELEMENTS).encode(errors="replace"))
            elif isinstance(value, bytes | bytearray):
                self.discrete.append(bytes(self._some(value, _ELEMENTS)))
            elif depth:
                self.read(self._inside(value), depth - 1)

    def _inside(self, value: Any) -> Any:
        """The values that it holds, less those that this has read already."""
        if isinstance(value, list | tuple):
            return self._items(value)
        if isinstance(value, dict):
            return self._fields(value)
        if (found := self._as_array(value)) is None:
            return self._fields(value if isinstance(value, Mapping) else _attributes(value))
        if found.dtype.hasobject:
            return self._items(found.ravel())
        self._array(found)
        return ()

    def _takes_all(self, count: int, most: int) -> bool:
        if count > most and self.whole:
            self.widened = _WHOLE
        return count <= most or self.whole

    def _some(self, values: Any, most: int) -> Any:
        return values if self._takes_all(len(values), most) else _spread(values, most)

    def _items(self, items: Any) -> Any:
        if len(items) <= _ITEMS or not self._takes_all(len(items), _ITEMS):
            return _spread(items, _ITEMS)
        for code, parts in (("q", self.discrete), ("d", self.floats)):
            if type(items[0]) in (int, float):
                with suppress(TypeError, OverflowError, ValueError):
                    parts.append(array(code, items).tobytes())
                    return ()
        # A row may refer to something as large as its whole dataset.
        room = _MOST_PARTS - len(self.discrete) - len(self.floats)
        return _spread(items, max(room, _ITEMS))

    def _fields(self, value: Mapping[Any, Any]) -> Iterable[Any]:
        # By name, since the order of keys that came from a set differs between processes.
        keys: Any = value
        if len(value) > _FIELDS:
            keys = islice(value, _MOST_PARTS if self._takes_all(len(value), _FIELDS) else _FIELDS)
        return map(value.__getitem__, sorted(keys, key=str))

    def _array(self, values: Any) -> None:
        parts = self.floats if values.dtype.kind in "fc" else self.discrete
        if values.size <= _ELEMENTS:
            pass
        elif not self._takes_all(values.size, _ELEMENTS):
            values = _spread(values.flat, _ELEMENTS)
        elif values.nbytes > _MOST_BYTES:
            # Sums see every byte too, in a fraction of a checksum's time.
            raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
            body = len(raw) - len(raw) % (8 * _BLOCK * _BLOCK)
            words = raw[:body].view("<u8").reshape(-1, _BLOCK * _BLOCK)
            parts += words.sum(0).tobytes(), words.sum(1).tobytes()
            values, self.summed = raw[body:], self.summed + body
        parts.append(values.tobytes())

    def _of_tensor(self, tensor: Tensor) -> Any:
        try:
            return tensor.numpy()
        except (TypeError, RuntimeError):
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
                return np.empty(0)
            few = self._some(tensor.detach().flatten(), _ELEMENTS).cpu()
            if few.is_quantized:
                return few.int_repr().numpy()
            return (few.float() if few.is_floating_point() else few).numpy(force=True)

    def _as_array(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._of_tensor(value)
        if hasattr(type(value), "__array_interface__") or hasattr(type(value), "__array__"):
            with suppress(TypeError, ValueError):
                return np.asarray(value)
        return None


class _UnmaskedParts(_Parts):
    __slots__ = ()

    def _of_tensor(self, tensor: Tensor) -> Any:
        return super()._of_tensor(tensor) if (labels := unmasked(tensor)) is None else labels


def _spread(values: Any, most: int) -> Any:
    # An odd step does not fall on the same column of every row of an image.
    return values if len(values) <= most else values[:: len(values) // most | 1]


def _attributes(value: Any) -> dict[str, Any]:
    names = getattr(value, "__dataclass_fields__", None) or getattr(value, "__dict__", ())
    return {name: getattr(value, name, None) for name in names if not name.startswith("_")}
