"""One run of a foreign sampler, read only as far as it is needed."""

import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, NamedTuple

_SKIP_CHUNK = 65536


class Mark(NamedTuple):
    """A point in a run, with a checksum of everything before it."""

    position: int = 0
    batches: int = 0
    checksum: int = 0


class Snapshot(NamedTuple):
    """The sampler's own state, just before it gave the samples from `start` to `stop`."""

    start: int
    stop: int
    state: Any


class ReplayedEpoch:
    """A window on the sampler's output, from `base` to as far as has been pulled."""

    length = None

    def __init__(
        self,
        sampler: Iterable[Any],
        batched: bool,
        scope: Callable[[], AbstractContextManager[None]],
        get_state: Callable[[], Any] | None = None,
        base: Mark | None = None,
    ) -> None:
        self._sampler, self._batched, self._scope = sampler, batched, scope
        self._get_state = get_state
        self._iterator: Iterator[Any] | None = None
        self._items: list[Any] = []
        self._ends: list[int] = []
        self._snapshots: list[Snapshot] = []
        self.base = base or Mark()
        self.exhausted = False
        self.failed = False
        self.least_pull = 1
        """Each pull swaps the global generators, so large ones are quicker where harmless."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy knows what has been read, but cannot read on."""
        running = dict.fromkeys(("_sampler", "_scope", "_get_state", "_iterator"))
        return {**self.__dict__, **running, "failed": True}

    @property
    def pulled(self) -> int:
        return self.base.position + len(self._items)

    def reach(self, position: int) -> int:
        while self.pulled < position and not self.exhausted:
            self._pull(1 if self._batched else position - self.pulled)
        return min(position, self.pulled)

    def batch_ends(self, position: int, count: int) -> Sequence[int]:
        self.reach(position)
        first = bisect_right(self._ends, position)
        while len(self._ends) < first + count and not self.exhausted:
            self._pull(first + count - len(self._ends))
        return self._ends[first : first + count]

    def take(self, positions: range) -> list[Any]:
        base = self.base.position
        return self._items[positions.start - base : positions.stop - base : positions.step]

    def mark(self, position: int) -> Mark:
        """The mark at `position`, which must be inside the window."""
        items = self._items[: position - self.base.position]
        text = "".join([f"{item if type(item) is int else _text(item)}," for item in items])
        return Mark(
            position,
            self.base.batches + bisect_right(self._ends, position),
            zlib.crc32(text.encode(errors="backslashreplace"), self.base.checksum),
        )

    def snapshot(self, position: int) -> Snapshot | None:
        """The sampler's latest own state at or before `position`."""
        return next((s for s in reversed(self._snapshots) if s.start <= position), None)

    def release(self, position: int) -> None:
        """Forget what lies before `position`, or before the snapshot that leads to it."""
        position = min(position, self.pulled)
        if (snapshot := self.snapshot(position)) is not None:
            position = snapshot.start
            self._snapshots = [s for s in self._snapshots if s.start >= position]
        if position > self.base.position:
            mark = self.mark(position)
            del self._items[: position - self.base.position]
            del self._ends[: mark.batches - self.base.batches]
            self.base = mark

    def run_to(self, position: int, keep_from: int | None = None) -> int:
        """Like `reach`, in bounded memory."""
        keep_from = position if keep_from is None else keep_from
        while self.pulled < position and not self.exhausted:
            self.reach(min(position, self.pulled + _SKIP_CHUNK))
            self.release(keep_from)
        return min(position, self.pulled)

    def _pull(self, count: int) -> None:
        start, count, self.failed = self.pulled, max(count, self.least_pull), True
        with self._scope():
            state = self._get_state() if self._get_state else None
            if self._iterator is None:
                self._iterator = iter(self._sampler)
            # A batch sampler may fill the same list again for its next batch.
            items = islice(self._iterator, count)
            pulled = [_as_batch(item) for item in items] if self._batched else list(items)
        self.exhausted, self.failed = len(pulled) < count, False
        if not self._batched:
            self._items += pulled
        else:
            for batch in filter(None, pulled):
                self._items += batch
                self._ends.append(self.pulled)
        if self._get_state:
            self._snapshots.append(Snapshot(start, self.pulled, state))


def _as_batch(item: Any) -> list[Any]:
    if not isinstance(item, Iterable):
        raise TypeError(
            f"A batch_sampler must yield lists of indices, but this one gave {item!r}. Pass a "
            "sampler of single indices as sampler=."
        )
    return list(item.tolist() if hasattr(item, "tolist") else item)


def _text(item: Any) -> str:
    """A form of an index that is the same in every process."""
    if hasattr(item, "tolist"):
        item = item.tolist()
    if isinstance(item, list | tuple):
        return f"[{','.join(map(_text, item))}]"
    if isinstance(item, dict):
        return _text(list(item.items()))
    if isinstance(item, int | float | str | bytes | slice | range):
        return repr(item)
    return type(item).__name__
