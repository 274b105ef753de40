"""Orders: pure functions from (seed, epoch, position) to a dataset index."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from seekloader.orders.keys import Indices, derive_key, digest, draw_below, permute, unpermute

T = TypeVar("T")

# Only an epoch that is searched loses its excluded rows' places, so these are part of the format.
MAX_SHUFFLES, MAX_FOUND = 1024, 2**24
_MAX_SEARCHED, _SEARCH_CHUNK = 2**20, 2**16
_LARGEST_CHUNK = 16384
_LONGEST_SPAN = 2**17  # of a chunk's positions, where the cost goes by that and not by their number
_NEAR = 1024  # Computing this many indices in vain costs about as much as one more call.


class NativeOrder(ABC):
    """An immutable sequence of dataset indices for each epoch. It knows nothing of ranks.

    Beyond `indices`, it has the hooks that make exclusions and appended rows cheap. Those who add
    an order from outside subclass `Order`, in extension.py, which has none of them.
    """

    kind: str
    """The order's name in a state."""

    batched: bool = False
    """Whether the order also decides where batches end. See `batch_ends`."""

    describes_rows: str | None = None
    """The argument, if any, that says something of every row and so must fit the dataset."""

    windowed: bool = False
    """Whether a look-up costs by the stretch of the epoch that it spans, not by its positions."""

    replacement: bool = False
    """Whether each sample is drawn by itself, whatever came before."""

    mixes: bool = False
    """Whether it is a plain shuffle, so that appended rows may be mixed with the unread ones."""

    def __init__(self, size: int, length: int | None = None) -> None:
        self.size = size
        """Rows that the order draws from."""
        self.length = size if length is None else length
        """Samples in each epoch."""

    @abstractmethod
    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        """The dataset indices at `positions`, which lie in `range(self.length)`."""

    def batch_ends(self, seed: int, epoch: int) -> Indices:
        """For a batched order, the rising positions at which the epoch's batches end."""
        raise NotImplementedError

    def length_of(self, epoch: int) -> int:
        """`length`, unless the epoch is from before a mixture grew."""
        return self.length

    def steady_from(self, epoch: int) -> bool:
        """Whether all later epochs are as long as this one."""
        return True

    @property
    def repeats(self) -> bool:
        """Whether a row may come more than once in an epoch."""
        return self.replacement or self.length > self.size

    @property
    def each_once(self) -> bool:
        """Whether every epoch holds the same rows, and only their order differs."""
        return self.length == self.size and not self.repeats

    def positions_of(self, seed: int, epoch: int, rows: Indices) -> Indices | None:
        """Every position that holds one of the rising `rows`, or None if that takes too long.

        This searches the whole epoch, which suits orders that keep a table of their rows.
        """
        if self.length_of(epoch) > _MAX_SEARCHED and self.repeats:
            return None
        return self.search(seed, epoch, rows)

    def search(self, seed: int, epoch: int, rows: Indices) -> Indices:
        length, found = self.length_of(epoch), [np.empty(0, np.int64)]
        for start in range(0, length, _SEARCH_CHUNK):
            positions = np.arange(start, min(start + _SEARCH_CHUNK, length), dtype=np.int64)
            found.append(positions[among(self.indices(seed, epoch, positions), rows)])
        return np.concatenate(found)

    def places_to_try(self, seed: int, epoch: int, rows: Indices) -> int:
        """If `positions_of` gives up where `rows` are many: their part of the `MAX_FOUND`."""
        return 0

    def windows_of(self, seed: int, epoch: int, rows: Indices) -> tuple[Indices, Indices] | None:
        """For each time that one of `rows` comes: where its part of the epoch starts, and the row.

        An order has this if it is far quicker than `positions_of`.
        """
        return None

    def part(self, start: int, stop: int) -> "NativeOrder | None":
        """The same order over these rows alone, numbered from 0, if there is such a thing."""
        return None

    def params(self) -> dict[str, Any]:
        """JSON values that, with `kind` and `size`, must match for a state to load."""
        return {}

    def extra(self) -> Any:
        """JSON values that a state carries and `restored` adopts, such as changes of weight."""
        return None

    def restored(self, extra: Any, epoch: int, position: int) -> "NativeOrder":
        """The order to go on with after loading a state saved at (epoch, position)."""
        return self


class SequentialOrder(NativeOrder):
    kind = "sequential"

    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        return positions

    def positions_of(self, seed: int, epoch: int, rows: Indices) -> Indices:
        return rows

    def part(self, start: int, stop: int) -> NativeOrder:
        return SequentialOrder(stop - start)


class RandomOrder(NativeOrder):
    """A shuffle of all rows, or uniform draws. A longer epoch chains several shuffles."""

    kind = "random"
    mixes = True

    def __init__(self, size: int, length: int | None = None, replacement: bool = False) -> None:
        super().__init__(size, length)
        self.replacement = replacement

    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        if self.replacement:
            return draw_below(positions, self.size, derive_key(seed, epoch, "draw"))
        if self.length <= self.size:
            return permute(positions, self.size, derive_key(seed, epoch, "shuffle", 0))
        numbers, offsets = np.divmod(positions, self.size)
        indices = np.empty_like(positions)
        for number, members in grouped(numbers):
            key = derive_key(seed, epoch, "shuffle", number)
            indices[members] = permute(offsets[members], self.size, key)
        return indices

    def positions_of(self, seed: int, epoch: int, rows: Indices) -> Indices | None:
        shuffles = -(-self.length // self.size)
        if self.replacement or shuffles > MAX_SHUFFLES or shuffles * len(rows) > MAX_FOUND:
            return super().positions_of(seed, epoch, rows)
        found = np.concatenate(
            [
                number * self.size
                + unpermute(rows, self.size, derive_key(seed, epoch, "shuffle", number))
                for number in range(shuffles)
            ]
        )
        return found[found < self.length]

    def places_to_try(self, seed: int, epoch: int, rows: Indices) -> int:
        return 0 if self.replacement else -(-self.length // self.size) * len(rows)

    def part(self, start: int, stop: int) -> NativeOrder | None:
        return RandomOrder(stop - start) if self.each_once else None

    def params(self) -> dict[str, Any]:
        return {"num_samples": self.length, "replacement": self.replacement}


class SubsetOrder(NativeOrder):
    """A shuffle of the given indices."""

    kind = "subset"

    def __init__(self, subset: Indices) -> None:
        super().__init__(len(subset))
        self.subset = subset
        self._digest = digest(subset)

    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        return self.subset[permute(positions, self.size, derive_key(seed, epoch, "shuffle", 0))]

    def params(self) -> dict[str, Any]:
        return {"indices": self._digest}


class _Line(NamedTuple):
    """An epoch's shuffled blocks, in a line of equal slots.

    The data's last block may be short. That leaves a gap in the line, which moves the start of
    every later window.
    """

    block: int
    blocks: int
    span: int
    """The places in a window."""
    last_slot: int
    gap: int
    key: int
    """Shuffles all blocks but the last."""

    def with_gap(self, positions: Indices) -> Indices:
        return positions + self.gap * (positions >= (self.last_slot + 1) * self.block - self.gap)

    def without_gap(self, places: Indices) -> Indices:
        return places - self.gap * (places >= (self.last_slot + 1) * self.block)

    def places(self, rows: Indices) -> Indices:
        """Where the rows stand before the windows are shuffled."""
        numbers, offsets = np.divmod(rows, self.block)
        slots, others = np.full_like(rows, self.last_slot), numbers != self.blocks - 1
        found = unpermute(numbers[others], self.blocks - 1, self.key)
        slots[others] = found + (found >= self.last_slot)
        places: Indices = slots * self.block + offsets
        return places


class BlockOrder(NativeOrder):
    """Shuffle the blocks, take `window` of them at a time, and shuffle the rows of those."""

    kind = "blocks"
    windowed = True

    def __init__(self, size: int, block_size: int, window: int) -> None:
        super().__init__(size)
        self.block_size, self.window = block_size, window

    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        if not positions.size:
            return positions
        line = self._line(seed, epoch)
        mixed = self._in_windows(permute, positions, line, seed, epoch)
        slots, rows = np.divmod(line.with_gap(mixed), line.block)
        found, others = np.full_like(slots, line.blocks - 1), slots != line.last_slot
        found[others] = permute(
            (slots - (slots > line.last_slot))[others], line.blocks - 1, line.key
        )
        indices: Indices = found * line.block + rows
        return indices

    def positions_of(self, seed: int, epoch: int, rows: Indices) -> Indices:
        line = self._line(seed, epoch)
        return self._in_windows(unpermute, line.without_gap(line.places(rows)), line, seed, epoch)

    def windows_of(self, seed: int, epoch: int, rows: Indices) -> tuple[Indices, Indices]:
        line = self._line(seed, epoch)
        return line.without_gap(line.places(rows) // line.span * line.span), rows

    def part(self, start: int, stop: int) -> NativeOrder:
        return BlockOrder(stop - start, self.block_size, self.window)

    def params(self) -> dict[str, Any]:
        return {"block_size": self.block_size, "window": self.window}

    def _line(self, seed: int, epoch: int) -> _Line:
        block = min(self.block_size, self.size)
        blocks = -(-self.size // block)
        last_slot = derive_key(seed, epoch, "last block") % blocks
        span, gap = min(self.window, blocks) * block, blocks * block - self.size
        return _Line(block, blocks, span, last_slot, gap, derive_key(seed, epoch, "blocks"))

    def _in_windows(
        self,
        shuffle: Callable[[Indices, int, int], Indices],
        positions: Indices,
        line: _Line,
        seed: int,
        epoch: int,
    ) -> Indices:
        mixed = np.empty_like(positions)
        for number, members in grouped(line.with_gap(positions) // line.span):
            edges = line.without_gap(np.array([number, number + 1]) * line.span)
            start, stop = np.minimum(edges, self.size).tolist()
            key = derive_key(seed, epoch, "window", number)
            mixed[members] = start + shuffle(positions[members] - start, stop - start, key)
        return mixed


class PureEpoch:
    """An epoch of an `NativeOrder`. It computes indices a chunk at a time, for this rank alone."""

    def __init__(self, order: NativeOrder, seed: int, epoch: int) -> None:
        self.order, self.seed, self.epoch = order, seed, epoch
        self.length = order.length_of(epoch)
        self.ends = order.batch_ends(seed, epoch) if order.batched else np.empty(0, np.int64)
        self._chunk: tuple[range, list[int]] = range(0), []  # one value, in case of Ctrl-C

    def reach(self, position: int) -> int:
        return position if position < self.length else self.length

    def batch_ends(self, position: int, count: int) -> Sequence[int]:
        first = int(np.searchsorted(self.ends, position, side="right"))
        # There is one for each rank, and a list would make an object of each at every step.
        return array("q", self.ends[first : first + count].astype(np.int64).tobytes())

    def take(self, positions: range) -> list[int]:
        count, (held, indices) = len(positions), self._chunk
        offset, misaligned = divmod(positions.start - held.start, held.step)
        if misaligned or positions.step != held.step or not 0 <= offset <= len(held) - count:
            # Chunks grow only while each leads on to the next, so a first batch costs its own rows.
            size = min(4 * len(held), _LARGEST_CHUNK) if 0 <= offset <= len(held) + _NEAR else 0
            if self.order.windowed:
                size = min(size, _LONGEST_SPAN // positions.step)
            ahead = range(positions.start, self.length, positions.step)
            held, offset = ahead[: max(count, size)], 0
            self._chunk = held, (indices := self.compute(held))
        return indices[offset : offset + count]

    def compute(self, positions: range) -> list[int]:
        """Like `take`, but with nothing computed ahead or kept."""
        if not positions:
            return []
        # np.arange(start, stop, step) works its length out in floating point.
        asked = positions.start + positions.step * np.arange(len(positions), dtype=np.int64)
        indices: list[int] = self.order.indices(self.seed, self.epoch, asked).tolist()
        return indices


def among(values: Indices, rising: Indices) -> NDArray[np.bool_]:
    """Which of `values` are in `rising`, which is not empty."""
    found: NDArray[np.bool_] = rising.take(np.searchsorted(rising, values), mode="clip") == values
    return found


def grouped(labels: Indices) -> Iterator[tuple[int, Indices]]:
    """Each distinct label, with the places where it stands."""
    by_label = np.argsort(labels, kind="stable")
    for members in np.split(by_label, np.flatnonzero(np.diff(labels[by_label])) + 1):
        if members.size:
            yield int(labels[members[0]]), members


class ResultCache(Generic[T]):
    """Remembers a costly function's last two results: fetching runs ahead into the next epoch.

    Unlike `functools.lru_cache`, it is freed with its owner, and copies of it start empty.
    """

    def __init__(self) -> None:
        self._held: dict[tuple[int, ...], T] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ResultCache, ()

    def get(self, compute: Callable[..., T], *arguments: int) -> T:
        held = self._held  # Another thread, which saves, may replace it.
        if arguments not in held:
            held = self._held = dict(list(held.items())[-1:])
            held[arguments] = compute(*arguments)
        return held[arguments]
