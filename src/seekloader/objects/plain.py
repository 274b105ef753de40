"""Other people's states as plain JSON values, and back, without pickle."""

import base64
import zlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from seekloader.errors import damaged

_TAG = "$"
_SCALARS = frozenset((bool, int, float, str))
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_DAMAGE = (KeyError, TypeError, ValueError, AttributeError, RuntimeError, zlib.error)


def has_state(value: Any) -> bool:
    """Whether `value` follows torchdata's protocol."""
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def to_plain(value: Any) -> Any:
    """A deep copy of `value` in JSON values. Raises TypeError for what has no such form."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {_TAG: ["array", value.dtype.str, shape, _pack(value.tobytes())]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        flat = _SCALARS.issuperset(map(type, value))  # A sampler's order, taken at every step.
        return list(value) if flat else [to_plain(item) for item in value]
    if isinstance(value, Mapping):
        if all(type(key) is str and key != _TAG for key in value):
            return {key: to_plain(item) for key, item in value.items()}
        return {_TAG: ["dict", [[to_plain(key), to_plain(item)] for key, item in value.items()]]}
    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        dtype = str(value.dtype).removeprefix("torch.")
        return {_TAG: ["tensor", dtype, list(value.shape), _pack(data)]}
    if isinstance(value, bytes):
        return {_TAG: ["bytes", _pack(value)]}
    if isinstance(value, deque):
        return {_TAG: ["deque", to_plain(list(value)), value.maxlen]}
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {_TAG: [name, to_plain(list(value))]}
    raise TypeError(
        f"A state_dict() returned a {type(value).__name__}, which a seekloader state cannot hold. "
        "Return numbers, strings, bytes, arrays, tensors, and lists, tuples, sets or dicts of "
        "those; for a random generator, return its state."
    )


def is_tagged(value: dict[str, Any]) -> bool:
    """Whether a dict from `to_plain` stands for something else, such as an array."""
    return _TAG in value


def from_plain(value: Any) -> Any:
    """Undo `to_plain`."""
    try:
        return _from_plain(value)
    except _DAMAGE as error:
        raise damaged("the sampler's or dataset's own state cannot be read") from error


def _from_plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_from_plain(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {key: _from_plain(item) for key, item in value.items()}
    match value[_TAG]:
        case ["array", dtype, shape, data]:
            array = np.frombuffer(_unpack(data), dtype=np.dtype(dtype)).copy()
            return array.reshape(())[()] if shape is None else array.reshape(shape)
        case ["tensor", dtype, shape, data]:
            raw = torch.tensor(np.frombuffer(_unpack(data), dtype=np.uint8))
            kind = getattr(torch, dtype)
            return (raw.view(kind) if len(raw) else raw.to(kind)).reshape(shape)
        case ["bytes", data]:
            return _unpack(data)
        case ["dict", pairs]:
            return dict(_from_plain(pairs))
        case ["deque", items, maxlen]:
            return deque(_from_plain(items), maxlen)
        case [name, items]:
            return _COLLECTIONS[name](_from_plain(items))
    raise ValueError("unknown tag")


def _pack(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def _unpack(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))
