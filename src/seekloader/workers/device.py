"""`device=`: a batch is put on the device as it is handed over, from copies begun early.

    holder[0] = copier.deliver(holder[0])    # the batch that the loop is about to get
    copier.prefetch(following)               # a guess at the next one, which may be wrong

A prefetch only begins to copy the tensors of a batch that has arrived anyway. It reads nothing,
runs none of the user's code and moves no cursor, so a wrong guess costs one copy and no more.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from seekloader.workers.nested import map_leaves, map_parts, shallow_copy, tensors_in


def checked_device(device: Any) -> torch.device | None:
    """The device, if this process has it. It is not started, so the program may still fork."""
    if device is None:
        return None
    try:
        found = torch.device(device)
        if found.type == "cpu" or not hasattr(torch, found.type):
            torch.empty(0, device=found)
            return found
        count = torch.get_device_module(found.type).device_count()
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f'device={device!r} cannot be used: {reason} Pass one such as "cuda" or "cpu".'
        ) from error
    if (found.index or 0) >= count:
        raise ValueError(
            f"device={device!r} is not available: torch {torch.__version__} finds {count} "
            f"{found.type} devices in this process. Pass one that it has, or leave device out."
        )
    return found


def has_streams(device: torch.device | None) -> bool:
    """Whether copies to it can run beside the loop's work. Apple's memory is the host's."""
    if device is None or device.type in ("cpu", "meta", "mps"):
        return False
    current = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return current is not None and current.type == device.type


def pin(batch: Any) -> Any:
    """As `pin_memory=True`, but what cannot be pinned stays, such as a tensor on a device."""

    def pin_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return _pinned(leaf) if _is_plain(leaf) else leaf
        if hasattr(type(leaf), "pin_memory"):
            return leaf.pin_memory()
        return map_parts(leaf, pin) if isinstance(leaf, Mapping) else leaf

    return map_leaves(batch, pin_leaf)


class _Copies(NamedTuple):
    """The copies of one batch's tensors, which may still be under way."""

    batch: Any
    pairs: dict[int, tuple[Tensor, Tensor]]
    """A tensor on the host, which keeps its id from being reused, and its copy, by that id."""
    done: torch.Event | None


class DeviceCopier:
    """Serves one pass, in the loop's thread. It holds at most one batch beyond the loop's."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._has_streams = device, has_streams(device)
        self._ahead: _Copies | None = None
        self._moves_all: dict[type, bool] = {}  # whether its `to` moved each tensor that it held

    def deliver(self, batch: Any) -> Any:
        """The batch on the device, ready for whatever is queued on the current stream from now."""
        ahead, self._ahead = self._ahead, None
        if self._has_streams and self._device.index is None:
            self._device = torch.device(self._device.type, torch.accelerator.current_device_index())
        if ahead is None or ahead.batch is not batch:
            del ahead  # Its memory serves again.
            ahead = self._start(batch, is_ours=False)
        if ahead.done is not None:
            stream = torch.accelerator.current_stream(self._device.index)
            stream.wait_event(ahead.done)
            for _, copy in ahead.pairs.values():
                # Else, once the loop drops it, the side stream could reuse its memory while the
                # step's kernels have yet to read it.
                copy.record_stream(stream)
        return map_leaves(batch, _Mover(self._device, ahead, self._moves_all).move)

    def prefetch(self, batch: Any) -> None:
        """Begin to copy a batch that nobody will write to, in case it is delivered next."""
        if batch is not None:
            with suppress(Exception):  # If it fails again, that is at its own step.
                self._ahead = self._start(batch, is_ours=True)

    def drop(self) -> None:
        """Only the side stream has used that memory, so it needs no wait."""
        self._ahead = None

    def _start(self, batch: Any, is_ours: bool) -> _Copies:
        found = tensors_in(batch, self._moves_all.get) if self._has_streams else ()
        tensors = {id(tensor): tensor for tensor in found if _is_plain(tensor)}
        if not tensors:
            return _Copies(batch, {}, None)
        # Pinning frees a worker's shared memory at once. Torch's allocator keeps a pinned block
        # from being reused until the copies out of it are done.
        pairs, is_borrowed, side = {}, False, _side_stream(self._device)
        with _on(side):
            for key, tensor in tensors.items():
                source = _pinned(tensor)
                is_borrowed |= source is tensor and not is_ours
                pairs[key] = tensor, source.to(self._device, non_blocking=True)
            done = side.record_event()
        if is_borrowed:  # It may be a buffer that the dataset fills again. The step goes on.
            done.synchronize()
        return _Copies(batch, pairs, done)


class _Mover(TorchFunctionMode):
    """Moves one batch. Inside an object's own `to`, it stands in for that of each tensor."""

    def __init__(self, device: torch.device, copies: _Copies, moves_all: dict[type, bool]) -> None:
        super().__init__()
        self._device, self._pairs, self._moves_all = device, copies.pairs, moves_all
        self._asked: set[int] = set()

    def move(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return self._nearest(leaf).to(self._device)
        # `to` often works in place, and the object may be the dataset's own.
        held, own = list(tensors_in(leaf)), shallow_copy(leaf)
        with self:
            moved = own.to(self._device)
        moves_all = all(id(tensor) in self._asked for tensor in held)
        self._moves_all[type(leaf)] = moves_all and self._moves_all.get(type(leaf), True)
        return own if moved is None else moved

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.to:
            given = (*args[1:], *kwargs.values())
            if any(isinstance(each, torch.device) and each == self._device for each in given):
                args = self._nearest(args[0]), *args[1:]
        return func(*args, **kwargs)

    def _nearest(self, tensor: Tensor) -> Tensor:
        """Its copy, or else itself. One that is in the batch twice gets two, as `to` would give."""
        is_repeat, pair = id(tensor) in self._asked, self._pairs.get(id(tensor))
        self._asked.add(id(tensor))
        if pair is None:
            return tensor
        return pair[1].clone() if is_repeat else pair[1]


def _is_plain(tensor: Tensor) -> bool:
    """Whether it can be pinned, and its copy takes `record_stream`. Others are moved by `to`."""
    dense = type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided
    return dense and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)


def _pinned(tensor: Tensor) -> Tensor:
    """`Tensor.pin_memory` fails on an expanded tensor, and keeps the gaps of a sliced one."""
    if tensor.is_pinned():
        return tensor
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


@cache
def _side_stream(device: torch.device) -> torch.Stream:
    """One for all passes, since torch keeps freed memory for the stream that it was taken on."""
    return torch.Stream(device)


@contextmanager
def _on(stream: torch.Stream) -> Iterator[None]:
    """A stream is no context manager in torch 2.6. To set one also selects its device."""
    index = torch.accelerator.current_device_index()
    before = torch.accelerator.current_stream(stream.device_index)
    try:
        torch.accelerator.set_stream(stream)
        yield
    finally:
        torch.accelerator.set_stream(before)
        torch.accelerator.set_device_index(index)
