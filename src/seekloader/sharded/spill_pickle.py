"""Pickling what would be freed with some samples, and leaving the rest of them where it is.

A plain pickle would copy a tokenizer that every sample refers to, the whole tensor behind each
row, and a mapped file. Those stay in memory, and so does whatever cannot be made again just as it
was. The samples that are loaded refer to the same objects again.
"""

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
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seekloader.packing.batches import Pack, is_from_pack
from seekloader.sharded.spill_objects import Maker, maker_of

ARRAYS = (np.ndarray, np.memmap, Tensor)

_NUMPY_NUMBERS = (np.dtype(code).type for code in "?bBhHiIlLefd")
_NUMBERS = frozenset({int, float, bool, complex, type(None), *_NUMPY_NUMBERS})
_TEXTS = frozenset({str, bytes})
_BUILT_IN = _NUMBERS | _TEXTS | {list, tuple, dict, bytearray}  # A set would change its order.
_SELF_CONTAINED = frozenset({"array.array", "_io.BytesIO", "tokenizers.Encoding"})
"""Types that are written in C, and whose pickles hold all of them. Others may hide a view."""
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
        self.makers: dict[type, Maker | None] = {}
        self._copied: dict[int, int] = Counter()  # bytes, by the address of their array's memory

    def would_free(self, values: list[Any]) -> bool:
        """Whether to `dump` them would let any go."""
        items, counts = _references(values)
        return any(map(self.can_copy, compress(items, [count <= _ONE for count in counts])))

    def dump(self, value: Any) -> Pickled:
        (pickler := _Pickler(file := io.BytesIO(), self, value)).dump(value)
        return Pickled(file.getvalue(), pickler.left)

    def can_copy(self, value: Any, is_copied: bool = False) -> bool:
        """Whether a copy is as good, and takes about as much room as it frees."""
        if (kind := type(value)) in _BUILT_IN:
            return True
        if _is_numeric(value):
            if (memory := self._memory(value)) is None:
                return False
            address, size = memory
            if (copied := self._copied[address] + value.nbytes) > _MOST_COPIES * size:
                return False
            if is_copied:
                self._copied[address] = copied
            return True
        if weakref.getweakrefcount(value):  # A finalizer, a table or a child would lose it.
            return False
        if kind not in self.makers:
            self.makers[kind] = maker_of(kind)
        if (maker := self.makers[kind]) is not None:
            return maker.takes(value)
        if issubclass(kind, np.generic) and kind.__module__ == "numpy":
            return not value.dtype.hasobject
        is_known = f"{kind.__module__}.{kind.__name__}" in _SELF_CONTAINED
        return is_known and not getattr(value, "__dict__", None)

    def _memory(self, value: Any) -> tuple[int, int] | None:
        """The address and size of all that an array keeps alive. None unless it is plain memory."""
        if isinstance(value, Tensor):
            is_plain = value.is_cpu and value.layout is torch.strided and not value.is_nested
            if not is_plain or value.requires_grad or value.is_quantized or vars(value):
                return None
            storage = value.untyped_storage()
            address, size, is_own = storage.data_ptr(), storage.nbytes(), storage.resizable()
        else:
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


def _is_numeric(value: Any) -> bool:
    return (kind := type(value)) in ARRAYS and (kind is Tensor or not value.dtype.hasobject)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, shard: SamplePickler, root: Any) -> None:
        super().__init__(file, 5)
        self._shard, self._root = shard, root
        self._shared: set[int] = set()
        self._places: dict[int, int] = {}  # in `left`
        self.left: list[Any] = []

    def persistent_id(self, value: Any) -> int | bytes | tuple[Any, ...] | None:
        """A place in `left`, a pickle of its own, or a `Maker` with the parts."""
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
        if kind in _BUILT_IN:
            if kind is list and len(value) > 8 and _NUMBERS.issuperset(map(type, value)):
                return pickle.dumps(value, 5)  # It saves a call of this method for each token.
            self._note_shared(value, _ONE)
            return None
        if _is_numeric(value):
            return _pickled_array(value)
        if (maker := self._shard.makers[kind]) is None:
            return pickle.dumps(value, 5)
        self._note_shared(parts := maker.parts(value), _ONE + 1)
        self._shared.add(id(maker))
        return maker, *parts

    def _note_shared(self, holder: Any, own: int) -> None:
        items, counts = _references(holder)
        self._shared.update(compress(map(id, items), [count > own for count in counts]))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, left: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._left = left

    def persistent_load(self, key: int | bytes | tuple[Any, ...]) -> Any:
        if isinstance(key, int):
            return self._left[key]
        if isinstance(key, tuple):
            return key[0].make(*key[1:])
        found = pickle.loads(key)
        return _array(*found) if type(found) is tuple else found


def _pickled_array(value: Any) -> bytes:
    """Only its own elements, in the order of their memory: torch would write all of its storage."""
    kind, is_packed = type(value).__name__, False
    if isinstance(value, Tensor):
        kind, is_packed = str(value.dtype)[len("torch.") :], is_from_pack({"input_ids": value})
        value = value.view(_INTEGERS.get(value.itemsize, value.dtype)).numpy()  # as for bfloat16
    dtype = value.dtype.str if value.dtype.isbuiltin == 1 else value.dtype
    dense = value if value.flags.forc else value.copy("K")
    layout = value.shape, dtype, dense.ravel("K").tobytes(), 0, dense.strides
    return pickle.dumps((kind, layout, value.flags.writeable, is_packed), 5)


def _array(kind: str, layout: tuple[Any, ...], is_writable: bool, is_packed: bool) -> Any:
    found = np.ndarray(*layout).copy("K")
    if kind in ("ndarray", "memmap"):
        found.flags.writeable = is_writable
        return found if kind == "ndarray" else found.view(np.memmap)
    tensor = torch.from_numpy(found).view(getattr(torch, kind)).clone()  # It can be resized.
    # A dict that was made from a pack is known by its tensors, and would lose its boundaries.
    return Pack(input_ids=tensor)["input_ids"] if is_packed else tensor
