"""The backlog: rows that an earlier run was handed and did not commit. They come before all others.

It holds the rows of all ranks, so nothing that is done at every step may cost by its length. It is
therefore made of parts, each a range of a list or of an epoch. Such an epoch is the one that dealt
the rows, so nothing that happens to the order later can change them.
"""

import zlib
from base64 import b85decode, b85encode
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from seekloader.orders.edits import Version, origin_of, thinned_range
from seekloader.orders.keys import Indices
from seekloader.orders.order import NativeOrder, PureEpoch, among

_ROW_BYTES = 8  # of an index in a state
_FEW_ROWS = 16
_MAX_BITMAP_BYTES = 2**24


class Bitmap(NamedTuple):
    """Rising positions, as compressed bits from the `first` on."""

    first: int
    text: str

    @classmethod
    def of(cls, positions: Indices) -> "Bitmap":
        first = int(positions[0])
        bits = np.zeros(positions[-1] - first + 1, np.bool_)
        bits[positions - first] = True
        return cls(first, b85encode(zlib.compress(np.packbits(bits).tobytes())).decode())


@lru_cache(maxsize=32)  # The states of all ranks may hold the same.
def _positions_of(bitmap: Bitmap) -> Indices:
    try:
        packed = zlib.decompressobj().decompress(b85decode(bitmap.text), _MAX_BITMAP_BYTES)
    except zlib.error as error:
        raise ValueError from error
    return bitmap.first + np.flatnonzero(np.unpackbits(np.frombuffer(packed, np.uint8)))


class LazyEpoch:
    """An epoch that is made only if its rows are asked for."""

    def __init__(self, make: Callable[[], PureEpoch] | PureEpoch) -> None:
        self._made = make
        self.compared: tuple[NativeOrder | None, dict[Any, bool]] = None, {}
        """The last other order that was checked, and for which parts it has the same rows."""

    def get(self) -> PureEpoch:
        if not isinstance(made := self._made, PureEpoch):
            made = self._made = made()
        return made


@dataclass(frozen=True)
class EpochRows:
    """The rows of an epoch, or those at some of its positions."""

    number: int
    version: Version
    bitmap: Bitmap | None
    epoch: LazyEpoch = field(compare=False)
    order: NativeOrder | None = field(compare=False, default=None)
    """What the epoch is made of, if that is known without making it."""

    @classmethod
    def of(cls, epoch: PureEpoch) -> "EpochRows":
        order, version = origin_of(epoch)
        return cls(epoch.epoch, version, None, LazyEpoch(epoch), order)

    @cached_property
    def chosen(self) -> Indices | None:
        return self.bitmap and _positions_of(self.bitmap)

    @cached_property
    def ends(self) -> Indices:
        ends = self.epoch.get().ends
        return ends if self.chosen is None else np.unique(np.searchsorted(self.chosen, ends))

    def positions(self, picks: range) -> Indices:
        places = picks.start + picks.step * np.arange(len(picks), dtype=np.int64)
        return places if self.chosen is None else self.chosen[places]

    def take(self, picks: range) -> list[Any]:
        epoch, positions = self.epoch.get(), self.positions(picks)
        if positions[-1] >= epoch.length:
            raise ValueError(f"The state has open rows past the end of epoch {self.number}.")
        rows: list[int] = epoch.order.indices(epoch.seed, epoch.epoch, positions).tolist()
        return rows


@dataclass(frozen=True, eq=False)
class ListedRows:
    rows: tuple[Any, ...]
    ends: Indices

    def take(self, picks: range) -> list[Any]:
        return list(self.rows[picks.start : picks.stop : picks.step])


@dataclass(frozen=True)
class UnsavedRows:
    """Rows that a state leaves out. It has their number, so the steps after them can be found.

    They are the last `size` of the backlog that a run had at `step`, less the first `excluded` rows
    that it has excluded.
    """

    step: int
    excluded: int
    size: int
    batches: int

    @property
    def ends(self) -> Indices:
        return np.arange(self.size - self.batches, self.size) + 1

    def take(self, picks: range) -> list[Any]:
        raise ValueError(
            "This step had open rows of an earlier run, which the state no longer holds. Look it "
            "up in an earlier checkpoint."
        )


class Part(NamedTuple):
    source: EpochRows | ListedRows | UnsavedRows
    picks: range

    @property
    def rows(self) -> list[Any]:
        return self.source.take(self.picks)

    @property
    def ends(self) -> Indices:
        """Where its batches end, if the sampler makes its own."""
        if not (ends := self.source.ends).size:
            return ends
        first, last = np.searchsorted(ends, [self.picks.start + 1, self.picks.stop])
        return np.append(ends[first:last] - self.picks.start, len(self.picks))

    def listed(self, convert: Callable[[list[Any]], Any] = list) -> "Part":
        return Part(ListedRows(tuple(convert(self.rows)), self.ends), range(len(self.picks)))

    def only(self, places: Indices) -> "Part":
        """With the rows at these rising places in it."""
        source, picks = self
        if not places.size or places[-1] - places[0] < len(places):
            return Part(source, picks[places[0] : places[-1] + 1] if places.size else range(0))
        if isinstance(source, EpochRows):
            bitmap = Bitmap.of(source.positions(picks)[places])
            return Part(replace(source, bitmap=bitmap), range(len(places)))
        rows, ends = self.rows, np.unique(np.searchsorted(places, self.ends))
        kept = tuple(rows[place] for place in places.tolist())
        return Part(ListedRows(kept, ends[ends > 0]), range(len(places)))


class Backlog:
    """A value. It is true even if it is empty: ask for its `size`."""

    def __init__(self, parts: Iterable[Part] = ()) -> None:
        self.parts = tuple(part for part in parts if part.picks)
        self._starts = [0, *accumulate(len(part.picks) for part in self.parts)]
        self.size = self._starts[-1]

    @classmethod
    def of(cls, rows: Sequence[Any], sizes: Sequence[int] = ()) -> "Backlog":
        """`sizes` are those of their batches, if the sampler makes its own."""
        source = ListedRows(tuple(rows), np.cumsum(sizes, dtype=np.int64))
        return cls([Part(source, range(len(rows)))])

    def __add__(self, other: "Backlog") -> "Backlog":
        return Backlog(self.parts + other.parts)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Backlog) or self.size != other.size:
            return False
        if self.merged_parts() == other.merged_parts():
            return True
        known = self.is_known and other.is_known
        return known and (self.rows, self.sizes) == (other.rows, other.sizes)

    def __hash__(self) -> int:
        return self.size

    @property
    def is_known(self) -> bool:
        return not any(isinstance(part.source, UnsavedRows) for part in self.parts)

    @property
    def rows(self) -> tuple[Any, ...]:
        return tuple(self.take(range(self.size)))

    def shown(self, most: int) -> list[Any]:
        """For people: up to `most` rows, of the parts that a state tells by itself."""
        rows: list[Any] = []
        for source, picks in self.parts:
            with suppress(ValueError):
                rows += source.take(picks[: most - len(rows)]) if len(rows) < most else []
        return rows

    @cached_property
    def ends(self) -> Indices:
        ends = (start + part.ends for start, part in zip(self._starts, self.parts, strict=False))
        return np.concatenate([np.empty(0, np.int64), *ends])

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(np.diff(self.ends, prepend=0).tolist())

    @property
    def cost(self) -> int:
        """About how many listed rows would take the same room in a state."""
        bitmaps = {source.bitmap for source, _ in self.parts if isinstance(source, EpochRows)}
        listed = sum(len(picks) for source, picks in self.parts if isinstance(source, ListedRows))
        return listed + sum(len(bitmap.text) for bitmap in bitmaps if bitmap) // _ROW_BYTES

    def is_bulky(self, ranks: int) -> bool:
        """Whether it takes more room than a list of one rank's share would. One alone has none."""
        return ranks > 1 and self.cost > self.size // ranks + _FEW_ROWS

    def take(self, places: range) -> list[Any]:
        rows: list[Any] = []
        while places:
            number = bisect_right(self._starts, places.start) - 1
            (source, picks), start = self.parts[number], self._starts[number]
            picks = picks[places.start - start : places.stop - start : places.step]
            rows += source.take(picks)
            places = places[len(picks) :]
        return rows

    def cut(self, start: int, stop: int) -> "Backlog":
        return Backlog(
            Part(source, picks[max(start - first, 0) : max(stop - first, 0)])
            for first, (source, picks) in zip(self._starts, self.parts, strict=False)
        )

    def after(self, count: int) -> "Backlog":
        return self.cut(count, self.size) if count else self

    def only(self, places: Indices) -> "Backlog":
        """With the rows at these rising places in it."""
        groups = np.split(places, np.searchsorted(places, self._starts[1:-1]))
        parts = zip(self.parts, groups, self._starts, strict=False)
        return Backlog(part.only(group - start) for part, group, start in parts)

    def without(self, excluded: Indices, thinned: PureEpoch | None = None) -> "Backlog":
        """`thinned` is some epoch that lacks these rows. Its ranges need no look at their rows."""

        def kept(part: Part) -> Part:
            source, picks = part
            if thinned and isinstance(source, EpochRows) and source.bitmap is None:
                left = thinned_range(source.epoch.get(), picks, thinned)
                if left is not None:
                    return Part(EpochRows.of(thinned), left)
            return part.only(np.flatnonzero(~among(np.array(part.rows, np.int64), excluded)))

        return Backlog(map(kept, self.parts)) if self.size and excluded.size else self

    def merged_parts(self) -> list[Part]:
        """For a state, in which all epochs are of one order: as few as name the same places."""
        parts: list[Part] = []
        for source, picks in self.parts:
            if parts and parts[-1].source == source and parts[-1].picks.stop == picks.start:
                picks = range(parts.pop().picks.start, picks.stop)
            parts.append(Part(source, picks))
        return parts
