"""The loader that verl's trainers build in place of torchdata's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch.utils.data import Dataset, DistributedSampler

from seekloader.loader import control
from seekloader.loader import data_loader as loader
from seekloader.ranks.topology import ALONE
from seekloader.samplers.basic import RandomSampler

T_co = TypeVar("T_co", covariant=True)


class DataLoader(loader.DataLoader[T_co]):
    """`seekloader.DataLoader`, for the arguments that verl gives to `StatefulDataLoader`.

    Torchdata's RandomSampler is replaced by ours, with its generator's seed. Only a
    `DistributedSampler` splits the data: without one, verl has a single controller that reads it
    all, whatever process group that controller is in.
    """

    _held: list[Any] | None = None

    def __init__(self, dataset: Dataset[T_co], *args: Any, **kwargs: Any) -> None:
        sampler: Any = kwargs.get("sampler")
        if not isinstance(sampler, DistributedSampler):
            kwargs.setdefault("topology", ALONE)
        if control.torchdata.is_torchdata_shuffle(sampler):
            kwargs["sampler"] = RandomSampler(
                sampler.data_source,
                sampler.replacement,
                None if sampler.num_samples == len(sampler.data_source) else sampler.num_samples,
                seed=sampler.generator.initial_seed(),
            )
        super().__init__(dataset, *args, **kwargs)
        if isinstance(sampler, DistributedSampler):
            control.supply(self, sampler.seed, None)
        control.let_any_thread_save(self)  # Prompts that are in flight are verl's to save.

    def load_state_dict(self, state: Any, **lacking: Any) -> None:
        if self._held is None:
            super().load_state_dict(state, **lacking)
        else:
            self._held.append(state)

    @contextmanager
    def _holding_states(self) -> Iterator[list[Any]]:
        """Collect the states that verl loads, until its step number is known."""
        self._held = []
        try:
            yield self._held
        finally:
            self._held = None
