"""Two pretended GPUs, whose streams do nothing until something waits for them.

Tensors on them are real ones of a subclass, full of `UNWRITTEN` until their copy has run. Memory is
reused by the rules of torch's allocator, so a missing wait or `record_stream` gives wrong values.
"""

import threading
import weakref
from collections import deque

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from seekloader.workers import device as copying

UNWRITTEN = -7
_to, _empty_like = Tensor.to, torch.empty_like


class OnGpu(Tensor):
    """`memory` is its bytes, without a hold on the tensor. The allocator sees when that dies."""


class Stream:
    def __init__(self, device):
        self.device_index, self.queue, self.queued, self.ran = device.index, deque(), 0, 0
        self.free = []  # memory, each with the events that it must wait for

    def add(self, work):
        self.queue.append(work)
        self.queued += 1

    def run(self, until=None):
        while self.ran < (self.queued if until is None else until):
            self.queue.popleft()()
            self.ran += 1

    def record_event(self):
        return Event(self, self.queued)

    def wait_event(self, event):
        self.add(event.synchronize)


class Event:
    def __init__(self, stream, count):
        self.stream, self.count = stream, count

    def query(self):
        return self.stream.ran >= self.count

    def synchronize(self):
        self.stream.run(self.count)


class Gpus:
    def __init__(self, monkeypatch):
        self.defaults = [Stream(torch.device("cuda", index)) for index in range(2)]
        self.sides, self.copies, self.blocking_copies = [], [], 0
        """`copies` has the first value of each tensor whose copy was begun on a side stream."""
        self.pinned_in, self.fails_on = set(), None
        self._local = threading.local()
        accelerator = {
            "is_available": lambda: True,
            "current_accelerator": lambda **_: torch.device("cuda"),
            "current_device_index": lambda: self._own.index,
            "set_device_index": lambda index: setattr(self._own, "index", index),
            "current_stream": lambda index: self._own.streams[index],
            "set_stream": self._set_stream,
        }
        for name, function in accelerator.items():
            monkeypatch.setattr(torch.accelerator, name, function)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch, "Stream", self._new_stream)
        monkeypatch.setattr(torch, "empty_like", self._empty_like)

        def to(tensor, *args, **kwargs):
            if has_torch_function_unary(tensor) and type(tensor) is not OnGpu:
                return handle_torch_function(to, (tensor,), tensor, *args, **kwargs)
            return self._to(tensor, *args, **kwargs)

        methods = {
            "to": to,
            "is_pinned": lambda tensor: getattr(tensor, "locked", False),
            "pin_memory": lambda tensor: self._empty_like(tensor, pin_memory=True).copy_(tensor),
            "record_stream": lambda tensor, stream: tensor.users.append(stream),
        }
        for name, function in methods.items():
            monkeypatch.setattr(Tensor, name, function)
        monkeypatch.setattr(OnGpu, "clone", lambda own: self._copy(own.memory, own.gpu))
        copying._side_stream.cache_clear()

    @property
    def current(self):
        return self._own.streams[self._own.index]

    def read(self, tensor):
        """Queue a kernel on the current stream. Once it has run, the list has the values."""
        assert type(tensor) is OnGpu
        values, memory = [], tensor.memory
        self._own.streams[tensor.gpu].add(lambda: values.extend(memory.flatten().tolist()))
        return values

    def finish(self, copies_first=False):
        """Either order is one that a GPU may choose."""
        streams = [*self.sides, *self.defaults]
        for stream in streams if copies_first else reversed(streams):
            stream.run()

    @property
    def _own(self):
        if not hasattr(self._local, "index"):
            self._local.index, self._local.streams = 0, list(self.defaults)
        return self._local

    def _new_stream(self, device):
        self.sides.append(Stream(device))
        return self.sides[-1]

    def _set_stream(self, stream):
        self._own.index = stream.device_index
        self._own.streams[stream.device_index] = stream

    def _empty_like(self, tensor, pin_memory=False, **kwargs):
        made = _empty_like(tensor, **kwargs)
        if pin_memory:
            made.locked = True
            self.pinned_in.add(threading.current_thread())
        return made

    def _to(self, tensor, *args, non_blocking=False, **kwargs):
        target = kwargs.get("device", args[0] if args else None)
        if not isinstance(target, torch.device) or target.type != "cuda":
            return _to(tensor, *args, non_blocking=non_blocking, **kwargs)
        if type(tensor) is OnGpu:
            return tensor
        if self.fails_on is not None and self.fails_on in tensor:
            raise torch.OutOfMemoryError("out of memory")
        gpu = self._own.index if target.index is None else target.index
        copy, stream = self._copy(tensor.detach(), gpu), self._own.streams[gpu]
        if non_blocking and tensor.is_pinned() and stream in self.sides:
            self.copies.append(tensor.flatten()[0].item())
        else:
            self.blocking_copies += 1
            stream.run()
        return copy

    def _copy(self, source, gpu):
        stream = self._own.streams[gpu]
        for place, (memory, events) in enumerate(stream.free):
            alike = (memory.shape, memory.dtype) == (source.shape, source.dtype)
            if alike and all(event.query() for event in events):
                del stream.free[place]
                break
        else:
            memory = torch.full(source.shape, UNWRITTEN, dtype=source.dtype)
        copy, users = memory.as_subclass(OnGpu), []
        copy.memory, copy.users, copy.gpu = memory, users, gpu
        weakref.finalize(
            copy, lambda: stream.free.append((memory, [user.record_event() for user in users]))
        )
        stream.add(lambda: memory.copy_(source))
        return copy
