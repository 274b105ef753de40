"""A loader's settings for fetching, as they stand when a pass begins."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader, default_collate

from seekloader.seeding.noise import NoiseGenerators
from seekloader.seeding.rng import Seeder
from seekloader.workers.collate import is_table
from seekloader.workers.stats import Timings

Rng = Literal["batch", "sample"] | None


@dataclass(frozen=True, eq=False)
class Options:
    """Torch lets these be changed between passes, so they are read from the loader each time."""

    dataset: Any
    batching: bool
    """Whether `collate_fn` gets a list of samples, not a single one."""
    collate_fn: Callable[[Any], Any]
    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any
    generator: torch.Generator | None
    timeout: float
    pin_memory: bool
    in_order: bool
    rng: Rng
    max_errors: int
    seed_fn: Callable[[Any, int], object] | None
    concurrency: int | None
    transform: Callable[[Any], Any] | None
    device: torch.device | None
    timings: Timings

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "Options":
        own = vars(loader)  # A subclass may have another use for the names of these.
        found = own["_fetch_options"] | {"timings": own["_timings"]}
        found["batching"] = loader.batch_sampler is not None
        names = {field.name for field in fields(cls)} - found.keys()
        return cls(**found, **{name: getattr(loader, name) for name in names})

    @cached_property
    def may_draw(self) -> bool:
        """Whether a fetch may use the global generators. Rows of plain tensors draw nothing."""
        collates = self.batching and self.collate_fn is default_collate
        return not (collates and self.transform is None and is_table(self.dataset))

    def timed(self, collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`collate_fn`, with its time counted in `loader.stats`."""
        return partial(self.timings.timed_collate, collate_fn)

    def seeder(self, seed: int, epoch: int, purpose: str, owned: bool = True) -> Seeder:
        """Seeds the global generators and, if `owned`, the dataset's. Then calls `seed_fn`."""
        also = self.seed_fn and partial(self.seed_fn, self.dataset)
        if owned:
            self.noise.forget()  # Its `set_epoch` may have made new ones.
        return Seeder(seed, epoch, purpose, also, self.noise.found if owned else tuple)

    @cached_property
    def noise(self) -> NoiseGenerators:
        others = self.collate_fn if self.transform is None else (self.collate_fn, self.transform)
        return NoiseGenerators(self.dataset, others)

    def __getstate__(self) -> dict[str, Any]:
        """A worker has no use for these two, which cannot always be pickled."""
        return {**vars(self), "multiprocessing_context": None, "generator": None}

    def same_as(self, other: "Options") -> bool:
        pairs = ((getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return all(a is b or (isinstance(a, int | float | str) and a == b) for a, b in pairs)
