"""Giving a forked worker its own offset in each file that is open for reading.

A fork shares the offsets. So when two workers seek in a file that the dataset opened before, each
reads where the other has sought, and gets wrong rows without any error.
"""

import io
import os
import stat
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from seekloader.objects.walk import search

_DESCRIPTORS = "/proc/self/fd"


class Offset(NamedTuple):
    file: os.stat_result
    """Another thread may give the descriptor to another file before the fork."""
    position: int


def offsets_for_reading(dataset: Any) -> dict[int, Offset]:
    """By descriptor. It is asked before the fork: afterwards, another process may move them.

    A file that is also written at its offset may be a log, in which processes must not overwrite
    each other. It counts only if the dataset holds it.
    """
    if sys.platform != "linux" or not os.path.isdir(_DESCRIPTORS):
        return {}
    import fcntl

    offsets, writable = {}, set()
    for descriptor in map(int, os.listdir(_DESCRIPTORS)):
        with suppress(OSError):
            if descriptor <= 2 or not stat.S_ISREG((file := os.fstat(descriptor)).st_mode):
                continue
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if flags & os.O_ACCMODE != os.O_WRONLY:
                offsets[descriptor] = Offset(file, os.lseek(descriptor, 0, os.SEEK_CUR))
                if flags & os.O_ACCMODE == os.O_RDWR and not flags & os.O_APPEND:
                    writable.add(descriptor)
    for descriptor in writable and writable - _held_by(dataset):
        del offsets[descriptor]
    return offsets


def reopen(offsets: dict[int, Offset]) -> None:
    """In the forked process: open each file anew under its old descriptor, even a deleted one."""
    for descriptor, offset in offsets.items():
        import fcntl

        with suppress(OSError):  # It has been closed since.
            if not os.path.samestat(os.fstat(descriptor), offset.file):
                continue
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            flags &= os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_DIRECT
            own = os.open(f"{_DESCRIPTORS}/{descriptor}", flags)
            try:
                os.lseek(own, offset.position, os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
            finally:
                os.close(own)


def _held_by(dataset: Any) -> set[int]:
    held = set()
    for path, part in search(dataset):
        is_file = issubclass(type(part), io.FileIO | io.BufferedRandom | io.TextIOWrapper)
        if is_file and not path.startswith("@"):  # A module's variable is more likely a log.
            with suppress(OSError, ValueError):
                held.add(part.fileno())
    return held
