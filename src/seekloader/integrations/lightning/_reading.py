"""An evaluation's pass over a loader, in which each batch is all real or all padding.

A metric cannot be told to leave out one row of a batch, but a whole step can be undone. All ranks
still take the same steps with batches of one size, which a collective in the step needs.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import islice, pairwise
from math import inf
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from seekloader.integrations._base import exchange
from seekloader.integrations._patching import Patches
from seekloader.integrations.lightning._loaders import Passes, batches_of, limited
from seekloader.loader import control
from seekloader.loader.data_loader import DataLoader
from seekloader.seeding.rng import Borrowed, Seeder


def is_padding(step: control.BatchInfo | None) -> bool:
    """Whether every row of a batch is a repeat."""
    return step is not None and 0 < len(step.indices) <= step.padding


@contextmanager
def shown(loader: DataLoader[Any], step: control.BatchInfo | None) -> Iterator[None]:
    """Have `last_batch` and `gather` mean the batch in hand, though the loader has read on."""
    latest = control.latest(loader)
    control.set_latest(loader, step)
    try:
        yield
    finally:
        control.set_latest(loader, latest)


class Batch(NamedTuple):
    """What is known of a batch that Lightning has read."""

    loader: DataLoader[Any]
    step: control.BatchInfo
    is_uneven: bool
    """Whether this rank's batch is padding, or another's is known to be."""
    is_first: bool


class Reading:
    """What Lightning iterates in place of the loader. It is the hook of its own pass."""

    def __init__(self, loader: DataLoader[Any], epoch: int, can_talk: bool, pads: bool) -> None:
        """Without `pads`, a loader with tail="exact" keeps that."""
        self.loader, self._epoch, self._can_talk = loader, epoch, can_talk
        self.waiting: deque[Batch] = deque()
        self.on_batch: Callable[[Batch], None] = self.waiting.append
        self.repeats: str | None = None
        """If the loader has been given before: whether it is read "after" or "beside" that."""
        self._pads = pads or loader.tail != "exact"
        self._cuts = _may_mix_padding(loader)
        self._count = 0
        self._uncut: control.BatchInfo | None = None
        watcher = control.watcher_of(loader)
        self._passes = watcher if isinstance(watcher, Passes) else None  # The fit trains on it too.
        if self._passes is None:  # An evaluation never depends on how many came before it.
            loader.set_epoch(epoch)

    def __len__(self) -> int:
        if self._cuts:
            raise TypeError("It is not known how many of a stream's steps will be cut in two.")
        with self._dealing():
            return len(self.loader)

    def limited(self, limit: float) -> float:
        """The number of steps under one of Trainer's `limit_*_batches`."""
        if self._cuts and isinstance(limit, float):
            return inf if limit == 1 else limited(batches_of(self.loader), limit)
        return limited(batches_of(self), limit)

    def __iter__(self) -> Iterator[Any]:
        loader, patches, collate = self.loader, Patches(), self.loader.collate_fn
        if self.repeats == "after" and self._passes is None:
            loader.set_epoch(self._epoch)
        with self._dealing(), ExitStack() as stack:  # A pass reads its settings as it begins.
            stack.callback(patches.undo)
            patches.watch(loader, lambda _: self._open(collate))
            if self._cuts:
                patches.set(loader, "collate_fn", list)
                patches.set(loader, "pin_memory", False)
            batches = iter(loader)
            first = list(islice(batches, 1))
        if first:
            yield first.pop()
            yield from batches

    def hand_over(self, batch: Any, step: control.BatchInfo) -> Any:
        if self._cuts:
            self._uncut = step
        else:
            dealt = len(step.span.ends) or step.span.size
            self._note(step, step.layout.tail == "alone" and dealt < step.layout.world_size)
        return batch

    def close(self) -> None:
        pass

    def _dealing(self) -> Any:
        return control.padding_alone(self.loader) if self._pads else nullcontext()

    def _note(self, step: control.BatchInfo, is_uneven: bool) -> None:
        self._count += 1
        self.on_batch(Batch(self.loader, step, is_uneven or is_padding(step), self._count == 1))

    def _open(self, collate: Callable[[Any], Any]) -> Iterator[Any]:
        batches = None
        if self.repeats == "beside":
            batches = control.side_pass(self.loader, self._epoch, self)
        elif self._passes is not None:
            batches = self._passes.open(self.loader, self._epoch, self)
        if batches is None:
            batches = control.own_pass(self.loader, self)
        return self._cut(batches, collate) if self._cuts else batches

    def _cut(self, batches: Iterator[Any], collate: Callable[[Any], Any]) -> Iterator[Any]:
        """A stream cannot be dealt anew, so its rows arrive as lists and are collated here."""
        loader = self.loader
        for rows in batches:
            step = self._uncut
            assert step is not None
            own = len(rows) - step.padding, len(rows)
            sizes = exchange(own, loader.topology.group) if self._can_talk else [own]
            seeder = Seeder(loader.seed, step.epoch, "collate")
            for piece, padding, is_uneven in _pieces(own, sizes):
                indices, positions = step.indices[piece], step.positions[piece]
                part = step._replace(indices=indices, positions=positions, padding=0)
                with Borrowed() if loader.rng else nullcontext():
                    if loader.rng:
                        seeder.seed(int(positions[0]))
                    batch = collate(rows[piece])
                self._note(part._replace(padding=len(indices)) if padding else part, is_uneven)
                yield batch


def _may_mix_padding(loader: DataLoader[Any]) -> bool:
    """Whether it is a stream whose batches may hold both real rows and repeats."""
    if not isinstance(loader.dataset, IterableDataset) or loader.topology.world_size == 1:
        return False
    padded = loader.tail != "exact" and (loader.batch_size or 1) > 1
    return padded and bool(control.diagnose(loader).splits)


def _pieces(own: tuple[int, int], sizes: list[Any]) -> Iterator[tuple[slice, bool, bool]]:
    """Cut a step wherever some rank's real rows end. `sizes` has each rank's real and all rows.

    Yields this rank's rows of each piece, whether they are padding, and whether any rank's are.
    """
    real, size = own
    counts = [count for count, _ in sizes]
    ends = {count for count, rows in sizes if 0 < count < rows}
    for start, end in pairwise([0, *sorted(ends | {max(counts) or size})]):
        if start < real:
            yield slice(start, min(end, real)), False, min(counts) <= start
        else:
            yield slice(0, min(end - start, size)), True, True
