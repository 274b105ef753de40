"""Noticing that a stream with no state reads on in a file, past rows that were read ahead.

Those rows cannot be put back: a text file that is iterated does not even tell its position. Most
streams that hold a file start over in it, and lose nothing. They show it by a call of `seek`, or
by standing no further on than before. One that they write to, such as a log, holds no rows.
"""

import gc
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

from seekloader.objects.walk import attributes_of, objects_in
from seekloader.streams.attributes import RewindableIterator, values_of

_DEEPEST = 4  # as from a generator to a DictReader, its reader and its file
_CLEARING_CALLS = {"seek", "write", "writelines"}


def files_of(dataset: Any) -> list[Any]:
    """Those that it holds or iterates. None if it has an iterator that takes their rows back."""
    if RewindableIterator in map(type, values := values_of(dataset)):
        return []
    found = objects_in(values, _iterators_in, _DEEPEST)
    return [part for part in found if issubclass(type(part), io.IOBase)]


def read_on(files: list[Any], read: Callable[[], bool]) -> list[Any]:
    """Those of `files` that `read` takes from where they stand, which is not their start.

    It says whether it has come to the stream's end. A file that was at its own has not moved then.
    """
    before = {file: position for file in files if (position := _position(file, settle=True))}
    watched = [file for file in before if _CLEARING_CALLS.isdisjoint(vars(file))]
    calls = list(product(watched, _CLEARING_CALLS))

    def clear(file: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        before.pop(file, None)
        return getattr(type(file), name)(file, *args, **kwargs)

    try:
        for file, name in calls:
            setattr(file, name, partial(clear, file, name))
        has_ended = read()
    finally:
        for file, name in calls:
            vars(file).pop(name, None)
    now = {file: _position(file) for file in watched if file in before and not file.closed}
    moved = 0 if has_ended else 1  # at least
    return [file for file, at in now.items() if at is None or at - before[file] >= moved]


def _iterators_in(holder: Any) -> Iterator[tuple[int, Any]]:
    if not issubclass(type(holder), io.IOBase):
        parts = [*gc.get_referents(holder), *(value for _, value in attributes_of(holder))]
        yield from enumerate(part for part in parts if issubclass(type(part), Iterator))


def _position(file: Any, settle: bool = False) -> int | None:
    """None for a text file that has been iterated since it was last settled."""
    with suppress(OSError, ValueError):  # Or it is closed, or a pipe.
        if file.readable():
            if settle:
                file.flush()
            return int(file.tell())
    return None
