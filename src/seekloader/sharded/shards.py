"""One source's list of shards: what each is called, and how a state recognises the list.

States hold digests of these names, so the name of a shard must never change.
"""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import cached_property, partial
from itertools import combinations, islice
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from seekloader.errors import START_OVER, StateError
from seekloader.objects.tables import without_shared_folder
from seekloader.orders.keys import derive_key

_ITEMS, _DEPTH, _TEXT = 8, 3, 1024
_PARTS, _FOLDERS = 24, 12
_NUMBERS_SHOWN = 256
_TABLE_PROTOCOLS = ("__dataframe__", "__arrow_c_stream__")
_NUMBERS = (int, float, range, slice, np.generic, type(None))


@dataclasses.dataclass(frozen=True, eq=False)
class ShardList:
    """One source of a stream: the arguments of `ShardedStream` that decide its samples."""

    shards: Sequence[Any]
    read: Callable[[Any], Any]
    transform: Callable[[Any], Any] | None
    shuffle: bool
    window: int | None
    """None if it is to be chosen with the lanes."""
    seed: int | None = None
    """That of a Hugging Face stream's own stages."""
    held: int | None = None
    """The buffer of such a stream's shuffle: how many samples a process's windows are to hold."""

    def key(self, seed: int, epoch: int, number: int) -> int:
        """Decides all that is random about it, as source `number` of a stream."""
        key = derive_key(seed, epoch, "lanes", number)
        return key if self.seed is None else derive_key(key, self.seed)

    @cached_property
    def summary(self) -> str:
        return _summary(self.shards)

    @cached_property
    def details(self) -> str:
        return _details(self.shards)

    @cached_property
    def traits(self) -> "Traits":
        return Traits.of(self.shards[0], self.read)

    def open(self, shard: Any) -> Any:
        """What `read` gives for it."""
        samples = self.read(shard)
        if isinstance(samples, str | bytes | Mapping) or samples is None:
            raise TypeError(f"read must yield samples, but returned a {type(samples).__name__}")
        kind = type(samples)
        if hasattr(kind, "columns") and any(hasattr(kind, name) for name in _TABLE_PROTOCOLS):
            raise TypeError(
                f"read returned a {kind.__name__}, whose items are its columns. Return its rows: "
                'to_pylist() gives those of Arrow, and to_dict("records") those of pandas'
            )
        return samples

    def all_empty(self) -> ValueError:
        return ValueError(
            f"An endless stream needs samples, but none of its {len(self.shards)} shards has any: "
            f"{name_of(self.shards[0])!r}, for one."
        )

    def check_names(self, size: int, summary: str, appended: bool, which: str) -> None:
        """Raise unless a state's `size` shards are these or, if `appended`, the first of these."""
        shards = self.shards
        if summary == self.summary and size == len(shards):
            return
        advice = "Pass the shards of the saved run, in their order."
        if (found := _difference(shards, size, summary)) is None:
            if appended:
                return
            found = f"those from {name_of(shards[size])!r} on are new"
            advice = "To take them in, call load_state_dict(state, appended=True)."
        raise StateError(
            f"This state was saved for another list of shards: {which} had {size} and has "
            f"{len(shards)}, and {found}. {advice} {START_OVER}"
        )

    def check_details(self, size: int, details: str) -> None:
        """The same for what the names leave out."""
        if details != (self.details if size == len(self.shards) else _details(self.shards[:size])):
            raise StateError(
                "This state was saved for another list of shards: each begins as it did, such as "
                f"{name_of(self.shards[0])!r}, but some go on with other items. Pass the shards "
                f"of the saved run, with their items in the same order. {START_OVER}"
            )


def is_sequence(samples: Any) -> bool:
    """Whether its samples can be had by their numbers. One with `keys` is indexed by those."""
    kind = type(samples)
    if issubclass(kind, IterableDataset | Iterator) or hasattr(kind, "keys"):
        return False
    has_items = getattr(kind, "__getitem__", None) not in (None, Dataset.__getitem__)
    return has_items and hasattr(kind, "__len__")


def row_of(samples: Any, row: int) -> Any:
    """An array's row is copied: it is read here and now, may be written to, and travels alone."""
    sample = samples[row]
    if type(samples) is torch.Tensor:
        return sample.clone()
    is_view = isinstance(sample, np.memmap) or type(samples) is type(sample) is np.ndarray
    return np.array(sample) if is_view else sample


def name_of(shard: Any, depth: int = _DEPTH, whole: bool = False) -> str:
    """Text that is the same in every process: it has no address in it, and no set's order.

    It has only the first items of a list, unless it is to be `whole`.
    """
    if isinstance(shard, str):
        return shard[:_TEXT]
    if isinstance(shard, _NUMBERS):
        return str(shard)
    if isinstance(shard, bytes):
        return repr(shard[:_TEXT])
    if isinstance(shard, os.PathLike):
        return os.fsdecode(shard)
    if not depth:
        return type(shard).__name__
    if isinstance(shard, np.ndarray | torch.Tensor):
        shard = shard.reshape(-1)
        return _listed(shard[_shown(shard, whole)].tolist(), len(shard), depth, whole)
    if isinstance(shard, Set):
        shard = sorted(name_of(part, depth - 1, whole) for part in shard)
    if isinstance(shard, list | tuple):
        return _listed(shard[_shown(shard, whole)], len(shard), depth, whole)
    parts = _fields(shard, whole)
    fields = sorted((str(key), name_of(part, depth - 1, whole)) for key, part in parts)
    return f"{type(shard).__name__}({', '.join(map('='.join, fields))})"


def _shown(items: Any, whole: bool) -> slice:
    """A long run of numbers may be the data itself. Some from all over it will do."""
    if not whole:
        return slice(_ITEMS)
    if len(items) <= _NUMBERS_SHOWN or not isinstance(items[0], Number | torch.Tensor):
        return slice(None)
    stride = len(items) // _NUMBERS_SHOWN
    return slice((len(items) - 1) % stride, None, stride)


def _listed(shown: Sequence[Any], count: int, depth: int, whole: bool) -> str:
    more = [f"... {count} in all"] if count > len(shown) else []
    return f"({', '.join([*(name_of(part, depth - 1, whole) for part in shown), *more])})"


def _fields(shard: Any, whole: bool) -> list[tuple[Any, Any]]:
    if isinstance(shard, Mapping):
        return list(islice(shard.items(), None if whole else 4 * _ITEMS))
    if dataclasses.is_dataclass(shard):
        return [(f.name, getattr(shard, f.name)) for f in dataclasses.fields(shard) if f.compare]
    names = [name for name in getattr(shard, "__dict__", ()) if name[0] != "_"]
    # A class written in C, such as a fragment of Arrow's, shows its file only as a property.
    names = names or [name for name in (*getattr(shard, "__slots__", ()), "path") if name[0] != "_"]
    return [(name, getattr(shard, name)) for name in names if hasattr(shard, name)]


def file_size(shard: Any) -> int:
    """The bytes of the local file that a shard is, or begins with. -1 if there is none."""
    path = shard[0] if isinstance(shard, tuple | list) and shard else shard
    is_file = isinstance(path, str | os.PathLike) and os.path.isfile(path)
    return os.path.getsize(path) if is_file else -1


def _summary(shards: Sequence[Any]) -> str:
    """A digest of the names, and then a byte for each part of the list, to find a difference by.

    The folder that all shards share is left out, so that the data may move.
    """
    names = list(map(name_of, shards))
    parts = ([name[name.rfind("/") + 1 :] for name in names[part]] for part in _parts(len(names)))
    return _digest(without_shared_folder(names), 8) + "".join(_digest(p, 1) for p in parts)


def _details(shards: Sequence[Any]) -> str:
    """A digest of the whole names, or nothing if the summary leaves nothing out."""
    if isinstance(shards, range):
        return ""
    names = [name_of(shard, whole=True) for shard in shards]
    return "" if names == list(map(name_of, shards)) else _digest(without_shared_folder(names), 8)


def _difference(shards: Sequence[Any], count: int, saved: str) -> str | None:
    """How the first `count` of `shards` differ from those whose summary is `saved`, if they do."""
    if len(shards) >= count and _summary(shards[:count]) == saved:
        return None
    for number, part in enumerate(_parts(count)):
        names = list(map(name_of, shards[part]))
        if not names:
            return f"those after {name_of(shards[-1])!r} are missing"
        if _digest([n[n.rfind("/") + 1 :] for n in names], 1) != saved[16 + 2 * number :][:2]:
            if part.stop - part.start == 1:
                return f"shard {part.start}, {names[0]!r}, was another"
            return f"the first change is among {names[0]!r} to {names[-1]!r}"
    return f"the shards from {name_of(shards[0])!r} on were others, or in other folders"


class Traits(NamedTuple):
    """What tells sources apart whose shards have the same names. It may change when data moves."""

    size: int
    """Of the first shard's file."""
    words: str
    """Four digits each for the name of `read`, and for that shard's folders from the innermost."""

    @classmethod
    def of(cls, shard: Any, read: Any) -> "Traits":
        given = [*read.args, *read.keywords.values()] if isinstance(read, partial) else []
        read = read.func if isinstance(read, partial) else read
        function = name_of([name_of(getattr(read, "__qualname__", read), 1), *given], 1)
        folders = name_of(shard).split("/")[-2::-1][:_FOLDERS]
        return cls(file_size(shard), "".join(_digest([word], 2) for word in (function, *folders)))

    @property
    def portable(self) -> str:
        """Without the folders of a local file, which each rank may have elsewhere."""
        return self.words if self.size < 0 else f"{self.words[:4]} {self.size}"

    def likeness(self, other: "Traits") -> int:
        """An equal size counts for more than all words."""
        starts = range(0, min(len(self.words), len(other.words)), 4)
        words = sum(self.words[at : at + 4] == other.words[at : at + 4] for at in starts)
        return words + 4 * _FOLDERS * (self.size == other.size >= 0)


def check_order(
    sources: Sequence[ShardList], traits: list[Traits], sizes: list[int], names: list[str]
) -> None:
    """Data may move, so other traits prove nothing, unless they fit better with two exchanged."""

    def gain(now: int, then: int) -> int:
        if then >= len(traits):
            return 0
        likeness = traits[then].likeness
        return likeness(sources[now].traits) - likeness(sources[then].traits)

    changed = [n for n, source in enumerate(sources) if traits[n : n + 1] != [source.traits]]
    for one, other in combinations(changed, 2):
        swapped = one < len(traits) and gain(one, other) + gain(other, one) > 0
        if swapped and _difference(sources[other].shards, sizes[one], names[one]) is None:
            first, second = (name_of(sources[n].shards[0]) for n in (one, other))
            raise StateError(
                f"This state was saved with the sources in another order: source {one} "
                f"({first!r}) and source {other} ({second!r}) have shards of the same names, but "
                "their sizes, folders or read functions have changed places. Mix them in the order "
                f"of the saved run. {START_OVER}"
            )


def ranking(sources: Sequence[ShardList]) -> list[int]:
    """The sources, with those of the same names in an order that no mount point changes."""
    keys = [(s.summary, s.traits.portable, s.traits.words) for s in sources]
    return sorted(range(len(keys)), key=keys.__getitem__)


def _parts(count: int) -> list[slice]:
    size = -(-count // _PARTS)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _digest(names: list[str], size: int) -> str:
    text = "\0".join(names).encode(errors="backslashreplace")
    return hashlib.blake2b(text, digest_size=size).hexdigest()
