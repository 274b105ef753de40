"""Slabs: blocks of shared memory that a worker fills and the main process reads, again and again.

A slab has no name, so the system frees it when the last process that maps it ends, however that
happens. Its first byte says whose turn it is.
"""

import mmap
import os
import tempfile
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

FREE, BUSY, RETIRED = range(3)
ALIGNMENT = 64  # as torch's allocator: the last bits of a result can depend on it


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


class Hold:
    """The main process's side: it holds a slab until it is dropped."""

    forks = 0
    """How often this process has forked."""

    def __init__(self, memory: memoryview) -> None:
        self.memory, self._forks_then = memory, self.forks

    def lend(self) -> Bytes:
        """The slab's bytes. The hold lasts while they, or any view of them, are alive."""
        lease = np.frombuffer(self.memory, np.uint8)
        weakref.finalize(lease, _drop, self).atexit = False  # type: ignore[misc, unused-ignore]
        return lease

    def __del__(self, free: int = FREE, retired: int = RETIRED) -> None:
        # After a fork, the other process may still be reading the batch.
        self.memory[0] = free if self.forks == self._forks_then else retired


def _count_fork() -> None:
    Hold.forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


def _drop(hold: Hold) -> None:
    pass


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
