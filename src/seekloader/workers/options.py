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

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "Options":
        names = (field.name for field in fields(cls) if field.name != "batching")
        batching = loader.batch_sampler is not None
        return cls(batching=batching, **{name: getattr(loader, name) for name in names})

    @cached_property
    def may_draw(self) -> bool:
        """Whether a fetch may use the global generators. Rows of plain tensors draw nothing."""
        collates = self.batching and self.collate_fn is default_collate
        return not (collates and is_table(self.dataset))

    def seeder(self, seed: int, epoch: int, purpose: str, owned: bool = True) -> Seeder:
        """Seeds the global generators and, if `owned`, the dataset's. Then calls `seed_fn`."""
        also = self.seed_fn and partial(self.seed_fn, self.dataset)
        if owned:
            self.noise.forget()  # Its `set_epoch` may have made new ones.
        return Seeder(seed, epoch, purpose, also, self.noise.found if owned else tuple)

    @cached_property
    def noise(self) -> NoiseGenerators:
        return NoiseGenerators(self.dataset, self.collate_fn)

    def __getstate__(self) -> dict[str, Any]:
        """A worker has no use for these two, which cannot always be pickled."""
        return {**vars(self), "multiprocessing_context": None, "generator": None}

    def same_as(self, other: "Options") -> bool:
        pairs = ((getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return all(a is b or (isinstance(a, int | float | str) and a == b) for a, b in pairs)
