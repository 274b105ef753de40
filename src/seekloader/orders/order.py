"""Orders: pure functions from (seed, epoch, position) to a dataset index."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from seekloader.orders.keys import Indices, derive_key, digest, draw_below
from seekloader.orders.permutation import permute, unpermute

T = TypeVar("T")

# Only an epoch that is searched loses its excluded rows' places, so these are part of the format.
MAX_LAPS, MAX_FOUND = 1024, 2**24
_MAX_SEARCHED, _SEARCH_CHUNK = 2**20, 2**16


class Order(ABC):
    """An immutable sequence of dataset indices for each epoch. It knows nothing of ranks."""

    kind: ClassVar[str]
    """The order's name in a state."""

    batched: bool = False
    """Whether the order also decides where batches end. See `batch_ends`."""

    describes_rows: ClassVar[str | None] = None
    """The argument, if any, that says something of every row and so must fit the dataset."""

    windowed: bool = False
    """Whether a look-up costs by the stretch of the epoch that it spans, not by its positions."""

    replacement: bool = False
    """Whether each sample is drawn by itself, whatever came before."""

    mixes: ClassVar[bool] = False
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
        length = self.length_of(epoch)
        if length > _MAX_SEARCHED and self.repeats:
            return None
        found = [np.empty(0, np.int64)]
        for start in range(0, length, _SEARCH_CHUNK):
            positions = np.arange(start, min(start + _SEARCH_CHUNK, length), dtype=np.int64)
            found.append(positions[among(self.indices(seed, epoch, positions), rows)])
        return np.concatenate(found)

    def windows_of(self, seed: int, epoch: int, rows: Indices) -> tuple[Indices, Indices] | None:
        """For each time that one of `rows` comes: where its part of the epoch starts, and the row.

        An order has this if it is far quicker than `positions_of`.
        """
        return None

    def part(self, start: int, stop: int) -> "Order | None":
        """The same order over these rows alone, numbered from 0, if there is such a thing."""
        return None

    def params(self) -> dict[str, Any]:
        """JSON values that, with `kind` and `size`, must match for a state to load."""
        return {}

    def extra(self) -> Any:
        """JSON values that a state carries and `restored` adopts, such as changes of weight."""
        return None

    def restored(self, extra: Any, epoch: int, position: int) -> "Order":
        """The order to go on with after loading a state saved at (epoch, position)."""
        return self


class SequentialOrder(Order):
    kind = "sequential"

    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        return positions

    def positions_of(self, seed: int, epoch: int, rows: Indices) -> Indices:
        return rows

    def part(self, start: int, stop: int) -> Order:
        return SequentialOrder(stop - start)


class RandomOrder(Order):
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
        return chained_shuffles(positions, self.size, seed, epoch, "shuffle")

    def positions_of(self, seed: int, epoch: int, rows: Indices) -> Indices | None:
        laps = -(-self.length // self.size)
        if self.replacement or laps > MAX_LAPS or laps * len(rows) > MAX_FOUND:
            return super().positions_of(seed, epoch, rows)
        found = np.concatenate(
            [
                lap * self.size
                + unpermute(rows, self.size, derive_key(seed, epoch, "shuffle", lap))
                for lap in range(laps)
            ]
        )
        return found[found < self.length]

    def part(self, start: int, stop: int) -> Order | None:
        return RandomOrder(stop - start) if self.each_once else None

    def params(self) -> dict[str, Any]:
        return {"num_samples": self.length, "replacement": self.replacement}


class SubsetOrder(Order):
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


def chained_shuffles(positions: Indices, size: int, *key_parts: int | str) -> Indices:
    """Look up `positions` in an endless chain of shuffles of `range(size)`, each a new one."""
    laps, offsets = np.divmod(positions, size)
    values = np.empty_like(positions)
    for lap, members in grouped(laps):
        values[members] = permute(offsets[members], size, derive_key(*key_parts, lap))
    return values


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


class Recent(Generic[T]):
    """Remembers a costly function's last two results: fetching runs ahead into the next epoch.

    Unlike `functools.lru_cache`, it is freed with its owner, and copies of it start empty.
    """

    def __init__(self) -> None:
        self._held: dict[tuple[int, ...], T] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, ()

    def get(self, compute: Callable[..., T], *arguments: int) -> T:
        if arguments not in self._held:
            self._held = dict(list(self._held.items())[-1:])
            self._held[arguments] = compute(*arguments)
        return self._held[arguments]
