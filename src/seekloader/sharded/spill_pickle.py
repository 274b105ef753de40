"""Pickling what would be freed with some samples, and leaving the rest of them where it is.

A plain pickle would copy a tokenizer that every sample refers to, the whole tensor behind each
row, and a mapped file. Those stay in memory, and so does whatever a pickle would not give back as
it was. The samples that are loaded refer to the same objects again.
"""

import array
import gc
import io
import mmap
import pickle
import weakref
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import compress
from sys import getrefcount
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seekloader.packing.batches import Pack, is_from_pack

ARRAYS = (np.ndarray, np.memmap, Tensor)

_NUMPY_NUMBERS = (np.dtype(code).type for code in "?bBhHiIlLefd")
_NUMBERS = frozenset({int, float, bool, complex, type(None), *_NUMPY_NUMBERS})
_TEXTS = frozenset({str, bytes})
_CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
_BUILT_IN = _NUMBERS | _TEXTS | _CONTAINERS | {bytearray}
_VALUES = (dict, list, tuple, np.generic, array.array)  # though they may have no attributes
_SHORT = 64  # characters of a text that is copied even if it is shared
_MOST_COPIES = 4  # of memory that views overlap in, as sliding windows do
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _references(holder: Any) -> tuple[list[Any], Iterator[int]]:
    """What it refers to, and the count of references to each."""
    items = gc.get_referents(holder)
    return items, map(getrefcount, items)


def _base_references(view: Any) -> int:
    return getrefcount(view._base if isinstance(view, Tensor) else view.base)


# What Python and torch add to a count depends on their releases.
_HOLDER = [object()]
_ONE = next(_references(_HOLDER)[1])
_ONE_VIEW = _base_references(np.empty(2)[:1])
_ONE_TENSOR_VIEW = _base_references(torch.empty(2, device="cpu")[:1])


def is_kept_elsewhere(holder: list[Any]) -> bool:
    """Whether its one item, or the array that this is a view of, would outlive `holder`."""
    if next(_references(holder)[1]) > _ONE:
        return True
    if isinstance(view := holder[0], Tensor):
        return view._base is not None and _base_references(view) > _ONE_TENSOR_VIEW
    is_view = isinstance(view, np.ndarray) and view.base is not None
    return is_view and _base_references(view) > _ONE_VIEW


class Pickled(NamedTuple):
    data: bytes
    left: list[Any]
    """The objects that it only refers to."""


def load(data: bytes, left: list[Any]) -> Any:
    return _Unpickler(data, left).load()


class SamplePickler:
    """For the samples of one shard."""

    def __init__(self) -> None:
        self._survives: dict[type, bool] = {}
        self._copied: dict[int, int] = Counter()  # bytes, by the address of their array's memory

    def would_free(self, values: list[Any]) -> bool:
        """Whether to `dump` them would let any go."""
        items, counts = _references(values)
        return any(map(self.can_copy, compress(items, [count <= _ONE for count in counts])))

    def dump(self, value: Any) -> Pickled:
        """Raises unless it can be loaded again."""
        (pickler := _Pickler(file := io.BytesIO(), self, value)).dump(value)
        found = Pickled(file.getvalue(), pickler.left)
        if pickler.runs_code:
            load(*found)
        return found

    def can_copy(self, value: Any, is_copied: bool = False) -> bool:
        """Whether a copy is as good, and takes about as much room as it frees."""
        if (kind := type(value)) in _BUILT_IN:
            return True
        if isinstance(value, np.ndarray | Tensor):
            if kind not in ARRAYS or (memory := self._memory(value)) is None:
                return False
            address, size = memory
            if (copied := self._copied[address] + value.nbytes) > _MOST_COPIES * size:
                return False
            if is_copied:
                self._copied[address] = copied
            return True
        if kind not in self._survives:
            self._survives[kind] = True  # for the trial
            self._survives[kind] = self._try(value)
        return self._survives[kind]

    def _try(self, value: Any) -> bool:
        """Whether it comes back with attributes of the same names and types."""
        kind = type(value)
        try:
            # An object that is written in C may hide a view, as a slice of an Arrow table does.
            is_open = hasattr(value, "__dict__") or hasattr(kind, "__slots__")
            if not (is_open or isinstance(value, _VALUES)) or callable(value) or _cleans_up(kind):
                return False
            return _outline(value) == _outline(load(*self.dump(value)))
        except Exception:
            return False

    def _memory(self, value: Any) -> tuple[int, int] | None:
        """The address and size of all that an array keeps alive. None unless it is plain memory."""
        if isinstance(value, Tensor):
            is_plain = value.is_cpu and value.layout is torch.strided and not value.is_nested
            if not is_plain or value.requires_grad or value.is_quantized or vars(value):
                return None
            storage = value.untyped_storage()
            address, size, is_own = storage.data_ptr(), storage.nbytes(), storage.resizable()
        else:
            if value.dtype.hasobject or not value.dtype.isnative:
                return None
            base = value
            while (base := getattr(base, "base", None)) is not None:
                value = base if isinstance(base, np.ndarray) else value
            if isinstance(value.base, mmap.mmap) or not (value.base is None or value.flags.forc):
                return None
            is_own, size = value.base is None, value.nbytes
            address = id(value) if is_own else value.__array_interface__["data"][0]
        return None if not is_own and self._may_be_mapped(address) else (address, size)

    def _may_be_mapped(self, address: int) -> bool:
        """A tensor does not say whose memory it has got, so the system is asked."""
        lines = self._mappings
        after = bisect_right(lines, address, key=lambda line: int(line[: line.index(b"-")], 16))
        return not after or lines[after - 1].split()[4] != b"0"  # It is a file's inode.

    @cached_property
    def _mappings(self) -> list[bytes]:
        try:
            with open("/proc/self/maps", "rb") as file:
                return file.read().split(b"\n")[:-1]
        except OSError:
            return []


def _cleans_up(kind: Any) -> bool:
    """Whether to let one go may take something from its copy, such as a file that it names."""
    expects_copies = hasattr(kind, "__setstate__") or kind.__reduce__ is not object.__reduce__
    has_finalizer = isinstance(getattr(kind, "__del__", None), FunctionType)
    return (has_finalizer and not expects_copies) or issubclass(kind, weakref.finalize)


def _outline(value: Any) -> tuple[type, dict[str, type]]:
    return type(value), {name: type(one) for name, one in getattr(value, "__dict__", {}).items()}


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, shard: SamplePickler, root: Any) -> None:
        super().__init__(file, 5)
        self._shard, self._root = shard, root
        self._shared: set[int] = set()
        self._places: dict[int, int] = {}  # in `left`
        self.left: list[Any] = []
        self.runs_code = False
        """Whether to load it calls code that is not ours or NumPy's."""

    def persistent_id(self, value: Any) -> int | bytes | None:
        """A place in `left`, or a pickle of its own."""
        if (kind := type(value)) in _NUMBERS or (kind in _TEXTS and len(value) < _SHORT):
            return None
        if (key := id(value)) in self._places:
            return self._places[key]
        if value is not self._root and (
            key in self._shared
            or not (kind in _BUILT_IN or self._shard.can_copy(value, is_copied=True))
        ):
            self._places[key] = len(self.left)
            self.left.append(value)
            return self._places[key]
        if kind in ARRAYS:
            return _pickled_array(value)
        if kind is list and len(value) > 8 and _NUMBERS.issuperset(map(type, value)):
            return pickle.dumps(value, 5)  # It saves a call of this method for each token.
        self.runs_code |= kind not in _BUILT_IN
        items, counts = _references(value)
        self._shared.update(compress(map(id, items), [count > _ONE for count in counts]))
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, left: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._left = left

    def persistent_load(self, key: int | bytes) -> Any:
        if isinstance(key, int):
            return self._left[key]
        found = pickle.loads(key)
        return found if type(found) is list else _array(*found)


def _pickled_array(value: Any) -> bytes:
    """Only its own elements: torch would write all of its storage."""
    kind, is_packed = type(value).__name__, False
    if isinstance(value, Tensor):
        kind, is_packed = str(value.dtype)[len("torch.") :], is_from_pack({"input_ids": value})
        value = value.view(_INTEGERS.get(value.itemsize, value.dtype)).numpy()  # as for bfloat16
    dtype = value.dtype.str if value.dtype.isbuiltin == 1 else value.dtype
    layout = value.shape, dtype, value.tobytes()
    return pickle.dumps((kind, layout, value.flags.writeable, is_packed), 5)


def _array(kind: str, layout: tuple[Any, ...], is_writable: bool, is_packed: bool) -> Any:
    found = np.ndarray(*layout).copy()
    if kind in ("ndarray", "memmap"):
        found.flags.writeable = is_writable
        return found if kind == "ndarray" else found.view(np.memmap)
    tensor = torch.from_numpy(found).view(getattr(torch, kind)).clone()  # It can be resized.
    # A dict that was made from a pack is known by its tensors, and would lose its boundaries.
    return Pack(input_ids=tensor)["input_ids"] if is_packed else tensor
