"""The tables that a dataset holds, and a bounded look at their entries.

Only values that lie in the dataset's attributes are looked at. No method or property of it is
called but `fingerprint`, so no row is read, no generator is drawn from and no handle is opened.
"""

import math
import os
import re
import struct
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from inspect import getattr_static
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from seekloader.objects.recognise import is_a

Column = list[Any]
"""For each of some rows, a hashable value with a stable repr, or None if it has none."""

_MOST_PARTS = 64  # attributes of one object
_MOST_FIELDS = 8  # columns of one table
_MOST_NUMBERS = 512  # of one entry of an array
_LISTED = 48  # numbers from a list's start, which padding leaves alone, and as many from its rest
_MOST_TEXT = 256  # characters at each end of an entry
_MOST_COSTLY = 256  # rows of an Arrow table, which may lie on disk, or of a list of arrays
_DEPTH = 3
_PAGES, _FROM_EACH = 32, 16  # places in a memory-mapped array, and numbers read at each
_FILE_NAME = re.compile(r"[^./]\.[A-Za-z]\w{0,9}$|^(\.{0,2}|\w+:/)/\w")
_OF_THE_RUN = re.compile("cache|memo(?!r)|seed|loss|score|weight|prior|noise|seen|visit", re.I)


def table_length(value: Any) -> int | None:
    """The number of entries, if `value` is a table that can be looked at without side effects."""
    if isinstance(value, np.ndarray):
        return len(value) if value.ndim and not isinstance(value, np.memmap) else None
    if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested:
        return len(value) if value.ndim and value.is_cpu and not value.is_quantized else None
    listed = type(value) in (list, tuple, range, deque)
    return len(value) if listed or _is_frame(value) or _is_arrow(value) else None


def possible_holders(value: Any, all_of_them: bool = False) -> list[Any]:
    """What may hold tables, inside a dataset or a small collection.

    Unless `all_of_them`, not what is named for a cache, seeds or statistics, which a run fills.
    """
    if type(value) in (list, tuple):
        return list(value) if len(value) <= _MOST_FIELDS else []
    if isinstance(value, dict):
        named = all(isinstance(key, str) for key in islice(value, _MOST_PARTS))
        parts = value if named and len(value) <= _MOST_PARTS else {}
    elif hasattr(type(value), "__getitem__") and not isinstance(value, torch.Tensor):
        parts = _attributes(value)
    else:
        return []
    pairs = islice(parts.items(), _MOST_PARTS)
    return [part for name, part in pairs if all_of_them or not _OF_THE_RUN.search(name)]


def own_name(dataset: Any) -> str | None:
    """The string by which a dataset names its rows. A wrapper's `__getattr__` is not asked."""
    if getattr_static(dataset, "fingerprint", None) is None:
        return None
    name = getattr(dataset, "fingerprint", None)
    return name if isinstance(name, str) else None


def file_name(value: Any) -> str | None:
    if isinstance(value, os.PathLike):
        return str(os.fspath(value))
    return value if type(value) is str and len(value) < 4096 and _FILE_NAME.search(value) else None


def mapped_contents(value: Any) -> Any:
    """A few pages of a memory-mapped array. None if it is none, or a cache that is not full."""
    if not isinstance(value, np.memmap) or not value.size or value.dtype.hasobject:
        return None
    if getattr(getattr(value, "_mmap", None), "closed", True):  # To read it would crash.
        return None
    starts = sorted({n * (value.size - 1) // _PAGES for n in range(_PAGES)})
    pieces = [np.asarray(value.flat[start : start + _FROM_EACH]).tobytes() for start in starts]
    if value.mode != "r" and sum(not any(piece) for piece in pieces) > len(pieces) // 10:
        return None
    return value.shape, zlib.crc32(b"".join(pieces))


def columns_of(table: Any, rows: Sequence[int]) -> Iterator[Column]:
    """The entries at `rows`, one field after the other."""
    if isinstance(table, np.ndarray) and table.dtype.names:
        for name in table.dtype.names[:_MOST_FIELDS]:
            yield from columns_of(table[name], rows)
    elif isinstance(table, np.ndarray) and table.dtype.kind in "OUST":
        yield from _fields(table[list(rows)].tolist())
    elif isinstance(table, np.ndarray | torch.Tensor):
        picked = _as_numpy(_thinned(table, skip=1)[list(rows)]).reshape(len(rows), -1)
        yield picked[:, 0].tolist() if picked.shape[1] == 1 else [*map(_checksum, picked)]
    elif _is_frame(table):
        picked = table.iloc[list(rows)]
        series = [picked] if picked.ndim == 1 else (column for _, column in picked.items())
        for column in islice(series, _MOST_FIELDS):
            yield from _fields(column.tolist())
    elif _is_arrow(table):
        yield from _arrow_columns(table, _fewer(rows))
    else:
        yield from _fields([table[row] for row in rows])


def _fewer(entries: Sequence[Any]) -> list[Any]:
    return list(entries[:: -(-len(entries) // _MOST_COSTLY)])


def _is_frame(value: Any) -> bool:
    return is_a(value, "DataFrame", "Series", of=("pandas",))


def _is_arrow(value: Any) -> bool:
    in_arrow = is_a(value, "Table", "Array", "ChunkedArray", of=("pyarrow",))
    return in_arrow or is_a(value, "Dataset", of=("datasets",))


def _arrow_columns(table: Any, rows: Sequence[int]) -> Iterator[Column]:
    if is_a(table, "Dataset"):
        # `shuffle`, `select` and `filter` leave the data as it is, and add a table of indices.
        if (indices := getattr(table, "_indices", None)) is not None:
            rows = [indices.column(0)[row].as_py() for row in rows]
        table = table.data
    for column in getattr(table, "columns", [table])[:_MOST_FIELDS]:
        yield from _fields([_from_arrow(column[row]) for row in rows])


def _from_arrow(scalar: Any) -> Any:
    if not scalar.is_valid:
        return ""
    if is_a(scalar, "StructScalar"):
        return {name: _from_arrow(scalar[name]) for name in islice(scalar, _MOST_FIELDS)}
    if is_a(scalar, "ListScalar"):
        if len(values := scalar.values) and values.type.num_fields:
            return len(values), _from_arrow(values[0])
        return values.to_numpy(zero_copy_only=False)
    if is_a(scalar, "BinaryScalar") and not is_a(scalar, "StringScalar"):
        return scalar.as_buffer().size
    return None if is_a(scalar, "ExtensionScalar") else scalar.as_py()


def _fields(entries: list[Any], depth: int = _DEPTH) -> Iterator[Column]:
    """Entries such as (path, label) or {"image": path} make a column for each field."""
    if not (names := list(islice(_record(entries[0]), _MOST_FIELDS))):
        if isinstance(entries[0], torch.Tensor | np.ndarray):
            entries = _fewer(entries)
        yield [_plain(entry) for entry in _without_root(entries)]
    elif depth:
        records = [_record(entry) for entry in entries]
        for name in names:
            yield from _fields([record.get(name) for record in records], depth - 1)


def _record(entry: Any) -> Mapping[Any, Any]:
    if isinstance(entry, dict):
        return entry
    if isinstance(entry, list | tuple):
        numbers = all(isinstance(item, int | float) for item in entry[:_MOST_FIELDS])
        return {} if numbers else dict(enumerate(entry[:_MOST_FIELDS]))
    return {} if isinstance(entry, torch.Tensor | np.ndarray | os.PathLike) else _attributes(entry)


def _attributes(value: Any) -> dict[str, Any]:
    """Not those in slots, which saved fingerprints do not cover."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))  # past any `__getattr__`
    except AttributeError:
        return {}


def _without_root(entries: list[Any]) -> list[Any]:
    """Ranks may each have a copy of the same files, and a run may find them moved."""
    if not all(isinstance(entry, str | os.PathLike) for entry in entries):
        return entries
    paths = [os.fspath(entry).replace(os.sep, "/") for entry in entries]
    return without_shared_folder(paths)


def _plain(entry: Any) -> Any:
    if isinstance(entry, str | bytes):
        return entry if len(entry) < 2 * _MOST_TEXT else (entry[:_MOST_TEXT], entry[-_MOST_TEXT:])
    if isinstance(entry, int | float):
        return entry
    if isinstance(entry, list | tuple):
        numbers = [*entry[:_LISTED], *entry[_LISTED :: 1 + len(entry) // _LISTED]]
        with suppress(struct.error):
            return (zlib.crc32(struct.pack(f"<{len(numbers)}d", *numbers)),)
    if isinstance(entry, np.generic) or (isinstance(entry, torch.Tensor) and not entry.ndim):
        return _plain(entry.item())
    if isinstance(entry, np.ndarray | torch.Tensor) and table_length(entry) is not None:
        return _checksum(_as_numpy(_thinned(entry, skip=0)))
    return None


def _checksum(array: NDArray[Any]) -> Any:
    if array.dtype.hasobject:
        return tuple(_plain(entry) for entry in array.flat[:_MOST_FIELDS])
    return (zlib.crc32(array.tobytes()),)


def _as_numpy(array: Any) -> NDArray[Any]:
    if isinstance(array, torch.Tensor):
        array = array.detach().clone()  # A tensor that NumPy has seen cannot be resized.
        array = (array.view(torch.int16) if array.dtype == torch.bfloat16 else array).numpy()
    return np.asarray(array)


def _thinned(array: Any, skip: int) -> Any:
    """A view that keeps evenly spread numbers of the dimensions after the first `skip`."""
    shape = list(array.shape[skip:])
    if math.prod(shape) <= _MOST_NUMBERS:
        return array
    kept = list(shape)
    while math.prod(kept) > _MOST_NUMBERS:
        kept[kept.index(max(kept))] = (max(kept) + 1) // 2
    steps = [-(-size // count) for size, count in zip(shape, kept, strict=True)]
    return array[(slice(None),) * skip + tuple(slice(None, None, n) for n in steps)]


def without_shared_folder(names: list[str]) -> list[str]:
    """Each name from the last slash of the text that all of them begin with."""
    first, last = min(names, default=""), max(names, default="")
    shared = next((at for at, char in enumerate(first) if char != last[at]), len(first))
    start = first.rfind("/", 0, shared) + 1
    return [name[start:] for name in names]
