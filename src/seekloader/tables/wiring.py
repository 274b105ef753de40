"""Noticing when the objects that a loader shows are no longer those that decide its order."""

from typing import Any

from torch.utils.data import BatchSampler

from seekloader.tables.adopt import Adopted


class Wiring:
    """A loader's samplers as it was built. Torch reads them anew for each pass, and we do not."""

    def __init__(self, loader: Any, adopted: Adopted) -> None:
        self._adopted, self._batch_sampler = adopted, loader.batch_sampler
        if type(loader.batch_sampler) is BatchSampler:
            adopted.batcher = loader.batch_sampler
        self._sampler, self._terms = loader.sampler, self._read_terms()

    def check(self, loader: Any) -> None:
        batcher = self._adopted.batcher
        inner = self._sampler if batcher is None else batcher.sampler
        same = loader.sampler is inner is self._sampler
        if not same or loader.batch_sampler is not self._batch_sampler:
            raise ValueError(
                "The loader's sampler or batch_sampler was replaced after the loader was built, "
                "and would have no say in the order. Build a new loader with it. To keep the "
                "workers between epochs, pass persistent_workers=True."
            )
        if self._read_terms() != self._terms:
            raise ValueError(
                f"This loader's {type(self._sampler).__name__} has since been given to a loader "
                "with another seed, topology or shard, which would change this one's data too. A "
                "sampler holds one cursor: build one for each loader."
            )

    def _read_terms(self) -> tuple[Any, ...]:
        binding = self._adopted.tracker.binding
        return binding.given_split, binding.given_seed, binding.given_topology
