"""The very batches that torch's loader collates and pins, by quicker ways."""

import ctypes
import struct
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import has_torch_function
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate
from torch.utils.data._utils.collate import (  # Torch documents the map for extending.
    collate_int_fn,
    collate_tensor_fn,
    default_collate_fn_map,
)

from seekloader.packing.batches import collate_packs, holds_pack
from seekloader.workers.pickling import as_storage, is_plain
from seekloader.workers.transport import ALIGNMENT, LARGE, Sender

_HUGE = 4 << 20  # From this size on, NumPy asks for huge pages.
_STACKING_MODULES = (collate_tensor_fn.__module__, "seekloader.packing.batches")


def install(sender: Sender) -> None:
    """In a worker, make `default_collate` stack into the sender's memory, whoever calls it.

    Left alone, it asks the system for fresh shared memory for each tensor of each batch.
    """
    if _stacks_as_torch_does():
        default_collate_fn_map[Tensor] = partial(_stack, sender)


def _stacks_as_torch_does() -> bool:
    function = default_collate_fn_map.get(Tensor)
    return function is collate_tensor_fn or getattr(function, "func", None) is _stack


def _stack(sender: Sender, rows: Any, *, collate_fn_map: Any = None) -> Any:
    first = rows[0]
    if not is_plain(first):
        return collate_tensor_fn(rows, collate_fn_map=collate_fn_map)
    out, size = first.new(), len(rows) * first.nbytes  # of the class that torch would choose
    if size >= LARGE and (room := sender.room(size)) is not None:
        out.set_(as_storage(room))
    return torch.stack(rows, out=out.resize_(len(rows), *first.shape))


def quicker(collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`collate_fn`, or a function that does the same in less time."""
    own_dicts = any(issubclass(dict, kinds) for kinds in default_collate_fn_map)
    return _collate if collate_fn is default_collate and not own_dicts else collate_fn


def _collate(rows: Any) -> Any:
    first = rows[0]
    if (kind := type(first)) is dict:
        # Torch's knows packs by their type, which a transform or a saved state may have lost.
        if _are_packs(rows):
            return collate_packs(rows)
        return {key: _collate([row[key] for row in rows]) for key in first}
    function = default_collate_fn_map.get(kind)
    if function is None:
        if _are_packs(rows):
            return collate_packs(rows)
        if kind is tuple and any(isinstance(part, Mapping) for part in first):
            alike = all(type(row) is tuple and len(row) == len(first) for row in rows)
            if alike and any(map(_are_packs, columns := list(zip(*rows, strict=True)))):
                return list(map(_collate, columns))
        return default_collate(rows)
    if function is collate_tensor_fn and first.layout is torch.strided and not first.is_nested:
        return torch.stack(rows) if len(rows) * first.nbytes < _HUGE else _stack_huge(rows)
    # A mode of torch's, such as a default device, has a say in the tensor that torch would make.
    if function is collate_int_fn and not has_torch_function((first,)):
        try:
            if set(map(type, rows)) == {int}:
                return _tensor_of(rows)
        except struct.error:
            pass
    return function(rows, collate_fn_map=default_collate_fn_map)


def _are_packs(rows: Any) -> bool:
    return isinstance(rows[0], Mapping) and "input_ids" in rows[0] and holds_pack(rows)


def _tensor_of(integers: list[int]) -> Tensor:
    """Quicker still than a clone of `_view_of`."""
    tensor = torch.empty(len(integers), dtype=torch.int64)
    if type(tensor) is not Tensor or not tensor.is_cpu or not (address := tensor.data_ptr()):
        return _view_of(integers).clone()  # A mode or a default type has had a say.
    memory = (ctypes.c_int64 * len(integers)).from_address(address)
    struct.pack_into(f"{len(integers)}q", memory, 0, *integers)
    return tensor


def _view_of(integers: list[int]) -> Tensor:
    """Several times quicker than `torch.tensor`, but its storage cannot be resized."""
    packed = bytearray(struct.pack(f"{len(integers)}q", *integers))
    return torch.frombuffer(packed, dtype=torch.int64)


def _stack_huge(rows: list[Tensor]) -> Tensor:
    """Torch's aligned blocks, once freed, seldom fit the next, so large ones get fresh pages."""
    first = rows[0]
    if not all(_is_like(first, row) for row in rows):
        return torch.stack(rows)
    size = len(rows) * first.nbytes
    memory = np.empty(size + ALIGNMENT, np.uint8)
    out = first.new().set_(as_storage(memory[-memory.ctypes.data % ALIGNMENT :][:size]))
    return torch.stack(rows, out=out.resize_(len(rows), *first.shape))


def _is_like(first: Tensor, row: Any) -> bool:
    plain = _is_ordinary(row) and row.is_contiguous() and not row.requires_grad
    return plain and row.dtype == first.dtype and row.shape == first.shape


def makes_copies(collate_fn: Callable[[Any], Any]) -> bool:
    """Whether its batches share no memory with anything: torch's stacks rows, or refuses them."""
    return collate_fn is default_collate and all(
        getattr(function, "__module__", None) in _STACKING_MODULES
        for function in default_collate_fn_map.values()
    )


def _is_ordinary(tensor: Any) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def is_table(dataset: Any) -> bool:
    """Whether its rows are those of a `TensorDataset`, with no code of the user's in between."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return (
        isinstance(dataset, TensorDataset)
        and type(dataset).__getitem__ is TensorDataset.__getitem__
        and not getattr(dataset, "__getitems__", None)
        and all(isinstance(tensor, Tensor) for tensor in dataset.tensors)
    )


def select_rows(table: Any, indices: list[Any]) -> list[Tensor] | None:
    """The collated rows of a table, with one look-up for each tensor. None if in any doubt."""
    if not indices or type(indices[0]) is not int or not _stacks_as_torch_does():
        return None
    try:
        while type(table) is Subset:
            table, indices = table.dataset, [table.indices[index] for index in indices]
        rows = _view_of(indices) if type(indices[0]) is int else torch.from_numpy(np.array(indices))
        if rows.dtype != torch.int64 or rows.dim() != 1 or not all(map(_is_column, table.tensors)):
            return None
        return [tensor.index_select(0, rows) for tensor in table.tensors]
    except Exception:  # Reading row by row either copes, or finds the row to blame.
        return None


def _is_column(tensor: Any) -> bool:
    # Stacking keeps a channels-last layout.
    plain = _is_ordinary(tensor) and not tensor.requires_grad
    return plain and (tensor.dim() <= 3 or tensor.is_contiguous())


class Pinner:
    """Pins batches with torch's own loader, which warns if there is no accelerator."""

    def __init__(self) -> None:
        self._slot = _Slot()
        arguments: Any = {"collate_fn": _unchanged, "generator": torch.Generator()}
        with torch.device("cpu"):  # Torch draws a seed here, on the default device.
            self._pinned = iter(DataLoader(self._slot, None, pin_memory=True, **arguments))

    def __call__(self, batch: Any) -> Any:
        self._slot.batch = batch
        return next(self._pinned)


class _Slot(IterableDataset[Any]):
    batch: Any = None

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self.__dict__.pop("batch")


def _unchanged(batch: Any) -> Any:
    return batch
