"""An iterator that a stream holds from pass to pass, made to take back what was read ahead."""

import gc
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FrameType, FunctionType, MethodType
from typing import Any

from seekloader.errors import StateError
from seekloader.objects.values import copy_of

_LINKS = (Iterator, FrameType, MethodType, FunctionType, CellType, partial, tuple)
_MOST_LINKS = 1000


class RewindableIterator:
    """Stands in for the iterator in the dataset's attribute."""

    def __init__(self, iterator: Iterator[Any], dataset: Any) -> None:
        self._iterator, self._dataset = iterator, dataset
        self._waiting: deque[Any] = deque()
        self._given: deque[Any] = deque()
        self.taken = 0
        self.recording = self.asked = False
        self.lost = False
        """Whether rows are gone from it, which matters only if it is read again."""

    def __iter__(self) -> "RewindableIterator":
        return self

    def __next__(self) -> Any:
        if self.lost:
            raise StateError(
                f"{type(self._dataset).__name__} reads on in an iterator from a pass that was left "
                "early, and the rows that the loader had read ahead cannot be put back. Make the "
                "iterator in __init__, and let it change no attribute of the dataset. Or give the "
                "dataset state_dict() and load_state_dict()."
            )
        self.asked = True
        item = self._waiting.popleft() if self._waiting else next(self._iterator)
        if self.recording:
            self.taken += 1
            kept = item
            with suppress(Exception):  # A copy, since the stream may change it in place.
                kept = item if type(item) in (int, str) else copy_of(item, shared=self._dataset)
            self._given.append(kept)
        return item

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._iterator, name)

    def close(self) -> None:
        """A `yield from` calls this when its pass is left, which ends a generator for good."""
        if hasattr(self._iterator, "close"):
            self._iterator.close()
            self._waiting.clear()
            self._given.clear()

    def stands_for(self, iterator: Any) -> bool:
        return self._iterator is iterator

    def forget_before(self, taken: int) -> None:
        while len(self._given) > self.taken - taken:
            self._given.popleft()

    def go_back(self, taken: int) -> None:
        while self.taken > taken and self._given:
            self._waiting.appendleft(self._given.pop())
            self.taken -= 1

    def reaches(self, ids: set[int]) -> bool:
        """Whether its code has one of these objects at hand."""
        found: list[Any] = [self._iterator]
        for link in found:  # grows as it goes
            parts = gc.get_referents(link)
            if not ids.isdisjoint(map(id, parts)):
                return True
            if len(found) < _MOST_LINKS:
                found += [part for part in parts if isinstance(part, _LINKS)]
        return False


def can_be_held(value: Any) -> bool:
    """Python's own iterators, such as generators. Others may have ways to start over."""
    return type(value).__module__ in ("builtins", "itertools") and isinstance(value, Iterator)
