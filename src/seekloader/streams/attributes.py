"""What reading changes in a dataset that has no state to show it. Nothing here is ever saved."""

import copy
import gc
import io
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from seekloader.errors import MAX_COUNT, StateError
from seekloader.objects.generators import (
    get_state,
    is_generator,
    is_owned_generator,
    same_state,
    set_state,
)
from seekloader.objects.values import copy_of, same
from seekloader.objects.walk import SCALAR_TYPES, datasets_in
from seekloader.sources.fingerprints import fingerprint

_CONTAINERS = (list, dict, set, deque)
_LARGEST_ARRAY = 2**20
_MISSING = object()
_MOST_AHEAD, _MOST_AHEAD_IF_COSTLY = 64, 8  # chunks
_LONGEST = 4096  # entries of a container that is copied for each chunk
_LINKS = (Iterator, FrameType, MethodType, FunctionType, CellType, partial, tuple)
_MOST_LINKS = 1000


def memory_of(dataset: Any) -> list[Any]:
    """A summary of the attributes, to tell whether a pass changes them."""
    return [*map(_summary, values_of(dataset))]


def holds_iterator(dataset: Any) -> bool:
    """Whether it may read from something that cannot be rewound, such as a generator."""
    return any(isinstance(value, Iterator) for value in values_of(dataset))


def iterators_of(dataset: Any) -> list[Any]:
    """Those that it holds, but for files. What a pass takes from one does not show."""
    found = (value for value in values_of(dataset) if isinstance(value, Iterator))
    return [value for value in found if not isinstance(value, io.IOBase | Dataset)]


def values_of(dataset: Any) -> list[Any]:
    return [value for part in datasets_in(dataset) for value in _attributes(part).values()]


class PeekUndo:
    """A dataset's attributes as a pass begins, to undo a look at its first batch."""

    def __init__(self, dataset: Any) -> None:
        self.datasets_in = [(part, _attributes(part)) for part in datasets_in(dataset)]
        values = (value for _, held in self.datasets_in for value in held.values())
        self._contents = [(value, _summary(value), _content(value)) for value in values]
        self._assigned: list[tuple[Any, str, Any, Any]] = []
        self._altered: list[tuple[Any, Any]] = []

    def compare(self) -> None:
        """Note what reading has changed so far. What the program changes later is to stay."""
        self._assigned = [
            (part, name, before.get(name, _MISSING), value)
            for part, before in self.datasets_in
            for name, value in _attributes(part).items()
            if value is not before.get(name, _MISSING)
        ]
        self._altered = [
            (value, content)
            for value, summary, content in self._contents
            if content is not None and _summary(value) != summary
        ]

    def restore(self) -> None:
        for part, name, before, after in self._assigned:
            _put_back(vars(part), name, before, after)
        for value, content in self._altered:
            _fill(value, content)


class RewindableIterator:
    """Stands in for an iterator in a dataset's attribute, to take back what was read ahead."""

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


def _is_builtin_iterator(value: Any) -> bool:
    """Python's own iterators, such as generators. Others may have ways to start over."""
    return type(value).__module__ in ("builtins", "itertools") and isinstance(value, Iterator)


class AttributeLog:
    """A dataset's attributes after each recent chunk, to take back what was read ahead.

    Its own generators and its short lists, dicts, sets and deques count with their contents. In
    the loop's process, so do long ones that reading uses up, and the iterators that it holds.
    """

    def __init__(self, dataset: Any, in_worker: bool) -> None:
        self._dataset, self._in_worker = dataset, in_worker
        self._held = [getattr(part, "__dict__", {}) for part in datasets_in(dataset)]
        self._iterators: list[RewindableIterator] = []
        self._lengths: dict[int, int] | None = None  # of long containers, by id
        self._shrunk: set[int] = set()
        self._wrap_iterators()
        self._at_start = set(self._iterators)
        self._others = _others(dataset)
        self._first = self._now()
        self._seen: deque[tuple[int, _Moment]] = deque([(0, self._first)])
        self.needed = MAX_COUNT
        """The moments from this chunk on are kept, however many they are."""

    def _wrap_iterators(self) -> None:
        for held in () if self._in_worker else self._held:
            for name, value in list(held.items()):
                if _is_builtin_iterator(value):
                    known = (each for each in self._iterators if each.stands_for(value))
                    value = held[name] = next(known, None) or RewindableIterator(
                        value, self._dataset
                    )
                if type(value) is RewindableIterator and value not in self._iterators:
                    value.recording, value.asked = True, False
                    self._iterators.append(value)

    def _now(self) -> "_Moment":
        attributes = [held.copy() for held in self._held]
        values = [v for held in attributes for v in held.values() if type(v) not in SCALAR_TYPES]
        long = () if self._in_worker else self._long_in_use(values)
        contents = {id(v): (v, _content(v)) for v in values if _is_followed(v) or id(v) in long}
        return _Moment(attributes, contents, {each: each.taken for each in self._iterators})

    def _long_in_use(self, values: list[Any]) -> set[int]:
        """The ids of the long containers that this pass has taken from, or has just made."""
        before = self._lengths
        now = {id(v): len(v) for v in values if type(v) in _CONTAINERS and len(v) > _LONGEST}
        self._lengths = now
        if before is None or not now:
            return set()
        self._shrunk.update(key for key, length in now.items() if length < before.get(key, 0))
        return self._shrunk | (now.keys() - before.keys())

    def note(self, chunks: int) -> None:
        if self._iterators and any(each.asked for each in self._iterators):
            self._wrap_iterators()  # One that has run out may have been replaced.
        self._seen.append((chunks, self._now()))
        most = _MOST_AHEAD_IF_COSTLY if self._iterators or self._shrunk else _MOST_AHEAD
        while len(self._seen) > most and self._seen[0][0] < self.needed:
            self._seen.popleft()
        for each in list(self._iterators):
            oldest = self._seen[0][1]
            each.forget_before(oldest.taken.get(each, 0))
            if each in oldest.taken and not any(m.holds(each) for _, m in self._seen):
                self._iterators.remove(each)

    def stop(self) -> None:
        """The pass reads no more. What others take from its iterators is theirs."""
        for each in self._iterators:
            each.recording = False

    @property
    def has_moved(self) -> bool:
        """Whether the reads so far have changed anything."""
        return self._first.has_moved(self._seen[-1][1])

    def moved_after(self, chunks: int) -> Callable[[], bool] | None:
        """None unless the read that followed these chunks has changed something.

        Otherwise, what tells whether the dataset stands where that read has left it.
        """
        moments = [found for count, found in self._seen if count in (chunks, chunks + 1)]
        if len(moments) < 2:
            return None
        then, later = moments[0], moments[-1]
        if then.taken != later.taken:
            return lambda: all(each.taken == taken for each, taken in later.taken.items())
        if not then.has_moved(later):
            return None
        numbers, sizes = [], []
        for held, before, after in zip(self._held, then.attributes, later.attributes, strict=True):
            for name, value in after.items():
                if type(value) in (int, str) and before.get(name) is not value:
                    numbers.append((held, name, value))
                elif type(value) in _CONTAINERS and id(value) in later.contents:
                    sizes.append((held, name, len(later.contents[id(value)][1])))
        return lambda: (
            all(same(held.get(name), value) for held, name, value in numbers)
            and all(len(held.get(name) or ()) == size for held, name, size in sizes)
        )

    def go_back(self, chunks: int) -> None:
        """What cannot be put back into an iterator makes it raise, if it is read again."""
        then = next((found for count, found in self._seen if count == chunks), None)
        if then is None:
            for each in self._iterators:
                each.lost |= chunks < self._seen[0][0]
            return
        latest, now = self._seen[-1][1], self._now()
        ahead = [each for each, taken in latest.taken.items() if taken > then.taken.get(each, 0)]
        used = {key for key in then.contents if then.differs(latest, key)}
        fits = True
        if used or not then.same_attributes(latest):
            # What an iterator's own code has changed would have to stay, and the rest to go.
            ids = used | {*map(id, datasets_in(self._dataset))}
            fits = not any(each.reaches(ids) for each in ahead)
            fits = fits and self._restore(then, latest, now)
        for each in ahead:
            each.lost |= not fits or each.reaches({*map(id, ahead)})
            each.go_back(then.taken.get(each, 0))
        self._wrap_iterators()
        for each in self._iterators:
            # The pass has made it, and may have read it by another name.
            each.lost |= each not in self._at_start and not each.asked
        self.stop()

    def go_to_start(self, chunks: int) -> bool:
        """From where `go_back(chunks)` has led, if that can be done."""
        then = next(found for count, found in self._seen if count == chunks)
        for each in self._iterators:  # What they gave at first has not been kept.
            each.lost |= self._seen[-1][1].taken.get(each) != then.taken.get(each)
        if self._shrunk:
            raise StateError(
                f"{type(self._dataset).__name__} starts over in part and uses up a container of "
                f"over {_LONGEST} entries. After a pass that was left at a new batch size, it "
                "cannot be put back to the row where that was, and would repeat some. Give the "
                "dataset state_dict() and load_state_dict()."
            )
        return not self._iterators and self._restore(self._first, then, self._now())

    def _restore(self, then: "_Moment", latest: "_Moment", now: "_Moment") -> bool:
        """Unless more has changed than these, which would then no longer fit."""
        values = values_of(self._dataset)
        iterators = (value for value in values if isinstance(value, Iterator))
        if not (self._iterators or all(isinstance(value, io.IOBase) for value in iterators)):
            return False
        changed = {key for key, seen in _others(self._dataset) if (key, seen) not in self._others}
        changed -= {
            id(v) for v in values if type(v) is RewindableIterator or _is_builtin_iterator(v)
        }
        if not all(key in now.contents and now.differs(self._first, key) for key in changed):
            return False
        used = [key for key in then.contents if then.differs(latest, key)]
        if any(
            key in latest.contents and latest.differs(now, key)
            for key in used
            if key in now.contents
        ):
            return False  # The program has changed it since.
        for key in used:
            _fill(*then.contents[key])
        for held, before, after in zip(self._held, then.attributes, latest.attributes, strict=True):
            for name, value in after.items():
                _put_back(held, name, before.get(name, _MISSING), value)
        return True


class _Moment(NamedTuple):
    attributes: list[dict[str, Any]]
    contents: dict[int, tuple[Any, Any]]
    """By id, each followed value with what it holds."""
    taken: dict[RewindableIterator, int]

    def holds(self, value: Any) -> bool:
        return any(each is value for held in self.attributes for each in held.values())

    def has_moved(self, later: "_Moment") -> bool:
        used = any(self.differs(later, key) for key in self.contents)
        return used or self.taken != later.taken or not self.same_attributes(later)

    def same_attributes(self, other: "_Moment") -> bool:
        ours, theirs = ([id(v) for h in m.attributes for v in h.values()] for m in (self, other))
        return ours == theirs

    def differs(self, other: "_Moment", key: int) -> bool:
        if key not in other.contents:
            return True
        (value, ours), (_, theirs) = self.contents[key], other.contents[key]
        if not isinstance(value, _CONTAINERS):
            return not same_state(ours, theirs)
        if isinstance(value, dict):
            ours, theirs = ([*held, *held.values()] for held in (ours, theirs))
        return [*map(id, ours)] != [*map(id, theirs)]


def _is_followed(value: Any) -> bool:
    return len(value) <= _LONGEST if type(value) in _CONTAINERS else is_owned_generator(value)


def _fill(value: Any, content: Any) -> None:
    if is_generator(value):
        set_state(value, content)
    elif isinstance(value, _CONTAINERS):
        value.clear()
        (value.extend if isinstance(value, list | deque) else value.update)(content)
    else:
        value[...] = content


def _put_back(attributes: dict[str, Any], name: str, before: Any, after: Any) -> None:
    if attributes.get(name, _MISSING) is after:  # Else the program has set it since.
        attributes[name] = before
        if before is _MISSING:
            del attributes[name]


def _others(dataset: Any) -> list[Any]:
    return [(id(v), _summary(v)) for v in values_of(dataset) if type(v) not in SCALAR_TYPES]


def _attributes(part: Any) -> dict[str, Any]:
    return dict(getattr(part, "__dict__", {}))


def _summary(value: Any) -> Any:
    if is_owned_generator(value):
        return fingerprint([get_state(value)], whole=True)
    if isinstance(value, set | deque):
        return len(value)
    if isinstance(value, list) and value and isinstance(value[0], Dataset):
        return [*map(id, value)]
    if isinstance(value, list | dict):
        return len(value), fingerprint([value])
    if isinstance(value, int | float | np.ndarray | torch.Tensor):
        return fingerprint([value])
    return None


def _content(value: Any) -> Any:
    if is_owned_generator(value):
        return get_state(value)
    if isinstance(value, _CONTAINERS):
        return copy.copy(value)
    if type(value) is np.ndarray and value.size <= _LARGEST_ARRAY:
        return value.copy()
    if type(value) is torch.Tensor and value.numel() <= _LARGEST_ARRAY and not value.is_shared():
        return value.detach().clone()
    return None
