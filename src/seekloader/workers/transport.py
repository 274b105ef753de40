"""The way back from a worker: a batch's bytes travel in a slab, and only a short note is sent.

    encoded = sender.encode(batch)          # in the worker
    received = receiver.accept(encoded)     # in the main process: every batch, in order
    batch = received.open()                 # or drop it unopened

A slab is a block of shared memory that a worker fills again and again. It has no name, so the
system frees it when the last process that maps it ends, however that happens. Its first byte says
whose turn it is.

Small tensors are copied out of the slab. Large ones stay in it, and it is reused only when nothing
refers to them any more. Tiny batches, and all batches if there is no shared memory to be had,
travel inside the note.
"""

import mmap
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from seekloader.workers.pickling import copy_as_storage, take_apart

Bytes = NDArray[np.uint8]

FREE, BUSY, RETIRED = range(3)
ALIGNMENT = 64  # as torch's allocator: the last bits of a result can depend on it
LARGE = 2**19
"""From this many bytes on, a tensor is not copied."""
MAX_LENT = 4
"""How many of a worker's slabs the loop may hold. Further batches are copied out."""
_TINY = 2**14
IDLE = 1024
"""A slab is given up when this many batches have not needed it. A new one costs about ten."""


class Slab:
    """The worker's side. Its capacity is only address space until `reserve` is called."""

    def __init__(self, number: int, capacity: int) -> None:
        self.number, self.capacity = number, capacity
        self.announced = False
        """Whether the main process has been sent its descriptor."""
        self.last_used = 0
        self.descriptor = _nameless_file()
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, capacity)
        self._reserved = 0
        self._lease: Any = None
        self.reserve(ALIGNMENT)
        self.memory = map_file(self.descriptor, capacity)

    @property
    def free(self) -> bool:
        """Whether nothing refers to its contents, in either process."""
        return self.memory[0] == FREE and (self._lease is None or self._lease() is None)

    def lease(self) -> Bytes:
        """The slab's bytes. It is not free while they, or any view of them, are alive."""
        lease = np.frombuffer(self.memory, np.uint8)
        self._lease = weakref.ref(lease)
        return lease

    def reserve(self, size: int) -> None:
        """Raise OSError now if memory is short. Writing to it unreserved would be a bus error."""
        if size > self._reserved and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self.descriptor, self._reserved, size - self._reserved)
            self._reserved = size


class SlabHold:
    """The main process's side: it holds a slab until it is dropped."""

    forks = 0
    """How often this process has forked."""

    def __init__(self, memory: memoryview) -> None:
        self.memory, self._forks_then = memory, self.forks

    def lend(self) -> Bytes:
        """The slab's bytes. The hold lasts while they, or any view of them, are alive."""
        lease = np.frombuffer(self.memory, np.uint8)
        weakref.finalize(lease, lambda hold: None, self).atexit = False  # type: ignore[misc, unused-ignore]
        return lease

    def __del__(self, free: int = FREE, retired: int = RETIRED) -> None:
        # After a fork, the other process may still be reading the batch.
        self.memory[0] = free if self.forks == self._forks_then else retired


def _count_fork() -> None:
    SlabHold.forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


def map_file(descriptor: int, size: int) -> memoryview:
    try:
        # Python's mmap would keep a descriptor open for each slab, and those are scarce.
        path = f"/proc/self/fd/{descriptor}"
        tensor = torch.from_file(path, shared=True, size=size, dtype=torch.uint8, device="cpu")
    except RuntimeError:
        return memoryview(mmap.mmap(descriptor, size))
    return tensor.numpy().data


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        # It does not count against the size of /dev/shm.
        return os.memfd_create(f"seekloader-{os.getpid()}")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class EncodedBatch(NamedTuple):
    """The note that is sent for a batch."""

    parts: list[Any]
    """The pickle and then its buffers: their (start, stop) in the slab, or else their bytes."""
    storages: list[bool]
    size: int
    slab: int | None = None
    new: tuple[Any, int] | None = None
    """The slab's handle and capacity, the first time it is used."""
    dropped: tuple[int, ...] = ()


class Sender:
    """A worker's end. `share` hands a descriptor to the receiver; without it, no slab is used."""

    def __init__(self, share: Callable[[int], Any] | None) -> None:
        self._share = share
        self._slabs: list[Slab] = []
        self._numbers, self._count = count(), 0
        self._open: tuple[Slab, Bytes] | None = None
        self._used = ALIGNMENT  # of the open slab
        self._wanted = self._last_wanted = 0
        self._owner = os.getpid(), threading.get_ident()

    def room(self, size: int) -> Bytes | None:
        """Memory for a part of the next batch, which `encode` then need not copy."""
        if self._owner != (os.getpid(), threading.get_ident()):  # a dataset's own helpers
            return None
        self._wanted += _aligned(size)
        start = self._allot(size)
        return None if start is None or self._open is None else self._open[1][start : start + size]

    def encode(self, batch: Any) -> EncodedBatch:
        try:
            pickled, buffers, storages = take_apart(batch)
            parts = [memoryview(pickled), *buffers]
            size = sum(map(len, parts))
            spans = self._place(parts) if size > _TINY else None
            self._count += 1
            if spans is None or self._open is None or self._share is None:
                return EncodedBatch(
                    [part.tobytes() for part in parts], storages, size, dropped=self._tidy()
                )
            slab = self._open[0]
            new = None if slab.announced else (self._share(slab.descriptor), slab.capacity)
            slab.memory[0], slab.announced, slab.last_used = BUSY, True, self._count
            return EncodedBatch(
                spans, storages, size, slab.number, new, self._tidy(new is not None)
            )
        finally:
            self._open, self._last_wanted, self._wanted = None, self._wanted, 0

    def _place(self, parts: list[memoryview]) -> list[tuple[int, int]] | None:
        """Get all parts into one slab, and say where they are."""
        starts = [self._find(part) for part in parts]
        missing = sum(_aligned(len(p)) for p, s in zip(parts, starts, strict=True) if s is None)
        self._wanted += missing
        position = self._allot(missing)
        if position is None and self._open is not None:  # The batch has outgrown its slab.
            self._open, starts = None, [None] * len(parts)
            position = self._allot(sum(_aligned(len(part)) for part in parts))
        if position is None or self._open is None:
            return None
        spans = []
        for part, start in zip(parts, starts, strict=True):
            if start is None:
                start, position = position, position + _aligned(len(part))
                self._open[0].memory[start : start + len(part)] = part
            spans.append((start, start + len(part)))
        return spans

    def _find(self, part: memoryview) -> int | None:
        if self._open is None or len(part) < LARGE:
            return None
        start: int = np.frombuffer(part, np.uint8).ctypes.data - self._open[1].ctypes.data
        return start if 0 < start < self._used else None

    def _allot(self, size: int) -> int | None:
        """The start of `size` bytes in the open slab, or None if there is no room."""
        if self._share is None:
            return None
        try:
            if self._open is None:
                slab = self._choose(ALIGNMENT + max(size, self._wanted, self._last_wanted))
                self._open, self._used = (slab, slab.lease()), ALIGNMENT
            slab, start = self._open[0], self._used
            if start + size > slab.capacity:
                return None
            slab.reserve(start + size)
        except OSError:
            return None
        self._used += _aligned(size)
        return start

    def _choose(self, size: int) -> Slab:
        # Always the first that fits, so that the others can fall idle.
        for slab in self._slabs:
            if size <= slab.capacity <= 16 * size and slab.free:
                return slab
        slab = Slab(next(self._numbers), 2 * size)
        slab.last_used = self._count
        self._slabs.append(slab)
        return slab

    def _tidy(self, grown: bool = False) -> tuple[int, ...]:
        """Give up the slabs that are not worth keeping. The receiver's views of them stay valid."""
        if not grown and self._count % 16:
            return ()
        spare = [slab for slab in self._slabs if slab.free]
        stale = sorted(spare, key=lambda slab: slab.last_used)[:-MAX_LENT]
        gone = [
            slab
            for slab in self._slabs
            if slab.memory[0] == RETIRED
            or slab.last_used < self._count - IDLE
            or (slab in stale and slab.capacity < self._wanted + ALIGNMENT)
        ]
        for slab in gone:
            self._slabs.remove(slab)
        return tuple(slab.number for slab in gone if slab.announced)


class ReceivedBatch:
    """A batch that has arrived and has not been unpickled yet."""

    def __init__(
        self, encoded: EncodedBatch, hold: SlabHold | None, lent: "weakref.WeakSet[SlabHold]"
    ) -> None:
        self.size = encoded.size
        self._encoded, self._hold, self._lent = encoded, hold, lent

    def open(self) -> Any:
        hold, self._hold = self._hold, None
        parts, storages = self._encoded.parts, self._encoded.storages
        if hold is None:
            return pickle.loads(parts[0], buffers=map(_copy, parts[1:], storages))
        pickled, *views = [hold.memory[start:stop] for start, stop in parts]
        if max(map(len, views), default=0) < LARGE or len(self._lent) >= MAX_LENT:
            return pickle.loads(pickled, buffers=map(_copy, views, storages))
        self._lent.add(hold)
        lease = hold.lend()
        buffers = [
            lease[start:stop] if len(view) >= LARGE else _copy(view, storage)
            for (start, stop), view, storage in zip(parts[1:], views, storages, strict=True)
        ]
        return pickle.loads(pickled, buffers=buffers)


class Receiver:
    """The other end of one `Sender`. `claim` turns a handle into a file descriptor."""

    def __init__(self, claim: Callable[[Any], int]) -> None:
        self._claim = claim
        self._slabs: dict[int | None, memoryview] = {}
        self._lent: weakref.WeakSet[SlabHold] = weakref.WeakSet()

    def accept(self, encoded: EncodedBatch) -> ReceivedBatch:
        if encoded.new is not None:
            handle, capacity = encoded.new
            descriptor = self._claim(handle)
            try:
                self._slabs[encoded.slab] = map_file(descriptor, capacity)
            finally:
                os.close(descriptor)
        hold = None if encoded.slab is None else SlabHold(self._slabs[encoded.slab])
        for number in encoded.dropped:
            del self._slabs[number]
        return ReceivedBatch(encoded, hold, self._lent)


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _copy(buffer: Any, storage: bool) -> Any:
    return copy_as_storage(buffer) if storage else bytearray(buffer)
