"""Pickling that leaves the bytes of tensors and arrays out, for the transport to carry."""

import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

_SLACK = 4096  # bytes of a storage that may travel along unused
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_REGISTERED = vars(ForkingPickler)["_extra_reducers"]
"""What libraries have registered for queues, such as torch for its CUDA and sparse tensors."""


class Pieces(NamedTuple):
    """A value in pieces. `pickle.loads(pickled, buffers=...)` puts it together."""

    pickled: bytes
    buffers: list[memoryview]
    storages: list[bool]
    """For each buffer, whether it is a tensor's, and may be given back as an `UntypedStorage`."""


def take_apart(value: Any) -> Pieces:
    """Pickle as a multiprocessing queue does, but without copying the large parts."""
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(file := io.BytesIO(), buffers.append)
    pickler.dump(value)
    ours = {id(cell[0]) for _, cell in pickler.cells.values()}
    return Pieces(file.getvalue(), [*map(_flat, buffers)], [id(b) in ours for b in buffers])


def dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO(), None).dump(value)
    return file.getvalue()


def _flat(buffer: pickle.PickleBuffer) -> memoryview:
    return buffer.raw() if memoryview(buffer).nbytes else memoryview(b"")


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, take: Any) -> None:
        super().__init__(file, 5, buffer_callback=take)
        self.cells: dict[int, tuple[UntypedStorage, list[Any]]] = {}

    def reducer_override(self, value: Any) -> Any:
        if value is _tensor:
            return NotImplemented
        kind = type(value)
        if isinstance(value, Tensor) and is_plain(value):
            return self._reduce_tensor(value)
        if kind is UntypedStorage and value.device.type == "cpu":
            return _storage, (self._cell(value),)
        if kind is np.ndarray and not (value.flags.writeable and value.flags.forc):
            return value.copy("A").__reduce_ex__(5)  # It arrives writable, as from torch's workers.
        if kind is Tensor and value.is_quantized:
            return value.__reduce_ex__(5)  # Torch's reducer for queues loses the scale.
        reduce = _REGISTERED.get(kind)
        return NotImplemented if reduce is None else reduce(value)

    def _cell(self, storage: UntypedStorage) -> list[Any]:
        """One list for each storage, so that tensors that share memory still do when unpickled."""
        if id(storage) not in self.cells:
            array = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
            self.cells[id(storage)] = storage, [pickle.PickleBuffer(array.data)]
        return self.cells[id(storage)][1]

    def _reduce_tensor(self, tensor: Tensor) -> tuple[Any, ...]:
        kind, grad, attributes = type(tensor), tensor.requires_grad, tensor.__dict__
        if kind is not Tensor:
            tensor = tensor.as_subclass(Tensor)
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        storage = tensor.untyped_storage()
        if storage.nbytes() > 2 * tensor.nbytes + _SLACK:  # a few rows of a whole dataset, say
            tensor = tensor.detach().clone()
            storage = tensor.untyped_storage()
        geometry = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        view = (self._cell(storage), _DTYPE_NAMES[tensor.dtype], *geometry)
        if kind is Tensor and not grad and not attributes:
            return _tensor, view
        return _subclassed, (view, kind, grad), attributes or None, None, None, _set_attributes


def is_plain(tensor: Tensor) -> bool:
    """Whether it is described by its class, its attributes and strides over CPU memory."""
    kind: Any = type(tensor)
    if kind is not Tensor and (
        kind.__reduce_ex__ is not Tensor.__reduce_ex__
        or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
        or kind.__getstate__ is not Tensor.__getstate__
        or kind.__setstate__ is not Tensor.__setstate__
        or hasattr(kind, "__slots__")
    ):
        return False
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_leaf
        and not (tensor.is_nested or tensor.is_quantized)
    )


def as_storage(buffer: Any) -> UntypedStorage:
    """The buffer's own memory, which the storage keeps alive."""
    if not len(buffer):
        return UntypedStorage(0, device="cpu")
    return _keeping(buffer, torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage())


def copy_as_storage(buffer: Any) -> UntypedStorage:
    if not len(buffer):
        return as_storage(buffer)
    copy = UntypedStorage.from_buffer(buffer, dtype=torch.uint8)
    return _keeping(copy, copy[:])


def _keeping(memory: Any, storage: UntypedStorage) -> UntypedStorage:
    """A queue moves a storage to shared memory, while a NumPy view of it goes on reading here."""
    vars(storage)["_buffer"] = memory
    return storage


def _storage(cell: list[Any]) -> Any:
    if type(cell[0]) is not UntypedStorage:
        cell[0] = as_storage(cell[0])
    return cell[0]


def _tensor(cell: list[Any], dtype: str, *geometry: Any) -> Tensor:
    return torch.empty(0, dtype=_DTYPES[dtype], device="cpu").set_(_storage(cell), *geometry)


def _subclassed(view: tuple[Any, ...], kind: type[Tensor], grad: bool) -> Tensor:
    tensor = _tensor(*view)
    if kind is not Tensor:
        tensor = tensor.as_subclass(kind)
    if grad:
        tensor.requires_grad = True
    return tensor


def _set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    tensor.__dict__.update(attributes)
