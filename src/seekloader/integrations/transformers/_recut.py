"""A stream that is resumed on another split of the global batch into size and accumulation.

A stream's order, random draws and fingerprints depend on the batches that it is read in. So the
saved epoch is read to its end in the saved batches, uncollated, and each optimizer step's rows are
cut into today's. The next epoch is read in today's batches.
"""

from collections.abc import Iterator
from fractions import Fraction
from itertools import islice, pairwise
from math import ceil
from typing import Any

from seekloader.integrations._base import exchange
from seekloader.integrations._patching import Patches
from seekloader.loader import control
from seekloader.loader.data_loader import DataLoader
from seekloader.seeding.rng import Borrowed, Seeder


class Recut:
    def __init__(self, loader: DataLoader[Any], ratio: Fraction, accumulation: int) -> None:
        """One saved batch holds the rows of `ratio` of today's."""
        self._loader, self._ratio, self._taken = loader, ratio, int(accumulation / ratio)
        self._collate, self._accelerates = loader.collate_fn, control.watcher_of(loader)
        self._size: int = loader.batch_size or 1
        self._rank_size: int = vars(loader)["total_batch_size"] // loader.topology.world_size
        self._patches = Patches()

    @classmethod
    def of(cls, loader: DataLoader[Any], state: Any, accumulation: int) -> "Recut | None":
        """None if the state needs none, or if its batches do not add up to today's steps."""
        ratio = control.saved_batch_ratio(loader, state)
        if ratio is None or ratio == 1 or (accumulation / ratio).denominator > 1:
            return None
        return cls(loader, ratio, accumulation)

    def __enter__(self) -> None:
        self.begin()

    def __exit__(self, *error: object) -> None:
        self.end()

    def begin(self) -> None:
        """Have the loader give lists of rows, as many as in the saved run."""
        control.resize_stream(self._loader, int(self._size * self._ratio))
        self._patches.set(self._loader, "collate_fn", list)
        self._patches.set(self._loader, "pin_memory", False)
        self._patches.set(self._accelerates, "device", None)  # Trainer moves the batches as well.

    def end(self) -> None:
        control.resize_stream(self._loader, self._size)
        self._patches.undo()

    def step(self, batches: Iterator[list[Any]]) -> list[Any]:
        """Collective: the batches of the next optimizer step."""
        loader = self._loader
        epoch, position = loader.epoch, loader.position
        taken = list(islice(batches, self._taken))
        rows, count = [row for batch in taken for row in batch], ceil(len(taken) * self._ratio)
        # Ranks must take equally many batches, and only an epoch's last step may have fewer. Each
        # worker may end with a short batch before that, whose step then takes in the next one.
        while count and (fewest := self._fewest(rows)) < count:
            if not (more := next(batches, [])):
                count = fewest
            rows += more
        if loader.epoch > epoch and not control.per_rank(loader):
            # Trainer ends an epoch by `len(loader)`, so a batch more would be a step of its own.
            count = min(count, ceil(len(rows) / self._rank_size))
        cuts = [len(rows) * index // count for index in range(count + 1)] if count else []
        with Borrowed():
            Seeder(loader.seed, epoch, f"recut {loader.topology.rank}").seed(position)
            return [self._collate(rows[start:stop]) for start, stop in pairwise(cuts)]

    def _fewest(self, rows: list[Any]) -> int:
        """Collective: how many rows the rank with the fewest has."""
        sizes: list[int] = exchange(len(rows)) if control.per_rank(self._loader) else [len(rows)]
        return min(sizes)
