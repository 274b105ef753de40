"""Pickling that leaves the bytes of tensors and arrays out, for the transport to carry."""

import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SLACK = 4096  # bytes of a storage that may travel along unused


def dumps(value: Any, take: Callable[[pickle.PickleBuffer], Any] | None = None) -> bytes:
    """Pickle as a multiprocessing queue does, but give each large part to `take`, if any."""
    file = io.BytesIO()
    _Pickler(file, take).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, take: Callable[[pickle.PickleBuffer], Any] | None) -> None:
        # What libraries have registered for queues, such as torch's CUDA and sparse tensors.
        self.dispatch_table = ForkingPickler(file).dispatch_table
        super().__init__(file, 5, buffer_callback=take)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is torch.UntypedStorage and value.device.type == "cpu":
            array = torch.empty(0, dtype=torch.uint8, device="cpu").set_(value).numpy()
            return _storage, (pickle.PickleBuffer(array),)
        if kind is np.ndarray and not (value.flags.writeable and value.flags.forc):
            return value.copy("A").__reduce_ex__(5)  # It arrives writable, as from torch's workers.
        if isinstance(value, Tensor) and _is_plain(value):
            return _reduce_tensor(value)
        if kind is Tensor and value.is_quantized:
            return value.__reduce_ex__(5)  # Torch's reducer for queues loses the scale.
        return NotImplemented


def _is_plain(tensor: Tensor) -> bool:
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


def _reduce_tensor(tensor: Tensor) -> tuple[Any, ...]:
    kind, grad, attributes = type(tensor), tensor.requires_grad, tensor.__dict__
    if kind is not Tensor:
        tensor = tensor.as_subclass(Tensor)
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    storage = tensor.untyped_storage()
    if storage.nbytes() > 2 * tensor.nbytes + _SLACK:  # a few rows of a whole dataset, say
        tensor = tensor.detach().clone()
        storage = tensor.untyped_storage()
    view = (storage, tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    if kind is Tensor and not grad and not attributes:
        return _tensor, view
    return _dressed, (view, kind, grad), attributes or None, None, None, _set_attributes


def _storage(buffer: Any) -> torch.UntypedStorage:
    if not len(buffer):
        return torch.UntypedStorage(0, device="cpu")
    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def _tensor(storage: torch.UntypedStorage, dtype: torch.dtype, *geometry: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *geometry)


def _dressed(view: tuple[Any, ...], kind: type[Tensor], grad: bool) -> Tensor:
    tensor = _tensor(*view)
    if kind is not Tensor:
        tensor = tensor.as_subclass(kind)
    if grad:
        tensor.requires_grad = True
    return tensor


def _set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    tensor.__dict__.update(attributes)
