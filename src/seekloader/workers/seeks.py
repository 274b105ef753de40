"""Noticing that concurrent reads share the position of a file, and would get each other's bytes.

The guard reports the calls that it sees. Nothing shows that a lock is held, so there are two rules:

- From a seek until it ends a read or lets go of a lock, a thread has the file to itself. This needs
  no sight of the reading, which `pickle.load` does in C.
- A read must not read on in a file in which another has sought since it did. This covers tasks,
  which share a thread, and a lock that had nothing to do with the file, such as a log's.
"""

import threading
import traceback
from types import FrameType
from typing import Any

from seekloader.objects.walk import attributes_of

LOCK_TYPES = _LOCK, _RLOCK = type(threading.Lock()), type(threading.RLock())


class _Thread(threading.local):
    def __init__(self) -> None:
        self.files: list[Any] = []
        """Those in which it has sought, since it last let go of a lock."""


_THREAD = _Thread()
_HOLDERS: dict[int, list[Any]] = {}
"""By a file's id, the `files` of the thread that has it to itself."""
_LAST_SEEKERS: dict[int, "Seeker"] = {}
OVERTAKEN: set["Seeker"] = set()
"""Those in whose `file` another has sought since. It is empty unless reads share a file."""


class Seeker:
    """One read, with the file in which it has sought last."""

    file: Any = None

    def seek(self, file: Any, frame: FrameType) -> bool:
        """Note a seek that `frame` is about to make, and say whether it is safe."""
        own = _THREAD.files
        if (holder := _HOLDERS.get(id(file))) is not own:
            holder = _HOLDERS.setdefault(id(file), own)
            if holder is own:
                own.append(file)
            elif not _has_a_lock(frame):
                return False
        self.forget()
        if (last := _LAST_SEEKERS.get(id(file))) is not None:
            OVERTAKEN.add(last)
            if last.file is not file:  # It has moved on meanwhile.
                OVERTAKEN.discard(last)
        self.file, _LAST_SEEKERS[id(file)] = file, self
        return True

    def forget(self) -> None:
        """It relies on no position any more."""
        file, self.file = self.file, None
        if _LAST_SEEKERS.get(id(file)) is self:
            _LAST_SEEKERS.pop(id(file), None)
        OVERTAKEN.discard(self)


def release_files() -> None:
    """This thread no longer needs any file to itself."""
    files = _THREAD.files
    while files:
        _HOLDERS.pop(id(files[-1]), None)
        files.pop()


def _has_a_lock(frame: FrameType) -> bool:
    """Whether a lock that this thread's code can name is held, presumably by this thread.

    The file's holder may have left a `with lock` by an exception, which shows no call, or may have
    sought while it opened the file, before any other read could have it.
    """
    for caller, _ in traceback.walk_stack(frame):
        if caller.f_globals.get("__package__") == __package__:  # From here on, they are our own.
            break
        values = list(caller.f_locals.values())
        values += [value for each in values for _, value in attributes_of(each)]
        for value in (*values, *list(caller.f_globals.values())):
            kind = type(value)
            if (kind is _LOCK and value.locked()) or (kind is _RLOCK and value._is_owned()):
                return True
    return False
